"""The libraries of the extra `llm`, each of which is imported when it is first needed."""

import importlib
from typing import Any

from ingot._errors import Error


class MissingExtraError(Error, ImportError):
    """A library of the extra `llm` is not installed."""


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which cannot be imported: pip install 'ingot-ml[llm]'"
        ) from error

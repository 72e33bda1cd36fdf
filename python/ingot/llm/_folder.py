"""Finding a checkpoint's folder, and reading its small files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ingot._errors import FileError, ModelError
from ingot.llm._extra import require

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Neither code nor a pickle is ever fetched, nor a second copy of the weights.
_WANTED = ["*.json", "*.safetensors", "chat_template.jinja"]
_UNWANTED = ["*/*", "consolidated*"]


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A folder of that name, or else the hub's model, which is downloaded once."""
    if not isinstance(model, str | os.PathLike):
        raise FileError(f"the model is {model!r}, but must be a folder or a name on the Hugging Face hub")
    if Path(model).is_dir():
        return Path(model).absolute()
    if Path(model).exists():
        raise FileError(
            f"'{model}' is a file, but a checkpoint is a folder, with its config and its safetensors"
        )
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise FileError(f"there is no folder '{model}'")
    hub = require("huggingface_hub", f"'{model}' is no folder, and fetching it from the hub")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # Its own types, and those of its HTTP client.
        raise FileError(f"'{model}' is no folder, and cannot be fetched from the hub: {error}") from error


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read '{file}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"'{file}' is not UTF-8: {error}") from error


def read_settings(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not file.exists():
        return {}
    try:
        settings = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"'{file}' is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ModelError(f"'{file}' holds no JSON object")
    return settings

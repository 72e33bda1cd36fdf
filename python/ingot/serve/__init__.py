"""A server for Triton's and OpenAI's clients. See docs/reference/server.md."""

from ingot._errors import Error

try:
    from ingot.serve._access import Access
    from ingot.serve._application import Application
    from ingot.serve._server import run
    from ingot.serve._settings import Settings
except ModuleNotFoundError as error:

    class MissingExtraError(Error, ImportError):
        """A library of the extra `serve` is not installed."""

    raise MissingExtraError(f"serving needs {error.name}: pip install 'ingot-ml[serve]'") from error

__all__ = ["Access", "Application", "Settings", "run"]

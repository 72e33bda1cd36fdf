"""What a client is told of a failure."""

import logging
import traceback
from http import HTTPStatus

from ingot._errors import (
    Error,
    InputError,
    OptionError,
    OutOfMemoryError,
    OverloadedError,
    UnsupportedError,
)
from ingot._setup import log

# A message may quote the request, which may be huge.
_LONGEST_MESSAGE = 2000


class Refusal(Error):
    """A failure with a status of its own. `code` and `field` are for OpenAI's clients."""

    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, InputError | OptionError | UnsupportedError):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, OverloadedError | OutOfMemoryError | MemoryError):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.INTERNAL_SERVER_ERROR


def report(error: Exception) -> Refusal:
    """Logs the server's own faults. Another library's message may quote a prompt, so it is left out."""
    status = int(status_of(error))
    message = str(error) if isinstance(error, Error) else f"the server has failed with {type(error).__name__}"
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        log(logging.ERROR, "".join([message, "\n", *traceback.format_tb(error.__traceback__)]).rstrip())
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    message = message.encode(errors="backslashreplace").decode()
    return Refusal(status, message, getattr(error, "code", None), getattr(error, "field", None))

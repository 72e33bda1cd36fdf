"""Uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
import itertools
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ingot.serve import _json
from ingot.serve._settings import Settings

MOST_HEADER_BYTES = 64 << 10
MOST_PIPELINED = 1024
# Beside the idle timeout, a body has the time that this rate takes.
LEAST_BYTES_A_SECOND = 10_000


class Connection(HttpToolsProtocol):
    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._progress_due = self.loop.time() + settings.idle_timeout
        self._is_receiving = False
        # Since the last piece of a body.
        self._framing_bytes = 0
        self._unanswered = 0
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        if len(self.connections) > (limit := self._settings.max_connections):
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"there are {limit} connections, which is the limit")

    def data_received(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        super().data_received(data)
        if self._framing_bytes > MOST_HEADER_BYTES:
            self._refuse_headers()
        elif self._unanswered > MOST_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._progress_due = self.loop.time() + self._settings.idle_timeout

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(map(len, itertools.chain.from_iterable(self.headers))) > MOST_HEADER_BYTES:
            self._refuse_headers()
            raise ValueError  # It stops the parser.
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._progress_due += len(body) / LEAST_BYTES_A_SECOND
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._framing_bytes = 0
        self._unanswered += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP")

    def close_if_stalled(self, now: float) -> None:
        """A connection makes progress while the server works for it, or the client reads."""
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent_bytes or (self._unanswered > 0 and not unsent):
            self._progress_due = now + self._settings.idle_timeout
        self._unsent_bytes = unsent
        if now <= self._progress_due:
            return
        if self._is_receiving and not unsent and self._unanswered == 0:
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, "the request has taken too long to arrive")
        else:
            self.transport.abort()

    def _refuse_headers(self) -> None:
        message = f"the headers have more than {MOST_HEADER_BYTES} bytes"
        self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self.transport.is_closing():
            return
        # With an earlier request unanswered, the client would take this for that one's answer.
        if self._unanswered <= 0:
            body = _json.encode({"error": message})
            head = b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
            head %= (status, status.phrase.encode(), len(body))
            self.transport.write(head + b"connection: close\r\n\r\n" + body)
        self.transport.close()

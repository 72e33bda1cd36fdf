"""Uvicorn's HTTP connection, with the limits that it lacks."""

import asyncio
import collections
import itertools
import select
import time
from collections.abc import Sequence, Sized
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ingot import _core, _inbox
from ingot.serve import _json
from ingot.serve._http import SEND_AHEAD
from ingot.serve._settings import Settings

MOST_HEADER_BYTES = 64 << 10
MOST_PIPELINED = 1024
# Beside the idle timeout, a body has the time that this rate takes.
LEAST_BYTES_A_SECOND = 10_000
# With fewer in flight, waking a thread would only add to the latency.
_LEAST_REQUESTS_FOR_SENDER = 4
_POLLING_SECONDS = 1e-3


class Poller:
    """Keeps the event loop from sleeping for a moment, since waking takes as long as a small model does."""

    def __init__(self) -> None:
        self.is_on = False
        self._until = 0.0

    def extend(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.is_on:
            if not self._until:
                loop.call_soon(self._turn, loop)
            self._until = time.perf_counter() + _POLLING_SECONDS

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        if time.perf_counter() < self._until:
            loop.call_soon(self._turn, loop)
        else:
            self._until = 0.0


class _Writer:
    """The transport, as a response sees it. A 200's head waits for its body, which saves a system call."""

    def __init__(self, transport: asyncio.Transport, sender: _core.Sender, requests: Sized) -> None:
        self._transport, self._sender, self._requests = transport, sender, requests
        self._head = b""
        # Of the body's bytes that have yet to be written.
        self._sent_ahead = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes | memoryview) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif self._sent_ahead:
            rest, self._sent_ahead = data[self._sent_ahead :], max(self._sent_ahead - len(data), 0)
            self._transport.write(rest)
        elif type(data) is bytes and data.startswith(b"HTTP/1.1 200 "):  # No body or chunk starts so.
            self._head = data
        else:
            self._transport.write(data)

    async def send_ahead(self, parts: Sequence[bytes | memoryview]) -> None:
        """If the loop has other work, another thread sends what it can of the body that is written next."""
        transport, head = self._transport, self._head
        is_busy = len(self._requests) >= _LEAST_REQUESTS_FOR_SENDER
        if is_busy and head and not transport.is_closing() and not transport.get_write_buffer_size():
            socket = transport.get_extra_info("socket").fileno()
            sent = await _inbox.start(self._sender.send, socket, [head, *parts])[1]
            self._head, self._sent_ahead = head[sent:], max(sent - len(head), 0)


class Connection(HttpToolsProtocol):
    def __init__(self, settings: Settings, sender: _core.Sender, poller: Poller, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings, self._sender, self._poller = settings, sender, poller
        self._progress_due = self.loop.time() + settings.idle_timeout
        self._is_receiving = False
        # Since the last piece of a body.
        self._framing_bytes = 0
        self._unanswered = 0
        self._unsent_bytes = 0
        # Those without a whole response. Uvicorn minds only the last, which may still wait in a pipeline.
        self._cycles: collections.deque[Any] = collections.deque()

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._writer = _Writer(transport, self._sender, self.tasks)
        if len(self.connections) > (limit := self._settings.max_connections):
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"there are {limit} connections, which is the limit")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._cycles:
            cycle.disconnected = True
            cycle.message_event.set()
        self._cycles.clear()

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
        self.scope[SEND_AHEAD] = self._writer.send_ahead
        super().on_headers_complete()
        self.cycle.transport = self._writer
        self._cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._progress_due += len(body) / LEAST_BYTES_A_SECOND
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._framing_bytes = 0
        self._unanswered += 1
        self._poller.extend(self.loop)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        if self._cycles:
            self._cycles.popleft()
        self._poller.extend(self.loop)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP")

    def _has_left_unnoticed(self) -> bool:
        """Behind a pipelined request nothing is read, so the end of the stream is not either."""
        if len(self._cycles) < 2 or self.transport.is_closing():
            return False
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        return bool(poll.poll(0))

    def close_if_stalled(self, now: float) -> None:
        """A connection makes progress while the server works for it, or the client reads."""
        if self._has_left_unnoticed():
            self.transport.abort()
            return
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

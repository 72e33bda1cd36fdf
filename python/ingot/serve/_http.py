"""One request and its response, over ASGI."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from http import HTTPStatus
from typing import Any

from ingot._errors import InputError, OverloadedError
from ingot.serve import _json
from ingot.serve._errors import Refusal
from ingot.serve._settings import Settings

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

# A key of the scope, by which a server offers to start on a large body, whose parts may then be memoryviews.
SEND_AHEAD = "ingot.send_ahead"

# From here, copying a part of a response costs more than sending it apart.
_LEAST_BYTES_APART = 128 << 10
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# Watching for a disconnection costs a task, which most requests are too short to need.
_SECONDS_BEFORE_WATCHING = 0.02


class Traffic:
    """What all the requests in flight share: their memory, and the watch for clients that have left."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._pending_bytes = 0
        self._unwatched: set[Exchange] = set()
        self._timer_loop: asyncio.AbstractEventLoop | None = None

    def hold(self, count: int) -> None:
        if self._pending_bytes + count > self.settings.max_pending_bytes:
            raise OverloadedError(
                f"unanswered requests hold {self._pending_bytes} bytes, and the limit is "
                f"{self.settings.max_pending_bytes}"
            )
        self._pending_bytes += count

    def release(self, count: int) -> None:
        self._pending_bytes -= count

    def watch_soon(self, exchange: "Exchange", loop: asyncio.AbstractEventLoop) -> None:
        self._unwatched.add(exchange)
        if self._timer_loop is not loop:
            self._timer_loop = loop
            loop.call_later(_SECONDS_BEFORE_WATCHING, self._watch)

    def forget(self, exchange: "Exchange") -> None:
        self._unwatched.discard(exchange)

    def _watch(self) -> None:
        self._timer_loop = None
        while self._unwatched:
            self._unwatched.pop().watch()


class Exchange:
    """Once the body has been read, the task that serves it is cancelled if the client leaves."""

    def __init__(self, scope: Message, receive: Receive, send: Send, traffic: Traffic) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.has_started = False
        self.is_streaming = False
        self.is_abandoned = False
        self._receive, self._send, self._traffic = receive, send, traffic
        self._send_ahead = scope.get(SEND_AHEAD)
        self._held_bytes = 0
        self._task: asyncio.Task[Any] | None = None
        self._watcher: asyncio.Task[None] | None = None

    def _hold(self, count: int, body_bytes: int) -> None:
        if body_bytes > (limit := self._traffic.settings.max_body_size):
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body has more than {limit} bytes")
        self._traffic.hold(count)
        self._held_bytes += count

    async def read(self) -> bytes:
        self._hold(0, int(self.headers.get(b"content-length", 0)))
        body: bytes | bytearray = b""
        while True:
            message = await self._receive()
            if message["type"] != "http.request":
                self.is_abandoned = True
                raise asyncio.CancelledError
            part = message.get("body", b"")
            self._hold(len(part), len(body) + len(part))
            if not message.get("more_body"):
                body = b"".join((body, part)) if body else part
                break
            body = body or bytearray()
            body += part
        self._task = asyncio.current_task()
        self._traffic.watch_soon(self, asyncio.get_running_loop())
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        return bytes(body) if encoding == b"identity" else await self._decompressed(body, encoding)

    async def _decompressed(self, body: bytes | bytearray, encoding: bytes) -> bytes:
        if encoding not in (b"gzip", b"deflate"):
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Encoding must be gzip or deflate")
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            # Even a small body may grow a thousandfold.
            plain = await asyncio.to_thread(stream.decompress, body, self._traffic.settings.max_body_size + 1)
        except zlib.error as error:
            raise InputError(f"the body cannot be decompressed: {error}") from None
        self._hold(len(plain), len(plain))
        if not stream.eof or stream.unused_data:
            raise InputError("the body must be one whole compressed stream")
        return plain

    def watch(self) -> None:
        self._watcher = asyncio.ensure_future(self._cancel_when_abandoned())

    async def _cancel_when_abandoned(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.is_abandoned = True
        assert self._task
        self._task.cancel()

    def close(self) -> None:
        self._traffic.release(self._held_bytes)
        self._stop_watching()

    def _stop_watching(self) -> None:
        self._traffic.forget(self)
        if self._watcher:
            self._watcher.cancel()
        self._task = self._watcher = None

    async def respond(
        self, parts: Sequence[bytes | memoryview], kind: bytes, status: int = 200, headers: Headers = ()
    ) -> None:
        self.has_started, length = True, sum(map(len, parts))
        headers = [(b"content-type", kind), (b"content-length", b"%d" % length), *headers]
        await self._send({"type": "http.response.start", "status": int(status), "headers": headers})
        if length >= _LEAST_BYTES_APART and self._send_ahead:
            self._stop_watching()  # A client that has all of it may leave before this returns.
            await self._send_ahead(parts)
        else:
            parts = [b"".join(parts)]
        for left, part in enumerate(parts, 1 - len(parts)):
            await self._send({"type": "http.response.body", "body": part, "more_body": left < 0})

    async def respond_with_json(self, value: object, status: int = 200, headers: Headers = ()) -> None:
        await self.respond([_json.encode(value)], b"application/json", status, headers)

    async def send_events(self, events: Iterable[bytes], is_last: bool = False) -> None:
        """Server-sent events, each of one line. The first call starts the response."""
        if not self.has_started:
            self.has_started = self.is_streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body = b"".join([b"data: %b\n\n" % event for event in events])
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

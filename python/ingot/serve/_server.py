"""Listening, loading and draining."""

import asyncio
import contextlib
import functools
import gc
import ipaddress
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

import uvicorn
import uvloop

from ingot._core import Program, Sender
from ingot._errors import Error, OptionError
from ingot.llm import LLM
from ingot.serve._access import Access
from ingot.serve._application import Application
from ingot.serve._connection import Connection, Poller
from ingot.serve._kserve import grpc
from ingot.serve._models import Models
from ingot.serve._settings import Settings

_BACKLOG = 4096
_SENDING_THREADS = 4
_SECONDS_TO_REFUSE = 0.5
# libuv accepts one connection for each listener in a turn of its loop, and a busy loop's turns are long.
_COPIES_OF_LISTENER = 32


def note(text: str) -> None:
    with contextlib.suppress(OSError):  # Whoever read the log may have gone.
        print(text, file=sys.stderr, flush=True)


def _authority(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would die of the signal once it had drained, and gRPC must drain too."""
        yield


class Server:
    """Holds its HTTP port from the start. The arguments are those of `run`."""

    def __init__(
        self,
        host: str,
        port: int,
        grpc_port: int | None,
        api_key: str | None,
        allow_unauthenticated: bool,
        allowed_hosts: Iterable[str],
        settings: Settings,
    ) -> None:
        for name, number in {"port": port, "grpc_port": grpc_port or 0}.items():
            if type(number) is not int or not 0 <= number < 1 << 16:
                raise OptionError(f"{name} is {number!r}, but must be from 0 to 65535")
        try:
            found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError) as error:
            raise OptionError(f"host is '{host}', which is no address: {error}") from None
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        self._address = str(address[0])
        is_local = ipaddress.ip_address(self._address).is_loopback
        if not is_local and api_key is None and not allow_unauthenticated:
            raise OptionError(
                f"other machines can reach '{host}', so it needs an API key: set INGOT_API_KEY or --api-key, "
                "or pass --allow-unauthenticated"
            )
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else [*allowed_hosts]
        names += [host] if is_local else [host, socket.gethostname()]
        self.application = Application(None, settings, Access(api_key, names, any_address=not is_local))
        self._grpc_port = grpc_port
        self._poller = Poller()
        try:
            self._listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            raise Error(f"cannot listen on {_authority(host, port)}: {error.strerror}") from None

    def run(self, load: Callable[[Models], None]) -> None:
        """Answers for its health while `load` adds the models, and serves them until a signal comes."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with self._listener:
            uvloop.run(self._serve(load))

    def _http_server(self) -> uvicorn.Server:
        settings = self.application.settings
        config = uvicorn.Config(
            self.application,
            http=functools.partial(Connection, settings, Sender(_SENDING_THREADS), self._poller),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=settings.idle_timeout,
            timeout_graceful_shutdown=settings.drain_timeout,
        )
        return _HttpServer(config)

    async def _serve(self, load: Callable[[Models], None]) -> None:
        loop, models, settings = (
            asyncio.get_running_loop(),
            self.application.models,
            self.application.settings,
        )
        http, stopping, failures = self._http_server(), asyncio.Event(), list[Exception]()
        places = f"http://{_authority(self._address, self._listener.getsockname()[1])}"
        rpc = None
        if self._grpc_port is not None:
            rpc = grpc.Service(models, self.application.access, self.application.traffic)
            port = await rpc.start(_authority(self._address, self._grpc_port))
            places += f" and grpc://{_authority(self._address, port)}"

        def stop() -> None:
            http.force_exit = stopping.is_set()
            stopping.set()

        def load_all() -> None:
            try:
                load(models)
            except Exception as error:
                failures.append(error)
                with contextlib.suppress(RuntimeError):  # The loop may have ended.
                    loop.call_soon_threadsafe(stopping.set)
                return
            # A full collection of all that loading has left would stall the loop.
            gc.collect()
            gc.freeze()
            # Beside a model on the host, polling would take a processor from its kernels.
            targets = {x.program.target for versions in models.programs.values() for x in versions.values()}
            self._poller.is_on = bool(targets) and not targets & {"cpu", "ref"}
            models.is_loaded = True
            note(f"Ready on {places}")

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)
        listeners = [self._listener, *(self._listener.dup() for _ in range(_COPIES_OF_LISTENER - 1))]
        serving = asyncio.create_task(http.serve(listeners))
        serving.add_done_callback(lambda _: stopping.set())
        note(f"Listening on {places}")
        threading.Thread(target=load_all, name="ingot loader", daemon=True).start()
        sweeping = asyncio.create_task(self._close_stalled_connections(http))

        await stopping.wait()
        if models.is_loaded:
            note("Draining")
        models.is_draining = http.should_exit = True
        draining = asyncio.create_task(rpc.drain(settings.drain_timeout)) if rpc else None
        await serving
        await self._end_requests(http)
        if rpc and draining:
            await (rpc.drain(0) if http.force_exit else asyncio.sleep(0))
            await draining
        sweeping.cancel()
        if models.is_loaded:
            models.close()
        if failures:
            raise failures[0]

    async def _end_requests(self, http: uvicorn.Server) -> None:
        """Those that have outlasted the draining get a moment to tell their clients."""
        if tasks := list(http.server_state.tasks):
            for task in tasks if http.force_exit else ():  # Otherwise Uvicorn has cancelled them.
                task.cancel()
            await asyncio.wait(tasks, timeout=_SECONDS_TO_REFUSE)
            for connection in list(http.server_state.connections):
                connection.transport.abort()
            await asyncio.wait(tasks, timeout=_SECONDS_TO_REFUSE)

    async def _close_stalled_connections(self, http: uvicorn.Server) -> None:
        while True:
            await asyncio.sleep(min(1, self.application.settings.idle_timeout / 4))
            now = asyncio.get_running_loop().time()
            for connection in list(http.server_state.connections):
                connection.close_if_stalled(now)


def run(
    models: Mapping[str, Program | LLM],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int | None = 8001,
    api_key: str | None = None,
    allow_unauthenticated: bool = False,
    allowed_hosts: Iterable[str] = (),
    settings: Settings | None = None,
) -> None:
    """Serves these models by name, as `ingot serve` does, until SIGTERM or Ctrl-C. For the main thread.

    Args:
        port: 0 takes any that is free.
        grpc_port: Likewise, and None is no gRPC.
        api_key: By default, INGOT_API_KEY. It is needed for a host that other machines can reach, unless
            `allow_unauthenticated` is set.
        allowed_hosts: More names that the Host header may have. "*" allows any.
    """

    def load(served: Models) -> None:
        for name, model in models.items():
            served.add(name, model)

    if api_key is None:
        api_key = os.environ.get("INGOT_API_KEY") or None
    Server(host, port, grpc_port, api_key, allow_unauthenticated, allowed_hosts, settings or Settings()).run(
        load
    )

"""Starts `ingot serve`, and loads it from clients that are much quicker than it is."""

import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
_Result = TypeVar("_Result")

_DATATYPES = {"float16": "FP16", "float32": "FP32", "int64": "INT64"}


@contextlib.contextmanager
def serving(*words: object) -> Iterator[tuple[int, int, int]]:
    """The server's process id, its HTTP port and its gRPC port."""
    command = [sys.executable, "-m", "ingot", "serve", "--port=0", "--grpc-port=0", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.match(r"Ready on .*:(\d+) and .*:(\d+)", line):
                    yield process.pid, int(found[1]), int(found[2])
                    return
            raise RuntimeError("the server has not started")
        finally:
            process.terminate()
            print(
                f"{process.communicate()[1]}The server's exit status is {process.returncode}", file=sys.stderr
            )


def is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /v2/health/ready HTTP/1.1\r\nhost: localhost\r\n\r\n")
        return connection.recv(4096).startswith(b"HTTP/1.1 200")
    return False


def post(path: str, body: bytes, headers: str = "") -> bytes:
    return (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n{headers}\r\n".encode()
        + body
    )


def infer_request(model: str, inputs: Arrays) -> bytes:
    """With binary tensors both ways."""
    described = [
        {
            "name": name,
            "datatype": _DATATYPES[x.dtype.name],
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for name, x in inputs.items()
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(x.tobytes() for x in inputs.values())])
    return post(f"/v2/models/{model}/infer", body, f"inference-header-content-length: {len(head)}\r\n")


def body_length(head: bytes) -> int:
    return int(head.split(b"\ncontent-length: ")[1].split(b"\r")[0])


def ending_of(body: bytes | memoryview, like: NDArray[Any]) -> NDArray[Any]:
    """The last output of a binary answer."""
    return np.frombuffer(body[-like.nbytes :], like.dtype).reshape(like.shape)


async def connect(port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection("127.0.0.1", port, limit=1 << 26)


async def read_answer(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(body_length(head))


def time_alone(port: int, request: bytes, count: int, pause: float) -> list[float]:
    """The seconds of each request, one at a time on a blocking socket."""
    seconds, buffer = [], memoryview(bytearray(1 << 24))
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for _ in range(count):
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            connection.sendall(request)
            size = connection.recv_into(buffer)
            head, blank, _ = bytes(buffer[: min(size, 512)]).partition(b"\r\n\r\n")
            while size < len(head + blank) + body_length(head):
                size += connection.recv_into(buffer[size:])
            seconds.append(time.perf_counter() - start)
            assert head.startswith(b"HTTP/1.1 200"), bytes(buffer[:size])
    return seconds


_Client = Callable[..., Coroutine[Any, Any, _Result]]


def _run_clients(client: _Client[_Result], share: Sequence[tuple[Any, ...]], start: float) -> list[_Result]:
    async def run() -> list[_Result]:
        await asyncio.sleep(start - time.monotonic())
        return await asyncio.gather(*(client(*arguments) for arguments in share))

    return asyncio.run(run())


def run_clients(
    client: _Client[_Result], arguments: Sequence[tuple[Any, ...]], processes: int
) -> list[_Result]:
    """Each tuple starts one client. They are spread over the processes, and start together."""
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        start = time.monotonic() + 0.2
        shares = [(client, arguments[number::processes], start) for number in range(processes)]
        return [result for results in pool.starmap(_run_clients, shares, chunksize=1) for result in results]

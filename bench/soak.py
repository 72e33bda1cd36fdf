"""Overloads `ingot serve` for minutes, with malformed requests and dropped connections mixed in.

python bench/soak.py [--seconds 600] [--model FOLDER] [--share 1]

It fails on a wrong answer, a timeout, a server's error or memory that grows. With a language model, texts are
asked for and dropped too. `--share 0.15` suspends the server for all but that share of each tenth of a
second, so that twice its capacity takes little CPU time.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc.aio as triton
from numpy.typing import NDArray

import ingot
from server_load import connect, ending_of, infer_request, post, read_answer, serving

ROWS, WIDTH, WORK = 1000, 256, 1024
TABLE = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
PATIENCE = 20
MOST_GROWTH = 8 << 20
# An attempt's name and its outcome.
Kind = tuple[str, str]
Attempt = Callable[[], Coroutine[Any, Any, str]]


def save_model(file: Path) -> None:
    """y = TABLE[i] + x, so an answer shows whose it is, and an index can be at fault. `work` takes time."""
    b = ingot.ModelBuilder()
    rows = b.node("Gather", b.weight("table", TABLE), b.input("i", "int64", ["batch"]))
    x = b.input("x", "float32", ["batch", WIDTH])
    matrix = np.resize(TABLE, (WORK, WORK))
    outer = b.node("Tanh", b.node("Mul", b.node("Unsqueeze", x, b.integers([2])), b.weight("row", matrix[0])))
    product = b.node("MatMul", outer, b.weight("matrix", matrix))
    b.output("work", b.node("ReduceMax", product, b.integers([1, 2])))
    b.output("y", b.node("Add", rows, x))
    ingot.compile(b.build(), "cpu", threads=1).save(file)


def resident_bytes(process: int) -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4096


class Clients:
    """Each attempt returns its outcome. One in capitals is a failure."""

    def __init__(self, port: int, grpc_port: int, texts: dict[str, str]) -> None:
        self.port, self.texts = port, texts
        self.grpc = triton.InferenceServerClient(f"127.0.0.1:{grpc_port}")
        self.random, self.noise = random.Random(0), np.random.default_rng(0)

    def inputs(self) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        i, x = self.noise.integers(0, ROWS, 1), self.noise.standard_normal((1, WIDTH), np.float32)
        return {"i": i, "x": x}, TABLE[i] + x

    async def exchange(self, request: bytes) -> tuple[int, bytes]:
        reader, writer = await connect(self.port)
        try:
            writer.write(request)
            return await read_answer(reader)
        finally:
            writer.close()

    async def by_http(self) -> str:
        inputs, expected = self.inputs()
        status, body = await self.exchange(infer_request("table", inputs))
        if status != 200:
            return "refused" if status == 503 else f"STATUS {status}"
        return "right" if np.array_equal(ending_of(body, expected), expected) else "WRONG"

    async def by_grpc(self) -> str:
        inputs, expected = self.inputs()
        given = [
            triton.InferInput(name, list(x.shape), datatype).set_data_from_numpy(x)
            for (name, x), datatype in zip(inputs.items(), ("INT64", "FP32"), strict=True)
        ]
        try:
            result = await self.grpc.infer("table", given)
        except triton.InferenceServerException as error:
            return "refused" if "UNAVAILABLE" in error.status() else str(error.status()).upper()
        return "right" if np.array_equal(result.as_numpy("y"), expected) else "WRONG"

    async def at_fault(self) -> str:
        status, _ = await self.exchange(infer_request("table", self.inputs()[0] | {"i": np.array([ROWS])}))
        return {400: "rejected", 503: "refused"}.get(status, f"STATUS {status}")

    async def malformed(self) -> str:
        whole = infer_request("table", self.inputs()[0])
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[whole.index(b"{") + self.random.randrange(200)] = self.random.randrange(256)
        others = [
            b"\x00garbage\r\n\r\n",
            post("/v2/models/table/infer", b"[" * 5000),
            post("/v1/completions", b"{}"),
        ]
        status, _ = await self.exchange(self.random.choice([bytes(damaged), *others]))
        return (
            "rejected" if 400 <= status < 500 else "harmless" if status in (200, 503) else f"STATUS {status}"
        )

    def completion(self, prompt: str, **fields: object) -> bytes:
        fields = {"model": "llm", "prompt": prompt, "max_tokens": 8, "temperature": 0} | fields
        return post("/v1/completions", json.dumps(fields).encode())

    async def dropped(self) -> str:
        request = infer_request("table", self.inputs()[0])
        if self.texts and self.random.random() < 0.2:
            request = self.completion("Dropped", stream=True, max_tokens=100)
        _, writer = await connect(self.port)
        writer.write(request[: self.random.choice([len(request), self.random.randrange(len(request))])])
        await asyncio.sleep(self.random.choice([0, 0.002, 0.3]))
        writer.transport.abort()
        return "dropped"

    async def completed(self) -> str:
        prompt, text = self.random.choice(list(self.texts.items()))
        status, body = await self.exchange(self.completion(prompt))
        if status != 200:
            return "refused" if status == 503 else f"STATUS {status}"
        return "right text" if json.loads(body)["choices"][0]["text"] == text else "WRONG TEXT"


async def measure_capacity(clients: Clients, seconds: float) -> float:
    async def keep_asking() -> int:
        count = 0
        while time.monotonic() < end:
            count += await clients.by_http() == "right" and time.monotonic() < end
        return count

    end = time.monotonic() + seconds
    return sum(await asyncio.gather(*(keep_asking() for _ in range(32)))) / seconds


async def soak(process: int, port: int, grpc_port: int, texts: dict[str, str], seconds: float) -> bool:
    clients, outcomes = Clients(port, grpc_port, texts), collections.Counter[Kind]()
    slowest, tasks = collections.defaultdict[Kind, float](float), set[asyncio.Task[None]]()

    async def attempt(action: Attempt) -> None:
        start = time.monotonic()
        try:
            outcome = await asyncio.wait_for(action(), PATIENCE)
        except (asyncio.TimeoutError, OSError, EOFError) as error:
            outcome = type(error).__name__.upper()
        kind = (action.__name__, outcome)
        outcomes[kind] += 1
        slowest[kind] = max(slowest[kind], time.monotonic() - start)

    capacity = await measure_capacity(clients, 10)
    print(f"capacity: {capacity:.0f} requests a second", flush=True)
    # In multiples of the capacity.
    rates: dict[Attempt, float] = {clients.by_http: 1.5, clients.by_grpc: 0.5, clients.at_fault: 0.1}
    rates |= {clients.malformed: 0.2, clients.dropped: 0.2, clients.completed: 0.02 * bool(texts)}
    start = due = time.monotonic()
    memory: list[int] = []
    while due < start + seconds:
        # Arrivals do not wait for answers.
        due += clients.random.expovariate(capacity * sum(rates.values()))
        await asyncio.sleep(due - time.monotonic())
        task = asyncio.create_task(attempt(*clients.random.choices(list(rates), list(rates.values()))))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        if due - start >= len(memory) * seconds / 10:
            memory.append(resident_bytes(process))
    await asyncio.gather(*tasks)
    await clients.grpc.close()
    memory.append(resident_bytes(process))

    for kind, count in sorted(outcomes.items()):
        print(f"{', '.join(kind)}: {count}, the slowest in {slowest[kind]:.2f} s")
    print(f"resident MiB at each tenth: {[round(size / 2**20, 1) for size in memory]}")
    is_flat = max(memory[2:]) - memory[2] < MOST_GROWTH
    seen = {outcome for _, outcome in outcomes}
    return is_flat and seen >= {"right", "refused"} and not any(map(str.isupper, seen))


@contextlib.contextmanager
def slowed(process: int, share: float) -> Iterator[None]:
    def suspend_often() -> None:
        while share < 1 and not is_over.wait(0.1 * share):
            os.kill(process, signal.SIGSTOP)
            time.sleep(0.1 * (1 - share))
            os.kill(process, signal.SIGCONT)

    is_over, thread = threading.Event(), threading.Thread(target=suspend_often)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--model", help="a small language model")
    parser.add_argument("--share", type=float, default=1, help="of the time, in which the server runs")
    given = parser.parse_args()
    texts, words = {}, list[str]()
    if given.model:
        prompts = [f"Count from {number}:" for number in range(8)]
        results = ingot.LLM(given.model, "cpu").generate(prompts, 8, temperature=0)
        texts = {prompt: result.text or "" for prompt, result in zip(prompts, results, strict=True)}
        words = [f"llm={given.model}", "--threads=1"]
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder) / "table.ingot")
        limits = ["--max-batch-size=4", "--max-queue-size=64"]
        with (
            serving(f"{folder}/table.ingot", *words, "--cpu", *limits) as (process, port, grpc_port),
            slowed(process, given.share),
        ):
            sys.exit(not asyncio.run(soak(process, port, grpc_port, texts, given.seconds)))


if __name__ == "__main__":
    main()

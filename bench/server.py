"""Times `ingot serve` beside the same work in process.

python bench/server.py bert [--output pooled hidden]   # one row of 128 tokens, alone and from 64 connections
python bench/server.py streams [--model FOLDER]        # 256 streaming clients beside llm.generate
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ingot
import ingot.serve
from server_load import (
    Arrays,
    connect,
    ending_of,
    infer_request,
    is_ready,
    post,
    read_answer,
    run_clients,
    time_alone,
)

LENGTH, CONNECTIONS = 128, 64
# Between lone requests. After the longer one, every thread has gone to sleep.
PAUSES = (0, 0.003)
STREAMS, PROMPT_TOKENS, NEW_TOKENS, TURNS = 256, 64, 256, 3
# Llama 3.2 1B's sizes.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def bert_request(seed: int) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(seed)
    mask = np.arange(LENGTH) < random.integers(96, LENGTH + 1, (1, 1))
    return {"input_ids": random.integers(1000, 30000, (1, LENGTH)), "attention_mask": mask.astype(np.int64)}


def bert(layers: int, output: str) -> ingot.Model:
    """BERT-base with random weights. It gives the pooler's row, or the whole hidden state."""
    b, width, heads = ingot.ModelBuilder(opset=20), 768, 12
    noise, starts = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02, itertools.count()

    def weight(*shape: int, mean: float = 0) -> str:
        return b.constant(np.resize(noise[next(starts) :], shape) + np.float32(mean))

    def linear(x: str, inputs: int = width, outputs: int = width) -> str:
        return b.node("Add", b.node("MatMul", x, weight(inputs, outputs)), weight(outputs))

    def normed_sum(x: str, y: str) -> str:
        return b.node("LayerNormalization", b.node("Add", x, y), weight(width, mean=1), weight(width))

    def by_head(x: str, *order: int) -> str:
        return b.node(
            "Transpose", b.node("Reshape", linear(x), b.integers([0, 0, heads, -1])), perm=list(order)
        )

    ids, mask = (b.input(name, "int64", ["batch", LENGTH]) for name in ("input_ids", "attention_mask"))
    x = normed_sum(b.node("Gather", weight(30522, width), ids), weight(LENGTH, width))
    is_seen = b.node("Unsqueeze", b.node("Cast", mask, to=9), b.integers([1, 2]))
    bias = b.node("Where", is_seen, b.scalar(0, "float32"), b.scalar(-10000, "float32"))
    for _ in range(layers):
        scores = b.node("MatMul", by_head(x, 0, 2, 1, 3), by_head(x, 0, 2, 3, 1))
        shares = b.node("Softmax", b.node("Add", b.node("Mul", scores, b.scalar(0.125, "float32")), bias))
        mixed = b.node("Transpose", b.node("MatMul", shares, by_head(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        x = normed_sum(x, linear(b.node("Reshape", mixed, b.integers([0, 0, width]))))
        x = normed_sum(x, linear(b.node("Gelu", linear(x, outputs=4 * width)), inputs=4 * width))
    if output == "pooled":
        x = b.node("Tanh", linear(b.node("Gather", x, b.scalar(0, "int64"), axis=1)))
    b.output(output, x)
    return b.build()


def time_in_process(program: ingot.Program, runs: int, pause: float) -> float:
    seconds, request = [], bert_request(0)
    for _ in range(runs):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        program.run(request)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def prepare_bert(given: argparse.Namespace, output: str) -> tuple[ingot.Program, object]:
    """With the median seconds for each pause, and each connection's answer."""
    program = ingot.compile(bert(given.layers or 12, output), given.target, precision="fp16", tune=given.tune)
    answers = [np.asarray(program.run(bert_request(seed))[output]) for seed in range(CONNECTIONS)]
    return program, ([time_in_process(program, given.runs, pause) for pause in PAUSES], answers)


async def keep_asking(
    port: int, model: str, inputs: Arrays, expected: NDArray[Any], seconds: float
) -> list[float]:
    """Each request's latency, after a fifth of the time to settle."""
    (reader, writer), request = await connect(port), infer_request(model, inputs)
    begin, latencies = time.monotonic() + seconds / 5, []
    while (start := time.monotonic()) < begin + seconds:
        writer.write(request)
        status, body = await read_answer(reader)
        assert status == 200, body
        if start >= begin:
            latencies.append(time.monotonic() - start)
        if len(latencies) % 16 == 1:
            assert np.linalg.norm(ending_of(body, expected) - expected) < 0.02 * np.linalg.norm(expected)
    writer.close()
    return latencies


@contextlib.contextmanager
def hosting(prepare: Callable[..., tuple[Any, object]], *arguments: object) -> Iterator[tuple[int, Any]]:
    """Another process prepares and measures a model, and serves it. Gives the port and the figures."""

    def host() -> None:
        model, figures = prepare(*arguments)
        sending.send(figures)
        ingot.serve.run({"model": model}, port=port, grpc_port=None)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    receiving, sending = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=host)
    process.start()
    sending.close()
    try:
        figures = receiving.recv()
        while process.is_alive() and not is_ready(port):
            time.sleep(0.05)
        yield port, figures
    finally:
        process.terminate()


def time_bert(given: argparse.Namespace) -> None:
    for output in given.output:
        with hosting(prepare_bert, given, output) as (port, (in_process, answers)):
            clients = [
                (port, "model", bert_request(n), answers[n], given.seconds) for n in range(CONNECTIONS)
            ]
            latencies = np.concatenate(run_clients(keep_asking, clients, given.processes))
            median, worst = 1e3 * np.quantile(latencies, [0.5, 0.99])
            print(f"{output}, with answers of {answers[0].nbytes} bytes:")
            print(f"  {CONNECTIONS} connections: {len(latencies) / given.seconds:.0f} requests a second")
            print(f"  their median takes {median:.2f} ms, and 99% at most {worst:.2f} ms")
            for pause, base in zip(PAUSES, in_process, strict=True):
                seconds = time_alone(port, infer_request("model", bert_request(0)), given.runs, pause)
                served = 1e6 * statistics.median(seconds)
                print(
                    f"  alone, {1e3 * pause:.0f} ms apart: {served:.0f} us, and {1e6 * base:.0f} in process"
                )


def save_llama(folder: Path, layers: int) -> None:
    """With random weights, and a byte-level tokenizer of made-up words."""
    import ml_dtypes
    import tokenizers
    from safetensors.numpy import save_file

    width, inner, vocabulary = (
        int(str(LLAMA[key])) for key in ("hidden_size", "intermediate_size", "vocab_size")
    )
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    for layer in (f"layers.{number}." for number in range(layers)):
        shapes |= {f"{layer}{name}_layernorm": (width,) for name in ("input", "post_attention")}
        shapes |= {
            f"{layer}self_attn.{name}_proj": (width // (4 if name in "kv" else 1), width) for name in "qkvo"
        }
        shapes |= {f"{layer}mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
        shapes[f"{layer}mlp.down_proj"] = (width, inner)
    noise = (np.random.default_rng(0).standard_normal(1_000_003) * 0.02).astype(ml_dtypes.bfloat16)
    weights = {
        f"model.{name}.weight": np.resize(np.roll(noise, number), shape)
        if len(shape) == 2
        else np.ones(shape, noise.dtype)
        for number, (name, shape) in enumerate(shapes.items())
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{n:x}": n for n in range(vocabulary)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def prompts_of(turn: int) -> list[list[int]]:
    """Each turn has its own, which no cache holds."""
    return [row.tolist() for row in np.random.default_rng(turn).integers(2, 250, (STREAMS, PROMPT_TOKENS))]


def rate_in_process(llm: ingot.LLM, turn: int) -> float:
    prompts, start = prompts_of(turn), time.monotonic()
    llm.generate(prompts, NEW_TOKENS, temperature=0, ignore_eos=True)
    return STREAMS * NEW_TOKENS / (time.monotonic() - start)


def prepare_llm(given: argparse.Namespace) -> tuple[ingot.LLM, object]:
    with tempfile.TemporaryDirectory() as folder:
        if given.model is None:
            save_llama(Path(folder), given.layers or 16)
        llm = ingot.LLM(given.model or folder, given.target)
    llm.warmup()
    return llm, [round(rate_in_process(llm, turn)) for turn in range(TURNS)]


async def stream(port: int, prompt: list[int]) -> tuple[float, float, int]:
    """Its start, its end, and its number of chunks."""
    fields = {
        "model": "model",
        "prompt": prompt,
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
    }
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    start = time.monotonic()
    reader, writer = await connect(port)
    writer.write(post("/v1/completions", json.dumps(fields).encode()))
    text = await reader.readuntil(b"data: [DONE]")
    writer.close()
    assert b'"completion_tokens":%d' % NEW_TOKENS in text
    return start, time.monotonic(), text.count(b"data: ")


def time_streams(given: argparse.Namespace) -> None:
    with hosting(prepare_llm, given) as (port, in_process):
        print(f"llm.generate: {in_process} tokens a second")
        served = []
        for prompts in map(prompts_of, range(TURNS, 2 * TURNS)):
            results = run_clients(stream, [(port, prompt) for prompt in prompts], given.processes)
            starts, ends, chunks = zip(*results, strict=True)
            served.append(STREAMS * NEW_TOKENS / (max(ends) - min(starts)))
            print(f"{STREAMS} streams: {served[-1]:.0f}, each in about {statistics.median(chunks)} chunks")
    print(f"the medians' ratio: {statistics.median(served) / statistics.median(in_process):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["bert", "streams"])
    parser.add_argument("--target", default="auto")
    parser.add_argument("--tune", default="quick", help="for BERT")
    parser.add_argument("--output", nargs="+", choices=["pooled", "hidden"], default=["pooled", "hidden"])
    parser.add_argument("--model", help="a language model; by default, a random one of Llama 3.2 1B's sizes")
    parser.add_argument("--layers", type=int, help="for a smaller random model")
    parser.add_argument("--processes", type=int, default=8, help="for the clients")
    parser.add_argument("--runs", type=int, default=300, help="of a lone request")
    parser.add_argument("--seconds", type=float, default=3, help="under load")
    given = parser.parse_args()
    {"bert": time_bert, "streams": time_streams}[given.case](given)


if __name__ == "__main__":
    main()

"""Times `ingot serve` beside the same work in process.

python bench/server.py bert [--output pooled hidden]   # one row of 128 tokens, alone and from 64 connections
python bench/server.py streams [--model FOLDER]        # 256 streaming clients beside llm.generate
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ingot
from server_load import (
    Arrays,
    connect,
    ending_of,
    infer_request,
    post,
    read_answer,
    run_clients,
    serving,
    time_alone,
)

LENGTH, CONNECTIONS = 128, 64
STREAMS, PROMPT_TOKENS, NEW_TOKENS = 256, 64, 256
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


def save_bert(given: argparse.Namespace) -> None:
    """transformers' BERT-base with random weights, once for each output."""
    import torch
    from transformers import BertConfig, BertModel

    class Bert(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = BertModel(BertConfig(num_hidden_layers=given.layers or 12))

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            result = self.model(input_ids=input_ids, attention_mask=attention_mask)
            return result.pooler_output, result.last_hidden_state

    sample = tuple(torch.from_numpy(x).repeat(2, 1) for x in bert_request(0).values())
    rows = {0: torch.export.Dim("batch")}
    model = ingot._compile.as_model(torch.export.export(Bert().eval(), sample, dynamic_shapes=[rows, rows]))
    for output in given.output:
        name = model.outputs[("pooled", "hidden").index(output)].name
        program = ingot.compile(model, given.target, precision=given.precision, outputs=[name])
        with ingot.Batcher(program) as batcher:
            assert batcher.warmup(bert_request(0))
        program.save(given.folder / f"{output}.ingot")


def run_in_process(file: Path, runs: int, pause: float) -> tuple[list[float], list[NDArray[Any]]]:
    """The median seconds without a pause and with it, and each connection's answer."""
    program, request, medians = ingot.load(file), bert_request(0), []
    for wait in (0, pause):
        seconds = []
        for _ in range(runs):
            if wait:
                time.sleep(wait)
            start = time.perf_counter()
            program.run(request)
            seconds.append(time.perf_counter() - start)
        medians.append(statistics.median(seconds))
    answers = [program.run(bert_request(seed)) for seed in range(CONNECTIONS)]
    return medians, [np.asarray(*answer.values()) for answer in answers]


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


def apart(function: Any, *arguments: object) -> Any:
    """In a process of its own, which gives the GPU back, and leaves this one free to fork."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_bert(given: argparse.Namespace) -> None:
    pause = 0.003
    if not all((given.folder / f"{output}.ingot").exists() for output in given.output):
        apart(save_bert, given)
    for output in given.output * (given.seconds > 0):
        file = given.folder / f"{output}.ingot"
        in_process, answers = apart(run_in_process, file, given.runs, pause)
        with serving(file) as (_, port, _):
            for wait, base in zip((0, pause), in_process, strict=True):
                served = statistics.median(
                    time_alone(port, infer_request(output, bert_request(0)), given.runs, wait)
                )
                print(
                    f"{output}, alone, {1e3 * wait:.0f} ms apart: "
                    f"{1e6 * served:.0f} us, and {1e6 * base:.0f} in process"
                )
            clients = [(port, output, bert_request(n), answers[n], given.seconds) for n in range(CONNECTIONS)]
            latencies = np.concatenate(run_clients(keep_asking, clients, given.processes))
            median, worst = 1e3 * np.quantile(latencies, [0.5, 0.99])
            print(
                f"{output}, {CONNECTIONS} connections, answers of {answers[0].nbytes} bytes: "
                f"{len(latencies) / given.seconds:.0f} a second, "
                f"median {median:.2f} ms, 99% within {worst:.2f} ms"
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
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{n:x}": n for n in range(vocabulary)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def prompts_of(turn: int) -> list[list[int]]:
    """Each turn has its own, which no cache holds."""
    return [row.tolist() for row in np.random.default_rng(turn).integers(2, 250, (STREAMS, PROMPT_TOKENS))]


def generate_in_process(given: argparse.Namespace, turns: int) -> list[float]:
    llm, rates = ingot.LLM(given.model, given.target), []
    llm.warmup()
    for prompts in map(prompts_of, range(turns)):
        start = time.monotonic()
        llm.generate(prompts, NEW_TOKENS, temperature=0, ignore_eos=True)
        rates.append(STREAMS * NEW_TOKENS / (time.monotonic() - start))
    return rates


async def stream(port: int, prompt: list[int]) -> tuple[float, float, int]:
    """Its start, its end, and its number of chunks."""
    fields = {
        "model": "llm",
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
    if given.model is None:
        given.model = given.folder / "llama"
        if not given.model.exists():
            save_llama(given.model, given.layers or 16)
    turns = 3 if given.seconds > 0 else 0
    in_process, served = apart(generate_in_process, given, turns), []
    if not turns:
        return
    with serving(f"llm={given.model}", "--target", given.target) as (_, port, _):
        for prompts in map(prompts_of, range(turns)):
            starts, ends, chunks = zip(
                *run_clients(stream, [(port, x) for x in prompts], given.processes), strict=True
            )
            served.append(STREAMS * NEW_TOKENS / (max(ends) - min(starts)))
    print(f"llm.generate: {[round(rate) for rate in in_process]} tokens a second")
    print(
        f"{STREAMS} streams: {[round(rate) for rate in served]}, each in {statistics.median(chunks)} chunks"
    )
    print(f"the medians' ratio: {statistics.median(served) / statistics.median(in_process):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["bert", "streams"])
    parser.add_argument("--target", default="auto")
    parser.add_argument("--precision", default="fp16", help="BERT's")
    parser.add_argument("--output", nargs="+", choices=["pooled", "hidden"], default=["pooled", "hidden"])
    parser.add_argument(
        "--model", type=Path, help="a language model; by default, a random one of Llama 3.2 1B's sizes"
    )
    parser.add_argument("--layers", type=int, help="for a smaller random model")
    parser.add_argument("--folder", type=Path, help="keeps the random models for the next run")
    parser.add_argument("--processes", type=int, default=8, help="for the clients")
    parser.add_argument("--runs", type=int, default=300, help="of a lone request")
    parser.add_argument(
        "--seconds", type=float, default=3, help="under load; 0 only makes and compiles the models"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given.folder = given.folder or Path(scratch)
        given.folder.mkdir(exist_ok=True)
        {"bert": time_bert, "streams": time_streams}[given.case](given)


if __name__ == "__main__":
    main()

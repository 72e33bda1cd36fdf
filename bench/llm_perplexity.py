"""A language model's perplexity on a text, with its weights as `ingot.LLM` quantizes them.

Ingot runs each model, held to the text by token masks, so the figures include any rounding of activations and
of the KV cache. The baseline is transformers in fp32. GPTQ's samples come from the first half of the text,
and the perplexity from the second.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import ingot

LENGTH = 512


def passages(tokens: list[int], count: int) -> list[list[int]]:
    return [
        tokens[start : start + LENGTH] for start in np.linspace(0, len(tokens) - LENGTH, count).astype(int)
    ]


def exact_perplexity(name: str, tests: list[list[int]]) -> float:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return float(np.exp(np.mean([model(row, labels=row).loss for row in torch.tensor(tests)[:, None]])))


def perplexity(llm: ingot.LLM, tests: list[list[int]]) -> float:
    engine = llm._engine
    settings: dict[str, object] = {
        "max_tokens": LENGTH - 1,
        "ignore_eos": True,
        "logprobs": True,
        "is_constrained": True,
    }
    generation = engine.start([test[:1] for test in tests], settings)
    rests = [iter(test[1:]) for test in tests]

    def allow_next(number: int) -> None:
        mask = 1 << next(rests[number])
        generation.allow(number, mask.to_bytes(4 * -(-engine.vocabulary // 32), "little"))

    for number in range(len(tests)):
        allow_next(number)
    logprobs = []
    while news := generation.read():
        for number, _, values, finish_reason in news:
            logprobs += values
            if not finish_reason:
                allow_next(number)
    return float(np.exp(-np.mean(logprobs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="auto")
    parser.add_argument(
        "--samples", type=int, default=16, help=f"passages of {LENGTH} tokens to calibrate on"
    )
    parser.add_argument("--tests", type=int, default=4, help="passages to evaluate")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text())["input_ids"]
    samples = passages(tokens[: len(tokens) // 2], arguments.samples)
    tests = passages(tokens[len(tokens) // 2 :], arguments.tests)
    exact = exact_perplexity(arguments.model, tests)
    print(f"fp32: {exact:.3f}", flush=True)
    for precision, calibration in (("int8", None), ("fp8", None), ("int4", None), ("int4", samples)):
        start = time.perf_counter()
        llm = ingot.LLM(arguments.model, arguments.target, precision=precision, calibration=calibration)
        seconds = time.perf_counter() - start
        value = perplexity(llm, tests)
        method = " with GPTQ" if calibration else ""
        print(
            f"{precision}{method}: {value:.3f} ({value / exact - 1:+.1%}), made in {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

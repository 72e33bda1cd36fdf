"""A language model's perplexity on a text, with its weights as `ingot.LLM` quantizes them.

Each model is saved, and transformers evaluates it in fp32. GPTQ's samples come from the first half of the
text, and the perplexity from the second.
"""

import argparse
import tempfile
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


def perplexity(folder: str, tests: list[list[int]], is_quantized: bool) -> float:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if is_quantized:
        # Ingot multiplies by a tied head in int8, but only the embeddings are saved.
        scales = model.lm_head.weight.abs().amax(1, keepdim=True) / 127
        model.lm_head.weight = torch.nn.Parameter((model.lm_head.weight / scales).round() * scales)
    return float(np.exp(np.mean([model(row, labels=row).loss for row in torch.tensor(tests)[:, None]])))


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
    exact = perplexity(arguments.model, tests, is_quantized=False)
    print(f"fp32: {exact:.3f}", flush=True)
    for precision, calibration in (("int8", None), ("fp8", None), ("int4", None), ("int4", samples)):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            ingot.LLM(arguments.model, arguments.target, precision=precision, calibration=calibration).save(
                folder
            )
            seconds = time.perf_counter() - start
            value = perplexity(folder, tests, is_quantized=True)
        method = " with GPTQ" if calibration else ""
        print(
            f"{precision}{method}: {value:.3f} ({value / exact - 1:+.1%}), made in {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

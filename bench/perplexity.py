"""Trained GPT-2's perplexity on a text in fp32, and in int4 with plain rounding and with GPTQ.

The samples come from the first half of the text, and the perplexity from the second. The command fails if
GPTQ raises the perplexity by more than 0.7 times what plain rounding does.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import ingot

GPT2 = "openai-community/gpt2"
LENGTH = 512
MOST_RISE = 0.7


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")

    def forward(self, tokens: Any) -> Any:
        return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


def exported(folder: Path) -> Path:
    path = folder / f"gpt2_logits_{LENGTH}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        example = (torch.ones(1, LENGTH, dtype=torch.long),)
        with torch.no_grad():
            torch.onnx.export(
                Logits().eval(), example, draft, input_names=["tokens"], output_names=["logits"], dynamo=False
            )
        draft.replace(path)
    return path


def passages(tokens: list[int], count: int) -> list[NDArray[np.int64]]:
    if len(tokens) < count * LENGTH:
        sys.exit(f"half of the text has {len(tokens)} tokens, but {count * LENGTH} are needed")
    starts = np.linspace(0, len(tokens) - LENGTH, count).astype(int)
    return [np.array([tokens[start : start + LENGTH]]) for start in starts]


def perplexity(program: ingot.Program, tests: list[NDArray[np.int64]]) -> float:
    losses = []
    for tokens in tests:
        logits = torch.from_dlpack(program.run({"tokens": tokens})["logits"])
        losses.append(torch.nn.functional.cross_entropy(logits[0, :-1], torch.tensor(tokens[0, 1:])).item())
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--models", type=Path, default=Path(__file__).parents[1] / "build" / "models")
    parser.add_argument(
        "--samples", type=int, default=16, help=f"passages of {LENGTH} tokens to calibrate on"
    )
    parser.add_argument("--tests", type=int, default=8, help="passages to measure on")
    parser.add_argument("--head", action="store_true", help="also quantize the output layer")
    arguments = parser.parse_args()

    words = " ".join(arguments.text.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(words, verbose=False)["input_ids"]
    samples = [{"tokens": passage} for passage in passages(tokens[: len(tokens) // 2], arguments.samples)]
    tests = passages(tokens[len(tokens) // 2 :], arguments.tests)
    model = ingot.read_onnx(exported(arguments.models))
    four_bits: dict[str, Any] = {"precision": "int4", "keep_float": [] if arguments.head else ["*lm_head*"]}

    results = {}
    for name, options in {
        "fp32": {},
        "plain": four_bits,
        "gptq": {**four_bits, "calibration": samples},
    }.items():
        start = time.perf_counter()
        program = ingot.compile(model, arguments.target, **options)
        seconds = time.perf_counter() - start
        results[name] = perplexity(program, tests)
        print(f"{name:6} perplexity {results[name]:8.3f}, compiled in {seconds:.1f} s", flush=True)
    ratio = (results["gptq"] - results["fp32"]) / (results["plain"] - results["fp32"])
    print(f"GPTQ's rise is {ratio:.2f} times that of plain rounding")
    sys.exit(ratio > MOST_RISE)


if __name__ == "__main__":
    main()

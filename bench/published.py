"""Runs published ONNX files as they are downloaded, on the CPU, beside ONNX Runtime.

A dynamically quantized model magnifies the last bit of each sum, so two right engines can differ by as much
as each does from the float model. So that difference is shown too.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, list_repo_files
from numpy.typing import NDArray

import ingot
from metrics import latency_ms, relative_error
from samples import Arrays


def sentence(length: int) -> Arrays:
    words = np.random.default_rng(length).integers(2000, 8000, (1, length))
    words[0, [0, -1]] = 101, 102
    return {"input_ids": words, "attention_mask": np.ones_like(words), "token_type_ids": np.zeros_like(words)}


def utterance(length: int) -> Arrays:
    random = np.random.default_rng(length)
    return {
        "input_ids": np.pad(random.integers(43, 68, (1, length)), ((0, 0), (1, 1))),
        "style": 0.1 * random.standard_normal((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }


# Each has its inputs, and twelve lengths, of which the last is timed.
MODELS: dict[str, tuple[str, Callable[[int], Arrays], range]] = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", sentence, range(18, 129, 10)),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", utterance, range(1, 13)),
}


def difference(got: NDArray[Any], expected: NDArray[Any]) -> str:
    if got.shape != expected.shape:
        return f"{got.size} values against {expected.size}"
    return f"{relative_error([got], expected.ravel()):.1e}"


def compare(name: str, threads: int) -> None:
    repository, inputs_of, lengths = MODELS[name]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    inputs, exact = inputs_of(lengths[-1]), None
    files = sorted(file for file in list_repo_files(repository) if file.endswith(".onnx"))
    for file in files:
        path = hf_hub_download(repository, file)
        program = ingot.compile(path, "cpu", threads=threads)
        for length in lengths:
            ours = np.asarray(next(iter(program.run(inputs_of(length)).values())))
        own_ms = latency_ms(functools.partial(program.run, inputs), patience_s=2)
        session = onnxruntime.InferenceSession(path, options)
        theirs = session.run(None, inputs)[0]
        their_ms = latency_ms(functools.partial(session.run, None, inputs), patience_s=2)
        exact = theirs if exact is None else exact
        print(
            f"{name} {file}: {own_ms:.2f} ms against {their_ms:.2f}, "
            f"{program.stats()['lowerings']} lowerings; "
            f"differs by {difference(ours, theirs)}; from {files[0]}, Ingot by {difference(ours, exact)} "
            f"and ONNX Runtime by {difference(theirs, exact)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    for name in arguments.names:
        compare(name, arguments.threads)


if __name__ == "__main__":
    main()

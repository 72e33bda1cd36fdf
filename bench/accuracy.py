"""Prints what 8 bits cost three trained models and a random one, beside ONNX Runtime's static quantizer.

Every method calibrates on the same samples, and is judged on others.
Exits with 1 if Ingot's int8 error is over 0.9 times the lower of ONNX Runtime's two.
"""

import argparse
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnxruntime import quantization
from tokenizers import BertWordPieceTokenizer, Tokenizer

import ingot
from metrics import relative_error
from samples import Arrays

Run = Callable[[Arrays], NDArray[Any]]

MOST_ERROR_RATIO = 0.9
CALIBRATION_PHOTOGRAPHS = ("astronaut", "rocket", "coins", "grass")
TEST_PHOTOGRAPHS = ("chelsea", "coffee", "camera", "brick", "hubble_deep_field", "retina", "clock", "moon")
CALIBRATION_SENTENCES, TEST_SENTENCES, TOKENS, BATCH = 32, 64, 32, 8


@dataclass(frozen=True)
class Case:
    model: Path
    calibration: list[Arrays]
    test: list[Arrays]
    top1: Callable[[NDArray[Any]], NDArray[Any]] = lambda logits: logits.argmax(1)


def crops(name: str) -> Arrays:
    """The whole photograph and a close-up of its middle, as ImageNet classifiers take them."""
    from PIL import Image, ImageOps
    from skimage import data

    image = Image.fromarray(getattr(data, name)()).convert("RGB")
    pixels = np.stack([np.asarray(ImageOps.fit(image, (224, 224), bleed=bleed)) for bleed in (0, 0.2)])
    normalised = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"image": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}


def resnet50(folder: Path) -> Case:
    path = folder / "resnet50.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), path, input_names=["image"],
                          opset_version=20, dynamic_shapes=({0: "batch"},), external_data=False,
                          verbose=False)  # fmt: skip
    return Case(path, list(map(crops, CALIBRATION_PHOTOGRAPHS)), list(map(crops, TEST_PHOTOGRAPHS)))


def sentences() -> list[str]:
    """From Python's language reference, in a seeded order."""
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,140}\.", prose)))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def text_case(path: Path, tokenizer: Tokenizer) -> Case:
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(sentences()[: CALIBRATION_SENTENCES + TEST_SENTENCES])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [value.name for value in ingot.read_onnx(path).inputs]
    batches = [
        {
            name: np.array([getattr(one, fields[name]) for one in encoded[first : first + BATCH]])
            for name in names
        }
        for first in range(0, len(encoded), BATCH)
    ]
    return Case(path, batches[: CALIBRATION_SENTENCES // BATCH], batches[CALIBRATION_SENTENCES // BATCH :])


def distilbert(folder: Path) -> Case:
    repository, path = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        folder / "distilbert_sst2.onnx",
    )
    if not path.exists():
        import torch
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(repository).eval()
        example = tuple(torch.ones(2, BATCH, TOKENS, dtype=torch.int64))
        torch.onnx.export(model, example, path, input_names=["input_ids", "attention_mask"], opset_version=20,
                          external_data=False, verbose=False)  # fmt: skip
    return text_case(path, BertWordPieceTokenizer(hf_hub_download(repository, "vocab.txt")))


def minilm(folder: Path) -> Case:
    model, tokenizer = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    )
    case = text_case(Path(model), Tokenizer.from_file(tokenizer))
    mask = np.concatenate([batch["attention_mask"] for batch in case.test])

    def nearest_sentence(tokens: NDArray[Any]) -> NDArray[Any]:
        embeddings = (tokens * mask[..., None]).sum(1)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        nearest: NDArray[Any] = (embeddings @ embeddings.T - 2 * np.eye(len(tokens))).argmax(1)
        return nearest

    return Case(case.model, case.calibration, case.test, nearest_sentence)


def detector(folder: Path) -> Case:
    """The benchmarks' detector, with its random weights, on small images of noise."""
    shape, box_sides, path = (1, 3, 96, 160), 4, folder / "small_detector.onnx"
    if not path.exists():
        import torch

        from workloads import load

        model, _ = load("detector")
        model.register_forward_hook(lambda _model, _inputs, outputs: torch.cat(outputs, 1))
        torch.onnx.export(model, (torch.zeros(shape),), path, input_names=["image"], opset_version=20,
                          external_data=False, verbose=False)  # fmt: skip
    images = [{"image": image} for image in np.random.default_rng(0).random((12, *shape), np.float32)]
    return Case(path, images[:4], images[4:], lambda found: found[:, box_sides:].max(2).argmax(1))


CASES = {"resnet50": resnet50, "distilbert": distilbert, "minilm": minilm, "detector": detector}


def in_onnxruntime(model: Path) -> Run:
    options = onnxruntime.SessionOptions()
    # Its fused 8-bit kernels saturate on processors without VNNI, which is no fault of its quantizer.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: np.asarray(session.run(None, inputs)[0])


class Reader:
    def __init__(self, samples: list[Arrays]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self.samples, None)


def quantized_by_onnxruntime(case: Case, op_types: list[str] | None) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(with_per_channel_opset(onnx.load(case.model)), source)
        quantization.quantize_static(
            source, result, Reader(case.calibration), per_channel=True, op_types_to_quantize=op_types
        )
        return in_onnxruntime(result)


def with_per_channel_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    needed = 13
    version = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if version >= needed else onnx.version_converter.convert_version(model, needed)


def quantized_by_ingot(case: Case, target: str, precision: str, plain: bool = False) -> Run:
    result = ingot.quantize(case.model, precision, case.calibration, target=target, plain=plain)
    program = ingot.compile(result.model, target, precision=precision, tune="none")
    return lambda inputs: np.asarray(next(iter(program.run(inputs).values())).to_host())


def methods(case: Case, target: str) -> Iterator[tuple[str, Run]]:
    yield "ingot int8", quantized_by_ingot(case, target, "int8")
    yield "ingot fp8", quantized_by_ingot(case, target, "fp8")
    yield "one scale a tensor", quantized_by_ingot(case, target, "int8", plain=True)
    yield "onnxruntime, products", quantized_by_onnxruntime(case, ["Conv", "Gemm", "MatMul"])
    yield "onnxruntime, default", quantized_by_onnxruntime(case, None)


def compare(name: str, case: Case, target: str) -> bool:
    def outputs(run: Run) -> NDArray[Any]:
        return np.concatenate([run(inputs) for inputs in case.test])

    expected = outputs(in_onnxruntime(case.model))
    errors = {}
    for method, run in methods(case, target):
        got = outputs(run)
        errors[method] = relative_error([got], expected.ravel())
        agreeing = np.sum(case.top1(got) == case.top1(expected))
        print(
            f"{name:<11} {method:<22} error {errors[method]:.4f}  top-1 {agreeing} of {len(got)}", flush=True
        )
    ratio = errors["ingot int8"] / np.nanmin(
        [error for method, error in errors.items() if "onnxruntime" in method]
    )
    print(f"{name:<11} int8 error over ONNX Runtime's: {ratio:.2f}", flush=True)
    return bool(ratio <= MOST_ERROR_RATIO)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--target", default="cpu")
    parser.add_argument(
        "--models",
        type=Path,
        default=Path(__file__).parents[1] / "build" / "models",
        help="where exports are kept",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no model is named {min(unknown)}: choose from {', '.join(CASES)}")
    logging.disable(logging.WARNING)
    arguments.models.mkdir(parents=True, exist_ok=True)
    passed = [
        compare(name, CASES[name](arguments.models), arguments.target) for name in arguments.names or CASES
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

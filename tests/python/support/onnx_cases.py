"""The test cases that come with the installed onnx package."""

import functools
import hashlib
import os
import pickle
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnx.backend.test import loader

REVISION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
CACHE = Path(__file__).parents[3] / "build" / f"onnx-{onnx.__version__}-cases-{REVISION}.pickle"
SUITES = ("node", "simple", "pytorch-converted", "pytorch-operator")
TEXT_AND_IMAGE_OPERATORS = re.compile("String.*|RegexFullMatch|ImageDecoder")


@dataclass
class Case:
    name: str
    suite: str
    # The operator under test, or the suite for a whole model.
    group: str
    model: bytes
    # Pairs of inputs and expected outputs.
    data_sets: list
    rtol: float
    atol: float
    # False for text, image decoding, training and classical machine learning.
    in_scope: bool


def holds_strings(declared):
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return holds_strings(getattr(declared, kind).elem_type)
    return declared.tensor_type.elem_type == onnx.TensorProto.STRING


def is_in_scope(graph):
    return not any(holds_strings(value.type) for value in graph.input) and all(
        node.domain in ("", "ai.onnx.preview") and not TEXT_AND_IMAGE_OPERATORS.fullmatch(node.op_type)
        for node in graph.node
    )


def as_arrays(value):
    if isinstance(value, list | tuple):
        return [as_arrays(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def read_values(folder, prefix, declared):
    values = []
    for number, info in enumerate(declared):
        data = (folder / f"{prefix}_{number}.pb").read_bytes()
        if info.type.HasField("sequence_type"):
            values.append(numpy_helper.to_list(onnx.SequenceProto.FromString(data)))
        elif info.type.HasField("optional_type"):
            values.append(numpy_helper.to_optional(onnx.OptionalProto.FromString(data)))
        else:
            values.append(onnx.TensorProto.FromString(data))
    return values


def read_folder(folder):
    model = onnx.load(folder / "model.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    return model, [
        (read_values(data, "input", inputs), read_values(data, "output", model.graph.output))
        for data in sorted(folder.glob("test_data_set*"))
    ]


def collect(suite):
    if suite != "node" and not (Path(loader.DATA_DIR) / suite).exists():
        return  # Newer releases no longer carry the pytorch suites.
    operators = {}
    for test in sorted(loader.load_model_tests(kind=suite), key=lambda test: test.name):
        model, data_sets = (test.model, test.data_sets) if test.model else read_folder(Path(test.model_dir))
        # An expanded case spells out the operator of the case whose name it extends.
        operator = operators.setdefault(test.name.split("_expanded")[0], model.graph.node[-1].op_type)
        yield Case(
            name=test.name,
            suite=suite,
            group=operator if suite == "node" else suite,
            model=model.SerializeToString(),
            data_sets=as_arrays(data_sets),
            rtol=test.rtol,
            atol=test.atol,
            in_scope=is_in_scope(model.graph),
        )


@functools.cache
def load_cases():
    """Computing the node tests' expected outputs is slow, so they are kept on disk."""
    if not CACHE.exists():
        with warnings.catch_warnings(action="ignore"):
            cases = [case for suite in SUITES for case in collect(suite)]
        CACHE.parent.mkdir(exist_ok=True)
        draft = CACHE.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(cases))
        draft.replace(CACHE)
    return pickle.loads(CACHE.read_bytes())

"""What the compiler makes of a few models for GPUs that are absent: schedules, kernel choices and source.

A difference is no fault in itself. Read it, and accept it with `pytest tests/snapshots --update-snapshots`.
"""

import difflib
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot

HERE = Path(__file__).parent
PRECISIONS = {"residual": "fp16", "encoder": "fp16", "decoder": "bf16", "selection": "fp32"}
needs_llvm = pytest.mark.skipif(not shutil.which("clang-22"), reason="LLVM 22 is not installed")


def read_model(name):
    """The inputs whose names start with w_ become weights."""
    model = onnx.parser.parse_model((HERE / "models" / f"{name}.onnxtxt").read_text())
    for number, value in enumerate([value for value in model.graph.input if value.name.startswith("w_")]):
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        weight = np.sin(number + np.arange(math.prod(shape))).reshape(shape) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), value.name))
        model.graph.input.remove(value)
    return model


def snapshot_of(dump):
    """A kernel's file is named after a digest of its headers too, which is left out."""
    plans = [(file.name, file.read_text()) for file in sorted(dump.glob("*-[0-9].txt"), reverse=True)]
    kernels = sorted((file.name.rpartition("-")[0] + ".cu", file.read_text()) for file in dump.glob("*.cu"))
    return "".join(f"==== {name}\n{text.rstrip()}\n\n" for name, text in plans + kernels)


@pytest.mark.parametrize("chip", ["cuda:sm_90", pytest.param("hip:gfx942", marks=needs_llvm)])
@pytest.mark.parametrize("name", PRECISIONS)
def test_the_plan_is_as_recorded(name, chip, tmp_path, caplog, pytestconfig):
    ingot.compile(read_model(name), chip, precision=PRECISIONS[name], dump=tmp_path)
    assert not caplog.records  # A kernel that does not build is dropped with a warning.
    found, file = snapshot_of(tmp_path), HERE / chip.partition(":")[2] / f"{name}.txt"
    if pytestconfig.getoption("--update-snapshots"):
        file.write_text(found)
        pytest.skip("recorded anew")
    lines = file.read_text().splitlines(True), found.splitlines(True)
    if difference := "".join(difflib.unified_diff(*lines, str(file), "now")):
        pytest.fail(difference, pytrace=False)

"""The command on models with state."""

import numpy as np
import onnx
import pytest

from against_onnxruntime import floats
from command_support import command, facts, folder  # noqa: F401
from streaming_models import fed_its_own_outputs, growing, parse, recurrent

STATE = ["--state", "h=new_h"]


@pytest.fixture(autouse=True)
def models(folder):  # noqa: F811
    onnx.save(recurrent(), "recurrent.onnx")
    onnx.save(growing(), "growing.onnx")
    np.save("step.npy", floats(3, 4))


def names(values):
    return [value["name"] for value in values]


def test_params_lists_the_state_apart():
    command("compile", "recurrent.onnx", *STATE, "--ref", "-o", "saved")
    for found in (facts("params", "recurrent.onnx", *STATE), facts("params", "saved")):
        assert [names(found[key]) for key in ("inputs", "outputs", "state")] == [["x"], ["y"], ["h"]]


def test_a_run_starts_from_zeros_or_from_where_another_ended(target):
    command("compile", "recurrent.onnx", *STATE, "-t", target, "-o", "saved")
    command("run", "recurrent.onnx", *STATE, "-t", target, "-i", "step.npy", "--save", "first")
    command("run", "saved", "-i", "x=step.npy", "-i", "first", "--save", "second")
    zeros, step = np.zeros((3, 4), np.float32), {"x": floats(3, 4)}
    outputs, state = fed_its_own_outputs(recurrent(), {"h": "new_h"}, {"h": zeros}, [step] * 2)
    np.testing.assert_allclose(np.load("second/y.npy"), outputs[1]["y"], atol=1e-5)
    np.testing.assert_allclose(np.load("second/h.npy"), state["h"], atol=1e-5)


def test_save_does_not_replace_a_first_value():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, total) }", total=floats(2))
    onnx.save(model, "total.onnx")
    np.save("total.npy", floats(2))
    words = ["run", "total.onnx", "--ref", "--state", "total=y", "-i", "total=total.npy", "--save", "."]
    assert "would replace" in command(*words, status=2)


def test_timing_does_not_fill_a_cache_up(target):
    model = parse(
        """g (float[1, 4] x, float[2, 4] cache, int64[1, 1] at) => (float[1, 4] y) {
            new_cache = ScatterND(cache, at, x)
            next = Add(at, one)
            y = ReduceSum(new_cache, axis)
        }""",
        one=np.array(1),
        axis=np.array([0]),
    )
    onnx.save(model, "cache.onnx")
    words = ["--state", "cache=new_cache", "--state", "at=next", "-t", target, "--runs", "5"]
    assert facts("perf", "cache.onnx", *words, "--report", "page.html")["latency"]["runs"] == 5
    assert facts("time", "growing.onnx", "--state", "past=present", *words[4:])["latency"]["runs"] == 5


def test_verify_compares_the_state_too(target):
    np.save("h.npy", floats(3, 4, seed=1))
    found = facts("verify", "recurrent.onnx", *STATE, "-t", target, "-i", "h=h.npy")
    assert names(found["outputs"]) == ["y", "new_h"]
    assert found["agrees"]


def test_verify_bisects_a_mismatch_that_only_the_state_has():
    model = parse(
        "g (float[8, 32] x, float[8, 32] h) => (float[8, 32] y) { y = Neg(x) [recur] new_h = MatMul(h, w) }",
        w=floats(32, 32),
    )
    onnx.save(model, "hidden.onnx")
    words = ["hidden.onnx", *STATE, "--cpu", "--fill1", "h", "--precision", "bf16", "--tolerance", "1e-6"]
    found = facts("verify", *words, status=1)
    assert [output["agrees"] for output in found["outputs"]] == [True, False]
    assert found["culprit"]["node"] == "recur"


def test_samples_leave_the_state_out():
    np.save("stream.npy", floats(6, 3, 4))
    words = ["recurrent.onnx", *STATE, "--cpu", "--precision", "fp16", "--calibration", "stream.npy"]
    assert facts("compile", *words)["layers"]


def test_an_exported_file_is_sent_to_python():
    assert "only PyTorch reads 'model.pt2'" in command("run", "model.pt2", status=2)

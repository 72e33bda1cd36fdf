import shlex

import numpy as np
import onnx
import pytest

from command_support import command, facts, folder  # noqa: F401
from small_models import parse_model

on_a_gpu = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)


def test_verify_passes_in_fp32(target):
    assert f"{target} agrees with ref" in command("verify", "layer.onnx", "-t", target, "-i", "x.npy")


@on_a_gpu
@pytest.mark.parametrize("bound", ["--tolerance {0}", "--rms-tol {0}", "--atol {0} --rtol {0}"])
def test_each_bound_can_be_exceeded(target, bound):
    words = ("verify", "layer.onnx", "-t", target, "-p", "fp16", "-i", "x.npy", "--no-bisect")
    assert "agrees with ref" in command(*words, *bound.format(1e-2).split())
    assert "MISMATCH" in command(*words, *bound.format(1e-7).split(), status=1)


@on_a_gpu
def test_a_loss_of_digits_is_traced_to_its_node_and_to_narrowing(target):
    text = """
    g (float[5,4] x) => (float[5,4] y) {
        a = Gemm (x, one, offset)
        side = Tanh (x)
        b = Relu (a)
        [cancel] c = MatMul (b, differences)
        other = Sigmoid (side)
        y = Add (c, other)
    }"""
    one = np.eye(4, dtype=np.float32)
    weights = {"one": one, "offset": np.full(4, 3000, np.float32), "differences": one - np.roll(one, 1, 0)}
    onnx.save(parse_model(text, weights), "cancel.onnx")
    words = ("verify", "cancel.onnx", "-t", target, "-i", "x.npy")
    found = facts(*words, "-p", "fp16", status=1)
    culprit, remedy = found["culprit"], shlex.split(found["remedy"].removeprefix("use "))
    assert facts(
        *words, *([] if "--precision" in remedy else ["-p", "fp16"]), *remedy, "--tolerance", "3e-3"
    )["agrees"]
    assert culprit["node"] == "cancel"
    assert (culprit["cause"], culprit["rewrite"]) == ("rewrite", "the whole pass mixed_precision")


def test_a_kernels_rounding_is_not_blamed_on_a_rewrite():
    text = """
    g (float[1,3] x) => (float[1,1] y) {
        a = Neg (x)
        [cancel] b = MatMul (a, w)
        y = Neg (b)
    }"""
    onnx.save(parse_model(text, {"w": np.ones((3, 1), np.float32)}), "cancel.onnx")
    np.save("x.npy", np.float32([[1e9, 1, -1e9]]))
    culprit = facts("verify", "cancel.onnx", "--cpu", "-i", "x.npy", status=1)["culprit"]
    assert (culprit["node"], culprit["cause"]) == ("cancel", "kernel")
    assert (
        "remedy: no option avoids it"
        in command("verify", "cancel.onnx", "--cpu", "-i", "x.npy", status=1).splitlines()[-1]
    )


def test_samples_unlike_the_request_are_blamed_on_quantization():
    random = np.random.default_rng(0)
    text = "g (float[n,16] x) => (float[n,32] y) { [project] y = MatMul (x, w) }"
    onnx.save(parse_model(text, {"w": random.standard_normal((16, 32), np.float32)}), "wide.onnx")
    np.save("x.npy", x := random.standard_normal((5, 16), np.float32))
    np.save("faint.npy", x / 100)
    assert "needs calibration samples" in command("run", "wide.onnx", "--cpu", "-p", "int8", status=2)
    words = ("verify", "wide.onnx", "--cpu", "-p", "int8", "-i", "x.npy", "--calibration")
    assert facts(*words, "x.npy")["agrees"]
    culprit = facts(*words, "faint.npy", status=1)["culprit"]
    assert (culprit["node"], culprit["cause"]) == ("project", "quantization")
    assert command(*words, "faint.npy", status=1).endswith("or use --max-error 0.05\n")

"""fp8 with no samples."""

import numpy as np
import pytest

import ingot
from small_models import onnxruntime_outputs, parse_model, relative_error

RNG = np.random.default_rng(0)


def perceptron(**weights):
    shapes = {"up": (64, 96), "down": (64, 96), "bias": (64,)}
    weights = {name: RNG.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()} | weights
    body = "[up] h = MatMul (x, up) a = Relu (h) [down] y = Gemm <transB = 1> (a, down, bias)"
    return parse_model(f"g (float[rows,64] x) => (float[rows,64] y) {{ {body} }}", weights)


@pytest.mark.parametrize("rows", [3, 130])
def test_rows_of_any_magnitude_keep_their_accuracy(rows, target):
    model = perceptron(bias=np.zeros(64, np.float32))
    x = (RNG.standard_normal((rows, 64)) * np.geomspace(0.01, 100, rows)[:, None]).astype(np.float32)
    actual = np.asarray(
        ingot.compile(model, target, precision="fp8", tune="none").run({"x": x})["y"].to_host()
    )
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert 0.01 < min(errors) < max(errors) < 0.1


def test_the_result_is_plain_onnx_and_obeys_keep_float():
    model, x = perceptron(), RNG.standard_normal((5, 64), np.float32)
    result = ingot.quantize(model, precision="fp8", keep_float=["up"])
    assert [(layer.name, layer.precision) for layer in result.report] == [("up", "float"), ("down", "fp8")]
    actual = np.asarray(ingot.compile(result.model, "cpu").run({"x": x})["y"].to_host())
    assert 0.005 < relative_error(actual, onnxruntime_outputs(model, {"x": x})["y"]) < 0.04


def test_a_narrow_layer_stays_float():
    weights = {"wide": np.ones((64, 64), np.float32), "narrow": np.ones((64, 6), np.float32)}
    model = parse_model("g (float[2,64] x) => (y) { h = MatMul (x, wide) y = MatMul (h, narrow) }", weights)
    assert [layer.precision for layer in ingot.quantize(model, precision="fp8").report] == ["fp8", "float"]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_weights_that_are_not_finite_are_refused(value):
    up = np.ones((64, 96), np.float32)
    up[3, 5] = value
    with pytest.raises(ingot.ModelError, match=r"'up'.*not finite"):
        ingot.compile(perceptron(up=up), "cpu", precision="fp8")


def test_a_convolutional_network_still_needs_samples():
    weights = {"w": RNG.standard_normal((8, 8, 3, 3), np.float32), "m": np.ones((6, 6), np.float32)}
    model = parse_model("g (float[1,8,8,8] x) => (y) { c = Conv (x, w) y = MatMul (c, m) }", weights)
    with pytest.raises(ingot.InputError, match="fp8 needs calibration samples"):
        ingot.compile(model, "cpu", precision="fp8")

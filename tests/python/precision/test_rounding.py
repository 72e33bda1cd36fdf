"""Results whose last bit decides an integer must not depend on what was folded or fused."""

import ml_dtypes
import numpy as np
import pytest

import ingot
from against_onnxruntime import parse
from small_models import parse_model


def run(graph, target, **inputs):
    program = ingot.compile(parse(graph), target, tune="none")
    return [np.asarray(value).tolist() for value in program.run(inputs).values()]


def test_coordinates_keep_their_grid_cell(target):
    graph = """g (float[1,2] x) => (float[1,2] cell) <float[2,2] eye = {1, 0, 0, 1}, float size = {41}> {
        moved = MatMul (x, eye)
        scaled = Div (moved, size)
        cell = Floor (scaled)
    }"""
    assert run(graph, target, x=np.array([[41, 82]], np.float32)) == [[[1, 2]]]


def test_float16_is_rounded_before_a_jump(target):
    graph = """g (float16[3] x, float16[3] y) => (float16[3] floored, int64[3] whole, bool[3] same) {
        product = Mul (x, y)
        floored = Floor (product)
        whole = Cast <to = 7> (product)
        same = Equal (product, floored)
    }"""
    x, y = np.array([0.1, 0.2, 0.9], np.float16), np.full(3, 10, np.float16)
    assert run(graph, target, x=x, y=y) == [[1, 2, 9], [1, 2, 9], [True] * 3]


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_sums_with_zero_points_do_not_overflow(target):
    graph = """g (uint8[1,40000] x) => (float[1,1] y)
    <float one = {1}, uint8 top = {255}, int64[2] size = {40000, 1}> {
        codes = ConstantOfShape <value = uint8[1] {255}> (size)
        w = DequantizeLinear (codes, one)
        real = DequantizeLinear (x, one, top)
        y = MatMul (real, w)
    }"""
    (y,) = run(graph, target, x=np.zeros((1, 40000), np.uint8))
    assert y[0][0] == pytest.approx(-255 * 255 * 40000, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "zero"), [("int8", 0), ("int8", -5), ("uint8", 0), ("uint8", 131), ("float8_e4m3fn", 0)]
)
def test_codes_round_to_even_and_saturate(dtype, zero, target):
    """With a scale of 1, GPUs round and pack four codes at once."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    text = "g (float[4096] x) => (y) { y = QuantizeLinear (x, one, zero) }"
    model = parse_model(text, {"one": np.float32(1), "zero": np.array(zero, dtype)}, opset=19)
    x = np.arange(-2048, 2048, dtype=np.float32) / 4
    x[:4] = [np.inf, -np.inf, 3e9, -2e7]
    if dtype.kind in "iu":
        expected = np.clip(np.rint(x) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    else:
        expected = x.clip(-448, 448).astype(dtype)
    codes = np.asarray(ingot.compile(model, target, tune="none").run({"x": x})["y"])
    np.testing.assert_array_equal(codes.astype(np.float32), expected.astype(np.float32))

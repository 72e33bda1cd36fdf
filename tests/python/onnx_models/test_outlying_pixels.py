"""A pixel that dwarfs its neighbours must not cost their results any digits."""

import numpy as np
import pytest

import ingot
from small_models import onnxruntime_outputs, parse_model

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((35, 35, 3, 3), np.float32) / 16
IMAGE = RANDOM.standard_normal((1, 35, 29, 30), np.float32)
SIZES = pytest.mark.parametrize(("height", "width"), [(29, 30), (9, 11)], ids=["4x4 tiles", "2x2 tiles"])


def convolution(x, w=WEIGHTS):
    shape = ",".join(map(str, x.shape))
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Conv <pads = [1, 1, 1, 1]> (x, w) }}"
    return parse_model(text, {"w": w})


def result_of(program, x):
    return np.asarray(program.run({"x": x})["y"])


@SIZES
@pytest.mark.parametrize("background", ["noise", "zeros", "one huge channel"])
def test_results_beside_an_outlier_keep_their_digits(height, width, background):
    image, w = IMAGE[..., :height, :width] * (background != "zeros"), WEIGHTS.copy()
    if background == "one huge channel":
        image[:, 0] *= 1e8
        w[:, 0] /= 1e8
    model = convolution(image, w)
    program = ingot.compile(model, "cpu")
    for row, column in [(0, 0), (3, 4), (5, 5), (6, 3), (height - 1, width - 2)]:
        for value in (1e2, 1e4, 1e6, -3.4e36):
            x = image.copy()
            x[0, -1, row, column] = value
            is_clear = np.ones((height, width), bool)
            is_clear[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = False
            got, wanted = result_of(program, x), onnxruntime_outputs(model, {"x": x})["y"]
            np.testing.assert_allclose(got[..., is_clear], wanted[..., is_clear], atol=1e-4)
            np.testing.assert_allclose(got, wanted, atol=1e-4 + 1e-5 * abs(value))


@SIZES
def test_zeros_and_padding_do_not_cost_a_second_run(height, width):
    x = np.maximum(IMAGE[..., :height, :width], 0)
    x[..., 2:7, 1:8] = 0
    model = convolution(x)
    program, direct = ingot.compile(model, "cpu"), ingot.compile(model, "cpu", kernels=["portable"])
    np.testing.assert_allclose(result_of(program, x), onnxruntime_outputs(model, {"x": x})["y"], atol=2e-5)
    assert not result_of(program, x)[..., 3:6, 2:7].any()
    # Only a repeated run has the direct kernel's last bits.
    assert not np.array_equal(result_of(program, x), result_of(direct, x))
    x[0, 0, 1, 1] = 1e6
    np.testing.assert_array_equal(result_of(program, x), result_of(direct, x))

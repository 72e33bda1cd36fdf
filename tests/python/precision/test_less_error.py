"""What lowers the error of 8 bits: error feedback and equalised channels."""

import numpy as np
import pytest
from onnx import numpy_helper

import ingot
from quantizable_models import exported, filters, matrix, normal, run
from small_models import onnxruntime_outputs, parse_model, relative_error

on_targets = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


def error_of(model, result, inputs, target):
    y = run(result.model, inputs, target, precision="int8", keep_float=result.keep_float)
    return relative_error(y, onnxruntime_outputs(model, inputs)["y"])


@on_targets
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_weights_make_up_for_each_others_errors(kind, precision, target, tmp_path):
    """The inputs' channels are mixtures of a few, so most of the rounding error can be hidden from them."""
    is_conv = kind == "Conv"
    node = "Conv <pads = [1,0,1,2], strides = [1,2], dilations = [2,1]>" if is_conv else kind
    w = filters(0, 16, 32, 3) if is_conv else matrix(0, 32, 16)
    shape = "n,?,?,?"
    model = parse_model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {node} (x, w) }}", {"w": w})

    def sample(seed):
        x = normal(seed, 2, 24, 24, 4) @ matrix(1, 4, 32)
        return {"x": np.ascontiguousarray(np.moveaxis(x, 3, 1)) if is_conv else x}

    result = ingot.quantize(model, precision, map(sample, range(4)), target=target)
    held = {t.name: numpy_helper.to_array(t) for t in exported(result, tmp_path).graph.initializer}
    codes, scales = held["w_quantized"], held["w_scales"].reshape((-1, 1, 1, 1) if is_conv else -1)
    # Smoothing multiplies the input by gains, and divides the weights by them.
    scales = scales * held.get("x_gains", np.ones(1, np.float32))[:, None]
    nearest = (w / scales).astype(codes.dtype) if precision == "fp8" else np.round(w / scales)

    def harm(steps):
        model.graph.initializer[0].CopyFrom(
            numpy_helper.from_array(steps.astype(np.float32) * scales - w, "w")
        )
        return np.linalg.norm(onnxruntime_outputs(model, sample(9))["y"])

    assert harm(codes) < 0.5 * harm(nearest)


@on_targets
def test_narrow_channels_are_magnified(target):
    """Two networks compute the same function, one with channels of very different widths."""
    text = """g (float[n,8,12,12] x) => (float[n,10] y) {
        a = Conv (x, w0, b0) b = Relu (a) c = MaxPool <kernel_shape = [2,2]> (b)
        d = Conv <pads = [1,1,1,1]> (c, w1) e = Add (c, d) f = Relu (e)
        pooled = GlobalAveragePool (f) flat = Flatten (pooled) y = Gemm <transB = 1> (flat, w2) }"""
    samples = [{"x": normal(seed, 8, 8, 12, 12)} for seed in range(5)]

    def error(widths, **options):
        gains = widths.astype(np.float32)[:, None, None, None]
        weights = {"w0": filters(0, 32, 8) * gains, "b0": normal(1, 32) * gains.ravel()}
        weights |= {
            "w1": filters(2, 32, 32, 3) * gains / gains[None, ..., 0],
            "w2": matrix(3, 10, 32) / gains.ravel(),
        }
        model = parse_model(text, weights)
        return error_of(
            model, ingot.quantize(model, "int8", samples[1:], target=target, **options), samples[0], target
        )

    uneven = np.geomspace(1, 0.01, 32)
    assert error(uneven) < 0.25 * error(uneven, plain=True)
    assert error(uneven) < 4 * error(np.ones(32))


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
def test_a_residual_stream_keeps_its_zero_point_through_padding(target, tmp_path):
    text = """g (float[1,16,h,w] x) => (float[1,16,h,w] y) {
        a = Conv (x, w0, b0) b = HardSwish (a) c = Conv <pads = [1,1,1,1]> (b, w1) d = Add (b, c)
        y = Conv (d, w2) }"""
    weights = {"w0": filters(0, 16, 16), "b0": normal(1, 16) + 1, "w1": filters(2, 16, 16, 3)}
    model = parse_model(text, weights | {"w2": filters(3, 16, 16)})
    result = ingot.quantize(
        model, "int8", [{"x": normal(seed, 1, 16, 12, 12)} for seed in range(4)], target="cpu"
    )
    assert result.report[1].input_zero_points[0] > 0
    program = ingot.compile(result.model, target)
    for size in [(9, 12), (1, 2)]:
        inputs = {"x": normal(9, 1, 16, *size)}
        expected = onnxruntime_outputs(exported(result, tmp_path), inputs)["y"]
        assert relative_error(program.run(inputs)["y"].to_host(), expected) < 3e-3

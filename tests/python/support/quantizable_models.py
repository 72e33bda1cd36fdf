"""Small networks with the structures that the quantizer cares about, and seeded samples for them."""

import numpy as np
import onnx

import ingot
from small_models import onnxruntime_outputs, parse_model, relative_error

ERROR_LIMITS = {"int8": 0.03, "fp8": 0.08}


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def filters(seed, outputs, inputs, size=1):
    return normal(seed, outputs, inputs, size, size, scale=(inputs * size * size / 2) ** -0.5)


def matrix(seed, rows, columns):
    return normal(seed, rows, columns, scale=rows**-0.5)


def convolutional():
    """A batch norm, a residual, split, pooling, resizing, concat, and a head that transposes into a 1x1."""
    text = """
    g (float[batch,3,16,16] x) => (float[batch,8,16,16] y) {
        [stem] a = Conv <pads = [1,1,1,1]> (x, w0)
        b = BatchNormalization (a, gain, shift, mean, variance)
        c = Relu (b)
        left, right = Split <axis = 1> (c)
        [inner] d = Conv <pads = [1,1,1,1]> (right, w1, b1)
        gate = Sigmoid (d)
        e = Mul (d, gate)
        [residual] f = Add (right, e)
        small = MaxPool <kernel_shape = [2,2], strides = [2,2]> (f)
        large = Resize <mode = "nearest"> (small, , scales)
        joined = Concat <axis = 1> (left, f, large)
        [mix] h = Conv (joined, w2)
        [depthwise] i = Conv <pads = [1,1,1,1], group = 32> (h, w3)
        turned = Transpose <perm = [0,1,3,2]> (i)
        [head] y = Conv <group = 2> (turned, w4, b4)
    }
    """
    weights = {
        "w0": filters(0, 32, 3, 3),
        "gain": 1 + normal(1, 32, scale=0.2),
        "shift": normal(2, 32, scale=0.3),
        "mean": normal(3, 32, scale=0.3),
        "variance": 1 + normal(4, 32) ** 2,
        "w1": filters(5, 16, 16, 3),
        "b1": normal(6, 16),
        "scales": np.float32([1, 1, 2, 2]),
        "w2": filters(7, 32, 48),
        "w3": filters(8, 32, 1, 3),
        "w4": filters(9, 8, 16),
        "b4": normal(10, 8),
    }
    return parse_model(text, weights)


def images(count, first=0):
    return [{"x": normal(100 + seed, 2, 3, 16, 16)} for seed in range(first, first + count)]


def transformer(outlier=1.0):
    """A pre-norm block, in which two channels of each norm are `outlier` times the others."""
    text = """
    g (float[1,tokens,32] x) => (float[1,tokens,32] y) {
        n = LayerNormalization (x, gain, shift)
        [query] q = MatMul (n, wq)
        [key] k = MatMul (n, wk)
        [value] v = MatMul (n, wv)
        kt = Transpose <perm = [0,2,1]> (k)
        [scores] s = MatMul (q, kt)
        scaled = Mul (s, temperature)
        p = Softmax (scaled)
        [mixing] m = MatMul (p, v)
        [out] o = MatMul (m, wo)
        r = Add (x, o)
        n2 = LayerNormalization (r, gain, shift)
        [up] u = MatMul (n2, wu)
        biased = Add (bu, u)
        g = Relu (biased)
        [down] d = MatMul (g, wd)
        y = Add (r, d)
    }
    """
    gain = np.ones(32, np.float32)
    gain[[3, 20]] = outlier
    weights = {f"w{name}": matrix(seed, 32, 32) / gain[:, None] for seed, name in enumerate("qkv")}
    weights |= {
        "gain": gain,
        "shift": gain * normal(4, 32, scale=0.5),
        "temperature": np.float32(32**-0.5),
        "wo": matrix(5, 32, 32),
        "wu": matrix(6, 32, 64) / gain[:, None],
        "bu": normal(7, 64),
        "wd": matrix(8, 64, 32),
    }
    return parse_model(text, weights)


def sequences(count, first=0):
    return [{"x": normal(200 + seed, 1, 80 + seed % 3, 32)} for seed in range(first, first + count)]


def run(model, inputs, target="cpu", **options):
    program = ingot.compile(model, target, tune="none", **options)
    y = np.asarray(program.run(inputs)["y"].to_host())
    assert program.stats()["repeats"] == 0, "calibration should have found all that overflows"
    return y


def exported(result, folder):
    """The quantized model, as the onnx package reads and checks it."""
    result.save(folder / "quantized.onnx")
    model = onnx.load(folder / "quantized.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def by_name(result):
    return {layer.name: layer for layer in result.report}


def quantize(model, samples, precision="int8", **options):
    return ingot.quantize(model, precision, samples, target="cpu", **options)


def error_of(result, model, inputs, precision="int8"):
    got = run(result.model, inputs, precision=precision, keep_float=result.keep_float)
    return relative_error(got, onnxruntime_outputs(model, inputs)["y"])

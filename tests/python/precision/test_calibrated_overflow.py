"""Calibration keeps values past the range of float16 in float32."""

import numpy as np
import pytest

import ingot
from quantizable_models import (
    matrix,
    normal,
    quantize,
    run,
)
from small_models import onnxruntime_outputs, parse_model, relative_error


def test_fp16_keeps_what_overflows_in_fp32():
    text = """
    g (float[n,16] x) => (float[n,16] y) {
        [first] a = MatMul (x, w)
        ["grow[0]"] b = MatMul (a, large)
        [shrink] c = MatMul (b, small)
        [last] y = MatMul (c, w)
    }
    """
    model = parse_model(
        text, {"w": matrix(0, 16, 16), "large": 3000 * matrix(1, 16, 16), "small": matrix(2, 16, 16) / 300}
    )
    inputs = {"x": normal(3, 20, 16, scale=30)}
    result = quantize(model, [inputs], "fp16")
    assert [layer.precision for layer in result.report] == ["fp16", "fp32", "fp32", "fp16"]
    got = run(model, inputs, precision="fp16", calibration=[inputs])
    assert relative_error(got, onnxruntime_outputs(model, inputs)["y"]) < 3e-3


LARGE_STREAMS = {
    "transformer": """
    g (float[64,32] x) => (float[64,32] y) {
        a = MatMul (x, w)
        r = Relu (a)
        b = MatMul (r, large)
        stream = Add (a, b)
        turned = Transpose (stream)
        back = Transpose (turned)
        c = MatMul (back, small)
        later = Add (back, c)
        n = LayerNormalization (later, gain)
        y = MatMul (n, w)
    }
    """,
    "convolutional": """
    g (float[2,32,6,6] x) => (float[2,32,3,3] y) {
        a = Conv (x, large_filters)
        r = Relu (a)
        b = Conv (r, filters)
        stream = Add (r, b)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (stream)
        c = Conv (pooled, filters)
        later = Add (pooled, c)
        n = InstanceNormalization (later, gain, gain)
        y = Conv (n, filters)
    }
    """,
}


@pytest.mark.parametrize(
    ("network", "precision", "limit"),
    [
        ("transformer", "fp16", 3e-3),
        ("transformer", "int8", 0.03),
        ("transformer", "fp8", 0.08),
        ("transformer", "int4", 0.2),
        ("convolutional", "int8", 0.04),
    ],
)
def test_values_past_float16_survive_every_calibrated_precision(network, precision, limit, target, capfd):
    w, large = matrix(0, 32, 32), 3000 * matrix(1, 32, 32)
    weights = {"w": w, "large": large, "small": w / 1000, "gain": np.ones(32, np.float32)}
    weights |= {"filters": w[..., None, None], "large_filters": large[..., None, None]}
    model = parse_model(LARGE_STREAMS[network], weights)
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    inputs = {"x": normal(3, *shape, scale=30)}
    result = quantize(model, [inputs], precision)
    assert result.report[-1].precision == precision
    got = run(result.model, inputs, target, precision=precision, keep_float=result.keep_float)
    assert relative_error(got, onnxruntime_outputs(model, inputs)["y"]) < limit
    assert "matches no node" not in capfd.readouterr().err


BRANCHES = """<then_branch = t () => (float[64,32] p) { p = Mul (a, gain) },
               else_branch = e () => (float[64,32] q) { q = Neg (a) }>"""
LARGE_SOURCES = {
    "a constant that is joined": "z = Concat <axis = 0> (a, large)",
    "a branch": f"z = If (go) {BRANCHES}",
    "a branch with no types": f"z = If (go) {BRANCHES.replace('float[64,32] ', '')}",
    "a branch and a move": f"b = If (go) {BRANCHES} t = Transpose (b) z = Transpose (t)",
    "an optional": "p = Mul (a, gain) o = Optional (p) z = OptionalGetElement (o)",
    "a sequence": """p = Mul (a, gain) s = SequenceConstruct (p) t = Identity (s)
                     z = ConcatFromSequence <axis = 0> (t)""",
}


@pytest.mark.parametrize("name", LARGE_SOURCES)
def test_values_past_float16_are_found_whatever_made_them(name, target):
    w = matrix(0, 32, 32)
    weights = {
        "w": w,
        "small": w / 1000,
        "large": normal(1, 64, 32, scale=1e5),
        "gain": np.array(1e4, np.float32),
    }
    body = f"a = MatMul (x, w) {LARGE_SOURCES[name]} y = MatMul (z, small)"
    model = parse_model(f"g (float[64,32] x, bool go) => (float[?,32] y) {{ {body} }}", weights)
    inputs = {"x": normal(3, 64, 32, scale=30), "go": np.array(True)}
    result = quantize(model, [inputs], "fp16")
    got = run(result.model, inputs, target, precision="fp16", keep_float=result.keep_float)
    assert relative_error(got, onnxruntime_outputs(model, inputs)["y"]) < 3e-3


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_a_large_mask_leaves_attention_in_float16(target):
    text = """
    g (float[1,2,64,64] x, float[1,1,1,64] hidden) => (float[1,2,64,64] y) <float lowest = {-1e9}> {
        q = MatMul (x, w)
        keys = Transpose <perm = [0, 1, 3, 2]> (x)
        scores = MatMul (q, keys)
        mask = Mul (hidden, lowest)
        masked = Add (scores, mask)
        shares = Softmax (masked)
        y = MatMul (shares, x)
    }"""
    model = parse_model(text, {"w": matrix(0, 64, 64) / 8})
    inputs = {"x": normal(1, 1, 2, 64, 64), "hidden": np.float32(np.arange(64) >= 50).reshape(1, 1, 1, 64)}
    result = quantize(model, [inputs], "fp16")
    program = ingot.compile(result.model, target, precision="fp16", keep_float=result.keep_float)
    assert relative_error(program.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"]) < 3e-3
    assert any(step.kernel.startswith("attention float16") for step in program.profile(inputs))


@pytest.mark.parametrize("making", ["Identity (given)", "Mul (given, gain)"])
def test_a_row_that_is_masked_throughout_survives_unfused_attention(making, target):
    text = f"""
    g (float[1,2,16,64] x, float[1,1,16,16] given) => (float[1,2,16,64] y, float[1,2,16,16] shares) {{
        keys = Transpose <perm = [0, 1, 3, 2]> (x)
        scores = MatMul (x, keys)
        mask = {making}
        masked = Add (scores, mask)
        shares = Softmax (masked)
        y = MatMul (shares, x)
    }}"""
    model = parse_model(text, {"gain": np.full(16, 1.5, np.float32)})
    given = np.triu(np.full((1, 1, 16, 16), -1e9, np.float32))
    inputs = {"x": normal(1, 1, 2, 16, 64, scale=0.2), "given": given}
    result = quantize(model, [inputs], "fp16")
    got = run(result.model, inputs, target, precision="fp16", keep_float=result.keep_float)
    assert relative_error(got, onnxruntime_outputs(model, inputs)["y"]) < 3e-3

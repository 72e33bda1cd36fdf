"""When the quantizer takes attention to 8 bits, and when it leaves it in float."""

import numpy as np
import pytest

import ingot
from quantizable_models import (
    ERROR_LIMITS,
    by_name,
    error_of,
    matrix,
    normal,
    quantize,
    sequences,
    transformer,
)
from small_models import onnxruntime_outputs, parse_model, relative_error


@pytest.mark.parametrize(
    ("precision", "zero_points"),
    [("int8", {"scores": [0, 0], "mixing": [0, 0]}), ("fp8", {"scores": [0, 0, 0]})],
)
def test_attention_is_quantized_on_request(precision, zero_points):
    scores = by_name(quantize(transformer(), sequences(1), precision))["scores"]
    assert scores.reason == "it is part of attention"
    result = quantize(transformer(), sequences(4), precision, attention=True)
    layers = {name: layer for name, layer in by_name(result).items() if name in ("scores", "mixing")}
    assert {name: layer.input_zero_points for name, layer in layers.items()} == zero_points
    assert {layer.precision for layer in layers.values()} == {precision}
    assert error_of(result, transformer(), sequences(1, first=9)[0], precision) < ERROR_LIMITS[precision]


def packed_attention(fused_operator, gain=1.0, also_returned=""):
    """Two heads of 32, whose queries, keys and values come from one projection."""
    spelt_out = """kt = Transpose <perm = [0,1,3,2]> (k)
        [scores] s = MatMul (q, kt)
        scaled = Mul (s, temperature)
        p = Softmax (scaled)
        m = MatMul (p, v)"""
    text = f"""
    g (float[1,tokens,64] x) => (float[1,tokens,64] y {also_returned}) {{
        [project] packed = MatMul (x, wp)
        heads = Reshape (packed, by_heads)
        turned = Transpose <perm = [0,2,1,3]> (heads)
        q, k, v = Split <axis = 1, num_outputs = 3> (turned)
        {"[scores] m = Attention (q, k, v)" if fused_operator else spelt_out}
        back = Transpose <perm = [0,2,1,3]> (m)
        joined = Reshape (back, by_tokens)
        y = MatMul (joined, wo)
    }}
    """
    weights = {
        "wp": gain * matrix(1, 64, 192),
        "wo": matrix(2, 64, 64),
        "temperature": np.float32(32**-0.5),
        "by_heads": np.array([1, -1, 6, 32]),
        "by_tokens": np.array([1, -1, 64]),
    }
    return parse_model(text, weights, opset=23)


@pytest.mark.parametrize("fused_operator", [False, True])
@pytest.mark.parametrize(
    ("tokens", "gain", "reason"),
    [(1030, 1, ""), (500, 1, "it has too few keys to gain"), (1030, 2, "its scores are too large for fp8")],
)
def test_hopper_gets_attention_in_fp8_where_it_is_quick_and_harmless(fused_operator, tokens, gain, reason):
    samples = [{"x": normal(1, 1, tokens, 64)}]
    result = ingot.quantize(packed_attention(fused_operator, gain), "fp8", samples, target="cuda:sm_90")
    assert by_name(result)["scores"].reason == reason


@pytest.mark.parametrize("fused_operator", [False, True])
def test_attention_in_fp8_passes_only_codes_between_steps(fused_operator, tmp_path):
    model, inputs = packed_attention(fused_operator), {"x": normal(1, 1, 200, 64) + 1}
    result = quantize(model, [inputs], "fp8", attention=True)
    assert error_of(result, model, inputs, "fp8") < ERROR_LIMITS["fp8"]
    options = {"precision": "fp8", "shapes": {"tokens": 200}, "dump": tmp_path}
    ingot.compile(result.model, "cuda:sm_90", **options)
    choices = next(tmp_path.rglob("choices-0.txt")).read_text().splitlines()
    assert len(choices) == 4, choices
    assert "attention float8" in choices[2] and "hopper" in choices[2]


def test_keep_float_spares_an_attention_by_its_second_product():
    result = quantize(transformer(), sequences(1), "fp8", attention=True, keep_float=["mixing"])
    assert by_name(result)["scores"].reason == "keep_float names it"


def test_attention_stays_in_float_if_its_values_would_vanish_beside_its_queries():
    gains = np.repeat(np.float32([1, 1, 1e-5]), 64)
    model, inputs = packed_attention(False, gains), {"x": normal(1, 1, 50, 64)}
    result = quantize(model, [inputs], "fp8", attention=True)
    assert "too small" in by_name(result)["scores"].reason
    assert error_of(result, model, inputs, "fp8") < ERROR_LIMITS["fp8"]


def test_keys_that_the_model_returns_are_not_rounded_for_attention():
    model = packed_attention(False, also_returned=", float[1,2,tokens,32] k")
    inputs = {"x": normal(1, 1, 50, 64)}
    result = quantize(model, [inputs], "fp8", attention=True, keep_float=["project"])
    assert by_name(result)["scores"].precision == "fp8"
    keys = np.asarray(ingot.compile(result.model, "cpu").run(inputs)["k"])
    assert relative_error(keys, onnxruntime_outputs(model, inputs)["k"]) < 1e-5

"""Quantization of the layers inside If, Loop and Scan."""

import logging

import numpy as np
import pytest

import ingot
from quantizable_models import by_name, exported, matrix, normal, run
from small_models import onnxruntime_outputs, parse_model, relative_error

LIMITS = {"int8": 0.04, "fp8": 0.1, "int4": 0.2}
BRANCHES = """If (flag) <
    then_branch = t () => (float[n,64] p) {
        [first] a = MatMul (x, w) b = Relu (a) [second] p = MatMul (b, v) },
    else_branch = e () => (float[n,64] q) {
        u = Transpose (v) big = Mul (x, ten) [other] q = MatMul (big, u) }>"""
BODIES = {
    "branches": (f"y = {BRANCHES}", 3),
    "a loop": (
        """[outer] h = MatMul (x, v)
        y = Loop (three, "", h) <body = b (int64 i, bool c, float[n,64] s) => (bool d, float[n,64] t) {
            d = Identity (c) [first] m = MatMul (s, w) t = Add (m, s) }>""",
        2,
    ),
    "a loop that stops": (
        """y = Loop ("", yes, x) <body = b (int64 i, bool c, float[n,64] s) => (bool d, float[n,64] t) {
            d = Less (i, three) [first] m = MatMul (s, w) t = Add (m, s) }>""",
        1,
    ),
    "a scan": (
        """steps = Concat <axis = 1> (x, x) shaped = Reshape (steps, pairs)
        y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                  body = b (float[n,64] s, float[n,64] row) => (float[n,64] t) {
            sum = Add (s, row) [first] t = MatMul (sum, w) }> (x, shaped)""",
        1,
    ),
    "branches in a loop": (
        f"""y = Loop (three, "", x) <body = b (int64 i, bool c, float[n,64] s) => (bool d, float[n,64] t) {{
            d = Identity (c) z = {BRANCHES} t = Add (z, s) }}>""",
        3,
    ),
}


def model_of(name):
    weights = {"w": matrix(0, 64, 64), "v": matrix(1, 64, 64), "ten": np.float32(10), "three": np.int64(3)}
    weights |= {"yes": np.array(True), "pairs": np.int64([-1, 2, 64])}
    return parse_model(f"g (float[n,64] x, bool flag) => (float[n,64] y) {{ {BODIES[name][0]} }}", weights)


def samples(*flags, first=0):
    return [{"x": normal(seed, 80, 64), "flag": np.array(flag)} for seed, flag in enumerate(flags, first)]


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("name", BODIES)
def test_layers_in_bodies_are_quantized(name, precision, target, tmp_path):
    model = model_of(name)
    result = ingot.quantize(model, precision, iter(samples(True, False, True, False)), target=target)
    assert [layer.precision for layer in result.report] == [precision] * BODIES[name][1]
    copy = exported(result, tmp_path)
    assert not {"w", "v"} & {weight.name for weight in copy.graph.initializer}
    for inputs in samples(True, False, first=9):
        expected = onnxruntime_outputs(model, inputs)["y"]
        ours = run(result.model, inputs, target, precision=precision, keep_float=result.keep_float)
        for y in (ours, onnxruntime_outputs(copy, inputs)["y"]):
            assert 0 < relative_error(y, expected) < LIMITS[precision]


def test_a_branch_that_no_sample_takes_stays_in_float():
    model = model_of("branches")
    result = ingot.quantize(model, "fp8", samples(True), target="cpu")
    assert {name: layer.reason for name, layer in by_name(result).items()} == {
        "first": "",
        "second": "",
        "other": "no sample reaches it",
    }
    (inputs,) = samples(False)
    y = run(result.model, inputs, precision="fp8", keep_float=result.keep_float)
    assert relative_error(y, onnxruntime_outputs(model, inputs)["y"]) < 1e-5


def test_branches_share_the_weights_that_they_round_alike(tmp_path):
    text = """g (float[n,64] x, bool flag) => (float[n,64] y) {
        y = If (flag) <then_branch = t () => (float[n,64] p) { p = MatMul (x, w) },
                       else_branch = e () => (float[n,64] q) { a = Neg (x) q = MatMul (a, w) }> }"""
    result = ingot.quantize(parse_model(text, {"w": matrix(0, 64, 64)}), "int4", target="cpu")
    assert len(exported(result, tmp_path).graph.initializer) == 3


def test_the_budget_reaches_into_bodies():
    model, given = model_of("branches"), samples(*[True, False] * 3)
    whole = ingot.quantize(model, "int8", given, target="cpu", max_error=1).error
    result = ingot.quantize(model, "int8", given, target="cpu", max_error=0.9 * whole)
    assert result.error <= 0.9 * whole
    assert {layer.reason for layer in result.report} == {"", "max_error needs it"}


def test_layers_in_bodies_need_samples():
    with pytest.raises(ingot.InputError, match="needs calibration samples"):
        ingot.compile(model_of("branches"), "cpu", precision="int8")


@pytest.mark.parametrize(("precision", "given"), [("int8", None), ("int8", samples(True)), ("int4", None)])
def test_a_precision_that_changes_no_layer_says_so(precision, given, caplog):
    with caplog.at_level(logging.WARNING, logger="ingot"):
        ingot.compile(model_of("branches"), "cpu", precision=precision, calibration=given, keep_float=["*"])
    assert f"the precision {precision} changes no layer" in caplog.text

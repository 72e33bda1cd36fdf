"""With precision="fp16" and no samples, values outside float16's range still give float32's results."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingot
from quantizable_models import filters, matrix, normal
from small_models import onnxruntime_outputs, parse_model, relative_error

TOLERANCE = 4e-3
narrowing_targets = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
gpu_targets = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
# The simulator compiles each kernel with the host's compiler, which is too slow for the long lists of cases.
quick_targets = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


def scalar(value):
    return np.array(value, np.float32)


def model_of(body, weights, inputs="float[n,32] x", outputs="float[?,?] y"):
    used = {name: value for name, value in weights.items() if name in body}
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", used, opset=20)


def half(model, target, **options):
    return ingot.compile(model, target, **{"precision": "fp16", "tune": "none"} | options)


def check(program, model, inputs, tolerance=TOLERANCE):
    actual = program.run(inputs)
    for name, expected in onnxruntime_outputs(model, inputs).items():
        assert relative_error(actual[name].to_host(), expected) < tolerance


def half_products(program, inputs):
    return sum("matmul float16" in step.kernel for step in program.profile(inputs))


WEIGHTS = {
    "w_in": matrix(0, 32, 32),
    "w_up": 300 * matrix(1, 32, 32),
    "w_down": matrix(2, 32, 32) / 300,
    "w_out": matrix(3, 32, 32),
    "bias": normal(4, 32),
    "gain": np.ones(32, np.float32),
    "zero": scalar(0),
    "six": scalar(6),
    "hundredth": scalar(0.01),
}
# Inputs of LOUD overflow in `large` alone.
GROW_AND_SHRINK = """
    first = Gemm (x, w_in, bias) [grow] large = MatMul (first, w_up) [shrink] back = MatMul (large, w_down)
"""
QUIET, LOUD = normal(5, 8, 32), normal(6, 8, 32, scale=200)


def grow_and_shrink():
    return model_of(GROW_AND_SHRINK + "y = MatMul (back, w_out)", WEIGHTS)


@narrowing_targets
def test_an_overflow_is_repeated_once_and_remembered(target):
    model = grow_and_shrink()
    program = half(model, target)
    check(program, model, {"x": QUIET})
    assert program.stats()["repeats"] == 0
    assert half_products(program, {"x": QUIET}) == 4
    for x in (LOUD, QUIET, LOUD[:5]):
        check(program, model, {"x": x})
    assert program.stats()["repeats"] == 1
    # Only the product that reads the large value gives up its 16-bit operands.
    assert half_products(program, {"x": LOUD}) == 3

    loaded = ingot.load(program.serialize())
    check(loaded, model, {"x": LOUD})
    assert loaded.stats()["repeats"] == 0


ABSORBERS = {
    "sigmoid": "z = Sigmoid (t)",
    "tanh": "z = Tanh (t)",
    "clip": "z = Clip (t, zero, six)",
    "relu": "z = Relu (t)",
    "leaky relu": "z = LeakyRelu (t)",
    "hard swish": "z = HardSwish (t)",
    "hard sigmoid": "z = HardSigmoid (t)",
    "swish": "s = Sigmoid (t) z = Mul (t, s)",
    "gelu": "z = Gelu (t)",
    "gelu by tanh": 'z = Gelu <approximate = "tanh"> (t)',
    "elu": "z = Elu (t)",
    "mish": "z = Mish (t)",
    "softplus": "z = Softplus (t)",
    "exponential": "a = Abs (t) m = Neg (a) z = Exp (m)",
    "softmax": "z = Softmax (t)",
    "norm": "z = LayerNormalization (t, gain)",
    "comparison": "c = Less (t, bias) z = Where (c, bias, gain)",
    "minimum": "z = Min (t, bias)",
    "divisor": "a = Abs (t) d = Add (a, six) z = Div (gain, d)",
    "row maximum": "m = ReduceMax (t) z = Mul (m, bias)",
}


@quick_targets
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ABSORBERS)
def test_one_infinity_is_not_lost_in_what_follows(name, sign, target):
    """The element that overflows meets weights of one sign, and so tiny that its true effect is small."""
    w = matrix(1, 32, 32)
    w[3] = sign * 1e-6
    body = f"t = Gemm (x, w_lone, bias) {ABSORBERS[name]} y = MatMul (z, w_out)"
    model = model_of(body, WEIGHTS | {"w_lone": w})
    x = QUIET.copy()
    x[2, 3] = 7e4
    check(half(model, target), model, {"x": x})


IMAGE_LAYERS = [
    "{1} = Relu ({0})",
    "{1} = LeakyRelu ({0})",
    "{1} = Conv <pads = [1,1,1,1]> ({0}, k_mixed, k_bias)",
    "{1}a = Conv ({0}, k_negative) {1} = Relu ({1}a)",
    "{1}a = Conv <pads = [1,1,1,1], group = 8> ({0}, k_depthwise) {1} = Relu ({1}a)",
    "{1}a = Conv <pads = [1,1,1,1]> ({0}, k_mixed) {1}b = Add ({1}a, {0}) {1} = Relu ({1}b)",
    "{1} = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> ({0})",
    "{1} = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> ({0})",
    "{1}a, {1}b = Split <axis = 1, num_outputs = 2> ({0}) {1} = Concat <axis = 1> ({1}a, {1}a)",
    "{1} = Transpose <perm = [0,2,1,3]> ({0})",
    "{1} = Neg ({0})",
    "{1} = Clip ({0}, zero, six)",
]


@quick_targets
@pytest.mark.parametrize("seed", range(60))
def test_one_large_pixel_in_random_layers(seed, target):
    random = np.random.default_rng(seed)
    stem = filters(seed, 8, 8)
    # Few of the channels rise with the large pixel, so that later layers may drop them all.
    stem[:, 0, 0, 0] = np.where(random.random(8) < 0.2, 1e-5, -1e-5)
    weights = WEIGHTS | {
        "k_stem": stem,
        "k_mixed": filters(1, 8, 8, 3),
        "k_bias": normal(2, 8),
        "k_negative": -np.abs(filters(3, 8, 8)) * random.choice([1, -1], (1, 8, 1, 1)).astype(np.float32),
        "k_depthwise": filters(4, 8, 1, 3),
    }
    layers = [IMAGE_LAYERS[i].format(f"v{n}", f"v{n + 1}") for n, i in enumerate(random.choice(12, 4))]
    body = (
        f"v0 = Conv (x, k_stem, k_bias) {' '.join(layers)} y = Conv <pads = [1,1,1,1]> (v4, k_mixed, k_bias)"
    )
    model = model_of(body, weights, "float[1,8,8,8] x", "float[?,?,?,?] y")
    x = normal(seed, 1, 8, 8, 8)
    x[0, 0, 3, 4] = 7e4
    check(half(model, target), model, {"x": x})


@narrowing_targets
@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_attention_on_one_large_element(operand, target):
    body = """keys = Transpose <perm = [0,1,3,2]> (k) scores = MatMul (q, keys) shares = Softmax (scores)
              y = MatMul (shares, v)"""
    model = model_of(body, {}, ", ".join(f"float[1,2,8,16] {name}" for name in "qkv"), "float[?,?,?,?] y")
    inputs = {name: normal(seed, 1, 2, 8, 16, scale=0.5) for seed, name in enumerate("qkv")}
    inputs["q"][..., 0] = inputs["k"][..., 0] = 1e-5
    inputs[operand][0, 0, 0, 0] = -7e4
    check(half(model, target), model, inputs)


CONSTANTS = {
    "a weight": ("y = MatMul (x, c)", np.float32([5e5] + [1] * 31)[:, None] * matrix(0, 32, 32) ** 2),
    "tiny weights": ("t = MatMul (x, w_in) y = MatMul (t, c)", 1e-8 * matrix(1, 32, 32)),
    "a bias": ("t = Gemm (x, w_in, c) y = MatMul (t, w_down)", normal(0, 32, scale=1e6)),
    "a table": (
        "i = ArgMax <axis = 1, keepdims = 0> (x) t = Gather (c, i) y = MatMul (t, w_down)",
        normal(0, 32, 32, scale=1e6),
    ),
    "layers that shrink": (
        "a = MatMul (x, c) b = MatMul (a, c) d = MatMul (b, w_up) e = MatMul (d, w_up) y = Add (e, x)",
        1e-3 * matrix(1, 32, 32),
    ),
}


@quick_targets
@pytest.mark.parametrize("name", CONSTANTS)
def test_constants_outside_the_range(name, target):
    body, constant = CONSTANTS[name]
    model = model_of(body, WEIGHTS | {"c": constant})
    check(half(model, target), model, {"x": QUIET / 100})


MAGNIFIERS = {
    "logarithm": "t = MatMul (x, w_in) a = Abs (t) z = Log (a)",
    "log of a power spectrum": "t = MatMul (x, w_in) p = Mul (t, t) m = MatMul (p, w_positive) z = Log (m)",
    "phase": "re = MatMul (x, w_in) im = MatMul (x, w_out) q = Div (im, re) z = Atan (q)",
    "unit length": "t = MatMul (x, w_in) r = Relu (t) u = MatMul (r, w_out) z = LpNormalization (u)",
    "norm": "t = MatMul (x, w_in) z = LayerNormalization <epsilon = 1e-30> (t, gain)",
    "root": "t = MatMul (x, w_in) a = Abs (t) r = Sqrt (a) s = Sqrt (r) z = Sqrt (s)",
}


@quick_targets
@pytest.mark.parametrize("name", MAGNIFIERS)
def test_quiet_rows_before_what_magnifies_them(name, target):
    body = MAGNIFIERS[name] + " y = Gemm (z, w_out, bias)"
    model = model_of(body, WEIGHTS | {"w_positive": np.abs(matrix(7, 32, 32))})
    x = QUIET.copy()
    x[4:] *= 1e-9
    program = half(model, target)
    check(program, model, {"x": x})
    assert program.stats()["repeats"] == 0
    assert half_products(program, {"x": x}) >= 1


@quick_targets
@pytest.mark.parametrize("small", ["Sigmoid", "Softmax", "Exp"])
def test_the_logarithm_of_a_small_probability(small, target):
    body = f"t = Gemm (x, w_in, shift) p = {small} (t) z = Log (p) y = Gemm (z, w_out, bias)"
    model = model_of(body, WEIGHTS | {"shift": np.float32([0, -30] * 16)})
    # ONNX Runtime's sigmoid gives 0 this far out.
    expected = np.asarray(ingot.compile(model, "ref").run({"x": QUIET})["y"])
    assert relative_error(half(model, target).run({"x": QUIET})["y"], expected) < TOLERANCE


@quick_targets
def test_a_pitch_that_is_summed_into_a_phase(target):
    body = """t = Gemm (x, w_in, bias) a = Abs (t) pitch = MatMul (a, w_positive)
              phase = CumSum (pitch, first) wave = Sin (phase) y = Gemm (wave, w_out, bias)"""
    model = model_of(body, WEIGHTS | {"w_positive": np.abs(matrix(7, 32, 32)), "first": np.array(0)})
    program, inputs = half(model, target), {"x": normal(0, 200, 32)}
    check(program, model, inputs)
    assert half_products(program, inputs) == 1


@narrowing_targets
def test_a_model_without_a_bias_follows_its_inputs_down(target):
    model = model_of("t = MatMul (x, w_in) r = Relu (t) y = MatMul (r, w_up)", WEIGHTS)
    program = half(model, target)
    assert not np.asarray(program.run({"x": 0 * QUIET})["y"]).any()
    check(program, model, {"x": QUIET / 100})
    assert program.stats()["repeats"] == 0
    check(program, model, {"x": QUIET * 1e-8})


@narrowing_targets
@pytest.mark.parametrize(
    ("body", "shape", "quiet"),
    [
        ("t = MatMul (x, w_in) r = Relu (t) y = MatMul (r, w_up)", (2, 4, 32), np.s_[1, 2]),
        ("t = Conv (x, kernel) r = Relu (t) y = Conv (r, kernel)", (3, 8, 6, 6), np.s_[1]),
    ],
    ids=["token", "image"],
)
def test_a_quiet_row_keeps_its_digits_beside_loud_ones(body, shape, quiet, target):
    weights = WEIGHTS | {"kernel": normal(7, 8, 8, 3, 3) / 8}
    model = model_of(body, weights, f"float{list(shape)} x", "y")
    program, x = half(model, target), normal(8, *shape)
    x[0] = 0
    check(program, model, {"x": x})
    assert program.stats()["repeats"] == 0
    x[quiet] *= 1e-8
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    assert (
        relative_error(np.asarray(program.run({"x": x})["y"].to_host())[quiet], expected[quiet]) < TOLERANCE
    )


BRANCH = """If (go) <then_branch = t () => (float[8,32] p) {{ {} }},
                     else_branch = e () => (float[8,32] q) {{ q = Abs (x) }}>"""
SHRINKING = {
    "a gain before the bias": "a = MatMul (x, w_gain) r = Relu (a) y = Gemm (r, w_gain, bias)",
    "a norm below its epsilon": """a = MatMul (x, w_down) b = LayerNormalization <epsilon = 1e-12> (a, gain)
                                   c = MatMul (b, w_down) y = MatMul (c, w_up)""",
    "a sign": "a = MatMul (x, w_in) s = Sign (a) y = Gemm (s, w_out, bias)",
    "a comparison": "a = MatMul (x, w_in) c = Less (a, zero) y = Where (c, bias, gain)",
    "a sigmoid": "a = Gemm (x, w_in, low) s = Sigmoid (a) y = MatMul (s, w_out)",
    "an exponential": "a = Gemm (x, w_in, low) e = Exp (a) y = MatMul (e, w_out)",
    "a softplus": "a = Gemm (x, w_in, low) e = Softplus (a) y = MatMul (e, w_out)",
    "a quotient": "a = Abs (x) r = Reciprocal (a) s = Div (bias, r) y = MatMul (s, w_out)",
    "a logarithm after a branch": f"u = {BRANCH.format('l = MatMul (x, w_in) p = Abs (l)')} y = Log (u)",
    "a logarithm in a branch": f"l = MatMul (x, w_in) y = {BRANCH.format('a = Abs (l) p = Log (a)')}",
    "a loop": """
        y = Loop (three, go, x) <body = b (int64 i, bool c, float[8,32] s) => (bool d, float[8,32] t) {
            d = Identity (c) t = MatMul (s, w_in) }>""",
}


@quick_targets
@pytest.mark.parametrize("name", SHRINKING)
def test_values_that_are_tiny_throughout(name, target):
    weights = {"w_gain": 1e4 * matrix(1, 32, 32), "low": np.full(32, -16, np.float32), "three": np.array(3)}
    model = model_of(SHRINKING[name], WEIGHTS | weights, "float[8,32] x, bool go")
    inputs = {"x": QUIET * 1e-8, "go": np.array(True)}
    expected = np.asarray(ingot.compile(model, "ref").run(inputs)["y"])
    assert relative_error(half(model, target).run(inputs)["y"], expected) < TOLERANCE


@quick_targets
def test_a_mask_that_is_given_sets_off_no_alarm(target):
    body = "t = Gemm (x, w_in, bias) s = Add (t, mask) p = Softmax (s) y = Gemm (p, w_out, bias)"
    model = model_of(body, WEIGHTS, "float[8,32] x, float[8,32] mask")
    program = half(model, target)
    check(program, model, {"x": QUIET, "mask": np.triu(np.full((8, 32), np.finfo(np.float32).min), 1)})
    assert program.stats()["repeats"] == 0


CONTROL_FLOW = {
    "branch": """y = If (go) <then_branch = t () => (float[8,32] p) { GROW p = MatMul (back, w_out) },
                              else_branch = e () => (float[8,32] q) { q = Neg (x) }>""",
    "loop": """y = Loop (three, go, x) <body = b (int64 i, bool c, float[8,32] s) => (bool d, float[8,32] t) {
                   d = Identity (c) large = MatMul (s, w_up) t = MatMul (large, w_down) }>""",
    "loop that grows": """
        y = Loop (three, go, x) <body = b (int64 i, bool c, float[?,32] s) => (bool d, float[?,32] t) {
                   d = Identity (c) large = MatMul (s, w_up) u = MatMul (large, w_down)
                   t = Concat <axis = 0> (s, u) }>""",
    "loop until small": """
        y = Loop (, go, x) <body = b (int64 i, bool c, float[8,32] s) => (bool d, float[8,32] t) {
                   large = MatMul (s, w_up) u = MatMul (large, w_down) t = Mul (u, hundredth)
                   m = ReduceMax <keepdims = 0> (t) done = Less (m, six) d = Not (done) }>""",
    "index": """GROW m = ReduceMin (back) k = Sub (back, m) j = Mul (k, zero) i = Cast <to = 7> (j)
                g = Gather (bias, i) y = Add (g, back)""",
}


@narrowing_targets
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_an_overflow_under_control_flow(name, target):
    body = CONTROL_FLOW[name].replace("GROW", GROW_AND_SHRINK)
    model = model_of(body, WEIGHTS | {"three": np.array(3)}, "float[8,32] x, bool go")
    program = half(model, target)
    check(program, model, {"x": LOUD, "go": np.array(True)})
    assert program.stats()["repeats"] >= 1


@gpu_targets
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("fp8", 0.15), ("int4", 0.3)])
def test_the_float_work_beside_few_bits(precision, tolerance, target):
    """The samples do not show what a later request adds to the residual stream."""
    body = """h = LayerNormalization (x, gain) t = MatMul (h, w_in) s = Add (t, x)
              g = LayerNormalization (s, gain) y = MatMul (g, w_out)"""
    model = model_of(body, WEIGHTS, "float[64,32] x")
    x = normal(0, 64, 32)
    program = half(model, target, precision=precision, calibration=[{"x": x}])
    check(program, model, {"x": 1e5 * x}, tolerance)


@narrowing_targets
def test_a_nan_of_the_callers_comes_through_and_widens_nothing(target):
    model, x = grow_and_shrink(), QUIET.copy()
    x[1, 1] = np.nan
    program = half(model, target)
    for _ in range(3):
        y = np.asarray(program.run({"x": x})["y"])
        assert np.isnan(y).all(1).tolist() == np.isnan(x).any(1).tolist()
    assert program.stats()["repeats"] == 1
    assert half_products(program, {"x": x}) == 4
    check(program, model, {"x": LOUD})


@quick_targets
def test_an_infinity_of_the_models_comes_through(target):
    model = model_of("t = Gemm (x, w_in, bias) y = Add (t, mask)", WEIGHTS, "float[8,32] x, float[8,32] mask")
    inputs = {"x": QUIET, "mask": np.triu(np.full((8, 32), -np.inf, np.float32))}
    y = half(model, target).run(inputs)["y"]
    np.testing.assert_allclose(np.asarray(y), onnxruntime_outputs(model, inputs)["y"], atol=1e-2)


@narrowing_targets
def test_an_output_over_its_own_input_is_written_only_once_right(target):
    model = grow_and_shrink()
    program = half(model, target)
    check(program, model, {"x": QUIET})
    x = LOUD.copy() if target == "cpu" else ingot.to_device(LOUD, target)
    y = program.run({"x": x}, out={"y": x})["y"]
    assert relative_error(y.to_host(), onnxruntime_outputs(model, {"x": LOUD})["y"]) < TOLERANCE


@narrowing_targets
def test_threads_that_overflow_together(target):
    model = grow_and_shrink()
    program = half(model, target)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: check(program, model, {"x": x}), [LOUD, QUIET, LOUD, LOUD] * 4))
    assert half_products(program, {"x": LOUD}) == 3


@gpu_targets
def test_a_queued_request_is_repeated_if_it_is_the_first_and_else_raises(target):
    model = grow_and_shrink()
    quiet, loud = ({"x": ingot.to_device(x, target)} for x in (QUIET, LOUD))
    expected = onnxruntime_outputs(model, {"x": LOUD})["y"]
    assert relative_error(half(model, target).run(loud, stream=0)["y"].to_host(), expected) < TOLERANCE

    program = half(model, target)
    program.run(quiet, stream=0)
    y = program.run(loud, stream=0)["y"]
    with pytest.raises(ingot.InputError, match="float16's range"):
        y.to_host()
    assert relative_error(program.run(loud, stream=0)["y"].to_host(), expected) < TOLERANCE


@gpu_targets
def test_a_request_under_another_plan_hears_of_an_earlier_overflow(target):
    program = half(grow_and_shrink(), target)
    quiet, loud, none = ({"x": ingot.to_device(x, target)} for x in (QUIET, LOUD, QUIET[:0]))
    program.run(quiet, stream=0)
    program.run(loud, stream=0)
    loud["x"].to_host()  # The device has then finished that request.
    with pytest.raises(ingot.InputError, match="an earlier request"):
        program.run(none, stream=0)


def test_only_a_pattern_that_names_no_node_is_reported(caplog):
    model = model_of("t = MatMul (x, w_in) [idle] u = Cast <to = 1> (t) y = MatMul (u, w_out)", WEIGHTS)
    with caplog.at_level(logging.WARNING, logger="ingot"):
        half(model, "cpu", keep_float=["idle", "/haed/*"])
    assert caplog.messages == ["the keep_float pattern '/haed/*' matches no node"]


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("family", ["portable", "native", "vendor"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layer", ["Gemm", "Conv"])
def test_every_family_of_kernels_lets_a_nan_through_a_relu(layer, precision, family, target):
    """The few watches of a network rest on this."""
    shape, w = ((256, 64), matrix(0, 64, 64)) if layer == "Gemm" else ((2, 64, 16, 16), filters(0, 64, 64))
    body = f"""a = {layer} (x, w, bias) r = Relu (a) b = {layer} (r, w, bias) s = Relu (b)
               y = {layer} (s, w, bias)"""
    declared = f"float{list(shape)}"
    model = model_of(body, {"w": w, "bias": normal(1, 64)}, f"{declared} x", f"{declared} y")
    x = normal(2, *shape)
    x.flat[5] = np.nan
    y = half(model, target, precision=precision, kernels=[family], tune="quick").run({"x": x})["y"]
    assert np.isnan(y).sum() == 64

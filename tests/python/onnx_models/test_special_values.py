"""NaN, infinities, exact quotients and the ends of ranges, through whole models on each target."""

import ml_dtypes
import numpy as np
import pytest

import ingot
from against_onnxruntime import floats
from small_models import onnxruntime_outputs, parse_model


def outputs(model, target, inputs, **options):
    program = ingot.compile(model, target, tune="none", **options)
    return [np.asarray(y.to_host()) for y in program.run(inputs).values()]


def check(model, target, inputs, tolerance=1e-5, **options):
    """Compares with ONNX Runtime, where NaN equals only NaN, and returns its outputs."""
    expected = list(onnxruntime_outputs(model, inputs).values())
    for actual, wanted in zip(outputs(model, target, inputs, **options), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, strict=True)
    return expected


ATTENTION = """
g (float[1,2,8,16] q, float[1,2,16,8] k, float[1,2,8,16] v, bool[8] keep) => (float[1,2,8,16] y)
<float zero = {{0}}> {{
    products = MatMul (q, k)
    {}
    y = MatMul (weights, v)
}}
"""


@pytest.mark.parametrize(
    ("steps", "fill", "is_finite"),
    [
        ("scores = Where (keep, products, fill)  weights = Softmax (scores)", -np.inf, True),
        ("scores = Where (keep, products, fill)  weights = Softmax (scores)", -1e4, True),
        ("m = Where (keep, zero, fill)  s = Add (products, m)  weights = Softmax (s)", -np.inf, False),
        ("p = Softmax (products)  nan = IsNaN (p)  weights = Where (nan, zero, p)", 0, True),
        (
            """m = Where (keep, zero, fill)  shown = Constant <value = bool[8] {0, 1, 1, 1, 1, 1, 1, 1}> ()
            r = Where (shown, products, fill)  s = Add (r, m)  p = Softmax (s)
            nan = IsNaN (p)  weights = Where (nan, zero, p)""",
            -np.inf,
            True,
        ),
    ],
)
def test_a_nan_key_reaches_the_result_only_if_the_graph_lets_it(steps, fill, is_finite, target):
    model = parse_model(ATTENTION.format(steps), {"fill": np.float32(fill)})
    inputs = {"q": floats(1, 2, 8, 16), "k": floats(1, 2, 16, 8), "v": floats(1, 2, 8, 16, seed=1)}
    inputs["k"][0, 0, :, 6:] = np.nan
    (y,) = check(model, target, inputs | {"keep": np.arange(8) < 6})
    assert np.isfinite(y).all() == is_finite


def test_the_unwritten_rows_of_a_grouped_query_cache_are_never_read(target):
    model = parse_model(
        """g (float[2,1,16] q, float[2,1,8] k, float[2,1,8] v, float[2,1,6,8] keys, float[2,1,6,8] values,
              int32[2] last) => (float[2,1,16] y) <int32 total = {5}> {
        y, more_keys, more_values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (q, k, v, keys, values, last, total)
    }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    inputs = {"q": floats(2, 1, 16), "k": floats(2, 1, 8), "v": floats(2, 1, 8, seed=1)}
    for seed, name in enumerate(("keys", "values")):
        inputs[name] = floats(2, 1, 6, 8, seed=seed)
        inputs[name][0, :, 4:] = inputs[name][1, :, 2:] = np.nan
    (y,) = check(model, target, inputs | {"last": np.int32([4, 2])})
    assert np.isfinite(y).all()


@pytest.mark.parametrize(
    ("channels", "groups", "window", "stride", "precision"),
    [(32, 1, 3, 1, "fp32"), (48, 16, 3, 1, "fp32"), (3, 1, 7, 2, "fp16"), (3, 1, 3, 2, "fp32")],
)
def test_a_non_finite_pixel_reaches_only_its_windows(channels, groups, window, stride, precision, target):
    model = parse_model(
        f"""g (float[1,{channels},20,20] x) => (y) {{
            y = Conv <pads = {[window // 2] * 4}, strides = {[stride] * 2}, group = {groups}> (x, w)
        }}""",
        {"w": floats(48, channels // groups, window, window) / 16},
    )
    x = floats(1, channels, 20, 20)
    x[0, 0, 4, 4], x[0, 1, 14, 13] = np.nan, np.inf
    check(model, target, {"x": x}, 3e-3 if precision == "fp16" else 1e-5, precision=precision)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_number_divided_by_itself_is_one(name, dtype, target):
    graph = f"""g ({name}[1] x, {name}[1] y) => (bool[1] full, {name}[1] root) {{
        q = Div (x, c)  full = GreaterOrEqual (q, one)
        r = Div (y, c)  d = Sub (r, one)  root = Sqrt (d)
    }}"""
    model = parse_model(graph, {"c": dtype(41), "one": dtype(1)})
    x = np.array([41], dtype)
    assert [y.item() for y in outputs(model, target, {"x": x, "y": x})] == [True, 0]


def test_the_average_of_ones_is_one(target):
    model = parse_model("g (float[1,1,41] x) => (y) { y = AveragePool <kernel_shape = [41]> (x) }")
    assert outputs(model, target, {"x": np.ones((1, 1, 41), np.float32)})[0].item() == 1


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_a_float_cast_to_a_few_bits_rounds_and_wraps(name, target):
    limits = ml_dtypes.iinfo(getattr(ml_dtypes, name))
    model = parse_model(
        "g (float[160] x) => (y) { y = CastLike (x, like) }", {"like": np.zeros(1, limits.dtype)}, opset=25
    )
    x = np.arange(-80, 80, dtype=np.float32) / 4
    wrapped = (np.rint(x) - limits.min) % 2**limits.bits + limits.min
    np.testing.assert_array_equal(outputs(model, target, {"x": x})[0].astype(np.float32), wrapped)
    model = parse_model(
        "g (float[80] x) => (float[80] y) { narrow = CastLike (x, like)  y = Cast <to = 1> (narrow) }",
        {"like": np.zeros(1, limits.dtype)},
        opset=25,
    )
    check(model, target, {"x": x[1::2]})  # ONNX Runtime takes ties away from zero, against the standard.


def test_a_wide_exponent_keeps_its_parity_and_its_sign(target):
    model = parse_model(
        """g (float[1] x, int32[1] i, int64[1] odd, int64[1] huge) => (y, j) {
        y = Pow (x, odd)  j = Pow (i, huge)
    }"""
    )
    inputs = {
        "x": np.float32([-1]),
        "i": np.int32([0]),
        "odd": np.int64([2**24 + 1]),
        "huge": np.int64([2**32]),
    }
    assert [y.item() for y in outputs(model, target, inputs)] == [-1, 0]


def test_a_half_batch_norm_subtracts_a_large_mean_before_it_scales(target):
    values = {"scale": 100, "bias": 0.5, "mean": 1000, "variance": 1}
    model = parse_model(
        """g (float16[2,1] x) => (y) {
        y = BatchNormalization <epsilon = 0.0> (x, scale, bias, mean, variance)
    }""",
        {name: np.float16([value]) for name, value in values.items()},
    )
    assert outputs(model, target, {"x": np.float16([[1000], [1001]])})[0].ravel().tolist() == [0.5, 100.5]


def test_a_spelt_out_log_softmax_of_infinity(target):
    model = parse_model(
        """g (float[2,3] x) => (y) <int64[1] axes = {1}> {
        e = Exp (x)  s = ReduceSum (e, axes)  l = Log (s)  y = Sub (x, l)
    }"""
    )
    check(model, target, {"x": np.float32([[1, np.inf, 2], [1, -np.inf, 2]])})


@pytest.mark.parametrize("target", ["ref", "cpu"], indirect=True)
def test_a_box_of_the_lowest_score_is_kept_without_a_threshold(target):
    model = parse_model(
        """g (float[1,2,4] boxes, float[1,1,2] scores) => (y) <int64[1] most = {2}> {
        y = NonMaxSuppression (boxes, scores, most)
    }"""
    )
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]])
    (y,) = check(model, target, {"boxes": boxes, "scores": np.float32([[[-np.inf, 1]]])})
    assert len(y) == 2


def test_a_scattered_mean_rounds_down_at_the_least_integer():
    model = parse_model(
        """g (int64[1] x, int64[2] at, int64[2] updates) => (y) {
        y = ScatterElements <reduction = "mean"> (x, at, updates)
    }""",
        opset=18,
    )
    inputs = {"x": np.int64([-(2**63)]), "at": np.int64([0, 0]), "updates": np.int64([0, 0])}
    assert outputs(model, "cpu", inputs)[0].item() == -(2**63) // 3

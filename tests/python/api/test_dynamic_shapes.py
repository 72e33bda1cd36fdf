import itertools

import numpy as np
import pytest

import ingot
from against_onnxruntime import Pair, assert_same, floats, parse
from small_models import onnxruntime_outputs, parse_model

HEADS = """
g (float[batch, length, 8] x, float[batch, length] mask, float[8, 8] w) => (float[batch, length, 8] y)
    <int64[2] split = {2, 4}, int64[2] middle = {1, 2}> {
    outer = Shape<end = 2>(x)
    shape = Concat<axis = 0>(outer, split)
    projected = MatMul(x, w)
    heads = Reshape(projected, shape)
    q = Transpose<perm = [0, 2, 1, 3]>(heads)
    k = Transpose<perm = [0, 2, 3, 1]>(heads)
    scores = MatMul(q, k)
    bias = Unsqueeze(mask, middle)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    whole = Shape(x)
    y = Reshape(back, whole)
}"""


def heads_inputs(batch, length):
    return {"x": floats(batch, length, 8), "mask": floats(batch, length), "w": floats(8, 8) / 4}


def test_many_shapes_share_few_plans(target):
    pair = Pair(HEADS, target)
    assert pair.stat("lowerings") == 1
    for batch, length in [(1, 1), (3, 5), (1, 9), (4, 1), (2, 2), (5, 16), (3, 5)]:
        pair.check(**heads_inputs(batch, length))
    assert pair.stat("lowerings") <= 3


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_a_growing_cache_patches_one_recording(target):
    layers = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Tanh(m{i})" for i in range(6))
    pair = Pair(
        f"""g (float[1, 8] h0, float[8, 8] w, float[past, 8] cache) => (y, grown) <int64[1] rows = {{0}}> {{
            {layers} grown = Concat<axis = 0>(cache, h6) y = ReduceMax(grown, rows) }}""",
        target,
    )
    for token, past in enumerate([*range(2, 12), 70, 3, 3, 40]):
        if token == 6:
            before = pair.program.stats()
        pair.check(h0=floats(1, 8, seed=token), w=floats(8, 8), cache=floats(past, 8))
    assert pair.program.stats() == before | {"replays": before["replays"] + 8, "uploads": 14, "downloads": 14}


def test_an_empty_axis_has_a_plan_of_its_own(target):
    pair = Pair("g (float[n, 3] x, float[m, 3] z) => (y) { j = Concat<axis = 0>(x, z) y = Relu(j) }", target)
    for n, m in [(2, 3), (0, 3), (0, 0), (4, 1)]:
        pair.check(x=floats(n, 3), z=floats(m, 3))


def test_one_name_may_carry_two_sizes(target):
    pair = Pair("g (float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }", target)
    for n, m in [(2, 2), (2, 5), (4, 4)]:
        pair.check(a=floats(n), b=floats(m))


def test_a_free_size_may_broadcast(target):
    pair = Pair("g (float[a] x, float[b] z) => (y) { y = Add(x, z) }", target)
    for a, b in [(3, 3), (1, 4), (4, 1), (1, 1), (5, 5)]:
        pair.check(x=floats(a), z=floats(b))
    with pytest.raises(ingot.InputError, match=r"do not broadcast.*'x' is float32\[2\], 'z' is float32\[3\]"):
        pair.program.run({"x": floats(2), "z": floats(3)})


def test_lowering_waits_for_a_request_if_no_guess_suits(target):
    pair = Pair("g (float[n] x) => (y) <int64[2] s = {7, -1}> { r = Reshape(x, s) y = Neg(r) }", target)
    assert pair.stat("plans") == 0
    pair.check(x=floats(14))
    pair.check(x=floats(35))
    assert pair.stat("plans") == 1


def test_an_input_may_have_any_rank(target):
    model = parse("g (float[] x) => (y) { y = Neg(x) }")
    program = ingot.compile(model, target)
    for shape in [(2,), (), (3, 2)]:
        np.testing.assert_array_equal(program.run({"x": floats(*shape)})["y"], -floats(*shape), strict=True)


def test_sizes_read_from_data_stay_symbolic(target):
    pair = Pair(
        """g (float[n] x) => (y, total) <float zero = {0}> {
            positive = Greater(x, zero)
            kept = Compress(x, positive)
            y = Exp(kept)
            total = ReduceSum(y)
        }""",
        target,
    )
    for x in [floats(9), floats(30), -np.abs(floats(4)), floats(12)]:
        pair.check(x=x)
    assert pair.stat("plans") <= 3


def test_a_shape_given_as_an_input_is_read_without_a_stage(target):
    pair = Pair("g (float[n] x, int64[2] s) => (y) { r = Reshape(x, s) y = Transpose(r) }", target)
    for shape in [(2, 3), (4, 5), (3, -1)]:
        pair.check(x=floats(abs(shape[0] * shape[1]) * (4 if -1 in shape else 1)), s=np.array(shape))
    assert pair.stat("plans") <= 2


def test_data_that_decides_an_axis_is_guarded_by_value(target):
    pair = Pair("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }", target)
    for axis in [0, 1, 0, 1]:
        pair.check(x=floats(2, 3), axes=np.array([axis]))
    assert pair.stat("plans") == 2


def test_the_cache_of_plans_is_bounded():
    program = ingot.compile(
        parse("g (seq(float[?]) xs) => (y) { y = ConcatFromSequence<axis = 0>(xs) }"), "ref"
    )
    for length in [*range(1, 80), 1]:
        assert program.run({"xs": [floats(1)] * length})["y"].shape == (length,)
    assert program.stats()["plans"] == 64


@pytest.mark.parametrize("device_inputs", [(), ("x",), ("x", "mask")])
def test_independent_rows_are_padded_to_a_bucket(target, device_inputs):
    if device_inputs and target in ("ref", "cpu"):
        pytest.skip("the target has no device")
    pair = Pair(HEADS, target, batch_buckets=[4, 2])
    for batch, is_padded in [(3, True), (1, True), (2, False), (5, False)]:
        before = pair.stat("padded")
        inputs = heads_inputs(batch, 6)
        placed = inputs | {name: ingot.to_device(inputs[name], target) for name in device_inputs}
        assert_same([pair.program.run(placed)["y"]], pair.expected(inputs))
        assert pair.stat("padded") - before == is_padded


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize("batch_buckets", [None, [4]])
def test_the_first_request_has_the_bits_of_later_ones_however_it_travels(target, batch_buckets):
    inputs = heads_inputs(3, 6)
    answers = []
    for coalesce_io, replay, on_device in itertools.product([True, False], ["off", "all"], [0, 1, 3]):
        options = {"coalesce_io": coalesce_io, "replay": replay, "batch_buckets": batch_buckets}
        program = ingot.compile(parse(HEADS), target, tune="none", **options)
        placed = inputs | {name: ingot.to_device(inputs[name], target) for name in list(inputs)[:on_device]}
        answers += [np.asarray(program.run(placed)["y"].to_host()) for _ in range(3)]
        assert (program.stats()["replays"] > 0) == (replay == "all")
    np.testing.assert_allclose(
        answers[0], onnxruntime_outputs(parse(HEADS), inputs)["y"], rtol=1e-5, atol=1e-5
    )
    assert len({answer.tobytes() for answer in answers}) == 1


# Row numbers, as a column, and column numbers.
GRID = """s = Shape<end = 1>(x) n = Squeeze(s) start = Squeeze(zero) step = Squeeze(one) end = Squeeze(three)
          count = Range(start, n, step) rows = Unsqueeze(count, one) columns = Range(start, end, step)
          f = Reshape(x, flat)"""


@pytest.mark.parametrize(
    ("nodes", "is_padded"),
    [
        ("y = Softmax<axis = 1>(x)", True),
        ("y = Transpose(x)", True),
        ("f = Reshape(x, flat) e = Exp(f) s = Shape(x) y = Reshape(e, s)", True),
        ("r = Floor(x) a = Abs(r) i = Cast<to = 7>(a) n = Add(i, one) y = Div(one, n)", True),
        (f"{GRID} first = Mul(rows, four) i = Add(first, columns) y = Gather(f, i)", True),
        (f"{GRID} first = Mul(rows, three) i = Add(first, columns) y = Gather(f, i)", False),
        (f"{GRID} first = Mul(rows, four) i = Sub(first, columns) y = Gather(f, i)", False),
        (f"{GRID} y = GatherND(x, rows)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("y = ReduceMean(x, zero)", False),
        ("y = CumSum(x, zero)", False),
        ("t = Transpose(x) y = MatMul(x, t)", False),
        ("t = Transpose(x) s = Shape(x) y = Reshape(t, s)", False),
        ("y = Concat<axis = 0>(x, x)", False),
        ("y = Slice(x, flat, far, zero, flat)", False),
        ("y = Gather(x, flat)", False),
        ("y = Reshape(x, flat)", False),
        ("n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)", False),
        ("y = NonZero(x)", False),
        (
            "n = Shape<end = 1>(x) c = Greater(n, three) y = If(c) <then_branch = t () => (a) { a = Neg(x) },"
            "else_branch = e () => (b) { b = Abs(x) }>",
            False,
        ),
    ],
)
def test_only_models_whose_rows_cannot_mix_are_padded(nodes, is_padded):
    constants = "int64[1] flat = {-1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}"
    graph = (
        f"g (float[n, 4] x) => (y) <{constants}, int64 four = {{4}}, int64[1] far = {{-1000}}> {{ {nodes} }}"
    )
    pair = Pair(graph, "ref", batch_buckets=[4])
    pair.check(x=floats(3, 4))
    assert pair.stat("padded") == is_padded


def test_a_bucket_must_be_positive():
    with pytest.raises(ingot.OptionError, match=r"batch_buckets is \[4, 0\]"):
        ingot.compile(parse(HEADS), "ref", batch_buckets=[4, 0])


@pytest.mark.parametrize(("p", "q", "most"), [(1, 300, 1), (3, 5, 1), (1, 41, 10), (7, 10, 2)])
def test_a_resize_by_a_rounded_fraction_keeps_its_plan(p, q, most):
    """In float32, 1 / 41 of some multiples of 41 falls short of a whole number."""
    text = 'g (float[1,1,n] x) => (float[1,1,?] y) { y = Resize <mode = "linear"> (x, "", scales) }'
    model = parse_model(text, {"scales": np.array([1, 1, p / q], np.float32)})
    program = ingot.compile(model, "cpu")
    before = program.stats()["lowerings"]
    for size in [count * q + extra for count in range(8, 40) for extra in (0, 1)]:
        x = np.linspace(0, 1, size, dtype=np.float32)[None, None]
        np.testing.assert_allclose(
            program.run({"x": x})["y"], onnxruntime_outputs(model, {"x": x})["y"], atol=1e-5
        )
    assert program.stats()["lowerings"] - before <= most

"""Program.update_weights gives what the new model gives, whatever the compiler made of the old values."""

import threading

import numpy as np
import pytest

import ingot
from small_models import onnxruntime_outputs, parse_model, relative_error

NETWORK = """
g (float[batch,8,6,6] x) => (float[batch,5] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, filters)
    n = BatchNormalization (c, gain, shift, mean, variance)
    r = Relu (n)
    d = Conv <group = 16> (r, depthwise)
    f = Flatten (d)
    p = MatMul (f, left)
    q = MatMul (f, right)
    s = Mul (p, q)
    y = Add (s, bias)
}
"""
SHAPES = {
    "filters": (16, 8, 3, 3),
    "gain": (16,),
    "shift": (16,),
    "mean": (16,),
    "variance": (16,),
    "depthwise": (16, 1, 2, 2),
    "left": (400, 5),
    "right": (400, 5),
    "bias": (5,),
}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trained(seed):
    weights = {name: normal([seed, i], *shape) / 4 for i, (name, shape) in enumerate(SHAPES.items())}
    return weights | {"variance": np.abs(weights["variance"]) + 0.5}


def compiled(text, weights, target, **options):
    return ingot.compile(parse_model(text, weights).SerializeToString(), target, **options)


def assert_gives(program, text, weights, inputs, tolerance=1e-5):
    expected = onnxruntime_outputs(parse_model(text, weights), inputs)["y"]
    got = np.asarray(program.run(inputs)["y"])
    assert got.shape == expected.shape
    assert relative_error(got, expected) < tolerance


def work_of(program):
    return [program.stats()[name] for name in ("lowerings", "kernels_compiled", "plans")]


IMAGES = {"x": normal(0, 3, 8, 6, 6)}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_plans_keep_their_kernels_and_match_a_fresh_compile(target, precision, tolerance):
    program = compiled(NETWORK, trained(1), target, precision=precision)
    program.run(IMAGES)
    before = work_of(program)
    for weights in (trained(2), trained(3)):
        program.update_weights(weights)
        assert_gives(program, NETWORK, weights, IMAGES, tolerance)
        assert work_of(program) == before
    fresh = compiled(NETWORK, trained(3), target, precision=precision)
    np.testing.assert_array_equal(program.run(IMAGES)["y"], fresh.run(IMAGES)["y"])


def test_an_update_of_one_weight_reaches_those_that_it_is_folded_into(target):
    weights = trained(1)
    program = compiled(NETWORK, weights, target, precision="fp32")
    for name in ("variance", "right", "filters"):
        weights[name] = trained(2)[name]
        program.update_weights({name: weights[name]})
        assert_gives(program, NETWORK, weights, IMAGES)


ONES, ZEROS = np.ones(16, np.float32), np.zeros(16, np.float32)
UNTRAINED = trained(1) | {"gain": ONES, "shift": ZEROS, "mean": ZEROS, "variance": ONES}
ROWS = {"x": normal(0, 6, 40)}
MATRIX, OTHER = normal(1, 40, 40), normal(2, 40, 40)
CAUSAL = np.triu(np.full((6, 6), -np.inf, np.float32), 1)


def of_rows(body):
    return f"g (float[6,40] x) => (float[?,?] y) {{ {body} }}"


# The first weights let the compiler take a shortcut that is wrong for the second.
SHORTCUTS = {
    "a fresh batch norm": (NETWORK, UNTRAINED, trained(2), IMAGES),
    "an adapter of zeros": (
        of_rows("p = MatMul (a, b) s = Add (w, p) y = MatMul (x, s)"),
        {"w": MATRIX, "a": normal(3, 40, 2), "b": np.zeros((2, 40), np.float32)},
        {"b": normal(4, 2, 40)},
        ROWS,
    ),
    "a factor of one": (of_rows("y = Mul (x, w)"), {"w": np.ones(40, np.float32)}, {"w": MATRIX[0]}, ROWS),
    "a literal": (of_rows("y = Add (x, w)"), {"w": normal(1, 1)}, {"w": normal(2, 1)}, ROWS),
    "a repeated row": (of_rows("y = Add (x, w)"), {"w": MATRIX[[0] * 6]}, {"w": MATRIX[:6]}, ROWS),
    "equal vectors": (
        of_rows("s = Mul (x, v) y = Add (s, w)"),
        {"v": MATRIX[0], "w": MATRIX[0]},
        {"w": MATRIX[1]},
        ROWS,
    ),
    "equal matrices": (
        of_rows("p = MatMul (x, v) y = MatMul (p, w)"),
        {"v": MATRIX, "w": MATRIX},
        {"w": OTHER},
        ROWS,
    ),
    "a finite scale": (
        of_rows("p = MatMul (x, w) q = Div (p, s) y = Tanh (q)"),
        {"w": MATRIX, "s": np.abs(OTHER[0]) + 1},
        {"s": np.where(OTHER[0] > 0, OTHER[0], 0)},
        ROWS,
    ),
    "indices in a row": (
        of_rows("y = Gather <axis = 1> (x, at)"),
        {"at": np.array([3, 4, 5, 6])},
        {"at": np.array([9, 0, 0, -1])},
        ROWS,
    ),
    "a causal mask": (
        of_rows("k = Transpose (x) s = MatMul (x, k) m = Add (s, mask) p = Softmax (m) y = MatMul (p, x)"),
        {"mask": CAUSAL},
        {"mask": CAUSAL.T},
        {"x": ROWS["x"] / 4},
    ),
}


@pytest.mark.parametrize("case", SHORTCUTS)
def test_no_shortcut_outlives_the_values_that_allowed_it(target, case):
    text, first, update, inputs = SHORTCUTS[case]
    program = compiled(text, first, target, precision="fp32")
    assert_gives(program, text, first, inputs)
    program.update_weights(update)
    assert_gives(program, text, first | update, inputs)
    program.update_weights(first)
    assert_gives(program, text, first, inputs)


def test_a_proof_that_values_fit_float16_is_made_again(target):
    text = of_rows("t = Tanh (x) p = MatMul (t, v) r = Relu (p) y = MatMul (r, w)")
    program = compiled(text, {"v": MATRIX, "w": OTHER}, target, precision="fp16")
    program.run(ROWS)
    weights = {"v": MATRIX * 10_000, "w": OTHER}
    program.update_weights(weights)
    assert_gives(program, text, weights, ROWS, 5e-3)


def test_a_network_without_biases_needs_no_new_kernel_to_watch_its_inputs(target):
    text = of_rows("p = MatMul (x, v) r = Relu (p) y = MatMul (r, w)")
    program = compiled(text, {"v": MATRIX, "w": OTHER}, target, precision="fp16")
    program.run(ROWS)
    before, weights = work_of(program), {"v": OTHER / 3, "w": MATRIX / 2}
    program.update_weights(weights)
    assert_gives(program, text, weights, ROWS, 5e-3)
    assert work_of(program) == before


@pytest.mark.parametrize(
    "step", ["next = MatMul (v, w)", "p = MatMul (v, w) next = Concat <axis = 0> (p, v)"]
)
def test_loops_read_the_new_weights(target, step):
    body = "body (int64 i, bool go, float[?,40] v) => (bool on, float[?,40] next)"
    body += f" {{ on = Identity (go) {step} }}"
    text = f'g (float[6,40] x, int64 trips) => (float[?,?] y) {{ y = Loop (trips, "", x) <body = {body}> }}'
    inputs = ROWS | {"trips": np.array(2)}
    program = compiled(text, {"w": MATRIX}, target, precision="fp32")
    assert_gives(program, text, {"w": MATRIX}, inputs)
    program.update_weights({"w": OTHER})
    assert_gives(program, text, {"w": OTHER}, inputs)


def test_rows_are_padded_only_while_the_weights_keep_them_apart():
    text = "g (float[n,3] x) => (float[n,3] y) { s = ReduceSum (x, axes) y = Add (x, s) }"
    program = compiled(text, {"axes": np.array([1])}, "cpu", batch_buckets=[8])
    inputs = {"x": normal(0, 3, 3)}
    assert_gives(program, text, {"axes": np.array([1])}, inputs)
    assert program.stats()["padded"] == 1
    program.update_weights({"axes": np.array([0])})
    assert_gives(program, text, {"axes": np.array([0])}, inputs)


def test_later_plans_and_saved_files_have_the_new_weights(target):
    program = compiled(NETWORK, trained(1), target, precision="fp32")
    weights = trained(2)
    program.update_weights(weights)
    for array in weights.values():
        array[...] = np.nan
    for batch in (1, 3):
        assert_gives(program, NETWORK, trained(2), {"x": IMAGES["x"][:batch]})
    assert_gives(ingot.load(program.serialize()), NETWORK, trained(2), IMAGES)


def test_a_prepared_request_takes_up_the_new_weights(target):
    text = of_rows("y = MatMul (x, w)")
    program = compiled(text, {"w": MATRIX}, target, precision="fp32")
    request = program.prepare(ROWS)
    for weights in (MATRIX, OTHER, MATRIX):
        program.update_weights({"w": weights})
        request.submit().wait()
        assert relative_error(request.outputs["y"].to_host(), ROWS["x"] @ weights) < 1e-5


def test_programs_that_share_weights_do_not_share_updates(target):
    first, second = (compiled(NETWORK, trained(1), target, precision="fp32") for _ in range(2))
    first.update_weights(trained(2))
    assert_gives(second, NETWORK, trained(1), IMAGES)
    second.update_weights(trained(2))
    first.update_weights(trained(3))
    assert_gives(second, NETWORK, trained(2), IMAGES)


def test_a_request_sees_all_the_old_weights_or_all_the_new(target):
    text = of_rows("p = MatMul (x, v) y = MatMul (p, w)")
    versions = [{"v": MATRIX, "w": OTHER}, {"v": OTHER * 2, "w": MATRIX * 3}]
    expected = [ROWS["x"] @ each["v"] @ each["w"] for each in versions]
    program, errors = compiled(text, versions[0], target, precision="fp32"), []

    def serve():
        for _ in range(40):
            got = program.run(ROWS)["y"]
            errors.append(min(relative_error(got, each) for each in expected))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    updates = 0
    while updates == 0 or any(thread.is_alive() for thread in threads):
        updates += 1
        program.update_weights(versions[updates % 2])
    assert len(errors) == 120
    assert max(errors) < 1e-5


def test_updates_may_have_any_strides_and_be_on_the_device(target):
    text = of_rows("y = MatMul (x, w)")
    program = compiled(text, {"w": MATRIX}, target, precision="fp32")
    program.update_weights({"w": OTHER[::-1].T})
    assert_gives(program, text, {"w": OTHER[::-1].T}, ROWS)
    if target not in ("ref", "cpu"):
        program.update_weights({"w": ingot.to_device(OTHER, target)})
        assert_gives(program, text, {"w": OTHER}, ROWS)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"weight": MATRIX}, r"no weight named 'weight': it has 3, such as .*'w'"),
        ({"x": ROWS["x"]}, "'x' is an input"),
        ({"w": MATRIX[1:]}, r"'w' is float32\[40, 40\], but its update is float32\[39, 40\]"),
        ({"w": MATRIX.astype(np.float64)}, "its update is float64"),
        ({"w": [1, 2]}, "'w' is of type list"),
        ({"sizes": np.array([7, 7])}, "do not suit the model.*Reshape"),
        ({"sizes": np.array([3, 80])}, r"would change the outputs from .*12, 20.* to .*3, 80"),
    ],
)
def test_a_bad_update_changes_nothing(update, message):
    text = of_rows("p = MatMul (x, w) s = Add (p, bias) y = Reshape (s, sizes)")
    weights = {"w": MATRIX, "bias": OTHER[0], "sizes": np.array([12, 20])}
    program = compiled(text, weights, "cpu")
    with pytest.raises(ingot.InputError, match=message):
        program.update_weights({"bias": OTHER[1]} | update)
    assert_gives(program, text, weights, ROWS)
    assert_gives(ingot.load(program.serialize()), text, weights, ROWS)


def test_a_quantized_program_refuses():
    text = of_rows("y = MatMul (x, w)")
    program = compiled(text, {"w": MATRIX}, "cpu", precision="int8", calibration=[ROWS])
    for each in (program, ingot.load(program.serialize())):
        with pytest.raises(ingot.UnsupportedError, match="in int8 cannot be updated"):
            each.update_weights({"w": OTHER})


def test_a_loaded_program_ignores_unused_weights_and_refuses_a_scale_that_its_codes_hold():
    graph = """g (float[3, 64] x) => (float[3, 64] y) {
        q = QuantizeLinear (a, scale, zero)  w = DequantizeLinear (q, scale, zero)
        p = MatMul (x, w)  y = Add (p, bias)
    }"""
    weights = {"a": normal(0, 64, 64), "scale": np.array(0.04, np.float32), "zero": np.array(0, np.int8)}
    weights |= {"bias": normal(1, 64), "idle": normal(2, 4)}
    loaded = ingot.load(ingot.compile(parse_model(graph, weights), "cpu").serialize())
    update, inputs = {"bias": normal(3, 64), "idle": normal(4, 4)}, {"x": normal(5, 3, 64)}
    expected = onnxruntime_outputs(parse_model(graph, weights | update), inputs)["y"]
    for program in (ingot.load(loaded.serialize()), loaded):
        with pytest.raises(ingot.UnsupportedError, match=r"'scale'.*'a' already quantized"):
            program.update_weights({"scale": np.array(0.08, np.float32)})
        program.update_weights(update)
        assert relative_error(program.run(inputs)["y"], expected) < 1e-5

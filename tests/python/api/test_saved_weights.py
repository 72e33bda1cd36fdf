"""What a saved program holds of its model's weights, and that it loses no bit that could show."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from against_onnxruntime import floats
from small_models import parse_model

# More than a graph of a few nodes and its options take.
GRAPH_BYTES = 3000
WIDTH = 256


def assert_same_bits(first, second, inputs):
    for ours, theirs in zip(first.run(inputs).values(), second.run(inputs).values(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def holder(**weights):
    """A model that returns its weights."""
    nodes = " ".join(f"{name}_out = Identity ({name})" for name in weights)
    return parse_model(
        f"g () => ({', '.join(f'{name}_out' for name in weights)}) {{ {nodes} }}", weights, opset=25
    )


def whole(low, high, count):
    return np.random.default_rng(0).integers(low, high, count)


# Odd, and longer than the blocks that are converted at once.
COUNT = (1 << 20) + 4099
ODD_ONES = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 2**-24])
STORED_BITS = {
    "float32": (lambda: floats(COUNT), 32),
    "halves": (lambda: np.r_[floats(COUNT).astype("float16").astype("float32"), ODD_ONES], 16),
    "bfloats": (lambda: (floats(COUNT) * 1e20).astype(ml_dtypes.bfloat16).astype("float32"), 16),
    "halves but the last": (lambda: np.float32([*[1] * COUNT, 0.1]), 32),
    "a signalling NaN": (lambda: np.full(COUNT, 0x7F800001, "uint32").view("float32"), 32),
    "int4": (lambda: whole(-8, 8, COUNT).astype(ml_dtypes.int4), 4),
    "uint2": (lambda: whole(0, 4, COUNT).astype(ml_dtypes.uint2), 2),
    "int4 in int8": (lambda: whole(-8, 8, COUNT).astype("int8"), 4),
    "uint4 in uint8": (lambda: whole(0, 16, COUNT).astype("uint8"), 4),
    "five bits in int8": (lambda: whole(-8, 9, COUNT).astype("int8"), 8),
}


@pytest.mark.parametrize("case", STORED_BITS)
def test_a_weight_takes_the_fewest_bits_that_hold_it_exactly(case, tmp_path):
    make, bits = STORED_BITS[case]
    weight, path = make(), tmp_path / "saved"
    ingot.compile(holder(w=weight), "ref").save(path)
    assert 0 < path.stat().st_size - weight.size * bits // 8 < GRAPH_BYTES
    for source in (path, path.read_bytes()):
        loaded = np.asarray(ingot.load(source).run({})["w_out"])
        assert (loaded.dtype, loaded.tobytes()) == (weight.dtype, weight.tobytes())


def test_equal_weights_are_saved_once():
    w = floats(100, 100)
    program = ingot.compile(holder(a=w, b=w.copy(), c=w.reshape(50, 200), d=-w), "ref")
    assert 0 < len(program.serialize()) - 3 * w.nbytes < GRAPH_BYTES
    assert_same_bits(program, ingot.load(program.serialize()), {})


def test_weights_that_no_output_needs_are_left_out_but_not_those_of_a_branch():
    weights = {
        name: floats(100, 100, seed=seed) for seed, name in enumerate(["a", "b", "dead", "head", "idle"])
    }
    text = """g (float[n, 100] x, bool c) => (z) {
        y = If (c) <then_branch = t () => (p) { p = MatMul (x, a) },
                    else_branch = e () => (q) { q = MatMul (x, b) }>
        unread = MatMul (x, dead)  z = MatMul (y, head)
    }"""
    for outputs, needed in ((None, 3), (["y"], 2)):
        program = ingot.compile(parse_model(text, weights), "ref", outputs=outputs)
        assert 0 < len(program.serialize()) - needed * 40_000 < GRAPH_BYTES
        for c in (False, True):
            assert_same_bits(
                program, ingot.load(program.serialize()), {"x": floats(3, 100), "c": np.array(c)}
            )


def test_what_only_the_state_needs_is_saved():
    text = """g (float[2, 200] x) => (y, z) {
        y = Add (x, total)  z = Neg (y)  next = MatMul (y, w)
    }"""
    weights = {"total": floats(2, 200), "w": floats(200, 200)}
    for outputs in (None, ["z"]):
        program = ingot.compile(parse_model(text, weights), "ref", state={"total": "next"}, outputs=outputs)
        loaded = ingot.load(ingot.load(program.serialize()).serialize())
        assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
        for seed in range(3):
            assert_same_bits(program, loaded, {"x": floats(2, 200, seed=seed)})


def test_float_weights_behind_quantize_nodes_are_saved_as_codes(target):
    text = """g (float[n, 128] x) => (y) <float step = {0.05}, int8 zero = {0}> {
        xq = QuantizeLinear (x, step, zero)  xd = DequantizeLinear (xq, step, zero)
        scale = Constant <value = float {0.03}> ()  same = Identity (scale)
        wq = QuantizeLinear (w, same, zero)  wd = DequantizeLinear (wq, scale, zero)
        y = MatMul (xd, wd)
    }"""
    model = parse_model(text, {"w": floats(128, 128)})
    assert 0 < len(ingot.compile(model, "ref").serialize()) - 128 * 128 < GRAPH_BYTES
    program = ingot.compile(model, target, precision="int8", tune="none")
    loaded = ingot.load(program.serialize())
    for rows in (1, 5):
        assert_same_bits(program, loaded, {"x": floats(rows, 128)})
    assert ingot.load(program.serialize()).stats()["kernels_compiled"] == 0


def embedder(rows, table=None, work="Identity"):
    """A lookup and two layers, whose hidden values grow with `gain`."""
    text = f"""g (int64[n] ids, float gain) => (y, rows) {{
        [lookup] rows = Gather (table, ids)  worked = {work} (rows)  scaled = Mul (worked, gain)
        h = MatMul (scaled, up)  r = Relu (h)  y = MatMul (r, down)
    }}"""
    table = floats(rows, WIDTH) if table is None else table
    return parse_model(
        text, {"table": table, "up": floats(WIDTH, WIDTH), "down": floats(WIDTH, WIDTH, seed=1)}
    )


def lookup(count, gain=1):
    return {"ids": np.arange(count), "gain": np.array(gain, "float32")}


@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_a_loaded_program_gives_the_same_bits_on_new_shapes_and_after_it_widens(target, precision):
    program = ingot.compile(embedder(40), target, precision=precision, tune="none")
    loaded = ingot.load(program.serialize())
    for request in (lookup(1), lookup(33), lookup(5, gain=1e5), lookup(7)):
        assert_same_bits(program, loaded, request)
    assert loaded.stats()["repeats"] == program.stats()["repeats"]
    if target in ("sim", "cuda"):
        assert program.stats()["repeats"] > 0
    assert_same_bits(program, ingot.load(program.serialize()), lookup(9, gain=1e5))


@pytest.mark.parametrize("target", ["sim"], indirect=True)
def test_only_a_plain_embedding_table_is_rounded_beside_narrow_layers(target):
    def is_rounded(model, **options):
        saved = ingot.compile(model, target, **{"precision": "int4"} | options).serialize()
        rows = np.asarray(ingot.load(saved, "ref").run(lookup(40))["rows"])
        table = onnx.numpy_helper.to_array(model.graph.initializer[0])
        assert np.array_equal(rows, table) or np.array_equal(rows, table.astype("float16"))
        return not np.array_equal(rows, table)

    assert is_rounded(embedder(40))
    assert not is_rounded(embedder(40), precision="fp16")
    assert not is_rounded(embedder(40), keep_float=["lookup"])
    assert not is_rounded(embedder(40, work="Sin"))
    for factor in (1e-7, 1e5):
        table = floats(40, WIDTH)
        table[-1] *= factor
        assert not is_rounded(embedder(40, table))


def convolutions():
    text = """g (float[1, 256, 4, 4] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w0)  n = BatchNormalization (a, one, one, one, one)  r = Relu (n)
        b = Conv <pads = [1, 1, 1, 1]> (r, w1)  s = Relu (b)  y = Conv <pads = [1, 1, 1, 1]> (s, w2)
    }"""
    weights = {f"w{i}": floats(256, 256, 3, 3, seed=i) / 48 for i in range(3)}
    return parse_model(text, weights | {"one": np.ones(256, "float32")})


@pytest.mark.parametrize("chip", ["cpu", "cuda:sm_90"])
def test_a_quantized_program_is_little_larger_than_its_narrow_weights(chip):
    try:
        ingot.compile(holder(w=floats(1)), chip)
    except ingot.DeviceError as error:
        pytest.skip(str(error))
    cnn = ingot.compile(convolutions(), chip, precision="int8", calibration=[{"x": floats(1, 256, 4, 4)}])
    assert len(cnn.serialize()) < 1.15 * 3 * 256 * 256 * 9
    table_bytes = 4000 * WIDTH * (4 if chip == "cpu" else 2)
    saved = ingot.compile(embedder(4000), chip, precision="int4").serialize()
    assert len(saved) < 1.15 * (table_bytes + WIDTH * WIDTH)


def test_a_loaded_program_outlives_its_file(tmp_path):
    program, path = ingot.compile(embedder(4000), "cpu"), tmp_path / "saved"
    program.save(path)
    loaded = ingot.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size // 2))
        file.truncate()
    assert_same_bits(program, loaded, lookup(4000))
    assert ingot.load(loaded.serialize()).inputs == program.inputs


@pytest.mark.slow
def test_saving_and_loading_hold_no_whole_copy(tmp_path):
    tables, shape = 64, (4096, 1024)  # 1 GiB.
    nodes = " ".join(f"y{i} = Gather (t{i}, ids)" for i in range(tables))
    model = parse_model(
        f"g (int64[n] ids) => (y) {{ {nodes} y = Sum ({', '.join(f'y{i}' for i in range(tables))}) }}"
    )
    first = floats(*shape)
    with open(tmp_path / "data", "wb") as data:
        for i in range(tables):
            tensor = model.graph.initializer.add(name=f"t{i}", data_type=1, dims=shape, data_location=1)
            tensor.external_data.add(key="location", value="data")
            tensor.external_data.add(key="offset", value=str(data.tell()))
            data.write(first + np.float32(i))
    onnx.save(model, tmp_path / "model.onnx")
    script = """import ingot, numpy as np, resource
used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (600 << 20),) * 2)
program, request = ingot.compile("model.onnx", "cpu", threads=2), {"ids": np.arange(9)}
program.save("saved")
expected = np.asarray(program.run(request)["y"])
del program
assert np.array_equal(ingot.load("saved").run(request)["y"], expected)"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)

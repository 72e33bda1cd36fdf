import pathlib
import pickle
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from against_onnxruntime import floats, parse
from small_models import parse_model

# format1.ingot is this model, saved for "ref" with io_types={"y": "float64"} after one request.
MODEL = """
g (float[n, 2] x, int64 trips) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float[n, 2] s) => (bool more, float[n, 2] next) {
        more = Identity(go)
        product = MatMul(s, w)
        next = LeakyRelu<alpha = 0.5>(product)
    }>
}"""
FORMAT_1 = pathlib.Path(__file__).with_name("format1.ingot")
# format2.ingot is `every_record()`, saved for "ref".
FORMAT_2 = FORMAT_1.with_name("format2.ingot")
REQUEST = {"x": np.array([[1, -1]], np.float32), "trips": np.array(2)}
ANSWER = [[-2, -3]]


def every_record():
    """Weights for each kind of record, and a model that returns them."""
    steps = np.arange(1025)
    weights = {
        "plain": np.float32(steps[:256] / 7),
        "repeated": np.float32(steps[:256] / 7),
        "halves": np.float32(steps[:300]),
        "bfloats": np.float32(2.0 ** (steps[:256] // 4)),
        "packed": (steps % 16).astype(ml_dtypes.uint4),
        "narrow": np.int8(steps % 16 - 8),
        "small": np.int64([1, 2]),
    }
    return weights, parse_model(f"g () => ({', '.join(weights)}) {{ }}", weights, opset=21)


def test_a_loaded_program_gives_the_same_bits_and_compiles_nothing(target, tmp_path, monkeypatch):
    program = ingot.compile(parse(MODEL), target, io_types={"y": "float64"})
    requests = [{"x": floats(n, 2), "trips": np.array(3)} for n in (3, 0)]
    expected = [np.asarray(program.run(request)["y"]) for request in requests]
    program.save(tmp_path / "saved")
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "empty"))
    loaded = ingot.load(tmp_path / "saved")
    lowerings = loaded.stats()["lowerings"]
    for request, answer in zip(requests, expected, strict=True):
        np.testing.assert_array_equal(loaded.run(request)["y"], answer, strict=True)
    assert (loaded.target, loaded.inputs, loaded.outputs) == (program.target, program.inputs, program.outputs)
    assert (loaded.stats()["lowerings"], loaded.stats()["kernels_compiled"]) == (lowerings, 0)


def test_pickle(target):
    program = pickle.loads(pickle.dumps(ingot.compile(parse(MODEL), target)))
    np.testing.assert_array_equal(program.run(REQUEST)["y"], ANSWER)


def test_a_file_of_format_1_loads_on_any_target(target):
    program = ingot.load(FORMAT_1, target)
    assert program.target == target
    np.testing.assert_array_equal(program.run(REQUEST)["y"], np.array(ANSWER, np.float64), strict=True)


def test_a_file_of_format_2_loads():
    outputs = ingot.load(FORMAT_2).run({})
    for name, weight in every_record()[0].items():
        np.testing.assert_array_equal(outputs[name], weight, strict=True)


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=lambda path: path.stem)
def test_every_damaged_byte_and_every_truncation_is_refused_by_name(fixture, tmp_path):
    whole = fixture.read_bytes()
    path = tmp_path / "broken.ingot"
    for place in [*range(64), *range(64, len(whole), 7), len(whole) - 1]:
        for contents in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :]):
            path.write_bytes(contents)
            with pytest.raises(ingot.ModelError, match=r"broken\.ingot"):
                ingot.load(path)
    with pytest.raises(ingot.ModelError, match="bytes follow"):
        ingot.load(whole + b"\0")


def test_a_newer_format_is_refused(tmp_path):
    whole = FORMAT_1.read_bytes()
    (tmp_path / "new.ingot").write_bytes(whole[:8] + struct.pack("<q", 3) + whole[16:])
    with pytest.raises(ingot.UnsupportedError, match=r"new\.ingot' has format 3, but .* up to 2"):
        ingot.load(tmp_path / "new.ingot")


def test_saving_replaces_a_file_without_writing_into_it(tmp_path):
    path = tmp_path / "program.ingot"
    path.write_bytes(b"old")
    with path.open("rb") as old:
        ingot.compile(parse(MODEL), "ref").save(path)
        assert old.read() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(ingot.load(path).run(REQUEST)["y"], ANSWER)


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_processes_share_a_cache(target, tmp_path, monkeypatch):
    onnx.save(parse("g (float[2] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "cache"))
    script = """import ingot, numpy, sys
y = ingot.compile(*sys.argv[1:]).run({"x": numpy.float32([1, 2])})["y"]
assert numpy.asarray(y).tolist() == [-1, -2]"""
    words = [sys.executable, "-c", script, tmp_path / "model.onnx", target]
    assert [process.wait() for process in [subprocess.Popen(words) for _ in range(3)]] == [0, 0, 0]
    assert ingot.compile(tmp_path / "model.onnx", target).stats()["kernels_compiled"] == 0


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ingot.FileError, match="absent"):
        ingot.load(tmp_path / "absent")


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize("verify_replay", [False, True, 1e-3])
def test_verify_replay_is_saved_and_adds_an_eager_run(target, verify_replay):
    model = parse("g (float[3] x) => (y) { y = Neg(x) }")
    program = pickle.loads(pickle.dumps(ingot.compile(model, target, verify_replay=verify_replay)))
    np.testing.assert_array_equal(program.run({"x": floats(3)})["y"], -floats(3))
    assert (program.stats()["launches"], program.stats()["replays"]) == ((1, 2) if verify_replay else (0, 1))
    with pytest.raises(ingot.OptionError, match="verify_replay is -1"):
        ingot.compile(model, target, verify_replay=-1)

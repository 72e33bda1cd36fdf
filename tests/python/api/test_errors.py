"""Bad input raises an error that names the cause: what was expected, and what came."""

import contextlib

import numpy as np
import onnx
import pytest

import ingot
from small_models import assert_layer_output, layer, layer_input, parse_model


@contextlib.contextmanager
def raises(kind, *words):
    with pytest.raises(kind) as caught:
        yield
    assert isinstance(caught.value, ingot.Error)
    assert isinstance(caught.value, RuntimeError)
    assert [word for word in words if str(word) not in str(caught.value)] == [], str(caught.value)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with raises(ingot.FileError, path):
            ingot.compile(path, "ref")


def test_a_model_truncated_anywhere(tmp_path):
    contents, path = layer().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        with raises(ingot.ModelError, path):
            ingot.compile(path, "ref")


@pytest.mark.parametrize("contents", [b"<html>Not found</html>", b"PK\3\4 a checkpoint", b"\xff" * 64])
def test_a_file_that_is_no_model(tmp_path, contents):
    (tmp_path / "other.onnx").write_bytes(contents)
    with raises(ingot.ModelError, "other.onnx"):
        ingot.compile(tmp_path / "other.onnx", "ref")


def test_external_data_that_is_truncated_or_missing(tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(layer(), path, save_as_external_data=True, location=weights.name, size_threshold=0)
    weights.write_bytes(weights.read_bytes()[:-1])
    with raises(ingot.Error, weights.name):
        ingot.compile(path, "ref")
    weights.unlink()
    with raises(ingot.Error, weights.name):
        ingot.compile(path, "ref")


def test_all_unsupported_operators_are_listed_at_once():
    text = """
    g (float[2] x, bool c) => (float[2] y) {
        a = Sharpen (x)
        b = local.Blur (a)
        y = If (c) <then_branch = t () => (float[2] u) { u = Emboss (b) },
                    else_branch = e () => (float[2] v) { v = Relu (b) }>
    }
    """
    with raises(ingot.UnsupportedError, "Sharpen", "Blur", "Emboss"):
        ingot.compile(parse_model(text), "ref")


def test_a_node_that_breaks_its_operators_rules():
    text = "g (float[2,3] x, float[5,7] w) => (float[2,7] y) { [culprit] y = MatMul (x, w) }"
    with raises(ingot.ModelError, "culprit", "MatMul", 3, 5):
        ingot.compile(parse_model(text), "ref")


def test_a_model_of_the_wrong_python_type():
    with raises(ingot.ModelError, "dict", "path"):
        ingot.compile({"weights": 1})


X = layer_input()
BAD_REQUESTS = {
    "wrong_name": ({"image": X}, ["'image'", "x"]),
    "extra_name": ({"x": X, "mask": X}, ["'mask'", "x"]),
    "missing": ({}, ["'x'"]),
    "wrong_type": ({"x": X.astype(np.float64)}, ["'x'", "float32", "float64"]),
    "wrong_rank": ({"x": X[0]}, ["'x'", "[4]", "batch"]),
    "wrong_size": ({"x": X[:, :3]}, ["'x'", "[5, 3]", "4"]),
    "none": ({"x": None}, ["'x'"]),
    "sequence": ({"x": [X]}, ["'x'", "sequence"]),
    "nested_lists": ({"x": X.tolist()}, ["'x'", "list", "array"]),
    "text": ({"x": "cat.jpg"}, ["'x'", "str", "array"]),
    "complex": ({"x": X.astype(np.complex64)}, ["'x'", "complex64"]),
    "objects": ({"x": X.astype(object)}, ["'x'", "object"]),
    "no_dict": (X, ["ndarray", "dict"]),
    "numbered": ({0: X}, ["0", "names"]),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_leaves_the_program_usable(name, target):
    inputs, words = BAD_REQUESTS[name]
    program = ingot.compile(layer(), target)
    with raises(ingot.InputError, *words):
        program.run(inputs)
    assert_layer_output(program.run({"x": X})["y"], X)


def test_inputs_that_disagree_about_a_symbol():
    program = ingot.compile(
        parse_model("g (float[n] a, float[n] b) => (float[n] y) { y = Add (a, b) }"), "ref"
    )
    with raises(ingot.Error, 2, 3):
        program.run({"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)})


def test_an_index_out_of_range(target):
    text = "g (int64[2] ids) => (float[2,4] y) { [lookup] y = Gather (table, ids) }"
    program = ingot.compile(parse_model(text, {"table": X}), target)
    with raises(ingot.InputError, "lookup"):
        program.run({"ids": np.array([1, 5])})
    np.testing.assert_array_equal(program.run({"ids": np.array([1, -1])})["y"], X[[1, -1]])


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ({"z": np.empty((5, 3), np.float32)}, ["'z'"]),
        ({"y": np.empty((5, 4), np.float32)}, ["'y'", "[5, 4]", "[5, 3]"]),
        ({"y": np.empty((5, 3), np.float16)}, ["'y'", "float16", "float32"]),
        ({"y": np.empty((5, 3), ">f4")}, ["'y'", "byte order"]),
        ({"y": np.broadcast_to(np.float32(0), (5, 3))}, ["'y'", "read-only"]),
    ],
)
def test_a_bad_output_buffer(out, words, target):
    with raises(ingot.InputError, *words):
        ingot.compile(layer(), target).run({"x": X}, out=out)


def test_a_stream_that_is_no_handle():
    with raises(ingot.InputError, "stream", "'default'"):
        ingot.compile(layer(), "ref").run({"x": X}, stream="default")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "tpu"}, ["'tpu'", "cpu", "cuda"]),
        ({"precision": "half"}, ["'half'", "fp16"]),
        ({"precision": 16}, ["precision", "16", "string"]),
        ({"tune": "fast"}, ["'fast'", "quick"]),
        ({"kernels": ["cublas"]}, ["'cublas'", "vendor"]),
        ({"replay": True}, ["replay", "True"]),
        ({"threads": 0}, ["threads", "0"]),
        ({"threads": 1.5}, ["threads", "1.5", "integer"]),
        ({"io_types": {"x": "fp16"}}, ["'x'", "'fp16'", "float16"]),
        ({"io_types": {"z": "float16"}}, ["'z'"]),
        ({"outputs": ["z"]}, ["'z'"]),
        ({"shapes": [5, 4]}, ["shapes", "dict"]),
        ({"shapes": {"x": [5, 7]}}, ["'x'", "7", "4"]),
        ({"shapes": {"x": [-1, 4]}}, ["'x'", "-1"]),
        ({"shapes": {"x": [None, 4]}}, ["'x'", "None"]),
        ({"shapes": {"length": 3}}, ["'length'", "batch"]),
    ],
    ids=str,
)
def test_a_bad_option(options, words):
    with raises(ingot.OptionError, *words):
        ingot.compile(layer(), **{"target": "ref"} | options)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_a_gpu_that_the_machine_lacks(target):
    with raises(ingot.Error, 99):
        ingot.compile(layer(), target, device=99)


def test_two_outputs_cannot_share_a_buffer():
    model = parse_model("g (float[4] x) => (float[4] a, float[4] b) { a = Relu (x)\n b = Neg (x) }")
    buffer = np.zeros(4, np.float32)
    with pytest.raises(ingot.InputError, match="'a' and 'b' are given the same buffer"):
        ingot.compile(model, "ref").run({"x": np.ones(4, np.float32)}, out={"a": buffer, "b": buffer})


def test_a_name_that_no_file_can_have():
    with pytest.raises(ingot.FileError, match="cannot be the name of a file"):
        ingot.compile("a\0b", "ref")


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_a_caller_who_never_waits_still_hears_of_a_fault(target):
    model = parse_model("g (float[3] x, int64[1] i) => (float[1] y) { [pick] y = Gather (x, i) }")
    program, x = ingot.compile(model, target), ingot.to_device(np.arange(3, dtype=np.float32), target)
    good, bad = ({"x": x, "i": ingot.to_device(np.array([i]), target)} for i in (2, 3))
    program.run(bad, stream=0)
    x.to_host()  # The device has then reached the fault.
    with pytest.raises(ingot.InputError, match="pick"):
        program.run(good, stream=0)
    assert np.asarray(program.run(good, stream=0)["y"].to_host()) == 2

"""The files that the command takes inputs and calibration samples from."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ingot
from command_support import command, facts, folder  # noqa: F401
from small_models import parse_model

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(16, 16)).astype(np.float32)
A, B = RANDOM.normal(size=(2, 6, 2, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def two_inputs(folder):  # noqa: F811
    text = (
        "g (float[2,16] a, float[2,16] b) => (float[2,16] y) { s = Sub (a, b) [project] y = MatMul (s, w) }"
    )
    onnx.save(parse_model(text, {"w": WEIGHTS}), "two.onnx")


def save_folder(path, a, b, suffix=".npy"):
    Path(path).mkdir(parents=True)
    for number, (name, array) in enumerate({"a": a, "b": b}.items()):
        if suffix == ".pb":
            onnx.save_tensor(numpy_helper.from_array(array), f"{path}/input_{number}.pb")
        else:
            np.save(f"{path}/{name}", array)


@pytest.mark.parametrize(
    "inputs",
    [
        ["plain.npz"],
        ["packed.npz"],
        ["npy"],
        ["pb"],
        ["npy/a.npy", "named.pb"],
        ["a=pb/input_0.pb", "b=plain.npz"],
    ],
    ids=str,
)
def test_inputs_from_each_kind_of_file(inputs):
    np.savez("plain.npz", b=B[0], a=A[0], labels=["cat", "dog"])
    np.savez_compressed("packed.npz", a=A[0], b=np.asfortranarray(B[0]))
    save_folder("npy", A[0], B[0])
    save_folder("pb", A[0], B[0], ".pb")
    onnx.save_tensor(numpy_helper.from_array(B[0], "b"), "named.pb")
    command("run", "two.onnx", "--ref", "--save", ".", *(f"--input={each}" for each in inputs))
    np.testing.assert_allclose(np.load("y.npy"), (A[0] - B[0]) @ WEIGHTS, atol=1e-5)


@pytest.mark.parametrize("source", ["stacked.npz", "rows.npz", "files", "folders", "stacks"])
def test_every_layout_of_a_calibration_set_gives_pythons_model(source):
    np.savez("stacked.npz", a=A, b=B)
    np.savez("rows.npz", a=A.reshape(12, 16), b=B.reshape(12, 16))
    save_folder("stacks", A, B)
    Path("files").mkdir()
    for number in range(6):
        np.savez(f"files/{number}", a=A[number], b=B[number])
        save_folder(f"folders/test_data_set_{number}", A[number], B[number], ".pb")
    for clutter in ("files/README.md", "files/._0.npz", "folders/.DS_Store"):
        Path(clutter).write_text("not a sample")
    words = ("--cpu", "-p", "int8", "--calibration", source, "--export", "got.onnx")
    (layer,) = facts("compile", "two.onnx", *words)["layers"]
    assert (layer["name"], layer["precision"]) == ("project", "int8")
    samples = [{"a": a, "b": b} for a, b in zip(A, B, strict=True)]
    ingot.quantize("two.onnx", "int8", samples, target="cpu").save("expected.onnx")
    assert Path("got.onnx").read_bytes() == Path("expected.onnx").read_bytes()


def test_an_error_budget_can_return_every_layer_to_float():
    np.savez("set.npz", a=A, b=B)
    words = ("--cpu", "-p", "int8", "--calibration", "set.npz", "--max-error", "1e-6", "--tolerance", "1e-6")
    assert [layer["precision"] for layer in facts("verify", "two.onnx", *words)["layers"]] == ["float"]


def test_the_drivers_int8_calibrates_on_the_request():
    verified = facts("verify", "two.onnx", "--cpu", "--fp16", "--int8")
    assert verified["precision"] == "int8"
    assert 1e-3 < verified["outputs"][0]["error"] < 5e-2


@pytest.mark.parametrize(
    "words",
    [
        "compile --int8 -o made",
        "compile --int8 --export made",
        "compile -p int8 --export made",
        "compile --int8 -i one.npz -o made",
        "run --int8 -i one.npz --save made",
        "run --int8 --load-arg @a one.npz",
        "verify --int8 -i one.npz",
    ],
)
def test_eight_bits_without_samples_are_never_put_to_use(words):
    np.savez("one.npz", a=A[0], b=B[0])
    name, *flags = words.split()
    assert "give --calibration" in command(name, "two.onnx", "--cpu", *flags, status=2)
    assert not Path("made").exists()


def test_fp8_without_samples_finds_its_scales_at_run_time():
    assert "1 of 1 layers are in fp8" in command("compile", "two.onnx", "--cpu", "--fp8", "--export", "made")
    assert {node.op_type for node in onnx.load("made").graph.node} & {
        "QuantizeLinear",
        "DequantizeLinear",
    } == {"DequantizeLinear"}


def test_eight_bits_need_no_samples_for_timing_or_where_no_layer_is_quantized():
    np.savez("one.npz", a=A[0], b=B[0])
    timed = facts("time", "two.onnx", "--cpu", "--int8", "-i", "one.npz", "-n", "1")
    assert [layer["precision"] for layer in timed["layers"]] == ["int8"]
    command("compile", "two.onnx", "--cpu", "--int8", "--keep-float", "project", "-o", "made")
    got = ingot.load("made").run({"a": A[0], "b": B[0]})["y"]
    np.testing.assert_allclose(got, (A[0] - B[0]) @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": A}, "set.npz' lacks the input 'b'"),
        ({"x": A, "z": B}, "holds 'x', 'z', but the model's inputs are 'a', 'b'"),
        ({"a": A, "b": B[:5]}, "5 samples of 'b', but 6 of 'a'"),
        ({"a": A.reshape(12, 16)[:5], "b": B}, "5 rows for 'a'.*batches of 2"),
        ({"a": A, "b": B.astype(np.float64)}, "'b'.*float64"),
        ({"a": A, "b": np.array([None])}, r"b.npy in set.npz has elements of type '\|O'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_calibration_set(arrays, message):
    np.savez("set.npz", **arrays)
    words = ("compile", "two.onnx", "--cpu", "-p", "int8", "--calibration", "set.npz")
    assert re.search(message, command(*words, status=2))


def test_damaged_archives_and_tensors_are_refused():
    np.savez("whole.npz", a=A[0], b=B[0])
    archive, tensor = Path("whole.npz").read_bytes(), numpy_helper.from_array(A[0]).SerializeToString()
    flipped = archive.replace(A[0].tobytes(), B[0].tobytes())
    for name, contents in [("cut.npz", archive[:-30]), ("flipped.npz", flipped), ("cut.pb", tensor[:-9])]:
        Path(name).write_bytes(contents)
        assert re.search(f"{name}.*damaged", command("run", "two.onnx", "--ref", "-i", f"a={name}", status=2))

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ingot
from small_models import WEIGHTS, assert_layer_output, layer, layer_input, parse_model

UNREAD_TYPES = (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
TYPES = [name for name, code in TensorProto.DataType.items() if code not in UNREAD_TYPES]


def run(model, **inputs):
    outputs = ingot.compile(model, "ref").run(inputs)
    return [np.asarray(output) for output in outputs.values()]


def returning(tensor=None, **graph):
    """A model whose output is the initializer 'w'."""
    outputs = [helper.make_empty_tensor_value_info("w")]
    return helper.make_model(helper.make_graph([], "g", [], outputs, [tensor] if tensor else [], **graph))


def field(number, payload):
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize("name", TYPES)
def test_every_type_in_both_encodings(name, is_raw):
    code = getattr(TensorProto, name)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    signs = 1 if name.startswith("U") or name == "FLOAT8E8M0" else np.array([1, -1, -1, 1, 1, 1, -1])
    values = (np.array([1, 2, 1, 1, 1 if name == "FLOAT8E8M0" else 0, 1, 2]) * signs).astype(dtype)
    tensor = numpy_helper.from_array(values, "w") if is_raw else helper.make_tensor("w", code, [7], values)
    (read,) = run(returning(tensor))
    assert read.dtype == dtype
    np.testing.assert_array_equal(read.astype(np.float64), values.astype(np.float64))


def test_repeated_fields_packed_unpacked_and_mixed():
    unpacked = [b"\x25" + np.float32(x).tobytes() for x in (1, 4)]
    values = unpacked[0] + field(4, np.array([2, 3], np.float32).tobytes()) + unpacked[1]
    tensor = field(1, bytes([2, 2])) + b"\x10\x01" + field(8, b"w") + values
    graph = field(5, tensor) + field(12, field(1, b"w"))
    (read,) = run(b"\x08\x08" + field(8, b"\x10\x11") + field(7, graph))
    assert read.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("padding", range(4))
def test_large_raw_data_at_any_alignment_outlives_its_file(tmp_path, padding):
    values = np.arange(1_500_001, dtype=np.float32)
    model = returning(numpy_helper.from_array(values, "w"))
    model.producer_name = "p" * padding
    onnx.save(model, tmp_path / "m.onnx")
    read = ingot.read_onnx(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(b"")
    np.testing.assert_array_equal(run(read)[0], values)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    def model(indices):
        values = numpy_helper.from_array(np.array([7, 8], ml_dtypes.bfloat16), "w")
        sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3])
        return returning(sparse_initializer=[sparse])

    assert run(model(np.array(indices)))[0].tolist() == [[0, 7, 0], [0, 0, 8]]
    with pytest.raises(ingot.ModelError, match=r"'w'.*outside the shape"):
        run(model(np.array(indices) + 1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dims": [4, 4]}, "needs 64 bytes, but it holds 48"),
        ({"dims": [4, -3]}, "negative size"),
        ({"dims": [2**40, 2**40]}, "overflows"),
        ({"dims": [2**50], "raw_data": None}, "holds 0"),
        ({"dims": [1] * 65}, "65 axes"),
        ({"data_type": 0}, "no element type"),
    ],
)
def test_a_tensor_that_contradicts_itself(change, words):
    fields = {"name": "w", "dims": [4, 3], "data_type": 1, "raw_data": WEIGHTS.tobytes(), **change}
    with pytest.raises(ingot.ModelError, match=f"tensor 'w'.*{words}"):
        ingot.read_onnx(returning(TensorProto(**fields)))


def save_external(folder, **entries):
    model = layer()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_through_links_as_in_a_download_cache(tmp_path):
    save_external(tmp_path / "blobs", location="./data/../w.bin", offset=3)
    (tmp_path / "blobs" / "1234").write_bytes(b"pad" + WEIGHTS.tobytes() + b"rest")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to("../blobs/m.onnx")
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/1234")
    model = ingot.read_onnx(tmp_path / "snapshot" / "model.onnx")
    (tmp_path / "blobs" / "1234").write_bytes(b"")
    assert_layer_output(run(model, x=layer_input())[0], layer_input())


def link(path, destination):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(destination, path.parent))
    return path


@pytest.mark.parametrize("shared", [["m.onnx"], ["w.bin"], ["m.onnx", "w.bin"]], ids=str)
def test_a_download_cache_whose_repositories_share_blobs(tmp_path, shared):
    blobs, snapshot = tmp_path / "models--a/blobs", tmp_path / "models--a/snapshots/1/onnx"
    blobs.parent.mkdir()
    save_external(blobs, location="w.bin")
    (blobs / "w.bin").write_bytes(WEIGHTS.tobytes())
    for number, name in enumerate(["m.onnx", "w.bin"]):
        blob = (blobs / name).rename(blobs / str(number))
        link(snapshot / name, blob)
        if name in shared:
            (tmp_path / f"blobs/{number}").mkdir(parents=True)
            link(blob, blob.rename(tmp_path / f"blobs/{number}/hash"))
    if "w.bin" in shared:
        with pytest.raises(ingot.ModelError, match="outside the model's folder"):
            ingot.read_onnx(snapshot / "m.onnx")
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert_layer_output(run(ingot.read_onnx(snapshot / "m.onnx"), x=layer_input())[0], layer_input())


def test_external_data_through_links_that_stay_inside(tmp_path):
    model = save_external(tmp_path / "model", location="w.bin")
    (tmp_path / "model/real.bin").write_bytes(WEIGHTS.tobytes())
    link(tmp_path / "model/w.bin", tmp_path / "model/real.bin")
    for path in (link(tmp_path / "alias", model.parent) / "m.onnx", link(tmp_path / "a/latest.onnx", model)):
        assert_layer_output(run(ingot.read_onnx(path), x=layer_input())[0], layer_input())


@pytest.mark.parametrize("location", ["direct.bin", "folder/w.bin", "chained.bin"])
def test_external_data_that_links_outside(tmp_path, location):
    # The outside folder's name begins with that of the model's.
    inside, outside = tmp_path / "model", tmp_path / "model2"
    outside.mkdir()
    (outside / "w.bin").write_bytes(WEIGHTS.tobytes())
    model = save_external(inside, location=location)
    link(inside / "direct.bin", outside / "w.bin")
    link(inside / "folder", outside)
    link(inside / "chained.bin", inside / "direct.bin")
    for source in ([model], [link(inside / "alias.onnx", model)], [model.read_bytes(), inside]):
        with pytest.raises(ingot.ModelError, match=r"links to '.*model2/w\.bin', which is outside"):
            ingot.read_onnx(*source)


@pytest.mark.parametrize("location", ["../w.bin", "a/../../w.bin", "{}/w.bin"])
def test_external_data_outside_the_folder(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(ingot.ModelError, match=r"m\.onnx.*outside the model's folder"):
        ingot.read_onnx(save_external(tmp_path / "model", location=location.format(tmp_path)))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"offset": 1}, r"w\.bin' is truncated"),
        ({"offset": 2**63 - 1}, r"w\.bin' is truncated"),
        ({"offset": -1}, "not a number of bytes"),
        ({"length": 47}, "needs 48 bytes"),
        ({"location": "other.bin"}, r"other\.bin.*No such file"),
        ({"location": "pointer.bin"}, r"pointer\.bin' is a Git LFS pointer"),
    ],
)
def test_external_data_that_does_not_fit(tmp_path, entries, words):
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ingot.Error, match=rf"m\.onnx.*'w'.*{words}"):
        ingot.read_onnx(save_external(tmp_path, **{"location": "w.bin", **entries}))


def test_external_data_of_a_model_given_as_bytes(tmp_path):
    contents = save_external(tmp_path, location="w.bin").read_bytes()
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    assert_layer_output(run(ingot.read_onnx(contents, tmp_path), x=layer_input())[0], layer_input())
    with pytest.raises(ingot.FileError, match="no folder"):
        ingot.read_onnx(contents)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\nsize 3\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04\x00\x00\x08\x08archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b"\x85\xa7version\x07\xb0migraphx_version\xa42.12", "MIGraphX"),
        (b'\x10\x00\x00\x00\x00\x00\x00\x00{"w":{"dtype":"F', "safetensors"),
        (layer().SerializeToString()[:60], "truncated"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, contents, words):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ingot.ModelError, match=rf"m\.onnx.*{words}"):
        ingot.read_onnx(tmp_path / "m.onnx")


def test_versions_that_are_too_new():
    model = layer()
    model.opset_import[0].version = 99
    with pytest.raises(ingot.UnsupportedError, match="opset 99"):
        ingot.compile(model, "ref")
    model.ir_version = 99
    with pytest.raises(ingot.UnsupportedError, match="IR version is 99"):
        ingot.compile(model, "ref")


def test_local_functions_with_references_defaults_overloads_and_their_own_opset():
    text = """
    g (float[2,2,2] x)
        => (float[2,2,2] a, float[2,2,2] b, float[2,2,2] same, float[2,2,2] c, float[2,2,2] d) {
        a = local.Outer <slope = 0.25> (x)
        b, same = local.Inner (x)
        c = local.Inner:old (x)
        d = local.Outer (x, a)
    }
    <domain: "local", opset_import: ["" : 17, "local" : 1]>
    Outer <slope> (x, floor) => (y) {
        t = local.Inner <leak: float = @slope> (x)
        least = ReduceMax <keepdims = 0> (t)
        y = Max (t, t)
    }
    <domain: "local", opset_import: ["" : 17]>
    Inner <leak: float = 0.5> (x) => (t, x) { t = LeakyRelu <alpha: float = @leak> (x) }
    <domain: "local", overload: "old", opset_import: ["" : 11]>
    Inner (x) => (t) { t = Softmax (x) }
    """
    x = np.arange(-4, 4, dtype=np.float32).reshape(2, 2, 2)
    a, b, same, c, d = run(parse_model(text), x=x)
    np.testing.assert_array_equal([a, b, same, d], [np.maximum(x, x * leak) for leak in (0.25, 0.5, 1, 0.5)])
    np.testing.assert_allclose(c, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-6)


def calling(bodies):
    functions = "".join(
        f'<domain: "local", opset_import: ["" : 17, "local" : 1]> F{number} (x) => (y) {{ {body} }}'
        for number, body in enumerate(bodies)
    )
    return parse_model("g (float x) => (float y) { y = local.F0 (x) }" + functions)


def test_functions_that_recurse_or_nest_without_end():
    with pytest.raises(ingot.ModelError, match="'F0' calls itself"):
        ingot.read_onnx(calling(["y = local.F1 (x)", "y = local.F0 (x)"]))
    with pytest.raises(ingot.ModelError, match="nest more than 64 deep"):
        ingot.read_onnx(calling([f"y = local.F{number + 1} (x)" for number in range(70)]))


def test_nodes_in_any_order_even_where_a_subgraph_reads_them():
    text = """
    g (float x, bool c) => (float y) {
        y = If (c) <then_branch = t () => (float u) { u = Neg (v)  v = Add (a, b) },
                    else_branch = e () => (float w) { w = Identity (x) }>
        b = Mul (a, a)
        a = Add (x, x)
    }
    """
    assert run(parse_model(text), x=np.array(3, np.float32), c=np.array(True)) == [-42]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = Add (x, y)  y = Neg (a)", "cycle"),
        ("y = Neg (x)  y = Abs (x)", "both define 'y'"),
        ("[n] y = Add (x, z)", "'n'.*defines 'z'"),
        ("a = Neg (x)", "defines 'y'"),
    ],
)
def test_a_graph_that_is_badly_wired(nodes, words):
    with pytest.raises(ingot.ModelError, match=words):
        run(parse_model(f"g (float x) => (float y) {{ {nodes} }}"), x=np.array(1, np.float32))


def test_strings_do_not_hide_unsupported_operators():
    text = """
    g (string[2] words) => (float[2] y) <string[1] suffix = {"s"}> {
        plural = StringConcat (words, suffix)
        y = Embed (plural)
        unused = Unheard (plural)
    }
    """
    with pytest.raises(ingot.UnsupportedError) as raised:
        ingot.compile(parse_model(text), "ref")
    assert all(
        word in str(raised.value) for word in ("StringConcat", "Embed", "input 'words'", "tensor of strings")
    )
    assert "Unheard" not in str(raised.value)

"""Shapes, arguments, running and saving through MIGraphX's API."""

import gc
import io
import json
import mmap
import pickle
import struct
import subprocess
import sys
import weakref
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from ingot import migraphx
from migraphx_support import parse, pointer_to, run_with_buffers
from small_models import assert_layer_output, layer, layer_input, parse_model

on_devices = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)
Range = migraphx.shape.dynamic_dimension


@pytest.mark.parametrize(
    ("keywords", "strides", "size", "properties"),
    [
        ({"lens": [2, 3]}, [3, 1], 24, {"packed", "standard"}),
        ({"lens": [2, 3, 4], "permutation": [0, 2, 1]}, [12, 1, 3], 96, {"packed", "transposed"}),
        ({"lens": [2, 3], "strides": [0, 1]}, [0, 1], 12, {"packed", "broadcasted"}),
        ({"lens": [2, 3], "strides": [4, 1], "type": "half"}, [4, 1], 14, set()),
        ({"lens": [1, 3], "strides": [1, 1], "type": "int64_t"}, [1, 1], 24, {"packed", "standard"}),
        ({"lens": []}, [0], 4, {"packed", "standard", "broadcasted", "scalar"}),
    ],
)
def test_shape_properties(keywords, strides, size, properties):
    shape = migraphx.shape(**keywords)
    names = ("packed", "standard", "transposed", "broadcasted", "scalar", "dynamic")
    assert (shape.strides(), shape.bytes()) == (strides, size)
    assert {name for name in names if getattr(shape, name)()} == properties


def test_shape_types_and_text():
    assert repr(migraphx.shape(lens=[2, 3], unknown=1)) == "float_type, {2, 3}, {3, 1}"
    assert migraphx.shape(type="migraphx::fp8::fp8e5m2").type() == migraphx.shape.type_t.fp8e5m2_type == 14
    ranged = migraphx.shape(type="half", dyn_dims=[Range(1, 4, {2})])
    assert pickle.loads(pickle.dumps(ranged)) == ranged
    assert migraphx.shape(lens=[2, 2]) != migraphx.shape(lens=[2, 2], strides=[1, 2])
    with pytest.raises(RuntimeError, match=r"'complex'.*float_type"):
        migraphx.shape(type="complex")
    with pytest.raises(RuntimeError, match="strides are"):
        migraphx.shape(lens=[2, 2], strides=[1])


def test_an_argument_is_a_view_that_keeps_its_array_alive():
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    argument, reference = migraphx.argument(array), weakref.ref(array)
    assert (argument.data_ptr(), argument.get_shape().strides()) == (array.ctypes.data, [1, 3])
    assert memoryview(argument).strides == (4, 12)
    del array
    gc.collect()
    assert argument.tolist() == [0, 3, 1, 4, 2, 5]
    del argument
    assert reference() is None
    assert migraphx.argument(np.float32(2)).get_shape() == migraphx.shape(lens=[1], strides=[0])


@pytest.mark.parametrize("kind", list(migraphx.shape.type_t), ids=lambda kind: kind.name)
def test_arguments_of_every_type(kind, tmp_path):
    shape = migraphx.shape(type=kind.name, lens=[4, 8])
    generated = migraphx.generate_argument(shape, 1)
    assert generated.get_shape() == shape
    assert generated == migraphx.generate_argument(shape, 1) != migraphx.generate_argument(shape, 2)
    assert migraphx.fill_argument(shape, 1).tolist() == [1] * 32
    assert migraphx.create_argument(shape, [0, 1] * 16).tolist() == [0, 1] * 16
    migraphx.argument.save(generated, tmp_path / "a")
    assert migraphx.argument.load(tmp_path / "a") == generated


@on_devices
@pytest.mark.parametrize("host", [False, True])
def test_copies_and_pointers(gpu, host):
    array = layer_input()
    for source in (array, array.T, array[::-1, ::2], array.astype(ml_dtypes.bfloat16)):
        placed = migraphx.to_gpu(migraphx.argument(source), host=host)
        again = migraphx.argument_from_pointer(placed.get_shape(), placed.data_ptr())
        for copy in (placed, migraphx.from_gpu(placed), migraphx.from_gpu(again)):
            np.testing.assert_array_equal(np.array(copy), source)
    assert migraphx.to_gpu(migraphx.argument(array.T)).get_shape().strides() == [1, 4]


@on_devices
def test_pointers_know_where_they_point(gpu):
    array = layer_input()
    placed = migraphx.to_gpu(migraphx.argument(array))
    wrapped = migraphx.argument_from_pointer(placed.get_shape(), placed.data_ptr())
    assert wrapped.__dlpack_device__() == ingot.to_device(array, gpu.ingot_target).__dlpack_device__()
    assert pointer_to(array).__dlpack_device__() == array.__dlpack_device__()


@on_cpu
def test_a_pointer_to_freed_memory_is_an_error(gpu):
    block = mmap.mmap(-1, 1 << 22)
    wrapped = pointer_to(np.frombuffer(block, np.float32))
    shape, address = wrapped.get_shape(), wrapped.data_ptr()
    block.close()
    with pytest.raises(ingot.InputError, match="cannot be read"):
        migraphx.to_gpu(wrapped)
    with pytest.raises(ingot.InputError, match="cannot be read"):
        migraphx.argument_from_pointer(shape, address)
    with pytest.raises(ingot.InputError, match="0x0"):
        migraphx.argument_from_pointer(shape, 0)


@on_devices
def test_run_with_and_without_offload_copy(gpu, tmp_path):
    x = layer_input()
    onnx.save(layer(), tmp_path / "layer.onnx")
    copying, direct = (
        migraphx.parse_onnx(str(tmp_path / "layer.onnx"), map_input_dims={"x": [5, 4]}) for _ in "ab"
    )
    assert copying.get_output_shapes() == [migraphx.shape(lens=[5, 3])]
    copying.compile(gpu)
    assert_layer_output(copying.run({"x": x, "extra": 1})[0], x)
    assert_layer_output(copying.run({"x": migraphx.argument(np.asfortranarray(x))})[0], x)

    direct.compile(gpu, offload_copy=False)
    assert direct.get_parameter_names() == ["x", "main:#output_0"]
    buffer = migraphx.allocate_gpu(direct.get_parameter_shapes()["main:#output_0"])
    params = {"x": migraphx.to_gpu(migraphx.argument(x)), "main:#output_0": buffer}
    (result,) = direct.run_async(params, 0, "ihipStream_t")
    migraphx.gpu_sync()
    assert result.data_ptr() == buffer.data_ptr()
    assert_layer_output(migraphx.from_gpu(buffer), x)
    with pytest.raises(RuntimeError, match="Parameter not found: main:#output_0"):
        direct.run({"x": x})
    with pytest.raises(RuntimeError, match="input 'x'"):
        copying.run({"x": layer_input(6)})


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_run_async_queues_behind_torch_on_its_stream(gpu):
    torch = pytest.importorskip("torch")
    program = parse(layer(), default_dim_value=5)
    program.compile(gpu, offload_copy=False)
    source = torch.from_numpy(layer_input()).cuda()
    x, y, stream = torch.zeros(5, 4).cuda(), torch.zeros(5, 3).cuda(), torch.cuda.Stream()
    params = {
        name: migraphx.argument_from_pointer(shape, tensor.data_ptr())
        for (name, shape), tensor in zip(program.get_parameter_shapes().items(), (x, y), strict=True)
    }
    for _ in range(4):  # Later requests are replayed.
        program.run_async(params, stream.cuda_stream, "ihipStream_t")
    migraphx.gpu_sync()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        x.copy_(source)
    (result,) = program.run_async(params, stream.cuda_stream, "ihipStream_t")
    assert not stream.query()
    assert_layer_output(migraphx.from_gpu(result), layer_input())
    assert_layer_output(y.cpu(), layer_input())


@on_cpu
def test_output_parameter_names(gpu):
    outputs = ", ".join(f"float[2] y{number}" for number in range(12))
    sums = "\n".join(f"y{number} = Add (y{number - 1}, x)" for number in range(4, 12))
    text = f"""g (float[2] x) => ({outputs}) {{
        y0 = Identity (x)  y1 = Identity (c)  y2 = Neg (x)  y3 = Identity (y2)  {sums} }}"""
    program = parse(parse_model(text, {"c": np.float32([7, 8])}))
    program.compile(gpu, offload_copy=False)
    numbers = ["2", *"456789", ":00010", ":00011"]
    assert program.get_parameter_names() == ["x", *(f"main:#output_{number}" for number in numbers)]
    x = np.float32([1, 2])
    expected = [x, [7, 8], -x, *(factor * x for factor in range(-1, 8))]
    np.testing.assert_array_equal(run_with_buffers(program, {"x": x}), expected)


@on_devices
def test_scalars_have_one_axis(gpu):
    program = parse(parse_model("g (float x) => (float y) { y = Neg (x) }"))
    assert program.get_parameter_shapes() == {"x": migraphx.shape(lens=[1], strides=[0])}
    program.compile(gpu, offload_copy=False)
    assert run_with_buffers(program, {"x": np.float32(3)})[0].tolist() == [-3]


@on_cpu
def test_sizes(gpu, tmp_path, caplog):
    file = tmp_path / "layer.onnx"
    onnx.save(layer(), file)
    for options in ({"default_dim_value": 7}, {"dim_params": {"batch": Range(7, 7)}}):
        assert migraphx.parse_onnx(file, **options).get_parameter_shapes()["x"] == migraphx.shape(lens=[7, 4])
    spare = migraphx.parse_onnx(file, map_input_dims={"x": [7, 4], "mask": [7]})
    assert spare.get_parameter_shapes() == {"x": migraphx.shape(lens=[7, 4])} and not caplog.text
    migraphx.parse_onnx(file, map_input_dims={"X": [1, 4]})
    assert "sizes are given for 'X', but the model's inputs are 'x'" in caplog.text
    with pytest.raises(RuntimeError, match="not both"):
        migraphx.parse_onnx(file, map_input_dims={"x": [1, 4]}, map_dyn_input_dims={"x": [Range(1, 2)] * 2})

    symbolic = migraphx.parse_onnx(file)
    symbolic.compile(gpu)
    shape = symbolic.get_parameter_shapes()["x"]
    assert shape.dynamic() and symbolic.get_output_shapes()[0].dynamic()
    for x in (migraphx.generate_argument(shape), layer_input(9)):
        assert_layer_output(symbolic.run({"x": x})[0], x)

    resized = parse(
        parse_model("g (float[1,4] x) => (float[1,4] y) { y = Neg (x) }"), map_input_dims={"x": [3, 4]}
    )
    assert resized.get_output_shapes() == [migraphx.shape(lens=[3, 4])]


@on_devices
def test_dynamic_output_buffers(gpu):
    program = parse(layer(), map_dyn_input_dims={"x": [Range(2, 8, {4}), Range(4, 4)]})
    program.compile(gpu, offload_copy=False)
    assert program.get_parameter_shapes()["main:#output_0"].dyn_dims() == [Range(2, 8), Range(3, 3)]
    assert_layer_output(run_with_buffers(program, {"x": layer_input(5)})[0], layer_input(5))
    with pytest.raises(RuntimeError, match=r"main:#output_0.*cannot hold"):
        run_with_buffers(program, {"x": layer_input(9)})


@on_cpu
def test_an_output_sized_by_data_needs_no_buffer(gpu):
    program = parse(parse_model("g (float[3] x) => (int64[1,n] y) { y = NonZero (x) }"))
    program.compile(gpu, offload_copy=False)
    assert run_with_buffers(program, {"x": np.float32([1, 0, 2])})[0].tolist() == [[0, 2]]


@on_devices
def test_saving_before_and_after_compiling(gpu, tmp_path):
    x, original = layer_input(), parse(layer(), default_dim_value=5)
    program = migraphx.load_buffer(migraphx.save_buffer(original))
    assert program == original != parse(layer())
    program.compile(gpu, offload_copy=False)
    migraphx.save(program, str(tmp_path / "layer.mxr"), format="msgpack")
    loaded = migraphx.load(str(tmp_path / "layer.mxr"))
    assert loaded.is_compiled() and loaded.get_parameter_shapes() == program.get_parameter_shapes()
    assert_layer_output(run_with_buffers(loaded, {"x": x})[0], x)


def test_other_files(tmp_path):
    ingot.compile(layer(), "ref").save(tmp_path / "layer.ingot")
    assert_layer_output(migraphx.load(tmp_path / "layer.ingot").run({"x": layer_input()})[0], layer_input())
    (tmp_path / "theirs.mxr").write_bytes(b"\x84\xa7version\x08")
    with pytest.raises(RuntimeError, match=r"theirs\.mxr.*start from the ONNX file"):
        migraphx.load(tmp_path / "theirs.mxr")
    with pytest.raises(ingot.ModelError, match=r"truncated|damaged"):
        migraphx.load_buffer(migraphx.save_buffer(parse(layer()))[:100])
    with pytest.raises(ingot.ModelError, match="starts as JSON"):
        migraphx.load_buffer(b'{"instructions": [')
    with pytest.raises(ingot.FileError, match="absent"):
        migraphx.load(tmp_path / "absent")


def archive(description, name, contents):
    """As release 0.1 saved a program."""
    file = io.BytesIO()
    parameters = {"x": {"type": "float_type", "ranges": [[1, 8, []], [4, 4, []]]}}
    with zipfile.ZipFile(file, "w") as parts:
        parts.writestr("description.json", json.dumps({"format": 1, "parameters": parameters} | description))
        parts.writestr(name, contents)
    return file.getvalue()


@on_cpu
def test_the_files_of_the_first_release(gpu, tmp_path):
    x, buffers = layer_input(), {"y": "main:#output_0"}
    (tmp_path / "parsed").write_bytes(
        archive({"options": ["fp32", [], {}]}, "model.onnx", layer().SerializeToString())
    )
    assert migraphx.load(tmp_path / "parsed") == parse(layer(), default_dyn_dim_value=Range(1, 8))
    saved = ingot.compile(layer(), "cpu").serialize()
    compiled = migraphx.load_buffer(
        archive({"target": "gpu", "buffer_names": buffers}, "program.ingot", saved)
    )
    for program in (compiled, migraphx.load_buffer(migraphx.save_buffer(compiled))):
        assert program.get_parameter_names() == ["x", "main:#output_0"]
        assert_layer_output(run_with_buffers(program, {"x": x})[0], x)
    np.savez(tmp_path / "x.npz", type="float_type", bits=x.view(np.uint32))
    assert migraphx.argument.load(tmp_path / "x.npz") == migraphx.argument(x)


def test_an_argument_in_migraphxs_own_format(tmp_path):
    shape = b"\x83\xa4type\xaafloat_type\xa4lens\x91\x02\xa7strides\x91\x01"
    file = tmp_path / "x.msgpack"
    file.write_bytes(b"\x82\xa5shape" + shape + b"\xa4data\x91\xc4\x08" + struct.pack("2f", 1.5, -2))
    assert migraphx.argument.load(file).tolist() == [1.5, -2]
    for damaged in (
        file.read_bytes()[:-1],
        file.read_bytes().replace(b"\x91\x02", b"\x91\x03"),
        b"\x91" * 10**6,
    ):
        file.write_bytes(damaged)
        with pytest.raises(ingot.FileError, match="as a saved argument"):
            migraphx.argument.load(file)


def test_refusals():
    with pytest.raises(ingot.UnsupportedError, match="convert it to ONNX"):
        migraphx.parse_tf("graph.pb")
    with pytest.raises(RuntimeError, match="'fpga'"):
        migraphx.get_target("fpga")
    with pytest.raises(RuntimeError, match="must be compiled"):
        parse(layer()).run({})


def test_the_runner_takes_an_unchanged_script(tmp_path, monkeypatch):
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }"), tmp_path / "model.onnx")
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    (tmp_path / "script.py").write_text("""
import sys
import migraphx, neighbour
from onnx_migraphx.backend import MIGraphXBackend
program = migraphx.parse_onnx(sys.argv[1])
program.compile(migraphx.get_target("gpu"))
x = migraphx.fill_argument(program.get_parameter_shapes()["x"], neighbour.VALUE)
print(__name__, sys.argv[2:], program.run({"x": migraphx.to_gpu(x)})[0].tolist())
sys.exit(7)
""")
    monkeypatch.setenv("MIGRAPHX_TRACE_EVAL", "1")
    monkeypatch.setenv("MIOPEN_FIND_MODE", "3")
    words = ["--target", "cpu", tmp_path / "script.py", tmp_path / "model.onnx", "--target", "own"]
    done = subprocess.run([sys.executable, "-m", "ingot.migraphx", *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (
        7,
        "__main__ ['--target', 'own'] [-3.0, -3.0]\n",
        "",
    )

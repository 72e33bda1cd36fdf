import logging
import os
import subprocess
import sys
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ingot
from small_models import WEIGHTS, assert_layer_output, layer, layer_input, relative_error


def python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)


def test_a_model_may_be_a_path_bytes_a_proto_or_a_model(tmp_path):
    proto, x, path = layer(), layer_input(), tmp_path / "größe model.onnx"
    onnx.save(proto, path)
    contents = path.read_bytes()
    model = ingot.read_onnx(path)
    for source in (path, str(path), contents, bytearray(contents), memoryview(contents), proto, model, model):
        assert_layer_output(ingot.compile(source, "ref").run(UserDict(x=x))["y"], x)


def test_a_program_does_not_depend_on_its_files(tmp_path, target):
    path, x = tmp_path / "model.onnx", layer_input()
    onnx.save(layer(), path, save_as_external_data=True, location="weights", size_threshold=0)
    from_bytes = ingot.read_onnx(path.read_bytes(), data_folder=tmp_path)
    programs = [ingot.compile(path, target), ingot.compile(from_bytes, target)]
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    for program in programs:
        assert_layer_output(program.run({"x": x})["y"], x)


def test_a_program_describes_itself(target):
    program = ingot.compile(layer(), target)
    assert program.target == target
    assert program.inputs == [ingot.ValueInfo("x", np.dtype("float32"), ("batch", 4))]
    assert program.outputs == [ingot.ValueInfo("y", np.dtype("float32"), ("batch", 3))]
    counters = {"lowerings", "kernels_compiled", "launches", "replays", "uploads", "scratch_bytes"}
    assert counters <= set(program.stats())


@pytest.mark.parametrize("values", [[[1.0, 2.0, 3.0, 4.0]], [1, 2], (0.5,)])
def test_a_list_of_numbers_is_told_to_become_an_array(values):
    with pytest.raises(ingot.InputError, match=r"input 'x' is a list .* numpy\.array"):
        ingot.compile(layer(), "cpu").run({"x": values})


def test_auto_takes_a_gpu_if_there_is_one():
    try:
        ingot.describe_target("cuda")
    except ingot.DeviceError:
        assert ingot.compile(layer()).target == "cpu"
    else:
        assert ingot.compile(layer()).target == "cuda"


@pytest.mark.parametrize(
    "shapes", [{"x": [5, 4]}, {"x": np.array([5, 4])}, {"batch": 5}, {"batch": np.int64(5)}]
)
def test_shapes_fixes_an_input_or_a_symbol(shapes):
    program = ingot.compile(layer(), "ref", shapes=shapes)
    assert program.inputs[0].shape == (5, 4)
    assert program.run({"x": layer_input(5)})["y"].shape == (5, 3)
    with pytest.raises(ingot.InputError, match="'x'"):
        program.run({"x": layer_input(6)})


def test_outputs_names_inner_values(target):
    x = layer_input()
    outputs = ingot.compile(layer(), target, outputs=["y", "product"]).run({"x": x})
    assert list(outputs) == ["y", "product"]
    assert relative_error(outputs["product"], x @ WEIGHTS) < 1e-6


def test_io_types_changes_the_interface(target):
    x = layer_input().astype(np.float16)
    y = ingot.compile(layer(), target, io_types={"x": "float16", "y": np.float64}).run({"x": x})["y"]
    assert y.dtype == np.float64
    assert_layer_output(y, x.astype(np.float32))


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("bf16", 3e-2)])
def test_narrow_precisions_round_unless_kept(target, precision, limit):
    x = layer_input(64)
    expected = np.maximum(x @ WEIGHTS, 0)
    narrow = ingot.compile(layer(), target, precision=precision).run({"x": x})["y"]
    assert narrow.dtype == np.float32
    assert limit / 100 < relative_error(narrow, expected) < limit
    kept = ingot.compile(layer(), target, precision=precision, keep_float=["proj*", "activate"])
    assert relative_error(kept.run({"x": x})["y"], expected) < 1e-6


def test_after_warmup_a_run_compiles_nothing(target):
    program = ingot.compile(layer(), target)
    program.warmup({"x": (7, 4)})
    before = program.stats()
    assert before["lowerings"] > 0
    program.run({"x": layer_input(7)})
    assert all(program.stats()[key] == before[key] for key in ("lowerings", "kernels_compiled"))


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
def test_profile_names_the_nodes_and_counts_their_work(target):
    steps = ingot.compile(layer(), target).profile({"x": layer_input()})
    (product,) = [step for step in steps if "project" in step.name]
    assert product.flops >= 2 * 5 * 4 * 3
    assert product.bytes >= 4 * (5 * 4 + 4 * 3 + 5 * 3)
    assert product.kernel


def test_dump_keeps_the_ir(tmp_path):
    ingot.compile(layer(), "ref", shapes={"batch": 2}, dump=tmp_path / "dump")
    assert any("matmul" in file.read_text() for file in (tmp_path / "dump").rglob("*") if file.is_file())


def test_many_threads_share_a_program(target):
    program = ingot.compile(layer(), target)

    def request(seed):
        x = layer_input(2 + seed % 3, seed)
        assert_layer_output(program.run({"x": x})["y"], x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(request, range(60)))


@pytest.mark.parametrize("call", ["ingot.compile(model, 'ref')", "program.run(inputs)"])
def test_other_threads_run_meanwhile(call):
    # With so long an interval, the other thread can advance only while a call has released the GIL.
    script = f"""
import sys, threading, numpy, ingot
model = ingot.read_onnx({layer().SerializeToString()!r})
program, inputs = ingot.compile(model, 'ref'), {{'x': numpy.ones((999, 4), 'float32')}}
program.run(inputs)
gate, advanced = threading.Lock(), []
gate.acquire()
sys.setswitchinterval(1000)
threading.Thread(target=lambda: advanced.append(gate.acquire()), daemon=True).start()
gate.release()
for _ in range(100_000):
    if not advanced:
        {call}
print(advanced)
"""
    assert python(script).stdout == "[True]\n"


def test_the_log_reaches_logging():
    script = f"""
import logging, sys, ingot
logging.basicConfig(stream=sys.stdout, format='%(name)s %(levelno)s')
ingot.compile({layer().SerializeToString()!r}, 'ref', shapes={{'batch': 2}})
"""
    records = [line.split() for line in python(script, INGOT_LOG="debug").stdout.splitlines()]
    assert records
    assert all(name == "ingot" and int(level) < logging.WARNING for name, level in records)
    assert python(script, INGOT_LOG="").stdout == ""


def test_importing_loads_no_vendor_library():
    maps = python("import ingot; print(open('/proc/self/maps').read())").stdout
    assert "_core" in maps
    assert not [name for name in ("libcuda", "libnvrtc", "libcublas", "libcudnn", "libdnnl") if name in maps]


def test_supported_operators():
    operators = ingot.supported_operators()
    assert operators == sorted(operators)
    assert {"Conv", "MatMul", "Softmax"} <= set(operators)

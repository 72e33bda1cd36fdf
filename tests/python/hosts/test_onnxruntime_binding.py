"""ONNX Runtime's I/O binding, with Ingot's GPUs."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from onnxruntime_support import (
    device_of,
    on_gpus,
    place_of,
    session_of,
    with_machine_learning,
)
from small_models import (
    assert_layer_output,
    layer,
    layer_input,
    onnxruntime_outputs,
    relative_error,
)


def run_bound(session, x, output_shape, gpu):
    place = place_of(gpu)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type(output_shape, np.float32, **place)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x, **place))
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    return y.numpy()


def log_of(script, **variables):
    """Runs a script that can use the names of this module and of those that support it."""
    environment = os.environ | variables | {"INGOT_LOG": "debug", "PYTHONPATH": os.pathsep.join(sys.path)}
    modules = ["small_models", "onnxruntime_support", "test_onnxruntime_binding"]
    command = [sys.executable, "-c", "".join(f"from {name} import *\n" for name in modules) + script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def counters_after(script, **variables):
    """Those of each of the script's subgraphs."""
    lines = [line for line in log_of(script, **variables).splitlines() if "ends with" in line]
    return [{name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line)} for line in lines]


@on_gpus
@pytest.mark.parametrize("options", [{"device_io": False}, {"device_io": True}, {"target": "cpu"}], ids=str)
def test_io_binding(target, options):
    session = session_of(layer(), {"target": target} | options)
    assert_layer_output(run_bound(session, layer_input(), [5, 3], target), layer_input())


SCALE = "ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]>"


MAKERS_OF_THE_OUTPUT = {
    "Ingot": f"a = {SCALE} (x) y = Sin (a)",
    "Ingot, for the CPU too": f"y = Sin (x) z = {SCALE} (y)",
    "the CPU": f"a = Sin (x) y = {SCALE} (a)",
    "the CPU alone": f"y = {SCALE} (x)",
}


def check_bound_outputs(gpu, options):
    for nodes in MAKERS_OF_THE_OUTPUT.values():
        outputs = "float[5,4] y" + (", float[5,4] z" if "z =" in nodes else "")
        model, x = with_machine_learning(f"g (float[5,4] x) => ({outputs}) {{ {nodes} }}"), layer_input()
        y = run_bound(session_of(model, {"target": gpu} | options, falls_back=True), x, [5, 4], gpu)
        assert relative_error(y, onnxruntime_outputs(model, {"x": x})["y"]) < 1e-5, nodes


@on_gpus
@pytest.mark.parametrize("options", [{"device_io": False}, {"device_io": True}, {"target": "cpu"}], ids=str)
def test_an_output_of_a_split_model_can_be_bound_on_the_gpu(target, options):
    """The host can reach the simulator's memory, so there only the copies show that it did not."""
    log = log_of(f"check_bound_outputs({target!r}, {options!r})")
    if not options.get("device_io"):  # For each model, x and y.
        assert log.count("had 80 bytes copied to the GPU") == 2 * len(MAKERS_OF_THE_OUTPUT)


@on_gpus
def test_an_output_that_is_bound_to_the_gpu_without_a_buffer_gets_one_there(target):
    session = session_of(layer(), {"target": target})
    binding = session.io_binding()
    binding.bind_cpu_input("x", layer_input())
    binding._iobinding.bind_output("y", device_of(target))
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert y.device_name() != "cpu"
    assert_layer_output(y.numpy(), layer_input())


@on_gpus
def test_tensors_are_taken_where_they_lie(target):
    """The host can reach the simulator's memory, so there only the counts of transfers show a mix-up."""
    (bound,) = counters_after(f"""
model = parse_model("g (float[300,300] x) => (float[300,300] y) {{ y = Neg (x) }}")
session, x = session_of(model, {{"target": "{target}", "device_io": True}}), np.ones((300, 300), np.float32)
np.testing.assert_array_equal(run_bound(session, x, x.shape, "{target}"), -x)
del session
""")
    assert (bound["uploads"], bound["downloads"]) == (0, 0)
    split = counters_after(f"""
session = session_of(split_model(), {{"target": "{target}", "device_io": True}}, falls_back=True)
assert_agrees(session, split_model(), {{"x": layer_input()}})
del session
""")
    assert sorted(each["uploads"] for each in split) == [0, 1]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_io_binding_of_pytorchs_tensors(target):
    torch = pytest.importorskip("torch", reason="PyTorch is installed by ./dev test --frameworks")
    session = session_of(layer(), {"target": target, "device_io": True})
    x, y = torch.from_numpy(layer_input()).cuda(), torch.empty(5, 3, device="cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    assert_layer_output(y.cpu(), layer_input())


@on_gpus
def test_the_first_request_of_each_session_equals_the_later_ones(target):
    script = f"""
text = '''g (float[batch,4] x, float[batch,3] b) => (float[batch,3] y, float[batch,3] z) {{
    product = MatMul (x, w)
    y = Add (product, b)
    z = Softmax (y)
}}'''
model = parse_model(text, {{"w": layer_input(4)[:, :3].copy()}})
options = {{"target": "{target}", "migraphx_hip_graph_enable": 1, "migraphx_max_dynamic_batch": 8}}
for seed in range(2):
    session = session_of(model, options)
    inputs = {{"x": layer_input(3, seed), "b": layer_input(3, 9)[:, :3].copy()}}
    first = session.run(None, inputs)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, inputs), first)
    assert_agrees(session, model, inputs)
    del session
"""
    counts = counters_after(script, ORT_MIGRAPHX_COALESCE_IO="1", ORT_MIGRAPHX_VERIFY_HIP_GRAPH="1")
    assert [(each["padded"], each["uploads"], each["replays"] >= 4) for each in counts] == [(5, 5, True)] * 2

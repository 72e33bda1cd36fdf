"""Uses of the target "hip" that test_hip_driver.py runs, each in a process of its own."""

import ctypes
import gc
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ingot
from small_models import assert_layer_output, layer, layer_input, onnxruntime_outputs, parse_model

ROCM = 10  # DLPack's number.


def runtime():
    return ctypes.CDLL("libamdhip64.so.7", os.RTLD_NOLOAD)


@contextmanager
def failing(function, code):
    os.environ["FAKE_HIP_FAIL"] = f"{function}={code}"
    yield
    del os.environ["FAKE_HIP_FAIL"]


class Foreign:
    """Another library's tensor, as DLPack shows it."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def compile_layer(**options):
    return ingot.compile(layer(), **{"target": "hip", "shapes": {"batch": 5}, "tune": "none"} | options)


def run_layer(program):
    assert_layer_output(program.run({"x": layer_input()})["y"], layer_input())


def runs_eagerly_by_default():
    program = compile_layer(target="auto")
    run_layer(program)
    assert (program.target, program.stats()["replays"]) == ("hip", 0)
    with failing("hipGraphCreate", "crash"):
        assert program.profile({"x": layer_input()})[0].milliseconds > 0


def takes_tensors_of_another_device_by_dlpack():
    x = ingot.to_device(layer_input(), "hip", device=1)
    assert x.__dlpack_device__() == (ROCM, 1)
    y = compile_layer(device=1).run({"x": Foreign(x)})["y"]
    assert y.__dlpack_device__() == (ROCM, 1)
    assert_layer_output(np.asarray(y.to_host()), layer_input())
    current = ctypes.c_int(-1)
    runtime().hipGetDevice(ctypes.byref(current))
    assert current.value == 0
    with pytest.raises(ingot.DeviceError, match="no GPU number 2: the machine has 2"):
        compile_layer(device=2)


def tells_raw_addresses_apart():
    def wrapped(address):
        return ingot._core.wrap_address(address, "uint8", 16, "hip")

    host = np.zeros(16, "uint8")
    assert wrapped(host.ctypes.data).device == "cpu"
    address = ctypes.c_void_p()
    runtime().hipMalloc(ctypes.byref(address), ctypes.c_size_t(16))
    assert wrapped(address.value).device == "hip:0"
    with failing("hipPointerGetAttributes", 1):
        assert wrapped(host.ctypes.data).device == "cpu"
    runtime().hipSetDevice(1)
    runtime().hipMalloc(ctypes.byref(address), ctypes.c_size_t(16))
    with pytest.raises(ingot.InputError, match="on GPU 1, but GPU 0 is in use"):
        wrapped(address.value)


def replays_on_moving_buffers():
    model = parse_model(
        "g (float[4,24] x) => (float[4,24] y) { s = Softmax <axis = 0> (x)  y = Softmax (s) }"
    )
    program = ingot.compile(model, target="hip", replay="all", tune="none")
    stream = ctypes.c_void_p()
    runtime().hipStreamCreateWithFlags(ctypes.byref(stream), 1)
    inputs = [np.random.default_rng(seed).normal(size=(4, 24)).astype("float32") for seed in range(3)]
    on_device = [ingot.to_device(x, "hip") for x in inputs]
    outputs = [program.run({"x": x}, stream=stream.value)["y"] for x in on_device]
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(
            np.asarray(y.to_host()), onnxruntime_outputs(model, {"x": x})["y"], rtol=1e-5
        )
    assert program.stats()["replays"] == 3


def instantiates_afresh_before_updates_pile_up():
    program = ingot.compile(
        parse_model("g (float[4] x) => (float[4] y) { y = Neg (x) }"), target="hip", replay="all", tune="none"
    )
    inputs = [ingot.to_device(np.full(4, value, "float32"), "hip") for value in range(3)]
    for turn in range(1100):
        np.testing.assert_array_equal(program.run({"x": inputs[turn % 3]})["y"].to_host(), [-(turn % 3)] * 4)
    assert program.stats()["replays"] == 1100
    assert 0 < runtime().fake_hip_most_updates() <= 1024


def auto_finds_a_gpu_that_it_can_use():
    """GPUs 0 and 2 are not such."""
    x = layer_input()
    assert [ingot.to_device(x, device=number).device for number in (0, 1, 3)] == ["hip:1", "hip:1", "hip:3"]
    run_layer(compile_layer(target="auto"))
    for number, cause in ((2, "GPU 2 is a gfx1036"), (4, "no GPU number 4")):
        with pytest.raises(ingot.DeviceError, match=cause):
            compile_layer(target="auto", device=number)


def reports_each_error_and_recovers():
    def use():
        program = compile_layer(replay="all")
        run_layer(program)
        program.profile({"x": layer_input()})

    use()
    gc.collect()
    handles = runtime().fake_hip_live_handles()
    actions = {
        "hipModuleLoadData": "loading a kernel",
        "hipModuleGetFunction": "finding a kernel",
        "hipMalloc": "allocating memory",
        "hipMemcpyAsync": "copying memory",
        "hipModuleLaunchKernel": "launching a kernel",
        "hipGraphLaunch": "launching a graph",
        "hipStreamSynchronize": "work on the GPU",
        "hipEventElapsedTime": "reading an event",
    }
    for function, action in actions.items():
        with (
            failing(function, 719),
            pytest.raises(ingot.DeviceError, match=f"{action} failed: .*hipError719"),
        ):
            use()
        assert runtime().hipGetLastError() == 0
    with failing("hipMalloc", 2), pytest.raises(ingot.OutOfMemoryError):
        use()
    use()
    gc.collect()
    assert runtime().fake_hip_live_handles() == handles


def launches_singly_if_a_graph_is_refused():
    for function in ("hipGraphCreate", "hipGraphAddKernelNode", "hipGraphInstantiate"):
        with failing(function, 801):
            program = compile_layer(replay="all")
            run_layer(program)
        assert program.stats()["replays"] == 0
    program = compile_layer(replay="all")
    inputs = [ingot.to_device(layer_input(), "hip") for _ in range(3)]
    program.run({"x": inputs[0]})
    with failing("hipGraphExecKernelNodeSetParams", 801):
        for moved in inputs[1:]:
            assert_layer_output(program.run({"x": moved})["y"].to_host(), layer_input())
    assert program.stats()["replays"] == 1


def uses_a_loaded_runtime(library):
    ctypes.CDLL(library)
    run_layer(compile_layer())


def save_without_a_device(file):
    compile_layer(target="hip:gfx942", tune="quick").save(file)


def run_saved(file):
    run_layer(ingot.load(file, target="hip"))


def multiplies_halves():
    model = parse_model("g (float16[40,64] a, float16[64,48] b) => (float16[40,48] y) { y = MatMul (a, b) }")
    a, b = (
        np.random.default_rng(0).integers(-3, 4, shape).astype("float16") for shape in ((40, 64), (64, 48))
    )
    y = ingot.compile(model, target="hip", tune="none").run({"a": a, "b": b})["y"]
    np.testing.assert_array_equal(y, a @ b)


LAYERS = """g (float16[2,5,16] x, int8[3,16] bytes) => (float16 y, float16 scores, int32 sums) {
    product = MatMul (x, w)  shifted = Add (product, bias)  hidden = Relu (shifted)
    again = MatMul (hidden, w)  joined = Add (again, hidden)
    last = MatMul (joined, w)  y = Neg (last)
    turned = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul (turned, hidden)
    sums = MatMulInteger (bytes, integers)
}"""


def check_layers(**options):
    """Returns the kernels that ran the products. Small integers make every result exact."""
    draw = np.random.default_rng(0).integers
    w, bias, x = (draw(-1, 2, shape).astype("float16") for shape in ((16, 16), (16,), (2, 5, 16)))
    integers, codes = draw(-128, 128, (16, 16), "int8"), draw(-128, 128, (3, 16), "int8")
    model = parse_model(LAYERS, {"w": w, "bias": bias, "integers": integers})
    program = ingot.compile(model, "hip", kernels=["vendor"], **options)
    hidden = np.maximum(x @ w + bias, 0)
    for _ in range(2):
        outputs = program.run({"x": x, "bytes": codes})
        np.testing.assert_array_equal(outputs["y"], -((hidden @ w + hidden) @ w))
        np.testing.assert_array_equal(outputs["scores"], x.transpose(0, 2, 1) @ hidden)
        np.testing.assert_array_equal(outputs["sums"], codes.astype("int32") @ integers)
    assert program.stats()["replays"] == (2 if "replay" in options else 0)
    kernels = [step.kernel for step in program.profile({"x": x, "bytes": codes}) if step.flops]
    return [kernel for kernel in kernels if kernel.startswith("matmul")]


def multiplies_with_hipblaslt(cache):
    def expect(family, **options):
        shutil.rmtree(Path(cache) / "choices", ignore_errors=True)
        kernels = check_layers(**options)
        assert len(kernels) == 5 and all(family in kernel for kernel in kernels), kernels

    ingot.describe_target("hip")  # The usual cache has the self-test's verdict.
    os.environ["INGOT_CACHE_DIR"] = cache
    expect("hipblaslt")
    expect("hipblaslt", tune="none", replay="all")
    for function, code in (("hipblasLtMatmulAlgoGetHeuristic", 7), ("hipblasLtMatmul", 6)):
        with failing(function, code):
            expect("portable")
    os.environ["FAKE_HIP_WRONG_PRODUCT"] = "1"
    expect("portable")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

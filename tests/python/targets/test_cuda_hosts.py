"""Ingot inside another program's use of CUDA: its streams, threads, pinned memory and graph captures.

A race is forced by stalling a stream, after a first round has done all that would wait for the device.
"""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import ingot
from small_models import layer, parse_model

pytestmark = pytest.mark.parametrize("target", ["cuda"], indirect=True)

LEGACY, PER_THREAD = 1, 2
STALLS = (0, 400_000_000)  # Cycles.
SUM = "g (float[n] x, float[n] z) => (float[n] y) { y = Add (x, z) }"
PRODUCTS = """g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) {
    h = MatMul (x, w)  r = Relu (h)  y = MatMul (r, w)
}"""


@pytest.fixture
def torch(target):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield torch
    torch.cuda.synchronize()


def compiled(text, **options):
    return ingot.compile(parse_model(text), "cuda", **{"tune": "none"} | options)


def filled(value, size=4096):
    return ingot.to_device(np.full(size, value, "float32"), "cuda")


def values_of(tensor):
    return np.unique(np.asarray(tensor.to_host())).tolist()


def stall(torch, stream, cycles):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)


def whole(torch, seed, *shape):
    """Small whole numbers, whose products are exact."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).float().cuda()


def products(x, w):
    return ((x.double() @ w.double()).relu() @ w.double()).float()


@contextmanager
def capture(torch):
    graph = torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        yield graph, torch.cuda.current_stream().cuda_stream


def test_each_threads_own_stream_has_its_own_memory_and_is_waited_for(torch):
    # The driver would order the launches of one recording.
    program, stream = compiled(SUM, replay="off"), torch.cuda.ExternalStream(PER_THREAD)
    ones, twos = ({"x": filled(value), "z": filled(0)} for value in (1, 2))

    def run(inputs, cycles):
        stall(torch, stream, cycles)
        y = program.run(inputs, stream=PER_THREAD)["y"]
        assert cycles == 0 or not stream.query()
        return y

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for cycles in STALLS:
            first.submit(lambda cycles=cycles: run(ones, cycles) and None).result()
            y = second.submit(run, twos, 0).result()
            torch.cuda.synchronize()
            assert values_of(y) == [2]
            del y
        assert values_of(second.submit(run, ones, STALLS[1]).result()) == [1]


@pytest.mark.parametrize("handle", [LEGACY, PER_THREAD])
def test_the_special_handles_follow_pytorchs_stream(torch, handle):
    program, side, x = compiled(SUM), torch.cuda.Stream(), torch.zeros(4096, device="cuda")
    for value, cycles in enumerate(STALLS):
        torch.cuda.synchronize()
        stall(torch, side, cycles)
        with torch.cuda.stream(side):
            y = program.run({"x": x.fill_(value), "z": x}, stream=handle)["y"]
        assert values_of(y) == [2 * value]


def test_a_destroyed_streams_successor_shares_nothing_with_it(torch):
    driver, program = ctypes.CDLL("libcuda.so.1"), compiled(SUM, replay="off")
    inputs = [{"x": filled(value), "z": filled(0)} for value in range(3)]

    def on_a_new_stream(cycles, *requests):
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        stall(torch, torch.cuda.ExternalStream(handle.value), cycles)
        results = [program.run(request, stream=handle.value)["y"] for request in requests]
        assert driver.cuStreamDestroy_v2(handle) == 0
        return results[0]

    for cycles in STALLS:
        late = on_a_new_stream(cycles, inputs[1], inputs[0])
        early = on_a_new_stream(0, inputs[2])
        assert values_of(late) == [1]
        torch.cuda.synchronize()
        assert values_of(early) == [2]


@pytest.mark.parametrize("library", ["ingot", "torch"])
def test_an_input_from_another_stream_may_be_dropped(torch, library):
    def make(value):
        return filled(value) if library == "ingot" else torch.full((4096,), float(value), device="cuda")

    program, side, z = compiled(SUM), torch.cuda.Stream(), filled(0)
    for cycles in (0, *STALLS):
        stall(torch, side, cycles)
        y = program.run({"x": make(1), "z": z}, stream=side.cuda_stream)["y"]
        others = [make(2) for _ in range(4)]
        assert values_of(y) == [1]
        del others, y


def test_an_output_may_be_dropped_while_another_stream_reads_it(torch):
    program, side, seen = compiled(SUM), torch.cuda.Stream(), torch.zeros(4096, device="cuda")
    ones, twos = ({"x": filled(value), "z": filled(0)} for value in (1, 2))
    for cycles in STALLS:
        y = program.run(ones)["y"]
        stall(torch, side, cycles)
        with torch.cuda.stream(side):
            seen.copy_(torch.from_dlpack(y))
        del y
        program.run(twos)
        side.synchronize()
        assert seen.unique().tolist() == [1]


def test_a_tensor_given_as_a_buffer_is_read_only_once_it_is_written(torch):
    program, side, buffer, x = compiled(SUM), torch.cuda.Stream(), filled(0), filled(3)
    for cycles, z in zip(STALLS, (1, 2), strict=True):
        inputs = {"x": x, "z": filled(z)}
        stall(torch, side, cycles)
        program.run(inputs, {"y": buffer}, side.cuda_stream)
        assert values_of(buffer) == [3 + z]


def test_a_program_on_the_cpu_follows_the_stream_of_its_input(torch):
    program, side = ingot.compile(parse_model(SUM), "cpu"), torch.cuda.Stream()
    x = torch.zeros(4096, device="cuda")
    for value, cycles in enumerate(STALLS):
        torch.cuda.synchronize()
        stall(torch, side, cycles)
        with torch.cuda.stream(side):
            y = program.run({"x": x.fill_(value), "z": x}, stream=side.cuda_stream)["y"]
        assert values_of(y) == [2 * value]


@pytest.mark.parametrize("size", [1 << 8, 1 << 18, 1 << 20])
def test_pinned_memory_is_done_with_when_a_request_returns(torch, size):
    program, side, z = compiled(SUM, coalesce_io=False), torch.cuda.Stream(), filled(2, size)
    pinned = torch.empty(size, pin_memory=True)
    for cycles in STALLS:
        stall(torch, side, cycles)
        y = program.run({"x": pinned.fill_(1), "z": z}, stream=side.cuda_stream)["y"]
        pinned.fill_(-1)
        assert values_of(y) == [3]
        stall(torch, side, cycles)
        program.run({"x": z, "z": z}, {"y": pinned}, side.cuda_stream)
        assert pinned.unique().tolist() == [4]


@pytest.mark.parametrize("replay", ["all", "off"])
def test_a_captured_graph_outlives_other_requests_and_the_program(torch, replay):
    program, x, w = compiled(PRODUCTS, replay=replay), whole(torch, 0, 48, 64), whole(torch, 1, 64, 64)
    for _ in range(3):
        program.run({"x": x, "w": w})
    with capture(torch) as (graph, stream):
        y = torch.from_dlpack(program.run({"x": x, "w": w}, stream=stream)["y"]) + 1
    for seed, count in enumerate((48, 3000, 7)):
        other = whole(torch, 9, count, 64)
        result = torch.from_dlpack(program.run({"x": other, "w": w}, stream=stream)["y"])
        if count == 7:
            del program
        x.copy_(whole(torch, seed, 48, 64))
        graph.replay()
        assert torch.equal(y, products(x, w) + 1)
        assert torch.equal(result, products(other, w))


@pytest.mark.parametrize("family", ["native", "vendor"])
def test_a_compiled_module_can_be_captured(torch, family):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.ReLU(), torch.nn.Linear(32, 64)
    module, x = torch.nn.Sequential(*layers).cuda().half().eval(), whole(torch, 0, 4, 64, 32, 32).half()
    torch.compiler.reset()
    fast = torch.compile(module, backend="ingot", options={"kernels": [family]})
    with torch.no_grad():
        for _ in range(2):
            fast(x)
        with capture(torch) as (graph, _):
            y = fast(x)
        x.copy_(whole(torch, 1, 4, 64, 32, 32))
        graph.replay()
        assert torch.equal(y, fast(x))
        torch.testing.assert_close(y, module(x), atol=1e-2, rtol=1e-2)


def test_strided_inputs_buckets_and_linalg_can_be_captured(torch):
    program = compiled(PRODUCTS, batch_buckets=[8])
    x, w, a = whole(torch, 0, 64, 5).T, whole(torch, 1, 64, 64), torch.eye(40, device="cuda")

    def work(stream):
        y = program.run({"x": x, "w": w}, stream=stream)["y"]
        return y, ingot.linalg.cholesky(a, check=False, stream=stream)

    work(None)
    with capture(torch) as (graph, stream):
        y, factor = work(stream)
    x.copy_(whole(torch, 2, 5, 64))
    a *= 9
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(STALLS[1])
        graph.replay()
    np.testing.assert_array_equal(y.to_host(), products(x, w).cpu())
    np.testing.assert_allclose(factor.to_host(), 3 * np.eye(40), rtol=1e-6)


def test_a_counted_loop_can_be_captured(torch):
    program = compiled(
        """g (float[8] x) => (float[8] y) <int64 turns = {35}> {
            y = Loop <body = b (int64 i, bool go, float[8] s) => (bool again, float[8] next) {
                again = Identity (go)  number = Cast <to = 1> (i)  next = Add (s, number)
            }> (turns, "", x)
        }"""
    )
    x, y = torch.zeros(2, 8, device="cuda")
    with capture(torch) as (graph, stream):
        program.run({"x": x}, {"y": y}, stream)
    for start in (1, 2):
        x.fill_(start)
        graph.replay()
        assert y.tolist() == [start + sum(range(35))] * 8


def test_each_launch_of_a_graph_draws_new_random_numbers(torch):
    program = compiled("g (float[8] x) => (float[8] y) { y = RandomUniformLike (x) }")
    x, y = torch.zeros(2, 8, device="cuda")
    with capture(torch) as (graph, stream):
        program.run({"x": x}, {"y": y}, stream)
    draws = [graph.replay() or y.clone() for _ in range(3)]
    assert len(torch.cat(draws).unique()) == 24


def test_a_destroyed_graphs_memory_is_freed(torch):
    driver, program = ctypes.CDLL("libcuda.so.1"), compiled(SUM)
    x = filled(1, 1 << 20)
    with capture(torch) as (graph, stream):
        address = torch.from_dlpack(program.run({"x": x, "z": x}, stream=stream)["y"]).data_ptr()

    def is_allocated():
        ingot.linalg.cholesky(np.eye(2), target="cuda")
        ingot.linalg.release_plans()  # It empties the cache of blocks.
        size = ctypes.c_size_t()
        driver.cuMemGetAddressRange_v2(None, ctypes.byref(size), ctypes.c_uint64(address))
        return size.value == 4 << 20

    graph.replay()
    assert is_allocated()
    graph.reset()
    # The driver lets go on a thread of its own.
    assert not all(is_allocated() for _ in range(200))


def test_what_cannot_be_captured_says_why_and_spoils_nothing(torch):
    program, search = compiled(SUM), compiled("g (float[8] x) => (int64[1, n] y) { y = NonZero (x) }")
    x, y = torch.ones(2, 8, device="cuda")
    search.run({"x": x})
    with capture(torch) as (graph, stream):
        with pytest.raises(ingot.DeviceError, match=r"cannot be captured.*has to reach the host"):
            search.run({"x": x}, stream=stream)
        with pytest.raises(ingot.DeviceError, match=r"cannot be captured.*no plan yet"):
            program.run({"x": x, "z": x[:1]}, stream=stream)
        with pytest.raises(ingot.DeviceError, match=r"cannot be captured.*outside the GPU's memory"):
            program.run({"x": x, "z": np.ones(8, "float32")}, stream=stream)
        with pytest.raises(ingot.InputError, match="being captured, so the call needs that as `stream`"):
            program.run({"x": x, "z": x})
        program.run({"x": x, "z": x}, {"y": y}, stream)
    graph.replay()
    assert y.tolist() == [2] * 8


def test_choosing_a_target_starts_no_gpu(target, tmp_path):
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    script = """if True:
        import ctypes, sys, ingot, pytest
        with pytest.raises(ingot.DeviceError, match="no GPU number 99"):
            ingot.compile(sys.argv[1], device=99)
        flags, active = ctypes.c_uint(), ctypes.c_int(1)
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
        assert active.value == 0
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "layer.onnx"], check=True)

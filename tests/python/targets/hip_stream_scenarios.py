"""Queued and captured requests over the library of tests/hip, where a stalled stream makes any race go wrong.

test_hip_driver.py runs these in a process of their own. test_cuda_hosts.py has their like for a real GPU.
"""

import ctypes
import gc
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import ingot
from hip_scenarios import Foreign, runtime
from small_models import parse_model

LEGACY, PER_THREAD = 1, 2
NEGATION = "g (float[n] x) => (float[n] y) { y = Neg (x) }"
SUM = "g (float[n] x, float[n] z) => (float[n] y) { y = Add (x, z) }"
# Two kernels, with scratch between them.
CENTRING = """g (float[n, 8] x) => (float[n, 8] y) {
    a = ReduceMax <axes = [0]> (x)  b = Sub (x, a)  c = ReduceMin <axes = [1]> (b)  y = Sub (b, c)
}"""


def centred(x):
    b = x - x.max(0)
    return b - b.min(1, keepdims=True)


def rows(count, seed):
    return np.random.default_rng(seed).integers(-9, 10, (count, 8)).astype("float32")


def call(function, *arguments):
    pointers = [ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments]
    assert getattr(runtime(), function)(*pointers) == 0, function


def created(function, *arguments):
    handle = ctypes.c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle.value


def new_stream(stalled=True):
    stream = created("hipStreamCreateWithFlags", 1)
    if stalled:
        call("fake_hip_stall", stream)
    return stream


def is_busy(stream):
    return runtime().fake_hip_pending(ctypes.c_void_p(stream)) > 0


def compiled(text, **options):
    return ingot.compile(parse_model(text), "hip", tune="none", **options)


def filled(value, size=16):
    return ingot.to_device(np.full(size, value, "float32"), "hip")


def values_of(tensor):
    return np.unique(np.asarray(tensor.to_host())).tolist()


def refill(tensor, array):
    ingot._core.copy(ingot._core.as_tensor(array, "array"), tensor)


class Graph:
    def launch(self, stream=None):
        call("hipGraphLaunch", self.instance, stream)

    def destroy(self):
        call("hipDeviceSynchronize")
        call("hipGraphExecDestroy", self.instance)


@contextmanager
def capture(stream):
    """As PyTorch does, it keeps only an instance of the graph."""
    graph, handle = Graph(), ctypes.c_void_p()
    gc.collect()
    call("hipStreamBeginCapture", stream, 0)
    try:
        yield graph
    finally:
        call("hipStreamEndCapture", stream, ctypes.byref(handle))
    graph.instance = created("hipGraphInstantiate", handle, None, None, 0)
    call("hipGraphDestroy", handle)


@pytest.fixture(scope="module")
def negation():
    return compiled(NEGATION)


@pytest.fixture(scope="module")
def centring():
    return compiled(CENTRING, replay="all")


def test_each_threads_own_stream_has_its_own_memory_and_is_waited_for(negation):
    def run(x):
        call("fake_hip_stall", PER_THREAD)
        y = negation.run({"x": x}, stream=PER_THREAD)["y"]
        assert is_busy(PER_THREAD)
        return y

    ones, twos = filled(1), filled(2)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(lambda: run(ones) and None).result()
        y = second.submit(run, twos).result()
        assert values_of(y) == [-2]
        call("hipDeviceSynchronize")
        assert values_of(y) == [-2]


def test_handle_1_is_the_default_stream(negation):
    assert values_of(negation.run({"x": Foreign(filled(1))}, stream=LEGACY)["y"]) == [-1]


def test_an_output_can_be_read_after_its_stream_is_destroyed(negation):
    stream = new_stream()
    y = negation.run({"x": filled(3)}, stream=stream)["y"]
    call("hipStreamDestroy", stream)
    assert values_of(y) == [-3]


def test_another_stream_follows_an_output_without_the_host_waiting(negation):
    first, second, buffer = new_stream(), new_stream(), filled(0)
    negation.run({"x": filled(4)}, {"y": buffer}, first)
    y = negation.run({"x": buffer}, stream=second)["y"]
    assert is_busy(first)
    assert values_of(y) == [4]


def test_an_input_from_another_stream_may_be_dropped(negation):
    stream = new_stream()
    y = negation.run({"x": filled(5)}, stream=stream)["y"]
    others = [filled(6) for _ in range(4)]
    assert is_busy(stream)
    assert (values_of(y), values_of(others[0])) == ([-5], [6])


def test_another_librarys_input_is_kept_until_the_work_is_done_and_no_longer(negation):
    class Lender(Foreign):
        """Its memory is reused as soon as the loan ends, whatever the borrower's stream."""

        def __init__(self, tensor):
            super().__init__(tensor)
            self.__dlpack__ = lambda stream, **rest: tensor.__dlpack__(**rest)

    stream, x = new_stream(), filled(7, 1000)
    address = ingot._core.layout_of(x)[0]
    y = negation.run({"x": Lender(x)}, stream=stream)["y"]
    del x
    other = filled(8, 1000)
    assert (values_of(y), values_of(other)) == ([-7], [8])
    assert ingot._core.layout_of(filled(9, 1000))[0] == address


def library_on(stream):
    """A tensor type with DLPack's C table. Its `queries` count the calls for its current stream."""
    pointer, python = ctypes.c_void_p, ctypes.pythonapi

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(pointer))
    def lend(source, loan):
        capsule = source.tensor.__dlpack__(stream=-1, max_version=(1, 3))
        python.PyCapsule_GetPointer.restype = pointer
        loan[0] = python.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
        return python.PyCapsule_SetName(ctypes.py_object(capsule), None)

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(pointer))
    def current_stream(kind, ordinal, handle):
        Lent.queries += 1
        handle[0] = stream
        return 0

    version, name = 1 | 3 << 32, b"dlpack_exchange_api"
    table = (pointer * 7)(
        version, 0, 0, ctypes.cast(lend, pointer), 0, 0, ctypes.cast(current_stream, pointer)
    )
    python.PyCapsule_New.restype = ctypes.py_object

    class Lent:
        __dlpack_c_exchange_api__ = python.PyCapsule_New(table, name, None)
        kept, queries = (table, name, lend, current_stream), 0

        def __init__(self, tensor):
            self.tensor = tensor

    return Lent


@pytest.mark.parametrize("has_stream", [False, True])
def test_a_library_with_a_c_table_is_followed_once_for_all_its_tensors(negation, has_stream):
    program, x, y, z, theirs = compiled(SUM), filled(0), filled(0), filled(2), new_stream()
    lent, ours = library_on(theirs), new_stream() if has_stream else None
    # Through DLPack, so that Ingot does not know who writes x.
    negation.run({"x": filled(5)}, {"y": lent(x)}, theirs)
    lent.queries = 0
    written = program.run({"x": lent(x), "z": lent(z)}, {"y": lent(y)}, ours)["y"]
    assert is_busy(theirs) == has_stream
    assert (values_of(written), lent.queries) == ([-3], 1)


def test_each_submit_follows_the_library_of_its_tensors(negation):
    x, y, theirs, ours = filled(0), filled(0), new_stream(stalled=False), new_stream(stalled=False)
    lent, sources = library_on(theirs), [filled(value) for value in (1, 2, 3)]
    request = compiled(SUM).prepare({"x": lent(x), "z": lent(x)}, {"y": y})
    for value, source in enumerate(sources, 1):
        call("fake_hip_stall", theirs)
        negation.run({"x": source}, {"y": lent(x)}, theirs)
        request.submit(ours).wait()
        assert values_of(y) == [-2 * value]


def test_work_that_a_mapping_queues_as_it_is_read_is_followed(negation):
    class Lazy(UserDict):
        def __getitem__(self, name):
            negation.run({"x": fives}, {"y": lent(x)}, theirs)
            return lent(x)

    x, y, fives, theirs = filled(0), filled(0), filled(5), new_stream()
    lent = library_on(theirs)
    assert values_of(negation.run(Lazy(x=None), {"y": lent(y)}, new_stream())["y"]) == [5]


def test_a_c_tables_loan_lasts_until_another_streams_work_is_done(negation):
    lent, stream, x = library_on(None), new_stream(), filled(7, 2000)
    y = negation.run({"x": lent(x)}, stream=stream)["y"]
    del x
    gc.collect()
    others = [filled(8, 2000) for _ in range(4)]
    assert (values_of(y), values_of(others[0])) == ([-7], [8])


def test_a_c_tables_stream_that_is_being_captured_must_be_the_calls(negation):
    stream, x = new_stream(), filled(1)
    lent = library_on(stream)
    with capture(stream) as graph:
        with pytest.raises(ingot.InputError, match="'x' comes from a stream that is being captured"):
            negation.run({"x": lent(x)})
        y = negation.run({"x": lent(x)}, stream=stream)["y"]
    graph.launch()
    assert values_of(y) == [-1]


def test_memory_that_streams_share_is_reused_in_the_end(negation):
    stream, before = new_stream(stalled=False), runtime().fake_hip_allocations()
    for value in range(300):
        assert values_of(negation.run({"x": filled(value)}, stream=stream)["y"]) == [-value]
    assert runtime().fake_hip_allocations() - before < 100


@pytest.mark.parametrize("size", [16, 1 << 19])
def test_a_pinned_input_may_be_refilled(size):
    address = created("hipHostMalloc", 4 * size, 0)
    x = np.ctypeslib.as_array((ctypes.c_float * size).from_address(address))
    x[:] = 1
    y = compiled(SUM, coalesce_io=False).run({"x": x, "z": filled(2, size)}, stream=new_stream())["y"]
    x[:] = -1
    assert values_of(y) == [3]


def test_linalg_follows_the_same_rules():
    stream, options = new_stream(), {"target": "hip", "check": False}
    ingot.linalg.cholesky(np.eye(2, dtype="float32"), **options)
    a = ingot.to_device(np.diag([16, 81]).astype("float32"), "hip")
    factor = ingot.linalg.cholesky(a, stream=stream, **options)
    del a
    other = filled(1, 4)
    root = ingot.linalg.cholesky(factor, **options)
    assert (values_of(root), values_of(other)) == ([0, 2, 3], [1])


def test_a_captured_graph_outlives_other_requests_and_the_program():
    program, stream, x = compiled(CENTRING, replay="all"), new_stream(), ingot.to_device(rows(5, 0), "hip")
    for _ in range(3):
        program.run({"x": x})
    with capture(stream) as graph:
        # The first result is dropped within the capture.
        y = program.run({"x": program.run({"x": x}, stream=stream)["y"]}, stream=stream)["y"]
    for seed, count in enumerate((5, 300, 7)):
        other = program.run({"x": ingot.to_device(rows(count, 9), "hip")}, stream=stream)["y"]
        np.testing.assert_array_equal(other.to_host(), centred(rows(count, 9)))
        if count == 7:
            del program
        refill(x, rows(5, seed))
        graph.launch(stream)
        np.testing.assert_array_equal(y.to_host(), centred(centred(rows(5, seed))))
        np.testing.assert_array_equal(other.to_host(), centred(rows(count, 9)))


def test_a_destroyed_graphs_memory_is_freed(centring):
    stream, x = new_stream(), ingot.to_device(rows(5, 0), "hip")
    y, counts = ingot.to_device(rows(5, 0), "hip"), []
    for _ in range(3):
        centring.run({"x": x}, {"y": y})
        counts.append(runtime().fake_hip_allocations())
        with capture(stream) as graph:
            centring.run({"x": x}, {"y": y}, stream)
        assert runtime().fake_hip_allocations() > counts[-1]
        graph.destroy()
    assert counts[1] == counts[2]


def test_each_launch_of_a_graph_draws_new_random_numbers():
    program = compiled("g (float[16] x) => (float[16] y) { y = RandomUniformLike (x) }")
    stream, x, y, seen = new_stream(), filled(0), filled(0), set()
    with capture(stream) as graph:
        program.run({"x": x}, {"y": y}, stream)
    for _ in range(3):
        graph.launch()
        seen.update(values_of(y))
    assert len(seen) == 48


def test_a_host_scalar_is_captured_by_value_and_a_graphs_fault_is_raised_later():
    program = compiled("g (float[3] x, int64 i) => (float y) { [pick] y = Gather (x, i) }")
    stream, x, index = new_stream(), ingot.to_device(np.arange(3, dtype="float32"), "hip"), np.array(2)
    with capture(stream) as good:
        y = program.run({"x": x, "i": index}, stream=stream)["y"]
    index += 1
    with capture(stream) as bad:
        program.run({"x": x, "i": index}, stream=stream)
    good.launch()
    assert values_of(y) == [2]
    bad.launch()
    with pytest.raises(ingot.InputError, match=r"captured graph.*pick"):
        program.run({"x": x, "i": np.array(1)})
    assert values_of(program.run({"x": x, "i": np.array(1)})["y"]) == [1]


def test_what_cannot_be_captured_says_why_and_spoils_nothing(negation):
    search = compiled("g (float[16] x) => (int64[1, n] y) { y = NonZero (x) }")
    stream, x, empty = new_stream(), filled(1), filled(1, 0)
    search.run({"x": x})
    refusals = {
        "a size or a condition has to reach the host": (search, {"x": x}, None),
        "no plan yet": (negation, {"x": empty}, None),
        r"float32\[3\] outside the GPU's memory": (negation, {"x": np.ones(3, "float32")}, None),
        "a buffer on the host": (negation, {"x": x}, {"y": np.ones(16, "float32")}),
    }
    with capture(stream) as graph:
        for cause, (program, inputs, out) in refusals.items():
            with pytest.raises(ingot.DeviceError, match=f"cannot be captured.*{cause}"):
                program.run(inputs, out, stream)
        with pytest.raises(ingot.InputError, match="must be float32"):
            negation.run({"x": np.array(1)}, stream=stream)
        y = negation.run({"x": x}, stream=stream)["y"]
    graph.launch()
    assert values_of(y) == [-1]


# Adds x to the row that `row` names, and gives the row that `pick` names.
LEDGER = """g (int64[1, 1] row, float[1, 4] x, int64[1] pick, float[3, 4] sums) => (y, new_sums) {
    old = GatherND (sums, row)  total = Add (old, x)
    new_sums = ScatterND (sums, row, total)  y = Gather (new_sums, pick)
}"""


@pytest.fixture(scope="module")
def ledger():
    return compiled(LEDGER, state={"sums": "new_sums"}, replay="all")


def entry(pick):
    arrays = {"row": np.array([[1]]), "x": np.ones((1, 4), "float32"), "pick": np.array([pick])}
    return {name: ingot.to_device(array, "hip") for name, array in arrays.items()}


def test_requests_in_flight_on_one_stream_keep_their_faults_apart():
    # Without replay, since patching a HIP graph waits for its launches.
    ledger = compiled(LEDGER, state={"sums": "new_sums"})
    picks = [1, 9, 1, 1, 7, 1]
    requests = [ledger.prepare(entry(pick), state=ledger.new_state()) for pick in picks]
    stream = new_stream()
    events = [request.submit(stream) for request in requests]
    assert not any(event.done() for event in events)
    for pick, request, event in reversed(list(zip(picks, requests, events, strict=True))):
        if pick == 1:
            event.wait()
            assert values_of(request.outputs["y"]) == [1]
        else:
            with pytest.raises(ingot.InputError, match="out of range"):
                event.wait()


def test_a_states_requests_keep_their_order_across_streams(ledger):
    state, inputs = ledger.new_state(), entry(1)
    streams = [new_stream(), new_stream(stalled=False), new_stream()]
    results = [ledger.run(inputs, stream=stream, state=state)["y"] for stream in streams]
    assert [values_of(y) for y in reversed(results)] == [[3], [2], [1]]


def test_a_state_is_lost_if_requests_were_queued_behind_a_fault(ledger):
    state, good, bad = ledger.new_state(), entry(1), entry(9)
    ledger.run(good, state=state)
    stream = new_stream()
    results = [ledger.run(inputs, stream=stream, state=state)["y"] for inputs in (good, bad, good)]
    assert values_of(results[0]) == [2]
    with pytest.raises(ingot.InputError, match="out of range"):
        results[2].to_host()
    for _ in range(2):
        with pytest.raises(ingot.InputError, match="must be reset"):
            ledger.run(good, state=state)
    state.reset()
    assert values_of(ledger.run(good, state=state)["y"]) == [1]


def test_a_caller_may_run_far_ahead_and_drop_its_request(ledger):
    state, stream = ledger.new_state(), new_stream()
    request = ledger.prepare(entry(1), state=state)
    for _ in range(600):
        request.submit(stream)
    del request
    assert np.asarray(state.values()["sums"])[:, 0].tolist() == [0, 600, 0]


def test_each_launch_of_a_captured_request_advances_its_state(ledger):
    state, inputs, stream = ledger.new_state(), entry(1), new_stream(stalled=False)
    ledger.run(inputs, state=state)
    with capture(stream) as graph:
        y = ledger.run(inputs, stream=stream, state=state)["y"]
    for expected in (2, 3):
        graph.launch()
        assert values_of(y) == [expected]
    state.reset()
    graph.launch()
    assert values_of(y) == [1]
    graph.destroy()


def test_the_fault_of_a_request_that_was_dropped_in_flight_is_raised_by_the_next_call(ledger):
    good = entry(1)
    ledger.prepare(entry(9), state=ledger.new_state()).submit(new_stream())
    with pytest.raises(ingot.InputError, match=r"earlier request.*out of range"):
        ledger.run(good, state=ledger.new_state())

"""Prepared requests, and whose fault a fault is."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingot
from against_onnxruntime import floats
from ingot import _core
from streaming_models import (
    assert_close,
    fed_its_own_outputs,
    grouped_attention,
    growing,
    index,
    ledger,
    ledger_steps,
    parse,
    recurrent,
    tokens,
)

SUMS = {"sums": "new_sums"}
TABLE = floats(5, 4)
on_gpus = pytest.mark.parametrize("target", ["sim", "cuda", "hip"], indirect=True)


def lookup():
    return parse("g (int64[n] i) => (float[n, 4] y) { y = Gather(table, i) }", table=TABLE)


def resident(arrays, target):
    on_host = target in ("ref", "cpu")
    return {
        name: array.copy() if on_host or array.ndim == 0 else ingot.to_device(array, target)
        for name, array in arrays.items()
    }


def refill(tensors, arrays):
    for name, array in arrays.items():
        _core.copy(_core.as_tensor(array, name), _core.as_tensor(tensors[name], name))


@pytest.mark.parametrize("place", ["target", "host"])
def test_each_submit_reads_the_inputs_again_and_writes_the_same_outputs(target, place):
    inputs = resident({"i": index(0, 0)}, target if place == "target" else "cpu")
    request = ingot.compile(lookup(), target).prepare(inputs)
    outputs = request.outputs
    for rows in ([1, 2], [4, 0], [3, 3], [-1, 2]):
        refill(inputs, {"i": index(*rows)})
        event = request.submit()
        event.wait()
        assert event.done()
        assert_close(outputs, {"y": TABLE[rows]})


@on_gpus
def test_prepared_requests_replay_graphs_of_their_own(target):
    program = ingot.compile(lookup(), target, replay="all")
    requests = [program.prepare(resident({"i": index(row)}, target)) for row in range(3)]
    for request in requests * 2:
        request.submit()
    before = program.stats()
    for row, request in enumerate(requests):
        request.submit()
        assert_close(request.outputs, {"y": TABLE[[row]]})
    assert program.stats() == before | {"replays": before["replays"] + 3}


def test_one_requests_output_feeds_another(target):
    inputs = resident({"i": index(0)}, target)
    first = ingot.compile(lookup(), target).prepare(inputs)
    second = ingot.compile(parse("g (float[1, 4] y) => (float[1, 4] z) { z = Neg(y) }"), target).prepare(
        first.outputs
    )
    for row in range(4):
        refill(inputs, {"i": index(row)})
        first.submit()
        second.submit()
        assert_close(second.outputs, {"z": -TABLE[[row]]})


@pytest.mark.parametrize("kind", ["ledger", "recurrent", "growing", "attention"])
def test_a_prepared_request_advances_its_state(target, kind):
    caches = {name: floats(1, 2, 12, 8) for name in ("keys", "values")}
    rows = [{"x": floats(1, 4, seed=i)} for i in range(5)]
    model, pairs, first, steps = {
        "ledger": (ledger(), SUMS, {"sums": floats(6, 4)}, ledger_steps(6)),
        "recurrent": (recurrent(), {"h": "new_h"}, {"h": floats(1, 4)}, rows),
        "growing": (growing(), {"past": "present"}, {"past": floats(1, 4)}, rows),
        "attention": (
            grouped_attention(),
            {name: f"new_{name}" for name in caches},
            caches,
            [tokens([length], 1, seed) for seed, length in enumerate([3, 3, 3, 4, 5])],
        ),
    }[kind]
    program, inputs = ingot.compile(model, target, state=pairs), resident(steps[0], target)
    state = program.new_state(first)
    request = program.prepare(inputs, state=state)
    for _ in range(2):
        for step, outputs in zip(steps, fed_its_own_outputs(model, pairs, first, steps)[0], strict=True):
            refill(inputs, step)
            request.submit()
            assert_close(request.outputs, outputs)
        state.reset()


def test_outputs_whose_shapes_come_from_data_are_the_latest_submits(target):
    inputs = resident({"x": index(0, 0, 0)}, target)
    model = parse("g (int64[3] x) => (int64[1, found] y) { y = NonZero(x) }")
    request = ingot.compile(model, target).prepare(inputs)
    with pytest.raises(ingot.InputError, match="not known until"):
        _ = request.outputs
    for values in ([1, 0, 1], [0, 1, 0], [1, 1, 1]):
        refill(inputs, {"x": index(*values)})
        request.submit()
        assert_close(request.outputs, {"y": np.nonzero(values)})


def test_prepare_checks_what_it_binds(target):
    program = ingot.compile(lookup(), target)
    with pytest.raises(ingot.InputError, match="'i' must be int64"):
        program.prepare({"i": floats(2)})
    with pytest.raises(ingot.InputError, match=r"'y' is float32\[2, 4\], but its buffer is float32\[3, 4\]"):
        program.prepare({"i": index(0, 1)}, out={"y": floats(3, 4)})


def test_only_the_event_of_a_faulty_request_raises(target):
    program = ingot.compile(lookup(), target)
    good, bad = (program.prepare(resident({"i": index(row)}, target)) for row in (2, 99))
    events = [request.submit() for request in (good, bad, good, bad, good)]
    assert_close(program.run({"i": index(1)}), {"y": TABLE[[1]]})
    for event in events[::2]:
        event.wait()
    for event in events[1::2] * 2:
        with pytest.raises(ingot.InputError, match="out of range"):
            event.wait()
    with pytest.raises(ingot.InputError, match="out of range"):
        bad.outputs["y"].to_host()
    assert_close(good.outputs, {"y": TABLE[[2]]})


def test_a_request_recovers_from_a_fault(target):
    inputs = resident({"i": index(99)}, target)
    request = ingot.compile(lookup(), target).prepare(inputs)
    for row in range(3):
        refill(inputs, {"i": index(99)})
        with pytest.raises(ingot.InputError, match="out of range"):
            request.submit().wait()
        refill(inputs, {"i": index(row)})
        request.submit().wait()
        assert_close(request.outputs, {"y": TABLE[[row]]})


@on_gpus
def test_the_output_of_a_queued_request_raises_its_fault_and_so_does_what_reads_it(target):
    program = ingot.compile(lookup(), target)
    negate = ingot.compile(parse("g (float[1, 4] y) => (float[1, 4] z) { z = Neg(y) }"), target)
    bad = program.run(resident({"i": index(99)}, target), stream=0)
    derived = negate.run(bad, stream=0)
    assert_close(program.run({"i": index(1)}), {"y": TABLE[[1]]})
    for tensor in (derived["z"], bad["y"]):
        with pytest.raises(ingot.InputError, match="out of range"):
            tensor.to_host()
    program.run(resident({"i": index(3)}, target), out=bad)
    assert_close(bad, {"y": TABLE[[3]]})


def test_a_fault_that_nobody_can_ask_for_is_raised_once_by_a_later_call(target):
    program = ingot.compile(lookup(), target)
    program.prepare(resident({"i": index(99)}, target)).submit()
    with pytest.raises(ingot.InputError, match=r"in an earlier request.*out of range"):
        program.run({"i": index(1)})
    assert_close(program.run({"i": index(1)}), {"y": TABLE[[1]]})


def test_a_fault_that_outlives_its_program_is_logged(target, caplog):
    with caplog.at_level(logging.WARNING):
        ingot.compile(lookup(), target).prepare(resident({"i": index(99)}, target)).submit()
        gc.collect()
    assert "out of range" in caplog.text


def test_a_failed_submit_is_taken_back_from_its_state(target):
    steps, first = ledger_steps(5), {"sums": floats(6, 4)}
    program, inputs = ingot.compile(ledger(), target, state=SUMS), resident(steps[0], target)
    request = program.prepare(inputs, state=program.new_state(first))
    for step, outputs in zip(steps, fed_its_own_outputs(ledger(), SUMS, first, steps)[0], strict=True):
        refill(inputs, step | {"pick": index(99)})
        with pytest.raises(ingot.InputError, match="out of range"):
            request.submit().wait()
        refill(inputs, step)
        request.submit()
        assert_close(request.outputs, outputs)


def test_a_state_does_not_go_on_silently_after_a_fault(target):
    program = ingot.compile(ledger(), target, state=SUMS)
    step = ledger_steps(1)[0]
    event = program.prepare(resident(step | {"pick": index(99)}, target)).submit()
    with pytest.raises(ingot.InputError, match=r"has been undone.*out of range"):
        program.run(step)
    assert event.done()
    assert_close(
        program.run(step),
        fed_its_own_outputs(ledger(), SUMS, {"sums": np.zeros((6, 4), np.float32)}, [step])[0][0],
    )


def test_a_submit_that_has_waited_marks_its_outputs_too(target):
    request = ingot.compile(lookup(), target, memory_limit=1 << 30).prepare(
        resident({"i": index(99)}, target)
    )
    y = request.outputs["y"]
    request.submit()
    with pytest.raises(ingot.InputError, match="out of range"):
        _ = request.outputs if target in ("ref", "cpu") else y.to_host()


def test_a_new_thread_is_not_blamed_for_one_that_has_ended(target):
    program = ingot.compile(lookup(), target)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: program.prepare(resident({"i": index(99)}, target)).submit() and None).result()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(program.run, {"i": index(1)}).result(), {"y": TABLE[[1]]})


def test_a_prepared_request_follows_its_state_to_other_shapes(target):
    model = parse(
        """g (float[1] x, float[length] past) => (float[kept] y, float[kept] present) {
            all = Concat<axis = 0>(past, x)
            present = Slice(all, start, end)
            y = Neg(present)
        }""",
        start=index(-2),
        end=index(99),
    )
    program, x = ingot.compile(model, target, state={"past": "present"}), {"x": np.ones(1, np.float32)}
    state = program.new_state({"past": floats(0)})
    for _ in range(2):
        program.run(x, state=state)
    request = program.prepare(resident(x, target), state=state)
    state.reset()
    for length in (1, 2, 2):
        request.submit()
        assert np.asarray(request.outputs["y"].to_host()).tolist() == [-1] * length


def test_a_submit_that_started_again_is_not_replayed_twice(target):
    """The branch is too long to merge, so the write comes before the size is read."""
    chain = " ".join(f"h{i + 1} = Neg(h{i}) s{i} = Sin(h{i + 1})" for i in range(40))
    model = parse(
        f"""g (int64[1, 1] row, float[1, 4] x, bool flag, int64[1] n, float[6, 4] sums) => (y, new_sums) {{
            old = GatherND(sums, row)
            total = Add(old, x)
            new_sums = ScatterND(sums, row, total)
            chosen = If(flag)<
                then_branch = a() => (float[1, 4] r) {{
                    h0 = GatherND(new_sums, row) {chain} r = Sum({", ".join(f"s{i}" for i in range(40))})
                }},
                else_branch = b() => (float[1, 4] q) {{ q = GatherND(new_sums, row) }}>
            shape = Concat<axis = 0>(n, rest)
            y = Expand(chosen, shape)
        }}""",
        rest=index(1, 4),
    )
    program, n = ingot.compile(model, target, state=SUMS), index(1)
    state = program.new_state()
    inputs = resident({"row": index([0]), "x": np.ones((1, 4), np.float32)}, target)
    request = program.prepare(inputs | {"flag": np.array(False), "n": n}, state=state)
    for step, size in enumerate([1, 1, 3, 3, 0, 0, 0, 2, 2, 2]):
        n[0] = size
        request.submit().wait()
        assert np.asarray(state.values()["sums"])[0, 0] == step + 1

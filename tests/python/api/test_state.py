"""State, and outputs over their own inputs, against ONNX Runtime fed its own outputs."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ingot
from against_onnxruntime import floats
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

CACHES = {"keys": "new_keys", "values": "new_values"}
SUMS = {"sums": "new_sums"}
NO_SUMS = {"sums": np.zeros((6, 4), np.float32)}
on_gpus = pytest.mark.parametrize("target", ["sim", "cuda", "hip"], indirect=True)


def resident(array, target):
    return array.copy() if target in ("ref", "cpu") else ingot.to_device(array, target)


def decoding_steps():
    return [tokens([3, 2], 3, 0), *(tokens([4 + i, 3 + i], 1, i + 1) for i in range(5))]


def empty_caches(fill=0.0):
    return {name: np.full((2, 2, 12, 8), fill, np.float32) for name in CACHES}


STREAMS = {
    "recurrent": lambda: (
        recurrent(),
        {"h": "new_h"},
        {"h": floats(2, 4)},
        [{"x": floats(2, 4, seed=i)} for i in range(5)],
    ),
    "growing": lambda: (
        growing(),
        {"past": "present"},
        {"past": floats(0, 4)},
        [{"x": floats(1, 4, seed=i)} for i in range(5)],
    ),
    "ledger": lambda: (ledger(), SUMS, {"sums": floats(6, 4)}, ledger_steps(7)),
    "attention": lambda: (grouped_attention(), CACHES, empty_caches(), decoding_steps()),
}


def assert_streams(program, state, steps, expected):
    for step, outputs in zip(steps, expected, strict=True):
        assert_close(program.run(step, state=state), outputs)


def updates_in(folder):
    return max(path.read_text().count(" update") for path in folder.rglob("lowered.txt"))


@pytest.mark.parametrize("kind", STREAMS)
def test_a_state_equals_feeding_the_outputs_back(target, kind):
    model, pairs, first, steps = STREAMS[kind]()
    expected, last = fed_its_own_outputs(model, pairs, first, steps)
    program = ingot.compile(model, target, state=pairs)
    assert [x.name for x in program.inputs] == list(steps[0])
    assert [x.name for x in program.outputs] == ["y"]
    state = program.new_state(first)
    for _ in range(2):
        assert_streams(program, state, steps, expected)
        assert_close(state.values(), last)
        state.reset()


@pytest.mark.parametrize("kind", STREAMS)
def test_profiling_leaves_a_state_alone(target, kind):
    model, pairs, first, steps = STREAMS[kind]()
    program = ingot.compile(model, target, state=pairs)
    state = program.new_state(first)
    for step, outputs in zip(steps, fed_its_own_outputs(model, pairs, first, steps)[0], strict=True):
        program.profile(step, state=state)
        assert_close(program.run(step, state=state), outputs)


@on_gpus
@pytest.mark.parametrize("kind", ["ledger", "attention"])
def test_verifying_a_replay_writes_the_state_once(target, kind, caplog):
    model, pairs, first, steps = STREAMS[kind]()
    program = ingot.compile(model, target, state=pairs, replay="all", verify_replay=True)
    state = program.new_state(first)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_streams(program, state, steps, fed_its_own_outputs(model, pairs, first, steps)[0])
            state.reset()
    assert program.stats()["replays"] > 0
    assert not caplog.records


def test_a_failed_guard_takes_the_write_back(target, tmp_path):
    """How many sums are positive decides the plan, and is known only after the write."""
    model = parse(
        """g (int64[1, 1] row, float[1, 2] x, float[3, 2] sums) => (int64[2, found] y, float[3, 2] new_sums) {
            old = GatherND(sums, row)
            total = Add(old, x)
            new_sums = ScatterND(sums, row, total)
            positive = Relu(new_sums)
            y = NonZero(positive)
        }"""
    )
    steps = [
        {"row": index([i % 2]), "x": np.full((1, 2), x, np.float32)}
        for i, x in enumerate([-1, -1, 3, 2, -5, -3])
    ]
    expected, last = fed_its_own_outputs(model, SUMS, {"sums": np.zeros((3, 2), np.float32)}, steps)
    program = ingot.compile(model, target, state=SUMS, dump=tmp_path)
    state = program.new_state()
    assert_streams(program, state, steps, expected)
    assert_close(state.values(), last)
    assert program.stats()["lowerings"] > 1
    assert updates_in(tmp_path) == 1


def test_a_request_that_overflows_float16_writes_the_state_once(target):
    model = parse(
        """g (int64[1, 1] row, float[1, 64] x, float[3, 64] sums) => (float[3, 64] y, float[3, 64] new_sums) {
            old = GatherND(sums, row)
            hidden = MatMul(x, w)
            amount = MatMul(hidden, w)
            total = Add(old, amount)
            new_sums = ScatterND(sums, row, total)
            y = Neg(new_sums)
        }""",
        w=np.eye(64, dtype=np.float32) * 16,
    )
    steps = [{"row": index([1]), "x": np.full((1, 64), x, np.float32)} for x in (1, 8192, 2)]
    expected, _ = fed_its_own_outputs(model, SUMS, {"sums": np.zeros((3, 64), np.float32)}, steps)
    program = ingot.compile(model, target, state=SUMS, precision="fp16")
    assert_streams(program, None, steps, expected)
    assert target in ("ref", "cpu") or program.stats()["repeats"] > 0


@pytest.mark.parametrize("bad", ["row", "entry", "pick"])
def test_a_fault_changes_nothing(target, bad):
    steps = ledger_steps(4)
    program = ingot.compile(ledger(), target, state=SUMS)
    sums = resident(NO_SUMS["sums"], target)
    plain = ingot.compile(ledger(), target)
    for step, outputs in zip(steps, fed_its_own_outputs(ledger(), SUMS, NO_SUMS, steps)[0], strict=True):
        wrong = step | {bad: step[bad] + 99}
        with pytest.raises(ingot.InputError, match="out of range"):
            program.run(wrong)
        with pytest.raises(ingot.InputError, match="out of range"):
            plain.run(wrong | {"sums": sums}, out={"new_sums": sums})
        assert_close(program.run(step), outputs)
        assert_close({"y": plain.run(step | {"sums": sums}, out={"new_sums": sums})["y"]}, outputs)


def test_states_on_threads_do_not_mix(target):
    program = ingot.compile(ledger(), target, state=SUMS)

    def stream(seed):
        first, steps = {"sums": floats(6, 4, seed=seed)}, ledger_steps(20)
        assert_streams(
            program, program.new_state(first), steps, fed_its_own_outputs(ledger(), SUMS, first, steps)[0]
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(stream, range(8)))


def test_the_programs_own_state_takes_its_batch_from_the_first_request(target):
    program = ingot.compile(recurrent(), target, state={"h": "new_h"})
    for batch in (3, 1):
        steps = [{"x": floats(batch, 4, seed=i)} for i in range(3)]
        zeros = {"h": np.zeros((batch, 4), np.float32)}
        assert_streams(
            program, None, steps, fed_its_own_outputs(recurrent(), {"h": "new_h"}, zeros, steps)[0]
        )
        program.reset()


def test_an_initializer_is_a_first_value_and_is_saved(target):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, total) }", total=np.array([1, 2], np.float32))
    program = ingot.compile(model, target, state={"total": "y"}, outputs=["y"])
    ones = {"x": np.ones(2, np.float32)}
    for each in (program, ingot.load(program.serialize())):
        assert_streams(each, None, [ones, ones], [{"y": [2, 3]}, {"y": [3, 4]}])


def test_two_states_can_swap(target):
    model = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    program = ingot.compile(model, target, state={"a": "b", "b": "a"})
    state = program.new_state({"a": np.array([1, 2], np.float32)})
    assert_streams(program, state, [{}] * 3, [{"y": [1, 2]}, {"y": [-1, -2]}, {"y": [1, 2]}])


def test_padded_batches_keep_their_state(target):
    model, pairs, first, steps = STREAMS["recurrent"]()
    program = ingot.compile(model, target, state=pairs, batch_buckets=[4])
    assert_streams(
        program, program.new_state(first), steps, fed_its_own_outputs(model, pairs, first, steps)[0]
    )
    assert program.stats()["padded"] == len(steps)


@pytest.mark.parametrize("bias", [False, True])
def test_a_shared_cache_gains_only_its_new_rows_and_may_start_as_nan(target, bias):
    model, steps = grouped_attention(bias=bias), decoding_steps()
    if bias:
        steps = [step | {"bias": floats(2, 1, step["q"].shape[1], int(step["total"]))} for step in steps]
    expected, last = fed_its_own_outputs(model, CACHES, empty_caches(), steps)
    caches = {name: resident(cache, target) for name, cache in empty_caches(np.nan).items()}
    program = ingot.compile(model, target)
    for number, (step, outputs) in enumerate(zip(steps, expected, strict=True)):
        results = program.run(step | caches, out={CACHES[name]: cache for name, cache in caches.items()})
        # The padding of the first prompt gives nothing that is defined.
        real = np.s_[:, :2] if number == 0 else np.s_[:]
        assert_close({"y": np.asarray(results["y"].to_host())[real]}, {"y": outputs["y"][real]})
    for cache in last.values():
        cache[0, :, 8:] = cache[1, :, 7:] = np.nan
    assert_close(caches, last)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_cache_is_written_in_place_through_transposes(target, order, tmp_path):
    shape = [(3, 5, 4)[axis] for axis in order]
    model = parse(
        f"""g (int64[3, 1] rows, float[3, {shape[1]}, {shape[2]}] x, float[3, 5, 4] cache)
            => (float y, float[3, 5, 4] new_cache) {{
            turned = Transpose<perm = {list(order)}>(cache)
            once = ScatterND(turned, rows, x)
            y = ReduceSum<keepdims = 0>(twice)
            twice = ScatterND(once, corner, one)
            new_cache = Transpose<perm = {np.argsort(order).tolist()}>(twice)
        }}""",
        corner=index([1, 2, 0]),
        one=np.ones(1, np.float32),
    )
    pairs, first = {"cache": "new_cache"}, {"cache": floats(3, 5, 4)}
    steps = [
        {"rows": index(*rows), "x": floats(3, *shape[1:], seed=7)}
        for rows in ([[0], [-1], [1]], [[2], [0], [2]])
    ]
    program = ingot.compile(model, target, state=pairs, dump=tmp_path)
    state = program.new_state(first)
    expected, last = fed_its_own_outputs(model, pairs, first, steps)
    assert_streams(program, state, steps, expected)
    assert_close(state.values(), last)
    assert updates_in(tmp_path) == 2


def test_old_rows_that_are_read_afterwards_are_not_overwritten(target, tmp_path):
    model = parse(
        """g (int64[1, 1] row, float[1, 4] x, float[6, 4] sums) => (float[6, 4] y, float[6, 4] new_sums) {
            new_sums = ScatterND(sums, row, x)
            y = Sub(new_sums, sums)
        }"""
    )
    steps = [{"row": index([i % 2]), "x": floats(1, 4, seed=i)} for i in range(4)]
    program = ingot.compile(model, target, state=SUMS, dump=tmp_path)
    assert_streams(program, None, steps, fed_its_own_outputs(model, SUMS, NO_SUMS, steps)[0])
    assert updates_in(tmp_path) == 0


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"nothing": "new_h"}, "'nothing'.*'x', 'h'"),
        ({"h": "nothing"}, "'nothing'.*'y', 'new_h'"),
        ({"h": 1}, "must be a name"),
    ],
)
def test_unknown_names_are_refused(pairs, message):
    with pytest.raises(ingot.OptionError, match=message):
        ingot.compile(recurrent(), "cpu", state=pairs)


def test_misused_states_are_refused():
    program = ingot.compile(growing(), "cpu", state={"past": "present"})
    x = {"x": floats(1, 4)}
    with pytest.raises(ingot.InputError, match=r"'past' is float32\[length, 4\].*first value"):
        program.new_state()
    with pytest.raises(ingot.InputError, match=r"'past'.*first value"):
        program.run(x)
    with pytest.raises(ingot.InputError, match=r"'x'.*the state is 'past'"):
        program.new_state(x)
    with pytest.raises(ingot.InputError, match="axis 1 has size 3, not 4"):
        program.new_state({"past": floats(1, 3)})
    with pytest.raises(ingot.InputError, match="must come from new_state"):
        program.run(x, state={"past": floats(1, 4)})
    with pytest.raises(ingot.InputError, match="another program"):
        program.run(x, state=ingot.compile(ledger(), "cpu", state=SUMS).new_state())


def test_an_output_that_cannot_replace_its_input_is_refused():
    model = parse("g (float[2] a) => (float[4] y) { y = Concat<axis = 0>(a, a) }")
    with pytest.raises(ingot.InputError, match=r"'a' is float32\[2\].*float32\[4\]"):
        ingot.compile(model, "cpu", state={"a": "y"}).run({})


def test_a_fault_leaves_an_input_that_is_replaced_whole(target):
    model = parse(
        "g (float[1, 4] c, int64[1] i) => (float[1, 4] d) { e = Gather(table, i) d = Add(c, e) }",
        table=floats(5, 4),
    )
    c = resident(floats(1, 4), target)
    with pytest.raises(ingot.InputError, match="out of range"):
        ingot.compile(model, target).run({"c": c, "i": index(99)}, out={"d": c})
    assert_close({"c": c}, {"c": floats(1, 4)})


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
def test_a_cache_on_the_host_is_not_rounded_up_to_huge_pages():
    def kibibytes_without_huge_pages():
        mappings = [each.split() for each in Path("/proc/self/smaps").read_text().split("\nSize:")[1:]]
        return sum(int(words[0]) for words in mappings if "nh" in words)

    model = parse("""g (int64[1, 1] row, float[1, 1024] x, float[4096, 1024] sums) => (new_sums) {
        new_sums = ScatterND(sums, row, x) }""")
    program = ingot.compile(model, "cpu", state=SUMS)
    before = kibibytes_without_huge_pages()
    state = program.new_state()
    assert kibibytes_without_huge_pages() - before >= 15 << 10
    del state

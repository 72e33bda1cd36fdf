import numpy as np
import pytest

import ingot
from against_onnxruntime import Pair, floats, parse

EQUAL_BRANCHES = """
g (float[n, 3] x, float[3] w, bool c) => (float[n, 3] y) {
    doubled = Add(x, x)
    chosen = If(c) <then_branch = t () => (float[n, 3] a) { a = Mul(doubled, w) },
                    else_branch = e () => (float[n, 3] b) { b = Identity(x) }>
    y = Sub(chosen, doubled)
}"""


def test_branches_of_one_type_share_a_plan(target):
    pair = Pair(EQUAL_BRANCHES, target)
    for n, c in [(2, True), (5, False), (3, True)]:
        pair.check(x=floats(n, 3), w=floats(3), c=c)
    assert pair.stat("lowerings") == 1


def test_branches_of_different_ranks_get_a_plan_each(target):
    pair = Pair(
        """g (float[2, 3] x) => (y) <float zero = {0}> {
            total = ReduceSum<keepdims = 0>(x)
            c = Greater(total, zero)
            z = If(c) <then_branch = t () => (a) { a = Flatten<axis = 0>(x) },
                       else_branch = e () => (b) { b = Neg(total) }>
            y = Relu(z)
        }""",
        target,
    )
    x = np.abs(floats(2, 3))
    for sign in [1, -1]:
        pair.check(x=sign * x)
    lowerings = pair.stat("lowerings")
    for sign in [1, 1, -1, 1, -1]:
        pair.check(x=sign * x)
    assert (pair.stat("plans"), pair.stat("lowerings")) == (2, lowerings)


def test_a_branch_that_is_not_taken_need_not_suit_the_shapes(target):
    pair = Pair(
        """g (float[n] x, bool c) => (y) <int64[2] square = {2, 2}> {
            y = If(c) <then_branch = t () => (a) { a = Reshape(x, square) },
                       else_branch = e () => (b) { b = Neg(x) }>
        }""",
        target,
    )
    pair.check(x=floats(3), c=False)
    pair.check(x=floats(4), c=True)
    with pytest.raises(ingot.InputError, match=r"Reshape.*'x' is float32\[3\]"):
        pair.program.run({"x": floats(3), "c": np.array(True)})


def test_a_condition_on_a_size_is_settled_by_a_guard(target):
    pair = Pair(
        """g (float[n] x) => (y) <int64 three = {3}> {
            n = Size(x)
            c = Less(n, three)
            y = If(c) <then_branch = t () => (a) { a = Concat<axis = 0>(x, x) },
                       else_branch = e () => (b) { b = Neg(x) }>
        }""",
        target,
    )
    for n in [1, 2, 3, 7, 2]:
        pair.check(x=floats(n))


COUNTED = """
g (float[n] x, int64 trips) => (float[n] y, float[t, n] rows, int64[t] turns) {
    y, rows, turns = Loop(trips, "", x) <body = b (int64 i, bool go, float[n] s)
                                               => (bool more, float[n] next, float[n] row, int64 turn) {
        more = Identity(go)
        f = Cast<to = 1>(i)
        scaled = Mul(x, f)
        next = Add(s, scaled)
        row = Identity(s)
        turn = Identity(i)
    }>
}"""


def test_a_counted_loop_serves_any_count(target):
    pair = Pair(COUNTED, target)
    for n, trips in [(3, 4), (5, 2), (2, 37)]:
        pair.check(x=floats(n), trips=trips)
    assert pair.stat("plans") == 1


@pytest.mark.parametrize("trips", [0, -3])
def test_a_loop_may_take_no_turn(target, trips):
    x = floats(3)
    outputs = ingot.compile(parse(COUNTED), target).run({"x": x, "trips": np.array(trips)})
    np.testing.assert_array_equal(outputs["y"], x)
    assert not np.shares_memory(np.asarray(outputs["y"]), x)
    assert (outputs["rows"].shape, outputs["turns"].shape) == ((0, 3), (0,))


@pytest.mark.parametrize("most", ['""', "few", "many", "given"])
def test_a_while_loop_scans_the_turns_that_it_takes(target, most):
    pair = Pair(
        f"""g (float x, bool start, int64 given) => (float y, float[t] rows)
            <int64 few = {{5}}, int64 many = {{9223372036854775807}},
             float half = {{0.5}}, float one = {{1}}> {{
            y, rows = Loop({most}, start, x) <body = b (int64 i, bool go, float s)
                                                      => (bool more, float next, float row) {{
                next = Mul(s, half)
                more = Greater(next, one)
                row = Neg(next)
            }}>
        }}""",
        target,
    )
    for x, start in [(9, True), (1000, True), (1, True), (9, False), (20, True)]:
        pair.check(x=np.float32(x), start=start, given=6)


def test_a_long_while_loop_stops_on_the_right_turn(target):
    pair = Pair(
        """g (float[12] x, float tolerance) => (float[12] y, int64 steps, float[t] changes)
            <bool yes = {1}, int64 zero = {0}, int64 one = {1}, float half = {0.5}, int64[2] ends = {1, 1},
             int64[1] first = {0}, int64[1] third = {2}, int64[1] near = {10}, int64[1] last = {12},
             int64 cap = {300}> {
            y, steps, changes = Loop(cap, yes, x, zero) <body = b (int64 i, bool go, float[12] u, int64 n)
                    => (bool more, float[12] v, int64 next, float moved) {
                left = Slice(u, first, near)
                right = Slice(u, third, last)
                total = Add(left, right)
                inner = Mul(total, half)
                v = Pad(inner, ends)
                change = Sub(v, u)
                size = Abs(change)
                moved = ReduceMax<keepdims = 0>(size)
                more = Greater(moved, tolerance)
                next = Add(n, one)
            }>
        }""",
        target,
    )
    for tolerance in [10, 1e-2, 1e-4, -1]:
        pair.check(x=np.ones(12, np.float32), tolerance=np.float32(tolerance))


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize("cap", [40, 1000])
def test_a_convergence_test_runs_once_for_many_turns(target, cap):
    pair = Pair(
        f"""g (float[n, 3] x, float[3] goal, float tolerance) => (y, older, count, error, same, errors, rows)
            <bool yes = {{1}}, int32 start = {{5}}, int32 step = {{-3}}, float rate = {{0.9375}},
             int64 cap = {{{cap}}}> {{
            y, older, count, error, same, errors, rows = Loop(cap, yes, x, x, start, tolerance, goal) <
                body = b (int64 i, bool go, s, before, int32 k, float unread, float[3] w)
                      => (bool more, next, kept, int32 k2, float e, float[3] w2, float scanned, row) {{
                next = Mul(s, rate)
                kept = Identity(s)
                k2 = Add(step, k)
                w2 = Identity(w)
                scaled = Mul(next, w)
                row = Transpose(scaled)
                squares = ReduceSumSquare<keepdims = 0>(row)
                turn = Cast<to = 1>(i)
                slack = Mul(turn, tolerance)
                e = Sub(squares, slack)
                scanned = Identity(e)
                more = Greater(e, tolerance)
            }}>
        }}""",
        target,
        replay="off",
    )
    x, goal = np.ones((4, 3), np.float32), np.ones(3, np.float32)
    for turns in [1, 2, 39, 63, 64, 65, 128, 130]:
        tolerance = 1.05 * x.size * 0.9375 ** (2 * turns) / turns
        before = pair.stat("launches")
        pair.check(x=x, goal=goal, tolerance=np.float32(tolerance))
    assert pair.stat("launches") - before < 2 * min(cap, 3 * 64)
    pair.check(x=floats(7, 3), goal=floats(3), tolerance=np.float32(1e-4))


def test_a_branch_in_a_loop_faults_only_where_it_is_taken(target):
    pair = Pair(
        """g (float[5] table, int64 limit) => (float y)
            <bool yes = {1}, float zero = {0}, float end = {15}, int64 cap = {10}> {
            y = Loop(cap, yes, zero) <body = b (int64 i, bool go, float s) => (bool more, float next) {
                c = Less(i, limit)
                next = If(c) <
                    then_branch = t () => (float a) { [lookup] term = Gather(table, i) a = Add(s, term) },
                    else_branch = e () => (float d) { f = Cast<to = 1>(i) d = Add(s, f) }>
                more = Less(next, end)
            }>
        }""",
        target,
    )
    pair.check(table=floats(5), limit=5)
    assert pair.stat("replays") <= 2
    with pytest.raises(ingot.InputError, match="lookup"):
        pair.program.run({"table": floats(5), "limit": np.array(6)})


def test_trip_counts_are_not_capped():
    pair = Pair(
        """g (int64 end) => (int64 y, int64[t] rows) <int64 zero = {0}, int64 one = {1}, bool yes = {1}> {
            y, rows = Loop("", yes, zero) <body = b (int64 i, bool go, int64 s)
                    => (bool more, int64 n, int64 r) {
                n = Add(s, one)
                more = Less(n, end)
                r = Mul(i, i)
            }>
        }""",
        "ref",
    )
    pair.check(end=3000)


def test_state_may_grow(target):
    pair = Pair(
        """g (float[n, 2] x, int64 trips) => (y) <float[2, 2] w = {0.5, -1, 0.25, 1}> {
            grown = Loop(trips, "", x) <body = b (int64 i, bool go, float[?, 2] s)
                    => (bool more, float[?, 2] next) {
                more = Identity(go)
                mean = ReduceMean<axes = [0]>(s)
                row = MatMul(mean, w)
                next = Concat<axis = 0>(s, row)
            }>
            y = Relu(grown)
        }""",
        target,
        opset=17,
    )
    pair.check(x=floats(3, 2), trips=4)
    lowerings = pair.stat("lowerings")
    for n, trips in [(2, 7), (4, 0), (5, 2)]:
        pair.check(x=floats(n, 2), trips=trips)
    assert pair.stat("lowerings") == lowerings


def test_a_loop_may_build_a_sequence_from_slices(target):
    pair = Pair(
        """g (float[n] x, int64 trips) => (seq(float[?]) items, float[?] joined)
            <int64[1] zero = {0}, int64[1] one = {1}> {
            none = SequenceEmpty<dtype = 1>()
            items = Loop(trips, "", none) <body = b (int64 i, bool go, seq(float[?]) s)
                                                  => (bool more, seq(float[?]) next) {
                more = Identity(go)
                end = Add(i, one)
                part = Slice(x, zero, end)
                next = SequenceInsert(s, part)
            }>
            joined = ConcatFromSequence<axis = 0>(items)
        }""",
        target,
    )
    for trips in [3, 1, 3]:
        pair.check(x=floats(5), trips=trips)


def test_nested_loops_and_branches_read_outer_values(target):
    pair = Pair(
        """g (float[3] x, int64 trips) => (float[3] y) <int64 two = {2}, int64 zero = {0}> {
            y = Loop(trips, "", x) <body = outer (int64 i, bool go, float[3] s)
                    => (bool more, float[3] next) {
                more = Identity(go)
                next = Loop(i, "", s) <body = inner (int64 j, bool on, float[3] u)
                        => (bool again, float[3] v) {
                    again = Identity(on)
                    parity = Mod(j, two)
                    even = Equal(parity, zero)
                    v = If(even) <then_branch = t () => (float[3] a) { a = Add(u, x) },
                                  else_branch = e () => (float[3] b) { b = Mul(u, s) }>
                }>
            }>
        }""",
        target,
    )
    for trips in [4, 1]:
        pair.check(x=floats(3) / 2, trips=trips)
    assert pair.stat("lowerings") == 1


def test_a_size_read_inside_nested_loops_takes_both_to_the_host(target):
    pair = Pair(
        """g (float[6] x) => (int64[3] counts) <int64 three = {3}, int64 two = {2}, int64 zero = {0}> {
            counts = Loop(three, "") <body = outer (int64 i, bool go) => (bool more, int64 count) {
                more = Identity(go)
                count = Loop(two, "", zero) <body = inner (int64 j, bool on, int64 n)
                        => (bool again, int64 m) {
                    again = Identity(on)
                    k = Add(i, j)
                    level = Cast<to = 1>(k)
                    above = Greater(x, level)
                    places = NonZero(above)
                    found = Size(places)
                    m = Add(n, found)
                }>
            }>
        }""",
        target,
    )
    pair.check(x=np.array([0.5, 1.5, 2.5, -1, 2.2, 0.1], np.float32))
    pair.check(x=floats(6))


def test_a_scan_output_must_keep_its_shape():
    model = parse(
        """g (float[4] x) => (rows) <int64 three = {3}, int64[1] zero = {0}> {
            rows = Loop(three, "") <body = b (int64 i, bool go) => (bool more, part) {
                more = Identity(go)
                end = Add(i, zero)
                part = Slice(x, zero, end)
            }>
        }"""
    )
    with pytest.raises(
        ingot.InputError, match=r"'part' is float32\[0\] in the first iteration, but float32\[1\]"
    ):
        ingot.compile(model, "ref").run({"x": floats(4)})


def test_a_fault_in_a_body_names_its_node(target):
    model = parse(
        """g (float[3] x, int64 trips) => (float[t] rows) {
            rows = Loop(trips, "") <body = b (int64 i, bool go) => (bool more, float row) {
                more = Identity(go)
                [pick] row = Gather(x, i)
            }>
        }"""
    )
    program = ingot.compile(model, target)
    with pytest.raises(ingot.InputError, match="pick"):
        program.run({"x": floats(3), "trips": np.array(4)})
    np.testing.assert_array_equal(program.run({"x": floats(3), "trips": np.array(3)})["rows"], floats(3))


def test_scan_follows_its_axes_and_directions(target):
    pair = Pair(
        """g (float[2] start, float[2, n] a, float[n, 2] b)
                => (float[2] total, float[2, n] u, float[n, 2] v) {
            total, u, v = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
                scan_input_directions = [0, 1], scan_output_axes = [1, 0], scan_output_directions = [1, 0],
                body = body (float[2] s, float[2] p, float[2] q) => (float[2] next, float[2] r, float[2] t) {
                    r = Mul(p, q)
                    next = Add(s, r)
                    t = Identity(next)
                }>
        }""",
        target,
    )
    for n in [4, 1, 3]:
        pair.check(start=floats(2), a=floats(2, n), b=floats(n, 2))


def test_scan_with_a_read_in_its_body(target):
    pair = Pair(
        """g (float[n, 4] x) => (int64[n] counts) {
            counts = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (int64 count) {
                kept = Relu(row)
                places = NonZero(kept)
                count = Size(places)
            }>
        }""",
        target,
    )
    pair.check(x=floats(5, 4))


def test_scan_of_opset_8_has_a_batch_and_lengths(target):
    pair = Pair(
        """g (int64[2] lengths, float[2, 3] start, float[2, 4, 3] x)
                => (float[2, 3] total, float[2, 4, 3] y) {
            total, y = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
                body = b (float[3] s, float[3] row) => (float[3] next, float[3] out) {
                    next = Add(s, row)
                    out = Neg(next)
                }>
        }""",
        target,
        opset=8,
    )
    pair.check(lengths=np.array([4, 2]), start=floats(2, 3), x=floats(2, 4, 3))


def test_sequence_map_takes_sequences_and_tensors(target):
    pair = Pair(
        """g (seq(float[?]) xs, float[1] w) => (seq(float[?]) ys, seq(int64[1]) shapes) {
            ys, shapes = SequenceMap(xs, w) <body = b (float[?] x, float[1] v) => (float[?] y, int64[1] s) {
                y = Mul(x, v)
                s = Shape(x)
            }>
        }""",
        target,
    )
    pair.check(xs=[floats(2), floats(5)], w=floats(1))
    pair.check(xs=[floats(3)], w=floats(1))


def test_a_request_that_changes_plan_keeps_its_random_numbers(target):
    model = parse(
        """g (float level) => (draw, y) {
            draw = RandomUniform<shape = [1]>()
            c = Less(draw, level)
            y = If(c) <then_branch = t () => (a) { a = Concat<axis = 0>(draw, draw) },
                       else_branch = e () => (b) { b = Neg(draw) }>
        }"""
    )
    changing, settled = ingot.compile(model, target, seed=0), ingot.compile(model, target, seed=0)
    for _ in range(20):
        draw, y = changing.run({"level": np.array(0.3, np.float32)}).values()
        np.testing.assert_array_equal(draw, settled.run({"level": np.array(2, np.float32)})["draw"])
        assert y.shape == (2 if np.asarray(draw)[0] < 0.3 else 1,)
    assert changing.stats()["plans"] == 2


def test_each_turn_draws_its_own_random_numbers(target):
    model = parse(
        """g () => (draws) <int64 trips = {20}> {
            draws = Loop(trips, "") <body = b (int64 i, bool go) => (bool more, float[1] draw) {
                more = Identity(go)
                draw = RandomUniform<shape = [1]>()
            }>
        }"""
    )
    program = ingot.compile(model, target, seed=0)
    assert len(np.unique([np.asarray(program.run({})["draws"]) for _ in range(2)])) == 40


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize("replay", ["straight", "all"])
def test_straight_replay_leaves_loops_out(target, replay):
    pair = Pair(COUNTED, target, replay=replay)
    pair.check(x=floats(3), trips=9)
    assert (pair.stat("replays") > 0) == (replay == "all")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = If(x) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }>",
         r"the condition must be one bool, but is float32\[2\]"),
        ('y = Loop("", "", x) <body = b (i, go) => (more, s) { more = Identity(go) s = Neg(x) }>',
         "its body must have 3 inputs, but has 2"),
        ('y = Loop("", "", x) <body = b (i, go, s) => (more, t) { more = Neg(s) t = Neg(s) }>',
         "the body's first output must be one bool"),
        ("y = Scan(x) <num_scan_inputs = 2, body = b (r) => (s) { s = Neg(r) }>",
         "scans 2 inputs, but has only 1"),
    ],
)  # fmt: skip
def test_malformed_control_flow_is_refused(node, message):
    with pytest.raises(ingot.ModelError, match=message):
        ingot.compile(parse(f"g (float[2] x) => (y) {{ {node} }}"), "ref")

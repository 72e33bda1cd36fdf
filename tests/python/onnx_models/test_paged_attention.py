"""ingot.PagedAttention against attention in NumPy, one token at a time."""

import ml_dtypes
import numpy as np
import pytest

import ingot

PAGES = {"key_pages": "new_key_pages", "value_pages": "new_value_pages"}
FP8 = ml_dtypes.float8_e4m3fn
TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3, ml_dtypes.bfloat16: 3e-2}


def paged_model(dtype, heads, key_heads, size, page_size, sinks=None, cached=None, **attributes):
    builder, cached = ingot.ModelBuilder(), cached or dtype
    names = [
        builder.input("q", dtype, ["tokens", heads, size]),
        *(builder.input(name, cached, ["tokens", key_heads, size]) for name in "kv"),
        *(builder.input(name, cached, ["pages", key_heads, page_size, size]) for name in PAGES),
        builder.input("table", np.int32, ["sequences", "columns"]),
        *(builder.input(name, np.int32, ["tokens"]) for name in ("sequence", "position")),
    ]
    if sinks is not None:
        names.append(builder.constant(sinks))
    outputs = ["y", *PAGES.values()]
    builder.node("ingot.PagedAttention", *names, outputs=outputs, **attributes)
    for name in outputs:
        builder.output(name)
    return builder.build()


def attend(q, keys, values, sinks=None, scale=None, window=0, softcap=0.0):
    """One token's heads, over its sequence so far."""
    q, keys, values = (np.asarray(x, np.float64) for x in (q, keys[-window:], values[-window:]))
    keys, values = (np.repeat(x, len(q) // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("hd,khd->hk", q, keys) * (scale or q.shape[1] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    largest = scores.max(1, keepdims=True)
    weights = np.exp(scores - largest)
    totals = weights.sum(1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None] - largest))
    return np.einsum("hk,khd->hd", weights / totals, values)


CASES = {
    "grouped": (np.float16, 8, 2, 64, 16, {}),
    "window": (np.float32, 3, 3, 20, 4, {"window": 37, "scale": 0.3}),
    "softcap": (ml_dtypes.bfloat16, 6, 2, 128, 32, {"softcap": 2.0, "window": 130}),
    "sinks": (np.float16, 4, 1, 40, 16, {"sinks": np.array([-1, 0, 3, 60], np.float32)}),
    "two_groups": (np.float16, 12, 1, 256, 16, {"window": 100}),
    "many_heads": (np.float32, 140, 1, 8, 16, {"sinks": np.linspace(-2, 4, 140, dtype=np.float32)}),
    "fp8": (ml_dtypes.bfloat16, 7, 1, 128, 16, {"cached": FP8}),
    "fp8_short": (np.float16, 4, 2, 48, 32, {"cached": FP8, "window": 50}),
    "fp8_odd": (np.float32, 2, 1, 20, 16, {"cached": FP8}),
}


def run_steps(target, case, steps, gain=1):
    """The pages are shuffled, and start as NaN. Each step says how many tokens each sequence gains."""
    dtype, heads, key_heads, size, page_size, attributes = case
    model = paged_model(dtype, heads, key_heads, size, page_size, **attributes)
    attributes = dict(attributes)
    cached = attributes.pop("cached", dtype)
    rng = np.random.default_rng(0)
    totals = np.sum(steps, 0)
    table = (
        rng.permutation(len(totals) * (totals.max() // page_size + 1))
        .astype(np.int32)
        .reshape(len(totals), -1)
    )
    program = ingot.compile(model, target, state=PAGES)
    unwritten = np.full((table.size, key_heads, page_size, size), np.nan, cached)
    state = program.new_state(dict.fromkeys(PAGES, unwritten))
    history = [([], []) for _ in table]
    for counts in steps:
        sequences = np.repeat(np.arange(len(table), dtype=np.int32), counts)
        q = (gain * rng.standard_normal((len(sequences), heads, size))).astype(dtype)
        k, v = rng.standard_normal((2, len(sequences), key_heads, size)).astype(cached)
        positions, expected = [], []
        for token, sequence in enumerate(sequences):
            keys, values = history[sequence]
            positions.append(len(keys))
            keys.append(k[token])
            values.append(v[token])
            expected.append(attend(q[token], keys, values, **attributes))
        indices = {"table": table, "sequence": sequences, "position": np.array(positions, np.int32)}
        y = program.run({"q": q, "k": k, "v": v} | indices, state=state)["y"]
        np.testing.assert_allclose(
            np.asarray(y).astype(np.float64), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype]
        )


@pytest.mark.parametrize("case", CASES)
def test_prompts_and_decoding_share_batches_and_pages(target, case):
    long = [[270, 3, 0], [1, 1, 1], [1, 35, 17], [0, 1, 0]]
    run_steps(target, CASES[case], [[5, 0, 1], [1, 1, 1]] if case == "many_heads" else long)


@pytest.mark.parametrize("target", ["cuda", "hip"], indirect=True)
@pytest.mark.parametrize("case", [*(name for name in CASES if name != "many_heads"), "long_heads"])
def test_a_large_step_holds_runs_of_all_lengths(target, case):
    """Hopper has a kernel of its own for these. Runs start and end inside pages and tiles."""
    case = CASES.get(case, (ml_dtypes.bfloat16, 3, 3, 192, 16, {"scale": -0.05}))
    run_steps(target, case, [[1, 2, 419, 1, 1, 30, 75], [1, 131, 257, 1, 3, 0, 129]])


@pytest.mark.parametrize("gain", [2.0**-40, 2.0**40])
def test_an_fp8_cache_takes_queries_outside_float16s_range(target, gain):
    run_steps(
        target, (ml_dtypes.bfloat16, 2, 1, 64, 16, {"cached": FP8, "scale": 0.125 / gain}), [[20], [1]], gain
    )


@pytest.mark.parametrize("cached", [None, FP8])
def test_hoppers_prefill_compiles_without_a_device(tmp_path, cached):
    """The step is the largest that a language model takes, beside a context of a million tokens."""
    shapes = {"tokens": 8192, "pages": 2**16, "sequences": 3, "columns": 2**16}
    model = paged_model(ml_dtypes.bfloat16, 32, 8, 128, 16, cached=cached)
    ingot.compile(model, "cuda:sm_90", shapes=shapes, dump=tmp_path)
    assert any("hopper paged prefill" in file.read_text() for file in tmp_path.rglob("choices*"))


@pytest.mark.parametrize(
    "chip", ["gfx942", *(pytest.param(c, marks=pytest.mark.slow) for c in ("gfx950", "gfx1102", "gfx1201"))]
)
def test_amds_matrix_cores_decode_alike(target, chip):
    if target != "sim":
        pytest.skip("this is for the simulator")
    test_prompts_and_decoding_share_batches_and_pages(f"sim:{chip}", "sinks")
    run_steps(f"sim:{chip}", CASES["fp8_short"], [[20, 1]])


def test_decoding_shares_out_sequences_of_any_lengths(target):
    """One is long enough for a wave to look up its pages twice."""
    lengths = np.array([1, 16, 17, 64, 65, 300, 2, 15000, 129, 5], np.int32)
    rng = np.random.default_rng(1)
    pages = rng.standard_normal((2, 50, 2, 16, 64)).astype(np.float16)
    # Each sequence has a last page of its own, and shares the others.
    table = rng.integers(len(lengths), 50, (len(lengths), 1000), np.int32)
    rows = np.arange(len(lengths), dtype=np.int32)
    table[rows, (lengths - 1) // 16] = rows
    q, k, v = (rng.standard_normal((len(lengths), n, 64)).astype(np.float16) for n in (6, 2, 2))
    inputs = {"q": q, "k": k, "v": v, "table": table, "sequence": rows, "position": lengths - 1}
    program = ingot.compile(paged_model(np.float16, 6, 2, 64, 16), target)
    y = program.run(inputs | dict(zip(PAGES, pages, strict=True)))["y"]
    pages[:, rows, :, (lengths - 1) % 16] = np.stack([k, v], 1)
    for row, length in enumerate(lengths):
        keys, values = pages[:, table[row]].swapaxes(2, 3).reshape(2, -1, 2, 64)[:, :length]
        np.testing.assert_allclose(np.asarray(y)[row], attend(q[row], keys, values), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("window", [0, 700])
def test_decoding_counts_in_spans_where_the_table_has_room_for_too_many_tiles(target, window):
    """The table could hold 2^30 keys for each of 140 lone tokens, so a span is three tiles or more."""
    rng = np.random.default_rng(2)
    positions = np.int32([16000, *range(414, -1, -3)])
    pages = rng.standard_normal((2, 1, 1, 2**14, 64)).astype(np.float16)
    q, k, v = (rng.standard_normal((len(positions), n, 64)).astype(np.float16) for n in (2, 1, 1))
    indices = {"table": np.zeros((1, 2**16), np.int32), "sequence": 0 * positions, "position": positions}
    program = ingot.compile(paged_model(np.float16, 2, 1, 64, 2**14, window=window), target)
    y = program.run({"q": q, "k": k, "v": v} | indices | dict(zip(PAGES, pages, strict=True)))["y"]
    keys, values = pages[:, 0].swapaxes(1, 2)
    keys[positions], values[positions] = k, v
    expected = [
        attend(x, keys[:end], values[:end], window=window) for x, end in zip(q, positions + 1, strict=True)
    ]
    np.testing.assert_allclose(np.asarray(y), expected, atol=2e-3, rtol=2e-3)


def test_a_growing_table_needs_no_other_plan(target):
    program = ingot.compile(paged_model(np.float16, 2, 1, 64, 16), target)
    inputs = {"q": np.ones((2, 2, 64), np.float16)} | dict.fromkeys("kv", np.ones((2, 1, 64), np.float16))
    inputs |= dict.fromkeys(PAGES, np.ones((3, 1, 16, 64), np.float16))
    inputs |= {"sequence": np.int32([0, 1]), "position": np.int32([0, 1])}
    plans = []
    for columns in (16, 2**16):
        y = program.run(inputs | {"table": np.zeros((4, columns), np.int32)})["y"]
        np.testing.assert_allclose(np.asarray(y), 1, atol=1e-3)
        plans.append(program.stats()["plans"])
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    ("name", "value"), [("table", [[0, 2]]), ("sequence", [1]), ("position", [8]), ("position", [-1])]
)
def test_an_index_out_of_range_is_a_fault(target, name, value):
    inputs = {name: np.ones((1, 1, 8), np.float32) for name in "qkv"}
    inputs |= {name: np.ones((2, 1, 4, 8), np.float32) for name in PAGES}
    indices = {"table": [[0, 1]], "sequence": [0], "position": [0]} | {name: value}
    program = ingot.compile(paged_model(np.float32, 1, 1, 8, 4), target)
    with pytest.raises(ingot.InputError, match="out of range"):
        program.run(inputs | {name: np.array(value, np.int32) for name, value in indices.items()})


def test_a_page_size_must_be_a_power_of_two():
    with pytest.raises(ingot.ModelError, match="holds 12 tokens"):
        ingot.compile(
            paged_model(np.float32, 1, 1, 8, 12),
            "cpu",
            shapes={"tokens": 1, "pages": 1, "sequences": 1, "columns": 1},
        )


def test_the_last_token_keeps_a_shared_slot_and_a_fault_takes_back_every_write(target):
    program = ingot.compile(paged_model(np.float32, 1, 1, 8, 4), target, state=PAGES)
    state = program.new_state(dict.fromkeys(PAGES, np.zeros((1, 1, 4, 8), np.float32)))
    tokens = np.arange(1, 5, dtype=np.float32).reshape(4, 1, 1).repeat(8, 2)
    inputs = dict.fromkeys("qkv", tokens) | {"table": np.int32([[0]]), "sequence": np.zeros(4, np.int32)}
    program.run(inputs | {"position": np.int32([0, 1, 1, 0])}, state=state)
    with pytest.raises(ingot.InputError, match="out of range"):
        program.run(inputs | {"position": np.int32([2, 3, 4, 5])}, state=state)
    for pages in state.values().values():
        assert np.asarray(pages)[0, 0, :, 0].tolist() == [4, 3, 0, 0]

"""The caches and states of onnxruntime-genai's decoders, over several steps."""

import numpy as np
import onnxruntime
import pytest

import ingot
from single_nodes import Draw, Fixed, Node, weights

on_targets = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
ANGLES = Draw(0, 0).floats(64, 8)


def run(program, feed):
    return [np.array(tensor.to_host()) for tensor in program.run(feed).values()]


def grouped_attention(capacity, has_counts, **settings):
    def inputs(d):
        parts = [d.floats(d.n, d.m, heads * 16) for heads in (4, 2, 2)]
        caches = [np.zeros((d.n, 2, capacity, 16), np.float32)] * 2
        counts = np.zeros(d.n, np.int32)
        tables = [Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))]
        return [*parts, *caches, counts, np.int32(0), *tables, *([None] * 7 + [counts] if has_counts else [])]

    settings |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    return Node("com.microsoft.GroupQueryAttention", inputs, outputs=3, **settings)


def resident(total, capacity, window):
    batch = capacity - window + 1
    return total - batch * max(-(-(total - capacity) // batch), 0)


@on_targets
@pytest.mark.parametrize(
    ("capacity", "window", "counts"),
    [
        (4, 4, [[3], [1], [1], [6], [1]]),
        (7, 4, [[9], [1], [1], [2], [1], [1], [1]]),
        (6, 4, [[3, 1], [2, 3], [0, 1], [3, 3], [1, 2]]),
        (16, None, [[3, 1], [2, 3], [0, 1], [3, 3]]),
    ],
)
def test_windowed_caches_and_padded_chunks(capacity, window, counts, target):
    batch = len(counts[0])
    settings = {"local_window_size": window, "sliding_window_cache": 1} if window else {}
    node = grouped_attention(capacity, batch > 1, **settings)
    program = ingot.compile(node.model(), target, tune="none")
    session = onnxruntime.InferenceSession(node.model().SerializeToString())
    ours = [np.zeros((batch, 2, capacity, 16), np.float32)] * 2
    theirs = {name: onnxruntime.OrtValue.ortvalue_from_numpy(ours[0].copy()) for name in ("x3", "x4")}
    totals = np.zeros(batch, np.int32)
    for step, real in enumerate(np.array(counts, np.int32)):
        totals += real
        length, draw = 3 if batch > 1 else real[0], Draw(step, 0)
        feed = {f"x{i}": draw.floats(batch, length, heads * 16) for i, heads in enumerate((4, 2, 2))}
        feed |= {"x5": totals - 1, "x6": np.array(max(totals.max(), length), np.int32)}
        feed |= {"x16": real} if batch > 1 else {}
        binding = session.io_binding()
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y0")
        for output, (name, cache) in zip(("y1", "y2"), theirs.items(), strict=True):
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(output, cache)
        session.run_with_iobinding(binding)
        expected, *caches = binding.copy_outputs_to_cpu()
        y, *ours = run(program, feed | dict(zip(theirs, ours, strict=True)))
        for entry, total in enumerate(totals):
            np.testing.assert_allclose(y[entry, : real[entry]], expected[entry, : real[entry]], atol=2e-5)
            rows = resident(total, capacity, window) if window else total
            for actual, cache in zip(ours, caches, strict=True):
                np.testing.assert_allclose(actual[entry, :, :rows], cache[entry, :, :rows], atol=2e-5)


def test_a_cache_shorter_than_its_window_is_refused():
    node = grouped_attention(3, False, local_window_size=4, sliding_window_cache=1)
    with pytest.raises(ingot.Error, match="from 1 to the cache's 3 rows, not 4"):
        ingot.compile(node.model(), "cpu").run(node.feed(1, 2) | {"x6": np.int32(2)})


def convolution(d, window):
    return [d.floats(d.n, 6, d.m), weights(6, 1, 4), None, d.floats(*window, d.n, 6, 3)]


def linear_attention(d, window):
    tokens = [d.floats(d.n, d.m, 8) / 3 for _ in range(3)]
    return [
        *tokens,
        d.floats(*window, d.n, 2, 4, 4),
        -d.between(0, 1, d.n, d.m, 2),
        d.between(0, 1, d.n, d.m, 2),
    ]


@on_targets
@pytest.mark.parametrize(
    ("name", "inputs", "axis", "settings"),
    [
        ("CausalConvWithState", convolution, 2, {}),
        ("LinearAttention", linear_attention, 1, {"q_num_heads": 2, "kv_num_heads": 2}),
    ],
)
def test_a_window_of_states_has_that_of_each_prefix(name, inputs, axis, settings, target):
    plain = Node(f"com.microsoft.{name}", lambda d: inputs(d, ()), outputs=2, **settings)
    node = Node(f"com.microsoft.{name}", lambda d: inputs(d, (3,)), outputs=2, state_window=3, **settings)
    program = ingot.compile(node.model(), target, tune="none")
    for length in (5, 2):
        feed = node.feed(2, length)
        _, states = run(program, feed)
        for state, count in zip(states, range(length - 2, length + 1), strict=True):
            prefix = {key: x[-1] if key == "x3" else x.take(range(count), axis) for key, x in feed.items()}
            np.testing.assert_allclose(
                state, plain.expected(plain.model(), prefix)[1] if count else 0, atol=2e-5
            )

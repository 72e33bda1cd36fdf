"""A long delay and a batch that fills exactly make each test's batches certain."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingot
from server_support import ENDLESS, lookup, mixer, spinner, summer, wait_until
from small_models import assert_layer_output, layer, layer_input, onnxruntime_outputs, parse_model

LONG = 3600
on_each_kind = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)


def together(batcher, requests, **options):
    async def run():
        tasks = [batcher.run_async(request, **options) for request in requests]
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(run())


def assert_each_as_alone(model, requests, results):
    for request, result in zip(requests, results, strict=True):
        for name, expected in onnxruntime_outputs(model, request).items():
            np.testing.assert_allclose(np.asarray(result[name]), expected, rtol=1e-5, atol=1e-5, strict=True)


@on_each_kind
def test_rows_are_joined_and_each_caller_gets_its_own(target):
    program = ingot.compile(layer(), target)
    with ingot.Batcher(
        program, max_batch_size=16, max_queue_delay=LONG, preferred_batch_sizes=[9]
    ) as batcher:
        kept = []
        # On a GPU, 9 rows are padded, and a size that recurs becomes a prepared request.
        for turn in range(12):
            requests = [{"x": layer_input(rows, 10 * turn + rows)[::-1]} for rows in (1, 3, 5)]
            kept += zip(requests, together(batcher, requests), strict=True)
        assert batcher.stats()["batches"] == {9: 12}
    for request, result in kept:
        assert_layer_output(result["y"], request["x"])


@on_each_kind
def test_a_bad_request_fails_alone(target):
    with ingot.Batcher(ingot.compile(lookup(), target), max_batch_size=4, max_queue_delay=LONG) as batcher:
        assert batcher.warmup({"i": np.int64([1])})
        for indices in ([0, 1, 7, 2], [2, 1, 0, 0], [9, 9, 1, -9], [1, 1, 2, 0]):
            for index, result in zip(
                indices, together(batcher, [{"i": np.int64([i])} for i in indices]), strict=True
            ):
                if index in range(3):
                    assert np.asarray(result["y"]).tolist() == [10 + index]
                else:
                    assert isinstance(result, ingot.InputError)
        with pytest.raises(ingot.InputError, match="must be int64"):
            batcher.run({"i": np.float32([1])})


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_threads_get_right_answers_and_warm_means_no_lowering(target):
    program = ingot.compile(layer(), target)
    with ingot.Batcher(program, max_batch_size=8) as batcher, ThreadPoolExecutor(6) as threads:
        assert batcher.warmup({"x": layer_input(1)})
        lowerings = program.stats()["lowerings"]
        inputs = [layer_input(1 + seed % 3, seed) for seed in range(300)]
        for x, result in zip(inputs, threads.map(lambda x: batcher.run({"x": x}), inputs), strict=True):
            assert_layer_output(result["y"], x)
        assert program.stats()["lowerings"] == lowerings
        assert sum(rows * count for rows, count in batcher.stats()["batches"].items()) == 600


@pytest.mark.parametrize(
    "model",
    [
        mixer(),
        parse_model("g (float[batch,4] x) => (y) { m = ReduceMean<axes = [0]>(x) y = Sub(x, m) }"),
        parse_model("g (float[batch,4] x) => (y) { t = Transpose(x) y = MatMul(x, t) }"),
        parse_model("g (float[batch,4] x) => (y) { n = Size(x) f = Cast<to = 1>(n) y = Div(x, f) }"),
        parse_model("g (float[batch,4] x) => (y) { y = NonZero(x) }"),
    ],
)
def test_a_model_that_mixes_rows_is_never_batched_nor_delayed(model):
    with ingot.Batcher(ingot.compile(model, "cpu"), max_queue_delay=LONG) as batcher:
        requests = [{"x": layer_input(2, seed)} for seed in range(4)]
        assert not batcher.warmup(requests[0])
        assert_each_as_alone(model, requests, together(batcher, requests))
        assert batcher.stats()["batches"] == {2: 4}


def test_only_requests_that_agree_in_all_else_are_joined():
    model = parse_model("""g (float[batch,length] x, float scale) => (y, turned, same) {
        y = Mul(x, scale) turned = Transpose(x) same = Neg(scale) }""")
    kinds = [(3, 2), (5, 2), (3, 4)] * 2
    requests = [
        {
            "x": np.random.default_rng(seed).random((1, length), np.float32),
            "scale": np.array(scale, np.float32),
        }
        for seed, (length, scale) in enumerate(kinds)
    ]
    with ingot.Batcher(ingot.compile(model, "cpu"), max_batch_size=2, max_queue_delay=LONG) as batcher:
        assert_each_as_alone(model, requests, together(batcher, requests))
        assert batcher.stats()["batches"] == {2: 3}


def test_large_and_empty_requests_run_alone():
    with ingot.Batcher(ingot.compile(layer(), "cpu"), max_batch_size=4, max_queue_delay=LONG) as batcher:
        for rows in (0, 4, 9):
            assert_layer_output(batcher.run({"x": layer_input(rows)})["y"], layer_input(rows))


def test_the_requests_of_a_state_keep_their_order():
    program = ingot.compile(summer(), "cpu", state={"past": "present"})
    with ingot.Batcher(program, workers=3) as batcher:
        results = together(
            batcher, [{"x": np.float32([[i, 1]])} for i in range(50)], state=program.new_state()
        )
        assert [np.asarray(each["y"])[0].tolist() for each in results] == [
            [i * (i + 1) / 2, i + 1] for i in range(50)
        ]
        batcher.warmup({"x": np.float32([[5, 5]])})
        assert np.asarray(batcher.run({"x": np.float32([[1, 2]])})["y"]).tolist() == [[1, 2]]


def test_a_full_queue_refuses_and_cancelling_stops_the_work():
    async def scenario(batcher):
        def start(n, **options):
            return asyncio.create_task(batcher.run_async({"n": np.array(n)}, **options))

        running = start(ENDLESS)
        await asyncio.sleep(0)
        wait_until(lambda: batcher.stats()["waiting"] == 0)
        with pytest.raises(ingot.OverloadedError, match="has waited"):
            await start(1, timeout=0)
        dropped, patient, extra = start(ENDLESS), start(3), start(1)
        with pytest.raises(ingot.OverloadedError, match="2 requests are waiting"):
            await extra
        dropped.cancel()
        await asyncio.wait([dropped])
        running.cancel()
        assert np.asarray((await patient)["y"]) == 3

    with ingot.Batcher(ingot.compile(spinner(), "cpu"), max_queue_size=2) as batcher:
        asyncio.run(scenario(batcher))
    with pytest.raises(ingot.Error, match="closed"):
        batcher.run({"n": np.array(1)})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_not_a_hang():
    with ingot.Batcher(ingot.compile(layer(), "ref")) as batcher:
        if (child := os.fork()) == 0:
            try:
                batcher.run({"x": layer_input()})
            except ingot.Error:
                batcher.close()
                os._exit(7)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_queue_delay": float("nan")},
        {"workers": 0},
        {"max_queue_size": "9"},
        {"preferred_batch_sizes": [65]},
    ],
)
def test_bad_options(options):
    with pytest.raises(ingot.OptionError):
        ingot.Batcher(ingot.compile(layer(), "ref"), **options)

"""How samples are consumed, and what bad ones are told."""

import _thread
import io
import itertools
import signal
import sys
import time
import weakref

import numpy as np
import pytest

import ingot
from quantizable_models import convolutional, images, normal, run, sequences, transformer
from small_models import onnxruntime_outputs, parse_model, relative_error


def quantize(samples, model=None, target="cpu", **options):
    return ingot.quantize(model or convolutional(), "int8", samples, target=target, **options)


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("count", [1, 9])
def test_equal_data_gives_equal_scales_however_it_comes(count, target):
    def through_one_buffer():
        buffer = np.empty_like(images(1)[0]["x"])
        for sample in images(count):
            buffer[...] = sample["x"]
            yield {"x": buffer}
        buffer[...] = np.nan

    placed = [{"x": ingot.to_device(sample["x"], target)} for sample in images(count)]
    mixed = [pair[number % 2] for number, pair in enumerate(zip(placed, images(count), strict=True))]
    strided = [{"x": np.asfortranarray(sample["x"])} for sample in images(count)]
    expected = quantize(images(count), target=target, max_error=1)
    for samples in (through_one_buffer(), placed, mixed, strided):
        result = quantize(samples, target=target, max_error=1)
        assert (result.report, result.error) == (expected.report, expected.error)


def test_samples_are_let_go_as_they_are_used():
    references = []

    def samples():
        for seed in range(40):
            assert sum(reference() is not None for reference in references) <= 1
            x = normal(seed, 2, 3, 16, 16)
            references.append(weakref.ref(x))
            yield {"x": x}

    result = quantize(samples(), max_error=1)
    assert len(references) == 40
    inputs = images(1)[0]
    assert relative_error(run(result.model, inputs), onnxruntime_outputs(convolutional(), inputs)["y"]) < 0.03


def test_a_late_sample_widens_the_range():
    early = quantize(images(20)).report[0].input_scales[0]
    late = quantize([*images(20), {"x": 10 * images(1)[0]["x"]}]).report[0].input_scales[0]
    assert late > 5 * early


def spoilt(value):
    x = images(1)[0]["x"]
    x[1, 2, 3, 4] = value
    return {"x": x}


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp16"])
@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({}, "input 'x' must be"),
        ({"X": images(1)[0]["x"]}, "no input 'X'; its inputs are 'x'"),
        ({"x": normal(0, 2, 3, 16, 15)}, "input 'x'.*axis 3 has size 15"),
        ({"x": "picture.png"}, "input 'x' is of type str"),
        (spoilt(np.nan), "input 'x' holds NaN"),
        (images(1)[0]["x"], "must be a dict"),
    ],
)
def test_a_bad_sample_is_named(sample, message, precision):
    with pytest.raises(ingot.InputError, match=f"calibration sample 2: .*{message}"):
        ingot.quantize(convolutional(), precision, [*images(2), sample], target="cpu")


def test_a_free_size_that_a_layer_rejects_is_named():
    text = "g (float[n,c,h,w] x) => (float[n,8,h,w] y) { y = Conv (x, k) }"
    samples = [{"x": normal(0, 1, channels, 4, 4)} for channels in (8, 5)]
    with pytest.raises(ingot.InputError, match=r"calibration sample 1: .*\b5\b"):
        quantize(samples, parse_model(text, {"k": normal(1, 8, 8, 1, 1)}))


def test_an_infinity_is_traced_to_its_input():
    with pytest.raises(ingot.InputError, match=r"sample 0: .*not finite.*input 'x' spans .* to inf"):
        quantize([spoilt(np.inf)])


def test_missing_samples_and_idle_options_are_errors():
    with pytest.raises(ingot.InputError, match=r"no samples.*'x'"):
        quantize([])
    with pytest.raises(ingot.InputError, match="int8 needs calibration samples"):
        ingot.compile(convolutional(), "cpu", precision="int8")
    with pytest.raises(ingot.InputError, match="must be an iterable of samples"):
        quantize(images(1)[0])
    with pytest.raises(ingot.OptionError, match="calibration is for int4, int8, fp8 and fp16"):
        ingot.compile(convolutional(), "cpu", calibration=images(1))
    with pytest.raises(ingot.OptionError, match="max_error is -1"):
        quantize(images(1), max_error=-1)
    with pytest.raises(ingot.OptionError, match="max_error, which is not given"):
        quantize(images(1), metric=lambda reference, actual: 0)


def test_a_failure_leaves_the_model_as_it_was():
    model, inputs = ingot.read_onnx(convolutional()), images(1)[0]
    before = run(model, inputs)
    with pytest.raises(ingot.InputError):
        quantize([inputs, spoilt(np.nan)], model)
    quantize([inputs], model)
    np.testing.assert_array_equal(run(model, inputs), before)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(("build", "samples"), [(convolutional, images), (transformer, sequences)])
def test_zeros_calibrate_cleanly(build, samples, precision):
    zeros = {"x": np.zeros_like(samples(1)[0]["x"])}
    result = ingot.quantize(build(), precision, [zeros], target="cpu")
    assert all(
        0 < scale < np.inf for layer in result.report for scale in layer.input_scales + layer.weight_scales
    )
    got = run(result.model, zeros, precision=precision)
    assert relative_error(got, onnxruntime_outputs(build(), zeros)["y"]) < 0.05


def test_an_empty_sample_counts_for_nothing():
    model = parse_model("g (float[n,8] x) => (float[n,8] y) { y = MatMul (x, w) }", {"w": normal(0, 8, 8)})
    full = {"x": normal(1, 5, 8)}
    assert quantize([{"x": normal(1, 0, 8)}, full], model).report == quantize([full], model).report


def test_ctrl_c_stops_an_endless_calibration(request):
    # A shell starts background jobs with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    interrupt = (_thread.interrupt_main() or sample for sample in images(1))
    with pytest.raises(KeyboardInterrupt):
        quantize(itertools.chain(images(1), interrupt, itertools.repeat(images(1)[0])))


def test_the_iterables_own_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        quantize({"x": images(1)[0]["x"] * (1 / divisor)} for divisor in (1, 0))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    quantize(images(3))
    assert ("calibrating: 3" in stream.getvalue()) == is_terminal

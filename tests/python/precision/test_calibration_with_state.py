"""Samples as one stream, against the same model given its state by ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import ingot
from against_onnxruntime import floats
from small_models import relative_error
from streaming_models import fed_its_own_outputs, parse

STATE = {"h": "new_h"}
FIRST = floats(16, 32, seed=7)


def recurrent(*, is_initializer=False):
    return parse(
        f"""g (float[16, 32] x {"" if is_initializer else ", float[16, 32] h"})
            => (float[16, 32] y, float[16, 32] new_h) {{
            [recur] kept = MatMul(h, u)
            new_h = Add(kept, x)
            [head] y = MatMul(new_h, w)
        }}""",
        u=0.97 * np.linalg.qr(floats(32, 32, seed=1))[0],
        w=floats(32, 32, seed=2),
        **({"h": FIRST} if is_initializer else {}),
    )


def steps(count=12):
    return [{"x": floats(16, 32, seed=10 + i)} for i in range(count)]


def with_their_state(requests, h):
    session, samples = onnxruntime.InferenceSession(recurrent().SerializeToString()), []
    for step in requests:
        samples.append(step | {"h": h})
        (h,) = session.run(["new_h"], samples[-1])
    return samples


def errors_of(result):
    return [layer.error for layer in result.report]


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("start", ["zeros", "initializer", "samples"])
def test_a_stream_calibrates_as_its_steps_do(start, precision, target):
    zeros, requests = np.zeros_like(FIRST), steps()
    whole = with_their_state(requests, zeros if start == "zeros" else FIRST)
    if start == "samples":
        whole[6:] = with_their_state(requests[6:], zeros)
        requests[0], requests[6] = whole[0], whole[6]
    # For int4, each layer takes a pass.
    options = {"target": target, "group_size": 16, "memory_limit": 4096 if precision == "int4" else None}
    model = recurrent(is_initializer=start == "initializer")
    result = ingot.quantize(model, precision, requests, state=STATE, **options)
    expected = ingot.quantize(recurrent(), precision, whole, **options)
    assert [layer.precision for layer in result.report] == [precision] * 2
    assert errors_of(result) == pytest.approx(errors_of(expected), rel=0.02)
    for layer, other in zip(result.report, expected.report, strict=True):
        assert layer.input_scales == pytest.approx(other.input_scales, rel=0.02)
    assert [info.name for info in result.model.inputs] == [info.name for info in model.graph.input]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_max_error_counts_what_builds_up_in_the_state(precision, target):
    expected, _ = fed_its_own_outputs(recurrent(), STATE, {"h": FIRST}, steps(20))
    model, options = recurrent(is_initializer=True), {"state": STATE, "target": target}

    def measured(program):
        errors = (
            relative_error(np.asarray(program.run(step)["y"]), outputs["y"])
            for step, outputs in zip(steps(20), expected, strict=True)
        )
        return np.mean(list(errors))

    whole = ingot.quantize(model, precision, steps(20), max_error=1, **options)
    program = ingot.compile(whole.model, precision=precision, tune="none", **options)
    assert whole.error == pytest.approx(measured(program), rel=0.05)

    budget = 0.8 * whole.error
    fitted = ingot.quantize(model, precision, steps(20), max_error=budget, **options)
    assert {layer.name: layer.precision for layer in fitted.report} == {"recur": "float", "head": precision}
    program = ingot.compile(model, precision=precision, calibration=steps(20), max_error=budget, **options)
    assert measured(ingot.load(program.serialize())) <= budget


def test_fp16_finds_a_value_that_overflows_only_late_in_the_stream(target):
    requests = [{"x": np.full((16, 32), 1500, np.float32)}] * 30
    model = parse(
        """g (float[16, 32] x, float[16, 32] h) => (float[16, 32] y) {
            new_h = Add(h, x)
            [head] y = MatMul(new_h, w)
        }""",
        w=floats(32, 32) / 100,
    )
    short, long = (ingot.quantize(model, "fp16", requests[:n], state=STATE, target=target) for n in (5, 30))
    assert short.keep_float == []
    assert "head" in long.keep_float

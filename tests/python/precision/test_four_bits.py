import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ingot
from linalg_support import relative_error
from quantizable_models import matrix, normal
from small_models import onnxruntime_outputs, parse_model

WIDTH = 200
OPTICKS = Path("/usr/share/go/src/testdata/Isaac.Newton-Opticks.txt")


def network(**replaced):
    """Layers that share an input, a Gemm with attributes, and depths that no group divides."""
    text = f"""
    g (float[batch,{WIDTH}] x) => (float[batch,24] y) {{
        [up] a = MatMul (x, w0)
        [gate] b = MatMul (x, w1)
        c = Mul (a, b)
        [down] y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (c, w2, bias)
    }}
    """
    weights = {"w0": matrix(0, WIDTH, 70), "w1": matrix(1, WIDTH, 70), "w2": matrix(2, 70, 24).T.copy()}
    return parse_model(text, {**weights, "bias": normal(3, 24, scale=0.1), **replaced})


def samples(count=3, first=0):
    """Rows near a subspace, in channels of unequal sizes, as a transformer's are."""
    for seed in range(first, first + count):
        rows = normal(seed, 128, 30) @ matrix(9, 30, WIDTH) + normal(seed, 128, WIDTH, scale=0.1)
        yield {"x": rows * np.exp(normal(8, WIDTH, scale=0.5))}


UNSEEN = next(samples(1, first=100))


def error_of(program):
    return relative_error(program.run(UNSEEN)["y"], onnxruntime_outputs(network(), UNSEEN)["y"])


def exported(result, folder):
    result.save(folder / "model.onnx")
    return onnx.load(folder / "model.onnx")


def levels_of(model, name, group_size):
    """The codes, scales and zero points of a layer's weights, each as [inputs, outputs]."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    codes, scales, zeros = (arrays[f"{name}_{part}"] for part in ("codes", "scales", "zeros"))
    codes, zeros = (np.stack([x & 15, x >> 4], -1).reshape(len(x), -1) for x in (codes, zeros))
    scales, zeros = (np.repeat(x, group_size, axis=1) for x in (scales, zeros))
    return (x[:, :WIDTH].T.astype(np.float64) for x in (codes, scales, zeros))


def test_feedback_beats_plain_rounding(target):
    plain = error_of(ingot.compile(network(), target, precision="int4", tune="none"))
    program = ingot.compile(network(), target, precision="int4", calibration=samples(), tune="none")
    assert 0.05 < plain < 0.25
    assert error_of(program) < 0.7 * plain
    if target == "cpu":
        assert sum("uint4 codes" in step.kernel for step in program.profile(UNSEEN)) >= 2


def test_the_codes_are_those_of_gptq_as_published(tmp_path):
    result = ingot.quantize(network(), "int4", samples(), target="cpu", group_size=32)
    codes, scales, zeros = levels_of(exported(result, tmp_path), "up", 32)
    x = np.concatenate([sample["x"] for sample in samples()]).astype(np.float64)
    hessian = x.T @ x
    order = np.argsort(-np.diag(hessian))
    damped = hessian[order][:, order] + 0.01 * np.diag(hessian).mean() * np.eye(WIDTH)
    spread = np.linalg.cholesky(np.linalg.inv(damped)).T
    weights = matrix(0, WIDTH, 70).astype(np.float64)
    rest, expected = weights[order], np.empty_like(codes)
    for step, row in enumerate(order):
        expected[row] = np.clip(np.rint(rest[step] / scales[row] + zeros[row]), 0, 15)
        error = rest[step] - (expected[row] - zeros[row]) * scales[row]
        rest[step:] -= np.outer(spread[step, step:] / spread[step, step], error)
    # A tie that float32 breaks the other way changes the rest of its output channel.
    assert (codes == expected).all(axis=0).mean() > 0.9
    actual = relative_error(x @ ((codes - zeros) * scales), x @ weights)
    assert actual < result.report[0].error < 1.5 * actual


def test_plain_rounding_takes_the_nearest_level(tmp_path):
    result = ingot.quantize(network(), "int4", samples(), target="cpu", plain=True, group_size=64)
    codes, scales, zeros = levels_of(exported(result, tmp_path), "up", 64)
    weights = matrix(0, WIDTH, 70)
    np.testing.assert_allclose(scales[0], np.ptp(weights[:64], axis=0) / 15, rtol=1e-3)
    assert (abs((codes - zeros) * scales - weights) < 0.51 * scales).all()


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("gain", [1e-25, 1e25])
def test_the_size_of_the_weights_changes_neither_levels_nor_report(gain, plain, tmp_path):
    def rounded(gain):
        model = network(w0=gain * matrix(0, WIDTH, 70), w1=matrix(1, WIDTH, 70) / gain)
        result = ingot.quantize(model, "int4", samples(), target="cpu", plain=plain, group_size=64)
        _, scales, _ = levels_of(exported(result, tmp_path), "up", 64)
        return scales.mean() / gain, result.report[0].error

    np.testing.assert_allclose(rounded(gain), rounded(1), rtol=0.01)


def test_samples_of_zeros_leave_the_error_of_the_weights_in_the_report():
    result = ingot.quantize(network(), "int4", [{"x": np.zeros((4, WIDTH), np.float32)}], target="cpu")
    plain = ingot.quantize(network(), "int4", samples(), target="cpu", plain=True)
    assert 0.8 < result.report[0].error / plain.report[0].error <= 1


def test_onnx_runtime_runs_the_exported_file(tmp_path):
    result = ingot.quantize(network(), "int4", samples(), target="cpu", keep_float=["gate"])
    assert [(layer.precision, layer.reason) for layer in result.report] == [
        ("int4", ""),
        ("float", "keep_float names it"),
        ("int4", ""),
    ]
    model = exported(result, tmp_path)
    assert [node.op_type for node in model.graph.node].count("MatMulNBits") == 2
    program = ingot.compile(tmp_path / "model.onnx", "cpu", precision="int4")
    assert relative_error(program.run(UNSEEN)["y"], onnxruntime_outputs(model, UNSEEN)["y"]) < 1e-5


def test_several_passes_over_a_reused_buffer_give_the_same_weights(tmp_path):
    def reusing():
        buffer = np.empty((128, WIDTH), np.float32)
        for sample in samples():
            buffer[:] = sample["x"]
            yield {"x": buffer}

    once = exported(ingot.quantize(network(), "int4", samples(), target="cpu"), tmp_path)
    assert (
        exported(ingot.quantize(network(), "int4", reusing(), target="cpu", memory_limit=1), tmp_path) == once
    )


def test_an_error_budget_returns_layers_to_float():
    whole = ingot.quantize(network(), "int4", samples(8), target="cpu", max_error=1)
    for budget, count in [(0.9 * whole.error, (1, 2)), (1e-6, (0,))]:
        result = ingot.quantize(network(), "int4", samples(8), target="cpu", max_error=budget)
        assert sum(layer.precision == "int4" for layer in result.report) in count
        program = ingot.compile(result.model, "cpu", precision="int4", keep_float=result.keep_float)
        assert error_of(program) < 1.2 * budget


def test_weights_and_inputs_that_are_all_zero():
    zeros = [{"x": np.zeros((4, WIDTH), np.float32)}]
    assert error_of(ingot.compile(network(), "cpu", precision="int4", calibration=zeros)) < 0.25
    model = network(w2=np.zeros((24, 70), np.float32))
    y = ingot.compile(model, "cpu", precision="int4", calibration=samples()).run(UNSEEN)["y"]
    np.testing.assert_array_equal(y, np.broadcast_to(2 * normal(3, 24, scale=0.1), (128, 24)))


def test_bad_weights_samples_and_groups():
    with pytest.raises(ingot.ModelError, match="'gate' cannot be quantized: its weights are not finite"):
        ingot.quantize(network(w1=np.full((WIDTH, 70), np.inf, np.float32)), "int4", target="cpu")
    with pytest.raises(ingot.InputError, match="sample 1: the value 'c' is not finite"):
        ingot.quantize(network(), "int4", [UNSEEN, {"x": UNSEEN["x"] * 1e12}], target="cpu")
    with pytest.raises(ingot.OptionError, match="group_size is 48"):
        ingot.quantize(network(), "int4", target="cpu", group_size=48)


@pytest.mark.slow
def test_gpt2_loses_much_less_than_with_plain_rounding():
    pytest.importorskip("transformers")
    if not OPTICKS.exists():
        pytest.skip(f"{OPTICKS} comes with Debian's golang-src")
    script = Path(__file__).parents[3] / "bench" / "perplexity.py"
    subprocess.run([sys.executable, script, OPTICKS], check=True)

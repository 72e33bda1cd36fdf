"""A norm between GEMMs runs in their epilogues on GPUs, however it is spelt."""

import numpy as np
import pytest

import ingot
from quantizable_models import matrix, normal
from small_models import onnxruntime_outputs, parse_model, relative_error

pytestmark = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)

WEIGHTS = {
    "w_in": matrix(0, 520, 320),
    "w_out": matrix(1, 320, 264),
    "gain": 3 * normal(2, 320),
    "bias": normal(3, 320),
    "epsilon": np.array(1e-5, np.float32),
}
NORMS = {
    "operator": "z = LayerNormalization (h, gain, bias)",
    "spelt out": """
        mean = ReduceMean <axes = [-1]> (h) d = Sub (h, mean) square = Mul (d, d)
        variance = ReduceMean <axes = [-1]> (square) padded = Add (variance, epsilon) root = Sqrt (padded)
        unit = Div (d, root) scaled = Mul (unit, gain) z = Add (scaled, bias)
    """,
}
X = normal(4, 80, 520)


def model_of(norm, weights=WEIGHTS):
    body = f"h = MatMul (x, w_in) {NORMS[norm]} y = MatMul (z, w_out)"
    used = {name: value for name, value in weights.items() if name in body}
    return parse_model(f"g (float[80,520] x) => (float[80,264] y) {{ {body} }}", used, opset=17)


def error_of(program, model, x):
    return relative_error(program.run({"x": x})["y"].to_host(), onnxruntime_outputs(model, {"x": x})["y"])


def has_a_pass(program):
    return any(step.kernel.startswith("rows float16[80, 320]") for step in program.profile({"x": X}))


@pytest.mark.parametrize("norm", NORMS)
def test_the_norm_has_no_pass(norm, target):
    program = ingot.compile(model_of(norm), target, precision="fp16", tune="none")
    assert not has_a_pass(program)
    assert error_of(program, model_of(norm), X) < 1e-3


def test_new_weights_reach_the_folded_terms(target):
    program = ingot.compile(model_of("operator"), target, precision="fp16", tune="none")
    compiled = program.stats()["kernels_compiled"]
    changes = {"w_out": matrix(5, 320, 264), "gain": normal(6, 320) / 7, "bias": normal(7, 320)}
    program.update_weights(changes)
    assert error_of(program, model_of("operator", WEIGHTS | changes), X) < 1e-3
    assert program.stats()["kernels_compiled"] == compiled


def test_an_overflow_before_the_norm_is_caught(target):
    model = model_of("operator")
    program = ingot.compile(model, target, precision="fp16", tune="none")
    assert error_of(program, model, 30000 * np.sign(X)) < 1e-3

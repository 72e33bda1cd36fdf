"""State that a model or a saved program names, and the hosts that cannot keep it."""

import numpy as np
import pytest

import ingot
from against_onnxruntime import floats
from ingot import migraphx
from streaming_models import assert_close, parse


def summing(*assignments):
    b = ingot.ModelBuilder(opset=21)
    b.node("Add", b.input("x", np.float32, [2]), b.weight("total", np.ones(2, np.float32)), outputs=["y"])
    b.output("y")
    for number, operands in enumerate(assignments or [("total", "y")]):
        b.node("ingot.Assign", *operands, outputs=[f"next{number}"])
    return b.build()


def test_assign_makes_state(target):
    program = ingot.compile(summing(), target)
    for expected in (2, 3):
        assert_close(program.run({"x": np.ones(2, np.float32)}), {"y": [expected] * 2})


@pytest.mark.parametrize(
    ("assignments", "state", "message"),
    [
        ([("y", "x")], None, "'y', which is neither an input nor an initializer"),
        ([("total",)], None, "must have two inputs and one output"),
        ([("total", "y"), ("total", "x")], None, "assigns 'total' both 'next0' and 'next1'"),
        ([("total", "y")], {"total": "x"}, "but the model assigns it 'next0'"),
    ],
)
def test_a_bad_assignment_is_refused(assignments, state, message):
    with pytest.raises(ingot.Error, match=message):
        ingot.compile(summing(*assignments), "ref", state=state)


def test_saving_keeps_the_state_that_no_output_needs(target):
    """Nor is a first value folded, as the weight behind a QuantizeLinear is."""
    model = parse(
        """g (float[16, 16] x) => (float[16, 16] y, float[16, 16] other) {
            codes = QuantizeLinear(last, scale)
            y = DequantizeLinear(codes, scale)
            other = Neg(x)
            doubled = Add(x, x)
        }""",
        last=np.full((16, 16), 3, np.float32),
        unread=floats(16, 16),
        scale=np.array(1, np.float32),
    )
    program = ingot.compile(model, target, state={"last": "doubled", "unread": "other"}, outputs=["y"])
    loaded, ones = ingot.load(program.serialize()), np.ones((16, 16), np.float32)
    state = loaded.new_state()
    assert_close(state.values(), {"last": 3 * ones, "unread": floats(16, 16)})
    for expected in (3, 2):
        assert_close(loaded.run({"x": ones}, state=state), {"y": expected * ones})
    assert_close(state.values(), {"last": 2 * ones, "unread": -ones})


def test_migraphx_refuses_state(tmp_path):
    ingot.compile(summing(), "cpu").save(tmp_path / "saved")
    with pytest.raises(ingot.UnsupportedError, match="has state"):
        migraphx.load(tmp_path / "saved")


def test_ray_refuses_state():
    pytest.importorskip("ray")
    from ingot.ray import map_batches

    with pytest.raises(ingot.UnsupportedError, match="has state"):
        map_batches(None, ingot.compile(summing(), "cpu"))

"""Weights that a session of ONNX Runtime replaces."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses

from onnxruntime_support import (
    SPLIT_CASES,
    assert_agrees,
    device_of,
    on_gpus,
    place_of,
    product,
    session_of,
    split_model,
    with_machine_learning,
)
from small_models import (
    layer_input,
    parse_model,
)


def values_of(**arrays):
    """The caller must keep them for as long as a session uses them."""
    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in arrays.items()}


def with_weights(model, **arrays):
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(onnx.numpy_helper.from_array(arrays[tensor.name], tensor.name))
    return model


def loop_of_products():
    text = """g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {2}> {
        y = Loop (turns, "", x) <body = body (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] next) {
            on = Identity (go)
            next = MatMul (v, w)
        }>
    }"""
    return parse_model(text, {"w": layer_input(4, seed=3)})


def split_loop():
    return with_machine_learning(SPLIT_CASES["inside a loop"])


def loop_with_its_own_weight():
    return parse_model("""g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {2}> {
        y = Loop (turns, "", x) <body = body (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] next) {
            on = Identity (go)
            next = If (go) <then_branch = a () => (float[?,4] p) <float k = {2}> { p = Mul (v, k) },
                            else_branch = b () => (float[?,4] q) { q = Neg (v) }>
        }>
    }""")


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("make", [product, split_model, loop_of_products, split_loop])
def test_a_weight_of_the_session_replaces_the_models(target, make, drops):
    name, array = ("k", np.array(-3, np.float32)) if make is split_loop else ("w", layer_input(4, seed=4))
    weights, options = values_of(**{name: array}), {"target": target, "drop_initializers": drops}
    session = session_of(make(), options, falls_back=make in (split_model, split_loop), weights=weights)
    for batch in (5, 2):
        assert_agrees(session, with_weights(make(), **{name: array}), {"x": layer_input(batch)})
        array *= -0.5


def test_a_weight_that_starts_as_the_models_can_be_updated(target):
    weights = values_of(w=layer_input(4, seed=3))
    session = session_of(product(), {"target": target}, weights=weights)
    for seed in (3, 4, 5):
        w = layer_input(4, seed)
        weights["w"].update_inplace(w)
        assert_agrees(session, with_weights(product(), w=w), {"x": layer_input()})


def test_a_weight_inside_a_body_can_be_replaced(target):
    model, x, weights = loop_with_its_own_weight(), layer_input(), values_of(k=np.array(-3, np.float32))
    assert_agrees(session_of(model, {"target": target}), model, {"x": x})
    session = session_of(model, {"target": target}, falls_back=True, weights=weights)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x * 9, rtol=1e-6)


@on_gpus
def test_with_device_io_a_weight_on_the_host_is_an_error(target):
    weights = values_of(w=layer_input(4, seed=4))
    session = session_of(product(), {"target": target, "device_io": True}, weights=weights)
    for _ in range(2):
        with pytest.raises(statuses.InvalidArgument, match=r"replaces 'w'.*on the GPU"):
            session.run(None, {"x": layer_input()})


@on_gpus
def test_with_device_io_a_weight_of_the_session_lies_on_the_gpu(target):
    options, w = {"target": target, "device_io": True}, layer_input(4, seed=4)
    plain = session_of(product(), options)
    assert_agrees(plain, product(), {"x": layer_input()})
    # add_initializer takes only a value that does not own its memory, and a binding can make one.
    owner, binding = onnxruntime.OrtValue.ortvalue_from_numpy(w, **place_of(target)), plain.io_binding()
    binding._iobinding.bind_output("y", device_of(target), np.float32, w.shape, owner.data_ptr())
    weights = {"w": binding.get_outputs()[0]}
    session = session_of(product(), options, weights=weights)
    assert_agrees(session, with_weights(product(), w=w), {"x": layer_input()})


def test_one_cached_program_serves_every_value_of_a_weight(tmp_path):
    options, inputs = {"target": "cpu", "cache_dir": tmp_path}, {"x": layer_input()}
    for seed in (4, 5):
        w = layer_input(4, seed)
        weights = values_of(w=w)
        assert_agrees(session_of(product(), options, weights=weights), with_weights(product(), w=w), inputs)
        assert len(list(tmp_path.iterdir())) == 1
    for drops in (False, True):
        assert_agrees(session_of(product(), options | {"drop_initializers": drops}), product(), inputs)
    assert len(list(tmp_path.iterdir())) == 2


def write_context(model, path, weights=None):
    config = {"ep.context_enable": "1", "ep.context_file_path": str(path)}
    return session_of(model, {"target": "cpu"}, config=config, weights=weights)


@pytest.mark.parametrize(
    ("make", "name", "has_notes"),
    [(product, "w", True), (product, "w", False), (loop_with_its_own_weight, "k", True)],
)
def test_a_weight_that_is_compiled_into_a_context_model_cannot_be_replaced(make, name, has_notes, tmp_path):
    path = tmp_path / "context.onnx"
    write_context(make(), path)
    written = onnx.load(path)
    assert not written.graph.initializer
    if not has_notes:
        attributes = written.graph.node[0].attribute
        attributes.remove(next(each for each in attributes if each.name == "notes"))
        onnx.save(written, path)
    assert_agrees(session_of(path, {"target": "cpu"}), make(), {"x": layer_input()})
    weights = values_of(**{name: layer_input(4)})
    with pytest.raises((statuses.InvalidArgument, statuses.Fail), match=f"cannot replace '{name}'"):
        session_of(path, {"target": "cpu"}, weights=weights)


def test_a_context_model_takes_the_weights_that_its_session_replaced(tmp_path):
    path, w, inputs = tmp_path / "context.onnx", layer_input(4, seed=4), {"x": layer_input()}
    weights = values_of(w=w)
    assert_agrees(write_context(product(), path, weights), with_weights(product(), w=w), inputs)
    assert [each.name for each in onnx.load(path).graph.initializer] == ["w"]
    w *= 2
    assert_agrees(session_of(path, {"target": "cpu"}, weights=weights), with_weights(product(), w=w), inputs)
    with pytest.raises((statuses.InvalidArgument, statuses.Fail), match="session that replaced 'w'"):
        session_of(path, {"target": "cpu"})

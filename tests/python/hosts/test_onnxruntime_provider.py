"""Ingot as a plugin of ONNX Runtime, against that runtime's own CPU provider."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses

from field_cases import CASES
from onnxruntime_support import SPLIT_CASES, assert_agrees, session_of, split_model, with_machine_learning
from small_models import (
    assert_layer_output,
    layer,
    layer_input,
    parse_model,
)

but_the_simulator = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


@but_the_simulator
@pytest.mark.parametrize("name", CASES)
def test_field_cases(name, target, tmp_path):
    case, path = CASES[name](), tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=case.has_external_data, size_threshold=0)
    session = session_of(path, {"target": target, "precision": case.precision})
    for _ in range(2):
        assert_agrees(session, path, case.inputs, case.rtol, case.atol)


@pytest.mark.parametrize("device_io", [False, True])
def test_a_model_is_split_around_a_node_that_ingot_lacks(target, device_io, tmp_path):
    options = {"target": target, "device_io": device_io, "dump": tmp_path}
    assert_agrees(session_of(split_model(), options, falls_back=True), split_model(), {"x": layer_input()})
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(statuses.Fail, match="fallback to CPU EP has been explicitly disabled"):
        session_of(split_model(), options)


@pytest.mark.parametrize("name", SPLIT_CASES)
def test_awkward_splits(name, tmp_path):
    model = with_machine_learning(SPLIT_CASES[name])
    assert_agrees(
        session_of(model, {"target": "cpu", "dump": tmp_path}, falls_back=True), model, {"x": layer_input()}
    )
    assert len(list(tmp_path.iterdir())) >= 2


def test_stale_shapes_at_a_split_are_only_hints(target):
    model = split_model()
    for name in ("middle", "side"):
        model.graph.value_info.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4])
        )
    session = session_of(model, {"target": target}, falls_back=True)
    for batch in (1, 3, 5, 1):
        assert_agrees(session, split_model(), {"x": layer_input(batch)})


def test_a_fixed_symbol_binds_only_the_models_inputs():
    model = with_machine_learning("""
        g (float[n,4] x) => (float[?,4] y) <float[n,4] middle> {
            twice = Concat <axis = 0> (x, x)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (twice)
            y = Concat <axis = 0> (middle, x)
        }""")
    session = session_of(model, {"target": "cpu", "shapes": {"n": 5}}, falls_back=True)
    assert_agrees(session, model, {"x": layer_input(5)})


def test_random_nodes_on_both_sides_of_a_split_draw_their_own_numbers():
    model = with_machine_learning("""
        g (float[n] x) => (float[n] first, float[n] second) {
            first = RandomNormalLike (x)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (first)
            second = RandomNormalLike (middle)
        }""")
    session = session_of(model, {"target": "cpu", "seed": 0}, falls_back=True)
    first, second = session.run(None, {"x": np.zeros(10_000, np.float32)})
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_sessions_that_share_a_cached_program_repeat_random_numbers_only_with_a_seed(tmp_path):
    model = parse_model("g (float[8] x) => (float[8] y) { y = RandomNormalLike (x) }")

    def draw(**options):
        session = session_of(model, {"target": "cpu", "cache_dir": tmp_path} | options)
        return session.run(None, {"x": np.zeros(8, np.float32)})[0].tolist()

    assert draw() != draw()
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)


@pytest.mark.parametrize(
    ("kind", "codes"), [("INT4", [-8, 7, 1, -2, 3]), ("INT2", [-2, 1, 0, -1, 1]), ("UINT2", [3, 1, 0, 2, 3])]
)
def test_packed_weights(kind, codes):
    text = """g (float[5] x) => (float[5] y) <float step = {0.5}> {
        w = DequantizeLinear (codes, step)
        y = Mul (x, w)
    }"""
    model = parse_model(text, opset=25)
    model.graph.initializer.append(
        onnx.helper.make_tensor("codes", getattr(onnx.TensorProto, kind), [5], codes)
    )
    (y,) = session_of(model, {"target": "cpu"}).run(None, {"x": np.full(5, 2, np.float32)})
    assert y.tolist() == codes


def test_threads_share_a_session():
    session = session_of(layer(), {"target": "cpu"})

    def request(number):
        x = layer_input(1 + number % 7, number)
        assert_layer_output(session.run(None, {"x": x})[0], x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(request, range(100)))

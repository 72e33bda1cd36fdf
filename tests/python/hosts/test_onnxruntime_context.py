"""EPContext models, and the provider's cache of programs."""

import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses
from packaging.version import Version

import ingot
from onnxruntime_support import assert_agrees, session_of, split_model, with_machine_learning
from small_models import (
    assert_layer_output,
    layer,
    layer_input,
)


@pytest.mark.parametrize("embeds", ["0", "1"])
def test_a_context_model_needs_no_source(embeds, tmp_path):
    path = tmp_path / "made" / "context.onnx"
    path.parent.mkdir()
    config = {"ep.context_enable": "1", "ep.context_file_path": str(path), "ep.context_embed_mode": embeds}
    session_of(split_model(), {"target": "cpu"}, falls_back=True, config=config)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["EPContext", "Scaler", "EPContext"]
    assert len(list(path.parent.glob("*.ingot"))) == (2 if embeds == "0" else 0)
    path = path.parent.rename(tmp_path / "moved") / path.name
    assert_agrees(session_of(path, {"target": "cpu"}, falls_back=True), split_model(), {"x": layer_input()})


CONTEXT_CASES = {
    "a weight that is an input too": "g (float[n,4] x, float[4,4] w) => (float[n,4] y) { y = MatMul (x, w) }",
    "an input that is folded on loading": """
        g (float[n,4] x) => (float[n,4] y) {
            words = Cast <to = 8> (w)
            v = Cast <to = 1> (words)
            y = MatMul (x, v)
        }""",
    "inputs that are merged on loading": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            words = Cast <to = 8> (v)
            a = Cast <to = 1> (words)
            b = Cast <to = 1> (words)
            y = Mul (a, b)
        }""",
    "a weight in a branch that Ingot has part of": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            top = ReduceMax <keepdims = 0> (v)
            low = ReduceMin <keepdims = 0> (v)
            varies = Greater (top, low)
            y = If (varies) <then_branch = a () => (float[n,4] scaled) <float[4] k = {1, 2, 3, 4}> {
                product = Mul (v, k)
                scaled = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (product)
            }, else_branch = b () => (float[n,4] sine) { sine = Sin (x) }>
        }""",
    "a node that nothing reads": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (v)
            unread = Sin (y)
        }""",
}


@pytest.mark.parametrize("name", CONTEXT_CASES)
def test_awkward_context_models(name):
    if "branch" in name and Version(onnxruntime.__version__) < Version("1.31"):
        pytest.skip("before 1.31, ONNX Runtime loses the type of a value that only a branch reads")
    model = with_machine_learning(CONTEXT_CASES[name], {"w": layer_input(4, seed=3)})
    settings = onnxruntime.SessionOptions()
    ingot.ort.add_provider(settings, {"target": "cpu"})
    compiler = onnxruntime.ModelCompiler(
        settings, model.SerializeToString(), embed_compiled_data_into_model=True
    )
    written = compiler.compile_to_bytes()
    assert "EPContext" in [node.op_type for node in onnx.load_from_string(written).graph.node]
    assert_agrees(session_of(written, {"target": "cpu"}, falls_back=True), model, {"x": layer_input()})


@pytest.mark.parametrize(
    ("name", "message"), [("../other.ingot", "not in the model's folder"), (None, "damaged|truncated")]
)
def test_a_bad_context_is_an_error(name, message, tmp_path):
    path = tmp_path / "context.onnx"
    session_of(
        layer(), {"target": "cpu"}, config={"ep.context_enable": "1", "ep.context_file_path": str(path)}
    )
    model = onnx.load(path)
    (reference,) = (each for each in model.graph.node[0].attribute if each.name == "ep_cache_context")
    saved = tmp_path / reference.s.decode()
    saved.write_bytes(saved.read_bytes()[:-9])
    reference.s = name.encode() if name else reference.s
    onnx.save(model, path)
    with pytest.raises((statuses.InvalidGraph, statuses.Fail), match=message):
        session_of(path, {"target": "cpu"})


def test_the_cache_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", str(tmp_path))

    def request(**options):
        assert_layer_output(
            session_of(layer(), {"target": "cpu"} | options).run(None, {"x": layer_input()})[0], layer_input()
        )
        return {file.name: file.stat().st_ino for file in tmp_path.iterdir()}

    first = request()
    assert len(first) == 1
    assert request() == first
    assert request(force_recompile=True) != first
    (tmp_path / next(iter(first))).write_bytes(b"damaged")
    assert len(request()) == 1
    assert "compiling again" in capfd.readouterr().err
    assert len(request(migraphx_exhaustive_tune=True)) == 2

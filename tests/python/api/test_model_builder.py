"""ingot.ModelBuilder, against ONNX Runtime and NumPy."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from ingot import _core
from manual import classifier, images
from small_models import onnxruntime_outputs

X = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)


def assert_agrees_with_onnxruntime(model, inputs, target):
    expected = onnxruntime_outputs(onnx.load_from_string(_core.encode_onnx(model, "")[0]), inputs)
    outputs = ingot.compile(model, target).run(inputs)
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        assert outputs[name].dtype == value.dtype
        np.testing.assert_allclose(outputs[name], value, rtol=1e-5, atol=1e-6)
    return expected


def test_attributes_of_every_kind(target):
    b = ingot.ModelBuilder(opset=21)
    x = b.input("x", np.float32, ["batch", 3, None, np.int64(4)])
    b.output("integers", b.node("Transpose", x, perm=(0, np.int32(2), 3, 1)))
    b.output("range", b.node("Transpose", x, perm=range(3, -1, -1)))
    b.output("float", b.node("LeakyRelu", x, alpha=np.float32(0.25)))
    b.output("boolean", b.node("ArgMax", x, axis=1, keepdims=False, select_last_index=None))
    b.output("string", b.node("Pad", x, b.integers([0, 0, 1, 0, 0, 0, 0, 2]), mode="edge"))
    b.output("type", b.node("Cast", x, to=np.float16))
    b.output("floats", b.node("Constant", value_floats=[1, 2.5]))
    b.output("tensor", b.node("ConstantOfShape", b.integers([2]), value=np.int32([7])))
    weights, steps = b.constant(X[:1, 0, :2]), b.constant(X[0])
    recurrence = b.constant(X[1, :1, :2, :2])
    _, last = b.node(
        "RNN", steps, weights, recurrence, outputs=[None, "strings"], hidden_size=2, activations=["Relu"]
    )
    b.output(last)
    empty = b.node("Optional", type=ingot.ValueInfo("", np.dtype("float32"), (1,)))
    b.output("declared", b.node("OptionalHasElement", empty))
    model = b.build()
    assert model.inputs == [ingot.ValueInfo("x", np.dtype("float32"), ("batch", 3, None, 4))]
    expected = assert_agrees_with_onnxruntime(model, {"x": X}, target)
    np.testing.assert_array_equal(expected["float"], np.maximum(X, X / 4))
    assert expected["floats"].tolist() == [1, 2.5]
    assert expected["type"].dtype == np.float16
    assert expected["boolean"].shape == (2, 4, 4)


def test_several_outputs_other_domains_and_absent_inputs(target):
    b = ingot.ModelBuilder(opset=18)
    left, right = b.node("Split", b.input("x", "float32", X.shape), outputs=2, axis=-1, num_outputs=2)
    b.output("gelu", b.node("com.microsoft.Gelu", left), "float32", [2, 3, 4, 2])
    b.output("clipped", b.node("Clip", right, None, b.scalar(0.5, "float32")))
    expected = assert_agrees_with_onnxruntime(b.build(), {"x": X}, target)
    np.testing.assert_array_equal(expected["clipped"], np.minimum(X[..., 2:], 0.5))


def test_subgraphs_read_the_values_around_them(target):
    b = ingot.ModelBuilder(opset=21)
    x = b.input("x", "float32", X.shape)

    def body():
        iteration, again = b.input("iteration", "int64", []), b.input("again", "bool", [])
        total = b.input("total", "float32", X.shape)
        adding = b.subgraph(lambda: b.output(b.node("Add", total, x)))
        keeping = b.subgraph(lambda: b.output(total))
        is_early = b.node("Less", iteration, b.scalar(3, "int64"))
        b.output(again, dtype="bool", shape=[])
        b.output(b.node("If", is_early, then_branch=adding, else_branch=keeping))

    b.output("total", b.node("Loop", b.input("count", "int64", []), None, x, body=b.subgraph(body)))
    model = b.build()
    for count, multiple in [(2, 3), (5, 4)]:
        expected = assert_agrees_with_onnxruntime(model, {"x": X, "count": np.array(count)}, target)
        np.testing.assert_allclose(expected["total"], multiple * X, rtol=1e-6)


def test_appending_leaves_the_first_model_as_it_was(target):
    first = ingot.read_onnx(classifier())
    b = ingot.ModelBuilder(first, opset=18)
    assert b.fresh("lm_head") != "lm_head"
    b.output("best", b.node("ReduceMax", "logits", b.integers([1]), name="a"))
    expected = assert_agrees_with_onnxruntime(b.build(), {"image": images()[0]}, target)
    assert expected["best"] == expected["logits"].max()
    assert [each.name for each in first.outputs] == ["logits"]


def test_a_sequence_is_declared_by_a_value_info():
    b = ingot.ModelBuilder()
    parts = b.input(ingot.ValueInfo("parts", np.dtype("float32"), None, is_sequence=True))
    b.output("whole", b.node("ConcatFromSequence", parts, axis=0))
    whole = ingot.compile(b.build(), "ref").run({"parts": [X, X]})["whole"]
    np.testing.assert_array_equal(whole, np.concatenate([X, X]))


def test_a_weight_is_copied_at_once_and_let_go():
    array = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16).T
    expected, references = array.copy(), sys.getrefcount(array)
    b = ingot.ModelBuilder()
    b.output(b.weight("w", array))
    array[:] = 0
    assert sys.getrefcount(array) == references
    np.testing.assert_array_equal(np.asarray(ingot.compile(b.build(), "ref").run({})["w"]), expected)


def read_from_a_closed_subgraph(b):
    b.subgraph(lambda: b.node("Neg", "x", outputs=["inner"]))
    b.node("Abs", "inner")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b: b.node("Add", "x", "z", name="sum"), "node 'sum' reads 'z', which is not defined"),
        (lambda b: b.output("y", "z"), "output 'y' reads 'z'"),
        (read_from_a_closed_subgraph, "reads 'inner'"),
        (lambda b: b.subgraph(lambda: b.input("x")), "input 'x' has the name of an earlier value"),
        (lambda b: b.weight("x", X), "weight 'x' has the name of an earlier value"),
        (lambda b: b.node("Neg", "x", outputs=["x"]), "defines 'x'"),
        (lambda b: b.output("x"), "already has an output 'x'"),
        (lambda b: b.input(""), "needs a name"),
        (lambda b: b.input("z", "float32", [-1]), "size -1"),
        (lambda b: b.input("z", "float32", [1.5]), "an axis of 'z' is 1.5"),
        (lambda b: b.input("z", "float32", 3), "the shape of 'z' is 3"),
        (lambda b: b.input("z", "complex64"), "the type of 'z' is 'complex64'"),
        (lambda b: b.node("", "x"), "has no operator"),
        (lambda b: b.node("Neg", "x", outputs=0), "has no outputs"),
        (lambda b: b.node("Neg", "x", outputs="y"), "`outputs` of Neg is 'y'"),
        (lambda b: b.node("Add", "x", 1), "an input of Add is 1"),
        (lambda b: b.node("Softmax", "x", axis=2**63), "'axis' of Softmax .* int64"),
        (lambda b: b.node("Transpose", "x", perm=[0, "a"]), "list of numbers or of strings"),
        (lambda b: b.node("Transpose", "x", perm={}), "attribute 'perm' is of type dict"),
        (lambda b: b.weight("w", "text"), "weight 'w'"),
        (lambda b: b.import_domain("", 3), "the opset that the builder is made with"),
        (lambda b: b.subgraph(b.build), "build cannot be called inside a subgraph"),
        (lambda b: ingot.ModelBuilder(opset=0), "the opset is 0"),
    ],
)
def test_misuse_is_named_and_leaves_the_builder_usable(misuse, message):
    b = ingot.ModelBuilder()
    b.output(b.input("x", "float32", X.shape))
    with pytest.raises(ingot.ModelError, match=message):
        misuse(b)
    b.output("y", b.node("Neg", "x"))
    np.testing.assert_array_equal(ingot.compile(b.build(), "ref").run({"x": X})["y"], -X)
    with pytest.raises(ingot.ModelError, match="handed its model over"):
        b.node("Neg", "x")

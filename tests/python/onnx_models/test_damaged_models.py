"""Whatever is wrong with a model, it either runs or is refused as the user's mistake."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

import ingot
import test_microsoft_operators
import test_operators
from onnx_cases import load_cases

ODD_NUMBERS = [0, 1, -1, 2, 3, -3, 7, 2**62, -(2**63), 2**63 - 1]
ODD_TYPES = [np.float32, np.float16, np.int64, np.uint8, np.bool_]


def initializers_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def single_nodes():
    """Pairs of a model of one node and its inputs, the node's initializers among them."""
    for case in load_cases():
        model = onnx.load_from_string(case.model)
        inputs = case.data_sets[0][0]
        if (
            case.in_scope
            and len(model.graph.node) == 1
            and all(hasattr(x, "shape") and x.size < 2000 for x in inputs)
        ):
            held = initializers_of(model)
            names = [info.name for info in model.graph.input if info.name not in held]
            yield model, held | dict(zip(names, map(np.asarray, inputs), strict=True))
    for node in test_operators.ALL + test_microsoft_operators.ALL:
        model = node.model()
        held = initializers_of(model)
        yield model, {**held, **node.feed(2, 7)}


def damaged_array(rng, x):
    axis = rng.integers(max(x.ndim, 1))
    match rng.integers(6):
        case 0:
            return x[..., None]
        case 1 if x.size:
            return x.take(0, axis)
        case 2 if x.ndim:
            return x.take(range(rng.integers(x.shape[axis] + 1)), axis)
        case 3 if x.dtype == np.int64:
            return np.where(rng.random(x.shape) < 0.5, rng.choice(ODD_NUMBERS), x)
        case 4:
            return np.zeros_like(x)
    return np.ones(x.shape, rng.choice(ODD_TYPES))


def damage_attribute(rng, node, attribute):
    if attribute.type == AttributeProto.INT:
        attribute.i = rng.choice(ODD_NUMBERS)
    elif attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.integers(len(attribute.ints))] = rng.choice(ODD_NUMBERS)
    elif attribute.ints:
        attribute.ints.pop()
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = rng.choice([0, -1, np.nan, np.inf])
    elif attribute.s and rng.random() < 0.7:
        attribute.s = attribute.s[: rng.integers(len(attribute.s))]
    else:
        node.attribute.remove(attribute)


def damaged(rng, original, inputs):
    node, inputs = onnx.NodeProto.FromString(original.graph.node[0].SerializeToString()), dict(inputs)
    for _ in range(rng.integers(1, 3)):
        kind = rng.random()
        if kind < 0.35 and node.attribute:
            damage_attribute(rng, node, node.attribute[rng.integers(len(node.attribute))])
        elif kind < 0.85 and inputs:
            name = list(inputs)[rng.integers(len(inputs))]
            inputs[name] = np.asarray(damaged_array(rng, inputs[name]))
        elif kind < 0.95 and node.input:
            node.input[rng.integers(len(node.input))] = ""
        else:
            node.output.append(f"extra{len(node.output)}")
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_model(
        helper.make_graph([node], "g", declared, outputs), opset_imports=original.opset_import
    ), inputs


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_a_damaged_node(seed):
    rng = np.random.default_rng(seed)
    refusals = 0
    for original, original_inputs in single_nodes():
        model, inputs = damaged(rng, original, original_inputs)
        try:
            ingot.compile(model, "ref").run(inputs)
        except (ingot.ModelError, ingot.InputError) as error:
            assert model.graph.node[0].op_type in str(error) or "tested" in str(error)
            refusals += 1
        except ingot.OutOfMemoryError:
            refusals += 1
    assert refusals > 300


def test_damaged_bytes():
    rng = np.random.default_rng(0)
    models = [case.model for case in load_cases() if len(case.model) < 3000]
    for _ in range(3000):
        contents = bytearray(models[rng.integers(len(models))])
        for position in rng.integers(len(contents), size=2):
            contents[position] = rng.integers(256)
        with contextlib.suppress(ingot.ModelError, ingot.FileError):
            assert ingot.read_onnx(contents).outputs is not None

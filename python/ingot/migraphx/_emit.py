"""Writing modules as ONNX graphs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

import ingot
from ingot.migraphx._module import instruction_ref, module
from ingot.migraphx._operators import OPERATORS, RECURRENT, SELECTORS, Value
from ingot.migraphx._shape import dtype_of, shape
from ingot.migraphx._signature import infer_outputs

_OPSET = 21


def _declared(name: str, s: shape) -> onnx.ValueInfoProto:
    sizes = [axis.max if axis.is_fixed() else None for axis in s.dyn_dims()] if s.dynamic() else s.lens()
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype_of(s.type())), sizes)


def _selected(instruction: instruction_ref) -> int:
    return int(instruction.op().values().get("index", SELECTORS[instruction.name()]))


class Graph:
    """The `Writer` that operators emit into."""

    def __init__(self, names: Iterator[str], values: dict[instruction_ref, list[str]]) -> None:
        self._names, self._values = names, values
        self._proto = onnx.GraphProto(name="main")

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(1, op_type, *inputs, **attributes)[0]

    def nodes(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = list(itertools.islice(self._names, count))
        self._proto.node.append(
            helper.make_node(op_type, inputs, outputs, f"{op_type}{outputs[0]}", **attributes)
        )
        return outputs

    def constant(self, value: ArrayLike, dtype: Any = np.int64) -> str:
        name = next(self._names)
        self._proto.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def declare(self, instruction: instruction_ref, name: str) -> None:
        self._proto.input.append(_declared(name, instruction.shape()))
        self._values[instruction] = [name]

    def add(self, instruction: instruction_ref) -> list[str]:
        name, attributes = instruction.name(), instruction.op().values()
        if name == "@param":
            self.declare(instruction, attributes["parameter"])
        elif name == "@literal":
            self._values[instruction] = [self.constant(instruction.get_literal(), None)]
        elif name == "undefined":
            self._values[instruction] = [""]
        elif name in SELECTORS:
            self._values[instruction] = [self._read(instruction.inputs()[0])[_selected(instruction)]]
        elif name == "if":
            then, otherwise = (Graph(self._names, self._values).of(each) for each in instruction._branches)
            (condition,) = self._read(instruction.inputs()[0])
            count = len(then.output)
            self._values[instruction] = self.nodes(
                count, "If", condition, then_branch=then, else_branch=otherwise
            )
        else:
            operands = [Value(self._read(each)[0], each.shape()) for each in instruction.inputs()]
            results = OPERATORS[name](self, *operands, **attributes)
            self._values[instruction] = [results] if isinstance(results, str) else results
        return self._values[instruction]

    def of(self, source: module) -> onnx.GraphProto:
        for instruction in source._instructions:
            self.add(instruction)
        for result in source._results():
            shapes = [result.shape()] if result.name() in RECURRENT else result._shapes
            for name, s in zip(self._read(result), shapes, strict=False):
                output = _declared(self.node("Identity", name), s)
                output.type.tensor_type.ClearField("shape")
                self._proto.output.append(output)
        return self._proto

    def returning(self, names: Sequence[str]) -> onnx.GraphProto:
        self._proto.output.extend(map(helper.make_empty_tensor_value_info, names))
        return self._proto

    def _read(self, instruction: instruction_ref) -> list[str]:
        if instruction not in self._values:
            raise ingot.ModelError(f"an operand, {instruction.name()}, belongs to another module or program")
        return self._values[instruction]


def _new_graph() -> Graph:
    return Graph(map("@{}".format, itertools.count()), {})


def _read(graph: onnx.GraphProto) -> ingot.Model:
    return ingot.read_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)]))


def to_model(main: module) -> ingot.Model:
    if not main._results():
        raise ingot.ModelError("the program is empty: parse a model, or add instructions to its main module")
    return _read(_new_graph().of(main))


def _tuple_shapes(instruction: instruction_ref) -> list[shape]:
    if instruction.name() in SELECTORS:
        (source,) = instruction.inputs()
        return [source._shapes[_selected(instruction)]]
    then, otherwise = ([each.shape() for each in branch._results()] for branch in instruction._branches)
    if [(s.type(), s.lens()) for s in then] != [(s.type(), s.lens()) for s in otherwise]:
        raise ValueError(f"one branch gives {then}, but the other {otherwise}")
    return then


def infer_shapes(instruction: instruction_ref) -> list[shape]:
    """Lowers a model of this instruction alone."""
    if instruction.name() == "undefined":
        return [shape(lens=[0])]
    try:
        if instruction.name() in ("if", *SELECTORS):
            return _tuple_shapes(instruction)
        graph = _new_graph()
        parameters = {}
        for number, operand in enumerate(dict.fromkeys(instruction.inputs())):
            if operand.name() == "undefined":
                graph.add(operand)
            else:
                graph.declare(operand, f"operand {number}")
                parameters[f"operand {number}"] = operand.shape()
        model = _read(graph.returning(graph.add(instruction)))
        return [each.shape for each in infer_outputs(model, parameters)]
    except (ingot.ModelError, TypeError, ValueError, IndexError) as error:
        shapes = "; ".join(str(s) for each in instruction.inputs() for s in each._shapes)
        kind = type(error) if isinstance(error, ingot.ModelError) else ingot.ModelError
        raise kind(f"{instruction.op()} of ({shapes}): {error}") from error

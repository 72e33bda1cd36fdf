"""Turns instructions into an ingot.Model."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import ingot
from ingot.migraphx._instructions import Block, instruction_ref
from ingot.migraphx._operators import OPERATORS, RECURRENT, SELECTORS, Value
from ingot.migraphx._shape import dtype_of, shape
from ingot.migraphx._signature import infer_outputs

_OPSET = 21


def _selected(instruction: instruction_ref) -> int:
    return int(instruction.op().values().get("index", SELECTORS[instruction.name()]))


class _Emitter:
    """The `Writer` that operators emit into. It numbers values as MIGraphX does."""

    def __init__(self) -> None:
        self.builder = ingot.ModelBuilder(opset=_OPSET)
        self._names = map("@{}".format, itertools.count())
        self._values: dict[instruction_ref, list[str]] = {}

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(1, op_type, *inputs, **attributes)[0]

    def nodes(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = list(itertools.islice(self._names, count))
        return self.builder.node(op_type, *inputs, outputs=outputs, name=op_type + outputs[0], **attributes)

    def constant(self, value: ArrayLike, dtype: Any = np.int64) -> str:
        return self.builder.weight(next(self._names), np.asarray(value, dtype))

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=np.dtype(dtype))

    def declare(self, instruction: instruction_ref, name: str) -> None:
        s = instruction.shape()
        sizes = [axis.max if axis.is_fixed() else None for axis in s.dyn_dims()] if s.dynamic() else s.lens()
        self._values[instruction] = [self.builder.input(name, dtype_of(s.type()), sizes)]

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
            then, otherwise = (self.builder.subgraph(partial(self.add_all, b)) for b in instruction._branches)
            (condition,) = self._read(instruction.inputs()[0])
            count = len(self._outputs(instruction._branches[0]))
            self._values[instruction] = self.nodes(
                count, "If", condition, then_branch=then, else_branch=otherwise
            )
        else:
            operands = [Value(self._read(each)[0], each.shape()) for each in instruction.inputs()]
            results = OPERATORS[name](self, *operands, **attributes)
            self._values[instruction] = [results] if isinstance(results, str) else results
        return self._values[instruction]

    def add_all(self, block: Block) -> None:
        for instruction in block._instructions:
            self.add(instruction)
        for name, s in self._outputs(block):
            self.builder.output(self.node("Identity", name), dtype=dtype_of(s.type()))

    def _outputs(self, block: Block) -> list[tuple[str, shape]]:
        outputs: list[tuple[str, shape]] = []
        for result in block._results():
            shapes = [result.shape()] if result.name() in RECURRENT else result._shapes
            outputs += zip(self._read(result), shapes, strict=False)
        return outputs

    def _read(self, instruction: instruction_ref) -> list[str]:
        if instruction not in self._values:
            raise ingot.ModelError(f"an operand, {instruction.name()}, belongs to another module or program")
        return self._values[instruction]


def to_model(main: Block) -> ingot.Model:
    if not main._results():
        raise ingot.ModelError("the program is empty: parse a model, or add instructions to its main module")
    emitter = _Emitter()
    emitter.add_all(main)
    return emitter.builder.build()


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
        emitter = _Emitter()
        parameters = {}
        for number, operand in enumerate(dict.fromkeys(instruction.inputs())):
            if operand.name() == "undefined":
                emitter.add(operand)
            else:
                emitter.declare(operand, f"operand {number}")
                parameters[f"operand {number}"] = operand.shape()
        for name in emitter.add(instruction):
            emitter.builder.output(name)
        return [each.shape for each in infer_outputs(emitter.builder.build(), parameters)]
    except (ingot.ModelError, TypeError, ValueError, IndexError) as error:
        shapes = "; ".join(str(s) for each in instruction.inputs() for s in each._shapes)
        kind = type(error) if isinstance(error, ingot.ModelError) else ingot.ModelError
        raise kind(f"{instruction.op()} of ({shapes}): {error}") from error

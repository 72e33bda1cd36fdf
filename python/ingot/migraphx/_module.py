"""Building a graph from MIGraphX's operators."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np

import ingot
from ingot.migraphx import _shape
from ingot.migraphx._argument import argument
from ingot.migraphx._emit import infer_shapes
from ingot.migraphx._instructions import Block, instruction_ref, macro, op


class module(Block):
    def __init__(self, name: str, *, self_contained: bool) -> None:
        super().__init__()
        self._name, self._is_main = name, self_contained
        self._is_sealed = False

    def add_parameter(self, name: str, shape: _shape.shape) -> instruction_ref:
        if not self._is_main or name in self._parameters():
            raise ingot.ModelError(f"parameter '{name}' must be in the main module, and only once")
        return self._append(instruction_ref(op("@param", parameter=name), [], [shape]))

    def add_literal(self, data: object) -> instruction_ref:
        """Copies an argument or any array."""
        literal = argument(np.array(argument(data), order="C"))
        instruction = instruction_ref(op("@literal"), [], [literal.get_shape()])
        instruction._literal = literal
        return self._append(instruction)

    def add_instruction(
        self, op: op, args: Sequence[instruction_ref], mod_args: Sequence["module"] = ()
    ) -> instruction_ref:
        """Checks the operands and infers the shape at once."""
        instruction = instruction_ref(op, args, [])
        instruction._branches = list(mod_args)
        instruction._shapes = infer_shapes(instruction)
        return self._append(instruction)

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        if self._return is not None:
            raise ingot.ModelError(f"module '{self._name}' already returns: use replace_return")
        return self.replace_return(args)

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        self._require_open()
        for operand in self._return._inputs if self._return else []:
            operand._users = [user for user in operand._users if user is not self._return]
        self._return = instruction_ref(op("@return"), args, [each.shape() for each in args])
        for operand in args:
            operand._users.append(self._return)
        return self._return

    def add_macro(self, *arguments: Any, **keywords: Any) -> NoReturn:
        macro("it")

    insert_macro = add_macro

    def print(self) -> None:
        print(self)

    def __iter__(self) -> Iterator[instruction_ref]:
        if self._is_sealed and not self._instructions:
            raise ingot.UnsupportedError("a parsed program has no MIGraphX instructions: use program.print()")
        return iter([*self._instructions, *filter(None, [self._return])])

    def __repr__(self) -> str:
        labels = {each: f"@{number}" for number, each in enumerate(self)}
        lines = [
            f"{label} = {each._op}({', '.join(labels.get(operand, '@outer') for operand in each._inputs)})"
            f" -> {'; '.join(map(str, each._shapes))}"
            for each, label in labels.items()
        ]
        return "\n".join([f'module: "{self._name}"', *lines])

    def _require_open(self) -> None:
        if self._is_sealed:
            raise ingot.UnsupportedError("a program that was parsed, quantized or compiled cannot be edited")

    def _append(self, instruction: instruction_ref) -> instruction_ref:
        self._require_open()
        self._instructions.append(instruction)
        for operand in instruction._inputs:
            operand._users.append(instruction)
        return instruction

    def _parameters(self) -> dict[str, _shape.shape]:
        parameters = (each for each in self._instructions if each.name() == "@param")
        return {each._op.values()["parameter"]: each.shape() for each in parameters}

    def _source(self) -> str:
        lines = ["from math import inf, nan", "p = migraphx.program()", "m = p.get_main_module()"]
        self._write_source("m", {}, lines)
        return "\n".join(lines) + "\n"

    def _write_source(self, variable: str, names: dict[instruction_ref, str], lines: list[str]) -> None:
        for each in self:
            branches = [f"m{len(lines)}_{number}" for number in range(len(each._branches))]
            for branch, name in zip(cast(list[module], each._branches), branches, strict=True):
                lines.append(f"{name} = p.create_module({branch._name!r})")
                branch._write_source(name, names, lines)
            operands = f"[{', '.join(names[operand] for operand in each._inputs)}]"
            names[each] = f"x{len(names)}"
            lines.append(f"{names[each]} = {variable}.{_call(each, operands, branches)}")


def _shape_source(s: _shape.shape) -> str:
    if not s.dynamic():
        return f"migraphx.shape(type={s.type_string()!r}, lens={s.lens()}, strides={s.strides()})"
    ranges = ", ".join(f"migraphx.shape.dynamic_dimension({axis.min}, {axis.max})" for axis in s.dyn_dims())
    return f"migraphx.shape(type={s.type_string()!r}, dyn_dims=[{ranges}])"


def _call(instruction: instruction_ref, operands: str, branches: list[str]) -> str:
    values = instruction.op().values()
    if instruction.name() == "@param":
        return f"add_parameter({values['parameter']!r}, {_shape_source(instruction.shape())})"
    if instruction.name() == "@literal":
        elements = instruction.get_literal().tolist()
        return f"add_literal(migraphx.create_argument({_shape_source(instruction.shape())}, {elements}))"
    if instruction.name() == "@return":
        return f"add_return({operands})"
    operation = f"migraphx.op({instruction.name()!r}, **{values})"
    return f"add_instruction({operation}, {operands}, [{', '.join(branches)}])"

"""MIGraphX's instructions: an operator, its operands and its shape."""

import enum
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

import ingot
from ingot.migraphx import _shape
from ingot.migraphx._argument import argument
from ingot.migraphx._operators import RECURRENT, require_operator


class op:
    """One of MIGraphX's operators, by its name there, with its attributes."""

    pooling_mode = enum.IntEnum("pooling_mode", ["average", "max", "lpnorm"], start=0)
    rnn_direction = enum.IntEnum("rnn_direction", ["forward", "reverse", "bidirectional"], start=0)

    def __init__(self, name: str, /, **attributes: Any) -> None:
        if not name.startswith("@"):
            require_operator(name, attributes)
        self._name = name
        self._attributes = {key: np.asarray(value).tolist() for key, value in attributes.items()}

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return dict(self._attributes)

    def __repr__(self) -> str:
        attributes = ",".join(f"{key}={value}" for key, value in self._attributes.items())
        return f"{self._name}[{attributes}]" if attributes else self._name


def macro(name: str, /, **options: Any) -> NoReturn:
    raise ingot.UnsupportedError(f"Ingot has no macros: build '{name}' with op and add_instruction")


class instruction_ref:
    def __init__(
        self, operation: op, inputs: Sequence["instruction_ref"], shapes: list[_shape.shape]
    ) -> None:
        self._op, self._inputs, self._shapes = operation, list(inputs), shapes
        self._users: list[instruction_ref] = []
        self._branches: list[Block] = []
        self._literal: argument | None = None

    def shape(self) -> _shape.shape:
        if len(self._shapes) != 1 and self.name() not in RECURRENT:
            raise ingot.ModelError(
                f"{self.name()} gives {len(self._shapes)} values: take one with get_tuple_elem"
            )
        return self._shapes[0]

    def name(self) -> str:
        return self._op.name()

    def inputs(self) -> list["instruction_ref"]:
        return list(self._inputs)

    def outputs(self) -> list["instruction_ref"]:
        return list(self._users)

    def get_literal(self) -> argument:
        if self._literal is None:
            raise ingot.ModelError(f"the instruction is {self.name()}, not a literal")
        return self._literal

    def op(self) -> op:
        return self._op


class Block:
    """The instructions of a module, in order."""

    def __init__(self) -> None:
        self._instructions: list[instruction_ref] = []
        self._return: instruction_ref | None = None

    def _results(self) -> list[instruction_ref]:
        """Without a return, the last instruction."""
        return self._return.inputs() if self._return else self._instructions[-1:]

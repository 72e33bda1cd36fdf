"""Building and walking a graph of MIGraphX's instructions."""

from collections.abc import Iterator, Sequence

from ingot import _core
from ingot._errors import InputError
from ingot.migraphx import _operation, _shape
from ingot.migraphx._argument import argument, live_tensor


class instruction_ref:
    def __init__(self, native: _core.MgxInstruction) -> None:
        self._native = native

    def shape(self) -> _shape.shape:
        return _shape.shape._of(self._native.shape)

    def name(self) -> str:
        return self._native.op[0]

    def inputs(self) -> list["instruction_ref"]:
        return list(map(instruction_ref, self._native.inputs))

    def outputs(self) -> list["instruction_ref"]:
        return list(map(instruction_ref, self._native.users))

    def get_literal(self) -> argument:
        return argument(self._native.literal)

    def op(self) -> _operation.op:
        result = object.__new__(_operation.op)
        result._fields, result._text = self._native.op, str(self._native)
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, instruction_ref) and self._native is other._native

    def __hash__(self) -> int:
        return id(self._native)


def _natives(args: Sequence[instruction_ref]) -> list[_core.MgxInstruction]:
    if strangers := [each for each in args if not isinstance(each, instruction_ref)]:
        raise InputError(f"an operand is of type {type(strangers[0]).__name__}, but must be an instruction")
    return [each._native for each in args]


class module:
    def __init__(self, native: _core.MgxModule) -> None:
        self._native = native

    def add_parameter(self, name: str, shape: _shape.shape) -> instruction_ref:
        return instruction_ref(self._native.add_parameter(name, shape._native))

    def add_literal(self, data: object) -> instruction_ref:
        """Copies an argument or any array."""
        return instruction_ref(self._native.add_literal(live_tensor(argument(data), "the literal")))

    def add_instruction(
        self, op: _operation.op, args: Sequence[instruction_ref], mod_args: Sequence["module"] = ()
    ) -> instruction_ref:
        """Checks the operands and infers the shape at once."""
        return self._insert(None, op, args, mod_args)

    def add_macro(
        self, macro: _operation.macro, args: Sequence[instruction_ref], mod_args: Sequence["module"] = ()
    ) -> list[instruction_ref]:
        """A macro stays one instruction."""
        return [self._insert(None, macro, args, mod_args)]

    def insert_macro(
        self,
        ins: instruction_ref,
        macro: _operation.macro,
        args: Sequence[instruction_ref],
        mod_args: Sequence["module"] = (),
    ) -> list[instruction_ref]:
        return [self._insert(ins._native, macro, args, mod_args)]

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        return instruction_ref(self._native.add_return(_natives(args)))

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        return instruction_ref(self._native.replace_return(_natives(args)))

    def print(self) -> None:
        print(self)

    def __iter__(self) -> Iterator[instruction_ref]:
        return map(instruction_ref, self._native.instructions())

    def __repr__(self) -> str:
        return str(self._native)

    def _insert(
        self,
        position: _core.MgxInstruction | None,
        operation: _operation.Operation,
        args: Sequence[instruction_ref],
        mod_args: Sequence["module"],
    ) -> instruction_ref:
        branches = [each._native for each in mod_args]
        return instruction_ref(
            self._native.add_instruction(operation._fields, _natives(args), branches, position)
        )

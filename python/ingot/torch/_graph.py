"""Adds ONNX operators to a ModelBuilder, on values that have PyTorch's types and traced shapes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ingot._core import ModelBuilder

OPSET = 23

# ONNX's number for each element type.
TYPE_CODES = {
    torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.uint16: 4, torch.int16: 5, torch.int32: 6,
    torch.int64: 7, torch.bool: 9, torch.float16: 10, torch.float64: 11, torch.uint32: 12, torch.uint64: 13,
    torch.bfloat16: 16, torch.float8_e4m3fn: 17, torch.float8_e4m3fnuz: 18, torch.float8_e5m2: 19,
    torch.float8_e5m2fnuz: 20,
}  # fmt: skip

_SCALAR_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_PART_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}
SYMBOLIC = tuple(_SCALAR_TYPES)


def dtype_of(example: Any) -> torch.dtype:
    """The type in which a graph holds a tensor or a symbolic number, or each part of a complex one."""
    return _SCALAR_TYPES.get(type(example)) or _PART_TYPES.get(example.dtype, example.dtype)


def is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (isinstance(example, torch.Tensor) and example.is_complex())


def static(size: Any) -> int | None:
    """A size's value, if it has only one. Adds no guard."""
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_Integer else None
    return int(size)


@dataclass(eq=False)
class Value:
    """A tensor of a Graph. Arithmetic on it adds nodes, and gives Python's numbers the tensor's type."""

    graph: "Graph"
    name: str
    dtype: torch.dtype
    # The fake tensor or symbolic number that PyTorch traced. Values inside one operator have none.
    example: Any = None
    # A real tensor, if the value is a weight.
    weight: torch.Tensor | None = None
    # Whether it is a tensor that the graph writes in place, or a view or a later version of one.
    is_written: bool = False
    # The operator that made it, with its arguments.
    made_by: tuple[str, Sequence[Any]] = ("", ())
    # Set if it is another value with some elements replaced.
    write: "Write | None" = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> list[int | None]:
        return [static(size) for size in getattr(self.example, "shape", ())]

    def size(self, axis: int) -> "Size":
        if (known := self.shape[axis]) is not None:
            return known
        return self.graph.op("Gather", self.sizes(), self.graph.constant(axis))

    def sizes(self) -> "Value":
        return self.graph.op("Shape", self, dtype=torch.int64)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        result = self.graph.op("Cast", self, to=TYPE_CODES[dtype], saturate=0, dtype=dtype)
        result.example = self.example  # For its shape.
        return result

    def op(self, op_type: str, *others: "Operand | None", **attributes: Any) -> "Value":
        return self.graph.op(op_type, self, *others, **attributes)

    def compare(self, op_type: str, other: "Operand") -> "Value":
        return self.op(op_type, other, dtype=torch.bool)

    def where(self, chosen: "Value", otherwise: "Operand") -> "Value":
        return self.op("Where", chosen, self.graph.tensor(otherwise, chosen.dtype), dtype=chosen.dtype)

    def reshape(self, sizes: "Sequence[Size]") -> "Value":
        return self.op("Reshape", self.graph.sizes(sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", self.graph.sizes(axes)) if axes else self

    def transpose(self, order: Sequence[int]) -> "Value":
        return self if list(order) == sorted(order) else self.op("Transpose", perm=list(order))

    def slice(self, axis: int, start: "Size", end: "Size", step: "Size" = 1) -> "Value":
        return self.op("Slice", *(self.graph.sizes([each]) for each in (start, end, axis, step)))

    def __add__(self, other: "Operand") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        """Integers are truncated."""
        return self.op("Div", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self.op("Mod", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        """For sizes, which stay symbolic. The difference would overflow near the least integer."""
        return (self - self % other) / other

    def __rsub__(self, other: float) -> "Value":
        return self.graph.constant(other, self.dtype) - self

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass
class Complex:
    """A complex tensor, as two real ones. Inputs and outputs have the two along a further last axis."""

    real: Value
    imag: Value

    @staticmethod
    def from_pairs(pairs: Value) -> "Complex":
        return Complex(*(pairs.op("Gather", pairs.graph.constant(part), axis=-1) for part in (0, 1)))

    def pairs(self) -> Value:
        return self.real.graph.concat([self.real.unsqueeze(-1), self.imag.unsqueeze(-1)], -1)


@dataclass
class Write:
    """`base`, with `updates` at coordinates along some axes. Each update spans all the other axes."""

    base: Value
    # They broadcast to one shape, of this rank.
    coordinates: dict[int, Value]
    rank: int
    # That shape, and then the other axes.
    updates: Value


Size: TypeAlias = int | Value
Operand: TypeAlias = float | Value


@dataclass
class Outline:
    """One graph of a Transcript. `save_compiled` names a program by a digest of just this form."""

    inputs: list[tuple[str, int | None, Sequence[int | str] | None]] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # The domain, operator, inputs and outputs of each, and then its attributes.
    nodes: list[tuple[list[Any], dict[str, Any]]] = field(default_factory=list)


class Transcript:
    """Stands in for a ModelBuilder where no Model is wanted, and so copies no weight."""

    def __init__(self) -> None:
        self.graph = Outline()
        self.weights: dict[str, torch.Tensor] = {}

    def input(self, name: str, dtype: torch.dtype | None, shape: Sequence[int | str] | None = None) -> None:
        self.graph.inputs.append((name, dtype and TYPE_CODES[dtype], shape))

    def output(self, name: str, value: str | None = None) -> None:
        if value is not None:
            self.node("Identity", value, outputs=[name], name=name)
        self.graph.outputs.append(name)

    def weight(self, name: str, tensor: torch.Tensor) -> None:
        self.weights[name] = tensor

    def node(
        self, op_type: str, *inputs: str | None, outputs: list[str], name: str, **attributes: Any
    ) -> None:
        """Leaves the name out, as it does not change what is computed."""
        domain, _, op_type = op_type.rpartition(".")
        self.graph.nodes.append(([domain, op_type, [value or "" for value in inputs], outputs], attributes))

    def subgraph(self, body: Callable[[], None]) -> Outline:
        outer, self.graph = self.graph, Outline()
        body()
        inner, self.graph = self.graph, outer
        return inner


class Graph:
    def __init__(self, builder: ModelBuilder | Transcript) -> None:
        self._builder = builder
        self.outputs: list[str] = []
        self._numbers = itertools.count()
        self._constants: dict[tuple[str, torch.dtype], Value] = {}
        # A weight is copied when a node first reads it, as many are only folded into others.
        self._copied: set[str] = set()
        # The name of the nodes that are added next.
        self.label = ""
        # True, once the innermost graph's checks have passed. Its outputs depend on it, so none is dead code.
        self._passed: Value | None = None
        self.has_checks = False

    def _fresh(self, dtype: torch.dtype) -> Value:
        return Value(self, f"%{next(self._numbers)}", dtype)

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str], *, is_checked: bool) -> Value:
        self._builder.input(name, dtype if is_checked else None, shape)
        return Value(self, name, dtype)

    def output(self, name: str, value: Value) -> None:
        self._builder.output(name, self._read(self._after_checks(value)))
        self.outputs.append(name)

    def state(self, name: str, first_value: torch.Tensor) -> Value:
        """Unlike a weight, it is no constant."""
        self._builder.weight(name, first_value)
        return Value(self, name, first_value.dtype, is_written=True)

    def assign(self, state: Value, name: str, value: Value) -> None:
        """Adds the output `name`, which replaces the state after each request."""
        operands = state.name, self._read(self._after_checks(value))
        self._builder.node("ingot.Assign", *operands, outputs=[name], name=name)
        self._builder.output(name)

    def nested(self, body: Callable[..., Sequence[Value]], input_types: Sequence[torch.dtype] = ()) -> object:
        """An attribute for If or Loop: the graph that `body` makes from inputs of these types."""

        def add_body() -> None:
            inputs = [self._fresh(dtype) for dtype in input_types]
            for value in inputs:
                self._builder.input(value.name, value.dtype)
            for result in body(*inputs):
                self._builder.output(self._after_checks(result).op("Identity").name)

        outer, self._passed = self._passed, None
        graph = self._builder.subgraph(add_body)
        self._passed = outer
        return graph

    def check(self, condition: Value, message: str) -> None:
        """Makes a request raise an InputError unless the one boolean is true."""
        self.has_checks = True
        earlier = self._passed or self.constant(True, torch.bool)
        self._passed = earlier.op("ingot.Check", condition, message=message)

    def _after_checks(self, value: Value) -> Value:
        return value.op("ingot.Check", self._passed) if self._passed else value

    def ops(
        self, op_type: str, inputs: Sequence[Value | None], dtypes: Sequence[torch.dtype], **attributes: Any
    ) -> list[Value]:
        results = [self._fresh(dtype) for dtype in dtypes]
        names = [None if value is None else self._read(value) for value in inputs]
        outputs = [result.name for result in results]
        self._builder.node(op_type, *names, outputs=outputs, name=self.label, **attributes)
        return results

    def op(
        self,
        op_type: str,
        first: Value,
        *others: Operand | None,
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Value:
        """A node with one result. It, and any number among the operands, takes the first operand's type."""
        rest = [x if x is None or isinstance(x, Value) else self.constant(x, first.dtype) for x in others]
        return self.ops(op_type, [first, *rest], [dtype or first.dtype], **attributes)[0]

    def weight(self, tensor: torch.Tensor) -> Value:
        value = self._fresh(tensor.dtype)
        value.example = value.weight = tensor
        return value

    def named_weight(self, name: str, tensor: torch.Tensor) -> Value:
        """One that `update_weights` can replace, so PyTorch folds it into no other."""
        self._builder.weight(name, tensor)
        return Value(self, name, tensor.dtype, example=tensor)

    def constant(self, numbers: Any, dtype: torch.dtype = torch.int64) -> Value:
        """A number or a list of them, converted as PyTorch converts an operand."""
        key = (repr(numbers), dtype)
        if key not in self._constants:
            is_real = isinstance(numbers, float) or dtype.is_floating_point
            whole = torch.uint64 if isinstance(numbers, int) and numbers >= 2**63 else torch.int64
            wide = torch.tensor(numbers, dtype=torch.float64 if is_real else whole, device="cpu")
            self._constants[key] = self.weight(wide.to(dtype))
        return self._constants[key]

    def tensor(self, operand: Operand, dtype: torch.dtype = torch.int64) -> Value:
        return operand.to(dtype) if isinstance(operand, Value) else self.constant(operand, dtype)

    def sizes(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(list(sizes))
        return self.concat([self.tensor(size).unsqueeze(0) for size in sizes], 0)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def positions(self, count: Size) -> Value:
        return self.op("Range", self.constant(0), self.tensor(count), 1)

    def full(self, sizes: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Value:
        return self.tensor(fill, dtype).op("Expand", self.sizes(sizes))

    def _read(self, value: Value) -> str:
        if value.weight is not None and value.name not in self._copied:
            self._builder.weight(value.name, value.weight)
            self._copied.add(value.name)
        return value.name

"""A graph of ONNX operators under construction, and the values in it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ingot import _core

OPSETS = {"": 23, "ingot": 1}

# ONNX's number for each element type.
TYPE_CODES = {
    torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.uint16: 4, torch.int16: 5, torch.int32: 6,
    torch.int64: 7, torch.bool: 9, torch.float16: 10, torch.float64: 11, torch.uint32: 12, torch.uint64: 13,
    torch.bfloat16: 16, torch.float8_e4m3fn: 17, torch.float8_e4m3fnuz: 18, torch.float8_e5m2: 19,
    torch.float8_e5m2fnuz: 20,
}  # fmt: skip

_SCALAR_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
SYMBOLIC = tuple(_SCALAR_TYPES)


def dtype_of(example: Any) -> torch.dtype:
    """The type in which a graph holds a tensor or a symbolic number."""
    return _SCALAR_TYPES.get(type(example)) or example.dtype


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


Size: TypeAlias = int | Value
Operand: TypeAlias = float | Value


class Graph:
    """Holds its parts in the form that `_core.build_model` reads."""

    def __init__(self, parent: "Graph | None" = None) -> None:
        # Each has a name, a type's number or None, and a list of sizes and symbols or None.
        self.inputs: list[tuple[str, int | None, list[int | str] | None]] = []
        self.outputs: list[str] = []
        self.nodes: list[tuple[str, str, str, list[str], list[str], dict[str, Any]]] = []
        self.initializers: dict[str, torch.Tensor] = {}
        self._root: Graph = parent._root if parent else self
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()
        self._constants: dict[tuple[str, torch.dtype], Value] = {}
        self._open: list[Graph] = [self]
        # The name of the nodes that are added next.
        self.label = ""
        # True, once this graph's checks so far have passed. Its outputs depend on it, so none is dead code.
        self._passed: Value | None = None
        self.has_checks = False

    def _fresh(self, dtype: torch.dtype) -> Value:
        return Value(self._root, f"%{next(self._numbers)}", dtype)

    def open(self) -> "Graph":
        """Starts a nested graph, which takes all new nodes until `close`."""
        self._open.append(Graph(self))
        return self._open[-1]

    def close(self, results: Sequence[Value]) -> "Graph":
        self._open[-1].outputs = [self._after_checks(result).op("Identity").name for result in results]
        return self._open.pop()

    def nested_input(self, dtype: torch.dtype) -> Value:
        value = self._fresh(dtype)
        self._open[-1].inputs.append((value.name, TYPE_CODES[dtype], None))
        return value

    def output(self, name: str, value: Value) -> None:
        self.nodes.append((name, "", "Identity", [self._read(self._after_checks(value))], [name], {}))
        self.outputs.append(name)

    def check(self, condition: Value, message: str) -> None:
        """Makes a request raise an InputError unless the one boolean is true."""
        graph, self.has_checks = self._open[-1], True
        earlier = graph._passed or self.constant(True, torch.bool)
        graph._passed = earlier.op("ingot.Check", condition, message=message)

    def _after_checks(self, value: Value) -> Value:
        passed = self._open[-1]._passed
        return value.op("ingot.Check", passed) if passed else value

    def ops(
        self, op_type: str, inputs: Sequence[Value | None], dtypes: Sequence[torch.dtype], **attributes: Any
    ) -> list[Value]:
        domain, _, op_type = op_type.rpartition(".")
        results = [self._fresh(dtype) for dtype in dtypes]
        names = ["" if value is None else self._read(value) for value in inputs]
        self._open[-1].nodes.append(
            (self.label, domain, op_type, names, [result.name for result in results], attributes)
        )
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
        if value.weight is not None:
            self.initializers[value.name] = value.weight
        return value.name

    def build(self) -> _core.Model:
        return _core.build_model(self, OPSETS)

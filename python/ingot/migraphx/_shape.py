"""Element types, lengths and strides."""

import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ingot import _core
from ingot._arrays import dtype_named
from ingot._errors import InputError, OptionError

UNBOUNDED = 2**63 - 1


class type_t(enum.IntEnum):
    bool_type = 0
    half_type = 1
    float_type = 2
    double_type = 3
    uint8_type = 4
    int8_type = 5
    uint16_type = 6
    int16_type = 7
    int32_type = 8
    int64_type = 9
    uint32_type = 10
    uint64_type = 11
    fp8e4m3fnuz_type = 12
    fp8e4m3fn_type = 13
    fp8e5m2_type = 14
    bf16_type = 15
    fp8e5m2fnuz_type = 16


_DTYPES = {kind: dtype_named(_core.mgx_dtype_name(kind)) for kind in type_t}
_TYPES: dict[object, type_t] = {key: kind for kind in type_t for key in (kind, _DTYPES[kind])}


def element_type(name: object) -> type_t:
    """From a member, its name or value, or a NumPy dtype."""
    return _TYPES[name] if name in _TYPES else type_t(_core.mgx_type_named(str(name)))


def dtype_of(kind: type_t) -> np.dtype[Any]:
    return _DTYPES[kind]


def _packed_strides(lens: Sequence[int], slowest_first: Sequence[int]) -> list[int]:
    strides, step = [0] * len(lens), 1
    for axis in reversed(slowest_first):
        strides[axis] = step
        step *= max(lens[axis], 1)
    return strides


@dataclass
class dynamic_dimension:
    """The inclusive range of one axis."""

    min: int = 0
    max: int = 0
    optimals: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.optimals = set(self.optimals)
        if not 0 <= self.min <= self.max:
            raise OptionError(f"a dynamic dimension is {self.min} to {self.max}, but needs 0 <= min <= max")

    def is_fixed(self) -> bool:
        return self.min == self.max

    def __repr__(self) -> str:
        return f"[ {self.min}, {self.max}, {{{', '.join(map(str, sorted(self.optimals)))}}} ]"

    def _fields(self) -> tuple[int, int, set[int]]:
        return min(self.min, UNBOUNDED), min(self.max, UNBOUNDED), set(self.optimals)


class shape:
    """An element type, with lengths and strides or with a range for each axis.

    A dynamic shape has lengths too, for sizing buffers: each range's maximum, or 1 where it has none.
    """

    type_t = type_t
    dynamic_dimension = dynamic_dimension

    def __init__(
        self,
        *,
        type: object = "float",
        lens: Iterable[int] | None = None,
        strides: Iterable[int] | None = None,
        permutation: Iterable[int] | None = None,
        dyn_dims: Iterable[Any] | None = None,
        **ignored: object,
    ) -> None:
        ranges = [axis._fields() for axis in dyn_dims or ()]
        sizes = [operator.index(size) for size in ([1] if lens is None else lens)]
        steps = [] if strides is None or not sizes else [operator.index(stride) for stride in strides]
        if strides is None and permutation is not None:
            order, axes = list(permutation), list(range(len(sizes)))
            if sorted(order) != axes:
                raise InputError(f"the permutation is {order}, but must hold each of {axes} once")
            steps = _packed_strides(sizes, order)
        self._native = _core.MgxShape(int(element_type(type)), sizes, steps, ranges)

    @staticmethod
    def _of(native: _core.MgxShape) -> "shape":
        result = object.__new__(shape)
        result._native = native
        return result

    def type(self) -> Any:
        return type_t(self._native.type)

    def type_string(self) -> str:
        return self._native.type_name

    def type_size(self) -> int:
        return dtype_of(self.type()).itemsize

    def lens(self) -> list[int]:
        return self._native.lens

    def strides(self) -> list[int]:
        return self._native.strides

    def ndim(self) -> int:
        return len(self.lens())

    def elements(self) -> int:
        return self._native.elements

    def bytes(self) -> int:
        """The size of the span that the elements lie in."""
        return self._native.bytes

    def packed(self) -> bool:
        return self._native.is_packed

    def transposed(self) -> bool:
        return self._native.is_transposed

    def broadcasted(self) -> bool:
        return 0 in self.strides()

    def standard(self) -> bool:
        return self._native.is_standard

    def scalar(self) -> bool:
        return not any(self.strides())

    def dynamic(self) -> bool:
        return bool(self._native.ranges)

    def dyn_dims(self) -> list[Any]:
        if not self.dynamic():
            raise InputError(f"the shape {self} is not dynamic")
        return [dynamic_dimension(*fields) for fields in self._native.ranges]

    def __getstate__(self) -> Any:
        return self._native.type, self.lens(), self.strides(), self._native.ranges

    def __setstate__(self, state: Any) -> None:
        self._native = _core.MgxShape(*state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and self._native == other._native

    def __hash__(self) -> int:
        return hash((self.type_string(), *self.lens()))

    def __repr__(self) -> str:
        return str(self._native)

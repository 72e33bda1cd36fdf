"""Element types, lengths and strides."""

import enum
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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


def _spellings(kind: type_t) -> tuple[str, str]:
    """NumPy's name for the type, and C++'s."""
    stem = kind.name.removesuffix("_type")
    if stem.startswith("fp8"):
        return f"float8_{stem[3:]}", f"migraphx::fp8::{stem}"
    if "int" in stem:
        return stem, f"{stem}_t"
    return {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"}.get(
        stem, stem
    ), stem


_DTYPES = {kind: dtype_named(_spellings(kind)[0]) for kind in type_t}
_TYPES: dict[object, type_t] = {
    key: kind for kind in type_t for key in (kind, kind.name, *_spellings(kind), _DTYPES[kind])
}


def element_type(name: object) -> type_t:
    """From a member, its name or value, or a NumPy dtype."""
    if name not in _TYPES:
        raise OptionError(f"the type is {name!r}, but must be one of {', '.join(type_t.__members__)}")
    return _TYPES[name]


def dtype_of(kind: type_t) -> np.dtype[Any]:
    return _DTYPES[kind]


def _counts(values: Iterable[int], what: str) -> list[int]:
    counts = [operator.index(value) for value in values]
    if any(count < 0 for count in counts):
        raise InputError(f"{what} are {counts}, but none may be negative")
    return counts


def _packed_strides(lens: Sequence[int], slowest_first: Sequence[int]) -> list[int]:
    strides, step = [0] * len(lens), 1
    for axis in reversed(slowest_first):
        strides[axis] = step
        step *= max(lens[axis], 1)
    return strides


def _braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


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
        return f"[ {self.min}, {self.max}, {_braces(sorted(self.optimals))} ]"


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
        self._type = element_type(type)
        self._ranges = None if dyn_dims is None else list(dyn_dims)
        if self._ranges is not None:
            lens = [max(axis.min, 1) if axis.max == UNBOUNDED else axis.max for axis in self._ranges]
            strides = permutation = None
        self._lens = _counts([1] if lens is None else lens, "lens")
        if not self._lens:
            self._lens, self._strides = [1], [0]
        elif strides is not None:
            self._strides = [operator.index(stride) for stride in strides]
            if len(self._strides) != len(self._lens):
                raise InputError(f"lens are {self._lens}, but strides are {self._strides}")
        else:
            axes = list(range(len(self._lens)))
            order = axes if permutation is None else list(permutation)
            if sorted(order) != axes:
                raise InputError(f"the permutation is {order}, but must hold each of {axes} once")
            self._strides = _packed_strides(self._lens, order)

    def type(self) -> Any:
        return self._type

    def type_string(self) -> str:
        return self._type.name

    def type_size(self) -> int:
        return dtype_of(self._type).itemsize

    def lens(self) -> list[int]:
        return list(self._lens)

    def strides(self) -> list[int]:
        return list(self._strides)

    def ndim(self) -> int:
        return len(self._lens)

    def elements(self) -> int:
        return math.prod(self._lens)

    def bytes(self) -> int:
        """The size of the span that the elements lie in."""
        return self._span() * self.type_size()

    def packed(self) -> bool:
        distinct = math.prod(size for size, stride in self._long_axes() if stride != 0)
        return not self.dynamic() and min(self._strides) >= 0 and self._span() in (0, distinct)

    def transposed(self) -> bool:
        strides = [stride for _, stride in self._long_axes() if stride != 0]
        return strides != sorted(strides, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides

    def standard(self) -> bool:
        return self.packed() and not self.transposed() and self._span() == self.elements()

    def scalar(self) -> bool:
        return not any(self._strides)

    def dynamic(self) -> bool:
        return self._ranges is not None

    def dyn_dims(self) -> list[Any]:
        if self._ranges is None:
            raise InputError(f"the shape {self} is not dynamic")
        return list(self._ranges)

    def _long_axes(self) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(self._lens, self._strides, strict=True) if size != 1]

    def _span(self) -> int:
        if 0 in self._lens:
            return 0
        return 1 + sum((size - 1) * abs(stride) for size, stride in self._long_axes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._type, *self._lens))

    def __repr__(self) -> str:
        if self._ranges is not None:
            return f"{self._type.name}, {_braces(self._ranges)}"
        return f"{self._type.name}, {_braces(self._lens)}, {_braces(self._strides)}"

"""Tensors as the protocol has them."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingot._arrays import dtype_named
from ingot._errors import InputError

MOST_AXES = 32
MOST_ELEMENTS = 2**31 - 1

Array = NDArray[Any]

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": dtype_named("bfloat16"),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()} | {np.dtype(object): "BYTES"}


def datatype_of(dtype: np.dtype[Any] | None) -> str:
    """Triton's "INVALID" for one that is unknown, or that the protocol lacks."""
    return "INVALID" if dtype is None else _DATATYPES.get(dtype, "INVALID")


def checked_dtype(name: str, datatype: str, shape: Sequence[int]) -> np.dtype[Any]:
    if datatype not in DTYPES:
        raise InputError(
            f"input '{name}' has the datatype '{datatype}', but must have one of {', '.join(DTYPES)}"
        )
    if len(shape) > MOST_AXES:
        raise InputError(f"input '{name}' has {len(shape)} axes, and the limit is {MOST_AXES}")
    # An empty tensor takes no bytes, but its other sizes would still ask for memory.
    if (shape and min(shape) < 0) or math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise InputError(
            f"input '{name}' has the shape {list(shape)}, but no size may be negative, and their product is "
            f"limited to {MOST_ELEMENTS}"
        )
    return DTYPES[datatype]


def from_bytes(name: str, dtype: np.dtype[Any], shape: Sequence[int], data: bytes) -> Array:
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"input '{name}' has {len(data)} bytes, but {dtype}{list(shape)} takes {needed}")
    if dtype.kind == "b":  # Kernels count on 0 and 1.
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.ndarray(shape, dtype, data)


def shaped(name: str, array: Array, shape: Sequence[int]) -> Array:
    if array.size != math.prod(shape) or (array.ndim > 1 and array.shape != tuple(shape)):
        raise InputError(f"input '{name}' has the shape {list(shape)}, but its data has {list(array.shape)}")
    return array.reshape(shape)


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind == "O":
        return b"".join(struct.pack("<I", len(item)) + item for item in map(str.encode, array.flat))
    return array.reshape(-1).view(np.uint8).data


def classified(array: Array, count: int, is_batch: bool, labels: Sequence[str]) -> Array:
    """Triton's classification extension: "value:index" or "value:index:label" for the largest of each row."""
    rows = array.reshape(len(array), math.prod(array.shape[1:])) if is_batch else array.reshape(1, -1)
    values = rows.astype(np.float64)
    best = np.argsort(-values, axis=1, kind="stable")[:, :count]
    texts = np.empty(best.shape, object)
    for (row, place), index in np.ndenumerate(best):
        value = f"{int(rows[row, index])}" if rows.dtype.kind in "biu" else f"{values[row, index]:f}"
        texts[row, place] = ":".join([value, str(index), *labels[int(index) : int(index) + 1]])
    return texts if is_batch else texts[0]

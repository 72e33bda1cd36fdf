"""The conversions that the extension leaves to NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray


def dtype_named(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a type given as a string, or as a dtype of NumPy or PyTorch."""
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype).removeprefix("torch.")


def natural(source: object) -> NDArray[Any]:
    """`source` as an array of aligned elements in the machine's byte order, copied only if need be."""
    array = np.asarray(source)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def view(bits: Any, actual: np.dtype[Any], wanted: DTypeLike | None, copy: bool | None) -> NDArray[Any]:
    """`__array__` for elements of type `actual` that the buffer `bits` holds."""
    array: NDArray[Any] = np.asarray(memoryview(bits)).view(actual)
    if wanted is not None and np.dtype(wanted) != actual:
        if copy is False:
            raise ValueError(f"converting {actual} to {np.dtype(wanted)} needs a copy")
        return array.astype(wanted)
    return array.copy() if copy else array

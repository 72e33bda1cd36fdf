"""Making arguments, and moving them between the host and the GPU."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ingot import _core
from ingot._errors import InputError
from ingot.migraphx._argument import argument, laid_out, live_tensor
from ingot.migraphx._pageable import Pageable
from ingot.migraphx._shape import dtype_of, shape
from ingot.migraphx._target import gpu, gpu_or_cpu

uncompiled_programs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By `id`. While there is one, any wrapped pointer may turn out to be a calibration sample."""


def _span_of(s: shape) -> int:
    """In elements."""
    if min(s.strides()) < 0:
        raise InputError(f"the shape is {s}, but strides may not be negative here")
    return s._native.span


def _allocate(s: shape, target: str, pinned: bool = False) -> argument:
    return argument(laid_out(_core.allocate(dtype_of(s.type()).name, _span_of(s), target, pinned), s))


def _on_host(s: shape, values: ArrayLike) -> argument:
    span = np.zeros(_span_of(s), dtype_of(s.type()))
    result = argument(laid_out(_core.as_tensor(span, "values"), s))
    np.asarray(result)[...] = values
    return result


def argument_from_pointer(shape: shape, address: int) -> argument:
    """Wraps host or device memory that the caller keeps alive.

    While an uncompiled program exists, pageable host memory is also copied, for a list of samples to read.
    """
    count, address = _span_of(shape), operator.index(address)
    if count == 0:
        return _on_host(shape, 0)
    if not 0 < address < 2**64 or address % shape.type_size() != 0:
        raise InputError(
            f"the address is {address:#x}, which cannot hold an element of {shape.type_string()}"
        )
    span = _core.wrap_address(address, dtype_of(shape.type()).name, count, gpu_or_cpu())
    result = argument(laid_out(span, shape))
    _, _, is_pageable = _core.layout_of(span)
    if is_pageable:
        result._pageable = Pageable(address, shape.bytes(), take_snapshot=len(uncompiled_programs) > 0)
    return result


def create_argument(shape: shape, values: Sequence[float], /) -> argument:
    if len(values) != shape.elements():
        raise InputError(f"the shape {shape} has {shape.elements()} elements, but {len(values)} are given")
    return _on_host(shape, np.reshape(values, shape.lens()))


def fill_argument(s: shape, value: float) -> argument:
    return _on_host(s, value)


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Seeded values. Floats are multiples of 1/16 in [-1, 1); integers use five bits for each byte."""
    return argument(_core.mgx_generate(s._native, seed))


def allocate_gpu(s: shape, host: bool = False) -> argument:
    """Uninitialised device memory or, with `host`, pinned host memory."""
    gpu_sync()  # The block may be a recycled one, which work from run_async still reads.
    return _allocate(s, gpu(), host)


def gpu_sync() -> None:
    _core.synchronize(gpu())


def _copied(arg: object, target: str, pinned: bool) -> argument:
    wrapped = argument(arg)
    source, s = live_tensor(wrapped, "the argument"), wrapped.get_shape()
    gpu_sync()
    if not s.packed():
        result = _allocate(shape(type=s.type(), lens=s.lens()), target, pinned)
        _core.copy(source, result._tensor)
        return result
    result = _allocate(s, target, pinned)
    _core.copy(*(_core.strided(tensor, [_span_of(s)], [1]) for tensor in (source, result._tensor)))
    return result


def to_gpu(arg: object, host: bool = False) -> argument:
    """A copy in device memory or, with `host`, in pinned host memory. Strides that leave no gaps are kept."""
    return _copied(arg, gpu(), host)


def from_gpu(arg: object, /) -> argument:
    return _copied(arg, "cpu", pinned=False)

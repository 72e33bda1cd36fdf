"""Writes to a buffer or an input, as one ScatterND of whole rows, which the compiler performs in place.

A functional graph spells `cache[:batch, start:end] = keys` as a write to a view, and a write of all that view
back into its base. The two are composed here, so that only the new rows are named.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from ingot.torch._graph import Operand, Size, Value, Write
from ingot.torch._operators.indexing import not_negative
from ingot.torch._operators.movement import END, inverse
from ingot.torch._operators.table import Call

# Besides views, these give a later version of their first operand.
WRITERS = {
    "aten.index_put",
    "aten.slice_scatter",
    "aten.select_scatter",
    "aten.scatter.src",
    "aten.scatter.value",
}


def _other_axes(write: Write) -> list[int]:
    return [axis for axis in range(write.base.rank) if axis not in write.coordinates]


def _performed(write: Write) -> Value:
    axes = sorted(write.coordinates)
    order = axes + _other_axes(write)
    shape = reduce(Value.__add__, write.coordinates.values()).sizes()
    columns = [write.coordinates[axis].op("Expand", shape).unsqueeze(-1) for axis in axes]
    scattered = write.base.transpose(order).op(
        "ScatterND", write.base.graph.concat(columns, -1), write.updates
    )
    result = scattered.transpose(inverse(order))
    result.write = write
    return result


def _identity(x: Any) -> Any:
    """Equal for two views that were taken alike, as the graph takes a view again for each use."""
    if isinstance(x, list | tuple):
        return [*map(_identity, x)]
    if not isinstance(x, Value):
        return x
    is_view = x.is_written and x.made_by[0] and x.made_by[0] not in WRITERS
    return _identity(x.made_by) if is_view else x.name


def _write_to_view(source: Value, operator: str, arguments: Sequence[Any]) -> Write | None:
    """The write that made `source`, if it was to the view that this call gives."""
    write = source.write
    return write if write and _identity(write.base.made_by) == _identity((operator, arguments)) else None


def _along(write: Write, axis: int, places: Value) -> Write:
    """The same write, with the positions along an axis moved to `places`."""
    if axis in write.coordinates:
        moved = {axis: places.op("Gather", write.coordinates[axis])}
        return Write(write.base, write.coordinates | moved, write.rank, write.updates)
    others = _other_axes(write)
    first = write.rank + others.index(axis)
    order = [first, *range(first), *range(first + 1, write.rank + len(others))]
    added = {axis: places.unsqueeze(*range(1, write.rank + 1))}
    return Write(write.base, write.coordinates | added, write.rank + 1, write.updates.transpose(order))


def _slice_scatter(
    c: Call, x: Value, source: Value, axis: int, start: Size | None, end: Size | None, step: Size
) -> Value | None:
    if 0 in source.shape:
        return None
    inner = _write_to_view(source, "aten.slice.Tensor", [x, axis, start, end, step])
    write = (
        Write(x, inner.coordinates, inner.rank, inner.updates)
        if inner
        else Write(x, {}, 0, source.to(x.dtype))
    )
    axis %= x.rank
    is_as_long = x.shape[axis] is not None and x.shape[axis] == source.shape[axis]
    if is_as_long or (not start and end in (None, END) and step == 1):
        return _performed(write) if inner else source.to(x.dtype)
    first = c.g.tensor(start or 0)
    first = first.compare("Less", 0).where((first + x.size(axis)).op("Max", 0), first)
    return _performed(_along(write, axis, c.g.positions(source.size(axis)) * step + first))


def _select_scatter(c: Call, x: Value, source: Value, axis: int, index: Size) -> Value:
    inner = _write_to_view(source, "aten.select.int", [x, axis, index]) or Write(x, {}, 0, source.to(x.dtype))
    axis %= x.rank
    coordinates = {other + (other >= axis): each for other, each in inner.coordinates.items()}
    return _performed(Write(x, coordinates | {axis: c.g.tensor(index)}, inner.rank, inner.updates))


def _repeated_axes(x: Value) -> set[int]:
    """Those along which all of its elements are known to be equal."""
    operator, arguments = x.made_by
    if operator not in ("aten.expand", "aten.repeat"):
        return set()
    shape = [1] * (x.rank - arguments[0].rank) + arguments[0].shape
    return {axis for axis, size in enumerate(shape) if size == 1}


def _scatter(c: Call, x: Value, axis: int, indices: Value, source: Operand) -> Value | None:
    """An axis that the indices cover whole, and repeat along, needs no coordinates."""
    if not x.rank or x.rank != indices.rank:
        return None
    axis %= x.rank
    whole = sorted(
        each for each in _repeated_axes(indices) - {axis} if indices.shape[each] == (x.shape[each] or -1)
    )
    indexed = [each for each in range(x.rank) if each not in whole]
    places = reduce(lambda y, each: y.op("Gather", c.g.constant(0), axis=each), reversed(whole), indices)
    coordinates = {
        each: c.g.positions(indices.size(each)).unsqueeze(*range(1, len(indexed) - number))
        for number, each in enumerate(indexed)
        if each != axis
    }
    coordinates[axis] = not_negative(places.to(torch.int64), x.size(axis))
    updates = c.g.tensor(source, x.dtype)
    if updates.rank:
        updates = updates.op("Slice", c.g.sizes([0] * x.rank), indices.sizes())
    updates = updates.op("Expand", indices.sizes()).transpose(indexed + whole)
    return _performed(Write(x, coordinates, len(indexed), updates))


# Each takes the arguments of its operator's converter, and may leave the call to that one.
IN_PLACE: dict[str, Callable[..., Value | None]] = {
    "aten.slice_scatter": _slice_scatter,
    "aten.select_scatter": _select_scatter,
    "aten.scatter.src": _scatter,
    "aten.scatter.value": _scatter,
}

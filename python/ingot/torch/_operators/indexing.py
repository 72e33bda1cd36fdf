"""Operators that read or write at positions given by tensors."""

import math
from functools import reduce
from typing import Any

import torch

from ingot.torch._graph import Operand, Size, Value, Write
from ingot.torch._operators.movement import END, all_sizes, inverse
from ingot.torch._operators.table import Call, also_on_scalars, converts, require

# A larger table of positions could cost more than it saves.
_MOST_PLACES = 1 << 16

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "add",
}


def not_negative(indices: Value, size: Size) -> Value:
    """ONNX would count a negative index from the end. Where PyTorch refuses one, it is put out of range."""
    return indices.compare("GreaterOrEqual", 0).where(indices, size)


@converts("embedding")
def _embedding(c: Call, table: Value, indices: Value, *_: Any) -> Value:
    return table.op("Gather", not_negative(indices, table.size(0)))


@converts("one_hot")
def _one_hot(c: Call, indices: Value, count: Size) -> Value:
    require(count != -1, "without num_classes")
    classes = c.g.positions(count)
    checked = classes.op("Gather", not_negative(indices, count))
    return checked.unsqueeze(-1).compare("Equal", classes)


@converts("index_select")
@also_on_scalars
def _index_select(c: Call, x: Value, axis: int, indices: Value) -> Value:
    return x.op("Gather", not_negative(indices, x.size(axis)), axis=axis)


@converts("gather")
@also_on_scalars
def _gather(c: Call, x: Value, axis: int, indices: Value, *_: Any) -> Value:
    if 0 in indices.shape:
        return c.g.full(all_sizes(indices), 0, x.dtype)
    return x.op("GatherElements", not_negative(indices, x.size(axis)), axis=axis)


@converts("nonzero")
def _nonzero(c: Call, x: Value) -> Value:
    return x.op("NonZero", dtype=torch.int64).transpose([1, 0])


@converts("masked_select")
def _masked_select(c: Call, x: Value, mask: Value) -> Value:
    x = x.op("Expand", mask.sizes())
    return x.reshape([-1]).op("Compress", mask.op("Expand", x.sizes()).reshape([-1]), axis=0)


class _Advanced:
    """NumPy's advanced indexing, as coordinates into the leading axes of a transposed tensor."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        g = x.graph
        coordinates: dict[int, Value] = {}
        axis = rank = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                require(index.rank, "with a scalar mask")
                found = index.op("NonZero", dtype=torch.int64)
                coordinates |= {axis + i: found.op("Gather", g.constant(i)) for i in range(index.rank)}
                axis, rank = axis + index.rank, max(rank, 1)
                continue
            if index is not None:
                coordinates[axis], rank = index.to(torch.int64), max(rank, index.rank)
            axis += 1
        axes = list(coordinates)
        others = [axis for axis in range(x.rank) if axis not in coordinates]
        self.shape = reduce(Value.__add__, coordinates.values()).sizes()
        columns = [each.op("Expand", self.shape).unsqueeze(-1) for each in coordinates.values()]
        self.coordinates = g.concat(columns, -1)
        self.axes, self.others, self.by_axis, self.rank = axes, others, coordinates, rank
        # The indices' axes lead the result, unless the indexed axes are adjacent: then they stay in place.
        before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        total = rank + len(others)
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, total)]


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(c: Call, x: Value, indices: list[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype not in (torch.bool, torch.uint8):
        return x.op("Gather", given[0][1], axis=given[0][0])
    a = _Advanced(x, indices)
    first = a.axes[0]
    sizes = [size or 0 for size in x.shape[first:]]
    if first > 0 and a.axes == list(range(first, x.rank)) and 0 < (count := math.prod(sizes)) <= _MOST_PLACES:
        # The last axes are indexed as one, so that the leading ones need not move.
        places = c.g.positions(count).reshape(sizes).op("GatherND", a.coordinates)
        return x.reshape([*map(x.size, range(first)), count]).op("Gather", places, axis=first)
    return x.transpose(a.axes + a.others).op("GatherND", a.coordinates).transpose(a.result_order)


@converts("index_put", "_unsafe_index_put")
def _index_put(c: Call, x: Value, indices: list[Value | None], values: Value, accumulates: bool) -> Value:
    mask = indices[0]
    values = values.to(x.dtype)
    if len(indices) == 1 and mask and mask.dtype == torch.bool and values.rank == 0 and not accumulates:
        return mask.unsqueeze(*range(mask.rank, x.rank)).where(values, x)
    a = _Advanced(x, indices)
    values = values.unsqueeze(*range(len(a.result_order) - values.rank))
    if (extra := len(values.shape) - len(a.result_order)) > 0:
        values = values.op("Squeeze", c.g.sizes(range(extra)))
    shape = c.g.concat([a.shape, c.g.sizes([x.size(axis) for axis in a.others])], 0)
    updates = values.transpose(inverse(a.result_order)).op("Expand", shape)
    order = a.axes + a.others
    y = x.transpose(order).op("ScatterND", a.coordinates, updates, reduction="add" if accumulates else "none")
    y = y.transpose(inverse(order))
    y.write = None if accumulates else Write(x, a.by_axis, a.rank, updates)
    return y


def neutral(reduction: str, dtype: torch.dtype) -> float:
    """The element that changes nothing under one of ONNX's reductions."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype == torch.bool:
        return int(reduction == "min")
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return int(torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min)


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
@also_on_scalars
def _scatter(
    c: Call, x: Value, axis: int, indices: Value, source: Operand, reduction: str = "", with_self: bool = True
) -> Value:
    if 0 in indices.shape:
        return x
    updates = c.g.tensor(source, x.dtype)
    if updates.rank:
        updates = updates.op("Slice", c.g.sizes([0] * x.rank), indices.sizes())
    sizes, places, kind = (
        indices.sizes(),
        not_negative(indices, x.size(axis)),
        _REDUCTIONS.get(reduction, "none"),
    )

    def scattered(base: Value, values: Operand, kind: str) -> Value:
        spread = c.g.tensor(values, base.dtype).op("Expand", sizes)
        return base.op("ScatterElements", places, spread, axis=axis, reduction=kind)

    y = scattered(x if with_self else scattered(x, neutral(kind, x.dtype), "none"), updates, kind)
    if reduction != "mean":
        return y
    counts = scattered(c.g.full(all_sizes(x), int(with_self), torch.int64), 1, "add").op("Max", 1).to(x.dtype)
    return y / counts if x.dtype.is_floating_point else y // counts


@converts("scatter_add")
def _scatter_add(c: Call, x: Value, axis: int, indices: Value, source: Value) -> Any:
    return _scatter(c, x, axis, indices, source, "sum")


@converts("slice_scatter")
def _slice_scatter(
    c: Call, x: Value, source: Value, axis: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    start, end, source = start or 0, END if end is None else end, source.to(x.dtype)
    if 0 in source.shape:
        return x
    if step == 1:
        head = x.slice(axis, 0, start)
        # `end` may lie before `start`.
        rest = head.sizes().op("Gather", c.g.constant(axis)) + source.size(axis)
        return c.g.concat([head, source, x.slice(axis, rest, END)], axis)
    axis %= x.rank
    count = source.shape[axis]
    is_lane = isinstance(start, int) and isinstance(step, int) and 0 <= start < step
    if is_lane and count is not None and x.shape[axis] == count * step:
        # Writing each lane in turn, as RoPE does, then simplifies to one concat.
        sizes = [x.size(i) for i in range(x.rank)]
        lanes = x.reshape([*sizes[:axis], count, step, *sizes[axis + 1 :]])
        parts = [
            lanes.slice(axis + 1, 0, start),
            source.unsqueeze(axis + 1),
            lanes.slice(axis + 1, start + 1, END),
        ]
        return c.g.concat(parts, axis + 1).reshape(sizes)
    order = [axis, *range(axis), *range(axis + 1, x.rank)]
    rows = c.g.positions(x.size(axis)).slice(0, start, end, step).unsqueeze(1)
    return x.transpose(order).op("ScatterND", rows, source.transpose(order)).transpose(inverse(order))


@converts("select_scatter")
def _select_scatter(c: Call, x: Value, source: Value, axis: int, index: Size) -> Value:
    start = c.g.tensor(index) % x.size(axis)
    row = source.to(x.dtype).unsqueeze(axis)
    return c.g.concat([x.slice(axis, 0, start), row, x.slice(axis, start + 1, END)], axis)

"""Operators that make, view, join or pad tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ingot.torch._graph import Operand, Size, Value, static
from ingot.torch._operators.table import Call, converts, require, require_static

END = 2**63 - 1


def all_sizes(x: Value) -> list[Size]:
    return [x.size(axis) for axis in range(x.rank)]


def _result_sizes(c: Call, given: Sequence[Size]) -> list[Size]:
    known = map(static, c.result.shape)
    return [asked if size is None else size for size, asked in zip(known, given, strict=True)]


def memory_order(example: Any) -> list[int]:
    """The axes from the largest stride to the smallest. Those of size 1 keep their places."""
    order = list(range(len(getattr(example, "shape", ()))))
    strides = {axis: example.stride(axis) for axis in order if static(example.shape[axis]) != 1}
    hints = {axis: s.node.hint if isinstance(s, torch.SymInt) else s for axis, s in strides.items()}
    if all(hints.values()):
        for place, axis in zip(hints, sorted(hints, key=lambda axis: -hints[axis]), strict=True):
            order[place] = axis
    return order


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@converts("convert_element_type", library="prims")
@converts("alias", "detach", "clone", "lift_fresh_copy", "_to_copy")
def _same(c: Call, x: Value, *_: Any) -> Value:
    return x


@converts("copy")
def _copy(c: Call, destination: Value, source: Operand, *_: Any) -> Value:
    return c.g.full(all_sizes(destination), source, c.dtype)


@converts("sym_size.int")
def _size(c: Call, x: Value, axis: int) -> Size:
    return x.size(axis)


@converts("sym_numel")
def _count(c: Call, x: Value) -> Value:
    return x.op("Size", dtype=torch.int64)


@converts("_local_scalar_dense", "item")
def _item(c: Call, x: Value) -> Value:
    return x.reshape([])


@converts("view", "_unsafe_view")
def _view(c: Call, x: Value, sizes: list[Size]) -> Value:
    return x.reshape(_result_sizes(c, sizes))


@converts("permute")
def _permute(c: Call, x: Value, order: list[int]) -> Value:
    return x.transpose([axis % x.rank for axis in order])


@converts("unsqueeze")
def _unsqueeze(c: Call, x: Value, axis: int) -> Value:
    return x.unsqueeze(axis)


@converts("squeeze.dims")
def _squeeze(c: Call, x: Value, axes: list[int]) -> Value:
    ones = [axis for axis in axes if x.rank and x.shape[axis] == 1]
    return x.op("Squeeze", c.g.sizes(ones)) if ones else x


@converts("expand")
def _expand(c: Call, x: Value, sizes: list[Size], *_: Any) -> Value:
    return x.op("Expand", c.g.sizes([1 if size == -1 else size for size in sizes]))


@converts("repeat")
def _repeat(c: Call, x: Value, counts: list[Size]) -> Value:
    return x.unsqueeze(*range(len(counts) - x.rank)).op("Tile", c.g.sizes(counts))


@converts("slice.Tensor")
def _slice(c: Call, x: Value, axis: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return x.slice(axis, start or 0, END if end is None else end, step)


@converts("select.int")
def _select(c: Call, x: Value, axis: int, index: Size) -> Value:
    return x.op("Gather", c.g.tensor(index), axis=axis)


@converts("split_with_sizes")
def _split(c: Call, x: Value, sizes: list[Size], axis: int) -> list[Value]:
    return c.g.ops("Split", [x, c.g.sizes(sizes)], [x.dtype] * len(sizes), axis=axis)


@converts("cat")
def _cat(c: Call, parts: list[Value], axis: int) -> Value:
    # A vector with no elements may be joined to anything.
    joined = [part.to(c.dtype) for part in parts if part.shape != [0]]
    return c.g.concat(joined, axis) if joined else parts[0]


@converts("flip")
def _flip(c: Call, x: Value, axes: list[int]) -> Value:
    for axis in axes if x.rank else ():
        x = x.slice(axis, -1, -END, -1)
    return x


@converts("roll")
def _roll(c: Call, x: Value, shifts: list[Size], axes: list[int]) -> Value:
    if 0 in x.shape:
        return x
    sizes = all_sizes(x)
    y = x if axes else x.reshape([-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size: Any = sizes[axis] if axes else math.prod(sizes)
        cut = size - (c.g.tensor(shift) if isinstance(size, Value) else shift) % size
        y = c.g.concat([y.slice(axis, cut, END), y.slice(axis, 0, cut)], axis)
    return y.reshape(sizes)


@converts("unfold")
def _unfold(c: Call, x: Value, axis: int, size: int, step: int) -> Value:
    if not x.rank:
        return x.unsqueeze(0).slice(0, 0, size)
    axis %= x.rank
    starts = c.g.positions((x.size(axis) - size) // step + 1) * step
    windows = x.op("Gather", starts.unsqueeze(1) + c.g.positions(size), axis=axis)
    return windows.transpose([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


def _flat_diagonal(x: Value, offset: int, rows: int, columns: int) -> tuple[Value, Value, list[int]]:
    """`x` with its matrices flattened into a last axis, the diagonal's places there, and the axes' order."""
    require_static(offset)
    rows, columns = rows % x.rank, columns % x.rank
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    height, width = x.size(rows), x.size(columns)
    order = [*others, rows, columns]
    flat = x.transpose(order).reshape([*map(x.size, others), height * width])
    length = x.graph.tensor(height + min(offset, 0)).op("Min", width - max(offset, 0)).op("Max", 0)
    first = offset if offset >= 0 else -offset * width
    return flat, x.graph.positions(length) * (width + 1) + first, order


@converts("diagonal")
def diagonal(c: Call, x: Value, *settings: int) -> Value:
    flat, places, _ = _flat_diagonal(x, *settings)
    return flat.op("Gather", places, axis=-1)


@converts("diagonal_scatter")
def _diagonal_scatter(c: Call, x: Value, source: Value, *settings: int) -> Value:
    flat, places, order = _flat_diagonal(x, *settings)
    written = flat.op("ScatterElements", places.op("Expand", source.sizes()), source.to(x.dtype), axis=-1)
    return written.reshape([x.size(axis) for axis in order]).transpose(inverse(order))


def layout_of(example: torch.Tensor) -> list[str]:
    spans = [(n, stride) for n, stride in zip(example.shape, example.stride(), strict=True) if static(n) != 1]
    return [str(each) for each in (tuple(example.shape), spans, example.storage_offset())]


@converts("as_strided")
def _as_strided(c: Call, x: Value, sizes: list[Size], strides: list[Size], offset: Size | None) -> Value:
    if layout_of(x.example) == layout_of(c.result):
        return x
    require_static(sizes, strides, offset)
    order = memory_order(x.example)
    require(None not in x.shape and x.example.permute(order).is_contiguous(), "of a tensor with gaps")
    first = static(c.result.storage_offset() - x.example.storage_offset())
    reach: Any = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    require(first is not None and 0 <= first < x.example.numel() - reach, "beyond its operand")
    index = c.g.constant(first)
    for size, stride in zip(sizes, strides, strict=True):
        index = index.unsqueeze(-1) + c.g.positions(size) * stride
    return x.transpose(order).reshape([-1]).op("Gather", index)


def _pad(mode: str, c: Call, x: Value, amounts: list[Size], fill: Operand = 0) -> Value:
    axes = [-1 - axis for axis in range(len(amounts) // 2)]
    pads = c.g.sizes([*amounts[::2], *amounts[1::2]])
    settings = c.g.tensor(fill, x.dtype), c.g.sizes(axes)
    if mode == "constant" or all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return x.op("Pad", pads, *settings, mode=mode)
    # ONNX crops first, but PyTorch may reflect or repeat what it crops.
    return x.op("Pad", pads.op("Max", 0), *settings, mode=mode).op("Pad", pads.op("Min", 0), *settings)


converts("constant_pad_nd")(partial(_pad, "constant"))
converts(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "reflect"))
converts(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "edge"))


def _triangle(upper: bool, c: Call, x: Value, offset: Size) -> Value:
    return x.op("Trilu", c.g.tensor(offset), upper=upper)


converts("triu")(partial(_triangle, True))
converts("tril")(partial(_triangle, False))


@converts("full")
def _full(c: Call, sizes: list[Size], fill: Operand, *_: Any) -> Value:
    return c.g.full(sizes, fill, c.dtype)


@converts("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(c: Call, sizes: list[Size], *_: Any) -> Value:
    return c.g.full(sizes, 0, c.dtype)


@converts("full_like", "fill.Scalar", "fill.Tensor")
def _full_like(c: Call, x: Value, fill: Operand, *_: Any) -> Value:
    return c.g.full(all_sizes(x), fill, c.dtype)


@converts("scalar_tensor")
def _scalar(c: Call, number: Operand, *_: Any) -> Value:
    return c.g.tensor(number, c.dtype)


@converts("arange.start_step")
def _arange(c: Call, start: Operand, end: Operand, step: Operand, *_: Any) -> Value:
    bounds = (start, end, step)
    is_real = any(x.dtype.is_floating_point if isinstance(x, Value) else isinstance(x, float) for x in bounds)
    is_whole = not is_real or all(not isinstance(x, Value) and x == int(x) for x in bounds)
    require(is_whole or c.dtype.is_floating_point, "of integers between fractions")
    return c.g.op("Range", *(c.g.tensor(x, torch.float64 if is_real else torch.int64) for x in bounds))


@converts("iota", library="prims")
def _iota(c: Call, length: Size, start: Size, step: Size, *_: Any) -> Value:
    return c.g.positions(length) * step + start

"""Operators over runs of rows and over bins: embedding bags, repeats, histograms and grouped products."""

from typing import Any

import torch

from ingot.torch._graph import Size, Value
from ingot.torch._operators.assertions import has_none
from ingot.torch._operators.indexing import not_negative
from ingot.torch._operators.pointwise import widened
from ingot.torch._operators.table import Call, converts, require, require_static


def _totals(bins: Value, count: Size, weights: Value) -> Value:
    """The sum of the weights in each bin. Those of the bin `count` are dropped."""
    g = bins.graph
    spread = weights.op("Expand", bins.sizes())
    return (
        g.full([count + 1], 0, weights.dtype)
        .op("ScatterElements", bins, spread, reduction="add")
        .slice(0, 0, count)
    )


def _boundaries_passed(boundaries: Value, length: Size) -> Value:
    """For each position, how many of the boundaries are at or before it."""
    g = boundaries.graph
    bins = not_negative(boundaries.to(torch.int64).op("Min", length), length + 1)
    return _totals(bins, length, g.constant(1)).op("CumSum", g.constant(0))


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(c: Call, table: Value, indices: Value, offsets: Value, *settings: Any) -> list[Value]:
    _, mode, _, weights, has_last_offset, padding = settings
    require_static(mode, has_last_offset, padding)
    attributes = {"mode": ("sum", "mean", "max")[mode], "include_last_offset": int(has_last_offset)}
    y = table.op("ingot.EmbeddingBag", indices, offsets, weights, padding_idx=padding, **attributes)
    return c.only_first(y)


@converts("repeat_interleave.Tensor")
def _repeated_positions(c: Call, repeats: Value, length: Size | None) -> Value:
    repeats = repeats.to(torch.int64)
    total = repeats.op("ReduceSum", keepdims=0)
    c.g.check(has_none(repeats.compare("Less", 0)), "repeats can not be negative")
    if length is not None:
        c.g.check(total.compare("Equal", c.g.tensor(length)), "output_size is not the sum of the repeats")
    ends = repeats.op("Max", 0).op("CumSum", c.g.constant(0))
    positions = _boundaries_passed(ends, total.op("Max", 0) if length is None else length)
    return positions.op("Min", repeats.op("Size", dtype=torch.int64) - 1)


@converts("bincount")
def _bin_counts(c: Call, x: Value, weights: Value | None, least: Size) -> Value:
    x = x.to(torch.int64)
    count = c.g.concat([x + 1, c.g.sizes([least])], 0).op("ReduceMax", keepdims=0)
    return _totals(not_negative(x, count + 1), count, c.g.tensor(weights or 1, c.dtype))


@converts("histc")
def _histogram(c: Call, x: Value, count: Size, least: float, most: float) -> Value:
    require_static(least, most)
    require(0 not in x.shape, "of an empty tensor")
    values = x.reshape([-1]).to(widened(x.dtype) if x.dtype.is_floating_point else torch.int64)
    low, high = (c.g.constant(end, values.dtype) for end in (least, most))
    if least == most:
        low, high = (values.op(op_type, keepdims=0) for op_type in ("ReduceMin", "ReduceMax"))
        margin = low.compare("Equal", high).to(values.dtype)
        low, high = low - margin, high + margin
        c.g.check((high - low).to(torch.float64).compare("Less", torch.inf), "histc: the range is not finite")
    bins = (
        ((values - low) * c.g.tensor(count, values.dtype) / (high - low)).to(torch.int64).op("Min", count - 1)
    )
    is_inside = values.compare("GreaterOrEqual", low).op("And", values.compare("LessOrEqual", high))
    return _totals(is_inside.where(bins, count), count, c.g.constant(1))


@converts("grouped_mm_fallback", library="transformers")
@converts("_grouped_mm")
def _grouped_product(c: Call, x: Value, weights: Value, ends: Value | None, *settings: Any) -> Value:
    """Each run of rows has its own matrix. The rows after the last run, which are unspecified, give zeros."""
    require(
        all(each is None for each in settings) and weights.rank == 3, "with a bias, a type or runs of columns"
    )
    if ends is None:
        return x.op("MatMul", weights)
    require(x.rank == 2, "with runs of columns")
    groups = _boundaries_passed(ends, x.size(0)).unsqueeze(1)
    y = x.op("GroupedMatMul", weights, groups.op("Min", weights.size(0) - 1)).op("Squeeze", c.g.sizes([1]))
    return groups.compare("Less", c.g.tensor(weights.size(0))).where(y, 0)

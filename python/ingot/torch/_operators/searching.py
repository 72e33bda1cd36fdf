"""Operators that look for elements by their order: searches, medians and unique values."""

import math
from functools import partial
from typing import Any

import torch

from ingot.torch._graph import Operand, Size, Value
from ingot.torch._operators.movement import END, all_sizes
from ingot.torch._operators.table import Call, also_on_scalars, converts, require

# A search halves its range this often if the length varies, which no tensor outlasts.
_MOST_HALVINGS = 40


def search_sorted(rows: Value, length: Size, values: Value, *, takes_last: bool, is_vector: bool) -> Value:
    """Binary search along the last axis. It probes where PyTorch does, so a NaN has the same effect."""
    g = rows.graph
    low = g.constant(0).op("Expand", values.sizes())
    high = low + length
    for _ in range(length.bit_length() if isinstance(length, int) else _MOST_HALVINGS):
        middle = (low + high) / 2
        probe = rows.op("Gather" if is_vector else "GatherElements", middle.op("Min", length - 1), axis=-1)
        is_past = probe.compare("Greater" if takes_last else "GreaterOrEqual", values)
        goes_up = is_past.op("Not").op("And", low.compare("Less", high))
        low, high = goes_up.where(middle + 1, low), goes_up.where(high, middle)
    return low


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def _search(
    c: Call, rows: Value, values: Operand, _: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    dtype = torch.result_type(rows.example, getattr(values, "example", values))
    ordered = rows.op("GatherElements", sorter, axis=-1) if sorter else rows
    settings = {"takes_last": right or side == "right", "is_vector": rows.rank == 1}
    return search_sorted(ordered.to(dtype), rows.size(-1), c.g.tensor(values, dtype), **settings)


@converts("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(c: Call, values: Operand, boundaries: Value, is_int32: bool, right: bool) -> Value:
    return _search(c, boundaries, values, is_int32, right, None, None)


def _sorted(x: Value, length: Size, axis: int) -> list[Value]:
    """Stable, with NaN last."""
    keys = x.to(torch.uint8) if x.dtype == torch.bool else x
    return x.graph.ops(
        "TopK", [keys, x.graph.sizes([length])], [keys.dtype, torch.int64], axis=axis, largest=0
    )


def _dropped(results: list[Value], axis: int, keeps: bool) -> list[Value]:
    return results if keeps else [y.op("Squeeze", y.graph.sizes([axis])) for y in results]


@converts("kthvalue")
@also_on_scalars
def _kth_value(c: Call, x: Value, k: Size, axis: int, keeps: bool) -> list[Value]:
    return _dropped([y.slice(axis, -1, END) for y in _sorted(x, k, axis)], axis, keeps)


def _median_along(x: Value, length: Size, axis: int, skips_nan: bool) -> list[Value]:
    """The lower median. Unless it `skips_nan`, the first NaN wins."""
    g = x.graph
    numbers = x.compare("Equal", x).to(torch.int64).op("ReduceSum", g.sizes([axis]))
    if skips_nan:
        place = (numbers.compare("Greater", 0).where(numbers, length) - 1) / 2
    else:
        place = numbers.compare("Less", g.tensor(length)).where(numbers, (length - 1) // 2)
    return [y.op("GatherElements", place, axis=axis) for y in _sorted(x, length, axis)]


@also_on_scalars
def _median(c: Call, x: Value, axis: int, keeps: bool, skips_nan: bool) -> list[Value]:
    return _dropped(_median_along(x, x.size(axis), axis, skips_nan), axis, keeps)


def _median_of_all(skips_nan: bool, c: Call, x: Value) -> Value:
    if 0 in x.shape:
        return c.g.constant(torch.nan, x.dtype)
    return _median_along(x.reshape([-1]), x.op("Size", dtype=torch.int64), 0, skips_nan)[0].reshape([])


for _name, _skips in (("median", False), ("nanmedian", True)):
    converts(_name)(partial(_median_of_all, _skips))
    converts(f"{_name}.dim")(lambda c, x, axis, keeps, skips=_skips: _median(c, x, axis, keeps, skips))


def _runs(rows: Value, length: Size, other_axes: list[int]) -> list[Value]:
    """Of equal neighbours along the first axis: where each run starts, each row's run, and their lengths."""
    g = rows.graph
    places = g.positions(length)
    same = rows.compare("Equal", rows.op("Gather", (places - 1).op("Max", 0))).to(torch.uint8)
    same = same.op("ReduceMin", g.sizes(other_axes), keepdims=0) if other_axes else same
    is_first = same.compare("Equal", 0).op("Or", places.compare("Equal", 0))
    starts = places.op("Compress", is_first, axis=0)
    ends = g.concat([starts, g.sizes([length])], 0).slice(0, 1, END)
    return [starts, is_first.to(torch.int64).op("CumSum", g.constant(0)) - 1, ends - starts]


def _as_asked(c: Call, results: list[Value]) -> list[Value]:
    """PyTorch gives an empty vector for what was not asked for."""
    pairs = zip(results, c.result, strict=False)
    return [c.g.sizes([]) if str(list(example.shape)) == "[0]" else y for y, example in pairs]


def _require_true_types(c: Call, *asked: bool) -> None:
    """Some versions of PyTorch trace the inverse and the counts as having the type of the input."""
    require(
        not any(asked) or c.result[1].dtype == torch.int64, "with indices that are traced as another type"
    )


@converts("_unique", "_unique2")
def _unique(c: Call, x: Value, _sorts: bool, *asked: bool) -> list[Value]:
    """Unlike ONNX's operator, this keeps each NaN."""
    _require_true_types(c, *asked)
    length = x.op("Size", dtype=torch.int64)
    values, order = _sorted(x.reshape([-1]), length, 0)
    starts, numbers, counts = _runs(values, length, [])
    inverse = numbers.op("ScatterElements", order, numbers).reshape(all_sizes(x))
    return _as_asked(c, [values.op("Gather", starts), inverse, counts])


@converts("unique_dim")
def _unique_slices(c: Call, x: Value, axis: int, _sorts: bool, *asked: bool) -> list[Value]:
    _require_true_types(c, *asked)
    values, _first, inverse, counts = c.g.ops("Unique", [x], [x.dtype, *[torch.int64] * 3], axis=axis)
    return [values, inverse, counts]


@converts("unique_consecutive")
def _unique_consecutive(c: Call, x: Value, inverts: bool, counts_them: bool, axis: int | None) -> list[Value]:
    _require_true_types(c, inverts, counts_them)
    if axis is None or not x.rank:
        flat = x.reshape([-1])
        starts, numbers, counts = _runs(flat, x.op("Size", dtype=torch.int64), [])
        return _as_asked(c, [flat.op("Gather", starts), numbers.reshape(all_sizes(x)), counts])
    axis %= x.rank
    rows = x.transpose([axis, *range(axis), *range(axis + 1, x.rank)])
    starts, numbers, counts = _runs(rows, x.size(axis), list(range(1, x.rank)))
    return [x.op("Gather", starts, axis=axis), numbers, counts]


@converts("nonzero_static")
def _nonzero_static(c: Call, x: Value, size: Size, fill: int) -> Value:
    """The nth element that is not zero lies where the running count reaches n, so the host need not wait."""
    if not x.rank or 0 in x.shape:
        return c.g.full([size, x.rank], fill, torch.int64)
    counts = x.to(torch.bool).reshape([-1]).to(torch.int64).op("CumSum", c.g.constant(0))
    length: Any = math.prod(all_sizes(x))
    place = search_sorted(counts, length, c.g.positions(size), takes_last=True, is_vector=True)
    is_found, columns = place.compare("Less", c.g.tensor(length)), []
    for extent in reversed(all_sizes(x)):
        columns.append(is_found.where(place % extent, fill).unsqueeze(1))
        place = place / extent
    return c.g.concat(columns[::-1], 1)

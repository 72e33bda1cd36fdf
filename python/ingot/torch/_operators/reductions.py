"""Reductions, scans and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ingot.torch._graph import Size, Value
from ingot.torch._operators.pointwise import widened
from ingot.torch._operators.table import Call, also_on_scalars, converts, require_static

Axes = int | Sequence[int] | None


def _listed(x: Value, axes: Axes) -> list[int]:
    """No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
    return listed if x.rank else []


def _reduced(op_type: str, x: Value, axes: list[int], keeps: bool) -> Value:
    return x.op(op_type, x.graph.sizes(axes), keepdims=keeps) if axes else x


def _orderable(x: Value) -> Value:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


def _reduce(op_type: str, c: Call, x: Value, axes: Axes = None, keeps: bool = False, *_: Any) -> Value:
    return _reduced(op_type, _orderable(x.to(c.dtype)), _listed(x, axes), keeps)


def _reduce_all(op_type: str, c: Call, x: Value, *_: Any) -> Value:
    return _reduce(op_type, c, x)


def _position(op_type: str, c: Call, x: Value, axis: int | None, keeps: bool) -> Value:
    if axis is None or not x.rank:
        flat = _orderable(x).reshape([-1]).op(op_type, dtype=torch.int64)
        return flat.reshape([1] * x.rank if keeps else [])
    return _orderable(x).op(op_type, axis=axis, keepdims=keeps, dtype=torch.int64)


def _extreme(kind: str, c: Call, x: Value, axis: int, keeps: bool) -> list[Value]:
    return [_reduce(f"Reduce{kind}", c, x, axis, keeps), _position(f"Arg{kind}", c, x, axis, keeps)]


@also_on_scalars
def _along(c: Call, x: Value, axis: int, op_type: str) -> Value:
    y = x.to(c.dtype)
    return y.op(op_type, c.g.constant(axis)) if op_type.startswith("Cum") else y.op(op_type, axis=axis)


@also_on_scalars
def _running_extreme(c: Call, x: Value, axis: int, op_type: str) -> list[Value]:
    """The position is that of the last element to equal the extreme, or of the last NaN."""
    x, along = _orderable(x), c.g.constant(axis)
    extremes = x.op(op_type, along)
    is_best = x.compare("Equal", extremes).op("Or", x.compare("Equal", x).op("Not"))
    places = c.g.positions(x.size(axis)).unsqueeze(*range(1, x.rank - axis % x.rank))
    return [extremes, is_best.where(places, 0).op("ingot.CumMax", along)]


def _with_operator(converter: Callable[..., Any], op_type: str, c: Call, x: Value, axis: int, *_: Any) -> Any:
    return converter(c, x, axis, op_type)


converts("cummax")(partial(_with_operator, _running_extreme, "ingot.CumMax"))
converts("cummin")(partial(_with_operator, _running_extreme, "ingot.CumMin"))
for _name in ("sum", "mean", "prod"):
    converts(_name)(partial(_reduce_all, f"Reduce{_name.capitalize()}"))
converts("sum.dim_IntList")(partial(_reduce, "ReduceSum"))
converts("mean.dim")(partial(_reduce, "ReduceMean"))
converts("prod.dim_int")(partial(_reduce, "ReduceProd"))
for _name in ("max", "min"):
    converts(_name, f"a{_name}")(partial(_reduce, f"Reduce{_name.capitalize()}"))
    converts(f"arg{_name}")(partial(_position, f"Arg{_name.capitalize()}"))
    converts(f"{_name}.dim")(partial(_extreme, _name.capitalize()))
for _name, _op_type in {
    "_softmax": "Softmax", "_log_softmax": "LogSoftmax", "cumsum": "CumSum", "cumprod": "CumProd",
    "logcumsumexp": "LogCumSumExp", "_logcumsumexp": "LogCumSumExp",
}.items():  # fmt: skip
    converts(_name)(partial(_with_operator, _along, _op_type))


@converts("any", "any.dim", "any.dims")
def _any(c: Call, x: Value, axes: Axes = None, keeps: bool = False) -> Value:
    listed = [] if axes == [] else _listed(x, axes)
    return _reduced("ReduceMax", _orderable(x.to(torch.bool)), listed, keeps)


def _moments(x: Value, dtype: torch.dtype, axes: Axes, correction: float | None, keeps: bool) -> list[Value]:
    """The variance and the mean, in `dtype`."""
    require_static(correction)
    listed = _listed(x, axes)
    wide = x.to(dtype)
    elements: Any = math.prod(map(x.size, listed))
    count = x.graph.tensor(elements, dtype)
    deviation = wide - _reduced("ReduceMean", wide, listed, True)
    # Each term is divided, since a sum of squares may overflow where their mean does not.
    variance = _reduced("ReduceSum", deviation * (deviation * count.op("Reciprocal")), listed, keeps)
    freedom = (count - (1 if correction is None else correction)).op("Max", 0)
    return [variance * (count / freedom), _reduced("ReduceMean", wide, listed, keeps)]


@converts("var_mean.correction")
def _variance_and_mean(c: Call, x: Value, *settings: Any) -> list[Value]:
    return _moments(x, widened(x.dtype), *settings)


@converts("std_mean.correction")
def _deviation_and_mean(c: Call, x: Value, *settings: Any) -> list[Value]:
    """Eager mode's CPU kernel has the range of float64 for the variance of float32."""
    dtype = torch.float64 if x.dtype == torch.float32 and x.example.is_cpu else widened(x.dtype)
    variance, mean = _moments(x, dtype, *settings)
    return [variance.op("Sqrt"), mean]


@converts("var.correction")
def _variance(c: Call, *arguments: Any) -> Value:
    return _variance_and_mean(c, *arguments)[0]


@converts("std.correction")
def _deviation(c: Call, *arguments: Any) -> Value:
    return _deviation_and_mean(c, *arguments)[0]


@converts("topk")
@also_on_scalars
def _top(c: Call, x: Value, count: Size, axis: int, largest: bool, *_: Any) -> list[Value]:
    x = _orderable(x)
    return c.g.ops("TopK", [x, c.g.sizes([count])], [x.dtype, torch.int64], axis=axis, largest=largest)


@converts("sort")
def _sort(c: Call, x: Value, axis: int, descending: bool) -> Any:
    return _top(c, x, x.size(axis) if x.rank else 1, axis, descending)


@converts("sort.stable")
def _stable_sort(c: Call, x: Value, stable: bool, axis: int, descending: bool) -> Any:
    return _sort(c, x, axis, descending)

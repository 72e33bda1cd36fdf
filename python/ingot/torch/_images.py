"""Pooling, resizing and sampling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ingot.torch._graph import Size, Value, static
from ingot.torch._layers import for_each_axis
from ingot.torch._pointwise import widened
from ingot.torch._table import Call, converts, require, require_static


def _window(count: int, sizes: list[int], strides: list[int], pads: list[int], ceil: bool) -> dict[str, Any]:
    return {
        "kernel_shape": for_each_axis(sizes, count),
        "strides": for_each_axis(strides or sizes, count),
        "pads": for_each_axis(pads, count) * 2,
        "ceil_mode": ceil,
    }


def _batched(x: Value, count: int) -> tuple[Value, Callable[[Value], Value]]:
    """`x` with a batch axis before its channels, and the function that undoes that."""
    if x.rank == count + 2:
        return x, lambda y: y
    return x.unsqueeze(0), lambda y: y.op("Squeeze", x.graph.sizes([0]))


def _max_pool(count: int, c: Call, x: Value, *settings: Any) -> list[Value]:
    sizes, strides, pads, dilations, ceil = settings
    window = _window(count, sizes, strides, pads, ceil) | {"dilations": for_each_axis(dilations, count)}
    images, restore = _batched(x, count)
    if 1 not in c.used:
        return [restore(images.op("MaxPool", **window))]
    maxima, places = c.g.ops("MaxPool", [images], [x.dtype, torch.int64], **window)
    pixels: Any = math.prod(x.size(axis) for axis in range(-count, 0))
    return [restore(maxima), restore(places % pixels)]


def _average_pool(count: int, c: Call, x: Value, *settings: Any) -> Value:
    sizes, strides, pads, ceil, counts_pads, divisor = settings
    require(divisor is None and x.dtype.is_floating_point, "of integers, or with divisor_override")
    images, restore = _batched(x, count)
    window = _window(count, sizes, strides, pads, ceil)
    return restore(images.op("AveragePool", count_include_pad=counts_pads, **window))


def _adaptive_average_pool(c: Call, x: Value, outputs: list[Size]) -> Value:
    count = len(outputs)
    inputs = [x.size(axis) for axis in range(-count, 0)]
    pairs = list(zip(inputs, outputs, strict=True))
    window = [a // b for a, b in pairs if isinstance(a, int) and isinstance(b, int) and b and a % b == 0]
    if len(window) == count:
        return _average_pool(count, c, x, window, window, [0], False, True, None)
    # Uneven windows are gathered. A product with a matrix of their weights would spread one infinity to all.
    y = x.to(widened(x.dtype))
    for size, wanted in reversed(pairs):
        number = c.g.positions(wanted).unsqueeze(1)
        first, end = number * size / wanted, ((number + 1) * size + wanted - 1) / wanted
        place = first + c.g.positions(c.g.tensor(size) / c.g.tensor(wanted).op("Max", 1) + 2)
        windows = place.compare("Less", end).where(y.op("Gather", place.op("Min", end - 1), axis=-1), 0)
        y = (windows / (end - first).to(y.dtype)).op("ReduceSum", c.g.sizes([-1]), keepdims=0)
        y = y.transpose([*range(x.rank - count), x.rank - 1, *range(x.rank - count, x.rank - 1)])
    return y


for _count in (2, 3):
    converts(f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    converts(f"avg_pool{_count}d")(partial(_average_pool, _count))
    converts(f"_adaptive_avg_pool{_count}d")(_adaptive_average_pool)


def _resize(x: Value, sizes: list[Size] | None, scales: list[float] | None, **attributes: Any) -> Value:
    require_static(scales)
    g, axes = x.graph, list(range(2, x.rank))
    if scales and attributes["coordinate_transformation_mode"] == "align_corners":
        # Only the sizes matter then.
        lengths = [g.tensor(x.size(a), torch.float64) * s for a, s in zip(axes, scales, strict=True)]
        sizes = [length.to(torch.int64) for length in lengths]
    if sizes:
        return x.op("Resize", None, None, g.sizes(sizes), axes=axes, **attributes)
    return x.op("Resize", None, g.constant(scales, torch.float64), axes=axes, **attributes)


def _require_no_shortcut(c: Call, x: Value, scales: list[float] | None, *factors: int) -> None:
    """Some of PyTorch's kernels ignore a scale if a size grows by exactly one of these factors."""
    require_static(scales)
    for axis, scale in enumerate(scales or (), 2):
        size, wanted = x.example.shape[axis], c.result.shape[axis]
        # A size of 1 has one source either way, and a larger one rounds so only if the scale is this close.
        for factor in (factor for factor in factors if 0 < scale - factor < 0.5):
            reason = "with a scale_factor that its size rounds to a whole one"
            # torch.compile traces again for sizes that fail this guard, but an exported program cannot.
            require(not guard_or_false(wanted == size * factor), reason)
            if static(size) is None:
                length = c.g.tensor(x.size(axis))
                scaled = (length.to(torch.float64) * scale).to(torch.int64)
                is_plain = scaled.compare("Greater", length * factor).op("Or", length.compare("Less", 2))
                c.g.check(is_plain, f"PyTorch's kernels disagree on interpolation {reason}")


def _nearest(exact: bool, c: Call, x: Value, sizes: list[Size] | None, scales: list[float] | None) -> Value:
    _require_no_shortcut(c, x, scales, 1, 2)
    outputs: list[Any] = sizes or [
        (c.g.tensor(x.size(2 + i), torch.float64) * scale).to(torch.int64)
        for i, scale in enumerate(scales or ())
    ]
    factors = scales or [
        wanted / size if size and isinstance(wanted, int) else math.nan
        for wanted, size in zip(outputs, x.shape[2:], strict=True)
    ]
    if all(float(factor).is_integer() for factor in factors):
        return _resize(
            x,
            None,
            factors,
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    # PyTorch finds each source in float32, and which side of a boundary it falls on depends on that.
    y = x
    for i, wanted in enumerate(outputs):
        size = c.g.tensor(x.size(2 + i))
        step = 1 / scales[i] if scales else size.to(torch.float32) / c.g.tensor(wanted, torch.float32)
        sources = (c.g.positions(wanted).to(torch.float32) + (0.5 if exact else 0)) * step
        y = y.op("Gather", sources.to(torch.int64).op("Min", size - 1), axis=2 + i)
    return y


def _blend(
    c: Call, x: Value, sizes: list[Size] | None, aligns: bool, scales: list[float] | None, **attributes: Any
) -> Value:
    require(x.dtype.is_floating_point, "of integers")
    _require_no_shortcut(c, x, None if aligns else scales, 1)
    mapping = "align_corners" if aligns else "half_pixel"
    require(not (aligns and attributes.get("antialias")), "with align_corners")
    return _resize(x, sizes, scales, coordinate_transformation_mode=mapping, **attributes)


for _count in (1, 2, 3):
    converts(f"upsample_nearest{_count}d.vec")(partial(_nearest, False))
    converts(f"_upsample_nearest_exact{_count}d.vec")(partial(_nearest, True))
converts("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec")(
    partial(_blend, mode="linear")
)
converts("upsample_bicubic2d.vec")(partial(_blend, mode="cubic"))
converts("_upsample_bilinear2d_aa.vec")(partial(_blend, mode="linear", antialias=1, exclude_outside=1))
converts("_upsample_bicubic2d_aa.vec")(
    partial(_blend, mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
)


@converts("grid_sampler_2d", "grid_sampler_3d", "grid_sampler")
def _grid_sample(c: Call, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    return x.op(
        "GridSample",
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=aligns,
    )


@converts("col2im")
def _fold(c: Call, x: Value, image: list[Size], sizes: list[int], *settings: list[int]) -> Value:
    dilations, pads, strides = (for_each_axis(setting, 2) for setting in settings)
    columns, restore = _batched(x, 1)
    shapes = c.g.sizes(image), c.g.sizes(sizes)
    return restore(columns.op("Col2Im", *shapes, dilations=dilations, pads=pads * 2, strides=strides))

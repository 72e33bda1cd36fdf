"""Pooling, resizing and sampling."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ingot.torch._graph import Operand, Size, Value
from ingot.torch._operators.layers import for_each_axis
from ingot.torch._operators.movement import memory_order
from ingot.torch._operators.pointwise import widened
from ingot.torch._operators.table import Call, converts, require, require_static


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
    images, restore = _batched(x, count)
    window = _window(count, sizes, strides, pads, ceil)
    is_real = x.dtype.is_floating_point
    if divisor is None and is_real:
        return restore(images.op("AveragePool", count_include_pad=counts_pads, **window))
    means = images.to(widened(x.dtype) if is_real else torch.float64).op("AveragePool", **window)

    def taps(with_pads: bool) -> Value:
        """How many elements each window covers."""
        total = c.g.constant(1)
        for i, axis in enumerate(range(-count, 0)):
            pad, size = window["pads"][i], c.g.tensor(x.size(axis))
            starts = (
                c.g.positions(means.sizes().op("Gather", c.g.constant(axis))) * window["strides"][i] - pad
            )
            ends = (starts + window["kernel_shape"][i]).op("Min", size + pad * with_pads)
            total = total.unsqueeze(-1) * (ends - starts.op("Max", -pad * with_pads))
        return total

    sums = means * taps(False).to(means.dtype)
    sums = sums if is_real else sums.op("Round").to(torch.int64)
    return restore(sums / c.g.tensor(divisor or taps(counts_pads), sums.dtype))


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


def _scaled_sizes(x: Value, scales: list[float]) -> list[Value]:
    return [(x.graph.tensor(x.size(a), torch.float64) * s).to(torch.int64) for a, s in enumerate(scales, 2)]


def _resize(x: Value, sizes: Sequence[Size] | None, scales: Value | None, **attributes: Any) -> Value:
    axes = list(range(2, x.rank))
    if sizes:
        return x.op("Resize", None, None, x.graph.sizes(sizes), axes=axes, **attributes)
    return x.op("Resize", None, scales, axes=axes, **attributes)


def _shortcut_factors(c: Call, x: Value, mode: str) -> tuple[int, ...]:
    """Some of PyTorch's kernels ignore a scale if a size grows by exactly one of these factors."""
    if not c.result.is_cpu:
        return (1,) if "nearest" not in mode or x.rank == 4 else ()
    return {"nearest": (1, 2) if x.rank > 3 else (), "nearest-exact": (), "cubic": ()}.get(mode, (1,))


def _effective_scales(c: Call, x: Value, scales: list[float], mode: str) -> list[Operand]:
    """The scales that eager mode's kernel would use, on the device and with the layout that were traced."""
    require_static(scales)
    factors = _shortcut_factors(c, x, mode)
    # A size of 1 has one source either way, and a larger one rounds so only if the scale is this close.
    near = {i: f for i, scale in enumerate(scales) for f in factors if 0 < scale - f < 0.5}
    for i, scale in enumerate(scales if not c.result.is_cpu else ()):
        # A GPU's shortcuts vary with the kernel, so torch.compile leaves such sizes to it.
        if 0 < scale - 1 < 0.5:
            is_same = guard_or_false(c.result.shape[2 + i] == x.example.shape[2 + i])
            require(not is_same, "with a scale_factor that its size rounds to 1")
    if not near:
        return list(scales)
    outputs = _scaled_sizes(x, scales)
    applies = c.g.constant(True, torch.bool)
    if not c.result.is_cpu and "nearest" not in mode:
        same = (size.compare("Equal", c.g.tensor(x.size(axis))) for axis, size in enumerate(outputs, 2))
        applies = reduce(lambda a, b: a.op("And", b), same)
    elif c.result.is_cpu and mode == "nearest":
        # Only the channels-last kernel has the shortcut. Small images of any layout go to it too.
        is_last = memory_order(x.example)[-1] == 1
        applies = c.g.tensor(x.size(1) if is_last else 0).compare("Greater", 3)
        if x.rank == 4:
            applies = applies.op("Or", (outputs[0] + outputs[1]).compare("LessOrEqual", 128))
    result: list[Operand] = list(scales)
    for i, factor in near.items():
        is_whole = outputs[i].compare("Equal", c.g.tensor(x.size(2 + i)) * factor).op("And", applies)
        result[i] = is_whole.where(c.g.constant(factor, torch.float64), scales[i])
    return result


def _nearest(exact: bool, c: Call, x: Value, sizes: list[Size] | None, scales: list[float] | None) -> Value:
    used = _effective_scales(c, x, scales or [], "nearest-exact" if exact else "nearest")
    outputs: list[Any] = sizes or _scaled_sizes(x, scales or [])
    factors = scales or [
        wanted / size if size and isinstance(wanted, int) else math.nan
        for wanted, size in zip(outputs, x.shape[2:], strict=True)
    ]
    if all(float(factor).is_integer() for factor in factors):
        return _resize(
            x,
            None,
            c.g.constant(factors, torch.float64),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    # PyTorch finds each source in float32, and which side of a boundary it falls on depends on that.
    y = x
    for i, wanted in enumerate(outputs):
        size = c.g.tensor(x.size(2 + i))
        if scales:
            step = c.g.tensor(used[i], torch.float64).op("Reciprocal").to(torch.float32)
        else:
            step = size.to(torch.float32) / c.g.tensor(wanted, torch.float32)
        sources = (c.g.positions(wanted).to(torch.float32) + (0.5 if exact else 0)) * step
        y = y.op("Gather", sources.to(torch.int64).op("Min", size - 1), axis=2 + i)
    return y


def _blend(
    c: Call, x: Value, sizes: list[Size] | None, aligns: bool, scales: list[float] | None, **attributes: Any
) -> Value:
    require(x.dtype.is_floating_point, "of integers")
    require_static(scales)
    mapping = "align_corners" if aligns else "half_pixel"
    require(not (aligns and attributes.get("antialias")), "with align_corners")
    attributes["coordinate_transformation_mode"] = mapping
    if not scales or aligns:  # Only the sizes matter then.
        return _resize(x, sizes or _scaled_sizes(x, scales or []), None, **attributes)
    used = _effective_scales(c, x, scales, "antialias" if attributes.get("antialias") else attributes["mode"])
    return _resize(
        x, None, c.g.concat([c.g.tensor(s, torch.float64).unsqueeze(0) for s in used], 0), **attributes
    )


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

"""Matrix products, convolutions, attention and normalisation."""

from collections.abc import Sequence
from typing import Any

import torch

from ingot.torch._graph import Operand, Size, Value, static
from ingot.torch._operators.movement import all_sizes
from ingot.torch._operators.pointwise import scalar_type, scaled
from ingot.torch._operators.table import Call, converts, require, require_static


def for_each_axis(setting: Sequence[int], count: int) -> list[int]:
    require_static(setting)
    return list(setting) * count if len(setting) == 1 else list(setting)


def swap_last(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


@converts("mm", "bmm", "matmul")
def _matmul(c: Call, x: Value, y: Value) -> Value:
    return x.op("MatMul", y)


@converts("_int_mm")
def _integer_matmul(c: Call, x: Value, y: Value) -> Value:
    return x.op("MatMulInteger", y, dtype=torch.int32)


@converts("linear")
def _linear(c: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    if weights.rank == 2:
        # The quantizer looks for an initializer on the right.
        weights = weights.transpose([1, 0]) if weights.weight is None else c.g.weight(weights.weight.t())
    y = x.op("MatMul", weights)
    return y + bias.to(y.dtype) if bias else y


@converts("addmm", "baddbmm")
def _add_product(c: Call, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand) -> Value:
    """A term whose factor is zero is not computed, so its NaNs do not show."""
    if alpha == 0:
        product = c.g.full([*all_sizes(x)[:-1], y.size(-1)], 0, x.dtype)
    else:
        product = scaled(x.op("MatMul", y), alpha)
    if beta == 0:
        return product
    dtype = scalar_type(x.dtype, alpha, beta)
    return product.to(dtype) + scaled(bias, beta).to(dtype)


@converts("convolution")
def _convolution(
    c: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    is_transposed: bool,
    output_pads: list[int],
    groups: int,
) -> Value:
    require_static(groups)
    count = x.rank - 2
    window = {
        "strides": for_each_axis(strides, count),
        "pads": for_each_axis(pads, count) * 2,
        "dilations": for_each_axis(dilations, count),
    }
    if is_transposed:
        window["output_padding"] = for_each_axis(output_pads, count)
    return x.op("ConvTranspose" if is_transposed else "Conv", weights, bias, group=groups, **window)


@converts("scaled_dot_product_attention")
def _attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    shares_heads: bool,
) -> Value:
    require(dropout == 0, "with dropout")
    require_static(is_causal)
    operands = [query, key, value]
    require(all(0 not in x.shape for x in operands), "of empty tensors")
    rank = c.result.dim()
    traced = [str(size) for size in c.result.shape[:-2]]

    def leading(x: Value) -> list[str]:
        return [str(size) for size in x.example.shape[:-2]]

    batch = None
    if rank != 4 or leading(query) != traced or any(leading(x)[:1] != traced[:1] for x in operands):
        # ONNX has one batch axis and one of heads, and neither broadcasts.
        require(not shares_heads, "with enable_gqa and other than four axes")
        batch = (
            query.op("MatMul", key.transpose(swap_last(key.rank)))
            .op("MatMul", value)
            .op("Shape", end=-2, dtype=torch.int64)
        )
        heads = batch.slice(0, -1, rank) if rank > 2 else c.g.sizes([1])

        def folded(x: Value, last: Sequence[Size]) -> Value:
            spread = x.op("Expand", c.g.concat([batch, c.g.sizes(last)], 0))
            return spread.op("Reshape", c.g.concat([c.g.sizes([-1]), heads, c.g.sizes(last)], 0))

        if mask and rank > 4:
            mask = folded(mask, [query.size(-2), key.size(-2)])
        operands = [folded(x, all_sizes(x)[-2:]) for x in operands]
    else:
        require(key.rank == value.rank == 4 and leading(key) == leading(value), "with unlike keys and values")
    attributes: dict[str, Any] = {"is_causal": is_causal}
    # An attribute is fixed, and has only 32 bits.
    if isinstance(scale, Value) or (scale is not None and query.dtype == torch.float64):
        operands[0], scale = scaled(operands[0], scale).to(query.dtype), 1
    if scale is not None:
        attributes["scale"] = float(scale)
    y = c.g.op("Attention", *operands, mask, **attributes)
    if batch is None:
        return y
    return y.op("Reshape", c.g.concat([batch, c.g.sizes([query.size(-2), value.size(-1)])], 0))


def _affine(x: Value, parameter: Value | None, sizes: Sequence[Size], neutral: int) -> Value:
    return parameter.to(x.dtype) if parameter else x.graph.full(sizes, neutral, x.dtype)


def _normalized(x: Value, axes: Sequence[int], epsilon: float, *, centers: bool = True) -> Value:
    """For float64, whose epsilon would be rounded as an attribute."""
    if centers:
        x = x - x.op("ReduceMean", x.graph.sizes(axes))
    return x / ((x * x).op("ReduceMean", x.graph.sizes(axes)) + epsilon).op("Sqrt")


def _saved_statistics(x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    """The mean, and the reciprocal of the standard deviation."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.op("ReduceMean", x.graph.sizes(axes))
    variance = ((wide - mean) * (wide - mean)).op("ReduceMean", x.graph.sizes(axes))
    return [mean, (variance + epsilon).op("Sqrt").op("Reciprocal")]


@converts("native_layer_norm")
def _layer_norm(
    c: Call, x: Value, sizes: list[Size], scale: Value | None, shift: Value | None, epsilon: float
) -> list[Value]:
    require_static(epsilon)
    parameters, axes = (_affine(x, scale, sizes, 1), shift and shift.to(x.dtype)), range(-len(sizes), 0)
    if x.dtype == torch.float64:
        y = _normalized(x, axes, epsilon) * parameters[0]
        y = y + shift if shift else y
    else:
        y = x.op("LayerNormalization", *parameters, axis=axes[0], epsilon=float(epsilon))
    return (
        c.only_first(y) if 0 in x.shape or set(c.used) <= {0} else [y, *_saved_statistics(x, axes, epsilon)]
    )


@converts("rms_norm")
def _rms_norm(c: Call, x: Value, sizes: list[Size], scale: Value | None, epsilon: float | None) -> Value:
    require_static(epsilon)
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if x.dtype == torch.float64:
        return _normalized(x, range(-len(sizes), 0), epsilon, centers=False) * _affine(x, scale, sizes, 1)
    return x.op("RMSNormalization", _affine(x, scale, sizes, 1), axis=-len(sizes), epsilon=float(epsilon))


@converts("native_group_norm")
def _group_norm(c: Call, x: Value, scale: Value | None, shift: Value | None, *settings: Any) -> list[Value]:
    _, channels, _, groups, epsilon = settings
    require_static(groups, epsilon)
    parameters = _affine(x, scale, [channels], 1), _affine(x, shift, [channels], 0)
    if x.dtype == torch.float64 and 0 not in x.shape:
        y = _normalized(x.reshape([x.size(0), groups, -1]), [2], epsilon).reshape(all_sizes(x))
        factor, offset = (each.unsqueeze(*range(1, x.rank - 1)) for each in parameters)
        return c.only_first(y * factor + offset)
    return c.only_first(x.op("GroupNormalization", *parameters, num_groups=groups, epsilon=float(epsilon)))


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Call,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    require_static(epsilon)
    channels = x.shape[1]
    require(channels is not None or (scale and shift), "without weights, and with channels that vary")
    scale = scale or c.g.constant([1] * (channels or 0), mean.dtype)
    shift = shift or c.g.constant([0] * (channels or 0), mean.dtype)
    if x.dtype == torch.float64:  # An attribute has only 32 bits.
        variance, epsilon = variance + epsilon, 0
    y = x.op("BatchNormalization", scale, shift, mean, variance, epsilon=float(epsilon))
    if set(c.used) <= {0}:
        return [y]
    saved = [mean, (variance + epsilon).op("Sqrt").op("Reciprocal")]
    # The CPU's kernel saves nothing.
    return [y, *(each.slice(0, 0, 0) if static(c.result[1].numel()) == 0 else each for each in saved)]

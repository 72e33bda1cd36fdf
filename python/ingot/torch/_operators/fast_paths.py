"""Decompositions of the fused operators that torch.nn's transformer layers call in evaluation mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_KEY_PADDING = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    biases: Tensor,
    out_weights: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), weights.chunk(3), biases.chunk(3), strict=True)
    )
    allowed = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    if needs_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        shares = (scores if allowed is None else scores.where(allowed, -torch.inf)).softmax(-1)
        mixed, shown = shares @ v, shares.mean(1) if averages else shares
    else:
        mixed, shown = F.scaled_dot_product_attention(q, k, v, allowed), query.new_empty(0)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weights, out_bias), shown


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    weights, biases, out_weights, out_bias, uses_gelu, norm_is_first, epsilon = rest[:7]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        projections = weights, biases, out_weights, out_bias
        return _attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *up)), *down)

    for branch, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_is_first:
            x = x + branch(F.layer_norm(x, [width], *norm, epsilon))
        else:
            x = F.layer_norm(x + branch(x), [width], *norm, epsilon)
    return x


FAST_PATHS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}

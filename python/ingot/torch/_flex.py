"""FlexAttention as plain operators, in the form that the optimiser fuses into one attention kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import flex_attention
from torch.nn.attention.flex_attention import _vmap_for_bhqkv


def _spelt_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As in eager mode, only a block mask's `mask_mod` counts. The kernel finds the hidden blocks."""

    def for_each_head(x: Tensor) -> Tensor:
        batch, heads = query.shape[:2]
        return x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2)

    with torch.autocast(query.device.type, enabled=False):
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = (query @ for_each_head(key).mT).to(wide) * scale
        places = [torch.arange(size, device=query.device) for size in scores.shape]
        change = _vmap_for_bhqkv(score_mod, prefix=(0,), suffix=(None,) * len(score_buffers))
        keep = _vmap_for_bhqkv(block_mask[-1], prefix=(), suffix=(None,) * len(mask_buffers))
        with TransformGetItemToIndex():
            kept, changed = keep(*places, *mask_buffers), change(scores, *places, *score_buffers)
        scores = torch.where(kept, changed.to(wide), -math.inf)
        mixed = torch._safe_softmax(scores, -1).to(query.dtype) @ for_each_head(value)
        statistics = [(x / math.log(2)).float() for x in (scores.logsumexp(-1), scores.amax(-1))]
    # The result is laid out as the query is, and later views count on that.
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    laid_out = mixed.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    return laid_out, statistics[0], statistics[1]


def flex_attentions(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=flex_attention))


def spell_out_flex_attentions(graph: fx.Graph) -> None:
    """For a graph from Dynamo."""
    for node in flex_attentions(graph):
        with graph.inserting_before(node):
            plain = graph.call_function(_spelt_out, node.args, node.kwargs)
        node.replace_all_uses_with(plain, propagate_meta=True)
        graph.erase_node(node)

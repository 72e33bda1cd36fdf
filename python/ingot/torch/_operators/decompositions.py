"""Decompositions that PyTorch lacks, or whose own version differs from the eager kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _decomp
from torch.nn import functional as F

aten = torch.ops.aten
Rule = Callable[..., Any]

OWN: dict[Any, Rule] = {}
# No tensor is this long.
_PAST_ANY_END = 2**31 - 1 << 31


def _replaces(*operators: Any) -> Callable[[Rule], Rule]:
    """Registers a rule, which is given PyTorch's own and then the operator's arguments."""

    def register(rule: Rule) -> Rule:
        for op in operators:
            OWN[op] = functools.partial(rule, _decomp.decomposition_table.get(op))
        return rule

    return register


@_replaces(*_decomp.get_decompositions([aten.linspace, aten.logspace]))
def _unless_integral(rule: Rule, *arguments: Any, **keywords: Any) -> Any:
    """The rule rounds to integers at another step than the eager kernel does."""
    dtype = keywords.get("dtype")
    return rule(*arguments, **keywords) if dtype is None or dtype.is_floating_point else NotImplemented


@_replaces(aten.miopen_batch_norm.default)
def _miopen_batch_norm(
    _: Rule,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    trains: bool,
    *rest: float,
) -> Any:
    if trains:  # Its schema does not show that it writes the statistics.
        return NotImplemented
    y = aten._native_batch_norm_legit_no_training(x, scale, shift, mean, variance, *rest)[0]
    return y, scale.new_zeros(0), scale.new_zeros(0)


@_replaces(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_attention(
    _: Rule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """PyTorch's rule gives the attention weights in place of the log-sum-exp."""
    if dropout or (is_causal and attn_mask is not None):
        return NotImplemented
    group = query.size(1) // key.size(1)
    y = F.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=bool(group != 1)
    )
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).repeat_interleave(group, 1).mT
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    sums = scores.logsumexp(-1)
    return y, sums.where(sums != -torch.inf, 0).mT.contiguous().mT


@_replaces(aten.addmv.default)
def _addmv(_: Rule, bias: Tensor, matrix: Tensor, vector: Tensor, **factors: float) -> Tensor:
    """PyTorch's rule multiplies by an `alpha` of zero, where the kernel skips the product."""
    return torch.addmm(bias.unsqueeze(-1), matrix, vector.unsqueeze(-1), **factors).squeeze(-1)


def _refusing_negatives(indices: Tensor) -> Tensor:
    """For a rule that uses `index_put`, which would count a negative index from the end."""
    return indices.long().where(indices >= 0, _PAST_ANY_END)


@_replaces(aten.index_add.default, aten.index_copy.default)
def _write_slices(rule: Rule, x: Tensor, axis: int, indices: Tensor, *rest: Any, **keywords: Any) -> Any:
    return rule(x, axis, _refusing_negatives(indices), *rest, **keywords)


@_replaces(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(rule: Rule, x: Tensor, indices: Tensor, sizes: list[int], *rest: Any) -> Any:
    """The rule takes an index past one plane for a place in the next."""
    is_inside = (indices >= 0) & (indices < functools.reduce(lambda a, b: a * b, sizes))
    return rule(x, indices.where(is_inside, _PAST_ANY_END), sizes, *rest)


@_replaces(aten.binary_cross_entropy.default)
def _binary_cross_entropy(rule: Rule, x: Tensor, target: Tensor, *rest: Any, **keywords: Any) -> Any:
    for name, values in (("input", x), ("target", target)):
        aten._assert_async.msg(
            ((values >= 0) & (values <= 1)).all(), f"all elements of {name} should be between 0 and 1"
        )
    return rule(x, target, *rest, **keywords)


@_replaces(aten.masked_scatter.default)
def _masked_scatter(_: Rule, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """A source that is too short is an index out of range."""
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x).contiguous()

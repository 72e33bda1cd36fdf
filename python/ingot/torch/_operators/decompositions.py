"""Decompositions that PyTorch lacks, or whose own version differs from the eager kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _decomp
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.utils._pytree import tree_map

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


def _as_view(view: Rule, _: Rule, *arguments: Any) -> Any:
    return tree_map(lambda y: y.clone(memory_format=torch.contiguous_format), view(*arguments))


_replaces(aten.view_copy.default)(functools.partial(_as_view, aten.reshape))
_replaces(aten.narrow_copy.default)(functools.partial(_as_view, aten.narrow))
_replaces(aten.permute_copy.default)(functools.partial(_as_view, aten.permute))
_replaces(aten.as_strided_copy.default)(functools.partial(_as_view, aten.as_strided))
_replaces(aten.unbind_copy.int)(functools.partial(_as_view, aten.unbind))


@_replaces(aten.cholesky.default)
def _cholesky(_: Rule, x: Tensor, upper: bool = False) -> Any:
    return torch.linalg.cholesky(x, upper=upper)


@_replaces(aten.triangular_solve.default)
def _triangular_solve(
    _: Rule, b: Tensor, a: Tensor, upper: bool = True, transposes: bool = False, has_ones: bool = False
) -> Any:
    """Its second result is `a`, broadcast. Both are in columns, as LAPACK leaves them."""
    x = torch.linalg.solve_triangular(
        a.mT if transposes else a, b, upper=upper != transposes, unitriangular=has_ones
    )
    return x, a.expand(*x.shape[:-2], -1, -1).mT.clone(memory_format=torch.contiguous_format).mT


@_replaces(aten._batch_norm_with_update_functional.default)
def _batch_norm_with_update(
    _: Rule, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *settings: float
) -> Any:
    """cuDNN's kernel also gives a workspace, which only its backward pass reads."""
    if not x.is_cpu:
        return NotImplemented
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, scale, shift, mean, variance, True, *settings
    )
    return *results, x.new_zeros(0, dtype=torch.uint8), new_mean, new_variance


@_replaces(aten.ldexp.Tensor)
def _ldexp(_: Rule, x: Tensor, exponents: Tensor) -> Any:
    """With integer exponents the kernel avoids forming the power, which could overflow."""
    return x * torch.pow(2.0, exponents) if exponents.is_floating_point() else NotImplemented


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


@_replaces(aten.index_reduce.default)
def _index_reduce(
    _: Rule, x: Tensor, axis: int, indices: Tensor, source: Tensor, *rest: Any, **keywords: Any
) -> Tensor:
    shape = [-1 if i == axis % x.dim() else 1 for i in range(x.dim())]
    return x.scatter_reduce(axis, indices.long().reshape(shape).expand_as(source), source, *rest, **keywords)


@_replaces(aten.put.default)
def _put(_: Rule, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([indices.flatten()], source.flatten(), accumulate).view(x.shape)


@_replaces(aten._cdist_forward.default)
def _distances(_: Rule, x: Tensor, y: Tensor, p: float, mode: int | None) -> Tensor:
    """The differences fuse into the reduction, so they are never stored."""
    return _norms(x.unsqueeze(-2) - y.unsqueeze(-3), p)


@_replaces(aten._pdist_forward.default)
def _pairwise_distances(_: Rule, x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.size(0), x.size(0), 1, device=x.device)
    return _norms(x[first] - x[second], p)


@_replaces(aten.linalg_vector_norm.default)
def _vector_norm(
    rule: Rule, x: Tensor, p: float = 2, axes: list[int] | None = None, *rest: Any, **keywords: Any
) -> Any:
    """The rule keeps an axis of one element if it is counted from the end."""
    return rule(x, p, axes and [axis % max(x.dim(), 1) for axis in axes], *rest, **keywords)


def _norms(x: Tensor, p: float) -> Tensor:
    norms: Tensor = x.sum(-1) if x.size(-1) == 0 else torch.linalg.vector_norm(x, p, -1)
    return norms


@_replaces(aten._trilinear.default)
def _trilinear(_: Rule, a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Any:
    """Only the form that `bilinear` takes."""
    if [list(axes) for axes in settings[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return (torch.einsum("ni,oij->noj", a, b) * c.unsqueeze(1)).sum(-1)


@_replaces(aten.addbmm.default)
def _addbmm(_: Rule, bias: Tensor, x: Tensor, y: Tensor, **factors: float) -> Tensor:
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


def _window_maxima(x: Tensor, places: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Max pooling of the last axes. Each has the positions [..., outputs, taps] that its windows read."""
    count = len(places)
    index = x.new_zeros((), dtype=torch.int64)
    for axis, place in enumerate(places):
        sizes = [1] * (2 * count)
        sizes[axis], sizes[count + axis] = place.shape[-2:]
        index = index * x.size(axis - count) + place.reshape(*place.shape[:-2], *sizes)
    index = index.flatten(-count)
    index = index.expand(*x.shape[:-count], *index.shape[-count - 1 :])
    windows = x.flatten(-count).gather(-1, index.flatten(-count - 1)).view(index.shape)
    maxima, taps = windows.max(-1, keepdim=True)
    return maxima.squeeze(-1), index.gather(-1, taps).squeeze(-1)


@_replaces(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(_: Rule, x: Tensor, outputs: list[int]) -> Any:
    pairs = list(zip(x.shape[-len(outputs) :], outputs, strict=True))
    if 0 in outputs:
        return NotImplemented
    if all(statically_known_true(size % count == 0) for size, count in pairs):
        pool = aten.max_pool2d_with_indices if len(pairs) == 2 else aten.max_pool3d_with_indices
        return pool(x, [size // count for size, count in pairs])
    places = []
    for size, count in pairs:
        number = torch.arange(count, device=x.device).unsqueeze(1)
        last = ((number + 1) * size - 1) // count
        # A short window repeats its last element.
        places.append(last.minimum(number * size // count + torch.arange(size // count + 2, device=x.device)))
    return _window_maxima(x, places)


@_replaces(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def _fractional_max_pool(_: Rule, x: Tensor, window: list[int], outputs: list[int], samples: Tensor) -> Any:
    count = len(outputs)
    if x.dtype not in (torch.float32, torch.float64):  # The devices round the windows' starts differently.
        return NotImplemented
    samples = samples[: x.size(0)] if x.dim() == count + 2 else samples[0]
    places = []
    for axis, (taps, length) in enumerate(zip(window, outputs, strict=True)):
        # Two axes have their samples in reverse order, and three do not.
        shift = samples[..., 1 - axis if count == 2 else axis].unsqueeze(-1)
        room, number = x.size(axis - count) - taps, torch.arange(length, device=x.device)
        step = x.new_full((), room) / x.new_full((), max(length - 1, 1))
        starts = ((number + shift) * step).long() - (shift * step).long()
        places.append(
            starts.where(number < length - 1, room).unsqueeze(-1) + torch.arange(taps, device=x.device)
        )
    return _window_maxima(x, places)


def _cosine_window(terms: list[float], length: int, periodic: bool, options: dict[str, Any]) -> Tensor:
    """The sum of terms[k] cos(k angle), over one turn."""
    steps = torch.arange(length, dtype=torch.float64, device=options.get("device"))
    angles = steps * (2 * torch.pi) / torch.sym_max(length - 1 + periodic, 1)
    window = sum((term * (k * angles).cos() for k, term in enumerate(terms)), torch.zeros_like(steps))
    return window.where(steps.new_full((), length) > 1, 1).to(
        options.get("dtype") or torch.get_default_dtype()
    )


@_replaces(aten.hann_window.default, aten.hann_window.periodic)
def _hann_window(_: Rule, length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _cosine_window([0.5, -0.5], length, periodic, options)


@_replaces(
    *(
        getattr(aten.hamming_window, name)
        for name in ("default", "periodic", "periodic_alpha", "periodic_alpha_beta")
    )
)
def _hamming_window(
    _: Rule, length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    return _cosine_window([alpha, -beta], length, periodic, options)


@_replaces(aten.blackman_window.default, aten.blackman_window.periodic)
def _blackman_window(_: Rule, length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _cosine_window([0.42, -0.5, 0.08], length, periodic, options)

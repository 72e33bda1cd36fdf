"""Which operators PyTorch decomposes before Ingot sees them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _decomp
from torch.export.exported_program import _override_composite_implicit_decomp

from ingot.torch._operators.decompositions import OWN
from ingot.torch._operators.fast_paths import FAST_PATHS
from ingot.torch._operators.recurrent import LAYERED
from ingot.torch._operators.scalars import assert_that_scalars_fit, refusal
from ingot.torch._operators.table import CONVERTERS, name_of

aten = torch.ops.aten

# Beyond those that lead to Core ATen.
_DECOMPOSED = (
    "_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm",
    "_batch_norm_no_update", "_weight_norm_interface", "dot",
    "_euclidean_dist", "logical_xor", "mv", "squeeze",
    "isinf", "arange", "as_strided_scatter", "tril_indices", "triu_indices", "dist", "trace",
    "multi_margin_loss", "multilabel_margin_loss_forward", "nll_loss2d_forward",
)  # fmt: skip


def _rules() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = _decomp._core_aten_decompositions_post_autograd()
    table |= _decomp.get_decompositions([getattr(aten, name) for name in _DECOMPOSED])
    return table | FAST_PATHS | OWN


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return _checking_scalars(_without_whole(_rules()), has_guards=True)


def _without_whole(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Leaves out what Ingot converts, and `bernoulli`, whose rule draws other numbers than eager mode."""
    return {
        op: rule
        for op, rule in table.items()
        if name_of(op) not in CONVERTERS and op.overloadpacket is not aten.bernoulli
    }


def _checking_scalars(
    table: dict[Any, Callable[..., Any]], *, has_guards: bool
) -> dict[Any, Callable[..., Any]]:
    """Has each operator that takes a scalar raise where its kernel would. A rule's operators might not."""

    def checked(op: Any, *args: Any, **kwargs: Any) -> Any:
        if refusal(op, args, kwargs):
            return NotImplemented
        assert_that_scalars_fit(op, args, kwargs, has_guards=has_guards)
        return table[op](*args, **kwargs) if op in table else NotImplemented

    converted = filter(None, map(_whole_operator, CONVERTERS))
    return table | {
        op: functools.partial(checked, op)
        for op in (*table, *converted)
        if any("number" in str(argument.type) for argument in op._schema.arguments)
    }


def _whole_operator(name: str) -> Any:
    """None unless it has a kernel of its own in this version of ATen."""
    if not name.startswith("aten.") or not torch._C._dispatch_has_kernel(name.replace(".", "::", 1)):
        return None
    _, packet, overload, *_ = *name.split("."), "default"
    op = getattr(getattr(aten, packet), overload)
    return None if op._can_decompose() else op


@functools.cache
def _composites() -> list[Any]:
    """The operators that Ingot has whole, but that PyTorch's dispatcher would take apart while tracing."""
    names = [f"{name}.default" for name in ("linear", "matmul", "rms_norm", "scaled_dot_product_attention")]
    names += ["grid_sampler.default", "one_hot.default"]
    names += [name.removeprefix("aten.") for name in CONVERTERS if name.endswith(".vec")]
    return [functools.reduce(getattr, name.split("."), aten) for name in names]


@contextmanager
def keeping_checks() -> Iterator[None]:
    """The check of a factorization has no result, so some versions of PyTorch would drop it."""
    check = {aten._linalg_check_errors.default} - torch.fx.node._side_effectful_functions
    torch.fx.node._side_effectful_functions.update(check)
    try:
        yield
    finally:
        torch.fx.node._side_effectful_functions.difference_update(check)


@contextmanager
def while_tracing() -> Iterator[None]:
    """Keeps the composites whole, which also makes a trace the same on every device."""
    whole = dict.fromkeys(_composites(), lambda *args, **kwargs: NotImplemented)
    with (
        keeping_checks(),
        _override_composite_implicit_decomp(whole),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def export_decompositions() -> dict[Any, Callable[..., Any]]:
    table = _without_whole(torch.export.default_decompositions().materialize() | _rules() | LAYERED)
    return _checking_scalars(table, has_guards=False)

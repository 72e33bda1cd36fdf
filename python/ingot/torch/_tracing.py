"""Which operators PyTorch decomposes before Ingot sees them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _decomp
from torch.export.exported_program import _override_composite_implicit_decomp

from ingot.torch import _importer  # noqa: F401  It fills the table.
from ingot.torch._fast_paths import FAST_PATHS
from ingot.torch._table import CONVERTERS, name_of

aten = torch.ops.aten

# Beyond those that lead to Core ATen.
_DECOMPOSED = (
    "_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm",
    "_batch_norm_no_update", "_weight_norm_interface", "adaptive_max_pool2d", "addmv", "bucketize", "dot",
    "_euclidean_dist", "linalg_vector_norm", "logical_xor", "masked_scatter", "mv", "squeeze", "std",
    "std_mean", "isinf", "arange", "as_strided_scatter",
)  # fmt: skip


def _unless_integral(rule: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For a rule that rounds to integers at another step than the eager kernel does."""
    dtype = keywords.get("dtype")
    return rule(*arguments, **keywords) if dtype is None or dtype.is_floating_point else NotImplemented


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = _decomp._core_aten_decompositions_post_autograd() | FAST_PATHS
    table |= _decomp.get_decompositions([getattr(aten, name) for name in _DECOMPOSED])
    for op in _decomp.get_decompositions([aten.linspace, aten.logspace]).keys() & table.keys():
        table[op] = functools.partial(_unless_integral, table[op])
    return {op: rule for op, rule in table.items() if name_of(op) not in CONVERTERS}


@functools.cache
def _composites() -> list[Any]:
    """The operators that Ingot has whole, but that PyTorch's dispatcher would take apart while tracing."""
    names = [f"{name}.default" for name in ("linear", "matmul", "rms_norm", "scaled_dot_product_attention")]
    names += ["grid_sampler.default"]
    names += [name.removeprefix("aten.") for name in CONVERTERS if name.endswith(".vec")]
    return [functools.reduce(getattr, name.split("."), aten) for name in names]


@contextmanager
def while_tracing() -> Iterator[None]:
    """Keeps the composites whole, which also makes a trace the same on every device."""
    whole = dict.fromkeys(_composites(), lambda *args, **kwargs: NotImplemented)
    # It has no result, so it would be dropped, and a failed factorization would go unnoticed.
    check = {aten._linalg_check_errors.default} - torch.fx.node._side_effectful_functions
    torch.fx.node._side_effectful_functions.update(check)
    try:
        with (
            _override_composite_implicit_decomp(whole),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            yield
    finally:
        torch.fx.node._side_effectful_functions.difference_update(check)


def export_decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize() | decompositions()
    return {op: rule for op, rule in table.items() if name_of(op) not in CONVERTERS}

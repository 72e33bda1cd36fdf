"""Reroutes eager PyTorch's Cholesky functions to ingot.linalg."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import ingot


def _suits(x: object) -> bool:
    """Whether nothing but the values is at stake: no gradient, subclass, transform or trace."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode())
        and isinstance(x, torch.Tensor)
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and not (x.requires_grad and torch.is_grad_enabled())
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and torch.autograd.forward_ad.unpack_dual(x).tangent is None
        and x.dtype in (torch.float32, torch.float64)
        and x.device.type in ("cpu", "cuda")
        and x.layout == torch.strided
        and not x.is_neg()
        and x.dim() >= 2
        and x.shape[-1] == x.shape[-2]
        and x.numel() > 0
    )


def _into(x: torch.Tensor) -> dict[str, Any]:
    """Keywords that put a result like `x` in a new tensor, in order with PyTorch's work."""
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    return {"out": torch.empty(x.shape, dtype=x.dtype, device=x.device), "stream": stream}


def _factor(x: torch.Tensor, upper: bool, checks_as: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    keywords = _into(x)
    info = torch.from_dlpack(ingot.linalg.cholesky_ex(x, upper=upper, **keywords).info).to(torch.int32)
    if checks_as:
        torch.ops.aten._linalg_check_errors(info, checks_as, is_matrix=x.dim() == 2)
    return keywords["out"], info


def _cholesky(x: torch.Tensor, upper: bool = False) -> torch.Tensor:
    return _factor(x, upper, "linalg.cholesky")[0]


def _cholesky_ex(x: torch.Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    return torch.return_types.linalg_cholesky_ex(
        _factor(x, upper, "linalg.cholesky_ex" if check_errors else None)
    )


def _cholesky_inverse(x: torch.Tensor, upper: bool = False) -> Any:
    has_zero, place = (x.diagonal(dim1=-2, dim2=-1) == 0).max(-1)
    info = (has_zero * (place + 1)).to(torch.int32)
    torch.ops.aten._linalg_check_errors(info, "cholesky_inverse", is_matrix=x.dim() == 2)
    keywords = _into(x)
    ingot.linalg.cholesky_inverse(x, upper, check=False, **keywords)
    return keywords["out"]


def _rerouted(original: Callable[..., Any], own: Callable[..., Any], positions: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if 0 < len(args) <= positions and _suits(args[0]) and kwargs.get("out") is None:
            return own(*args, **{key: value for key, value in kwargs.items() if key != "out"})
        return original(*args, **kwargs)

    function.is_ingot = True  # type: ignore[attr-defined]
    return function


def patch_linalg() -> ExitStack:
    """Has torch.linalg.cholesky, cholesky_ex and torch.cholesky_inverse run on Ingot from now on.

    Closing the result, or leaving it as a context manager, puts PyTorch's own back.
    """
    undo = ExitStack()
    for owner, name, own, positions in (
        (torch.linalg, "cholesky", _cholesky, 1),
        (torch.linalg, "cholesky_ex", _cholesky_ex, 1),
        (torch, "cholesky_inverse", _cholesky_inverse, 2),
    ):
        original = getattr(owner, name)
        if not hasattr(original, "is_ingot"):
            setattr(owner, name, _rerouted(original, own, positions))
            undo.callback(setattr, owner, name, original)
    return undo

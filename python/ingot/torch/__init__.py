"""Ingot inside PyTorch. `torch.compile(model, backend="ingot")` needs no import of this package."""

from ingot.torch._backend import backend
from ingot.torch._export import to_model
from ingot.torch._part import programs, refresh
from ingot.torch._patch import patch_linalg

__all__ = ["backend", "patch_linalg", "programs", "refresh", "to_model"]

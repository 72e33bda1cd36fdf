"""Plain values that a Program hands out."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ValueInfo:
    """What a model declares about an input or an output; for a sequence, about its elements."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    """For each axis a size, the name of a symbol, or None if it is free."""
    is_sequence: bool = False
    is_optional: bool = False


@dataclass(frozen=True)
class StepProfile:
    """One step of a plan, timed alone."""

    name: str
    """The model's nodes that the step computes."""
    kernel: str
    milliseconds: float
    flops: int
    bytes: int
    """The least memory traffic that the step needs."""

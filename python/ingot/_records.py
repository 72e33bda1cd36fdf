"""Plain values that a Program hands out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class ValueInfo:
    """What a model declares about an input or an output; for a sequence, about its elements."""

    name: str
    dtype: "np.dtype[Any] | None"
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
    floor_milliseconds: float
    """The time that its arithmetic or that traffic takes at the device's peak rates; 0 on `ref`."""


@dataclass(frozen=True)
class LayerReport:
    """What became of one convolution or matrix product; in fp16, also of any node that overflows."""

    name: str
    op_type: str
    precision: str
    """One of int8, fp8, fp16, fp32 or, for a layer that was not quantized, float."""
    reason: str
    """Why the layer is not in the precision that was asked for. Empty if it is."""
    error: float
    """The relative error that rounding its own operands is estimated to add to its output."""
    input_scales: list[float]
    """One for each quantized activation that it reads."""
    input_zero_points: list[int]
    weight_scales: list[float]
    """One for each output channel."""

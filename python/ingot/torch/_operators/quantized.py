"""The operators that PT2E quantization leaves in a graph."""

from typing import Any

import torch

from ingot.torch._graph import Operand, Value
from ingot.torch._operators.table import Call, converts

_LIBRARY = "quantized_decomposed"


def _encoding(c: Call, scale: Operand, zero: Operand | None, stored: torch.dtype) -> list[Value | None]:
    def converted(x: Operand, dtype: torch.dtype) -> Value:
        weight = x.weight if isinstance(x, Value) else None
        return c.g.tensor(x, dtype) if weight is None else c.g.weight(weight.to(dtype))

    return [converted(scale, torch.float32), None if zero is None else converted(zero, stored)]


@converts("quantize_per_channel", library=_LIBRARY)
def _quantize(
    c: Call, x: Value, scale: Operand, zero: Operand, axis: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    y = x.to(torch.float32).op("QuantizeLinear", *_encoding(c, scale, zero, dtype), axis=axis, dtype=dtype)
    if dtype.is_floating_point or (low, high) == (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        return y
    return y.op("Clip", low, high)


@converts("quantize_per_tensor", "quantize_per_tensor.tensor", library=_LIBRARY)
def _quantize_whole(c: Call, x: Value, scale: Operand, zero: Operand, *settings: Any) -> Value:
    return _quantize(c, x, scale, zero, 0, *settings)


@converts("dequantize_per_channel", library=_LIBRARY)
def _dequantize(c: Call, x: Value, scale: Operand, zero: Operand | None, axis: int, *_: Any) -> Value:
    return x.op("DequantizeLinear", *_encoding(c, scale, zero, x.dtype), axis=axis, dtype=torch.float32)


@converts("dequantize_per_tensor", "dequantize_per_tensor.tensor", library=_LIBRARY)
def _dequantize_whole(c: Call, x: Value, scale: Operand, zero: Operand, *_: Any) -> Value:
    return _dequantize(c, x, scale, zero, 0)

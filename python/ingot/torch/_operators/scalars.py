"""Finds the calls that eager mode refuses for a scalar argument, such as `clamp(max=300)` of bytes.

Which kernels check depends on the operator and the device, so eager mode is asked, with tiny tensors.
"""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

_REFUSAL = re.compile("without overflow|negative integer powers")


def _limits(op: Any, dtype: torch.dtype) -> tuple[float, float]:
    """The range in which every scalar is accepted."""
    if dtype.is_floating_point:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    if dtype.is_complex or dtype == torch.bool:
        return -math.inf, math.inf
    high = torch.iinfo(dtype).max
    return 0 if op is torch.ops.aten.pow.Tensor_Scalar else torch.iinfo(dtype).min, high


def _tiny(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return torch.zeros([1] * argument.ndim, dtype=argument.dtype, device=argument.device)
    if isinstance(argument, list | tuple):
        return [1 if isinstance(each, int) else _tiny(each) for each in argument]
    return 1 if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool) else argument


def _ask(op: Any, arguments: dict[str, Any]) -> str | None:
    # A new thread is outside the tracer's modes.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(lambda: op(**{name: _tiny(x) for name, x in arguments.items()})).exception()
    return str(error) if error and _REFUSAL.search(str(error)) else None


def refusal(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Eager mode's message, if it has one. The arguments are those that were traced."""
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    schema = op._schema.arguments
    arguments = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    scalars = [each.name for each in schema if str(each.type) in ("number", "Optional[number]")]
    dtypes = [x.dtype if isinstance(x, torch.Tensor) else x for x in arguments.values()] if scalars else []
    for low, high in {_limits(op, dtype) for dtype in dtypes if isinstance(dtype, torch.dtype)}:
        for name in scalars:
            value = arguments.get(name)
            if isinstance(value, int | float) and not low <= value <= high:
                if message := _ask(op, arguments):
                    return message
            elif isinstance(value, torch.SymInt):
                # Only where there is a check does a guard make torch.compile trace again.
                for sign, end in ((-1, low), (1, high)):
                    message = _ask(op, arguments | {name: int(2 * end + sign)}) if abs(end) < 2**62 else None
                    if message and guard_or_false(sign * value > sign * int(end)):
                        return message
    return None

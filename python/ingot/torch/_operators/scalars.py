"""Finds the calls that eager mode refuses for a scalar argument, such as `clamp(max=300)` of bytes.

Which kernels check depends on the operator and the device, so eager mode is asked, with tiny tensors.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ingot.torch._graph import static

aten = torch.ops.aten

_REFUSAL = re.compile("without overflow|negative integer powers")


class _Scalar(NamedTuple):
    op: Any
    arguments: dict[str, Any]
    name: str
    value: Any
    low: float
    high: float


def _limits(op: Any, dtype: torch.dtype) -> tuple[float, float]:
    """The range in which every scalar is accepted."""
    if dtype.is_floating_point:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    if dtype.is_complex or dtype == torch.bool:
        return -math.inf, math.inf
    high = torch.iinfo(dtype).max
    return 0 if op is aten.pow.Tensor_Scalar else torch.iinfo(dtype).min, high


def _tiny(argument: Any) -> Any:
    """Sizes stay apart from 1, since filling a single element makes no check."""
    if isinstance(argument, torch.Tensor):
        return torch.zeros(_tiny(argument.shape), dtype=argument.dtype, device=argument.device)
    if isinstance(argument, list | tuple):
        sizes = int | torch.SymInt
        return [
            (1 if static(each) == 1 else 2) if isinstance(each, sizes) else _tiny(each) for each in argument
        ]
    return 1 if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool) else argument


def _ask(op: Any, arguments: dict[str, Any]) -> str | None:
    # A new thread is outside the tracer's modes.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(lambda: op(**{name: _tiny(x) for name, x in arguments.items()})).exception()
    return str(error) if error and _REFUSAL.search(str(error)) else None


def _scalars(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[_Scalar]:
    """Each scalar argument, once for each type that it may be converted to."""
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return
    schema = op._schema.arguments
    arguments = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    names = [each.name for each in schema if str(each.type) in ("number", "Optional[number]")]
    dtypes = [x.dtype if isinstance(x, torch.Tensor) else x for x in arguments.values()] if names else []
    for low, high in {_limits(op, dtype) for dtype in dtypes if isinstance(dtype, torch.dtype)}:
        for name in names:
            yield _Scalar(op, arguments, name, arguments.get(name), low, high)


def _checked_ends(scalar: _Scalar) -> Iterator[tuple[int, float, str]]:
    """For a symbolic scalar, the sign, the value and the message of each end that eager mode checks."""
    is_whole = isinstance(scalar.value, torch.SymInt)
    for sign, end in ((-1, scalar.low), (1, scalar.high)):
        if abs(end) < (2**62 if is_whole else sys.float_info.max):
            number = int if is_whole else float
            beyond = scalar.arguments | {scalar.name: number(2 * end + sign)}
            if message := _ask(scalar.op, beyond):
                yield sign, number(end), message


def refusal(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Eager mode's message, if it has one. The arguments are those that were traced."""
    for scalar in _scalars(op, args, kwargs):
        if isinstance(scalar.value, int | float) and not scalar.low <= scalar.value <= scalar.high:
            if message := _ask(op, scalar.arguments):
                return message
        elif isinstance(scalar.value, torch.SymInt):
            # Only where there is a check does a guard make torch.compile trace again.
            for sign, end, message in _checked_ends(scalar):
                if guard_or_false(sign * scalar.value > sign * end):
                    return message
    return None


def assert_that_scalars_fit(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], *, has_guards: bool
) -> None:
    """Traces an assertion for each symbolic scalar that eager mode would check, and that no guard covers."""
    for scalar in _scalars(op, args, kwargs):
        value = scalar.value
        if not isinstance(value, torch.SymInt | torch.SymFloat) or (has_guards and value.node.has_hint()):
            continue
        for sign, end, message in _checked_ends(scalar):
            if value.node.has_hint():
                aten._assert_scalar.default(sign * value <= sign * end, message)
                continue
            # As a tensor it may be infinite or NaN, which every float type takes.
            number = aten.scalar_tensor.default(value, dtype=torch.float64, device="cpu") * sign
            is_beyond = number > sign * end
            if isinstance(value, torch.SymFloat) and not _ask(op, scalar.arguments | {scalar.name: math.inf}):
                is_beyond = is_beyond & (number < math.inf)
            aten._assert_async.msg(~is_beyond, message)

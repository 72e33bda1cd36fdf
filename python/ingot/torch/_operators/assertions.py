"""The assertions of a traced graph. Those that torch.compile meets outside control flow stay in PyTorch."""

from typing import Any

import torch
from torch import fx

from ingot.torch._graph import Operand, Value
from ingot.torch._operators.table import Call, converts, name_of

_ASSERTIONS = {
    "aten._assert_scalar",
    "aten._assert_async",
    "aten._assert_async.msg",
    "aten._linalg_check_errors",
}


def is_assertion(node: fx.Node) -> bool:
    """Newer versions of PyTorch wrap some in `with_effects(token, operator, ...)`."""
    is_wrapped = name_of(node.target) == "higher_order.with_effects"
    return name_of(node.args[1] if is_wrapped else node.target) in _ASSERTIONS


def has_none(marks: Value) -> Value:
    """Whether every element of a boolean tensor is false."""
    return marks.to(torch.uint8).op("ReduceMax", keepdims=0).compare("Equal", 0)


@converts("_assert_scalar", "_assert_async", "_assert_async.msg")
def _assert(c: Call, condition: Operand, message: str = "an assertion failed") -> None:
    c.g.check(c.g.tensor(condition, torch.bool), message)


@converts("_linalg_check_errors")
def _check_info(c: Call, info: Value, function: str, *_: Any) -> None:
    fault = "is not positive-definite" if function.startswith("linalg.cholesky") else "is singular"
    c.g.check(has_none(info.to(torch.bool)), f"{function}: a matrix {fault}")

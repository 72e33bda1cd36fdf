"""torch.cond and torch.while_loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ingot.torch._graph import Operand, Value, dtype_of
from ingot.torch._operators.table import Call, converts


def _types(c: Call) -> list[torch.dtype]:
    return [torch.int64 if isinstance(result, int) else dtype_of(result) for result in c.result]


def _tensors(c: Call, operands: Sequence[Operand]) -> list[Value]:
    """The operands in the types of the node's results."""
    return [c.g.tensor(operand, dtype) for operand, dtype in zip(operands, _types(c), strict=True)]


def _truth(c: Call, condition: Operand) -> Value:
    return c.g.tensor(condition, torch.bool).reshape([])


@converts("cond", library="higher_order")
def _cond(
    c: Call, condition: Operand, then: GraphModule, otherwise: GraphModule, operands: Any
) -> list[Value]:
    def branch(module: GraphModule) -> object:
        return c.g.nested(lambda: _tensors(c, c.inline(module, list(operands))))

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    return c.g.ops("If", [_truth(c, condition)], _types(c), **branches)


@converts("while_loop", library="higher_order")
def _while_loop(c: Call, test: GraphModule, body: GraphModule, carried: Any, shared: Any) -> list[Value]:
    def goes_on(state: list[Value]) -> Value:
        (condition,) = c.inline(test, [*state, *shared])
        return _truth(c, condition)

    def iterate(_iteration: Value, _condition: Value, *state: Value) -> list[Value]:
        results = _tensors(c, c.inline(body, [*state, *shared]))
        return [goes_on(results), *results]

    initial = _tensors(c, carried)
    starts = goes_on(initial)
    iteration = c.g.nested(iterate, [torch.int64, torch.bool, *_types(c)])
    return c.g.ops("Loop", [None, starts, *initial], _types(c), body=iteration)

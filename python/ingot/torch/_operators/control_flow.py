"""torch.cond and torch.while_loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ingot.torch._graph import Operand, Value, dtype_of
from ingot.torch._operators.table import Call, converts


def _tensors(c: Call, operands: Sequence[Operand]) -> list[Value]:
    """The operands in the types of the node's results."""
    types = [torch.int64 if isinstance(result, int) else dtype_of(result) for result in c.result]
    return [c.g.tensor(operand, dtype) for operand, dtype in zip(operands, types, strict=True)]


def _truth(c: Call, condition: Operand) -> Value:
    return c.g.tensor(condition, torch.bool).reshape([])


@converts("cond", library="higher_order")
def _cond(
    c: Call, condition: Operand, then: GraphModule, otherwise: GraphModule, operands: Any
) -> list[Value]:
    branches = {}
    for name, module in (("then_branch", then), ("else_branch", otherwise)):
        c.g.open()
        results = _tensors(c, c.inline(module, list(operands)))
        branches[name] = c.g.close(results)
    return c.g.ops("If", [_truth(c, condition)], [result.dtype for result in results], **branches)


@converts("while_loop", library="higher_order")
def _while_loop(c: Call, test: GraphModule, body: GraphModule, carried: Any, shared: Any) -> list[Value]:
    def goes_on(state: list[Value]) -> Value:
        (condition,) = c.inline(test, [*state, *shared])
        return _truth(c, condition)

    initial = _tensors(c, carried)
    types = [value.dtype for value in initial]
    starts = goes_on(initial)
    c.g.open()
    _turn, _condition, *state = map(c.g.nested_input, [torch.int64, torch.bool, *types])
    state = _tensors(c, c.inline(body, [*state, *shared]))
    turn = c.g.close([goes_on(state), *state])
    return c.g.ops("Loop", [None, starts, *initial], types, body=turn)

"""With gradients enabled, the forward pass runs on Ingot, and a backward pass recomputes it in PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx

_DEVICE_TYPES = ("cpu", "cuda")


def requires_grad(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and bool(x.requires_grad)


def _stand_in(x: torch.Tensor, keeps_history: bool) -> torch.Tensor:
    """An equal tensor at which a gradient can be taken. A second derivative needs its history."""
    if not (keeps_history and x.requires_grad):
        return x.detach().requires_grad_(x.requires_grad)
    return x.view_as(x) if x.layout == torch.strided else x.clone()


class Differentiable:
    def __init__(
        self, module: fx.GraphModule, forward: Callable[..., Any], mutated: Sequence[int], outputs: list[Any]
    ) -> None:
        """`forward` equals `module`, which writes to the `mutated` arguments and was traced to `outputs`."""
        self.module, self.forward, self.mutated = module, forward, mutated
        inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        # The mutated arguments that end up with a history. They are computed as further outputs.
        self.tracked = [number for number in mutated if inputs[number].grad_fn is not None]
        # The outputs that are one of those arguments.
        self.returned = {i: n for i, y in enumerate(outputs) for n in self.tracked if y is inputs[n]}
        self.has_gradient = [*map(requires_grad, outputs), *(True for _ in self.tracked)]
        self.parameters = list(module.parameters())
        self.autocasts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _DEVICE_TYPES
        }

    def __call__(self, *arguments: Any) -> Any:
        # Copies keep the values that the backward pass starts from, and their history.
        kept = [x.clone() if number in self.mutated else x for number, x in enumerate(arguments)]
        results = _Recomputed.apply(self, arguments, *kept, *self.parameters)
        count = len(results) - len(self.tracked)
        for number, value in zip(self.tracked, results[count:], strict=True):
            arguments[number].copy_(value)
        return [arguments[self.returned[i]] if i in self.returned else results[i] for i in range(count)]

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], copied: Sequence[int]
    ) -> list[Any]:
        own = list(arguments)
        for number in copied:
            own[number] = own[number].clone()
        return [*function(*own), *(own[number] for number in self.tracked)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: Differentiable, arguments: Sequence[Any], *kept: Any) -> tuple[Any, ...]:
        context.graph = graph
        context.numbers = [None if isinstance(x, torch.Tensor) else x for x in kept]
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        context.set_materialize_grads(False)
        results = graph.call(graph.forward, arguments, graph.tracked)
        pairs = zip(results, graph.has_gradient, strict=True)
        context.mark_non_differentiable(*(x for x, has in pairs if isinstance(x, torch.Tensor) and not has))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        graph, needs = context.graph, context.needs_input_grad[2:]
        count, creates_graph = len(needs) - len(graph.parameters), torch.is_grad_enabled()
        with torch.enable_grad(), ExitStack() as stack:
            saved = zip(context.saved_tensors[:count], context.numbers, strict=False)
            arguments = [number if x is None else _stand_in(x, creates_graph) for x, number in saved]
            for kind, (dtype, is_enabled) in graph.autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            results = graph.call(graph.module, arguments, graph.mutated)
        pairs = [
            (y, g) for y, g in zip(results, gradients, strict=True) if g is not None and requires_grad(y)
        ]
        if not pairs:
            return (None,) * (2 + len(needs))
        outputs, seeds = zip(*pairs, strict=True)
        wanted = [x for x, needed in zip((*arguments, *graph.parameters), needs, strict=True) if needed]
        found = iter(
            torch.autograd.grad(outputs, wanted, seeds, allow_unused=True, create_graph=creates_graph)
        )
        return None, None, *(next(found) if needed else None for needed in needs)

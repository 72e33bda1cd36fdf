"""The table of PyTorch's operators that Ingot has."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ingot.torch._graph import Graph, Value, dtype_of


class Unsupported(Exception):
    """Says why one node must stay in PyTorch."""


@dataclass
class Call:
    """What a converter knows of its node, besides the arguments."""

    g: Graph
    # The traced result, or a sequence of them.
    result: Any
    # Which of several results something reads.
    used: Collection[int]
    # Adds a nested module's nodes, given its arguments, and returns its results.
    inline: Callable[[torch.fx.GraphModule, list[Any]], list[Any]]

    @property
    def dtype(self) -> torch.dtype:
        """That of the result, or the first of them."""
        return dtype_of(self.result[0] if isinstance(self.result, list | tuple) else self.result)

    def only_first(self, value: Value) -> list[Value]:
        require(set(self.used) <= {0}, "with its saved statistics")
        return [value]


# A converter takes a Call and then every argument of the operator's schema, in order.
Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}
# Those for a node that has a complex operand or result.
COMPLEX_CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(
    *names: str, library: str = "aten", table: dict[str, Callable[..., Any]] = CONVERTERS
) -> Callable[[Converter], Converter]:
    """Registers a converter. A name is "operator.overload", or "operator" for the default overload."""

    def register(converter: Converter) -> Converter:
        for name in names:
            table[f"{library}.{name.removesuffix('.default')}"] = converter
        return converter

    return register


def also_on_scalars(converter: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator along an axis, to which a tensor without axes is a vector of one element."""

    def as_vector(x: Any) -> Any:
        if not isinstance(x, Value) or x.rank or not isinstance(x.example, torch.Tensor):
            return x
        return replace(x.unsqueeze(0), example=x.example.unsqueeze(0))

    def as_traced(y: Any, example: Any) -> Any:
        if isinstance(y, list):
            return [as_traced(*pair) for pair in zip(y, example, strict=False)]
        return y if example.dim() else y.reshape([])

    @functools.wraps(converter)
    def convert(c: Call, *arguments: Any) -> Any:
        return as_traced(converter(c, *map(as_vector, arguments)), c.result)

    return convert


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    library = "higher_order" if isinstance(target, torch._ops.HigherOrderOperator) else "python"
    return f"{library}.{getattr(target, '__name__', target)}"


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def require_static(*arguments: Any) -> None:
    """For arguments that ONNX takes as attributes."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            require_static(*argument)
        require(not isinstance(argument, Value), "with a setting that varies between calls")

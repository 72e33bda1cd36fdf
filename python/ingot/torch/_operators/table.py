"""The table of PyTorch's operators that Ingot has."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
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


def converts(*names: str, library: str = "aten") -> Callable[[Converter], Converter]:
    """Registers a converter. A name is "operator.overload", or "operator" for the default overload."""

    def register(converter: Converter) -> Converter:
        for name in names:
            CONVERTERS[f"{library}.{name.removesuffix('.default')}"] = converter
        return converter

    return register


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

"""Turns a functional graph of ATen operators into a Graph."""

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ingot.torch._graph import (
    SYMBOLIC,
    TYPE_CODES,
    Complex,
    Graph,
    Transcript,
    Value,
    dtype_of,
    is_complex,
    static,
)
from ingot.torch._operators.assertions import is_assertion
from ingot.torch._operators.in_place import IN_PLACE, WRITERS
from ingot.torch._operators.movement import inverse, memory_order
from ingot.torch._operators.scalars import refusal
from ingot.torch._operators.table import COMPLEX_CONVERTERS, CONVERTERS, Call, Unsupported, name_of, require

# PyTorch applies these to weights itself, so that a layer's operand stays an initializer.
_FOLDED = {
    "aten.alias", "aten.detach", "aten.clone", "aten.permute", "aten._to_copy",
    "quantized_decomposed.quantize_per_tensor", "quantized_decomposed.quantize_per_channel",
}  # fmt: skip

# What the tracer has already checked.
NO_EFFECT = {"aten._assert_tensor_metadata", "aten.sym_constrain_range_for_size", "aten.sym_constrain_range"}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def results_of(module: fx.GraphModule) -> list[Any]:
    (results,) = module.graph.output_node().args
    return list(results) if isinstance(results, list | tuple) else [results]


def _label(node: fx.Node) -> str:
    """The module's path and the node's name: "head.0/convolution_3"."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = re.sub(r"^[LG]\['\w+'\]\.?|_modules\['|'\]", "", paths[-1]) if paths else ""
    return f"{path}/{node.name}" if path else str(node.name)


def _in_schema_order(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not isinstance(target, torch._ops.OpOverload):
        return list(args)
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _traced_as(g: Graph, result: Any, example: Any) -> Any:
    """A converter's result, with the type that PyTorch gives it and with its example."""
    if isinstance(result, list):
        return [_traced_as(g, *pair) for pair in zip(result, example, strict=False)]
    if isinstance(result, Complex):
        return Complex(_traced_as(g, result.real, example), _traced_as(g, result.imag, example))
    if not isinstance(result, Value) or not isinstance(example, (torch.Tensor, *SYMBOLIC)):
        return result
    return dataclasses.replace(result.to(dtype_of(example)), example=example)


def _require_plain(example: Any) -> None:
    if isinstance(example, torch.Tensor):
        require(dtype_of(example) in TYPE_CODES, f"on {example.dtype}")
        require(example.layout == torch.strided, f"on {example.layout}")
        require(not example.is_neg(), "on a lazily negated tensor")
        require(example.device.type in ("cpu", "cuda"), f"on the device {example.device.type}")


def _convert(g: Graph, node: fx.Node, args: Any, kwargs: Any) -> Any:
    example, name = example_of(node), name_of(node.target)
    if node.target is operator.getitem:
        return args[0][args[1]] if args[1] < len(args[0]) else None
    if name == "higher_order.with_effects" and is_assertion(node):
        token, target, *operands = args
        g.label = _label(node)
        call = Call(g, None, (), lambda module, operands: inline(g, module, operands))
        return [token, CONVERTERS[name_of(target)](call, *_in_schema_order(target, operands, kwargs))]
    if isinstance(example, int | float):
        return example
    if isinstance(example, torch.SymInt) and static(example) is not None:
        return static(example)
    # The scalars within a decomposition are its own, and eager mode never sees them.
    if name_of(node.meta.get("original_aten") or node.target) == name:
        message = refusal(node.target, *fx.map_arg((node.args, node.kwargs), example_of))
        require(not message, f"with a scalar that PyTorch refuses ({message})")
    examples = tree_leaves([example, fx.map_arg((node.args, node.kwargs), example_of)])
    table = COMPLEX_CONVERTERS if any(map(is_complex, examples)) else CONVERTERS
    require(name in table, "on complex numbers" if name in CONVERTERS else "")
    for each in examples:
        _require_plain(each)
    is_folded = name in _FOLDED and table is CONVERTERS
    if is_folded and all(x.weight is not None for x in tree_leaves(args) if isinstance(x, Value)):
        return g.weight(node.target(*(x.weight if isinstance(x, Value) else x for x in args), **kwargs))
    g.label = _label(node)
    used = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    call = Call(g, example, used, lambda module, operands: inline(g, module, operands))
    operands = _in_schema_order(node.target, args, kwargs)
    first = operands[0] if operands and isinstance(operands[0], Value) else None
    is_written = first is not None and first.is_written and table is CONVERTERS
    result = IN_PLACE[name](call, *operands) if is_written and name in IN_PLACE else None
    result = _traced_as(g, result or table[name](call, *operands), example)
    if (
        first
        and isinstance(example, torch.Tensor)
        and isinstance(result, Value)
        and result.name != first.name
    ):
        result.made_by = name, operands
        result.is_written = is_written and (name in WRITERS or getattr(node.target, "is_view", False))
    return result


def weight_of(g: Graph, tensor: torch.Tensor) -> Value | Complex:
    if not tensor.is_complex():
        return g.weight(tensor)
    return Complex(*(g.weight(part.contiguous()) for part in as_pairs(tensor).unbind(-1)))


def as_pairs(x: torch.Tensor) -> torch.Tensor:
    """A complex tensor as a graph's input or output holds it."""
    return torch.view_as_real(x.resolve_conj())


def as_output(g: Graph, result: Any, example: Any, order: Sequence[int] = ()) -> Value:
    """A result of `inline`, with its axes in `order`."""
    if isinstance(result, Complex):
        return Complex(result.real.transpose(order), result.imag.transpose(order)).pairs()
    return g.tensor(result, dtype_of(example)).transpose(order)


def _attribute(g: Graph, node: fx.Node) -> Any:
    found = operator.attrgetter(node.target)(node.graph.owning_module)
    return weight_of(g, found.detach()) if isinstance(found, torch.Tensor) else found


def inline(g: Graph, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Adds the module's nodes to the graph, and returns its results."""
    values: dict[fx.Node, Any] = {}
    for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
        values[node] = _traced_as(g, argument, example_of(node))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = _attribute(g, node)
        elif node.op == "call_function" and name_of(node.target) not in NO_EFFECT:
            try:
                values[node] = _convert(g, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
            except Unsupported as reason:
                raise Unsupported(f"around {name_of(node.target)} {reason}".strip()) from None
    return list(fx.map_arg(results_of(module), values.__getitem__))


def what_is_lacking(node: fx.Node) -> str | None:
    """Describes the node if Ingot cannot compute it."""
    g = Graph(Transcript())

    def stand_in(source: fx.Node) -> Any:
        example = example_of(source)
        if source.op == "get_attr" and not isinstance(example, torch.Tensor):
            return _attribute(g, source)
        if not isinstance(example, (torch.Tensor, *SYMBOLIC)):
            return example
        if isinstance(example, torch.SymInt) and static(example) is not None:
            return static(example)
        value = Value(g, "", dtype_of(example), example)
        return Complex(value, value) if is_complex(example) else value

    try:
        _convert(g, node, *fx.map_arg((node.args, node.kwargs), stand_in))
    except Unsupported as reason:
        return f"{name_of(node.target)} {reason}".strip()
    return None


def declare(g: Graph, name: str, example: Any, order: Sequence[int], *, is_checked: bool = True) -> Any:
    """Adds an input, which the caller will pass with its axes in `order`.

    Unless it `is_checked` its type is left open, so that no plan is made for guessed sizes.
    """
    sizes = [example.shape[axis] for axis in order]
    shape = [str(size) if (known := static(size)) is None else known for size in sizes]
    if is_complex(example):
        pairs = g.input(name, dtype_of(example), [*shape, 2], is_checked=is_checked)
        return _traced_as(g, Complex.from_pairs(pairs.transpose([*inverse(order), len(order)])), example)
    value = g.input(name, dtype_of(example), shape, is_checked=is_checked).transpose(inverse(order))
    return dataclasses.replace(value, example=example)


def has_fixed_shape(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(static(size) is not None for size in example.shape)


def permutation_of(example: Any) -> list[int] | None:
    """The order in which a tensor's axes lie in memory, unless it is row-major."""
    order = memory_order(example)
    return None if order == sorted(order) else order

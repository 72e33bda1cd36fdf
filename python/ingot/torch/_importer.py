"""Turns a functional graph of ATen operators into a Graph."""

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ingot.torch._graph import SYMBOLIC, TYPE_CODES, Graph, Transcript, Value, dtype_of, static
from ingot.torch._operators.assertions import is_assertion
from ingot.torch._operators.in_place import IN_PLACE, WRITERS
from ingot.torch._operators.movement import inverse, memory_order
from ingot.torch._operators.scalars import refusal
from ingot.torch._operators.table import CONVERTERS, Call, Unsupported, name_of, require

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
    if not isinstance(result, Value) or not isinstance(example, (torch.Tensor, *SYMBOLIC)):
        return result
    return dataclasses.replace(result.to(dtype_of(example)), example=example)


def _require_plain(example: Any) -> None:
    require(not isinstance(example, complex), "on complex numbers")
    if isinstance(example, torch.Tensor):
        require(example.dtype in TYPE_CODES, f"on {example.dtype}")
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
    require(name in CONVERTERS, "")
    for each in tree_leaves([example, fx.map_arg(node.args, example_of)]):
        _require_plain(each)
    if name in _FOLDED and all(x.weight is not None for x in tree_leaves(args) if isinstance(x, Value)):
        return g.weight(node.target(*(x.weight if isinstance(x, Value) else x for x in args), **kwargs))
    g.label = _label(node)
    used = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    call = Call(g, example, used, lambda module, operands: inline(g, module, operands))
    operands = _in_schema_order(node.target, args, kwargs)
    first = operands[0] if operands and isinstance(operands[0], Value) else None
    is_written = first is not None and first.is_written
    result = IN_PLACE[name](call, *operands) if is_written and name in IN_PLACE else None
    result = _traced_as(g, result or CONVERTERS[name](call, *operands), example)
    if (
        first
        and isinstance(example, torch.Tensor)
        and isinstance(result, Value)
        and result.name != first.name
    ):
        result.made_by = name, operands
        result.is_written = is_written and (name in WRITERS or getattr(node.target, "is_view", False))
    return result


def _attribute(g: Graph, node: fx.Node) -> Any:
    found = operator.attrgetter(node.target)(node.graph.owning_module)
    return g.weight(found.detach()) if isinstance(found, torch.Tensor) else found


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
        return Value(g, "", dtype_of(example), example)

    try:
        _convert(g, node, *fx.map_arg((node.args, node.kwargs), stand_in))
    except Unsupported as reason:
        return f"{name_of(node.target)} {reason}".strip()
    return None


def declare(g: Graph, name: str, example: Any, order: Sequence[int], *, is_checked: bool = True) -> Value:
    """Adds an input, which the caller will pass with its axes in `order`.

    Unless it `is_checked` its type is left open, so that no plan is made for guessed sizes.
    """
    sizes = [example.shape[axis] for axis in order]
    shape = [str(size) if (known := static(size)) is None else known for size in sizes]
    value = g.input(name, dtype_of(example), shape, is_checked=is_checked).transpose(inverse(order))
    return dataclasses.replace(value, example=example)


def has_fixed_shape(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(static(size) is not None for size in example.shape)


def permutation_of(example: Any) -> list[int] | None:
    """The order in which a tensor's axes lie in memory, unless it is row-major."""
    order = memory_order(example)
    return None if order == sorted(order) else order

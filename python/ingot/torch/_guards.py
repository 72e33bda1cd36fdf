"""The conditions on its inputs' sizes under which an exported program was traced."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ingot._errors import UnsupportedError
from ingot.torch._graph import Graph, Value

# PyTorch traces a free size as 2 or more, but takes 0 and 1 for it too.
_LEAST_TRACED_SIZE = 2

_ON_NUMBERS: dict[Any, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda x, y: x.to(torch.float64) / y.to(torch.float64),
    ast.FloorDiv: lambda x, y: (x / y).op("Floor") if x.dtype.is_floating_point else x // y,
    ast.Mod: operator.mod,
    ast.Pow: lambda x, y: x.op("Pow", y),
    ast.And: lambda x, y: x.op("And", y),
    ast.Or: lambda x, y: x.op("Or", y),
    ast.Eq: lambda x, y: x.compare("Equal", y),
    ast.NotEq: lambda x, y: x.compare("Equal", y).op("Not"),
    ast.Lt: lambda x, y: x.compare("Less", y),
    ast.LtE: lambda x, y: x.compare("LessOrEqual", y),
    ast.Gt: lambda x, y: x.compare("Greater", y),
    ast.GtE: lambda x, y: x.compare("GreaterOrEqual", y),
    "max": lambda x, y: x.op("Max", y),
    "min": lambda x, y: x.op("Min", y),
}
_ON_A_NUMBER: dict[Any, Callable[[Value], Value]] = {
    ast.USub: lambda x: x.op("Neg"),
    ast.Not: lambda x: x.op("Not"),
    "abs": lambda x: x.op("Abs"),
    "float": lambda x: x.to(torch.float64),
    "sqrt": lambda x: x.to(torch.float64).op("Sqrt"),
    "int": lambda x: x.to(torch.int64),
    "trunc": lambda x: x.to(torch.int64),
    "floor": lambda x: x.to(torch.float64).op("Floor").to(torch.int64),
    "ceil": lambda x: x.to(torch.float64).op("Ceil").to(torch.int64),
    "round": lambda x: x.to(torch.float64).op("Round").to(torch.int64),
}


def _apply(function: Any, operands: Sequence[Value]) -> Value:
    if len(operands) == 1:
        return _ON_A_NUMBER[function](operands[0])
    is_real = any(x.dtype.is_floating_point for x in operands)
    return reduce(_ON_NUMBERS[function], (x.to(torch.float64) if is_real else x for x in operands))


def _evaluate(g: Graph, node: ast.expr, sizes: dict[str, Value]) -> Value:
    """Adds the nodes for a Python expression over sizes. Raises a KeyError for what it cannot read."""

    def applied(function: Any, *operands: ast.expr) -> Value:
        return _apply(function, [_evaluate(g, operand, sizes) for operand in operands])

    match node:
        case ast.Constant(bool() as number):
            return g.constant(number, torch.bool)
        case ast.Constant(int() | float() as number):
            return g.constant(number, torch.float64 if isinstance(number, float) else torch.int64)
        case ast.UnaryOp(function, x):
            return applied(type(function), x)
        case ast.BinOp(x, function, y) | ast.Compare(x, [function], [y]):
            return applied(type(function), x, y)
        case ast.BoolOp(function, operands):
            return applied(type(function), *operands)
        case ast.IfExp(condition, x, y):
            return _evaluate(g, condition, sizes).where(_evaluate(g, x, sizes), _evaluate(g, y, sizes))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
            return applied(name.lstrip("_").removeprefix("sym_"), *operands)
    return sizes[ast.unparse(node)]


def _sources(exported: torch.export.ExportedProgram) -> Iterator[tuple[str, int]]:
    """Each way in which a guard may name an input, with the input's number."""
    structure = exported.call_spec.in_spec
    positional, named = pytree.tree_unflatten(range(structure.num_leaves), structure)
    names = exported.module_call_graph[0].signature.forward_arg_names or ()
    for name, argument in (dict(zip(names, positional, strict=False)) | named).items():
        roots = [f"L[{name!r}]", f"L['kwargs'][{name!r}]"]
        if variadic := re.fullmatch(r"(.+)_(\d+)", name):
            roots.append(f"L[{variadic[1]!r}][{variadic[2]}]")
        for path, number in pytree.tree_leaves_with_path(argument):
            yield from ((root + pytree.keystr(path), number) for root in roots)
    yield from ((f"L['flat_args'][{number}]", number) for number in range(structure.num_leaves))


def _declared(sizes: dict[str, Any], ranges: dict[Any, Any]) -> Iterator[str]:
    """The guards that `dynamic_shapes` stands for, given the SymPy expression of each size."""
    # Each symbol's value, in terms of the first size that gives it.
    known: dict[str, str] = {}
    for source, size in sorted(sizes.items(), key=lambda item: not item[1].is_Symbol):
        if size in ranges and ranges[size].lower > _LEAST_TRACED_SIZE:
            yield f"{source} >= {ranges[size].lower}"
        if size in ranges and ranges[size].upper.is_Integer:
            yield f"{source} <= {ranges[size].upper}"
        # A derived Dim is factor * root + offset.
        offset, term = size.as_coeff_Add()
        factor, root = term.as_coeff_Mul()
        if root.is_Symbol:
            known.setdefault(root.name, source if size == root else f"(({source} - {offset}) // {factor})")
        if all(symbol.name in known for symbol in size.free_symbols):
            value = re.sub(r"\w+", lambda word: known.get(word[0], word[0]), PythonPrinter().doprint(size))
            if value != source:
                yield f"{source} == {value}"


def add_guards(g: Graph, exported: torch.export.ExportedProgram, inputs: Sequence[Any]) -> None:
    """Has the graph refuse what `exported.module()` would. `inputs` are the values of its inputs."""
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    sizes: dict[str, Value] = {}
    traced: dict[str, Any] = {}
    shown: dict[str, str] = {}
    g.label = "dynamic_shapes"
    for source, number in _sources(exported):
        value = inputs[number]
        if not isinstance(value, Value):
            continue
        example = nodes[specs[number].arg.name].meta["val"]
        if isinstance(example, torch.Tensor):
            parts = {f".size()[{i}]": (size, value.size(i)) for i, size in enumerate(example.shape)}
        else:
            parts = {"": (example, value)}
        for suffix, (size, actual) in parts.items():
            sizes[source + suffix] = g.tensor(actual, value.dtype if actual is value else torch.int64)
            shown[source + suffix] = value.name + suffix.replace(".size()", ".shape")
            if isinstance(size, torch.SymInt) and source.startswith("L['flat_args']"):
                traced[source + suffix] = size.node.expr
    for guard in dict.fromkeys((*_declared(traced, exported.range_constraints), *exported._guards_code)):
        if re.search(r"\.(stride|storage_offset)\(\)", guard):
            continue  # A program takes any layout.
        expression = ast.parse(guard, mode="eval").body
        text = ast.unparse(expression)
        for source in sorted(shown, key=len, reverse=True):
            text = text.replace(source, shown[source])
        try:
            g.check(_evaluate(g, expression, sizes), f"the program was exported for {text}")
        except KeyError:
            raise UnsupportedError(
                f"the exported program has a guard that Ingot cannot check: {text}"
            ) from None

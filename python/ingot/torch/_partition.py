"""Divides a graph into as few parts for Ingot as the operators that stay in PyTorch allow."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from ingot.torch._graph import is_complex
from ingot.torch._importer import NO_EFFECT, example_of, results_of, what_is_lacking
from ingot.torch._operators.assertions import is_assertion
from ingot.torch._operators.movement import layout_of
from ingot.torch._operators.table import name_of

_READS_STRIDES = {
    "aten.as_strided", "aten.as_strided_copy", "prims.as_strided_scatter", "aten.sym_stride.int",
    "aten.sym_storage_offset",
}  # fmt: skip


def _is_number(node: fx.Node) -> bool:
    return isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _views_and_base(node: fx.Node) -> Iterator[fx.Node]:
    """The node, what it is a view of, and so on."""
    yield node
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        source = node.args[0]
        if node.target is operator.getitem and not getattr(source.target, "is_view", False):
            return
        yield (node := source)


def find_lacking(module: fx.GraphModule) -> dict[fx.Node, str]:
    """The nodes that Ingot cannot compute, each with a description."""
    lacking = {}
    gpu = None
    for node in module.graph.nodes:
        device = getattr(example_of(node), "device", None)
        gpu = gpu or (device if device and device.type == "cuda" else None)
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        if is_assertion(node) or name_of(node.target) in NO_EFFECT:
            continue
        devices = {getattr(example_of(each), "device", None) for each in (node, *node.all_input_nodes)}
        if any(device and device.type == "cuda" and device != gpu for device in devices):
            lacking[node] = f"{name_of(node.target)} on a second GPU"
        elif description := what_is_lacking(node):
            lacking[node] = description
    return lacking


def is_random(node: fx.Node) -> bool:
    """Whether a node that stays in PyTorch draws random numbers, perhaps in a branch or a loop."""
    attributes = [source.target for source in node.all_input_nodes if source.op == "get_attr"]
    found = [operator.attrgetter(name)(node.graph.owning_module) for name in attributes]
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) or any(
        any(map(is_random, find_lacking(each))) for each in found if isinstance(each, fx.GraphModule)
    )


def _left_in_pytorch(module: fx.GraphModule, lacking: Iterable[fx.Node]) -> set[fx.Node]:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    left = {*lacking, *filter(is_assertion, calls)}
    # Ingot's results share memory with nothing, so PyTorch takes the views whose sharing can be seen.
    chains = [list(_views_and_base(x)) for x in dict.fromkeys(results_of(module)) if isinstance(x, fx.Node)]
    sharers = Counter(chain[-1] for chain in chains)
    chains = [chain for chain in chains if sharers[chain[-1]] > 1 or chain[-1].op == "placeholder"]
    chains += [list(_views_and_base(node.args[0])) for node in left if name_of(node.target) in _READS_STRIDES]
    left.update(view for chain in chains for view in chain[:-1])
    for node in reversed(calls):
        if _is_number(node) and any(user in left or user.op == "output" for user in node.users):
            left.add(node)
    left.update(node for node in calls if node.target is operator.getitem and node.args[0] in left)
    # One of several results cannot leave a part without the node that selects it.
    left -= {node for node in left if node.target is operator.getitem and node.args[0] not in left}
    return left


def _stages(module: fx.GraphModule, left: set[fx.Node]) -> dict[fx.Node, int]:
    """Numbers the turns that PyTorch (even) and Ingot (odd) take, and gives each call its turn."""
    stages: dict[fx.Node, int] = {}
    last_ordered = 0
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        stage = max((stages.get(source, 0) for source in node.all_input_nodes), default=0)
        is_ordered = node in left and (node.is_impure() or is_random(node))
        stage = max(stage, last_ordered) if is_ordered else stage
        stages[node] = stage + (stage + (node not in left)) % 2
        last_ordered = stages[node] if is_ordered else last_ordered
    # As late as possible, so that work on weights lands in the part that reads it.
    for node in reversed(list(stages)):
        turns = [stages.get(user, stages[node]) for user in node.users]
        if node not in left and turns and node.target is not operator.getitem:
            if isinstance(example_of(node), list | tuple):
                continue
            stages[node] = max(stages[node], min(turns) - 1 + min(turns) % 2)
    return stages


def _extract(module: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[Any], list[fx.Node]]:
    """A module of these nodes, with the nodes that are its inputs and its outputs."""
    graph, members = fx.Graph(), set(nodes)
    sources = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
    inputs = [source for source in sources if source.op != "get_attr"]
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source, copy in copies.items():
        copy.meta = source.meta
    for node in (*(source for source in sources if source.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph), inputs, outputs


def overwritable(
    module: fx.GraphModule, writes: Mapping[int, int], aliases: Collection[int]
) -> dict[fx.Node, fx.Node]:
    """The results that may be stored straight into the arguments that they replace, with those arguments.

    `writes` pairs the numbers of results and arguments. `aliases` are the results that are meant to share an
    argument's memory.
    """
    results, placeholders = results_of(module), module.graph.find_nodes(op="placeholder")
    others = [
        x for i, x in enumerate(results) if isinstance(x, fx.Node) and i not in writes and i not in aliases
    ]
    others += [node.args[0] for node in module.graph.nodes if name_of(node.target) in _READS_STRIDES]
    exposed = {base for node in others for base in _views_and_base(node)}
    counts = Counter(results[number] for number in writes)

    def form(node: fx.Node) -> list[Any]:
        return [example_of(node).dtype, example_of(node).device, *layout_of(example_of(node))[:2]]

    pairs = [(results[result], placeholders[argument]) for result, argument in writes.items()]
    pairs = [(new, old) for new, old in pairs if not is_complex(example_of(old))]
    return {
        new: old for new, old in pairs if counts[new] == 1 and new not in exposed and form(new) == form(old)
    }


def partition(
    module: fx.GraphModule,
    lacking: Iterable[fx.Node],
    replaced: Mapping[fx.Node, fx.Node],
    make_part: Callable[[fx.GraphModule, list[fx.Node], dict[int, int]], Callable[..., Any]],
) -> Callable[..., Any]:
    """An equal function, except that it may store a result in the argument that `replaced` gives for it.

    `make_part` is given each part's module, the nodes that are its inputs, and which input each of some
    outputs is to be stored in: one that nothing outside the part reads.
    """

    def written(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> dict[int, int]:
        members = set(nodes)
        olds = {number: replaced[node] for number, node in enumerate(outputs) if node in replaced}
        return {
            i: inputs.index(old) for i, old in olds.items() if old in inputs and members.issuperset(old.users)
        }

    for node in list(module.graph.nodes):
        if node.op == "call_function" and name_of(node.target) in NO_EFFECT:
            module.graph.erase_node(node)
    turns = defaultdict(list)
    for node, stage in _stages(module, _left_in_pytorch(module, lacking)).items():
        turns[stage].append(node)
    results = results_of(module)
    if list(turns) == [1] and set(results) <= set(turns[1]) and len(set(results)) == len(results):
        # Passing hundreds of weights through one more function would take microseconds.
        inputs = module.graph.find_nodes(op="placeholder")
        return make_part(module, inputs, written(turns[1], inputs, results))

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copies[node] = graph.node_copy(node)
    for stage, nodes in sorted(turns.items()):
        if stage % 2 == 0:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        part, inputs, outputs = _extract(module, nodes)
        if outputs:
            function = make_part(part, inputs, written(nodes, inputs, outputs))
            call = graph.call_function(function, tuple(copies[x] for x in inputs))
            for number, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, number))
    graph.output(fx.map_arg(results, copies.__getitem__))
    forward: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return forward

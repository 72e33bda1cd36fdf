"""Reads a torch.export program."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ingot._core import Model, ModelBuilder
from ingot._errors import UnsupportedError
from ingot.torch._graph import OPSET, SYMBOLIC, Graph, dtype_of
from ingot.torch._guards import add_guards
from ingot.torch._importer import declare, example_of, inline, results_of
from ingot.torch._partition import find_lacking
from ingot.torch._tracing import export_decompositions, keeping_checks


def to_model(exported: torch.export.ExportedProgram) -> Model:
    """The inputs keep their names, and the outputs are flattened to "output_0", "output_1" and so on."""
    with keeping_checks():
        program = exported.run_decompositions(export_decompositions())
    module, signature = program.graph_module, program.graph_signature
    lacking = set(find_lacking(module).values())
    lacking |= {
        f"the write to '{spec.target}'" if spec.target else "a side effect"
        for spec in signature.output_specs
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
    }
    if lacking:
        listed = "".join(f"\n  {name}" for name in sorted(lacking))
        raise UnsupportedError(f"the exported program needs what Ingot lacks:{listed}")

    builder = ModelBuilder(opset=OPSET)
    graph, stored = Graph(builder), {**program.state_dict, **program.constants}
    arguments: list[Any] = []
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        example = example_of(node)
        if spec.kind == InputKind.TOKEN:
            arguments.append(None)
        elif spec.kind != InputKind.USER_INPUT:
            arguments.append(graph.weight(stored[spec.target].detach()))
        elif isinstance(example, (torch.Tensor, *SYMBOLIC)):
            arguments.append(declare(graph, node.name, example, range(len(getattr(example, "shape", ())))))
        else:
            arguments.append(example)
    specs = zip(arguments, signature.input_specs, strict=True)
    # Decomposing adds guards on strides to `program`, which would refuse sizes that `exported` takes.
    add_guards(graph, exported, [value for value, spec in specs if spec.kind == InputKind.USER_INPUT])
    results = zip(inline(graph, module, arguments), results_of(module), signature.output_specs, strict=True)
    for result, node, spec in results:
        if isinstance(node, torch.fx.Node) and spec.kind == OutputKind.USER_OUTPUT:
            graph.output(f"output_{len(graph.outputs)}", graph.tensor(result, dtype_of(example_of(node))))
    return builder.build()

"""Reads a torch.export program."""

import copy
import itertools
import os
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ingot._core import Model, ModelBuilder
from ingot._errors import FileError, ModelError, UnsupportedError
from ingot.torch._graph import OPSET, SYMBOLIC, Complex, Graph, Value
from ingot.torch._guards import add_guards
from ingot.torch._importer import as_output, declare, example_of, inline, results_of, weight_of
from ingot.torch._partition import find_lacking
from ingot.torch._tracing import export_decompositions, keeping_checks

_STATE_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_KNOWN_KINDS = (OutputKind.USER_OUTPUT, OutputKind.TOKEN, OutputKind.USER_INPUT_MUTATION, *_STATE_KINDS)


def read_exported(file: str | os.PathLike[str]) -> ExportedProgram:
    """Reads what `torch.export.save` wrote. PyTorch may unpickle parts of it."""
    try:
        with open(file, "rb") as contents:
            if not zipfile.is_zipfile(contents):
                raise ValueError("it is not a zip archive")
            contents.seek(0)
            return torch.export.load(contents)
    except OSError as error:
        raise FileError(f"cannot read '{file}': {error.strerror}") from error
    except Exception as error:  # PyTorch's reader has no type of its own.
        raise ModelError(f"'{file}' is not a program that torch.export.save wrote: {error}") from error


def _stored(program: ExportedProgram, *, is_used: bool) -> dict[str, torch.Tensor]:
    """The parameters, buffers and constants that its graph uses, or else those that it does not."""
    stored, signature = {**program.state_dict, **program.constants}, program.graph_signature
    written = {spec.target for spec in signature.output_specs}
    return {
        spec.target: stored[spec.target]
        for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        if isinstance(stored.get(spec.target), torch.Tensor)
        and is_used == bool(node.users or spec.target in written)
    }


def _refuse_sharing(written: Collection[str], used: Mapping[str, torch.Tensor]) -> None:
    """A State holds each tensor apart, so a write to one would not show in another."""

    def span(x: torch.Tensor) -> range:
        start = torch._C._data_address(x) + x.storage_offset() * x.itemsize
        reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return range(start, start + (reach + 1) * x.itemsize if x.numel() else start)

    spans = {name: span(x) for name, x in used.items() if written and torch._C._has_storage(x)}
    for name, other in itertools.product(written, spans):
        if other != name and max(spans[other].start, spans[name].start) < min(
            spans[other].stop, spans[name].stop
        ):
            raise UnsupportedError(f"the exported program writes '{name}' or '{other}', which share memory")


def _with_buffers_used(exported: ExportedProgram) -> ExportedProgram:
    """A copy in which a constant that is also an unused buffer has traded places with it.

    transformers registers each tensor of a StaticCache as a buffer, but reaches it by another path. It is
    then exported as a constant, to which PyTorch refuses to trace a write.
    """

    def place(x: torch.Tensor) -> tuple[object, ...]:
        return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype

    specs = list(exported.graph_signature.input_specs)

    def places(kind: InputKind, tensors: Mapping[str, torch.Tensor]) -> dict[object, int]:
        found = {i: tensors.get(spec.target) for i, spec in enumerate(specs) if spec.kind == kind}
        return {place(x): i for i, x in found.items() if x is not None and torch._C._has_storage(x)}

    buffers = places(InputKind.BUFFER, _stored(exported, is_used=False))
    constants = places(InputKind.CONSTANT_TENSOR, _stored(exported, is_used=True))
    for shared in buffers.keys() & constants.keys():
        i, j = buffers[shared], constants[shared]
        specs[i], specs[j] = replace(specs[j], arg=specs[i].arg), replace(specs[i], arg=specs[j].arg)
    program = copy.copy(exported)
    program._graph_signature = replace(exported.graph_signature, input_specs=specs)
    return program


def _functional(exported: ExportedProgram) -> ExportedProgram:
    """PyTorch cannot trace a write to a tensor that has two names, so unused names get stand-ins."""
    program = _with_buffers_used(exported)
    used = _stored(program, is_used=True)
    stand_ins = {
        name: x.new_empty(()).expand(x.shape)
        for name, x in _stored(program, is_used=False).items()
        if not isinstance(x, torch.nn.Parameter) and x.layout == torch.strided
    }
    program._state_dict = {name: stand_ins.get(name, x) for name, x in exported.state_dict.items()}
    program._constants = {name: stand_ins.get(name, x) for name, x in exported.constants.items()}
    try:
        with keeping_checks():
            return program.run_decompositions(export_decompositions())
    except AssertionError:
        _refuse_sharing([name for name, x in used.items() if not isinstance(x, torch.nn.Parameter)], used)
        raise


def _add_weight(graph: Graph, node: torch.fx.Node, name: str | None, tensor: torch.Tensor) -> Value | Complex:
    """Under its name, if it has one, for `update_weights`."""
    # Of a tied pair only one is read, and an update of the other must not pass for done. A batch norm's
    # counter is never read, but comes with every state_dict.
    if name is None or (not node.users and tensor.numel() > 1) or tensor.is_complex():
        return weight_of(graph, tensor)
    return graph.named_weight(name, tensor)


def to_model(exported: ExportedProgram) -> Model:
    """The inputs keep their names, and the outputs are flattened to "output_0", "output_1" and so on.

    A buffer that the program writes is state, by way of an `ingot.Assign` node. What it writes to an
    input "x" is a further output, "x.next".
    """
    program = _functional(exported)
    module, signature = program.graph_module, program.graph_signature
    placeholders = list(zip(module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    stored = {**program.state_dict, **program.constants}
    buffers = {spec.target for spec in signature.output_specs if spec.kind in _STATE_KINDS}
    inputs = set(signature.user_inputs_to_mutate.values())
    _refuse_sharing(buffers, _stored(program, is_used=True))
    lacking = set(find_lacking(module).values())
    lacking |= {"a side effect" for spec in signature.output_specs if spec.kind not in _KNOWN_KINDS}
    lacking |= {f"a write to the complex buffer '{name}'" for name in buffers if stored[name].is_complex()}
    if lacking:
        listed = "".join(f"\n  {name}" for name in sorted(lacking))
        raise UnsupportedError(f"the exported program needs what Ingot lacks:{listed}")

    builder = ModelBuilder(opset=OPSET)
    graph = Graph(builder)
    taken = {*signature.user_inputs, *(f"output_{number}" for number in range(len(signature.output_specs)))}
    states = {
        name: graph.state(f"self.{name}" if name in taken else name, stored[name].detach())
        for name in buffers
    }
    # Quantized layers are recognised by weights that PyTorch has folded, and such a weight has no name.
    is_quantized = any(str(node.target).startswith("quantized_decomposed.") for node in module.graph.nodes)
    names = set() if is_quantized else set(stored) - taken
    arguments: list[Any] = []
    for node, spec in placeholders:
        example = example_of(node)
        if spec.kind == InputKind.TOKEN:
            arguments.append(None)
        elif spec.kind != InputKind.USER_INPUT:
            name, tensor = spec.target if spec.target in names else None, stored[spec.target].detach()
            arguments.append(states.get(spec.target) or _add_weight(graph, node, name, tensor))
        elif isinstance(example, (torch.Tensor, *SYMBOLIC)):
            arguments.append(declare(graph, node.name, example, range(len(getattr(example, "shape", ())))))
            arguments[-1].is_written = node.name in inputs
        else:
            arguments.append(example)
    specs = zip(arguments, signature.input_specs, strict=True)
    # Decomposing adds guards on strides to `program`, which would refuse sizes that `exported` takes.
    given = [value for value, spec in specs if spec.kind == InputKind.USER_INPUT]
    add_guards(graph, exported, [value.real if isinstance(value, Complex) else value for value in given])
    results = zip(inline(graph, module, arguments), results_of(module), signature.output_specs, strict=True)
    for result, node, spec in sorted(results, key=lambda each: each[2].kind != OutputKind.USER_OUTPUT):
        if not isinstance(node, torch.fx.Node) or spec.kind == OutputKind.TOKEN:
            continue
        value = as_output(graph, result, example_of(node))
        if spec.kind == OutputKind.USER_OUTPUT:
            graph.output(f"output_{len(graph.outputs)}", value)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            graph.output(f"{spec.target}.next", value)
        else:
            state = states[spec.target]
            graph.assign(state, f"{state.name}.next", value.to(state.dtype))
    return builder.build()

"""One part of a graph, compiled for one set of weights."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

import ingot
from ingot.torch import _archive
from ingot.torch._graph import OPSET, SYMBOLIC, Graph, Value, is_complex, static
from ingot.torch._importer import (
    as_output,
    as_pairs,
    declare,
    example_of,
    has_fixed_shape,
    inline,
    permutation_of,
    results_of,
    weight_of,
)
from ingot.torch._operators.movement import inverse, memory_order
from ingot.torch._options import Settings

_MOST_REMEMBERED_SHAPES = 4096


class Runner:
    def __init__(
        self,
        module: fx.GraphModule,
        arguments: Sequence[Any],
        frozen: Collection[int],
        written: Mapping[int, int],
        settings: Settings,
        samples: Sequence[Sequence[Any]] | None,
    ) -> None:
        """The `frozen` arguments become the program's weights. `samples` are lists of arguments.

        `written` gives the argument that each of some results is stored in.
        """
        self._written = written
        placeholders = module.graph.find_nodes(op="placeholder")
        self._results = [example_of(node) for node in results_of(module)]
        examples = [*(example_of(node) for node in placeholders if node.users), *self._results]
        devices = [example.device for example in examples if isinstance(example, torch.Tensor)]
        device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        self._gpu = device.index if device.type == "cuda" else None
        self.is_on_gpu = self._gpu is not None

        self._is_static = all(map(has_fixed_shape, examples))
        # Whether the results' shapes follow from those of the inputs.
        self._is_predictable = all(
            isinstance(example, torch.Tensor)
            and all(static(n) is not None or n.node.has_hint() for n in example.shape)
            for example in self._results
        )
        self._allocators: dict[Any, list[Any]] = {}
        if self._is_static:
            self._allocators[None] = [_allocator(x, [static(n) for n in x.shape]) for x in self._results]

        def convert(graph: Graph, in_place: Collection[int] = ()) -> None:
            results = inline(graph, module, self._declare(graph, placeholders, arguments, frozen, in_place))
            for number, (result, example) in enumerate(zip(results, self._results, strict=True)):
                graph.output(f"output {number}", as_output(graph, result, example, memory_order(example)))
            self.has_checks = graph.has_checks
            pairs = zip(graph.outputs, self._results, strict=True)
            self._complex_outputs = [name for name, example in pairs if is_complex(example)]
            self._outputs = list(zip(graph.outputs, map(permutation_of, self._results), strict=True))

        def build() -> ingot.Model:
            builder = ingot.ModelBuilder(opset=OPSET)
            convert(Graph(builder), written.values())
            return builder.build()

        keywords = settings.keywords_for(device)
        if samples is not None:
            keywords["calibration"] = map(self._inputs, samples)
        entry = _archive.entry_name(convert) if settings.load_compiled or settings.save_compiled else ""
        self.program = _archive.load(entry, settings, keywords) or ingot.compile(build(), **keywords)
        if settings.file_prefix or settings.save_compiled:
            # So that the file has the plan for these sizes.
            self([x.clone() if number in written.values() else x for number, x in enumerate(arguments)])
            _archive.save(entry, self.program, settings)

    def _declare(
        self,
        graph: Graph,
        placeholders: list[fx.Node],
        arguments: Sequence[Any],
        frozen: Collection[int],
        in_place: Collection[int],
    ) -> list[Any]:
        # For each of the program's inputs: its name, the argument's number, and how the axes are ordered.
        self._tensors: list[tuple[str, int, list[int] | None]] = []
        self._numbers: list[tuple[str, int]] = []
        self._complex_inputs: list[str] = []
        values: dict[int, Any] = {}
        axes: dict[str, tuple[Value, int]] = {}
        for number, node in enumerate(placeholders):
            example = example_of(node)
            if not node.users:
                values[number] = None
            elif number in frozen:
                values[number] = weight_of(graph, arguments[number].detach())
            elif isinstance(example, torch.Tensor):
                order = memory_order(example)
                # A plan that is made in advance would not write in place, and so would never serve.
                is_checked = has_fixed_shape(example) and number not in in_place
                value = values[number] = declare(graph, node.name, example, order, is_checked=is_checked)
                if is_complex(example):
                    value = value.real
                    self._complex_inputs.append(node.name)
                value.is_written = number in in_place
                self._tensors.append((node.name, number, permutation_of(example)))
                axes |= {str(size): (value, axis) for axis, size in enumerate(example.shape)}
        for number, node in enumerate(placeholders):
            example = example_of(node)
            if number in values:
                continue
            if not isinstance(example, SYMBOLIC):
                values[number] = example
            elif isinstance(example, torch.SymInt) and static(example) is not None:
                values[number] = static(example)
            elif str(example) in axes:
                tensor, axis = axes[str(example)]
                values[number] = tensor.size(axis)
            else:
                values[number] = declare(graph, node.name, example, [], is_checked=False)
                self._numbers.append((node.name, number))
        return [values[number] for number in range(len(placeholders))]

    def _inputs(self, arguments: Sequence[Any]) -> dict[str, Any]:
        inputs = {
            name: arguments[number].permute(order) if order else arguments[number]
            for name, number, order in self._tensors
        }
        for name in self._complex_inputs:
            inputs[name] = as_pairs(inputs[name])
        for name, number in self._numbers:
            inputs[name] = np.array(arguments[number])
        return inputs

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = self._inputs(arguments)
        stream = None if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        key = None
        if not self._is_static:
            key = (*(x.shape for x in inputs.values()), *(arguments[number] for _, number in self._numbers))
        allocators = self._allocators.get(key)
        if allocators is None:
            return self._run_for_new_shapes(arguments, inputs, stream, key)
        # PyTorch allocates the results, so that they follow its rules for streams and can be resized.
        written = self._written
        results = [
            arguments[written[i]] if i in written else allocate() for i, allocate in enumerate(allocators)
        ]
        buffers = {
            name: result.permute(order) if order else result
            for (name, order), result in zip(self._outputs, results, strict=True)
        }
        for name in self._complex_outputs:
            buffers[name] = as_pairs(buffers[name])
        self.program.run(inputs, buffers, stream)
        return results

    def _run_for_new_shapes(
        self, arguments: Sequence[Any], inputs: dict[str, Any], stream: int | None, key: Any
    ) -> list[Any]:
        buffers = {}
        for number, argument in self._written.items():
            name, order = self._outputs[number]
            buffers[name] = arguments[argument].permute(order) if order else arguments[argument]
        outputs = self.program.run(inputs, buffers, stream)
        results: list[Any] = []
        allocators: list[Any] = []
        for number, ((name, order), example) in enumerate(zip(self._outputs, self._results, strict=True)):
            if number in self._written:
                results.append(arguments[self._written[number]])
                allocators.append(None)
                continue
            borrowed = torch.from_dlpack(outputs[name])
            if is_complex(example):
                borrowed = torch.view_as_complex(borrowed)
            if isinstance(example, torch.Tensor):
                borrowed = borrowed.permute(inverse(order)) if order else borrowed
                allocators.append(_allocator(example, borrowed.shape))
                results.append(allocators[-1]().copy_(borrowed))
            else:
                results.append(borrowed.item())
        if self._is_predictable:
            if len(self._allocators) >= _MOST_REMEMBERED_SHAPES:
                self._allocators.clear()
            self._allocators[key] = allocators
        return results


def _allocator(example: torch.Tensor, shape: Sequence[Any]) -> Any:
    """Makes dense tensors of this shape, with axes that lie as the example's do."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(memory_order(example)):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return functools.partial(
        torch.empty_strided, tuple(shape), tuple(strides), dtype=example.dtype, device=example.device
    )

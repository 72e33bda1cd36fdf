"""The torch.compile backend."""

import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.autograd import forward_ad

import ingot
from ingot.torch import _samples
from ingot.torch._flex import flex_attentions, spell_out_flex_attentions
from ingot.torch._gradients import Differentiable, requires_grad
from ingot.torch._importer import example_of, has_fixed_shape, results_of
from ingot.torch._options import Settings, logger, read_options
from ingot.torch._part import Part
from ingot.torch._partition import find_lacking, is_random, overwritable, partition
from ingot.torch._tracing import decompositions, while_tracing

_reported: set[str] = set()


def _report(lacking: Iterable[str], settings: Settings) -> None:
    names = set(lacking)
    if names and not settings.fallback:
        listed = "".join(f"\n  {name}" for name in sorted(names))
        raise ingot.UnsupportedError(f"fallback is off, and the graph needs what Ingot lacks:{listed}")
    for name in sorted(names - _reported):
        logger.warning("%s stays in PyTorch", name)
    _reported.update(names)


def _for_tracing(module: fx.GraphModule) -> fx.GraphModule:
    """A copy without FlexAttention, in which nothing requires a gradient: only the forward pass is traced."""
    enables = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    has_gradients = torch.is_grad_enabled() or any(node.args[0] for node in enables)
    if not has_gradients and not flex_attentions(module.graph):
        return module
    graph = copy.deepcopy(module.graph)
    spell_out_flex_attentions(graph)
    sources = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in sources:
        if requires_grad(node.meta.get("example_value")):
            with graph.inserting_before(first_call if node.op == "placeholder" else node.next):
                detached = graph.call_method("detach", (node,))
            node.replace_all_uses_with(detached, lambda user, detached=detached: user is not detached)
    result = fx.GraphModule(module, graph)
    result.meta = module.meta
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        setattr(result, name, getattr(module, name, {}))
    for original, node in zip(module.graph.nodes, graph.find_nodes(op="placeholder"), strict=False):
        node._dynamo_source = getattr(original, "_dynamo_source", None)
    return result


class _Forward:
    """Compiles the functional graph that AOTAutograd traces, and keeps what the trace showed."""

    def __init__(self, settings: Settings, has_subclasses: bool) -> None:
        self._settings, self._has_subclasses = settings, has_subclasses
        self.parts: list[Part] = []

    def __call__(self, module: fx.GraphModule, examples: list[Any]) -> Any:
        self.facts = torch._guards.TracingContext.get().fw_metadata
        self.mutated = [i for i, info in enumerate(self.facts.input_info) if info.mutates_data]
        lacking = find_lacking(module)
        self.is_random = any(map(is_random, lacking))
        _report(lacking.values(), self._settings)
        self.is_whole = not lacking
        placeholders = module.graph.find_nodes(op="placeholder")[len(self.facts.tokens) :]
        weights = {placeholders[i] for i in self.facts.static_input_indices if i not in self.mutated}

        def make_part(part: fx.GraphModule, inputs: list[fx.Node], written: dict[int, int]) -> Part:
            if self._settings.verbose:
                print(f"Ingot compiles:\n{part.print_readable(print_output=False)}", file=sys.stderr)
            numbers = [i for i, x in enumerate(inputs) if x in weights and has_fixed_shape(example_of(x))]
            self.parts.append(Part(part, numbers, written, self._settings))
            return self.parts[-1]

        self.function = partition(module, lacking, self._replaced(module), make_part)
        return make_boxed_func(self.function)

    def _replaced(self, module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
        """AOTAutograd copies the first results into the written arguments. A copy onto itself is free."""
        if self._has_subclasses:  # They are taken apart, so the numbers do not match.
            return {}
        first, changed = len(self.facts.tokens), self.facts.mutated_inp_runtime_indices
        writes = {
            first + place: first + number
            for place, number in enumerate(changed)
            if number in self.mutated and not self.facts.input_info[number].mutates_metadata
        }
        kinds = enumerate((info.output_type for info in self.facts.output_info), first + len(changed))
        aliases = {
            number for number, kind in kinds if kind in (OutputType.is_input, OutputType.alias_of_input)
        }
        return overwritable(module, writes, aliases)

    def needs_wrapper(self, argument_count: int) -> bool:
        """Whether AOTAutograd's own wrapper, which takes tens of microseconds, has anything to do."""
        facts = self.facts
        return not (
            self.is_whole
            and len(facts.input_info) == argument_count
            and not (facts.mutated_inp_runtime_indices or facts.tokens or facts.num_intermediate_bases)
            and facts.grad_enabled_mutation is None
            and all(info.output_type == OutputType.non_alias for info in facts.output_info)
            and not any(info.dynamic_dims for info in facts.output_info)
        )


def _carrying_tangents(module: fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a call with a forward-mode tangent to PyTorch. Dynamo does not trace again for one."""

    def has_tangent(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None

    def call(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(has_tangent, (*arguments, *module.parameters()))):
            return module.forward(*arguments)
        return compiled(*arguments)

    return call


def backend(
    module: fx.GraphModule,
    example_inputs: list[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="ingot")` calls for each graph. `name` is for PyTorch's logs."""
    if options and "calibration" in options:
        options["calibration"] = _samples.drained(options["calibration"])
    settings = read_options(options or {}, mode)
    has_subclasses = any(map(torch.utils._python_dispatch.is_traceable_wrapper_subclass, example_inputs))
    forward = _Forward(settings, has_subclasses)
    with while_tracing():
        trace = aot_autograd(fw_compiler=forward, decompositions=decompositions())
        compiled: Callable[..., Any] = trace(_for_tracing(module), example_inputs)
    owns_tensors = any(True for _ in (*module.parameters(), *module.buffers()))
    if not (owns_tensors or has_subclasses or forward.needs_wrapper(len(example_inputs))):
        compiled = forward.function
    is_aligned = not owns_tensors and len(forward.facts.input_info) == len(example_inputs)
    if not isinstance(settings.calibration, int | None):
        compiled = _samples.calibrating(module, compiled, forward.parts, settings.calibration)

    outputs = [x.meta.get("example_value") if isinstance(x, fx.Node) else x for x in results_of(module)]
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    written = inputs if forward.mutated and not is_aligned else [inputs[i] for i in forward.mutated]
    if not any(map(requires_grad, (*outputs, *written))):
        return _carrying_tangents(module, compiled)
    changes_mode = forward.facts.grad_enabled_mutation is not None or not torch.is_grad_enabled()
    # A write that has a gradient is made to a copy, so a view of it would miss the argument.
    bases = {id(x if x._base is None else x._base) for x in written if requires_grad(x)}
    views = [y for y in outputs if isinstance(y, torch.Tensor) and all(y is not x for x in written)]
    shows_copy = any(id(y._base) in bases for y in views)
    if forward.is_random or changes_mode or shows_copy or (forward.mutated and not is_aligned):
        _report(["a graph with gradients that cannot be recomputed, such as one with dropout,"], settings)
        eager: Callable[..., Any] = module.forward
        return eager
    return _carrying_tangents(module, Differentiable(module, compiled, forward.mutated, outputs))

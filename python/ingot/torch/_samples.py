"""Maps calibration samples, which are arguments of the compiled function, to the inputs of its graph."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo import source as sources

import ingot
from ingot.torch._part import Part

_ADVICE = "give `calibration` a number instead, to calibrate on that many calls"


def drained(samples: Any) -> Any:
    """A graph may be compiled more than once, but an iterator gives its samples only once."""
    if not isinstance(samples, Iterator):
        return samples
    return [torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, sample) for sample in samples]


def _locals(code: CodeType, sample: Any) -> dict[str, Any]:
    names, rest, keywords = inspect.getargs(code)
    named = dict(sample) if isinstance(sample, Mapping) else {}
    positional = [] if named else list(sample) if isinstance(sample, list | tuple) else [sample]
    names = [name for name in names if name != "self"]
    found = dict(zip(names, positional, strict=False)) | named
    return found | {rest or "*": positional[len(names) :], keywords or "**": named}


def _fetch(source: Any, variables: dict[str, Any]) -> Any:
    if isinstance(source, sources.LocalSource):
        return variables[source.local_name]
    if isinstance(source, sources.TensorPropertySource):
        return _fetch(source.base, variables).shape[source.idx]
    if isinstance(source, sources.GetItemSource | sources.DictGetItemSource):
        return _fetch(source.base, variables)[source.index]
    raise LookupError(source)


def calibrating(
    module: fx.GraphModule, compiled: Callable[..., Any], parts: Sequence[Part], samples: Any
) -> Callable[..., Any]:
    """`compiled`, whose first call passes the samples through it for its parts to record."""
    code = torch._guards.TracingContext.get_traced_code()[0]
    if module.compile_subgraph_reason.graph_break or code.co_name.startswith("torch_dynamo_resume"):
        raise ingot.OptionError(f"samples cannot follow a graph break: {_ADVICE}")
    if isinstance(samples, Mapping | torch.Tensor):
        raise ingot.InputError(f"calibration is one {type(samples).__name__}, but must be a list of samples")
    placeholders = module.graph.find_nodes(op="placeholder")
    origins = [node.meta["grapharg"].source for node in placeholders]
    is_static = [
        bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")) for node in placeholders
    ]
    parameters = {name for name in inspect.getargs(code).args if name != "self"} | {
        *inspect.getargs(code)[1:]
    }

    def replaced(arguments: Sequence[Any], sample: Any, count: int) -> Iterator[Any]:
        variables = _locals(code, sample)
        for origin, argument, keeps in zip(origins, arguments, is_static, strict=True):
            root = sources.get_local_source_name(origin)
            try:
                value = argument if keeps or root not in parameters else _fetch(origin, variables)
            except LookupError:
                raise ingot.InputError(
                    f"calibration sample {count} lacks {origin.name}; or {_ADVICE}"
                ) from None
            yield torch.as_tensor(value, device=argument.device) if torch.is_tensor(argument) else value

    def call(*arguments: Any) -> Any:
        if any(part.is_sampling for part in parts):
            for count, sample in enumerate(samples):
                compiled(*replaced(arguments, sample, count))
            for part in parts:
                part.is_sampling = False
        return compiled(*arguments)

    return call

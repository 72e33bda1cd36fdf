"""The shapes that go into a model and come out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ingot
from ingot import _core
from ingot.migraphx._shape import UNBOUNDED, dynamic_dimension, shape


@dataclass(frozen=True)
class Output:
    name: str
    shape: shape
    is_sized: bool
    """Whether `shape.lens()` is what the parameters' `lens()` give. Not if it depends on data."""


def sizes_of(info: ingot.ValueInfo) -> list[int] | None:
    """None unless every axis is fixed."""
    sizes = [size for size in info.shape or () if isinstance(size, int)]
    return sizes if info.shape is not None and len(sizes) == len(info.shape) else None


def declared_shape(info: ingot.ValueInfo) -> shape:
    """A value of unknown rank is given one free axis."""
    kind = "float" if info.dtype is None else info.dtype
    if (sizes := sizes_of(info)) is not None:
        return shape(type=kind, lens=sizes)
    ranges = [(size, size) if isinstance(size, int) else (1, UNBOUNDED) for size in info.shape or [None]]
    return shape(type=kind, dyn_dims=[dynamic_dimension(*ends) for ends in ranges])


def declared_outputs(infos: Sequence[ingot.ValueInfo]) -> list[Output]:
    return [Output(info.name, declared_shape(info), sizes_of(info) is not None) for info in infos]


def _other_size(axis: dynamic_dimension, nominal: int) -> int:
    """Far enough from the nominal size that strided outputs change too."""
    return 64 * nominal if axis.max == UNBOUNDED else min(max(axis.min, 1), axis.max)


def infer_outputs(
    model: ingot.Model, parameters: Mapping[str, shape], io_types: Mapping[str, str] | None = None
) -> list[Output]:
    """Lowers the model, and for dynamic parameters does so at two sizes to see which axes follow them."""

    def lowered(shapes: dict[str, list[int]]) -> list[ingot.ValueInfo]:
        return ingot.compile(model, "ref", shapes=shapes, io_types=io_types).outputs

    dynamic = {name: s for name, s in parameters.items() if s.dynamic()}
    if not dynamic:
        return declared_outputs(lowered({}))
    try:
        nominal = lowered({name: s.lens() for name, s in dynamic.items()})
        other = lowered({name: list(map(_other_size, s.dyn_dims(), s.lens())) for name, s in dynamic.items()})
    except (ingot.ModelError, ingot.OptionError):  # Those sizes do not suit the model.
        return declared_outputs(lowered({}))
    return [_spanning(*pair) for pair in zip(nominal, other, strict=True)]


def _spanning(nominal: ingot.ValueInfo, other: ingot.ValueInfo) -> Output:
    sizes, others = sizes_of(nominal), sizes_of(other)
    if sizes is None or others is None or len(sizes) != len(others) or sizes == others:
        return Output(nominal.name, declared_shape(nominal), sizes is not None)
    ends = [(b, a) if b <= a else (a, UNBOUNDED) for a, b in zip(sizes, others, strict=True)]
    ranges = [dynamic_dimension(*pair) for pair in ends]
    return Output(nominal.name, shape(type=nominal.dtype, dyn_dims=ranges), True)


def output_parameters(model: ingot.Model) -> dict[str, str]:
    """The name of the parameter for each output that needs a buffer: not an input, a constant or a repeat."""
    producers = {output: node for node in _core.list_nodes(model) for output in node[3]}
    names: dict[str, str] = {}
    buffered: set[str] = set()
    for number, output in enumerate(model.outputs):
        value = output.name
        while value in producers and producers[value][1] == "Identity":
            value = producers[value][2][0]
        if value in producers and producers[value][1] != "Constant" and value not in buffered:
            buffered.add(value)
            names[output.name] = f"main:#output_{number}" if number < 10 else f"main:#output_:{number:05}"
    return names

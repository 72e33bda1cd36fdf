"""Reading ONNX models, with MIGraphX's ways of giving their sizes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import ingot
from ingot import _core
from ingot._compile import Path
from ingot.migraphx._program import Recipe, program
from ingot.migraphx._shape import UNBOUNDED, dynamic_dimension, shape
from ingot.migraphx._signature import declared_shape

Ranges = Sequence[dynamic_dimension]


def _fixed(size: int) -> dynamic_dimension:
    return dynamic_dimension(int(size), int(size))


def _default_range(size: int, dynamic: dynamic_dimension | None) -> dynamic_dimension:
    if size and dynamic not in (None, _fixed(1)):
        raise ingot.OptionError("give default_dim_value or default_dyn_dim_value, but not both")
    return _fixed(size) if size else dynamic or dynamic_dimension(1, UNBOUNDED)


def _ranges_by_input(
    model: ingot.Model, fixed: Mapping[str, Sequence[int]] | None, dynamic: Mapping[str, Ranges] | None
) -> Mapping[str, Ranges]:
    if fixed and dynamic:
        raise ingot.OptionError("give map_input_dims or map_dyn_input_dims, but not both")
    given = dynamic or {name: list(map(_fixed, sizes)) for name, sizes in (fixed or {}).items()}
    names = [info.name for info in model.inputs]
    if unknown := [name for name in given if name not in names]:
        raise ingot.OptionError(f"sizes are given for {unknown}, but the model's inputs are {names}")
    return given


def _declaration(info: ingot.ValueInfo, ranges: Ranges) -> list[int | str]:
    """Free axes keep the model's symbols, which tell the compiler what is likely to be equal."""
    own = info.shape if info.shape is not None and len(info.shape) == len(ranges) else [None] * len(ranges)
    return [
        axis.max if axis.is_fixed() else size if isinstance(size, str) else ""
        for axis, size in zip(ranges, own, strict=True)
    ]


def _sized(
    model: ingot.Model,
    default: dynamic_dimension,
    by_symbol: Mapping[str, dynamic_dimension],
    by_input: Mapping[str, Ranges],
) -> program:
    symbols = {size for info in model.inputs for size in info.shape or ()}
    if unused := [name for name in by_symbol if name not in symbols]:
        warnings.warn(f"dim_params names {unused}, which no input's shape has", stacklevel=3)

    parameters: dict[str, shape] = {}
    changed: dict[str, list[int | str]] = {}
    for info in model.inputs:
        if info.name not in by_input and info.shape is None:
            parameters[info.name] = declared_shape(info)
            continue
        own = [
            _fixed(size) if isinstance(size, int) else by_symbol.get(size or "", default)
            for size in info.shape or ()
        ]
        ranges = by_input.get(info.name, own)
        kind = declared_shape(info).type()
        if all(axis.is_fixed() for axis in ranges):
            parameters[info.name] = shape(type=kind, lens=[axis.max for axis in ranges])
        else:
            parameters[info.name] = shape(type=kind, dyn_dims=ranges)
        declaration = _declaration(info, ranges)
        is_same_scalar = info.shape == () and declaration == [1]
        if tuple(None if size == "" else size for size in declaration) != info.shape and not is_same_scalar:
            changed[info.name] = declaration
    return program()._adopt(Recipe(_core.redeclare_inputs(model, changed) if changed else model, parameters))


def parse_onnx(
    filename: Path,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, dynamic_dimension] | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Ranges] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
    use_debug_symbols: bool = False,
) -> program:
    """Sizes that no argument gives stay symbolic. The last five arguments change nothing."""
    default = _default_range(default_dim_value, default_dyn_dim_value)
    model = ingot.read_onnx(filename)
    return _sized(
        model, default, dim_params or {}, _ranges_by_input(model, map_input_dims, map_dyn_input_dims)
    )


def parse_onnx_buffer(
    filename: bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Ranges] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    external_data_path: Path = "",
    use_debug_symbols: bool = False,
) -> program:
    """As `parse_onnx`, where `filename` is the model's bytes."""
    default = _default_range(default_dim_value, default_dyn_dim_value)
    model = ingot.read_onnx(filename, external_data_path)
    return _sized(model, default, {}, _ranges_by_input(model, map_input_dims, map_dyn_input_dims))


def parse_tf(*arguments: Any, **keywords: Any) -> NoReturn:
    raise ingot.UnsupportedError(
        "Ingot does not read TensorFlow graphs: convert it to ONNX, and use parse_onnx"
    )


def get_onnx_operators() -> list[str]:
    return ingot.supported_operators()

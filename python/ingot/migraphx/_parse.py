"""Reading ONNX models, with MIGraphX's ways of giving their sizes."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ingot import _core
from ingot._compile import Path
from ingot.migraphx._program import program
from ingot.migraphx._shape import dynamic_dimension

Sizes = Mapping[str, Sequence[int]]
Ranges = Mapping[str, Sequence[dynamic_dimension]]


def _parse(
    source: bytes | str,
    default_size: int,
    default_range: dynamic_dimension | None,
    by_symbol: Mapping[str, dynamic_dimension] | None,
    sizes: Sizes | None,
    ranges: Ranges | None,
    loop_limits: tuple[int | None, int | None] = (None, None),
    data_folder: Path = "",
) -> program:
    return program(
        _core.mgx_parse(
            source,
            operator.index(default_size),
            None if default_range is None else default_range._fields(),
            {name: axis._fields() for name, axis in (by_symbol or {}).items()},
            {name: list(map(int, lens)) for name, lens in (sizes or {}).items()},
            {name: [axis._fields() for axis in axes] for name, axes in (ranges or {}).items()},
            *loop_limits,
            data_folder,
        )
    )


def parse_onnx(
    filename: Path,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, dynamic_dimension] | None = None,
    map_input_dims: Sizes | None = None,
    map_dyn_input_dims: Ranges | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int | None = None,
    limit_max_iterations: int | None = None,
    use_debug_symbols: bool = False,
) -> program:
    """Sizes that no argument gives stay symbolic, and loops are bounded only if a limit is given.

    `skip_unknown_operators`, `print_program_on_error` and `use_debug_symbols` change nothing.
    """
    sizes = default_dim_value, default_dyn_dim_value, dim_params, map_input_dims, map_dyn_input_dims
    return _parse(os.fsdecode(filename), *sizes, (max_loop_iterations, limit_max_iterations))


def parse_onnx_buffer(
    filename: bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    map_input_dims: Sizes | None = None,
    map_dyn_input_dims: Ranges | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    external_data_path: Path = "",
    use_debug_symbols: bool = False,
) -> program:
    """As `parse_onnx`, where `filename` is the model's bytes."""
    sizes = default_dim_value, default_dyn_dim_value, None, map_input_dims, map_dyn_input_dims
    return _parse(bytes(filename), *sizes, data_folder=external_data_path)


def parse_tf(*arguments: Any, **keywords: Any) -> NoReturn:
    _core.mgx_refuse_tensorflow()


def get_onnx_operators() -> list[str]:
    return _core.mgx_onnx_operators()

"""MIGraphX's Python API, on Ingot: `from ingot import migraphx`. See docs/reference/migraphx.md."""

from ingot.migraphx._argument import argument
from ingot.migraphx._files import load, load_buffer, save, save_buffer
from ingot.migraphx._memory import (
    allocate_gpu,
    argument_from_pointer,
    create_argument,
    fill_argument,
    from_gpu,
    generate_argument,
    gpu_sync,
    to_gpu,
)
from ingot.migraphx._module import instruction_ref, module
from ingot.migraphx._operation import macro, op
from ingot.migraphx._parse import get_onnx_operators, parse_onnx, parse_onnx_buffer, parse_tf
from ingot.migraphx._program import program
from ingot.migraphx._quantize import autocast_fp8, quantize_bf16, quantize_fp8, quantize_fp16, quantize_int8
from ingot.migraphx._shape import shape
from ingot.migraphx._target import get_target, set_gpu_target, target

__version__ = "2.16.0+ingot"
"""The release of MIGraphX whose API this is."""

__all__ = [
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "macro",
    "module",
    "op",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int8",
    "save",
    "save_buffer",
    "set_gpu_target",
    "shape",
    "target",
    "to_gpu",
]

"""Ingot compiles a trained model into a program that runs fast on a GPU or a CPU."""

import importlib
from typing import Any

from ingot import _setup, linalg
from ingot._batcher import Batcher
from ingot._compile import compile, load, read_onnx
from ingot._core import (
    Event,
    Model,
    ModelBuilder,
    Program,
    Request,
    State,
    Tensor,
    describe_target,
    supported_operators,
    to_device,
)
from ingot._errors import (
    DeviceError,
    Error,
    FileError,
    InputError,
    InternalError,
    ModelError,
    OptionError,
    OutOfMemoryError,
    OverloadedError,
    UnsupportedError,
)
from ingot._quantize import Quantized, quantize
from ingot._records import LayerReport, StepProfile, ValueInfo
from ingot.llm import LLM, Completion

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Batcher",
    "Completion",
    "DeviceError",
    "Error",
    "Event",
    "FileError",
    "InputError",
    "InternalError",
    "LayerReport",
    "Model",
    "ModelBuilder",
    "ModelError",
    "OptionError",
    "OutOfMemoryError",
    "OverloadedError",
    "Program",
    "Quantized",
    "Request",
    "State",
    "StepProfile",
    "Tensor",
    "UnsupportedError",
    "ValueInfo",
    "compile",
    "describe_target",
    "linalg",
    "load",
    "quantize",
    "read_onnx",
    "supported_operators",
    "to_device",
]


def __getattr__(name: str) -> Any:
    """The modules that import another framework are loaded when first used."""
    if name in ("ort", "ray", "serve", "torch"):
        return importlib.import_module(f"ingot.{name}")
    raise AttributeError(f"module 'ingot' has no attribute '{name}'")


_setup.add_library_folders()
_setup.route_log()

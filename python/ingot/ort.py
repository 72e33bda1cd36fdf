"""Ingot as an execution provider of ONNX Runtime 1.24 or later."""

import ctypes
import functools
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from ingot import _setup
from ingot._errors import FileError, OptionError

__all__ = ["PROVIDER", "add_provider", "library_path"]

PROVIDER = "IngotExecutionProvider"
_TRANSFER_PROVIDER = "IngotTransferProvider"

_registering = threading.Lock()


def library_path() -> Path:
    """The shared library that ONNX Runtime loads, from Python or any other language."""
    path = Path(__file__).with_name("libingot_ort.so")
    if not path.exists():
        raise FileError(f"'{path}' is missing: Ingot was built with INGOT_ONNXRUNTIME off")
    return path


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(os.fspath(library_path()))
    library.ingot_ort_check_options.restype = ctypes.c_char_p
    for folder in _setup.library_folders():
        library.ingot_ort_add_library_folder(os.fsencode(folder))
    return library


def _devices(provider: str = PROVIDER) -> dict[str, Any]:
    return {
        each.ep_metadata["memory"]: each for each in onnxruntime.get_ep_devices() if each.ep_name == provider
    }


def _spelling(value: object, separator: str = ",") -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={_spelling(sizes, 'x')}" for name, sizes in value.items())
    if isinstance(value, list | tuple):
        return separator.join(map(str, value))
    return str(value)


def add_provider(session_options: Any, options: Mapping[str, object] | None = None) -> None:
    """Has the sessions that are made with `session_options`, and with no `providers`, use Ingot.

    `options` are those of `ingot.compile`, or the MIGraphX provider's. A bad one raises an OptionError.
    """
    entries = {key: _spelling(value) for key, value in (options or {}).items() if value is not None}
    keys, values = (
        (ctypes.c_char_p * len(entries))(*map(os.fsencode, words)) for words in (entries, entries.values())
    )
    gpu, device_io = ctypes.c_char_p(), ctypes.c_bool()
    count = ctypes.c_size_t(len(entries))
    if problem := _library().ingot_ort_check_options(
        keys, values, count, ctypes.byref(gpu), ctypes.byref(device_io)
    ):
        raise OptionError(os.fsdecode(problem))
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(PROVIDER, os.fspath(library_path()))
    gpu_name = (gpu.value or b"").decode()
    devices, wanted = _devices(), gpu_name if device_io else "host"
    if wanted not in devices:  # ONNX Runtime takes only a few devices from one library.
        raise OptionError(f"device_io cannot use {wanted}: ONNX Runtime knows only {', '.join(devices)}")
    session_options.add_provider_for_devices([devices[wanted]], entries)
    if not device_io and (gpus := _devices(_TRANSFER_PROVIDER)):
        # Without it, ONNX Runtime would let a node on the CPU write to an output that is bound on a GPU.
        session_options.add_provider_for_devices([gpus.get(gpu_name, gpus[min(gpus)])], {})

"""Connects the extension to the Python environment that it runs in."""

import atexit
import logging
import os
import site
import sys
import sysconfig
from pathlib import Path

from ingot import _core

_logger = logging.getLogger("ingot")


def library_folders() -> list[Path]:
    """Where pip and conda put NVRTC, cuDNN, HIP and oneDNN, which Ingot loads when first needed."""
    nvidia = [folder for root in sys.path for folder in sorted(Path(root).glob("nvidia/*/lib"))]
    # A ROCm build of PyTorch brings its own runtime, which Ingot must share even if it is imported later.
    hip = [file.parent for root in sys.path for file in Path(root).glob("torch/lib/libamdhip64.so")]
    # pip's ROCm has the runtime in _rocm_sdk_core, and hipBLASLt in _rocm_sdk_libraries.
    hip += [folder for root in sys.path for folder in sorted(Path(root).glob("_rocm_sdk_[cl]*/lib"))]
    prefixes = (sys.prefix, sysconfig.get_path("data"), site.getuserbase())
    folders = (*nvidia, *hip, *(Path(prefix) / "lib" for prefix in dict.fromkeys(prefixes)))
    return [folder.absolute() for folder in folders]


def add_library_folders() -> None:
    for folder in library_folders():
        _core.add_library_folder(os.fsencode(folder))


def route_log() -> None:
    if os.environ.get("INGOT_LOG"):
        _logger.setLevel(logging.DEBUG)  # The extension has already applied that level.
    _core.route_log(True)
    atexit.register(_core.route_log, False)


def log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    elif _logger.isEnabledFor(level):  # The handler of last resort would drop all below a warning.
        print(f"ingot {logging.getLevelName(level).lower()}: {message}", file=sys.stderr)

"""The options of torch.compile."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import ingot
from ingot._compile import Path

logger = logging.getLogger("ingot")

# PyTorch decides these. It draws the random numbers too.
_NOT_TAKEN = {"model", "device", "io_types", "outputs", "state", "shapes", "seed"}
_COMPILE_KEYS = set(inspect.signature(ingot.compile).parameters) - _NOT_TAKEN
_MIGRAPHX_KEYS = {
    "fp16", "bf16", "exhaustive_tune", "verbose", "use_aot", "deallocate", "save_mxr", "save_compiled",
    "load_compiled",
}  # fmt: skip
_MODES = {
    "default": "quick", "reduce-overhead": "quick", "max-autotune": "exhaustive",
    "max-autotune-no-cudagraphs": "exhaustive",
}  # fmt: skip


@dataclass
class Settings:
    # For ingot.compile.
    keywords: dict[str, Any] = field(default_factory=dict)
    fallback: bool = True
    # Samples of the function's arguments, or the number of calls to take as samples.
    calibration: Any = None
    verbose: bool = False
    # The start of the name of each part's saved program.
    file_prefix: str | None = None
    save_compiled: Path | None = None
    load_compiled: Path | None = None

    @property
    def needs_packed_weights(self) -> bool:
        """Only constants are quantized, or saved with a program."""
        is_quantized = self.keywords.get("precision") in ("int8", "fp8", "int4")
        return is_quantized or self.calibration is not None or self.file_prefix is not None

    def keywords_for(self, device: torch.device) -> dict[str, Any]:
        if device.type != "cuda":
            return {"target": "cpu", "threads": torch.get_num_threads()} | self.keywords
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        defaults = {"target": "hip" if torch.version.hip else "cuda", "device": device.index}
        return defaults | {"precision": "tf32" if allows_tf32 else "fp32"} | self.keywords


def read_options(options: Mapping[str, Any], mode: str | None) -> Settings:
    known = _COMPILE_KEYS | _MIGRAPHX_KEYS | {"fallback"}
    if unknown := sorted(set(options) - known):
        raise ingot.OptionError(
            f"there is no option {', '.join(map(repr, unknown))}; the options are {', '.join(sorted(known))}"
        )
    if mode is not None and mode not in _MODES:
        raise ingot.OptionError(f"mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    if options.get("fp16") and options.get("bf16"):
        raise ingot.OptionError("fp16 and bf16 are both set, but there can be only one precision")
    if options.get("deallocate"):
        logger.warning("deallocate is ignored: PyTorch's weights are needed to notice that they change")

    keywords: dict[str, Any] = {"tune": _MODES[mode]} if mode else {}
    keywords |= {"precision": "fp16"} if options.get("fp16") else {}
    keywords |= {"precision": "bf16"} if options.get("bf16") else {}
    keywords |= {"tune": "exhaustive"} if options.get("exhaustive_tune") else {}
    keywords |= {key: value for key, value in options.items() if key in _COMPILE_KEYS}
    calibration = keywords.pop("calibration", None)
    if isinstance(calibration, int) and calibration < 1:
        raise ingot.OptionError(f"calibration is {calibration}, but a number of calls must be at least 1")
    prefix = options.get("save_mxr")
    return Settings(
        keywords,
        fallback=bool(options.get("fallback", True)),
        calibration=calibration,
        verbose=bool(options.get("verbose")),
        file_prefix="fused" if prefix is True else str(prefix) if prefix else None,
        save_compiled=options.get("save_compiled"),
        load_compiled=options.get("load_compiled"),
    )

"""Lowering a program's precision, in place."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ingot
from ingot import _core
from ingot._calibration import Samples
from ingot.migraphx._argument import argument, live_tensor, recorded_tensor
from ingot.migraphx._program import program
from ingot.migraphx._target import checked_target, target

_LAYERS = frozenset({"dot", "convolution"})


def _halve(prog: program, precision: str, ins_names: Collection[str] | target) -> None:
    names = ["all"] if isinstance(ins_names, target) or "all" in ins_names else ins_names
    prog._native.halve(precision, set(names))


def quantize_fp16(prog: program, ins_names: Collection[str] | target = ("all",)) -> None:
    """Inputs and outputs keep their types. A target in place of `ins_names` means all."""
    _halve(prog, "fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Collection[str] | target = ("all",)) -> None:
    _halve(prog, "bf16", ins_names)


def _with_rank(tensor: ingot.Tensor, is_scalar: bool) -> ingot.Tensor:
    """MIGraphX has no rank 0: a scalar comes as one element along one axis."""
    return _core.strided(tensor, [], []) if is_scalar and tensor.shape == (1,) else tensor


def _samples(model: ingot.Model, calibration: Iterable[Any]) -> Iterator[Any]:
    """One at a time. A list was filled before now, so its pointers are read from their snapshots."""
    read = recorded_tensor if isinstance(calibration, Sequence) else live_tensor
    is_scalar = {info.name: info.shape == () for info in model.inputs}
    for number, sample in enumerate(calibration):
        if not isinstance(sample, Mapping):
            yield sample  # For the calibrator to refuse.
            continue
        # Beside a missing input, an unknown name is likely its misspelling, and worth reporting.
        names = is_scalar if sample.keys() >= is_scalar.keys() else sample
        yield {
            name: _with_rank(
                read(value, f"calibration sample {number}: input '{name}'"), is_scalar.get(name, False)
            )
            if isinstance(value := sample[name], argument)
            else value
            for name in names
        }


def _calibrate(
    prog: program,
    precision: str,
    t: target,
    calibration: Samples,
    layers: Collection[str],
    options: dict[str, Any],
) -> None:
    model = prog._native.uncompiled(f"quantize_{precision}")
    exempt = prog._native.layers_other_than(set(layers))
    asked = options.pop("keep_float", None) or []
    result = ingot.quantize(
        model,
        precision,
        calibration if isinstance(calibration, Mapping) else _samples(model, calibration),
        target=checked_target(t).ingot_target,
        keep_float=[*exempt, *([asked] if isinstance(asked, str) else asked)],
        **options,
    )
    prog._native.adopt(result.model, precision, result.keep_float)
    prog.quantization_report = result.report


def quantize_int8(
    prog: program, t: target, calibration: Samples = (), ins_names: Collection[str] = _LAYERS, **options: Any
) -> None:
    """Calibrates on any iterable of {input: argument}. Other keywords go to `ingot.quantize`."""
    _calibrate(prog, "int8", t, calibration, ins_names, options)


def quantize_fp8(prog: program, t: target, calibration: Samples = (), **options: Any) -> None:
    """As `quantize_int8`, in e4m3fn."""
    _calibrate(prog, "fp8", t, calibration, _LAYERS, options)


def autocast_fp8(prog: program) -> None:
    """Makes fp8 inputs and outputs float."""
    prog._native.autocast_fp8()

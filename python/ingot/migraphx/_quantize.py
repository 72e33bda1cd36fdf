"""Lowering a program's precision, in place."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ingot
from ingot import _core
from ingot._calibration import Samples
from ingot.migraphx._argument import argument, live_tensor, recorded_tensor
from ingot.migraphx._executable import with_rank
from ingot.migraphx._operators import onnx_operators_of
from ingot.migraphx._program import Recipe, program
from ingot.migraphx._shape import shape
from ingot.migraphx._target import checked_target, target

_LAYERS = frozenset({"dot", "convolution"})


def _patterns(model: ingot.Model, op_types: Collection[str], *, inverted: bool) -> list[str]:
    """For `keep_float`: the nodes of these types or, if `inverted`, the others."""
    return [
        re.sub(r"[*?\[\\]", r"\\\g<0>", name or f"{op_type}:{next(filter(None, outputs), '')}")
        for name, op_type, _, outputs in _core.list_nodes(model)
        if (op_type in op_types) != inverted
    ]


def _halve(prog: program, precision: str, ins_names: Collection[str] | target) -> None:
    recipe = prog._uncompiled(f"quantize_{precision}")
    if recipe.precision in ("int8", "fp8"):  # What is left in float already takes the target's fastest type.
        return
    is_whole = isinstance(ins_names, target) or "all" in ins_names
    names = [] if isinstance(ins_names, target) else ins_names
    kept = [] if is_whole else _patterns(recipe.model, onnx_operators_of(names), inverted=True)
    prog._adopt(replace(recipe, precision=precision, keep_float=kept))


def quantize_fp16(prog: program, ins_names: Collection[str] | target = ("all",)) -> None:
    """Inputs and outputs keep their types. A target in place of `ins_names` means all."""
    _halve(prog, "fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Collection[str] | target = ("all",)) -> None:
    _halve(prog, "bf16", ins_names)


def _samples(recipe: Recipe, calibration: Iterable[Any]) -> Iterator[Any]:
    """One at a time. A list was filled before now, so its pointers are read from their snapshots."""
    read = recorded_tensor if isinstance(calibration, Sequence) else live_tensor
    scalars = {info.name for info in recipe.model.inputs if info.shape == ()}
    for number, sample in enumerate(calibration):
        if not isinstance(sample, Mapping):
            yield sample  # For the calibrator to refuse.
            continue
        # Beside a missing input, an unknown name is likely its misspelling, and worth reporting.
        names = recipe.parameters if sample.keys() >= recipe.parameters.keys() else sample
        yield {
            name: with_rank(read(value, f"calibration sample {number}: input '{name}'"), name in scalars)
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
    recipe = prog._uncompiled(f"quantize_{precision}")
    if not set(layers) <= _LAYERS:
        raise ingot.OptionError(f"ins_names is {layers}, but may hold only 'dot' and 'convolution'")
    exempt = _patterns(recipe.model, onnx_operators_of(_LAYERS - set(layers)), inverted=False)
    asked = options.pop("keep_float", None) or []
    result = ingot.quantize(
        recipe.model,
        precision,
        calibration if isinstance(calibration, Mapping) else _samples(recipe, calibration),
        target=checked_target(t).ingot_target,
        keep_float=[*exempt, *([asked] if isinstance(asked, str) else asked)],
        **options,
    )
    prog._adopt(replace(recipe, model=result.model, precision=precision, keep_float=result.keep_float))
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
    recipe = prog._uncompiled("autocast_fp8")
    infos = [*recipe.model.inputs, *recipe.model.outputs]
    narrow = {info.name for info in infos if info.dtype is not None and info.dtype.name.startswith("float8")}
    widened = {
        name: shape(dyn_dims=s.dyn_dims()) if s.dynamic() else shape(lens=s.lens(), strides=s.strides())
        for name, s in recipe.parameters.items()
        if name in narrow
    }
    io_types = dict.fromkeys(sorted(narrow), "float32")
    prog._adopt(replace(recipe, parameters=recipe.parameters | widened, io_types=io_types))

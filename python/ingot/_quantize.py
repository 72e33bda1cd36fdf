"""Turning a model into one that computes in 4, 8 or 16 bits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ingot import _core
from ingot._calibration import Metric, Progress, Samples, calibration_options
from ingot._compile import ExportedProgram, Path, Source, as_model
from ingot._core import Model
from ingot._records import LayerReport


@dataclass(frozen=True)
class Quantized:
    """Compile it with `ingot.compile(result.model, precision=..., keep_float=result.keep_float)`."""

    model: Model
    """For int8 and fp8, with QuantizeLinear and DequantizeLinear nodes; for int4, with MatMulNBits."""
    report: list[LayerReport]
    keep_float: list[str]
    """The caller's patterns and, in fp16, the nodes that must stay in fp32."""
    error: float | None
    """The error on the samples kept aside, if `max_error` was given."""

    def save(self, file: Path) -> None:
        """Writes the model as ONNX. Past 2 GB the weights go to a second file, with ".data" added."""
        _core.write_onnx(self.model, file)


def quantize(
    model: Source | ExportedProgram | Model,
    precision: str = "int8",
    calibration: Samples | None = None,
    *,
    target: str = "auto",
    device: int = 0,
    threads: int | None = None,
    keep_float: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    attention: bool = False,
    plain: bool = False,
    group_size: int = 128,
    memory_limit: int | None = None,
) -> Quantized:
    """Calibrates a model, which is left as it was, and returns a new one.

    Args:
        precision: "int4", "int8", "fp8" or "fp16".
        calibration: Any iterable of {input name: array}, on the host or the device. It is read once, and a
            sample is not touched after the next has been asked for. int4 can do without, and so can fp8
            for a transformer.
        target: Where the samples run.
        device: Which GPU.
        threads: For CPU work; by default, one for each processor.
        keep_float: Shell patterns for the names of nodes that are not quantized.
        state: As in `compile`, which needs it too. The samples run in order, as one stream.
        max_error: The most harmful layers return to float until the samples kept aside are within this.
        metric: `metric(reference, actual)` gives the error of one sample from two dicts of NumPy arrays. By
            default it is the largest relative error, in Euclidean norms, among the outputs.
        shapes: Fixes symbolic sizes while calibrating, as in `compile`.
        attention: Quantizes every attention, and not only those where fp8 is quick and does little harm.
        plain: One scale a tensor, from its largest value, and no corrections: a baseline to compare with.
            In int4, rounding to the nearest level.
        group_size: For int4, how many of an output channel's weights share a scale and a zero point.
        memory_limit: For int4, the bytes of Hessians that are summed in one pass over the samples.
    """
    options = dict(locals())  # The extension picks those that it knows.
    with Progress() as progress:
        options |= calibration_options(calibration, max_error, metric, progress)
        return Quantized(*_core.quantize(as_model(model), options))

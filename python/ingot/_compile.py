"""Reading and compiling models."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeGuard, runtime_checkable

from ingot import _core
from ingot._calibration import Metric, Progress, Samples, calibration_options
from ingot._core import Model, Program
from ingot._errors import ModelError, UnsupportedError

Path = str | os.PathLike[str]


@runtime_checkable
class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


@runtime_checkable
class ExportedProgram(Protocol):
    def run_decompositions(self) -> object: ...


Source = Path | bytes | bytearray | memoryview | ModelProto


def read_onnx(source: Source, data_folder: Path = "") -> Model:
    """Reads a file, serialized bytes or an onnx.ModelProto.

    A file's external data is found beside it, and that of the other two in `data_folder`.
    """
    if isinstance(source, str | os.PathLike):
        return _core.read_onnx(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _core.parse_onnx(source, data_folder)
    if isinstance(source, ModelProto):
        try:
            contents = source.SerializeToString()
        except Exception as error:  # Each of protobuf's implementations has its own type.
            raise ModelError(
                f"the model cannot be serialized ({error}); "
                "past 2 GB, save it with external data and pass the path"
            ) from error
        return _core.parse_onnx(contents, data_folder)
    raise ModelError(
        f"the model is of type {type(source).__name__}, "
        "but must be a path, bytes, an onnx.ModelProto or an ingot.Model"
    )


def _is_exported_file(source: object) -> TypeGuard[Path]:
    return isinstance(source, str | os.PathLike) and os.fsdecode(source).endswith(".pt2")


def as_model(source: Source | ExportedProgram | Model) -> Model:
    if isinstance(source, ExportedProgram) or _is_exported_file(source):
        try:
            from ingot.torch._export import read_exported, to_model
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"reading '{source}' needs PyTorch: {error}") from error
        return to_model(source if isinstance(source, ExportedProgram) else read_exported(source))
    return source if isinstance(source, Model) else read_onnx(source)


def compile(
    model: Source | ExportedProgram | Model,
    target: str = "auto",
    *,
    device: int = 0,
    threads: int | None = None,
    precision: str = "fp32",
    keep_float: Sequence[str] | None = None,
    io_types: Mapping[str, object] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    calibration: Samples | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    batch_buckets: Sequence[int] | None = None,
    tune: str = "quick",
    kernels: Sequence[str] | None = None,
    replay: str | None = None,
    verify_replay: bool | float = False,
    coalesce_io: bool = True,
    memory_limit: int | None = None,
    seed: int | None = None,
    dump: Path | None = None,
) -> Program:
    """Compiles an ONNX model (a path, bytes or an onnx.ModelProto), a torch.export program or a Model.

    A path that ends with ".pt2" is read by `torch.export.load`.

    Args:
        target: "auto", "ref", "cpu", "cuda" or "hip"; with a chip, as in "hip:gfx942", no device is needed.
        device: Which GPU.
        threads: For CPU work; by default, one for each processor.
        precision: "fp32", "tf32", "fp16", "bf16", "int8", "fp8" or "int4".
        keep_float: Shell patterns for the names of nodes that keep their precision.
        io_types: New types for inputs and outputs, such as {"x": "float16"}.
        outputs: Values of the model to return instead of its own outputs.
        state: For each input that a State supplies, the output that replaces it: {"past": "present"}.
        calibration: Samples for 4 and 8 bits, or to find what overflows in fp16; see `quantize`. A model
            that is already quantized needs none.
        max_error: The most harmful layers keep their precision until the samples are within this.
        metric: `metric(reference, actual)` measures that error; by default, the relative error.
        shapes: Fixes symbolic sizes, by input or by symbol: {"x": [8, 3, 224, 224]} or {"batch": 8}.
        batch_buckets: Sizes that a batch is padded up to, where rows are shown not to affect each other.
        tune: "none", "quick" or "exhaustive".
        kernels: Limits the candidates to any of "portable", "native" and "vendor".
        replay: "off", "straight" (all but loops) or "all"; by default, the platform's choice.
        verify_replay: True, or an absolute tolerance, checks each newly captured graph against an eager run.
        coalesce_io: Small host inputs share one transfer, and so do small outputs.
        memory_limit: Bytes of working memory for all requests in flight. Past it, they wait their turn.
        seed: For the random operators that have none of their own; by default, each Program draws one.
        dump: A folder for the IR after each pass, kernel sources and code objects.
    """
    options = dict(locals())  # The extension picks those that its table names.
    source = (
        model if isinstance(model, str | os.PathLike) and not _is_exported_file(model) else as_model(model)
    )
    with Progress() as progress:
        return _core.compile(source, options | calibration_options(calibration, max_error, metric, progress))


def load(file: Path | bytes, target: str | None = None, *, device: int | None = None) -> Program:
    """Reads a file that `Program.save` wrote, or the bytes of `Program.serialize`.

    `target` and `device` replace those that it was saved with.
    """
    if isinstance(file, bytes):
        return _core.deserialize(file, target, device)
    return _core.load(file, target, device)

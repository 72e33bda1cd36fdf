"""Reading a Triton model repository: FOLDER/NAME/config.pbtxt and FOLDER/NAME/VERSION/model.onnx."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from ingot._errors import Error, FileError, ModelError, UnsupportedError
from ingot.llm._folder import read_text
from ingot.serve._kserve import tensors
from ingot.serve._kserve.config import Config, Control, TensorConfig
from ingot.serve._kserve.tensors import Array

_FILES = ("model.onnx", "model.pt2", "model.ingot")
_CPU = model_config_pb2.ModelInstanceGroup.KIND_CPU


def _text(file: Path) -> str:
    return read_text(file).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


def _datatype(number: int) -> str:
    name = str(model_config_pb2.DataType.Name(number)).removeprefix("TYPE_")
    if name not in tensors.DTYPES:
        raise UnsupportedError(f"the data_type TYPE_{name} is not supported")
    return name


def _tensor(folder: Path, given: Any, batch: Sequence[int]) -> TensorConfig:
    labels = getattr(given, "label_filename", "")
    return TensorConfig(
        _datatype(given.data_type),
        (*batch, *given.dims),
        (*batch, *given.reshape.shape) if given.HasField("reshape") else None,
        tuple(_text(folder / labels).splitlines()) if labels else (),
    )


def _data(name: str, given: Any, file: Path | None, rows: Sequence[int]) -> Array:
    """One row from a file, or else zeros or random numbers, repeated."""
    dtype = tensors.checked_dtype(name, _datatype(given.data_type), given.dims)
    if file:
        try:
            row = tensors.from_bytes(name, dtype, list(given.dims), file.read_bytes())
        except OSError as error:
            raise FileError(f"cannot read '{file}': {error.strerror}") from None
    elif getattr(given, "random_data", False):
        row = np.random.default_rng(0).random(list(given.dims)).astype(dtype)
    else:
        row = np.zeros(given.dims, dtype)
    return np.broadcast_to(row, (*rows, *row.shape)).copy()


def _control(given: Any) -> Control:
    kind = str(given.Kind.Name(given.kind)).removeprefix("CONTROL_SEQUENCE_")
    if kind == "CORRID":
        return Control(kind, np.zeros(2, tensors.DTYPES[_datatype(given.data_type)]))
    for name, dtype in {"int32": "int32", "fp32": "float32", "bool": "bool"}.items():
        if len(values := getattr(given, f"{name}_false_true")) == 2:
            return Control(kind, np.array(values, dtype))
    raise ModelError(f"the control {kind} needs a value for false and one for true")


def _read_sequences(folder: Path, given: Any, rows: Sequence[int], config: Config) -> None:
    config.has_sequences = True
    config.sequence_timeout = given.max_sequence_idle_microseconds / 1e6 or None
    config.controls = {each.name: _control(kind) for each in given.control_input for kind in each.control}
    for state in given.state:
        config.options.append(["state", "--state", f"{state.input_name}={state.output_name}"])
        for first in state.initial_state:
            file = folder / "initial_state" / first.data_file if first.data_file else None
            config.first_values[state.input_name] = _data(state.input_name, first, file, rows)


def _read_config(folder: Path, given: Any) -> Config:
    if given.HasField("ensemble_scheduling") or given.batch_input or given.batch_output:
        raise UnsupportedError("ensembles, batch_input and batch_output are not supported")
    if given.model_transaction_policy.decoupled or given.sequence_batching.iterative_sequence:
        raise UnsupportedError("decoupled models are not supported")
    if given.max_batch_size < 0:
        raise ModelError(f"max_batch_size is {given.max_batch_size}, but must be 0 or more")
    batch = [-1] if given.max_batch_size else []
    batching, groups = given.dynamic_batching, given.instance_group
    config = Config(
        # Like Triton, it completes a config that names no tensors.
        max_batch_size=given.max_batch_size or (0 if given.input or given.output else None),
        max_queue_delay=batching.max_queue_delay_microseconds / 1e6 or None,
        preferred_batch_sizes=list(batching.preferred_batch_size),
        max_queue_size=batching.default_queue_policy.max_queue_size or None,
        max_queue_time=batching.default_queue_policy.default_timeout_microseconds / 1e6 or None,
        inputs={each.name: _tensor(folder, each, batch) for each in given.input},
        outputs={each.name: _tensor(folder, each, batch) for each in given.output},
    )
    if (instances := sum(max(group.count, 1) for group in groups)) > 1:
        config.workers = instances
    if groups and all(group.kind == _CPU for group in groups):
        config.options.append(["target", "--target", "cpu"])
    elif gpus := [gpu for group in groups for gpu in group.gpus]:
        config.options.append(["device", "--device", str(gpus[0])])
    if given.HasField("sequence_batching"):
        _read_sequences(folder, given.sequence_batching, [1] * len(batch), config)
    for warmup in given.model_warmup:
        rows = [max(warmup.batch_size, 1)] * len(batch)
        files = {name: each.input_data_file for name, each in warmup.inputs.items()}
        config.samples.append(
            {
                name: _data(name, each, folder / "warmup" / files[name] if files[name] else None, rows)
                for name, each in warmup.inputs.items()
            }
        )
    return config


def _versions_in(folder: Path) -> dict[int, Path]:
    numbered = (each for each in folder.iterdir() if each.name.isascii() and each.name.isdigit())
    return dict(sorted((int(each.name), each) for each in numbered if each.is_dir()))


def _chosen(versions: list[int], policy: Any) -> list[int]:
    if policy.HasField("specific"):
        if absent := set(policy.specific.versions) - set(versions):
            raise ModelError(f"version_policy names {min(absent)}, which has no folder")
        return sorted(set(policy.specific.versions))
    return versions if policy.HasField("all") else versions[-max(policy.latest.num_versions, 1) :]


def _model_in(folder: Path, default_name: str) -> Path:
    names = [default_name] if default_name else _FILES
    for path in (folder / name for name in names):
        if path.is_file():
            return path
        # With its external data, an ONNX model is a folder.
        if (path / "model.onnx").is_file():
            return path / "model.onnx"
    if (folder / "config.json").exists():
        return folder
    raise FileError(f"'{folder}' has none of {', '.join(names)}")


def _read_model(folder: Path) -> Iterator[tuple[str, Path, str, Config]]:
    file, given = folder / "config.pbtxt", model_config_pb2.ModelConfig()
    try:
        if file.exists():
            text_format.Parse(_text(file), given)
        if given.name and given.name != folder.name:
            raise ModelError(f"its name is '{given.name}', but must be that of its folder")
        config, versions = _read_config(folder, given), _versions_in(folder)
        chosen = _chosen(list(versions), given.version_policy)
    except (text_format.ParseError, Error) as error:
        raise (type(error) if isinstance(error, Error) else ModelError)(f"'{file}': {error}") from None
    if not chosen:
        raise FileError(f"'{folder}' has no version, such as 1/model.onnx")
    for version in chosen:
        yield folder.name, _model_in(versions[version], given.default_model_filename), str(version), config


def _is_model(folder: Path) -> bool:
    versions = _versions_in(folder).values()
    return (folder / "config.pbtxt").exists() or any(
        (version / name).exists() for version in versions for name in _FILES
    )


def read(folder: Path) -> list[tuple[str, Path, str, Config]]:
    """The name, path, version and config of each model. The folder may also be one model's own."""
    try:
        inner = [each for each in sorted(folder.iterdir()) if each.is_dir() and not each.name.startswith(".")]
        folders = [folder] if _is_model(folder) else inner
        if not any(_is_model(each) or _versions_in(each) for each in folders):
            raise FileError(
                f"'{folder}' is neither a language model, with config.json, nor a Triton repository, with "
                "NAME/VERSION/model.onnx"
            )
        return [model for each in folders for model in _read_model(each)]
    except OSError as error:
        raise FileError(f"cannot read '{error.filename}': {error.strerror}") from None

"""Saving programs: a zip archive of a description, and an ONNX model or one of Ingot's saved programs."""

import io
import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import ingot
from ingot import _compile, _core
from ingot.migraphx._executable import Executable
from ingot.migraphx._program import Recipe, program
from ingot.migraphx._shape import dynamic_dimension, shape
from ingot.migraphx._signature import Output, declared_outputs, declared_shape
from ingot.migraphx._target import get_target

_FORMAT = 1
_DESCRIPTION, _MODEL, _WEIGHTS, _PROGRAM = (
    "description.json",
    "model.onnx",
    "model.onnx.data",
    "program.ingot",
)


def _encode(s: shape) -> dict[str, Any]:
    if s.dynamic():
        ranges = [[axis.min, axis.max, sorted(axis.optimals)] for axis in s.dyn_dims()]
        return {"type": s.type_string(), "ranges": ranges}
    return {"type": s.type_string(), "lens": s.lens(), "strides": s.strides()}


def _decode(fields: dict[str, Any]) -> shape:
    if "ranges" in fields:
        return shape(type=fields["type"], dyn_dims=[dynamic_dimension(*axis) for axis in fields["ranges"]])
    return shape(**fields)


def _parts(p: program) -> dict[str, bytes]:
    if executable := p._executable:
        parts = {_PROGRAM: executable.program.serialize()}
        parameters = p._parameters
        description: dict[str, Any] = {
            "target": executable.target_name,
            "outputs": [[each.name, _encode(each.shape), each.is_sized] for each in executable.outputs],
            "buffer_names": executable.buffer_names,
        }
    else:
        recipe = p._uncompiled("save")
        graph, weights = _core.encode_onnx(recipe.model, _WEIGHTS)
        parts = {_MODEL: graph} if weights is None else {_MODEL: graph, _WEIGHTS: weights}
        parameters = recipe.parameters
        description = {"options": [recipe.precision, recipe.keep_float, recipe.io_types]}
    description |= {"format": _FORMAT, "parameters": {name: _encode(s) for name, s in parameters.items()}}
    return {_DESCRIPTION: json.dumps(description).encode()} | parts


def _read_parts(folder: Path) -> program:
    description = json.loads((folder / _DESCRIPTION).read_text())
    if description["format"] != _FORMAT:
        raise ValueError(f"its format is {description['format']}, but this release reads {_FORMAT}")
    parameters = {name: _decode(fields) for name, fields in description["parameters"].items()}
    if "options" in description:
        return program()._adopt(Recipe(ingot.read_onnx(folder / _MODEL), parameters, *description["options"]))
    t = get_target(description["target"])
    outputs = [Output(name, _decode(fields), is_sized) for name, fields, is_sized in description["outputs"]]
    compiled = ingot.load(folder / _PROGRAM, t.ingot_target)
    return _compiled(Executable(compiled, t.name, outputs.copy, description["buffer_names"]), parameters)


def _compiled(executable: Executable, parameters: dict[str, shape]) -> program:
    result = program()
    result._parameters = parameters
    result._become(executable)
    return result


def _read(file: IO[bytes], subject: str) -> program:
    if file.read(4) != b"PK\3\4":
        raise ingot.UnsupportedError(
            f"{subject} was not saved by Ingot. An .mxr file from MIGraphX holds that library's own code: "
            "start from the ONNX file, with parse_onnx"
        )
    try:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(file) as archive:
            archive.extractall(folder, {_DESCRIPTION, _MODEL, _WEIGHTS, _PROGRAM} & {*archive.namelist()})
            return _read_parts(Path(folder))
    except (zipfile.BadZipFile, FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise ingot.ModelError(f"{subject} is not a whole saved program: {error}") from error


def save(p: program, filename: _compile.Path, format: str = "msgpack") -> None:
    """Writes Ingot's own format, whatever `format` and the file's ending are, as `Program.save` does."""
    _core.write_file(filename, save_buffer(p))


def load(filename: _compile.Path, format: str = "msgpack") -> program:
    """Reads what `save` or `ingot.Program.save` wrote."""
    try:
        with open(filename, "rb") as file:
            if not file.peek().startswith(b"INGOTPRG"):
                return _read(file, f"'{os.fspath(filename)}'")
    except OSError as error:
        raise ingot.FileError(f"cannot read '{os.fspath(filename)}': {error.strerror}") from error
    compiled = ingot.load(filename)
    name = compiled.target if compiled.target in ("cpu", "ref") else "gpu"
    executable = Executable(compiled, name, declared_outputs(compiled.outputs).copy, None)
    return _compiled(executable, {info.name: declared_shape(info) for info in compiled.inputs})


def save_buffer(p: program) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, contents in _parts(p).items():
            archive.writestr(name, contents)
    return file.getvalue()


def load_buffer(b: bytes) -> program:
    return _read(io.BytesIO(b), "the buffer")

"""Saving and loading programs."""

import io
import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import ingot
from ingot import _compile, _core
from ingot.migraphx._argument import is_zip
from ingot.migraphx._program import program
from ingot.migraphx._shape import dynamic_dimension, shape

_ARCHIVED = {"description.json", "model.onnx", "model.onnx.data", "program.ingot"}


def _archived_shape(fields: dict[str, Any]) -> shape:
    if "ranges" in fields:
        return shape(type=fields["type"], dyn_dims=[dynamic_dimension(*axis) for axis in fields["ranges"]])
    return shape(**fields)


def _unpacked(folder: Path) -> _core.MgxProgram:
    description = json.loads((folder / "description.json").read_text())
    parameters = [(name, _archived_shape(each)._native) for name, each in description["parameters"].items()]
    if "options" not in description:
        saved = (folder / "program.ingot").read_bytes()
        return _core.mgx_from_saved(saved, parameters, description["target"], description["buffer_names"])
    precision, keep_float, widened = description["options"]
    model = ingot.read_onnx(folder / "model.onnx")
    result = _core.mgx_from_model(model, parameters)
    result.adopt(model, precision, keep_float)
    if widened:
        result.autocast_fp8()
    return result


def _read_archive(file: _compile.Path | IO[bytes], subject: str) -> program:
    """Release 0.1 saved a zip archive: a description, and an ONNX model or one of Ingot's saved programs."""
    try:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(file) as archive:
            archive.extractall(folder, _ARCHIVED & {*archive.namelist()})
            return program(_unpacked(Path(folder)))
    except (zipfile.BadZipFile, FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise ingot.ModelError(f"{subject} is not a whole saved program: {error}") from error


def save(p: program, filename: _compile.Path, format: str = "msgpack") -> None:
    """Writes one of Ingot's saved programs, whatever the file's ending is. "json" wraps it in JSON."""
    if format == "json":
        _core.write_file(filename, p._native.serialize(True))
    else:
        p._native.save(filename)


def load(filename: _compile.Path, format: str = "msgpack") -> program:
    """Reads what `save` or `ingot.Program.save` wrote, in any format."""
    if is_zip(filename):
        return _read_archive(filename, f"'{os.fspath(filename)}'")
    return program(_core.mgx_load(os.fsdecode(filename)))


def save_buffer(p: program) -> bytes:
    return p._native.serialize(False)


def load_buffer(b: bytes) -> program:
    if b[:4] == b"PK\3\4":
        return _read_archive(io.BytesIO(b), "the buffer")
    return program(_core.mgx_load(bytes(b)))

"""The files of `save_compiled` and `load_compiled`: a zip archive of saved programs."""

import hashlib
import io
import itertools
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingot
from ingot import _core
from ingot.torch._graph import Graph
from ingot.torch._options import Settings, logger

_file_numbers = itertools.count()


def _absorb(digest: Any, graph: Graph) -> None:
    digest.update(repr((graph.inputs, graph.outputs)).encode())
    for _label, *fields, attributes in graph.nodes:
        digest.update(repr(fields).encode())
        for name, value in attributes.items():
            _absorb(digest, value) if isinstance(value, Graph) else digest.update(
                repr((name, value)).encode()
            )
    for name, tensor in graph.initializers.items():
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        # `numpy()` would leave the weight looking as if NumPy could write to it.
        digest.update(np.from_dlpack(tensor.cpu().contiguous().view(-1).view(torch.uint8)))


def _entry_name(graph: Graph) -> str:
    """Covers the weights, so that a program is never used for another model."""
    digest = hashlib.sha256()
    _absorb(digest, graph)
    return f"{digest.hexdigest()}.ingot"


def load(graph: Graph, settings: Settings, keywords: dict[str, Any]) -> ingot.Program | None:
    if not settings.load_compiled:
        return None
    name = _entry_name(graph)
    try:
        with zipfile.ZipFile(settings.load_compiled) as archive, tempfile.TemporaryDirectory() as folder:
            if name in archive.namelist():
                return ingot.load(
                    archive.extract(name, folder), keywords["target"], device=keywords.get("device")
                )
    except (OSError, zipfile.BadZipFile) as error:
        raise ingot.FileError(
            f"cannot read '{settings.load_compiled}', for load_compiled: {error}"
        ) from error
    logger.warning(
        "'%s' has no program for this graph and weights, so one is compiled", settings.load_compiled
    )
    return None


def save(graph: Graph, program: ingot.Program, settings: Settings) -> None:
    if settings.file_prefix:
        program.save(f"{settings.file_prefix}_{next(_file_numbers)}.mxr")
    if not settings.save_compiled:
        return
    name, path = _entry_name(graph), Path(settings.save_compiled)
    contents = io.BytesIO()
    try:
        with zipfile.ZipFile(contents, "w") as new:
            new.writestr(name, program.serialize())
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as old:
                    for other in old.namelist():
                        if other != name and other.endswith(".ingot"):
                            new.writestr(other, old.read(other))
    except OSError as error:
        raise ingot.FileError(f"cannot write '{path}', for save_compiled: {error}") from error
    _core.write_file(path, contents.getvalue())

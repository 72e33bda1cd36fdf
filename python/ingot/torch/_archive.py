"""The files of `save_compiled` and `load_compiled`: a zip archive of saved programs."""

import hashlib
import io
import itertools
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingot
from ingot import _core
from ingot.torch._graph import Graph, Outline, Transcript
from ingot.torch._options import Settings, logger

_file_numbers = itertools.count()


def _absorb(digest: Any, graph: Outline) -> None:
    digest.update(repr((graph.inputs, graph.outputs)).encode())
    for fields, attributes in graph.nodes:
        digest.update(repr(fields).encode())
        for name, value in attributes.items():
            if isinstance(value, Outline):
                _absorb(digest, value)
            else:
                digest.update(repr((name, value)).encode())


def entry_name(convert: Callable[[Graph], None]) -> str:
    """Covers the graph that `convert` makes and its weights, so that a program never serves another model."""
    transcript, digest = Transcript(), hashlib.sha256()
    convert(Graph(transcript))
    _absorb(digest, transcript.graph)
    for name, tensor in transcript.weights.items():
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        # `numpy()` would leave the weight looking as if NumPy could write to it.
        digest.update(np.from_dlpack(tensor.cpu().contiguous().view(-1).view(torch.uint8)).data)
    # A graph refers to itself, so its aliases of the weights would last until the next collection.
    transcript.weights.clear()
    return f"{digest.hexdigest()}.ingot"


def load(name: str, settings: Settings, keywords: dict[str, Any]) -> ingot.Program | None:
    if not settings.load_compiled:
        return None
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


def save(name: str, program: ingot.Program, settings: Settings) -> None:
    if settings.file_prefix:
        program.save(f"{settings.file_prefix}_{next(_file_numbers)}.mxr")
    if not settings.save_compiled:
        return
    path = Path(settings.save_compiled)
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

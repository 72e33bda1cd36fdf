"""Finding what a command line names, and loading it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ingot import _core
from ingot._compile import as_model, load
from ingot._core import Program
from ingot._errors import Error, FileError, OptionError
from ingot._sources import download, is_on_hub
from ingot.llm import LLM
from ingot.llm._folder import read_text
from ingot.serve._flags import Flags
from ingot.serve._kserve import repository
from ingot.serve._kserve.config import Config
from ingot.serve._models import Models

_SUFFIXES = (".onnx", ".pt2", ".ingot")
# The options that each kind of model takes. The rest are for those that have yet to be compiled.
_FOR_SAVED = ("target", "device", "seed")
_FOR_LANGUAGE = ("target", "device", "threads", "precision", "memory_limit")
_ONLY_FOR_LANGUAGE = ("max_context", "kv_cache")


@dataclass(frozen=True)
class Source:
    name: str
    path: Path | str
    """A string is a name on the Hugging Face hub."""
    version: str = "1"
    config: Config = field(default_factory=Config)

    @property
    def is_language_model(self) -> bool:
        return isinstance(self.path, str) or self.path.is_dir()

    def takes(self, option: str) -> bool:
        if self.is_language_model:
            return option in (*_FOR_LANGUAGE, *_ONLY_FOR_LANGUAGE, "calibration")
        return option in _FOR_SAVED if _core.is_saved_program(self.path) else option not in _ONLY_FOR_LANGUAGE


def _named(word: str) -> tuple[str | None, str]:
    name, equals, rest = word.partition("=")
    return (name, rest) if equals and name and not os.path.exists(word) else (None, word)


def find(location: str, name: str | None = None) -> list[Source]:
    path = Path(os.path.abspath(location))
    if not location or not path.exists():
        if is_on_hub(location):
            return [Source(name or path.stem, download(location))]
        if not location or location.endswith(_SUFFIXES) or location.startswith(("/", ".", "~")):
            raise FileError(f"there is no file or folder '{location}'")
        return [Source(name or location, location)]
    if not path.is_dir():
        return [Source(name or path.stem, path)]
    if (path / "config.json").exists():
        return [Source(name or path.name, path)]
    sources = [Source(*model) for model in repository.read(path)]
    if name and len({source.name for source in sources}) > 1:
        raise OptionError(f"'{location}' has several models, so it cannot take the name '{name}'")
    return [replace(source, name=name or source.name) for source in sources]


def find_all(words: Iterable[str]) -> list[Source]:
    """Each word is MODEL or NAME=MODEL."""
    return [source for name, location in map(_named, words) for source in find(location, name)]


def check(sources: Sequence[Source], flags: Flags) -> None:
    """Refuses, before anything is loaded, a name that is used twice and a flag that no model takes."""
    names = [(source.name, source.version) for source in sources]
    if twice := next((name for name, version in names if names.count((name, version)) > 1), None):
        raise OptionError(f"two models are named '{twice}': give one another name, as in NAME=MODEL")
    others = {
        "calibration": flags.calibration,
        "max_error": flags.max_error,
        "max_context": flags.max_context,
        "kv_cache": flags.kv_cache,
    }
    given = {name: flag for name, flag, _ in flags.options}
    given |= {
        name: "--" + name.replace("_", "-") for name, value in others.items() if value not in (None, [])
    }
    for name, flag in given.items():
        if not any(source.takes(name) for source in sources):
            raise OptionError(f"none of the models takes {flag}; a saved program keeps its own options")
    if flags.adapters and (count := sum(source.is_language_model for source in sources)) != 1:
        raise OptionError(f"--adapter needs one language model, but there are {count}")


def _options_for(source: Source, flags: Flags) -> list[list[str]]:
    """A flag overrides the repository's choice."""
    options = [entry for entry in source.config.options if flags.value_of(entry[0]) is None] + flags.options
    return [entry for entry in options if source.takes(entry[0])]


def _open_language_model(source: Source, flags: Flags) -> LLM:
    words = {name: word for name, _, word in _options_for(source, flags)}
    options: dict[str, Any] = {
        name: word if name in ("target", "precision") else int(word) for name, word in words.items()
    }
    calibration = [read_text(Path(file)) for file in flags.calibration] or None
    llm = LLM(
        source.path,
        **options,
        calibration=calibration,
        kv_cache=flags.kv_cache,
        max_context=flags.max_context,
    )
    for name, folder in map(_named, flags.adapters):
        llm.add_adapter(name or (Path(folder).resolve().name if os.path.exists(folder) else folder), folder)
    return llm


def _calibrate(file: Path, options: list[list[str]], flags: Flags) -> Program:
    """Only the native command reads samples from files."""
    words = [f"{flag}={word}" for _, flag, word in options]
    words += [f"--calibration={path}" for path in flags.calibration]
    words += [] if flags.max_error is None else [f"--max-error={flags.max_error}"]
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "calibrated.ingot"
        command = [sys.executable, "-m", "ingot", "compile", str(file), *words, "-o", str(saved)]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode != 0:
            raise Error(f"'{file}' cannot be calibrated")
        return load(saved)


def _open_program(source: Source, flags: Flags) -> Program:
    file = Path(source.path)
    options = _options_for(source, flags)
    if (flags.calibration or flags.max_error) and source.takes("calibration"):
        return _calibrate(file, options, flags)
    if file.suffix == ".pt2":
        return _core.compile_with_flags(as_model(file), options)
    return _core.open_with_flags(file, options)


def add(models: Models, source: Source, flags: Flags) -> Program | LLM:
    model = (_open_language_model if source.is_language_model else _open_program)(source, flags)
    models.add(source.name, model, source.version, source.config)
    return model

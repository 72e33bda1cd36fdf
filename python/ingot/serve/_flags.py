"""The flags that say how models are loaded: those of `ingot run`, and a few for language models."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ingot import _core
from ingot._errors import DeviceError, OptionError

_SPELLINGS = {
    "target": ["-t", "--target"],
    "precision": ["-p", "--precision"],
    "shapes": ["--shape"],
    "io_types": ["--io-type"],
    "outputs": ["--output"],
}
_SHORTHANDS = {
    "target": {"cpu": "cpu", "ref": "ref"},
    "precision": {name: name for name in ("fp16", "bf16", "int8", "fp8")} | {"int4-weights": "int4"},
    "tune": {"exhaustive-tune": "exhaustive"},
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(message)


def whole_number(word: str) -> int:
    if not (word.isascii() and word.isdigit()):
        raise argparse.ArgumentTypeError(f"'{word}' is no whole number")
    return int(word)


@dataclass
class Flags:
    options: list[list[str]] = field(default_factory=list)
    """Each is the name of an option of `ingot.compile`, its flag and its value."""
    calibration: list[str] = field(default_factory=list)
    max_error: str | None = None
    max_context: int | None = None
    adapters: list[str] = field(default_factory=list)
    kv_cache: str | None = None

    def value_of(self, name: str) -> str | None:
        return next((word for option, _, word in reversed(self.options) if option == name), None)


def spellings_of(option: str) -> list[str]:
    return _SPELLINGS.get(option, ["--" + option.replace("_", "-")])


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Compiling, as for `ingot run`")
    common: dict[str, Any] = {"dest": "options", "default": []}
    for name in _core.option_names():
        spellings = spellings_of(name)

        def entry(word: str, name: str = name, flag: str = spellings[-1]) -> list[str]:
            return [name, flag, word]

        text = _core.option_help(name)
        group.add_argument(*spellings, action="append", type=entry, metavar="VALUE", help=text, **common)
        for flag, word in _SHORTHANDS.get(name, {}).items():
            text = f"Like {spellings[-1]} {word}"
            group.add_argument(f"--{flag}", action="append_const", const=entry(word), help=text, **common)
    group.add_argument("--gpu", action="store_true", help="Needs a GPU of either make")
    text = "Samples for 4 or 8 bits; for a language model, a text"
    group.add_argument("--calibration", action="append", default=[], metavar="PATH", help=text)
    group.add_argument(
        "--max-error", metavar="ERROR", help="Layers return to float until the samples are within it"
    )
    group = parser.add_argument_group("Language models")
    text = "The most tokens in a prompt and its completion together"
    group.add_argument("--max-context", type=whole_number, metavar="N", help=text)
    group.add_argument("--kv-cache", metavar="NAME", help="fp8 keeps keys and values in a byte each")
    text = "A PEFT LoRA, served under its own name; may be repeated"
    group.add_argument("--adapter", action="append", default=[], metavar="[NAME=]FOLDER", help=text)


def _gpu_target() -> list[str]:
    for target in ("cuda", "hip"):
        try:
            _core.describe_target(target)
        except DeviceError:
            continue
        return ["target", "--target", target]
    raise DeviceError("--gpu needs a GPU, and there is none: `ingot info` says why")


def read_flags(given: argparse.Namespace) -> Flags:
    options = [*given.options, *([_gpu_target()] if given.gpu else [])]
    for name in ("target", "precision"):
        if len(words := {word: None for option, _, word in options if option == name}) > 1:
            raise OptionError(f"the flags ask for both {' and '.join(words)}")
    _core.check_flags(options)
    return Flags(
        options, given.calibration, given.max_error, given.max_context, given.adapter, given.kv_cache
    )


def parse_flags(words: Sequence[str]) -> Flags:
    parser = Parser(add_help=False, allow_abbrev=False)
    add_flags(parser)
    return read_flags(parser.parse_args(words))

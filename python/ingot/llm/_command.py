"""`ingot generate` and `ingot chat`."""

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ingot._errors import Error, InputError
from ingot.llm._chat_template import Messages
from ingot.llm._folder import read_text
from ingot.llm._llm import LLM, _present

_EXIT_ERROR = 2
_EXIT_INTERRUPTED = 130

_Flags = dict[str, tuple[Any, str, str]]
_MODEL_FLAGS: _Flags = {
    "target": (str, "NAME", "auto, cpu, cuda or hip"),
    "device": (int, "N", "Which GPU"),
    "threads": (int, "N", "For CPU work"),
    "precision": (str, "NAME", "fp32, fp16, bf16, fp8, int8 or int4; by default, as stored"),
    "calibration": (Path, "FILE", "For int4: a text, with which the weights are rounded by GPTQ"),
    "kv_cache": (str, "NAME", "fp8 keeps keys and values in a byte each"),
    "max_context": (int, "N", "The most tokens in a prompt and its completion together"),
    "memory_limit": (int, "BYTES", "The most that the KV cache may take"),
}
_SAMPLING_FLAGS: _Flags = {
    "max_tokens": (int, "N", "By default 256 for generate, and what the context holds for chat"),
    "temperature": (float, "X", "0 takes the likeliest token; this and the next four default to the model's"),
    "top_k": (int, "N", "Keeps this many of the likeliest tokens"),
    "top_p": (float, "X", "Keeps the fewest tokens whose probability reaches this"),
    "min_p": (float, "X", "Keeps the tokens that are at least this share as likely as the likeliest"),
    "repetition_penalty": (float, "X", "For the tokens so far; 1 is none"),
    "presence_penalty": (float, "X", "Is taken from the logit of each token that has been generated"),
    "frequency_penalty": (float, "X", "The same, for each time that it has been"),
    "seed": (int, "N", "For repeatable text"),
    "stop": (str, "TEXT", "Ends the text; may be repeated"),
    "json_schema": (Path, "FILE", "The text is JSON that fits this schema"),
    "adapter": (str, "FOLDER", "A PEFT LoRA"),
}
_SHORT_FLAGS = {"target": ["-t"], "precision": ["-p"], "max_tokens": ["-n"]}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ingot")
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", description="Continue a text with a language model")
    chat = commands.add_parser("chat", description="Talk with a language model, a line at a time")
    for command in (generate, chat):
        command.add_argument("model", help="A folder, or a name on the Hugging Face hub")
        for title, flags in (("The model", _MODEL_FLAGS), ("Sampling", _SAMPLING_FLAGS)):
            group = command.add_argument_group(title)
            for name, (kind, form, text) in flags.items():
                spellings = [*_SHORT_FLAGS.get(name, []), "--" + name.replace("_", "-")]
                action = "append" if name == "stop" else "store"
                group.add_argument(*spellings, type=kind, metavar=form, help=text, action=action)
        command.add_argument("--ignore-eos", action="store_true", help="Goes on past the model's end tokens")
    generate.add_argument("prompt", help="The text to continue, or - for standard input")
    chat.add_argument("--system", metavar="TEXT", help="A system message")
    return parser


def _given(arguments: argparse.Namespace, flags: _Flags) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(arguments, name)) is not None}


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _load(arguments: argparse.Namespace) -> LLM:
    _note(f"Loading {arguments.model}")  # On a terminal, the download and the layers show their own progress.
    start = time.monotonic()
    options = _given(arguments, _MODEL_FLAGS)
    if arguments.calibration:
        options["calibration"] = [read_text(arguments.calibration)]
    llm = LLM(arguments.model, **options)
    if arguments.adapter:
        llm.add_adapter(arguments.adapter, arguments.adapter)
    _note(f"Loaded on {llm.target} in {time.monotonic() - start:.1f} s")
    return llm


def _write(llm: LLM, prompt: str | Messages, settings: dict[str, Any], pieces: list[str]) -> None:
    """Prints the completion as it comes, and then its speed."""

    def moment() -> tuple[int, float]:
        return llm.stats()["generated_tokens"], time.monotonic()

    start, first = moment(), None
    for piece in llm.stream(prompt, **settings):
        first = first or moment()
        pieces.append(piece)
        print(piece, end="", flush=True)
    end = moment()
    print(flush=True)
    first = first or end
    since = first if end[0] > first[0] else start
    rate = (end[0] - since[0]) / (end[1] - since[1])
    _note(
        f"{end[0] - start[0]} tokens, the first after {first[1] - start[1]:.2f} s, {rate:.1f} tokens a second"
    )


def _input() -> TextIO:
    return open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from _input()
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  With it, input() can edit a line.
    _note("Ctrl-C stops a reply, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _make_room(llm: LLM, messages: list[dict[str, str]], turn: dict[str, str], reply_tokens: int) -> None:
    """Forgets the oldest exchanges until the turn and a reply fit the context."""
    first = sum(message["role"] == "system" for message in messages)
    room = llm.max_context - min(reply_tokens, llm.max_context // 4)
    kept = messages
    while len(kept) > first and len(llm._chat_tokens([*kept, turn], None)) > room:
        kept = kept[:first] + kept[first + 2 :]
    # A turn that is too long by itself is refused, and costs nothing.
    if kept != messages and len(llm._chat_tokens([*kept, turn], None)) < llm.max_context:
        _note("The conversation has outgrown the context, so its start is forgotten.")
        messages[:] = kept


def _chat(llm: LLM, system: str | None, settings: dict[str, Any]) -> None:
    messages = [] if system is None else [{"role": "system", "content": system}]
    settings = {"max_tokens": llm.max_context} | settings
    _present(llm._template)  # Before anything is typed.
    for line in filter(None, map(str.strip, _lines())):
        turn = {"role": "user", "content": line}
        pieces: list[str] = []
        try:
            if sys.stdin.isatty():
                _make_room(llm, messages, turn, settings["max_tokens"])
            _write(llm, [*messages, turn], settings, pieces)
        except (KeyboardInterrupt, InputError) as error:
            if not sys.stdin.isatty():
                raise
            _note(f"ingot: {error}" if isinstance(error, InputError) else "")
        if pieces:
            messages += [turn, {"role": "assistant", "content": "".join(pieces)}]


def main(words: list[str]) -> int:
    """Returns the exit status."""
    arguments = _parser().parse_args(words)
    settings = _given(arguments, _SAMPLING_FLAGS) | {"ignore_eos": arguments.ignore_eos}
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        if sys.stdin is None and (arguments.command == "chat" or arguments.prompt == "-"):
            raise InputError("standard input is closed")
        if arguments.json_schema:
            settings["json_schema"] = read_text(arguments.json_schema)
        llm = _load(arguments)
        if arguments.command == "chat":
            _chat(llm, arguments.system, settings)
        else:
            _write(llm, _input().read() if arguments.prompt == "-" else arguments.prompt, settings, [])
    except (Error, OSError, UnicodeError) as error:
        _note(f"ingot: {error}")
        return _EXIT_ERROR
    except KeyboardInterrupt:
        _note("")
        return _EXIT_INTERRUPTED
    return 0

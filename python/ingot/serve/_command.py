"""`ingot serve`."""

import argparse
import dataclasses
import os
import time

from ingot._errors import Error
from ingot.serve import _sources
from ingot.serve._flags import Parser, add_flags, read_flags, whole_number
from ingot.serve._models import Models
from ingot.serve._server import Server, note
from ingot.serve._settings import Settings


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "ingot serve", description="Serve models to Triton's and OpenAI's clients", allow_abbrev=False
    )
    text = "An ONNX or .pt2 file, a saved program, a language model or a Triton repository"
    parser.add_argument("models", nargs="+", metavar="[NAME=]MODEL", help=text)
    group = parser.add_argument_group("Listening")
    group.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="By default, %(default)s")
    for flag, port, protocol in (("--port", 8000, "HTTP"), ("--grpc-port", 8001, "gRPC")):
        text = f"For {protocol}; by default, {port}. 0 takes any that is free"
        group.add_argument(flag, type=whole_number, default=port, metavar="N", help=text)
    group.add_argument("--no-grpc", action="store_true", help="Serves HTTP alone")
    text = "What clients must send as a bearer token. INGOT_API_KEY keeps it out of the list of processes"
    group.add_argument("--api-key", default=os.environ.get("INGOT_API_KEY") or None, metavar="KEY", help=text)
    text = "Lets other machines in without an API key"
    group.add_argument("--allow-unauthenticated", action="store_true", help=text)
    text = "Another name that the Host header may have, or * for any; may be repeated"
    group.add_argument("--allow-host", action="append", default=[], metavar="NAME", help=text)
    group = parser.add_argument_group("Batching and limits")
    for each in dataclasses.fields(Settings):
        group.add_argument(
            "--" + each.name.replace("_", "-"),
            type=whole_number if each.type is int else float,
            default=each.default,
            metavar="N" if each.type is int else "SECONDS",
            help=f"{each.metadata['help']}; by default, %(default)s",
        )
    add_flags(parser)
    return parser


def main(words: list[str]) -> None:
    given = _parser().parse_intermixed_args(words)
    flags = read_flags(given)
    settings = Settings(**{each.name: getattr(given, each.name) for each in dataclasses.fields(Settings)})
    sources = _sources.find_all(given.models)
    _sources.check(sources, flags)

    def load(models: Models) -> None:
        for source in sources:
            start = time.monotonic()
            try:
                model = _sources.add(models, source, flags)
            except Error as error:
                raise type(error)(f"{source.name}: {error}") from error
            note(f"Loaded {source.name} on {model.target} in {time.monotonic() - start:.1f} s")

    grpc_port = None if given.no_grpc else given.grpc_port
    Server(
        given.host,
        given.port,
        grpc_port,
        given.api_key,
        given.allow_unauthenticated,
        given.allow_host,
        settings,
    ).run(load)

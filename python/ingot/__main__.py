"""Starts the `ingot` command, telling it where this environment keeps NVRTC, cuDNN and oneDNN."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ingot import _setup
from ingot._errors import Error
from ingot.llm import _command


def _serve(words: list[str]) -> int:
    try:
        from ingot.serve import _command as serve

        serve.main(words)
    except Error as error:
        print(f"ingot: {error}", file=sys.stderr)
        return 2
    return 0


def _execute(name: str) -> NoReturn:
    folders = [*os.environ.get("INGOT_LIBRARY_PATH", "").split(":"), *map(str, _setup.library_folders())]
    os.environ["INGOT_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.execv(Path(__file__).with_name("bin") / "ingot", [name, *sys.argv[1:]])


def migraphx_driver() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _execute("migraphx-driver")


def main() -> None:
    if sys.argv[1:2] == ["serve"]:  # Before the next line, or a client that left would kill the server.
        sys.exit(_serve(sys.argv[2:]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    if sys.argv[1:2] in (["generate"], ["chat"]):  # Tokenizers and templates are Python's.
        sys.exit(_command.main(sys.argv[1:]))
    os.environ["INGOT_PYTHON"] = sys.executable  # For .pt2 files, and names on the hub.
    _execute("ingot")


if __name__ == "__main__":
    main()

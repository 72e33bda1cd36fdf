"""Starts the `ingot` command, telling it where this environment keeps NVRTC, cuDNN and oneDNN."""

import os
import signal
import sys
from pathlib import Path

from ingot import _setup


def main() -> None:
    folders = [*os.environ.get("INGOT_LIBRARY_PATH", "").split(":"), *map(str, _setup.library_folders())]
    os.environ["INGOT_LIBRARY_PATH"] = ":".join(filter(None, folders))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    os.execv(Path(__file__).with_name("bin") / "ingot", ["ingot", *sys.argv[1:]])


if __name__ == "__main__":
    main()

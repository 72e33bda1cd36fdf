"""Finds the ONNX file for a model that the `ingot` command cannot read by itself.

`python -m ingot._sources MODEL FOLDER` leaves its path in FOLDER/answer, or else why there is none.
"""

import glob
import os
import sys
from pathlib import Path, PurePosixPath

from ingot import _core
from ingot._compile import as_model
from ingot._errors import Error, FileError
from ingot.llm._extra import require


def is_on_hub(name: str) -> bool:
    """A path that starts with a folder that is there is a mistyped file, and is not sent anywhere."""
    path = Path(name)
    return len(path.parts) >= 3 and path.suffix == ".onnx" and not Path(path.parts[0]).expanduser().exists()


def download(name: str) -> Path:
    """OWNER/REPOSITORY/FILE.onnx, with its external data under any of the usual names."""
    owner, repository, *parts = PurePosixPath(name).parts
    file, repository = PurePosixPath(*parts), f"{owner}/{repository}"
    hub = require("huggingface_hub", f"there is no file '{name}', and fetching it from the hub")
    exact = [
        glob.escape(str(each)) for each in (file, file.with_suffix(".data"), file.with_name("weights.pb"))
    ]
    try:
        folder = Path(hub.snapshot_download(repository, allow_patterns=[*exact, f"{exact[0]}[._]data*"]))
        if (folder / file).exists():
            return folder / file
        others = [each for each in hub.list_repo_files(repository) if each.endswith(".onnx")]
    except Exception as error:  # Its own types, and those of its HTTP client.
        raise FileError(
            f"there is no file '{name}', and it cannot be fetched from the hub: {error}"
        ) from error
    raise FileError(f"'{repository}' has no '{file}'. Its ONNX files are: {', '.join(others) or 'none'}")


def main(name: str, folder: Path) -> int:
    try:
        if name.endswith(".pt2"):
            path = folder / "model.onnx"
            _core.write_onnx(as_model(name), path)
        else:
            path = download(name)
    except Error as error:
        (folder / "answer").write_bytes(os.fsencode(str(error)))
        return 1
    (folder / "answer").write_bytes(os.fsencode(path))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))

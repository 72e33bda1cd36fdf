"""How NVIDIA's libraries are found. These need no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ingot._setup import library_folders
from small_models import layer


def test_pips_nvrtc_gets_its_own_builtins(tmp_path):
    """Left to itself it takes a toolkit's, or fails where there is none."""
    folders = [folder for folder in library_folders() if (folder / "libnvrtc.so.13").exists()]
    if not folders:
        pytest.skip("NVRTC is not installed by pip")
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    script = (
        "import ingot, sys; ingot.compile(sys.argv[1], 'cuda:sm_90'); print(open('/proc/self/maps').read())"
    )
    maps = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "layer.onnx"],
        env=os.environ | {"INGOT_CACHE_DIR": str(tmp_path), "LD_LIBRARY_PATH": ""},
        text=True,
    )
    builtins = {Path(line.split(maxsplit=5)[-1]) for line in maps.splitlines() if "libnvrtc-builtins" in line}
    assert {file.parent for file in builtins} == {folders[0].resolve()}

"""How NVIDIA's libraries are found and run. These need no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ingot._setup import library_folders
from small_models import layer, parse_model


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


def test_child_processes_build_the_same_code(tmp_path):
    functions = ["Sin", "Cos", "Tanh", "Erf", "Exp", "Log", "Atan", "Softplus"]
    inputs = ", ".join(f"float[{i + 2}, 1000, 1000] x{i}" for i in range(len(functions)))
    nodes = "\n".join(f"t{i} = {name}(x{i})\ny{i} = Softmax(t{i})" for i, name in enumerate(functions))
    model = parse_model(f"g ({inputs}) => ({inputs.replace('x', 'y')}) {{ {nodes} }}")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    script = (
        "import ingot, os, sys; before = os.times().children_user; "
        "ingot.compile(sys.argv[1], 'cuda:sm_90', dump=sys.argv[2]); print(os.times().children_user > before)"
    )

    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "prelude.cuh").write_text("#error a header from the working directory")

    def build(threads):
        folder = tmp_path / threads
        settings = {"INGOT_CACHE_DIR": str(folder), "INGOT_LOG": "info", "LD_LIBRARY_PATH": ""}
        done = subprocess.run(
            [sys.executable, "-c", script, tmp_path / "model.onnx", folder / "dump"],
            env=os.environ | settings | {"OMP_NUM_THREADS": threads},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        assert "failed" not in done.stderr
        return done.stdout.strip(), {file.name: file.read_bytes() for file in folder.glob("dump/*.cubin")}

    has_children, alone = build("1")
    assert has_children == "False" and len(alone) >= len(functions)
    assert build("8") == ("True", alone)

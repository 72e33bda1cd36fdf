"""Installs INGOT_TEST_REQUIREMENT, a wheel or a git URL, into a new environment, and uses it there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from small_models import assert_layer_output, layer, layer_input


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("élan vital")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }

    def call(program, *words):
        words = [folder / "env" / "bin" / program, *words]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    call("pip", "install", os.environ["INGOT_TEST_REQUIREMENT"])
    onnx.save(layer(), folder / "layer.onnx")
    np.save(folder / "x.npy", layer_input())
    call.folder = folder
    return call


def test_python_runs_a_model(call):
    script = """
import ingot, numpy as np
print(np.asarray(ingot.compile("layer.onnx", "cpu").run({"x": np.load("x.npy")})["y"]).tolist())
"""
    assert_layer_output(json.loads(call("python", "-c", script)), layer_input())


def test_the_command_runs_a_model_and_finds_onednn(call):
    call("ingot", "run", "layer.onnx", "--cpu", "-i", "x.npy", "--save", ".")
    assert_layer_output(np.load(call.folder / "y.npy"), layer_input())
    assert "oneDNN" in call("ingot", "perf", "layer.onnx", "--cpu", "--kernels", "vendor", "-n", "1")


def test_importing_loads_no_vendors_library_and_the_packages_own_openmp(call):
    mapped = call("python", "-c", "import ingot; print(open('/proc/self/maps').read())")
    assert "site-packages/ingot/libgomp.so.1" in mapped
    assert not [name for name in ("libcu", "libnv", "libamd", "libhip", "libdnnl", "numpy") if name in mapped]


def test_types_and_the_licence_are_there(call):
    files = call("pip", "show", "--files", "ingot-ml")
    assert all(name in files for name in ("ingot/py.typed", "ingot/_core.pyi", "licenses/LICENSE"))

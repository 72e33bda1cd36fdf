"""Installs INGOT_TEST_REQUIREMENT, a wheel or a git URL, into a new environment, and uses it there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python" / "support"))
from manual import blocks, classifier
from server_support import command_for, running
from small_models import assert_layer_output, layer, layer_input, onnxruntime_outputs, relative_error
from tiny_llama import TinyLlama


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
    call("pip", "install", os.environ["INGOT_TEST_REQUIREMENT"], f"onnxruntime=={onnxruntime.__version__}")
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


def test_the_readmes_example(call):
    onnx.save(classifier(), call.folder / "model.onnx")
    script = blocks("README.md", "python")[0] + "\nprint(np.asarray(outputs['logits']).tolist())"
    expected = onnxruntime_outputs(classifier(), {"image": np.zeros((1, 3, 224, 224), np.float32)})["logits"]
    assert relative_error(np.float32(json.loads(call("python", "-c", script))), expected) < 1e-2


def test_onnxruntime_runs_a_model_with_the_provider_alone(call):
    script = """
import ingot, numpy as np, onnxruntime
settings = onnxruntime.SessionOptions()
settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
ingot.ort.add_provider(settings, {"target": "cpu"})
session = onnxruntime.InferenceSession("layer.onnx", settings, enable_fallback=False)
print(session.run(None, {"x": np.load("x.npy")})[0].tolist())
"""
    assert_layer_output(json.loads(call("python", "-c", script)), layer_input())


def test_the_command_reads_a_compressed_archive(call):
    np.savez_compressed(call.folder / "inputs.npz", x=layer_input(7))
    call("ingot", "run", "layer.onnx", "--cpu", "-i", "inputs.npz", "--save", "unpacked")
    assert_layer_output(np.load(call.folder / "unpacked" / "y.npy"), layer_input(7))


def test_migraphxs_driver_and_scripts(call):
    call("migraphx-driver", "compile", "layer.onnx", "--cpu", "--batch", "5", "--output", "layer.mxr")
    script = "import migraphx, numpy, onnx_migraphx\n"
    script += "print(memoryview(migraphx.load('layer.mxr').run({'x': numpy.load('x.npy')})[0]).tolist())"
    (call.folder / "script.py").write_text(script)
    assert_layer_output(json.loads(call("python", "-m", "ingot.migraphx", "script.py")), layer_input())


def test_no_folder_of_the_build_is_a_load_path(call):
    (package,) = call.folder.glob("env/lib/python*/site-packages/ingot")
    binaries = [*package.glob("*.so*"), package / "bin" / "ingot"]
    assert len(binaries) >= 4
    for binary in binaries:
        dynamic = subprocess.check_output(["readelf", "--dynamic", binary], text=True)
        for paths in re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", dynamic):
            assert all(path.startswith("$ORIGIN") for path in paths.split(":")), binary
        assert not re.search(r"\(NEEDED\).*/", dynamic), binary
        assert b"/libdnnl" not in binary.read_bytes(), binary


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


def test_the_extras_work_in_the_newest_releases_that_they_allow(call):
    call("pip", "install", "ingot-ml[llm,serve]")
    (call.folder / "llama").mkdir()
    TinyLlama(call.folder / "llama").with_tokenizer()
    script = """
import ingot
print(ingot.LLM("llama", "cpu").chat([{"role": "user", "content": "Hi"}], json_schema={"const": [1]}).text)
"""
    assert call("python", "-c", script) == "[1]\n"
    command = command_for(call.folder / "llama", "--cpu")
    with running([call.folder / "env" / "bin" / "python", *command[1:]], PYTHONPATH="") as server:
        server.wait_for("Ready on")
        status, answer = server.call("/v1/completions", {"model": "llama", "prompt": "Hi", "max_tokens": 1})
    assert (status, answer["usage"]["completion_tokens"]) == (200, 1)

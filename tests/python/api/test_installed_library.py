"""The manual's C++ and C programs, built against `cmake --install`."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from manual import blocks, classifier
from small_models import onnxruntime_outputs

BUILD = Path(ingot.__file__).parents[2]
pytestmark = pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="there is no build folder")


def call(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("language", ["cpp", "c"])
def test_a_program_builds_and_runs(language, tmp_path):
    call("cmake", "--install", BUILD, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved é")
    (tmp_path / f"main.{language}").write_text(blocks(f"docs/{language}.md", language)[0])
    (tmp_path / "CMakeLists.txt").write_text(blocks(f"docs/{language}.md", "cmake")[0])
    sanitizers = re.findall(r"CMAKE_CXX_FLAGS:STRING=(.*)", (BUILD / "CMakeCache.txt").read_text())[0]
    settings = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_EXE_LINKER_FLAGS={sanitizers}")
    call("cmake", "-S", tmp_path, "-B", tmp_path / "out", "-G", "Ninja", *settings)
    call("cmake", "--build", tmp_path / "out")

    onnx.save(classifier(), tmp_path / "model.onnx")
    expected = onnxruntime_outputs(classifier(), {"image": np.zeros((1, 3, 224, 224), np.float32)})["logits"]
    printed = call(tmp_path / "out" / "example", tmp_path / "model.onnx")
    assert float(printed.removeprefix("logits starts with ")) == pytest.approx(expected[0, 0], rel=1e-2)
    failed = subprocess.run([tmp_path / "out" / "example", "absent.onnx"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr) == (1, f"cannot open 'absent.onnx': {os.strerror(2)}\n")
    assert "output logits" in call(prefix / "bin" / "ingot", "run", tmp_path / "model.onnx")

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


def build_example(source, language, folder):
    """Leaves the program in out/example, and returns where Ingot is installed."""
    call("cmake", "--install", BUILD, "--prefix", folder / "installed")
    prefix = (folder / "installed").rename(folder / "moved é")
    (folder / f"main.{language}").write_text(source)
    (folder / "CMakeLists.txt").write_text(blocks(f"docs/reference/{language}.md", "cmake")[0])
    sanitizers = re.findall(r"CMAKE_CXX_FLAGS:STRING=(.*)", (BUILD / "CMakeCache.txt").read_text())[0]
    settings = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_EXE_LINKER_FLAGS={sanitizers}")
    call("cmake", "-S", folder, "-B", folder / "out", "-G", "Ninja", *settings)
    call("cmake", "--build", folder / "out")
    return prefix


@pytest.mark.parametrize("language", ["cpp", "c"])
def test_a_program_builds_and_runs(language, tmp_path):
    prefix = build_example(blocks(f"docs/reference/{language}.md", language)[0], language, tmp_path)
    onnx.save(classifier(), tmp_path / "model.onnx")
    expected = onnxruntime_outputs(classifier(), {"image": np.zeros((1, 3, 224, 224), np.float32)})["logits"]
    printed = call(tmp_path / "out" / "example", tmp_path / "model.onnx")
    assert float(printed.removeprefix("logits starts with ")) == pytest.approx(expected[0, 0], rel=1e-2)
    failed = subprocess.run([tmp_path / "out" / "example", "absent.onnx"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr) == (1, f"cannot open 'absent.onnx': {os.strerror(2)}\n")
    assert "output logits" in call(prefix / "bin" / "ingot", "run", tmp_path / "model.onnx")


def test_the_example_of_building_a_model(tmp_path):
    (example,) = (block for block in blocks("docs/reference/cpp.md", "cpp") if "ModelBuilder" in block)
    random = np.random.default_rng(0)
    gate_up, down, x = (random.normal(size=shape).astype(np.float32) for shape in [(4, 6), (3, 4), (5, 4)])

    def tensor(array):
        sizes, elements = (", ".join(map(str, each)) for each in (array.shape, array.flat))
        return f"Tensor::from_doubles(DType::f32, {{{sizes}}}, std::vector<double>{{{elements}}})"

    main = f"""int main(int, char** argv) {{
      const std::pair layer({tensor(gate_up)}, {tensor(down)});
      write_onnx(feed_forward(4, {{layer, layer}}), argv[1]);
    }}"""
    build_example(f'#include "ingot/ingot.h"\n{example}{main}', "cpp", tmp_path)
    call(tmp_path / "out" / "example", tmp_path / "built.onnx")

    expected = x
    for _ in range(2):
        normed = expected / np.sqrt(np.mean(expected**2, -1, keepdims=True) + 1e-6)
        gate, up = np.split(normed @ gate_up, 2, -1)
        expected = expected + (gate / (1 + np.exp(-gate)) * up) @ down
    program = ingot.compile(tmp_path / "built.onnx", "cpu", keep_float=["layers.1/gate_up"])
    np.testing.assert_allclose(program.run({"x": x})["y"], expected, rtol=1e-4, atol=1e-5)

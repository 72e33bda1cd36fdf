"""MIGraphX's C and C++ API and its driver, from `cmake --install`."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from ingot import migraphx
from manual import blocks
from small_models import onnxruntime_outputs, parse_model

BUILD = Path(ingot.__file__).parents[2]
CLIENT = Path(__file__).parents[2] / "migraphx"
pytestmark = pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="there is no build folder")


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(source, folder, prefix):
    sanitizers = re.findall(r"CMAKE_CXX_FLAGS:STRING=(.*)", (BUILD / "CMakeCache.txt").read_text())[0]
    settings = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_EXE_LINKER_FLAGS={sanitizers}")
    call("cmake", "-S", source, "-B", folder, "-G", "Ninja", *settings)
    call("cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migraphx")
    call("cmake", "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved é")


@pytest.fixture(scope="module")
def client(prefix):
    return build(CLIENT, prefix.with_name("client"), prefix)


@pytest.fixture
def layer_files(tmp_path):
    random = np.random.default_rng(0)
    weights, x = (random.normal(size=shape).astype(np.float32) for shape in [(32, 16), (8, 32)])
    text = "g (float[batch,32] x) => (float[batch,16] y) { p = MatMul (x, w)  y = Relu (p) }"
    onnx.save(parse_model(text, {"w": weights}), tmp_path / "layer.onnx")
    migraphx.argument.save(migraphx.argument(x), tmp_path / "x.arg")
    migraphx.argument.save(migraphx.argument(np.maximum(x @ weights, 0)), tmp_path / "y.arg")


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
def test_the_cpp_api(client, target, layer_files, tmp_path):
    printed = call(client / "api_test", cwd=tmp_path, env=os.environ | {"INGOT_MIGRAPHX_GPU": target})
    assert "[  PASSED  ] 10 tests" in printed


def test_the_c_api(client):
    done = subprocess.run([client / "from_c"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "6 15 1 3 4\n")
    assert "migraphx_target_create: the target is 'fpga'" in done.stderr


def test_the_library_has_the_soname_and_every_function_of_the_header(prefix):
    (library,) = prefix.glob("lib*/libmigraphx_c.so")
    assert "[libmigraphx_c.so.3]" in call("readelf", "--dynamic", library)
    header = call("cc", "-E", "-I", prefix / "include", prefix / "include" / "migraphx" / "migraphx.h")
    declared = set(re.findall(r"migraphx_status\s+(migraphx_\w+)\s*\(", header))
    assert len(declared) > 160
    assert set(re.findall(r" T (migraphx_\w+)", call("nm", "-D", library))) == declared


def test_the_manuals_program_and_the_drivers_source(prefix, layer_files, tmp_path):
    """One program prints both results, since each costs a compile."""
    text = """g (float[2,3] x) => (float[2,2] y) <int64[1] axis = {1}, float[3,2] w = {1, 2, 3, 4, 5, -6}> {
        shape = Shape (x)  halves = ConstantOfShape <value = float[1] {0.5}> (shape)
        scaled = Mul (x, halves)  product = MatMul (scaled, w)  leaky = LeakyRelu <alpha = 2.0> (product)
        size = Shape (leaky)  nans = ConstantOfShape <value = float[1] {nan}> (size)  is_nan = IsNaN (nans)
        lowest = Elu <alpha = inf> (leaky)  bounded = Shrink <lambd = nan, bias = -inf> (leaky)
        is_inf = IsInf (lowest)  kept = Where (is_nan, leaky, nans)  marked = Where (is_inf, kept, product)
        y = Add (marked, bounded) }"""
    onnx.save(parse_model(text), tmp_path / "model.onnx")
    source = call(prefix / "bin" / "migraphx-driver", "read", "model.onnx", "--cpp", cwd=tmp_path)
    rebuilt = f"""static const bool is_done = [] {{ {source}
        p.compile(migraphx::target("ref"));
        float x[] = {{1, 2, 3, 4, 5, 6}};
        const migraphx::argument input(p.get_parameter_shapes()["x"], x);
        for (float y : p.eval({{{{"x", input}}}})[0].as_vector<float>()) std::cout << y << " ";
        return true; }}();"""
    (tmp_path / "main.cpp").write_text(blocks("docs/reference/migraphx.md", "cpp")[0] + rebuilt)
    (tmp_path / "CMakeLists.txt").write_text(blocks("docs/reference/migraphx.md", "cmake")[0])
    example = build(tmp_path, tmp_path / "out", prefix) / "example"
    printed = call(example, "model.onnx", cwd=tmp_path, env=os.environ | {"INGOT_MIGRAPHX_GPU": "cpu"})

    generated = np.array(migraphx.generate_argument(migraphx.shape(lens=[2, 3])))
    counted = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    first, second = (onnxruntime_outputs(parse_model(text), {"x": x})["y"] for x in (counted, generated))
    np.testing.assert_allclose(np.float32(printed.split()), [*first.flat, second[0, 0]], rtol=1e-5)

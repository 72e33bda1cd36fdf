"""The HIP driver, over the library of tests/hip. A process keeps its runtime, so each test starts one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ingot
from command_support import COMMAND
from small_models import layer

BUILD = Path(ingot.__file__).parents[2]
FAKE_ROCM = BUILD / "tests" / "cpp" / "rocm"
RUNTIME = FAKE_ROCM / "lib" / "libamdhip64.so"
pytestmark = pytest.mark.skipif(not RUNTIME.exists(), reason="only a test build has the HIP test library")


def start(*words, **environment):
    """The exit status, and all that the program printed. NVIDIA's GPUs are hidden from it."""
    usual = {"ROCM_PATH": str(FAKE_ROCM), "CUDA_VISIBLE_DEVICES": "", "INGOT_LOG": "warning"}
    usual["PYTHONPATH"] = os.pathsep.join(sys.path)
    variables = {
        name: value for name, value in (os.environ | usual | environment).items() if value is not None
    }
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def scenario(*words, **environment):
    status, printed = start(
        sys.executable, Path(__file__).with_name("hip_scenarios.py"), *words, **environment
    )
    assert status == 0, printed
    return printed


def command(*words, **environment):
    return start(COMMAND, *words, **environment)


def test_the_driver():
    """In one test, since each would otherwise wait for the same self-test."""
    for name in (
        "runs_eagerly_by_default",
        "takes_tensors_of_another_device_by_dlpack",
        "tells_raw_addresses_apart",
        "replays_on_moving_buffers",
        "instantiates_afresh_before_updates_pile_up",
        "reports_each_error_and_recovers",
    ):
        assert scenario(name) == ""
    assert scenario("launches_singly_if_a_graph_is_refused").count("hipError801") == 4
    assert scenario("uses_a_loaded_runtime", RUNTIME, ROCM_PATH="/nowhere") == ""
    assert scenario("auto_finds_a_gpu_that_it_can_use", FAKE_HIP_CHIPS="gfx1036,gfx942,gfx1036,gfx942") == ""


def test_hipblaslt_runs_products_once_the_tuner_has_checked_it(tmp_path):
    printed = scenario("multiplies_with_hipblaslt", tmp_path)
    assert "hipblaslt 0 is dropped, since its results are" in printed
    assert "hipblaslt 0 is dropped: hipBLASLt failed to multiply: status 6" in printed


def test_the_gpu_flag_finds_a_gpu_that_it_can_use(tmp_path):
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    words = ("compile", tmp_path / "layer.onnx", "--gpu", "-o", tmp_path / "saved")
    status, printed = command(*words, FAKE_HIP_CHIPS="gfx1036,gfx942")
    assert status == 0 and "gfx942" in printed, printed
    status, printed = command(*words, "--device", "0", FAKE_HIP_CHIPS="gfx1036,gfx942")
    assert status == 0 and "gfx1036" in printed, printed
    status, printed = command(*words, "--device", "0", FAKE_HIP_CHIPS="gfx906,gfx942")
    assert status != 0 and "GPU 0 is a gfx906" in printed, printed


def test_stalled_streams_and_captures():
    scenarios = Path(__file__).with_name("hip_stream_scenarios.py")
    status, printed = start(sys.executable, "-m", "pytest", "-q", "--noconftest", scenarios)
    assert status == 0, printed


@pytest.mark.skipif(not shutil.which("clang-22"), reason="LLVM 22 is not installed")
def test_pips_rocm_and_its_clang_are_found(tmp_path):
    folder = tmp_path / "_rocm_sdk_core" / "lib"
    (folder / "llvm" / "bin").mkdir(parents=True)
    (folder / "libamdhip64.so.7").symlink_to(RUNTIME)
    clang = folder / "llvm" / "bin" / "clang"
    clang.write_text(f'#!/bin/sh\nexec {shutil.which("clang-22")} "$@"\n')
    clang.chmod(0o755)
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    script = (
        "import sys; sys.path.append(sys.argv[1]); import ingot; ingot.compile(sys.argv[2], 'hip:gfx942')"
    )
    status, printed = start(
        sys.executable, "-c", script, tmp_path, tmp_path / "layer.onnx", ROCM_PATH=None, INGOT_LOG="info"
    )
    assert status == 0, printed
    assert re.search(f"{re.escape(str(clang))} with .* compiles for gfx942", printed)


def test_a_program_saved_without_a_device_runs_without_a_compiler(tmp_path):
    scenario("save_without_a_device", tmp_path / "program")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / RUNTIME.name).symlink_to(RUNTIME)
    bare = {"ROCM_PATH": str(tmp_path), "PATH": "", "INGOT_CACHE_DIR": str(tmp_path / "cache")}
    assert "its self-test is left out" in scenario("run_saved", tmp_path / "program", **bare)


def test_a_failed_self_test_falls_back_and_is_remembered(tmp_path):
    broken = {"FAKE_HIP_CHIPS": "gfx1102", "FAKE_HIP_WRONG_LAYOUT": "1", "INGOT_CACHE_DIR": str(tmp_path)}
    warning = "(gfx1102) fail Ingot's self-test (float16 GEMM: element"
    assert warning in scenario("multiplies_halves", **broken)
    assert warning in command("info", "-t", "hip", FAKE_HIP_FAIL="hipModuleLoadData=crash", **broken)[1]


@pytest.mark.slow
def test_the_newest_instructions_are_given_up_alone(tmp_path):
    broken = {"FAKE_HIP_CHIPS": "gfx950", "FAKE_HIP_WRONG_LAYOUT": "1", "INGOT_CACHE_DIR": str(tmp_path)}
    printed = scenario("multiplies_halves", **broken)
    assert "(gfx950) fail Ingot's self-test (GEMM in ping-pong: element" in printed
    assert "so kernels without them are used" in printed


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ROCM_PATH": "/nowhere"}, "libamdhip64.so was not found: install ROCm, or set ROCM_PATH"),
        ({"FAKE_HIP_VERSION": "50731921"}, "ROCm 5.7 is installed, but Ingot needs ROCm 6 or 7"),
        ({"FAKE_HIP_CHIPS": ""}, "needs an AMD GPU, but ROCm 7.1 finds none"),
        ({"FAKE_HIP_CHIPS": "gfx906:xnack-"}, "GPU 0 is a gfx906:xnack-, but Ingot runs on gfx908, gfx90a"),
        (
            {"FAKE_HIP_CHIPS": "gfx950", "FAKE_HIP_VERSION": "60342134"},
            "GPU 0 is a gfx950, which needs ROCm 7.0 or later, but ROCm 6.3 is in use",
        ),
        ({"FAKE_HIP_FAIL": "hipGetDevicePropertiesR0600=101"}, "reading the GPU's properties failed"),
    ],
)
def test_what_is_missing_is_named(environment, message):
    status, printed = command("doctor", "-t", "hip", **environment)
    assert status == 1
    assert message in printed


@pytest.mark.skipif(not shutil.which("clang-22"), reason="LLVM 22 is not installed")
def test_clang_takes_over_from_a_hiprtc_that_crashes(tmp_path):
    (tmp_path / "layer.onnx").write_bytes(layer().SerializeToString())
    script = f"import ingot; ingot.compile('{tmp_path}/layer.onnx', target='hip:gfx950', dump='{tmp_path}')"
    crashing = {
        "FAKE_HIP_FAIL": "hiprtcCompileProgram=crash",
        "INGOT_CACHE_DIR": str(tmp_path),
        "INGOT_LOG": "info",
    }
    status, printed = start(sys.executable, "-c", script, **crashing)
    assert status == 0, printed
    assert "cannot: the compiler was killed (Aborted)" in printed
    assert b"amdgcn-amd-amdhsa--gfx950" in next(tmp_path.glob("*.hsaco")).read_bytes()


@pytest.mark.slow
def test_the_doctor_passes_a_sound_gpu():
    status, printed = command("doctor")
    assert status == 0, printed
    for line in ("ROCm 7.1", "float8_e4m3fnuz GEMM: passed", "sort: passed", "replay of a loop: passed"):
        assert line in printed


@pytest.mark.slow
def test_the_doctor_times_each_kind_of_kernel():
    status, printed = command("doctor", "-t", "hip", "--speed", "--tune", "none")
    assert status == 0 and "speed: passed" in printed, printed
    for work in ("fp16 GEMM", "bf16 GEMM", "int8 GEMM", "fp32 GEMM", "GEMV", "conv", "attention"):
        vendor = r"[\d.]+" if "GEM" in work else "none"
        assert re.search(rf"{work} [\dx]+ +[\d.]+ +[\d.]+ +\d+ +\d+% +{vendor}  portable", printed), printed


@pytest.mark.slow
def test_the_doctor_survives_a_crash_in_replay():
    status, printed = command("doctor", "-t", "hip", FAKE_HIP_FAIL="hipGraphLaunch=crash")
    assert status == 1
    assert "kernels: passed" in printed
    assert "replay of a loop: FAILED, its process was killed (Aborted)" in printed

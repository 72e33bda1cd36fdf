import os
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from small_models import assert_layer_output, identity, layer, layer_input, parse_model

BUILT = Path(ingot.__file__).parents[2] / "cli" / "ingot"
COMMAND = BUILT if BUILT.exists() else shutil.which("ingot")
pytestmark = pytest.mark.skipif(COMMAND is None, reason="the ingot command is neither built nor installed")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "layer.onnx")
    np.save("x.npy", layer_input())


def command(*words, status=0, **environment):
    """What the command printed: as errors, if it is expected to end with one."""
    done = subprocess.run([COMMAND, *words], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 2 else done.stdout


def test_run_reads_and_writes_npy(target):
    printed = command("run", "layer.onnx", "--target", target, "--input", "x=x.npy", "--save", "out")
    assert "output y: float32[5, 3]" in printed
    assert_layer_output(np.load("out/y.npy"), layer_input())


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">i8", "u1", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize(("order", "version"), [("C", (1, 0)), ("F", (2, 0))])
def test_npy_files_of_every_kind(dtype, order, version):
    x = np.arange(6).reshape(2, 3).astype(dtype, order=order)
    onnx.save(identity(x.dtype.name), "identity.onnx")
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    command("run", "identity.onnx", "-t", "ref", "-i", "x.npy", "--save", ".")
    assert np.load("y.npy").tolist() == x.astype(np.float64).tolist()


@pytest.mark.parametrize("shape", ["batch=7", "x=7x4", "x=7,4", "x=[7, 4]", "x = (7, 4,)", "x=7X4"])
def test_shape_may_be_spelt_in_several_ways(shape):
    assert "output y: float32[7, 3]" in command("run", "--shape", shape, "layer.onnx", "-t", "ref")


def test_generated_inputs_are_valid_seeded_and_agree_with_files():
    text = """
    g (float[batch,4] x, int64[batch,n] ids) => (float[batch,n,4] y) { y = Gather (x, ids) }
    """
    onnx.save(parse_model(text), "lookup.onnx")
    words = ("run", "lookup.onnx", "-t", "ref", "-i", "x=x.npy")
    assert re.search(r"n is free.*output y: float32\[5, 1, 4\]", command(*words), re.DOTALL)
    lines = [command(*words, "--shape", "n=99", "--seed", seed).splitlines()[-1] for seed in "112"]
    assert lines[0] == lines[1] != lines[2]


def test_names_stay_text_in_files_and_on_the_terminal():
    model = layer()
    model.graph.node[-1].output[0] = model.graph.output[0].name = "../a%\x1b[2J"
    onnx.save(model, "odd.onnx")
    assert "\x1b" not in command("run", "odd.onnx", "-t", "ref", "--save", "out")
    assert os.listdir("out") == ["..%2Fa%25%1B[2J.npy"]


def test_compile_options_reach_the_program():
    words = ("--output", "product", "--io-type", "product=float16", "--dump", "dump", "--tune", "none")
    assert "output product: float16[1, 3]" in command("run", "layer.onnx", "-t", "ref", *words)
    assert os.listdir("dump")


def test_perf_shows_steps_and_latency(target):
    printed = command("perf", "layer.onnx", "-t", target, "--shape", "batch=8", "--runs", "3")
    assert re.search(r"TFLOP/s +GB/s.*project.*latency: median [\d.]+ ms.*of 3 runs", printed, re.DOTALL)


def test_verify_passes_in_fp32(target):
    assert f"{target} agrees with ref" in command("verify", "layer.onnx", "-t", target, "-i", "x.npy")


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_verify_fails_when_rounding_or_overflow_exceeds_the_tolerance(target):
    words = ("verify", "layer.onnx", "-t", target, "-p", "fp16", "-i", "x.npy")
    assert "agrees with ref" in command(*words)
    assert "MISMATCH" in command(*words, "--tolerance", "1e-6", status=1)
    np.save("x.npy", layer_input() * 1e6)
    assert "MISMATCH" in command(*words, status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["x.npy"], "x.npy"),
        (["layer.onnx", "-i", "x=absent.npy"], "absent.npy"),
        (["layer.onnx", "-i", "x=layer.onnx"], "layer.onnx is not a .npy file"),
        (["layer.onnx", "-i", "image=x.npy"], "'image=x.npy'.*inputs: x"),
        (["layer.onnx", "-i", "x.npy", "-i", "x.npy"], "'x' two files"),
        (["layer.onnx", "-i", "x.npy", "--shape", "batch=2"], r"'x'.*\[5, 4\]"),
        (["layer.onnx", "--shape", "7x4"], "--shape is '7x4'"),
        (["layer.onnx", "--shape", "x=7.5x4"], "'7.5x4'"),
        (["layer.onnx", "--shape", "x=-1x4"], "'-1x4'"),
        (["layer.onnx", "--io-type", "x=real"], "'real'"),
        (["layer.onnx", "-p", "fp12"], "'fp12'.*fp16"),
        (["layer.onnx", "--fast"], "--fast"),
    ],
    ids=str,
)
def test_errors_name_their_cause(words, message):
    assert re.search(message, command("run", "-t", "ref", *words, status=2))


def test_an_npy_file_truncated_anywhere():
    contents = Path("x.npy").read_bytes()
    for length in range(0, len(contents), 9):
        Path("cut.npy").write_bytes(contents[:length])
        assert "cut.npy" in command("run", "layer.onnx", "-t", "ref", "-i", "cut.npy", status=2)


def test_asking_for_cuda_with_no_gpu_says_so():
    message = command("run", "layer.onnx", "-t", "cuda", status=2, CUDA_VISIBLE_DEVICES="")
    assert "cuda" in message.lower()
    assert "GPU" in message


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["-t", "cuda"], "replay +all +the default on CUDA"),
        (["-t", "cuda:sm_90"], "replay +all +the default on CUDA"),
        (["-t", "hip"], "replay +off +the default on ROCm.*crash"),
        (["-t", "cuda", "--replay", "off"], "replay +off +set by the option"),
        (["-t", "hip", "--replay", "straight"], "replay +straight +set by the option"),
        (["-t", "hip", "--verify-replay", "0.5"], "verify_replay +within 0.5 +set by the option"),
        ([], "(?s)^cpu: .*\ncuda: not available: .*GPU.*\nhip: "),
    ],
    ids=str,
)
def test_info_gives_each_setting_and_its_reason_without_a_gpu(words, line):
    assert re.search(line, command("info", *words, CUDA_VISIBLE_DEVICES=""))


def test_info_names_the_environment_and_refuses_an_unknown_target():
    assert "set by INGOT_VERIFY_REPLAY" in command("info", "-t", "cuda", INGOT_VERIFY_REPLAY="1")
    assert "'tpu'" in command("info", "-t", "tpu", status=2)


@pytest.mark.parametrize("target", ["sim"], indirect=True)
@pytest.mark.parametrize(("replay", "name"), [("off", "project.*activate"), ("all", "ingot replay")])
def test_a_profiler_is_told_what_runs(target, replay, name):
    """The simulator logs the ranges that CUDA's driver gives to NVTX."""
    words = [COMMAND, "run", "layer.onnx", "-t", target, "--shape", "batch=5", "--replay", replay]
    done = subprocess.run(words, env=os.environ | {"INGOT_LOG": "debug"}, capture_output=True, text=True)
    assert re.search(f"range: {name}", done.stderr), done.stderr

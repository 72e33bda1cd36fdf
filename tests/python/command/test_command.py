import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from command_support import COMMAND, command, facts, folder  # noqa: F401
from small_models import assert_layer_output, identity, layer, layer_input, parse_model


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


def test_time_and_perf_as_json():
    words = ("layer.onnx", "--cpu", "--batch", "8", "-n", "5")
    latency = facts("time", *words)["latency"]
    assert 0 < latency["fastest_ms"] <= latency["median_ms"] <= latency["slowest_ms"]
    assert latency["runs"] == 5
    (step,) = facts("perf", *words)["steps"]
    assert step["flops"] >= 2 * 8 * 4 * 3
    assert step["floor_ms"] > 0


def test_read_and_params_describe_a_model_that_cannot_run():
    model = layer()
    model.graph.node[-1].op_type = "Novel"
    onnx.save(model, "novel.onnx")
    read = facts("read", "novel.onnx")
    assert (read["operators"], read["unsupported"]) == ({"MatMul": 1, "Novel": 1}, ["Novel"])
    assert (read["opsets"], read["weight_bytes"]) == ({"ai.onnx": 17}, 48)
    assert [node["name"] for node in read["nodes"]] == ["project", "activate"]
    assert "product = MatMul(x, w)" in command("read", "novel.onnx")
    assert "MatMul(x" not in command("read", "novel.onnx", "--brief")
    assert command("params", "novel.onnx") == "input x: float32[batch, 4]\noutput y: float32[batch, 3]\n"
    assert facts("params", "novel.onnx", "--batch", "2")["inputs"][0]["shape"] == [2, 4]


def test_the_list_of_operators():
    assert command("onnx", "--list").split() == ingot.supported_operators()


def test_a_saved_program_stands_in_for_its_model():
    command("compile", "--onnx", "layer.onnx", "--cpu", "--output", "product", "--binary", "-o", "a.mxr")
    assert [each.name for each in ingot.load("a.mxr").outputs] == ["product"]
    ran = facts("run", "--migraphx", "a.mxr", "--shape", "batch=6")
    assert (ran["target"], ran["outputs"][0]["shape"]) == ("cpu", [6, 3])
    assert facts("verify", "a.mxr", "-i", "x.npy")["agrees"]
    assert facts("time", "a.mxr", "--ref", "-n", "1")["target"] == "ref"
    assert "leave out --fp16" in command("run", "a.mxr", "--fp16", status=2)


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--input-dim @x 7 4", 7),
        ("--dim-param @batch 6", 6),
        ("--dim-param @batch {min:1,max:4} --batch 3", 3),
        ("--batch 9 --dim-param @batch 2", 2),
        ("--load-arg @x x.npy --exhaustive-tune --enable-offload-copy --disable-fast-math", 5),
    ],
)
def test_the_drivers_flags_give_shapes(flags, rows):
    assert facts("run", "--onnx", "layer.onnx", "--ref", *flags.split())["outputs"][0]["shape"] == [rows, 3]


@pytest.mark.parametrize("value", [0, 1])
def test_an_input_is_filled(value):
    command("run", "layer.onnx", "--cpu", "--batch", "2", f"--fill{value}", "x", "--save", ".")
    assert_layer_output(np.load("y.npy"), np.full((2, 4), value, np.float32))


def test_json_holds_any_name_and_any_number():
    model = identity("float32")
    model.graph.node[0].output[0] = model.graph.output[0].name = 'é"\n@'
    Path("odd.onnx").write_bytes(model.SerializeToString().replace(b"@", b"\xff"))
    np.save("x.npy", np.float32([[1.5, np.nan]]))
    (output,) = facts("run", "odd.onnx", "--ref", "-i", "x.npy")["outputs"]
    assert (output["name"], output["first"]) == ('é"\n\ufffd', [1.5, None])


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    words = [COMMAND, "time", "layer.onnx", "--ref", "--batch", "10000", "-n", "10000000"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=theirs) as endless:
        os.close(theirs)
        shown = os.read(ours, 100)
        endless.kill()
    os.close(ours)
    assert re.match(rb"\ringot: [a-z ]+ \(\d+ s\)", shown)


def test_python_starts_the_command_with_its_environments_libraries():
    words = ["-m", "ingot", "perf", "layer.onnx", "--cpu", "--kernels", "vendor", "-n", "1"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if "libdnnl.so.3 was not found" in done.stderr:
        pytest.skip("oneDNN is not installed")
    assert "oneDNN" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["x.npy"], "x.npy"),
        (["layer.onnx", "-i", "x=absent.npy"], "absent.npy"),
        (["layer.onnx", "-i", "x=layer.onnx"], "layer.onnx is not a .npy file"),
        (["layer.onnx", "-i", "image=x.npy"], "'image=x.npy'.*inputs: 'x'"),
        (["layer.onnx", "-i", "x.npy", "-i", "x.npy"], "'x' two files"),
        (["layer.onnx", "-i", "x.npy", "--shape", "batch=2"], r"'x'.*\[5, 4\]"),
        (["layer.onnx", "--shape", "7x4"], "--shape has '7x4'"),
        (["layer.onnx", "--shape", "x=7.5x4"], "'7.5x4'"),
        (["layer.onnx", "--shape", "x=-1x4"], "'-1x4'"),
        (["layer.onnx", "--shape", "x=5x4x"], "'5x4x'"),
        (["layer.onnx", "--io-type", "x=real"], "'real'"),
        (["layer.onnx", "-p", "fp12"], "'fp12'.*fp16"),
        (["layer.onnx", "--fast"], "--fast"),
        (["layer.onnx", "--cpu"], "targets cpu and ref"),
        (["layer.onnx", "--fp16", "--bf16"], "both fp16 and bf16"),
        (["layer.onnx", "--input-dim", "7", "4"], "--input-dim starts with '7'"),
        (["layer.onnx", "--dim-param", "@batch"], "--dim-param has ''"),
        (["layer.onnx", "--fill1", "mask"], "'mask'.*'x'"),
        (["layer.onnx", "--tf"], "TensorFlow"),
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


def test_info_and_doctor_as_json():
    assert [each["available"] for each in facts("info", "-t", "cpu")["targets"]] == [True]
    (part,) = facts("doctor", "-t", "cuda", "--device", "99", status=1)["parts"]
    assert (part["part"], part["passed"]) == ("device", False)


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


@pytest.mark.parametrize(
    "words",
    [
        "compile -o split.onnx",
        "compile -o ./weights",
        "compile --export link",
        "compile --export same -o same",
        "compile --export split",
        "compile --export dangling -o absent",
        "compile --calibration set --int8 -o set/first/x.npy",
        "compile --dump dumps",
        "perf -i x=x.npy --report x.npy",
        "perf -i set/first --report set/first/x.npy",
        "perf -i x.pb --report elements",
        "run -i x=y.npy --save .",
        "run -i a=b.npy --save linked",
        "run --load-arg @x y.npy --save .",
        "run --calibration y.npy --int8 --save .",
    ],
)
def test_no_file_that_is_in_use_is_replaced(words):
    onnx.save(layer(), "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for name in ("set/first", "linked", "dumps"):
        Path(name).mkdir(parents=True)
    for name in ("y.npy", "a=b.npy", "set/first/x.npy"):
        np.save(name, layer_input())
    tensor = onnx.numpy_helper.from_array(layer_input())
    Path("elements").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "elements")
    tensor.ClearField("raw_data")
    onnx.save_tensor(tensor, "x.pb")
    links = {"link": "split.onnx", "split.data": "weights", "dangling": "absent"}
    for name, target in (links | {"linked/y.npy": "../a=b.npy", "dumps/lowered.txt": "../weights"}).items():
        Path(name).symlink_to(target)

    def contents():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    before = contents()
    name, *flags = words.split()
    assert "would replace" in command(name, "split.onnx", "--cpu", *flags, status=2)
    assert contents() == before


def test_outputs_and_dumps_may_be_written_again_beside_the_inputs():
    for _ in range(2):
        command("run", "layer.onnx", "--ref", "-i", ".", "--save", ".", "--dump", ".")
    assert_layer_output(np.load("y.npy"), layer_input())


@pytest.mark.parametrize(
    "flags", ["--batch 010", "--batch +10", "--shape batch=010", "--shape x=010x04", "--dim-param @batch 010"]
)
def test_sizes_are_decimal(flags):
    assert facts("params", "layer.onnx", *flags.split())["inputs"][0]["shape"] == [10, 4]


def test_runs_are_decimal():
    assert facts("time", "layer.onnx", "--ref", "-n", "010")["latency"]["runs"] == 10


@pytest.mark.parametrize(
    ("name", "flag", "values"),
    [
        ("params", "--batch", ["0", "0x10", "1e1", "1.5", "1,000", "", str(2**63)]),
        ("time", "--runs", ["0", "0x10", "10000001"]),
        ("run", "--seed", ["-1", "0x10", "", str(2**64)]),
        ("run", "--threads", ["true", str(2**32 + 1)]),
        ("run", "--device", ["-1", "", str(2**32)]),
        ("run", "--max-error", ["nan", "0,01", "1%"]),
        ("run", "--verify-replay", ["inf", "0x1p-3"]),
        ("verify", "--tolerance", ["nan", "-0.1", "1e999", ""]),
        ("verify", "--atol", ["0x1", "1e"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_number_is_named(name, flag, values):
    for value in values:
        assert f"{flag} has '{value}' where" in command(name, "layer.onnx", flag, value, status=2)


def test_saving_to_a_link_a_pipe_and_a_folder():
    Path("real").write_text("old")
    Path("link").symlink_to("real")
    command("compile", "layer.onnx", "--cpu", "-o", "link")
    assert Path("link").is_symlink()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        command("compile", "layer.onnx", "--cpu", "-o", "pipe")
        assert pipe.read() == Path("real").read_bytes()
    assert "names a folder" in command("compile", "layer.onnx", "--cpu", "-o", "new/", status=2)


def test_a_saved_program_checks_the_symbols_that_it_is_given():
    command("compile", "layer.onnx", "--cpu", "-o", "free")
    command("compile", "layer.onnx", "--cpu", "--shape", "batch=2", "-o", "fixed")
    assert "float32[8, 3]" in command("run", "free", "--shape", "batch=8")
    assert "'bacth'" in command("run", "free", "--shape", "bacth=8", status=2)
    assert "float32[2, 3]" in command("run", "fixed", "--shape", "batch=2")
    assert "compiled for 2" in command("run", "fixed", "--shape", "batch=8", status=2)


def test_an_unknown_command_is_named():
    assert re.search("'runn'.*run, time", command("runn", "layer.onnx", status=2))


def test_a_full_disk_behind_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        assert subprocess.run([COMMAND, "read", "layer.onnx", "--json"], stdout=full).returncode == 2

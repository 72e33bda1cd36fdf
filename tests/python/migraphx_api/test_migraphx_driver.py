"""The command under the name migraphx-driver."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from command_support import COMMAND, folder  # noqa: F401
from ingot import migraphx
from quantizable_models import matrix
from small_models import WEIGHTS, assert_layer_output, layer_input, onnxruntime_outputs, parse_model

on_devices = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)


def driver(line, status=0, gpu="cpu"):
    """Its standard output, or for an error its standard error."""
    done = subprocess.run(
        ["migraphx-driver", *line.split()],
        executable=COMMAND,
        env=os.environ | {"INGOT_MIGRAPHX_GPU": gpu},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 2 else done.stdout


def save(text, weights=None):
    onnx.save(parse_model(text, weights), "model.onnx")


def operators(listing):
    return re.findall(r"^\S+ = ([@\w]+)", listing, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", "{1, 4}, {4, 1}"),
        ("--batch 3", "{3, 4}, {4, 1}"),
        ("--input-dim @x 7 4 @spare 1", "{7, 4}, {4, 1}"),
        ("--dim-param @batch 5", "{5, 4}, {4, 1}"),
        ("--dim-param @batch {min:2,max:6,optimals:[4]}", "{[ 2, 6, {4} ], [ 4, 4, {} ]}"),
        ("--dyn-input-dim @x [{min:1,max:4},4]", "{[ 1, 4, {} ], [ 4, 4, {} ]}"),
        ('--default-dyn-dim {"min":1,"max":4}', "{[ 1, 4, {} ], [ 4, 4, {} ]}"),
    ],
)
def test_sizes(flags, shape):
    assert driver(f"params layer.onnx {flags}") == f"x: float_type, {shape}\n"
    assert "@return" in driver(f"run layer.onnx {flags}")


def test_a_dynamic_run_takes_its_size_from_the_flags():
    driver("run layer.onnx --default-dyn-dim {min:1,max:4} --batch 9 --log-file log")
    driver("run layer.onnx --dyn-input-dim @x [{min:1,max:4},4] --input-dim @x 2 4 --log-file log")
    with open("log") as log:
        assert re.findall(r"Output: float_type, (\{.*?\})", log.read()) == ["{9, 3}", "{2, 3}"]


@on_devices
def test_a_compiled_file_opens_everywhere(gpu, target):
    driver("compile --onnx layer.onnx --gpu -O --binary --output a.mxr --input-dim @x 5 4", gpu=target)
    assert_layer_output(ingot.load("a.mxr").run({"x": layer_input()})["y"], layer_input())
    assert migraphx.load("a.mxr").get_parameter_names() == ["x", "main:#output_0"]
    assert "main:#output_0: float_type, {5, 3}" in driver("params a.mxr", gpu=target)
    assert "#output" not in driver("params a.mxr --strip-context", gpu=target)
    assert "passed" in driver("verify layer.onnx --batch 5 -c a.mxr --load-arg @x x.npy", gpu=target)
    assert re.search(r"^Total time: [\d.e-]+ms$", driver("time a.mxr -n 2", gpu=target), re.MULTILINE)


def test_perf_reports_in_the_words_that_scripts_search():
    report = driver("perf layer.onnx --cpu --batch 8 -n 4 -d --enable-offload-copy")
    rate, total = map(
        float, re.search(r"Batch size: 8\nRate: (\S+) .*\nTotal time: (\S+)ms", report).groups()
    )
    assert rate == pytest.approx(8000 / total, rel=1e-4)
    assert re.search(r"Summary:\n.*project.*ms / 1 = ", report)


def test_forms_of_output():
    x = layer_input()
    driver("read layer.onnx --batch 5 --output a.txt")
    assert migraphx.load("a.txt") == migraphx.parse_onnx("layer.onnx", default_dim_value=5)
    driver("read layer.onnx --batch 5 --json -o a.json")
    with open("a.json") as file:
        assert [each["name"] for each in json.load(file)["instructions"]] == operators(driver("read a.json"))
    driver("read layer.onnx --batch 5 --netron -o a.onnx")
    assert_layer_output(onnxruntime_outputs("a.onnx", {"x": x})["y"], x)
    scope = {"migraphx": migraphx}
    exec(driver("read layer.onnx --batch 5 --py"), scope)
    scope["p"].compile(migraphx.get_target("ref"))
    assert_layer_output(scope["p"].run({"x": x})[0], x)
    assert '"@2"[label="dot"];\n\t"x" -> "@2";' in driver("read layer.onnx --graphviz --brief")
    assert '"@2" -> "@3"[label="float_type, {1, 3}, {3, 1}"]' in driver("read layer.onnx -g")


def test_trimming():
    assert operators(driver("read layer.onnx")) == ["@param", "@literal", "dot", "relu", "@return"]
    driver("compile layer.onnx --ref --batch 5 --trim 2 -o start.mxr")
    np.testing.assert_allclose(
        migraphx.load("start.mxr").run({"x": layer_input()})[0], layer_input() @ WEIGHTS, atol=1e-5
    )
    assert operators(driver("read layer.onnx -t 1 -s 1")) == ["@param", "relu", "@return"]
    assert driver("params layer.onnx -t 1 -s 1") == "product: float_type, {1, 3}, {3, 1}\n"
    assert operators(driver("read layer.onnx --output-names product"))[-2] == "dot"
    assert "w: float_type, {4, 3}" in driver("params layer.onnx --replace-literals")


def test_optimizing_what_is_shown():
    text = """g (float[3] x) => (float[3] y) {
        n = Neg (w)  dead = Exp (x)  same = Identity (x)  y = Add (same, n) }"""
    save(text, {"w": np.float32([1, 2, 3])})
    assert "exp" not in operators(driver("read model.onnx -p dead_code_elimination"))
    listing = driver("read model.onnx --optimize")
    assert operators(listing) == ["@param", "@literal", "add", "@return"] and "{-1, -2, -3}" in listing


@pytest.mark.parametrize("flag", ["--fp16", "--bf16", "--int8", "--fp8", "--int4-weights"])
def test_each_precision_rounds(flag):
    save("g (float[8,128] x) => (float[8,32] y) { y = MatMul (x, w) }", {"w": matrix(0, 128, 32)})
    assert "passed" in driver(f"verify model.onnx --cpu {flag}")
    assert "FAILED" in driver(f"verify model.onnx --cpu {flag} --rms-tol 0.000001", status=1)


def test_verifying_parts_finds_the_instruction_that_is_off():
    text = """g (float[4,32] x, int64[3] rows) => (float[3,32] y) {
        a = Gather (x, rows)  shape = Shape (a)  b = Reshape (a, shape)  top, places = TopK (b, k)
        c = MatMul (top, w)  y = Neg (c) }"""
    save(text, {"w": matrix(0, 32, 32), "k": np.int64([32])})
    line = "verify model.onnx --cpu --bf16 --atol 0.00001 --rtol 0"

    def failures(flag):
        return re.findall(r"FAILED: @\d+ = (\w+)", driver(f"{line} {flag}", status=1))

    assert failures("--per-instruction") == ["dot"]
    assert failures("--reduce") == ["neg", "dot"]
    assert re.search(r"Failure starts at: @\d+ = dot \(--trim 2 ", driver(f"{line} --bisect", status=1))
    assert "passed" in driver("verify model.onnx --cpu -i")


def test_inputs_are_filled_or_loaded():
    save("g (int32[2] x) => (int32[2] y) { y = Div (x, x) }")
    driver("run model.onnx --fill1 x")
    assert "zero" in driver("run model.onnx --cpu --fill0 x", status=2)
    migraphx.argument.save(migraphx.argument(np.int32([5, 0])), "x.msgpack")
    assert "zero" in driver("run model.onnx --cpu --load-arg @x x.msgpack", status=2)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("read layer.onnx -o", "layer.onnx"),
        ("read a.mxr --text -o", "a.mxr"),
        ("compile a.mxr --trim 2 -o", "a.mxr"),
        ("verify layer.onnx -c a.mxr -o", "a.mxr"),
        ("run layer.onnx --log-file log", "layer.onnx"),
        ("run layer.onnx --batch 5 --load-arg @x x.npy --log-file", "x.npy"),
        ("compile split.onnx --int8 -o", "weights"),
        ("run split.onnx --log-file", "weights"),
    ],
)
def test_no_flag_changes_a_file_that_is_read(line, file):
    migraphx.save(migraphx.parse_onnx("layer.onnx"), "a.mxr")
    onnx.save(
        onnx.load("layer.onnx"),
        "split.onnx",
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
    )
    before = Path(file).read_bytes()
    assert "which this command reads" in driver(f"{line} ./{file}", status=2)
    assert Path(file).read_bytes() == before


def test_lists_and_help():
    assert {"dot", "multibroadcast"} <= set(driver("op --list").split())
    assert driver("op transpose") == "transpose: permutation\n"
    assert {"Conv", "ImageScaler", "MatMulNBits"} <= set(driver("onnx -l").split())
    assert "--per-instruction -i" in driver("verify --help")
    assert "2.16" in driver("--version")
    assert "passed" in driver("verify --test")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layer.onnx", "is no command"),
        ("run layer.onnx --fp17", "no flag '--fp17'"),
        ("run --input-dim @x 1 4 layer.onnx", "name a file before"),
        ("run layer.onnx --batch", "--batch needs N"),
        ("run layer.onnx --batch 1e3", "--batch"),
        ("run layer.onnx --input-dim 1 4", "must start with @"),
        ("run layer.onnx --dyn-input-dim @x [{min:1},4]", "each axis must be"),
        ("run layer.onnx --default-dyn-dim {min:4,max:1}", "min <= max"),
        ("run layer.onnx --default-dyn-dim {min:1,", "as JSON"),
        ("run layer.onnx --fill1 y", "the parameters are: x"),
        ("run layer.onnx --load-arg @x layer.onnx", "as a saved argument"),
        ("read layer.onnx --trim 5", "reach past"),
        ("read layer.onnx --output-names absent", "no such value"),
        ("read layer.onnx -p fuse_pointwise", "none of"),
        ("read layer.onnx --mlir", "no MLIR"),
        ("read x.npy", "start from the ONNX file"),
        ("read graph.pb", "convert it to ONNX"),
    ],
)
def test_mistakes(line, message):
    assert message in driver(line, status=2)

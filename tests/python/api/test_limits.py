"""Files that are not models, or that ask for too much, fail quickly in little memory."""

import os
import pickle
import re
import resource
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from command_support import COMMAND, command, folder  # noqa: F401
from small_models import assert_layer_output, layer, layer_input, parse_model

MOST_BYTES = 1 << 30
MOST_CPU_SECONDS = 5


def checkpoint():
    with zipfile.ZipFile("checkpoint.zip", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return Path("checkpoint.zip").read_bytes()


def with_external_data(location):
    model = layer()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return model


def with_weights_of_shape(*sizes):
    model = layer()
    model.graph.initializer[0].dims[:] = sizes
    return model


def with_vast_sparse_weights():
    model = layer()
    values, indices = (numpy_helper.from_array(np.ones(1, dtype), "w2") for dtype in (np.float32, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 20, 1 << 20]))
    return model


def nested(depth):
    """As bytes, since protobuf's own reader would refuse it."""

    def field(number, payload):
        size, length = len(payload), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + payload

    graph = b""
    for _ in range(depth):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return b"\x08\x08" + field(8, b"\x10\x11") + field(7, graph)


def doubling_functions(count):
    calls = "".join(
        f'<domain: "local", opset_import: ["local" : 1]> F{i} (a) => (c) {{ b = local.F{i + 1} (a) '
        f"c = local.F{i + 1} (b) }}"
        for i in range(count)
    )
    return parse_model(f"g (float[1] x) => (float[1] y) {{ y = local.F0 (x) }} {calls}")


def doubling_branches(count):
    branch = "b () => (float[1] t) {{ t = local.F{} (a) }}"
    calls = "".join(
        f'<domain: "local", opset_import: ["" : 17, "local" : 1]> F{i} (a) => (c) {{ c = If (a) '
        f"<then_branch = {branch.format(i + 1)}, else_branch = {branch.format(i + 1)}> }}"
        for i in range(count)
    )
    return parse_model(f"g (bool[1] x) => (float[1] y) {{ y = local.F0 (x) }} {calls}")


def doubling_references(count):
    """Each function passes on a graph that uses the one that it was given twice."""
    choice = "If (a) <then_branch: graph = @g, else_branch: graph = @g>"
    bodies = [f"local.F{i + 1} (a) <g = b () => (float[1] t) {{ t = {choice} }}>" for i in range(count)]
    calls = "".join(
        f'<domain: "local", opset_import: ["" : 17, "local" : 1]> F{i} <g> (a) => (c) {{ c = {body} }}'
        for i, body in enumerate([*bodies, choice])
    )
    leaf = "leaf () => (float[1] t) { t = Cast <to = 1> (x) }"
    return parse_model(f"g (bool[1] x) => (float[1] y) {{ y = local.F0 (x) <g = {leaf}> }} {calls}")


def vast_constant(use):
    return parse_model(f"""g (float[1] x) => (float[?] y)
    <int64[2] sizes = {{1000000, 1000000}}, int64[1] axis = {{0}}> {{
        ones = ConstantOfShape <value = int64[1] {{1}}> (sizes)
        sums = CumSum (ones, axis)
        {use}
    }}""")


BAD_FILES = {
    "it is empty": lambda: b"",
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "HTML": lambda: b"<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "zip archive, such as a PyTorch checkpoint": checkpoint,
    "pickle, such as a PyTorch checkpoint": lambda: pickle.dumps({"weight": [1.0]}, 2),
    "cannot open '.*absent.bin'": lambda: with_external_data("absent.bin"),
    "outside the model's folder": lambda: with_external_data("../x.npy"),
    "cycle": lambda: parse_model("g (float[1] x) => (float[1] y) { a = Add (x, y) y = Neg (a) }"),
    "overflow": lambda: with_weights_of_shape(1 << 40, 1 << 40),
    "needs 4398046511104 bytes, but it holds 48": lambda: with_weights_of_shape(1 << 20, 1 << 20),
    "65 axes, and the limit is 64": lambda: with_weights_of_shape(*[1] * 65),
    "limit for a model's sparse tensors": with_vast_sparse_weights,
    "nest more than 64 deep": lambda: nested(5000),
    "more than 2000000 nodes": lambda: doubling_functions(40),
    "functions expand to more than": lambda: doubling_branches(30),
    "its local functions expand": lambda: doubling_references(30),
    "cannot allocate": lambda: vast_constant("n = ReduceMin (sums) y = Expand (x, n)"),
}


def cap_resources():
    # AddressSanitizer reserves terabytes of addresses.
    if "ASAN_OPTIONS" not in os.environ:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_under_a_cap(cause):
    made = BAD_FILES[cause]()
    Path("bad.onnx").write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
    words = [COMMAND, "run", "bad.onnx", "--cpu", "--threads", "1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, preexec_fn=cap_resources)
    assert done.returncode == 2, done.stderr
    assert re.search(cause, done.stderr)


def test_a_download_cache_under_a_name_with_spaces_and_accents():
    cache = Path("mes modèles/größe 1")
    (cache / "blobs").mkdir(parents=True)
    (cache / "snapshots").mkdir()
    onnx.save(
        layer(), cache / "model.onnx", save_as_external_data=True, location="poids é.bin", size_threshold=0
    )
    for number, name in enumerate(["model.onnx", "poids é.bin"]):
        (cache / name).rename(cache / "blobs" / str(number))
        (cache / "snapshots" / name).symlink_to(f"../blobs/{number}")
    command("run", cache / "snapshots/model.onnx", "--cpu", "-i", "x.npy", "--save", cache)
    assert_layer_output(np.load(cache / "y.npy"), layer_input())

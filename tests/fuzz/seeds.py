"""Writes valid files for the fuzzers to start from, into FOLDER/READER."""

import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from field_cases import CASES
from small_models import layer, parse_model


def models():
    yield from (make().model for make in CASES.values())
    yield parse_model("""
    g (seq(float[n]) s, optional(int64[2]) o, bool c) => (float[?] y) {
        y = If (c) <then_branch = t () => (float[1] a) { a = Constant <value_floats = [1.0]> () },
                    else_branch = e () => (float[?] b) { b = ConcatFromSequence <axis = 0> (s) }>
    }""")
    model = layer()
    for name, code in TensorProto.DataType.items():
        if code not in (TensorProto.UNDEFINED, TensorProto.STRING):
            values = np.ones(3, helper.tensor_dtype_to_np_dtype(code))
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    values, indices = (
        numpy_helper.from_array(x, "sparse") for x in (np.ones(2, np.float32), np.array([1, 4]))
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    yield model


def safetensors(*tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for number, (dtype, size, shape) in enumerate(tensors):
        begin, data = len(data), data + bytes(size * int(np.prod(shape)))
        header[f"t{number}"] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(data)]}
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_seeds(folder):
    for reader in ("onnx", "saved_program", "npy", "safetensors"):
        (folder / reader).mkdir(parents=True, exist_ok=True)
    for number, model in enumerate(models()):
        (folder / "onnx" / str(number)).write_bytes(model.SerializeToString())
    for saved in (Path(__file__).parents[1] / "python" / "api").glob("format*.ingot"):
        shutil.copy(saved, folder / "saved_program")
    for number, dtype in enumerate(["<f4", ">i8", "?", ml_dtypes.bfloat16, ml_dtypes.int4]):
        np.save(folder / "npy" / str(number), np.ones((2, 1, 3)[:number], dtype, order="CF"[number % 2]))
    tensors = [("F32", 4, [2, 3]), ("BF16", 2, []), ("I64", 8, [0, 5]), ("F8_E4M3", 1, [7]), ("BOOL", 1, [2])]
    for count in range(len(tensors) + 1):
        (folder / "safetensors" / str(count)).write_bytes(safetensors(*tensors[:count]))


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))

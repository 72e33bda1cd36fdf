"""Times products by quantized weights at the sizes of Llama's layers, each beside one read of its operands.

python bench/encoded_weights.py [--target cuda] [--bits 4] [--group 128] [--zeros] [--rows 1 8 32 1024]
"""

import argparse

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ingot

# K and N: Llama 1B's QKV, gate and down projections, and then those of 8B with its output projection.
LAYERS = [(2048, 3072), (2048, 8192), (8192, 2048), (4096, 6144), (4096, 4096), (4096, 14336), (14336, 4096)]


def layers_model(arguments: argparse.Namespace, rows: int, dtype: type) -> onnx.ModelProto:
    rng, code = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    bits, group = arguments.bits, arguments.group
    nodes, weights, inputs, outputs = [], [], [], []
    for i, (k, n) in enumerate(LAYERS):
        groups = k // group
        held = {
            f"codes{i}": rng.integers(0, 256, (n, groups, group * bits // 8), np.uint8),
            f"scales{i}": (rng.uniform(1, 3, (n, groups)) / 2**bits / k**0.5).astype(dtype),
        }
        if arguments.zeros:
            held[f"zeros{i}"] = rng.integers(0, 256, (n, groups * bits // 8), np.uint8)
        sizes = {"K": k, "N": n, "bits": bits, "block_size": group}
        operands = [f"x{i}", *held]
        nodes.append(
            helper.make_node("MatMulNBits", operands, [f"y{i}"], f"{k}x{n}", None, "com.microsoft", **sizes)
        )
        weights += [numpy_helper.from_array(value, name) for name, value in held.items()]
        inputs.append(helper.make_tensor_value_info(f"x{i}", code, [rows, k]))
        outputs.append(helper.make_tensor_value_info(f"y{i}", code, [rows, n]))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "layers", inputs, outputs, weights), opset_imports=opsets
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--bits", type=int, default=4, choices=(4, 8))
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--zeros", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32, 1024])
    arguments = parser.parse_args()
    dtype = np.float32 if arguments.target == "cpu" else np.float16
    rng = np.random.default_rng(1)
    for rows in arguments.rows:
        program = ingot.compile(layers_model(arguments, rows, dtype), arguments.target)
        feed = {f"x{i}": rng.standard_normal((rows, k)).astype(dtype) for i, (k, _) in enumerate(LAYERS)}
        for step in program.profile(feed):
            times = f"{1e3 * step.milliseconds:9.1f} us, floor {1e3 * step.floor_milliseconds:8.1f}"
            print(f"{rows:5} rows {step.name:11} {times}  {step.kernel}", flush=True)


if __name__ == "__main__":
    main()

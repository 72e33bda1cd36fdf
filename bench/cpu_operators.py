"""Times single operators on the CPU beside ONNX Runtime, on the same number of threads.

Each time is the least of many runs, taken in turns. Exits with 1 if the two disagree.
"""

import argparse
import os
import statistics
import sys
import timeit
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

import ingot
from metrics import relative_error

Shapes = dict[str, tuple[int, ...]]

ERROR_LIMIT = 1e-5
IMAGE: Shapes = {"x": (1, 64, 128, 128)}
TOKENS: Shapes = {"x": (512, 768)}
LOGITS: Shapes = {"x": (32, 32000)}


def integers(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints = {list(values)}>()\n"


def resize(mode: str, scale: float) -> str:
    return f's = Constant<value_floats = [1.0, 1.0, {scale}, {scale}]>() y = Resize<mode = "{mode}">(x, , s)'


def pad(mode: str) -> str:
    return integers("p", 0, 0, 2, 2, 0, 0, 2, 2) + f'y = Pad<mode = "{mode}">(x, p)'


def convolution(groups: int) -> str:
    return f"y = Conv<group = {groups}, pads = [1, 1, 1, 1]>(x, w)"


# Each case has its nodes, and the shapes of their operands. Those other than x and z are constants.
CASES: dict[str, tuple[str, Shapes]] = {
    "add": ("y = Add(x, z)", TOKENS | {"z": (512, 768)}),
    "gelu": ("y = Gelu(x)", TOKENS),
    "sin": ("y = Sin(x)", TOKENS),
    "power": ("a = Abs(x) y = Pow(a, z)", TOKENS | {"z": (512, 768)}),
    "where": ("c = Less(x, z) y = Where(c, x, z)", TOKENS | {"z": (512, 768)}),
    "to_half": ("y = Cast<to = 10>(x)", TOKENS),
    "softmax": ("y = Softmax(x)", {"x": (12, 256, 256)}),
    "softmax_long": ("y = Softmax(x)", LOGITS),
    "softmax_channels": ("y = Softmax<axis = 1>(x)", IMAGE),
    "layer_norm": ("y = LayerNormalization(x, w, b)", TOKENS | {"w": (768,), "b": (768,)}),
    "instance_norm": ("y = InstanceNormalization(x, w, b)", IMAGE | {"w": (64,), "b": (64,)}),
    "mean": ("y = GlobalAveragePool(x)", IMAGE),
    "arg_max": ("y = ArgMax<axis = 1>(x)", LOGITS),
    "arg_max_channels": ("y = ArgMax<axis = 1>(x)", IMAGE),
    "top_k": (integers("k", 50) + "y, i = TopK(x, k)", LOGITS),
    "sort": (integers("k", 768) + "y, i = TopK(x, k)", TOKENS),
    "running_sum": ("a = Constant<value_int = 1>() y = CumSum(x, a)", TOKENS),
    "transpose": ("y = Transpose<perm = [0, 2, 3, 1]>(x)", IMAGE),
    "concat": ("y = Concat<axis = 1>(x, z)", TOKENS | {"z": (512, 768)}),
    "pad": (pad("constant"), IMAGE),
    "pad_reflect": (pad("reflect"), IMAGE),
    "resize_nearest": (resize("nearest", 2.0), IMAGE),
    "resize_linear": (resize("linear", 2.0), IMAGE),
    "resize_cubic": (resize("cubic", 0.75), IMAGE),
    "grid_sample": ("y = GridSample(x, z)", IMAGE | {"z": (1, 128, 128, 2)}),
    "max_pool": ("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)", IMAGE),
    "depthwise": (convolution(64), IMAGE | {"w": (64, 1, 3, 3)}),
    "grouped": (convolution(16), IMAGE | {"w": (64, 4, 3, 3)}),
}


def build(name: str) -> tuple[bytes, dict[str, NDArray[Any]]]:
    nodes, shapes = CASES[name]
    random = np.random.default_rng(0)
    arrays = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    inputs = {key: arrays.pop(key) for key in shapes if key in ("x", "z")}
    declared = ", ".join(f"float{list(array.shape)} {key}" for key, array in inputs.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g({declared}) => () {{{nodes}}}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in arrays.items())
    model.graph.output.add().name = "y"
    return onnx.shape_inference.infer_shapes(model).SerializeToString(), inputs


def measure(name: str, threads: int) -> tuple[float, float, float]:
    """Ingot's milliseconds, ONNX Runtime's, and the difference between their results."""
    model, inputs = build(name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would take the processors from Ingot's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    ours = partial(ingot.compile(model, target="cpu", threads=threads).run, inputs)
    theirs = partial(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run, None, inputs)
    turns = [[min(timeit.repeat(run, repeat=20, number=1)) for run in (ours, theirs)] for _ in range(5)]
    our_ms, their_ms = 1e3 * np.min(turns, axis=0)
    return our_ms, their_ms, relative_error(ours().values(), theirs()[0].ravel())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}: choose from {', '.join(CASES)}")
    print(f"{ingot.describe_target('cpu')}, threads: {arguments.threads}")
    print(f"{'ms':18}{'Ingot':>9}{'ORT':>9}{'ratio':>8}{'error':>10}")
    ratios, agree = [], True
    for name in arguments.names or CASES:
        ours, theirs, error = measure(name, arguments.threads)
        ratios.append(theirs / ours)
        agree &= error <= ERROR_LIMIT
        print(f"{name:18}{ours:9.3f}{theirs:9.3f}{ratios[-1]:8.2f}{error:10.1e}", flush=True)
    print(f"ONNX Runtime takes {statistics.geometric_mean(ratios):.2f} times as long (geometric mean)")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

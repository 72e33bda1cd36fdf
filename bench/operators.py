"""Times the matrix kernels alone, each in a model of one operator, and checks a sample of each result.

python bench/operators.py --kernels portable
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper

import ingot

Array = NDArray[Any]
SAMPLE = slice(None, None, 257)
ERROR_LIMIT = 2e-3


@dataclass
class Case:
    nodes: list[onnx.NodeProto]
    inputs: dict[str, Array]
    output_type: DTypeLike
    sample: tuple[Any, ...]
    expected: Array
    """The output's elements at `sample`."""
    constants: dict[str, Array] = field(default_factory=dict)
    precision: str = "fp32"


def noise(dtype: DTypeLike, *shape: int, deviation: float = 1) -> Array:
    """Normal values, which repeat with a long prime period so that a gigabyte of them is quick to make."""
    period = np.random.default_rng((*shape, int(deviation))).standard_normal(1_000_003) * deviation
    return np.resize(period.clip(-127, 127).astype(dtype), shape)


def product(dtype: DTypeLike, m: int, n: int, k: int, precision: str = "fp32") -> Case:
    """Both operands have k fastest, as a linear layer's do."""
    is_integer = np.issubdtype(dtype, np.integer)
    a, b = (
        noise(dtype, m, k, deviation=40 if is_integer else 1),
        noise(dtype, n, k, deviation=30 if is_integer else 2),
    )
    nodes = [
        helper.make_node("Transpose", ["b"], ["bt"]),
        helper.make_node("MatMulInteger" if is_integer else "MatMul", ["a", "bt"], ["y"]),
    ]
    expected = a[SAMPLE].astype(np.float64) @ b[SAMPLE].astype(np.float64).T
    return Case(
        nodes,
        {"a": a, "b": b},
        np.int32 if is_integer else dtype,
        (SAMPLE, SAMPLE),
        expected,
        precision=precision,
    )


def attention(heads: int, key_heads: int, queries: int, keys: int, depth: int) -> Case:
    q = noise(np.float16, 1, heads, queries, depth, deviation=3)
    k, v = (noise(np.float16, 1, key_heads, keys, depth, deviation=deviation) for deviation in (1, 2))
    scores = q[0, -1, SAMPLE].astype(np.float64) @ k[0, -1].astype(np.float64).T / np.sqrt(depth)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ v[0, -1].astype(np.float64)
    nodes = [helper.make_node("Attention", ["q", "k", "v"], ["y"])]
    return Case(nodes, {"q": q, "k": k, "v": v}, np.float16, (0, -1, SAMPLE), expected)


def depthwise(batch: int, side: int, channels: int) -> Case:
    x, w = noise(np.float16, batch, side, side, channels), noise(np.float16, channels, 1, 3, 3)
    nodes = [
        helper.make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["first", "w"], ["result"], group=channels, pads=[1, 1, 1, 1]),
        helper.make_node("Transpose", ["result"], ["y"], perm=[0, 2, 3, 1]),
    ]
    expected = np.einsum("hwc,chw->c", x[-1, :3, :3].astype(np.float64), w[:, 0].astype(np.float64))
    return Case(nodes, {"x": x}, np.float16, (-1, 1, 1), expected, {"w": w})


def copy(count: int) -> Case:
    """Negated, since a plain copy is a transfer and has no step to time."""
    x = noise(np.float32, count)
    return Case([helper.make_node("Neg", ["x"], ["y"])], {"x": x}, np.float32, (SAMPLE,), -x[SAMPLE])


CASES: dict[str, Callable[[], Case]] = {
    "matmul_fp16": lambda: product(np.float16, 4096, 4096, 4096),
    "matmul_int8": lambda: product(np.int8, 4096, 4096, 4096),
    "matmul_tf32": lambda: product(np.float32, 4096, 4096, 4096, "tf32"),
    "matmul_fp32": lambda: product(np.float32, 4096, 4096, 4096),
    "attention": lambda: attention(16, 16, 3600, 3600, 128),
    "decoding": lambda: attention(32, 8, 1, 32768, 128),
    "depthwise": lambda: depthwise(64, 56, 128),
    "matrix_vector": lambda: product(np.float16, 1, 32768, 16384),
    "copy": lambda: copy(1 << 27),
}


def to_model(case: Case) -> bytes:
    def declare(name: str, dtype: DTypeLike, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    inputs = [declare(name, array.dtype, array.shape) for name, array in case.inputs.items()]
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in case.constants.items()]
    graph = helper.make_graph(case.nodes, "case", inputs, [declare("y", case.output_type, None)], constants)
    model: bytes = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]).SerializeToString()
    return model


def measure(name: str, options: dict[str, Any]) -> bool:
    """Prints a row, and returns whether the result is right."""
    case = CASES[name]()
    program = ingot.compile(to_model(case), precision=case.precision, **options)
    inputs = {key: ingot.to_device(array, options["target"]) for key, array in case.inputs.items()}
    actual = np.asarray(program.run(inputs)["y"].to_host())[case.sample]
    error = float(np.linalg.norm(actual - case.expected) / np.linalg.norm(case.expected))
    steps = program.profile(inputs)
    ms = sum(step.milliseconds for step in steps)
    main = max(steps, key=lambda step: step.milliseconds)
    rates = f"{main.flops / ms / 1e9:8.1f} {main.bytes / ms / 1e9:6.2f}"
    print(f"{name:14} {ms:8.4f} {rates} {error:8.1e}  {main.kernel}", flush=True)
    return error <= ERROR_LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--kernels", help="families with commas (default: all)")
    parser.add_argument("--tune", default="quick")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}: choose from {', '.join(CASES)}")
    kernels = arguments.kernels.split(",") if arguments.kernels else None
    options = {"target": arguments.target, "tune": arguments.tune, "kernels": kernels}
    print(ingot.describe_target(arguments.target))
    print(f"{'':14} {'ms':>8} {'TFLOP/s':>8} {'TB/s':>6} {'error':>8}  kernel")
    wrong = [name for name in arguments.names or CASES if not measure(name, options)]
    if wrong:
        print(f"the error is over {ERROR_LIMIT:g} in {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ingot.Error as error:
        sys.exit(f"operators.py: {error}")

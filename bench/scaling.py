"""Shows how reading and compiling scale: in time with the nodes of a graph, and in memory with its weights.

python bench/scaling.py [--target cpu] [--nodes 10000] [--gigabytes 8] [--folder FOR_THE_WEIGHTS]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import ingot


def model_of(
    nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], shape: list[int]
) -> onnx.ModelProto:
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("x0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "scaling", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def deep_network(node_count: int) -> bytes:
    """Residual layers of ten nodes, with shape arithmetic and an activation as exporters write them."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for layer in range(node_count // 10):
        for name, shape in (("w", (8, 8)), ("b", (8,))):
            weights.append(
                numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), f"{name}{layer}")
            )
        for operator, inputs, output in (
            ("Shape", "x", "size"),
            ("LayerNormalization", "x b", "normal"),
            ("Flatten", "normal", "rows"),
            ("MatMul", "rows w", "product"),
            ("Add", "product b", "biased"),
            ("Sigmoid", "biased", "gate"),
            ("Mul", "biased gate", "active"),
            ("Reshape", "active size", "shaped"),
            ("Add", "x shaped", "sum"),
        ):
            nodes.append(
                helper.make_node(
                    operator, [f"{name}{layer}" for name in inputs.split()], [f"{output}{layer}"]
                )
            )
        nodes.append(helper.make_node("Tanh", [f"sum{layer}"], [f"x{layer + 1}"]))
    return bytes(model_of(nodes, weights, [4, 8]).SerializeToString())


def seconds_to_compile(node_count: int, target: str) -> float:
    """Processor time, which other work on the machine disturbs less than it does the clock."""
    contents = deep_network(node_count)
    start = time.process_time()
    program = ingot.compile(contents, target, tune="none", threads=1)
    program.warmup()
    return time.process_time() - start


def write_heavy_network(folder: Path, gigabytes: float) -> int:
    """A chain of matrix products, whose weights are external. Returns their size in bytes."""
    width = 4096
    matrix = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5)
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(max(1, round(gigabytes * 2**30 / matrix.nbytes))):
            tensor = TensorProto(
                name=f"w{layer}",
                dims=matrix.shape,
                data_type=TensorProto.FLOAT,
                data_location=TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"x{layer + 1}"]))
            matrix.tofile(file)
    (folder / "model.onnx").write_bytes(model_of(nodes, weights, [1, width]).SerializeToString())
    return (folder / "weights.bin").stat().st_size


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report_memory(folder: Path, gigabytes: float, target: str) -> None:
    size = write_heavy_network(folder, gigabytes)
    before = peak_bytes()
    print(f"{size / 2**30:.1f} GiB of external weights; the peak is {before / size:.3f} times that so far")
    model = ingot.read_onnx(folder / "model.onnx")
    print(f"  once read:     {peak_bytes() / size:.3f} times")
    del model
    ingot.compile(folder / "model.onnx", target, tune="none").warmup()
    print(f"  once compiled: {peak_bytes() / size:.3f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument(
        "--nodes", type=int, default=10_000, help="compared with ten times as many; 0 skips it"
    )
    parser.add_argument("--gigabytes", type=float, default=8, help="0 skips it")
    parser.add_argument("--folder", type=Path, help="where the weights are written for a while")
    arguments = parser.parse_args()
    # Memory comes first, as a process's peak never falls.
    if arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            report_memory(Path(folder), arguments.gigabytes, arguments.target)
    if arguments.nodes:
        seconds_to_compile(100, arguments.target)
        small, large = (seconds_to_compile(arguments.nodes * times, arguments.target) for times in (1, 10))
        print(
            f"{arguments.nodes} nodes: {small:.2f} s; ten times as many: {large:.2f} s, "
            f"or {large / small:.1f} times as long"
        )


if __name__ == "__main__":
    main()

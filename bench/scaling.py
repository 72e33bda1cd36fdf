"""Shows how the memory for reading and compiling a model scales with its weights.

python bench/scaling.py [--target cpu] [--gigabytes 8] [--folder FOR_THE_WEIGHTS]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import ingot


def model_of(
    nodes: list[onnx.NodeProto], weights: list[onnx.TensorProto], shape: list[int]
) -> onnx.ModelProto:
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("x0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "scaling", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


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
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--folder", type=Path, help="where the weights are written for a while")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        report_memory(Path(folder), arguments.gigabytes, arguments.target)


if __name__ == "__main__":
    main()

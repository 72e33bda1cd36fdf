"""Shows how compile time grows with the nodes of a graph. The weights are tiny, so that only nodes count.

python bench/compile_time.py [GRAPH...] [--nodes 2000] [--targets cpu,cuda:sm_90] [--precisions fp32,fp16]
"""

import argparse
import math
import statistics
import time
from dataclasses import dataclass, field

import numpy as np
import onnx

import ingot

MOST_RATIO = 12


@dataclass
class Family:
    """A layer in ONNX's text form, with # for its number. It reads x# and gives `next`."""

    shape: tuple[int, ...]
    layer: str
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    constants: str = ""
    symbols: tuple[str, ...] = ()  # For the input's first axes.
    is_wide: bool = False  # Whether each layer reads the input instead.
    ending: str = "last"  # Or what becomes of every layer's result: "Concat<axis = 1>", "Sum" or "outputs".


BRANCH = "p# = MatMul(x#, w#) q# = Add(p#, b#) next = Tanh(q#)"
DENSE = {"w": (8, 8), "b": (8,)}

FAMILIES = {
    "pointwise": Family((4, 8), "p# = Mul(x#, a#) q# = Add(p#, b#) next = Tanh(q#)", {"a": (8,), "b": (8,)}),
    "mlp": Family((4, 8), "p# = MatMul(x#, w#) q# = Add(p#, b#) next = Relu(q#)", DENSE),
    "resnet": Family(
        (1, 8, 8, 8),
        """c# = Conv<pads = [1, 1, 1, 1]>(x#, w#) n# = BatchNormalization(c#, g#, b#, b#, g#) r# = Relu(n#)
        d# = Conv(r#, v#) m# = BatchNormalization(d#, g#, b#, b#, g#) s# = Add(m#, x#) next = Relu(s#)""",
        {"w": (8, 8, 3, 3), "v": (8, 8, 1, 1), "g": (8,), "b": (8,)},
    ),
    "transformer": Family(
        (2, 16, 32),
        """n# = LayerNormalization(x#, g#, b#) size# = Shape(n#) lead# = Slice(size#, zero, two)
        split# = Concat<axis = 0>(lead#, heads) q# = MatMul(n#, wq#) k# = MatMul(n#, wk#) v# = MatMul(n#, wv#)
        qh# = Reshape(q#, split#) kh# = Reshape(k#, split#) vh# = Reshape(v#, split#)
        qt# = Transpose<perm = [0, 2, 1, 3]>(qh#) kt# = Transpose<perm = [0, 2, 3, 1]>(kh#)
        vt# = Transpose<perm = [0, 2, 1, 3]>(vh#) s# = MatMul(qt#, kt#) t# = Mul(s#, scale) p# = Softmax(t#)
        a# = MatMul(p#, vt#) at# = Transpose<perm = [0, 2, 1, 3]>(a#) am# = Reshape(at#, size#)
        o# = MatMul(am#, wo#) r# = Add(o#, x#) m# = LayerNormalization(r#, g#, b#) u# = MatMul(m#, wu#)
        e# = Sigmoid(u#) f# = Mul(u#, e#) d# = MatMul(f#, wd#) next = Add(d#, r#)""",
        {"g": (32,), "b": (32,)} | {f"w{role}": (32, 32) for role in "qkvoud"},
        "int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2, 16}, float scale = {0.25}",
        ("batch", "tokens"),
    ),
    "qdq": Family(
        (4, 16),
        """q# = QuantizeLinear(x#, scale, zero) d# = DequantizeLinear(q#, scale, zero)
        k# = QuantizeLinear(w#, scale, zero) v# = DequantizeLinear(k#, scale, zero)
        p# = MatMul(d#, v#) s# = Add(p#, b#) next = Relu(s#)""",
        {"w": (16, 16), "b": (16,)},
        "float scale = {0.02}, int8 zero = {0}",
    ),
    "concat": Family((4, 8), BRANCH, DENSE, is_wide=True, ending="Concat<axis = 1>"),
    "outputs": Family((4, 8), BRANCH, DENSE, is_wide=True, ending="outputs"),
    "skips": Family((4, 8), "next = MatMul(x#, w#)", {"w": (8, 8)}, ending="Sum"),
    "growing": Family(
        (4, 8),
        "p# = Pad(x#, pads) next = MatMul(p#, w#)",
        {"w": (8, 8)},
        "int64[4] pads = {1, 0, 0, 0}",
        ("rows",),
    ),
    "views": Family(
        (4, 4),
        "t# = Transpose(x#) next = Slice(t#, back, past, zero, back)",
        constants="int64[1] back = {-1}, int64[1] past = {-100}, int64[1] zero = {0}",
    ),
}


def model_of(family: Family, nodes: int) -> bytes:
    layers = range(nodes // family.layer.count("("))
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(header + graph_text(family, layers))
    rng = np.random.default_rng(0)
    for layer in layers:
        for name, shape in family.weights.items():
            drawn = rng.uniform(0.5, 1, shape) if name == "g" else rng.normal(size=shape)
            weight = drawn.astype(np.float32) / np.float32(math.prod(shape[1:]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{layer}"))
    return bytes(model.SerializeToString())


def graph_text(family: Family, layers: range) -> str:
    layer = family.layer.replace("x#", "x0") if family.is_wide else family.layer
    lines = [layer.replace("next", f"x{i + 1}").replace("#", str(i)) for i in layers]
    results = [f"x{i + 1}" for i in layers]
    if family.ending not in ("last", "outputs"):
        # The last comes first, so that all are live at once.
        lines.append(f"y = {family.ending}({', '.join(reversed(results))})")
        results.append("y")
    outputs = ", ".join(f"float[] {name}" for name in results[0 if family.ending == "outputs" else -1 :])
    constants = f"<{family.constants}>" if family.constants else ""
    shape = ", ".join([*family.symbols, *map(str, family.shape[len(family.symbols) :])])
    return f"deep (float[{shape}] x0) => ({outputs}) {constants} {{ {' '.join(lines)} }}"


def seconds_to_compile(
    model: bytes, shape: tuple[int, ...], target: str, precision: str, runs: bool
) -> float:
    """Processor time, which other work on the machine disturbs less than it does the clock."""
    start = time.process_time()
    program = ingot.compile(model, target, precision=precision, tune="none", threads=1)
    program.warmup({"x0": shape})
    if runs:
        program.run({"x0": np.ones(shape, np.float32)})
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--nodes", type=int, default=2000, help="compared with ten times as many")
    parser.add_argument("--targets", default="cpu,cuda:sm_90")
    parser.add_argument("--precisions", default="fp32,fp16")
    parser.add_argument("--rounds", type=int, default=2, help="each size counts with its quickest")
    arguments = parser.parse_args()
    if unknown := set(arguments.graphs) - set(FAMILIES):
        parser.error(f"there is no graph called {min(unknown)}")
    print(f"| Graph | Target | Precision | {arguments.nodes} nodes, s | Ten times as many, s | Ratio |")
    ratios = []
    for name in arguments.graphs or FAMILIES:
        family = FAMILIES[name]
        models = [model_of(family, arguments.nodes * times) for times in (1, 10)]
        for target in arguments.targets.split(","):
            for precision in arguments.precisions.split(","):
                # Memory is planned by the first request. In fp16 that might overflow, and compile again.
                runs = (target, precision) == ("cpu", "fp32")
                # The first round fills the kernel cache.
                rounds = [
                    [seconds_to_compile(model, family.shape, target, precision, runs) for model in models]
                    for _ in range(arguments.rounds)
                ]
                small, large = map(min, zip(*rounds, strict=True))
                ratios.append(large / small)
                row = f"{name} | {target} | {precision} | {small:.2f} | {large:.2f} | {large / small:.1f}"
                print(f"| {row} |", flush=True)
    over = sum(ratio > MOST_RATIO for ratio in ratios)
    print(
        f"median {statistics.median(ratios):.1f}, worst {max(ratios):.1f}, "
        f"{over} of {len(ratios)} over {MOST_RATIO}"
    )


if __name__ == "__main__":
    main()

"""Models of one node, run at several sizes beside an independent implementation."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ingot
from small_models import onnxruntime_outputs

# A batch and a length, which reach a program's later plans as well as its first.
SIZES = ((2, 7), (3, 10), (1, 6), (4, 9))


@dataclass
class Fixed:
    """An input that the model holds as an initializer."""

    value: object


class Draw:
    """Seeded arrays. `weights` gives the same ones at every size."""

    def __init__(self, batch, length):
        self.n, self.m = batch, length
        self.rng = np.random.default_rng([batch, length])

    def floats(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def between(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, low, end, *shape, dtype=np.int64):
        return self.rng.integers(low, end, shape).astype(dtype)

    def bytes(self, *shape, dtype=np.uint8):
        return self.integers(0, 256, *shape, dtype=dtype)


def weights(*shape, scale=0.5):
    return Fixed(Draw(*(1, *shape)[-2:]).floats(*shape) * np.float32(scale))


def reals(*values):
    return Fixed(np.array(values, np.float32))


def real(value):
    return Fixed(np.float32(value))


class Node:
    """`inputs(draw)` gives arrays, Fixed values, and None for what is left out."""

    def __init__(
        self, operator, inputs, *, outputs=1, opset=22, atol=2e-5, oracle="onnxruntime", **attributes
    ):
        self.domain, _, self.name = operator.rpartition(".")
        self.inputs, self.outputs, self.opset = inputs, outputs, opset
        self.atol, self.oracle, self.attributes = atol, oracle, attributes

    def __repr__(self):
        return self.name

    def feed(self, batch, length):
        values = enumerate(self.inputs(Draw(batch, length)))
        return {f"x{i}": np.asarray(x) for i, x in values if x is not None and not isinstance(x, Fixed)}

    def model(self):
        """An axis is symbolic if its size varies."""
        values, feeds = self.inputs(Draw(*SIZES[0])), [self.feed(*size) for size in SIZES]
        declared = []
        for name, x in feeds[0].items():
            sizes = zip(*(feed[name].shape for feed in feeds), strict=True)
            shape = [
                axis[0] if len(set(axis)) == 1 else "_".join(map(str, ("size", *axis))) for axis in sizes
            ]
            declared.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
            )
        chosen = range(self.outputs) if isinstance(self.outputs, int) else self.outputs
        outputs = [f"y{i}" if i in chosen else "" for i in range(max(chosen) + 1)]
        names = ["" if x is None else f"x{i}" for i, x in enumerate(values)]
        graph = helper.make_graph(
            [helper.make_node(self.name, names, outputs, "tested", domain=self.domain, **self.attributes)],
            "g",
            declared,
            [helper.make_empty_tensor_value_info(name) for name in outputs if name],
            [
                numpy_helper.from_array(np.asarray(x.value), f"x{i}")
                for i, x in enumerate(values)
                if isinstance(x, Fixed)
            ],
        )
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(name, 1) for name in ("com.microsoft", "trt")),
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def expected(self, model, feed):
        if callable(self.oracle):
            held = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
            return self.oracle(*({**held, **feed}.get(name) for name in model.graph.node[0].input))
        if self.oracle == "onnx":
            return ReferenceEvaluator(model).run(None, feed)
        return list(onnxruntime_outputs(model, feed).values())

    def check(self, target):
        """Returns the program, once it has matched at every size."""
        if self.opset > onnx.defs.onnx_opset_version():
            pytest.skip(f"onnx {onnx.__version__} has no opset {self.opset} to compare with")
        model = self.model()
        program = ingot.compile(model, target, tune="none")
        for size in SIZES:
            feed = self.feed(*size)
            for actual, expected in zip(program.run(feed).values(), self.expected(model, feed), strict=True):
                actual = np.asarray(actual.to_host())
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=1e-5, atol=self.atol)
        return program

"""Models in ONNX's text form, run beside ONNX Runtime."""

import numpy as np

import ingot
from small_models import onnxruntime_outputs, parse_model


def parse(graph, opset=18):
    return parse_model(graph, opset=opset)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for item, expected_item in zip(actual, expected, strict=True):
            assert_same(item, expected_item)
    elif expected is None:
        assert actual is None
    else:
        np.testing.assert_allclose(np.asarray(actual.to_host()), expected, rtol=1e-5, atol=1e-5, strict=True)


class Pair:
    """One model in both engines."""

    def __init__(self, graph, target, opset=18, **options):
        self.model = parse(graph, opset)
        self.program = ingot.compile(self.model, target, tune="none", **options)

    def expected(self, inputs):
        return list(onnxruntime_outputs(self.model, inputs).values())

    def check(self, **inputs):
        inputs = {name: x if isinstance(x, list) else np.asarray(x) for name, x in inputs.items()}
        assert_same(list(self.program.run(inputs).values()), self.expected(inputs))

    def stat(self, name):
        return self.program.stats()[name]

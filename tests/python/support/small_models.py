"""Models written in ONNX's text form, and what ONNX Runtime computes for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def parse_model(text, weights=None, *, opset=17):
    """A graph and any local functions, with the weights as initializers."""
    ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    imports = f'"" : {opset}' + (', "local" : 1' if "local." in text else "")
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    for name, value in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model


def identity(dtype):
    """y = x, for a matrix of any size."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(name, code, ["rows", "columns"]) for name in "xy")
    return helper.make_model(helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y]))


WEIGHTS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)


def layer():
    """y = relu(x @ WEIGHTS), for any number of rows."""
    text = """
    g (float[batch,4] x) => (float[batch,3] y) {
        [project] product = MatMul (x, w)
        [activate] y = Relu (product)
    }
    """
    return parse_model(text, {"w": WEIGHTS})


def layer_input(rows=5, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)


def assert_layer_output(y, x):
    np.testing.assert_allclose(np.asarray(y), np.maximum(np.asarray(x) @ WEIGHTS, 0), rtol=1e-5, atol=1e-5)


def onnxruntime_outputs(model, inputs):
    """By name and in order, on the CPU and without graph optimisations. The model may be a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def relative_error(got, expected):
    return np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)

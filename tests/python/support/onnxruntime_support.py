"""Sessions of ONNX Runtime that use Ingot, and models for them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses

import ingot
from small_models import (
    layer_input,
    onnxruntime_outputs,
    parse_model,
)

on_gpus = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)


def session_of(model, options, *, falls_back=False, config=None, weights=None):
    settings = onnxruntime.SessionOptions()
    for name, value in (weights or {}).items():
        settings.add_initializer(name, value)
    settings.intra_op_num_threads = 1
    for key, value in (
        {"session.disable_cpu_ep_fallback": str(int(not falls_back))} | (config or {})
    ).items():
        settings.add_session_config_entry(key, value)
    ingot.ort.add_provider(settings, options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings, enable_fallback=False)


def assert_agrees(session, model, inputs, rtol=1e-4, atol=1e-5):
    for got, (name, wanted) in zip(
        session.run(None, inputs), onnxruntime_outputs(model, inputs).items(), strict=True
    ):
        assert (np.shape(got), np.asarray(got).dtype) == (np.shape(wanted), np.asarray(wanted).dtype), name
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def with_machine_learning(text, weights=None):
    """A model that may use ai.onnx.ml, which Ingot lacks."""
    model = parse_model(text, weights)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return model


def split_model():
    text = """
    g (float[batch,4] x) => (float[batch,4] y) {
        a = Sin (x)
        b = MatMul (a, w)
        middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (b)
        side = Cos (a)
        c = MatMul (middle, w)
        y = Add (c, side)
    }
    """
    return with_machine_learning(text, {"w": layer_input(4, seed=3)})


SPLIT_CASES = {
    "a sequence across the gap": """
        g (float[batch,4] x) => (float[batch,4] y, seq(float[batch,4]) all) {
            a = Sin (x)
            first = SequenceConstruct (a)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (a)
            all = SequenceInsert (first, middle)
            y = Cos (middle)
        }""",
    "inside a loop": """
        g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {3}, float k = {0.5}> {
            a = Sin (x)
            y = Loop (turns, "", a) <body = body (int64 i, bool go, float[?,4] v)
                                                => (bool on, float[?,4] next) {
                on = Identity (go)
                b = Mul (v, k)
                c = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (b)
                next = Add (c, a)
            }>
        }""",
    "strings": """
        g (float[batch,4] x) => (float[batch,4] y) {
            a = Floor (x)
            words = Cast <to = 8> (a)
            b = Cast <to = 1> (words)
            y = Add (b, x)
        }""",
}


def place_of(gpu):
    return {"device_type": "gpu", "device_id": 0, "vendor_id": 0x10DE if gpu == "cuda" else 0xFFFF}


def device_of(gpu):
    """For the calls behind those of IOBinding, which take no vendor."""
    kind = statuses.OrtDevice
    return kind(kind.gpu(), kind.default_memory(), place_of(gpu)["vendor_id"], 0)


def product():
    text = (
        "g (float[batch,4] x) => (float[batch,4] y) <float[1] b = {1}> { p = MatMul (x, w) y = Sub (p, b) }"
    )
    return parse_model(text, {"w": layer_input(4, seed=3)})

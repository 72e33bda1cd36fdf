"""The provider's options, calibration tables and errors."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses

import ingot
from onnxruntime_support import session_of
from small_models import (
    layer,
    onnxruntime_outputs,
    parse_model,
    relative_error,
)


def convolutions():
    random = np.random.default_rng(0)
    text = """g (float[1,8,6,6] x) => (float[1,8,2,2] y) {
        a = Conv (x, w)
        b = Relu (a)
        y = Conv (b, w)
    }"""
    x = random.normal(size=(1, 8, 6, 6)).astype(np.float32)
    return parse_model(text, {"w": random.normal(0, 0.2, (8, 8, 3, 3)).astype(np.float32)}), x


def write_table(kind, ranges, folder):
    if kind == "tensorrt":
        lines = [f"{name}: {np.float32(most / 127).view(np.uint32):08x}" for name, most in ranges.items()]
        (folder / "table").write_text("TRT-8601-EntropyCalibration2\r" + "\r\n".join(lines) + "\n")
        return "table"
    from onnxruntime.quantization import calibrate, write_calibration_table

    data = {name: (np.float32([-most]), np.float32([most])) for name, most in ranges.items()}
    write_calibration_table(calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, data), str(folder))
    return "calibration.flatbuffers"


@pytest.mark.parametrize(
    ("kind", "precision", "bound"), [("flatbuffers", "int8", 0.03), ("tensorrt", "fp8", 0.1)]
)
def test_calibration_tables(kind, precision, bound, tmp_path, monkeypatch):
    model, x = convolutions()
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_PATH", str(tmp_path))

    def error(ranges):
        table = write_table(kind, ranges, tmp_path)
        options = {
            "target": "cpu",
            f"migraphx_{precision}_enable": True,
            "migraphx_int8_calibration_table_name": table,
        }
        return relative_error(session_of(model, options).run(None, {"x": x})[0], expected)

    assert 1e-3 < error({"x": 4, "b": 6}) < bound
    assert error({"x": 4, "b": 0.5}) > 0.3


def test_variables_override_migraphxs_keys_but_not_ingots(monkeypatch):
    model, x = convolutions()
    expected = onnxruntime_outputs(model, {"x": x})["y"]

    def is_narrow(**options):
        return (
            relative_error(session_of(model, {"target": "cpu"} | options).run(None, {"x": x})[0], expected)
            > 1e-5
        )

    assert is_narrow(migraphx_bf16_enable=True)
    monkeypatch.setenv("ORT_MIGRAPHX_BF16_ENABLE", "1")
    assert is_narrow(migraphx_bf16_enable=False)
    assert not is_narrow(precision="fp32")


def test_other_migraphx_keys_are_ignored_with_a_warning(capfd):
    session_of(layer(), {"target": "cpu", "migraphx_mem_limit": 1 << 30})
    assert capfd.readouterr().err.count("migraphx_mem_limit means nothing to Ingot") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp61": 1}, "no option 'fp61'.*precision.*fp16_enable"),
        ({"migraphx_fp16_enable": "maybe"}, "migraphx_fp16_enable is 'maybe'"),
        ({"fp16_enable": 1, "bf16_enable": 1}, "both on"),
        ({"batch_buckets": [1, "x"]}, "batch_buckets has 'x'"),
        ({"target": "abacus"}, "abacus"),
        ({"precision": "int8", "calibration_table": __file__}, "damaged"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ingot.OptionError, match=message):
        ingot.ort.add_provider(onnxruntime.SessionOptions(), options)


def test_errors_become_statuses(target):
    model = parse_model("g (float[n] x, int64[1] i) => (float[1] y) { [pick] y = Gather (x, i) }")
    session, x = session_of(model, {"target": target, "shapes": {"n": 3}}), np.arange(3, dtype=np.float32)
    with pytest.raises(statuses.InvalidArgument, match=r"Ingot.*pick"):
        session.run(None, {"x": x, "i": np.array([3])})
    with pytest.raises(statuses.InvalidArgument, match="size 2, not 3"):
        session.run(None, {"x": x[:2], "i": np.array([0])})
    assert session.run(None, {"x": x, "i": np.array([2])})[0] == 2
    with pytest.raises(
        (statuses.InvalidArgument, statuses.Fail), match=r"needs calibration.*calibration_table"
    ):
        session_of(convolutions()[0], {"target": target, "precision": "int8"})

"""The ONNX standard's own test suites, through ingot.onnx_backend."""

import collections
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from packaging.version import Version

import ingot
from ingot import onnx_backend
from onnx_cases import load_cases

CASES = load_cases()
GROUPS = collections.defaultdict(list)
for case in CASES:
    if case.in_scope:
        GROUPS[case.group].append(case)

# These must still run, and give the right types and shapes. docs/reference/operators.md lists them too.
KNOWN_MISMATCHES = {
    "test_bernoulli.*|test_training_dropout(_default)?(_mask)?": "expects the draws of NumPy's generator",
    "test_dft_inverse(_opset19)?": "expects NumPy's rounding error of 1.9e-7 where the answer is zero",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts as padding the taps that ceil_mode adds beyond it, which ONNX Runtime does not"
    ),
    "test_attention_4d_causal_fp16_expanded": "two values are off by two float16 steps without fusion",
    "test_attention_4d_causal_fp16": "on a GPU, whose weights are float16, one value is off by two steps",
}
if Version(onnx.__version__) < Version("1.24"):
    KNOWN_MISMATCHES |= dict.fromkeys(
        [
            "test_maxunpool_export_with_output_shape",
            "test_resize_downsample_scales_(cubic|linear)_align_corners",
        ],
        "expects values that onnx 1.24 corrects",
    )

# The simulator builds each kernel with the host compiler, which is too slow for more.
SIMULATED = {
    "test_add_bcast",
    "test_argmax_keepdims_random",
    "test_gather_elements_negative_indices",
    "test_gru_defaults",
    "test_nonzero_example",
    "test_resize_upsample_scales_linear",
}


def is_known_mismatch(case):
    return any(re.fullmatch(pattern, case.name) for pattern in KNOWN_MISMATCHES)


def as_published(case, inputs, outputs):
    """onnx computes these cases with ml_dtypes, which from 0.7 gives zero for a float beyond a few bits.

    The files that onnx has published wrap there, as earlier ml_dtypes and ONNX Runtime do.
    """
    if not re.fullmatch("test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?", case.name):
        return outputs
    limits = ml_dtypes.iinfo(outputs[0].dtype)
    wrapped = (inputs[0].astype(np.int64) - limits.min) % 2**limits.bits + limits.min
    return [wrapped.astype(limits.dtype)]


def assert_matches(case, actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for item, expected_item in zip(actual, expected, strict=True):
            assert_matches(case, item, expected_item)
        return
    if expected is None:
        assert actual is None
        return
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if is_known_mismatch(case):
        return
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    # As ONNX's runner does, allow bfloat16 two of its steps.
    rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def check_all(cases, target):
    failures = []
    for case in cases:
        try:
            model = onnx_backend.prepare(onnx.load_from_string(case.model), target=target, tune="none")
            for inputs, outputs in case.data_sets:
                assert_matches(case, list(model.run(inputs)), as_published(case, inputs, outputs))
        except (AssertionError, ingot.Error) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("group", sorted(GROUPS))
def test_every_case_in_scope(group, target):
    check_all(GROUPS[group], target)


@pytest.mark.parametrize("target", ["sim"], indirect=True)
@pytest.mark.parametrize("name", sorted(SIMULATED))
def test_a_sample_on_the_simulator(name, target):
    (case,) = (case for case in CASES if case.name == name)
    check_all([case], target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sim"], indirect=True)
@pytest.mark.parametrize("group", sorted(GROUPS))
def test_each_operator_on_the_simulator(group, target):
    check_all(GROUPS[group][:1], target)


def test_known_mismatches_are_under_one_percent():
    cases = [case for case in CASES if case.in_scope and case.suite == "node"]
    assert len(cases) > 1500
    assert sum(map(is_known_mismatch, cases)) <= len(cases) / 100


def test_every_case_out_of_scope_is_refused_with_a_reason():
    refused = [case for case in CASES if not case.in_scope]
    assert refused
    for case in refused:
        with pytest.raises(ingot.UnsupportedError, match=r"string|decode images|train|machine-learning"):
            ingot.compile(case.model, "ref")


def test_every_operator_in_scope_has_a_lowering():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    missing = names - set(ingot.supported_operators())
    assert missing == {
        "ImageDecoder",
        "RegexFullMatch",
        "StringConcat",
        "StringNormalizer",
        "StringSplit",
    }


def test_the_backend_runs_one_node():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    outputs = onnx_backend.run_node(
        helper.make_node("TopK", ["x", "k"], ["best", "at"]), [x, [1]], target="ref"
    )
    assert outputs["best"].tolist() == [[2], [5]]
    assert outputs[1].tolist() == [[2], [2]]


def test_the_backend_names_a_bad_device_option_or_input_count():
    model = onnx.load_from_string(GROUPS["Abs"][0].model)
    assert not onnx_backend.supports_device("TPU")
    with pytest.raises(ingot.OptionError, match="'TPU'"):
        onnx_backend.prepare(model, "TPU")
    with pytest.raises(ingot.OptionError, match="speed"):
        onnx_backend.prepare(model, speed=11)
    with pytest.raises(ingot.InputError, match=r"\['x'\], but is given 2"):
        onnx_backend.prepare(model, target="ref").run([1.0, 2.0])

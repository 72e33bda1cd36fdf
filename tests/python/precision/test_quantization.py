"""What the quantizer makes of a model, against ONNX Runtime on the float original."""

import logging

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import ingot
from quantizable_models import (
    ERROR_LIMITS,
    by_name,
    convolutional,
    error_of,
    exported,
    images,
    matrix,
    normal,
    quantize,
    run,
    sequences,
    transformer,
)
from small_models import onnxruntime_outputs, parse_model, relative_error

NETWORKS = {"convolutional": (convolutional, images), "transformer": (transformer, sequences)}


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("network", NETWORKS)
def test_compiling_with_samples_stays_near_float(network, precision, target):
    if target == "sim" and precision == "fp8":
        pytest.skip("the simulator builds each kernel with the host compiler, and int8 takes the same path")
    build, samples = NETWORKS[network]
    inputs = samples(1, first=9)[0]
    if target == "sim":
        got = run(quantize(build(), samples(4), precision).model, inputs, target, precision=precision)
    else:
        got = run(build(), inputs, target, precision=precision, calibration=samples(4))
    assert 1e-3 < relative_error(got, onnxruntime_outputs(build(), inputs)["y"]) < ERROR_LIMITS[precision]


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("network", NETWORKS)
def test_onnxruntime_computes_the_same_from_the_export(network, precision, tmp_path):
    build, samples = NETWORKS[network]
    result = quantize(build(), samples(3), precision)
    inputs = samples(1, first=9)[0]
    theirs = onnxruntime_outputs(exported(result, tmp_path), inputs)["y"]
    # A value within rounding of a tie may take the other code.
    assert (
        relative_error(run(result.model, inputs, precision=precision), theirs) < ERROR_LIMITS[precision] / 10
    )
    assert relative_error(run(tmp_path / "quantized.onnx", inputs), theirs) < ERROR_LIMITS[precision] / 10


def test_a_convolutional_net_stores_only_eight_bits_in_shared_scales(tmp_path):
    result = quantize(convolutional(), images(3))
    graph = exported(result, tmp_path).graph
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    linked = set()
    for node in graph.node:
        if node.op_type in ("Split", "MaxPool", "Resize", "Concat") or node.name == "residual":
            for name in node.input if node.op_type == "Concat" else node.input[:1]:
                assert producers[name].op_type == "DequantizeLinear"
                linked.add(tuple(constants[parameter].item() for parameter in producers[name].input[1:]))
    layers = by_name(result)
    assert linked == {(layers["mix"].input_scales[0], layers["mix"].input_zero_points[0])}
    assert layers["inner"].input_scales == layers["mix"].input_scales
    assert (layers["depthwise"].precision, layers["head"].precision) == ("float", "int8")
    assert len(set(layers["stem"].weight_scales)) == 32


@pytest.mark.parametrize(("pads", "offset", "stored", "has_zero"), [
    (0, 0, np.uint8, True), (1, 0, np.int8, False), (1, 1, np.uint8, False)])  # fmt: skip
def test_a_zero_point_is_used_where_it_is_free(pads, offset, stored, has_zero, tmp_path):
    text = f"g (float[1,8,9,9] x) => (float[1,8,?,?] y) {{ y = Conv <pads = {[pads] * 4}> (x, w) }}"
    x = np.maximum(normal(0, 1, 8, 9, 9), -0.3) + np.float32(offset)
    graph = exported(quantize(parse_model(text, {"w": normal(1, 8, 8, 3, 3)}), [{"x": x}]), tmp_path).graph
    zero = next(numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == "x_zero")
    assert (zero.dtype, bool(zero)) == (stored, has_zero)


def test_the_smaller_of_two_added_convolutions_is_stored_in_eight_bits(tmp_path):
    text = "g (float[2,8,9,9] x) => (float[2,8,9,9] y) { a = Conv (x, u) b = Conv (x, v) y = Add (a, b) }"
    model = parse_model(text, {"u": normal(0, 8, 8, 1, 1), "v": normal(1, 8, 8, 1, 1, scale=0.1)})
    inputs = {"x": normal(2, 2, 8, 9, 9)}
    result = quantize(model, [inputs])
    assert exported(result, tmp_path).graph.node[-1].input == ["a", "b_dequantized"]
    assert error_of(result, model, inputs) < 0.02


def test_smoothing_allows_for_channels_that_were_quiet():
    def sparse(seed):
        return {"x": np.maximum(normal(seed, 64, 512) - 2.3, 0) ** 2}

    model, samples = projection(matrix(0, 512, 32)), [sparse(seed) for seed in range(4)]
    unseen = {"x": np.concatenate([sparse(seed)["x"] for seed in range(4, 16)])}
    full, plain = (error_of(quantize(model, samples, plain=plain), model, unseen) for plain in (False, True))
    assert full < plain


def chain_with_cancelling(sensitive):
    """Six layers. Before a sensitive one all channels gain a large term, which its weights cancel."""
    weights, lines = {"gain": np.float32(12), "axes": np.int64([1])}, []
    for i in range(6):
        weights[f"w{i}"] = matrix(i, 64, 64)
        source = f"x{i}"
        if i in sensitive:
            weights[f"w{i}"] -= weights[f"w{i}"].mean(0)
            lines.append(f"s{i} = ReduceSum (x{i}, axes) g{i} = Mul (s{i}, gain) u{i} = Add (x{i}, g{i})")
            source = f"u{i}"
        lines.append(f"[layer{i}] x{i + 1} = MatMul ({source}, w{i})")
    return parse_model(f"g (float[n,64] x0) => (float[n,64] y) {{ {' '.join(lines)} y = Neg (x6) }}", weights)


@pytest.mark.parametrize(("sensitive", "spared"), [((), []), ((3,), ["layer3"]), (range(6), [])])
def test_a_few_layers_stay_in_float_if_they_cause_most_of_a_large_error(sensitive, spared):
    model, samples = chain_with_cancelling(sensitive), [{"x0": normal(seed, 64, 64)} for seed in range(4)]
    result, unseen = quantize(model, samples), {"x0": normal(9, 64, 64)}
    assert [layer.name for layer in result.report if layer.precision == "float"] == spared
    if spared:
        assert "most of the error" in by_name(result)["layer3"].reason
        whole = quantize(model, samples, max_error=np.inf)
        assert {layer.precision for layer in whole.report} == {"int8"}
        assert error_of(result, model, unseen) < 0.05 < error_of(whole, model, unseen) / 4


def projection(weights, dtype="float", opset=17):
    rows, columns = weights.shape
    text = f"g ({dtype}[n,{rows}] x) => ({dtype}[n,{columns}] y) {{ [project] y = MatMul (x, w) }}"
    return parse_model(text, {"w": weights}, opset=opset)


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_weights_round_as_numpy_does(precision, largest, tmp_path):
    weights = normal(0, 70, 130) ** 5
    weights[:, 7] = 0
    result = quantize(projection(weights), [{"x": normal(1, 8, 70)}], precision)
    scales = np.float32(result.report[0].weight_scales)
    np.testing.assert_allclose(
        np.delete(scales, 7), np.delete(np.abs(weights).max(0), 7) / largest, rtol=1e-6
    )
    initializers = exported(result, tmp_path).graph.initializer
    codes = next(numpy_helper.to_array(tensor) for tensor in initializers if tensor.name == "w_quantized")
    steps = weights * (1 / scales)
    expected = np.round(steps) if precision == "int8" else steps.astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(codes.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("text", [
    "g (float[8,8,9,9] x) => (float[8,8,9,9] y) { y = Conv (x, filters) }",
    "g (float[8,8,9,9] x) => (float[8,8,9,9] y) { y = MatMul (x, columns) }",
    "g (float[8,8,9,9] x, float[8,8,9,9] z) => (float[8,8,9,9] y) { y = MatMul (x, z) }",
    "g (float[8,8,9,9] x) => (float[8,8,9,9] y) { a = Conv (x, filters) b = Conv (x, more) y = Add (a, b) }",
], ids=["convolution", "projection", "product", "sum"])  # fmt: skip
def test_tiny_operands_do_not_vanish(text, precision):
    for first, second in [(1e-25, 1), (1e-18, 1), (1, 1e-25), (1, 1e-18), (1e-14, 1e-14)]:
        weights = {
            "filters": normal(0, 8, 8, 1, 1),
            "more": normal(1, 8, 8, 1, 1),
            "columns": normal(2, 9, 9),
        }
        model = parse_model(text, {name: second * values for name, values in weights.items()})
        inputs = {"x": first * normal(3, 8, 8, 9, 9), "z": second * normal(4, 8, 8, 9, 9)}
        inputs = {declared.name: inputs[declared.name] for declared in model.graph.input}
        result = quantize(model, [inputs], precision)
        assert ("too small" in result.report[0].reason) == (first != second)
        got = run(result.model, inputs, precision=precision, keep_float=result.keep_float)
        expected = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(got / (first * second), expected / (first * second)) < ERROR_LIMITS[precision]


def test_a_layer_too_small_for_eight_bits_is_not_narrowed_to_sixteen(target):
    model, inputs = projection(1e-20 * matrix(0, 64, 32)), {"x": normal(1, 8, 64)}
    got = run(model, inputs, target, precision="int8", calibration=[inputs])
    assert relative_error(1e20 * got, inputs["x"] @ matrix(0, 64, 32)) < 1e-3


def test_the_search_clips_a_long_tail():
    x = np.random.default_rng(0).laplace(size=(40000, 16)).astype(np.float32)
    model = parse_model("g (float[n,16] x) => (float[n,n] y) { t = Transpose (x) y = MatMul (t, x) }")
    searched, plain = (
        quantize(model, [{"x": x}], plain=plain).report[0].input_scales[1] for plain in (False, True)
    )

    def squared_error(scale):
        return np.mean((np.clip(np.round(x / scale), -128, 127) * scale - x) ** 2)

    assert plain == pytest.approx(np.abs(x).max() / 127)
    assert squared_error(searched) < 0.9 * squared_error(plain)


@pytest.mark.parametrize("layer", ["MatMul (x, w)", "Gemm <alpha = 2.0, beta = 0.5, transB = 1> (x, w, b)"])
def test_bias_correction_removes_the_mean_error(layer):
    text = f"g (float[n,64] x) => (float[n,64] y) {{ y = {layer} }}"
    model = parse_model(text, {"w": matrix(0, 64, 64), "b": normal(1, 64)})
    inputs = {"x": 1 + normal(2, 4000, 64)}
    expected = onnxruntime_outputs(model, inputs)["y"]
    corrected, plain = (
        np.linalg.norm((run(quantize(model, [inputs], plain=plain).model, inputs) - expected).mean(0))
        for plain in (False, True)
    )
    assert corrected < plain / 10


def test_smoothing_tames_outliers_and_folds_into_the_norm(tmp_path):
    model, inputs = transformer(outlier=60), sequences(1, first=9)[0]
    result = quantize(model, sequences(4))
    assert error_of(result, model, inputs) < 0.03
    assert error_of(quantize(model, sequences(4), plain=True), model, inputs) > 0.1
    graph = exported(result, tmp_path).graph
    norms = {node.output[0] for node in graph.node if node.op_type == "LayerNormalization"}
    assert [node.op_type for node in graph.node if norms & set(node.input)] == ["QuantizeLinear"] * 2


def test_the_report_estimates_a_layers_error():
    model, inputs = projection(matrix(0, 64, 48)), {"x": normal(1, 500, 64)}
    result = quantize(model, [inputs])
    assert result.report[0].error == pytest.approx(error_of(result, model, inputs), rel=0.15)


def test_keep_float_exempts_layers_and_their_inputs():
    result = quantize(convolutional(), images(2), keep_float=["stem", "inner", "mi?", "head"])
    assert {layer.precision for layer in result.report} == {"float"}
    assert error_of(result, convolutional(), images(1)[0]) < 1e-5
    layers = by_name(quantize(convolutional(), images(2), keep_float=["mix"]))
    assert (layers["mix"].reason, layers["inner"].precision) == ("keep_float names it", "int8")


def with_a_fragile_layer():
    """The second layer takes the small differences of large numbers."""
    text = """
    g (float[n,32] x, float[n,1] level) => (float[n,32] y) {
        [first] a = MatMul (x, w0)
        raised = Add (a, level)
        [fragile] b = MatMul (raised, centered)
        [last] y = MatMul (b, w2)
    }
    """
    weights = {
        "w0": matrix(0, 32, 32),
        "centered": matrix(1, 32, 32) - matrix(1, 32, 32).mean(0),
        "w2": matrix(2, 32, 32),
    }
    samples = [{"x": normal(seed, 50, 32), "level": normal(seed, 50, 1, scale=40)} for seed in range(6)]
    return parse_model(text, weights), samples


def test_max_error_returns_only_the_harmful_layer():
    model, samples = with_a_fragile_layer()
    assert error_of(quantize(model, samples[:5]), model, samples[5]) > 0.1
    result = quantize(model, iter(samples[:5]), max_error=0.03)
    assert [layer.precision for layer in result.report] == ["int8", "float", "int8"]
    assert result.error <= 0.03
    assert error_of(result, model, samples[5]) <= 0.03
    assert error_of(quantize(model, samples[:1], max_error=0), model, samples[5]) < 1e-4


@pytest.mark.parametrize("budget", [0.02, 0.01])
def test_max_error_holds_where_scales_are_shared(budget):
    result = quantize(convolutional(), images(1), max_error=budget)
    assert error_of(result, convolutional(), images(1)[0]) == pytest.approx(result.error, rel=0.01)
    assert 0 < result.error <= budget


def test_max_error_takes_the_users_metric():
    model, samples = with_a_fragile_layer()

    def disagreement(reference, actual):
        return np.mean(reference["y"].argmax(1) != actual["y"].argmax(1))

    assert quantize(model, samples, max_error=0.9, metric=disagreement).report[1].precision == "int8"
    assert quantize(model, samples, max_error=0.08, metric=disagreement).report[1].precision == "float"
    with pytest.raises(ingot.OptionError, match=r"max_error is 0\.5, but the error is 1 even"):
        quantize(model, samples, max_error=0.5, metric=lambda reference, actual: 1)


def test_a_float16_model_is_quantized_too(tmp_path):
    weights, x = matrix(0, 32, 32).astype(np.float16), normal(1, 100, 32).astype(np.float16)
    result = quantize(projection(weights, "float16"), [{"x": x}])
    exported(result, tmp_path)
    assert (
        1e-3 < relative_error(run(result.model, {"x": x}, precision="int8"), np.float32(x) @ weights) < 0.02
    )


def test_computed_weights_are_quantized_and_integers_are_not():
    text = """
    g (float[n,16] x) => (float[n,16] y, int32[n,n] counts) {
        turned = Transpose (w)
        y = MatMul (x, turned)
        whole = Cast <to = 6> (x)
        other = Transpose (whole)
        counts = MatMul (whole, other)
    }
    """
    result = quantize(parse_model(text, {"w": matrix(0, 16, 16)}), [{"x": normal(1, 5, 16)}])
    assert [len(layer.weight_scales) for layer in result.report] == [16, 0]
    assert result.report[1].precision == "float"


def test_a_quantized_model_needs_no_samples(tmp_path):
    inputs = images(1, first=9)[0]
    program = ingot.compile(convolutional(), "cpu", precision="int8", calibration=images(2))
    program.save(tmp_path / "program")
    expected = np.asarray(program.run(inputs)["y"])
    np.testing.assert_array_equal(ingot.load(tmp_path / "program").run(inputs)["y"], expected)
    once = quantize(convolutional(), images(2)).model
    for model in (once, quantize(once, None).model, quantize(once, images(1)).model):
        assert relative_error(run(model, inputs, precision="int8"), expected) < 1e-3


def test_a_chip_without_fp8_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        ingot.compile(transformer(), "cpu", precision="fp8", calibration=sequences(1))
    assert "has no fp8 arithmetic" in caplog.text


OLD_FORMS = {
    9: "a = Slice <starts = [1], ends = [7], axes = [2]> (c)"
    "b = Pad <pads = [0,0,1,0,0,0,0,1], value = 2.0> (a)"
    "d = Clip <min = -1.0, max = 1.5> (b) y = Upsample (d, scales)",
    11: "a = Softmax <axis = 2> (c) b = ReduceSum <axes = [3]> (a) d = Squeeze <axes = [3]> (b)"
    "y = Unsqueeze <axes = [0]> (d)",
    17: "a, b = Split <axis = 1> (c) d = ReduceMean <axes = [2]> (a) y = Add (d, b)",
}


@pytest.mark.parametrize("precision", ERROR_LIMITS)
@pytest.mark.parametrize("opset", OLD_FORMS)
def test_the_export_restates_old_operators(opset, precision, tmp_path):
    text = f"g (float[1,8,8,8] x) => (float[?,?,?,?] y) {{ c = Conv (x, w) {OLD_FORMS[opset]} }}"
    model = parse_model(
        text, {"w": normal(0, 8, 8, 1, 1, scale=0.3), "scales": np.float32([1, 1, 2, 3])}, opset=opset
    )
    inputs = {"x": normal(1, 1, 8, 8, 8)}
    got = onnxruntime_outputs(exported(quantize(model, [inputs], precision), tmp_path), inputs)["y"]
    assert relative_error(got, onnxruntime_outputs(model, inputs)["y"]) < ERROR_LIMITS[precision]


def test_the_export_keeps_subgraphs_and_sequences(tmp_path):
    text = """
    g (float[n,16] x, bool flag, seq(float[?]) extra) => (float[n,16] y, int64 count) {
        a = MatMul (x, w)
        y = If (flag) <then_branch = t () => (float[n,16] p) { p = LeakyRelu <alpha = 0.5> (a) },
                       else_branch = e () => (float[n,16] q) {
                           k = Constant <value = float {3}> ()
                           q = Mul (a, k) }>
        count = SequenceLength (extra)
    }
    """
    model = parse_model(text, {"w": matrix(0, 16, 16)})
    samples = [
        {"x": normal(1, 9, 16), "flag": np.array(flag), "extra": [normal(2, 3)]} for flag in (True, False)
    ]
    copy = exported(quantize(model, samples), tmp_path)
    for inputs in samples:
        got, expected = onnxruntime_outputs(copy, inputs), onnxruntime_outputs(model, inputs)
        assert got["count"] == 1
        assert relative_error(got["y"], expected["y"]) < 0.02

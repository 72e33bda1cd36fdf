"""What MIGraphX reads beyond the standard, against the standard form in ONNX Runtime; and parsed modules."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from ingot import migraphx
from ingot.migraphx import op
from ingot.migraphx.onnx_migraphx import backend
from migraphx_support import parse
from quantizable_models import convolutional, normal, transformer
from small_models import WEIGHTS, assert_layer_output, layer, layer_input, onnxruntime_outputs, parse_model

CONSTANTS = {
    "s": np.float32(0.05),
    "z": np.uint8(100),
    "two": np.int64([2]),
    "lengths": np.int64([3, 1]),
    "row": normal(1, 3),
    "column": normal(2, 3, 1),
    "rows": np.int64([1, 0, 1]),
    "first": np.int64(0),
    "scales": np.float32([1, 1, 2]),
    "filters": normal(3, 2, 3, 2),
    "w": normal(4, 1, 2, 4),
    "r": normal(5, 1, 2, 2),
    "bytes": (20 * normal(6, 4, 2)).astype(np.int8),
    "steps": np.float32([0.1, 0.2, 0.3, 0.4]),
    "qkv": normal(7, 4, 12),
    "bias": normal(8, 12),
    "whole": np.int32([2, 3, 4, 5]),
}
QUANTIZED = "q = QuantizeLinear (x, s, z)"
BRANCH = "g () => (float[] a, float[] b) { a = Neg (x)  b = Abs (x) }"

DIALECT = {
    "no domain": (
        f"{QUANTIZED} y = QLinearSigmoid (q, s, z, s, z)",
        f"{QUANTIZED} y = com.microsoft.QLinearSigmoid (q, s, z, s, z)",
    ),
    "attention": (
        "y = Attention <num_heads = 2> (x, qkv, bias)",
        "y = com.microsoft.Attention <num_heads = 2> (x, qkv, bias)",
    ),
    "fill": ("y = ConstantFill <shape = [2], value = 3> ()", "y = Constant <value = float[2] {3, 3}> ()"),
    "fill like": (
        "y = ConstantFill <value = 3.0> (x)",
        "d = Shape (x)  y = ConstantOfShape <value = float[1] {3}> (d)",
    ),
    "fill by sizes": (
        "y = ConstantFill <input_as_shape = 1, dtype = 6, value = 3.0> (lengths)",
        "y = ConstantOfShape <value = int32[1] {3}> (lengths)",
    ),
    "old broadcast": (
        "y = Sub <broadcast = 1, axis = 1> (x, row)",
        "c = Reshape (row, lengths)  y = Sub (x, c)",
    ),
    "old k": ("y, i = TopK <k = 2> (x)", "y, i = TopK (x, two)"),
    "lengths": (
        "y = ReverseSequence <batch_axis = 0, time_axis = 1, sequence_lens = [3, 1]> (x)",
        "y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)",
    ),
    "upsample": (
        "y = Upsample (x, , scales)",
        'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , scales)',
    ),
    "same": ('y = Conv <auto_pad = "SAME"> (x, filters)', 'y = Conv <auto_pad = "SAME_LOWER"> (x, filters)'),
    "no clip": ("y = RNN <hidden_size = 2, clip = 0> (x, w, r)", "y = RNN <hidden_size = 2> (x, w, r)"),
    "whole alpha": ("y = LeakyRelu <alpha = 2> (x)", "y = LeakyRelu <alpha = 2.0> (x)"),
    "tensor bounds": (
        "y = Clip (x, column, whole)",
        "f = Cast <to = 1> (whole)  m = Max (x, column)  y = Min (m, f)",
    ),
    "mixed types": ("y = Mul (x, whole)", "f = Cast <to = 1> (whole)  y = Mul (x, f)"),
    "bag": (
        'y = ATen <operator = "embedding_bag", mode = 1> (x, rows, first)',
        "e = Gather (x, rows)  y = ReduceMean <axes = [0]> (e)",
    ),
    "scaled columns": (
        f"{QUANTIZED} y = MatMulIntegerToFloat (q, bytes, steps, s)",
        f"{QUANTIZED} f = Cast <to = 1> (q)  a = Mul (f, steps)  "
        "b = DequantizeLinear (bytes, s)  y = MatMul (a, b)",
    ),
    "spare results": (
        f"c = Cast <to = 9> (first)  y = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (c)",
        "y = Neg (x)",
    ),
}


def model_of(body, inputs="float[2,3,4] x", weights=CONSTANTS, opset=17):
    model = parse_model(f"g ({inputs}) => (y) {{ {body} }}", weights, opset=opset)
    if "com.microsoft" in body:
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def results(program, inputs, target="ref"):
    program.compile(migraphx.get_target(target))
    return [np.array(result) for result in program.run(inputs)]


@pytest.mark.parametrize("name", DIALECT)
def test_the_dialect_means_what_the_standard_form_does(name):
    loose, standard = map(model_of, DIALECT[name])
    inputs = {"x": normal(0, 2, 3, 4)}
    expected = onnxruntime_outputs(standard, inputs)["y"]
    np.testing.assert_allclose(results(parse(loose), inputs)[0], expected, rtol=1e-5, atol=1e-5, strict=True)
    with pytest.raises(ingot.ModelError):
        ingot.compile(loose, "ref")


def test_placeholders_for_packed_heads():
    body = """y, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
        (x, {0}, {0}, , , last, total)"""
    weights = {"last": np.int32([2]), "total": np.int32(3), "nothing": np.float32([0])}
    loose, standard = (model_of(body.format(each), "float[1,3,32] x", weights) for each in ("nothing", ""))
    inputs = {"x": normal(0, 1, 3, 32)}
    np.testing.assert_allclose(
        results(parse(loose), inputs)[0], onnxruntime_outputs(standard, inputs)["y"], atol=1e-5
    )


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2"])
def test_fp8_arithmetic_rounds_each_result(kind, gpu):
    dtype = getattr(ml_dtypes, f"float8_{kind}")
    x = normal(0, 3, 3).astype(dtype)
    wide = x.astype(np.float32)
    expected = ((wide @ wide.T).astype(dtype).astype(np.float32) + wide).astype(dtype).astype(np.float32)
    parsed = parse(
        model_of("t = Transpose (x)  p = MatMul (x, t)  y = Add (p, x)", f"float8{kind}[3,3] x", {}, 21)
    )
    built = migraphx.program()
    main = built.get_main_module()
    a = main.add_parameter("x", migraphx.shape(type=f"fp8{kind}_type", lens=[3, 3]))
    product = main.add_instruction(
        op("dot"), [a, main.add_instruction(op("transpose", permutation=[1, 0]), [a])]
    )
    assert main.add_instruction(op("add"), [product, a]).shape() == a.shape()
    migraphx.autocast_fp8(built)
    np.testing.assert_array_equal(results(built, {"x": wide}, "gpu")[0], expected, strict=True)
    np.testing.assert_array_equal(results(parsed, {"x": x}, "gpu")[0].astype(np.float32), expected)


@pytest.mark.parametrize(
    ("limits", "rows"),
    [
        ({}, 12),
        ({"max_loop_iterations": 15}, 15),
        ({"max_loop_iterations": 15, "limit_max_iterations": 4}, 4),
    ],
)
def test_loops_are_bounded_only_when_asked(limits, rows, tmp_path):
    text = """g (float[1] x) => (float[1] last, float[n,1] all) <float[1] one = {1}, float[1] end = {12}> {
        last, all = Loop (, , x) <body = b (int64 i, bool c, float[1] v)
                => (bool[1] go, float[1] next, float[1] row) {
            next = Add (v, one)  go = Less (next, end)  row = Identity (next) }> }"""
    onnx.save(parse_model(text), tmp_path / "loop.onnx")
    program = migraphx.parse_onnx(tmp_path / "loop.onnx", **limits)
    if limits:
        assert program.get_output_shapes() == [migraphx.shape(lens=[1]), migraphx.shape(lens=[rows, 1])]
    last, scanned = results(program, {"x": np.float32([0])}, "cpu")
    assert (last.tolist(), scanned.ravel().tolist()) == ([min(rows, 12)], [*range(1, 13), 0, 0, 0][:rows])


def test_walking_a_parsed_module():
    main = parse(layer(), default_dim_value=5).get_main_module()
    x, weights, product, relu, returned = main
    assert [each.name() for each in main] == ["@param", "@literal", "dot", "relu", "@return"]
    assert (product.inputs(), product.outputs(), returned.inputs()) == ([x, weights], [relu], [relu])
    assert product.shape() == migraphx.shape(lens=[5, 3]) and product.op().values()["onnx"] == "MatMul"
    np.testing.assert_array_equal(weights.get_literal(), WEIGHTS)
    assert "@3 = relu[onnx=Relu,opset=17](@2) -> float_type, {5, 3}, {3, 1}\n@4 = @return(@3)" in str(main)


def test_shapes_are_known_up_to_what_only_a_run_can_tell():
    main = parse(model_of("a = Neg (x)  b = NonZero (a)  y = Mystery (b)", weights={})).get_main_module()
    _, negated, found, *_ = main
    assert negated.shape().lens() == [2, 3, 4] and "mystery" in str(main)
    with pytest.raises(ingot.ModelError, match="not known before it runs"):
        found.shape()


def test_editing_a_parsed_module():
    program, x = parse(layer(), default_dim_value=5), layer_input()
    main = program.get_main_module()
    *_, product, relu, _ = main
    shift = main.add_parameter("shift", product.shape())
    main.replace_return([main.add_instruction(op("sub"), [product, shift]), relu])
    shifted, y = results(program, {"x": x, "shift": np.ones((5, 3), np.float32)})
    np.testing.assert_allclose(shifted, x @ WEIGHTS - 1, atol=1e-5)
    assert_layer_output(y, x)
    other = migraphx.program()
    other.get_main_module().add_return([relu])
    with pytest.raises(ingot.ModelError, match="another module or program"):
        results(other, {})


@pytest.mark.parametrize("model", [convolutional, transformer])
def test_a_parsed_programs_source_has_the_same_instructions(model):
    program, scope = parse(model(), default_dim_value=2), {"migraphx": migraphx}
    exec(program.to_py(), scope)
    listed = [re.sub(r"@literal.*->", "", str(p)) for p in (program, scope["p"])]
    assert listed[0] == listed[1]


@pytest.mark.parametrize("number", [np.nan, -np.nan, np.inf, -np.inf, 1e-5, -3.0])
def test_any_float_survives_in_source(number):
    program, scope = migraphx.program(), {"migraphx": migraphx}
    main = program.get_main_module()
    x = main.add_literal(np.float32([number]))
    main.add_instruction(migraphx.op("pad", pads=[0, 1], value=number), [x])
    exec(program.to_py(), scope)
    scope["p"].compile(migraphx.get_target("ref"))
    np.testing.assert_array_equal(np.array(scope["p"].run({})[0]), np.float32([number, number]))


def test_names_stay_text_in_source():
    name = "a\"')\n\\é??/"
    program, scope = migraphx.program(), {"migraphx": migraphx}
    program.get_main_module().add_parameter(name, migraphx.shape(lens=[1]))
    exec(program.to_py(), scope)
    assert scope["p"].get_parameter_names() == [name]


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_the_onnx_backend(gpu):
    x = layer_input()
    assert_layer_output(backend.run(layer(), [x])[0], x)
    assert_layer_output(backend.prepare(layer().SerializeToString(), "CPU").run(x)[0], x)
    assert "relu" in backend.MIGraphXBackend.get_program() and not backend.supports_device("CUDA")

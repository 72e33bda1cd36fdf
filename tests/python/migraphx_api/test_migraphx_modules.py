"""Graphs built from MIGraphX's operators, against NumPy."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf

import ingot
from ingot import migraphx
from ingot.migraphx import op
from quantizable_models import normal
from small_models import onnxruntime_outputs, parse_model, relative_error

A, B, IMAGE, FILTERS = normal(0, 3, 4), normal(1, 3, 4), normal(2, 1, 2, 6, 6), normal(3, 5, 2, 3, 3)
BYTES, STEP = (20 * A).astype(np.int8), np.full((3, 4), 0.01, np.float32)
WINDOWS = sliding_window_view(np.pad(IMAGE, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2]
TILES = IMAGE.reshape(1, 2, 3, 2, 3, 2)
BOXES = np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]])
POOL = {"lengths": [2, 2], "stride": [2, 2], "padding": [0, 0]}

CASES = [
    ("add", {}, [A, B], A + B),
    ("prelu", {}, [A, B], np.where(A > 0, A, A * B)),
    ("greater", {}, [A, B], (A > B).astype(np.float32)),
    ("logical_xor", {}, [A > 0, B > 0], (A > 0) ^ (B > 0)),
    ("not", {}, [A > 0], A <= 0),
    ("rsqrt", {}, [A * A], 1 / abs(A)),
    ("log2", {}, [A * A], np.log2(A * A)),
    ("sqdiff", {}, [A, B], (A - B) ** 2),
    ("mod", {}, [A, B], np.mod(A, B)),
    ("fmod", {}, [A, B], np.fmod(A, B)),
    ("clip", {}, [A, -abs(B), abs(B)], np.clip(A, -abs(B), abs(B))),
    ("where", {}, [A > 0, A, B], np.where(A > 0, A, B)),
    ("leaky_relu", {"alpha": 0.5}, [A], np.maximum(A, A / 2)),
    ("convert", {"target_type": migraphx.shape.type_t.half_type}, [A], A.astype(np.float16)),
    ("dot", {}, [A, B.T], A @ B.T),
    ("quant_dot", {}, [BYTES, BYTES.T], BYTES.astype(np.int32) @ BYTES.T),
    ("softmax", {"axis": 0}, [A], np.exp(A) / np.exp(A).sum(0)),
    ("reduce_mean", {"axes": [1]}, [A], A.mean(1, keepdims=True)),
    ("reduce_any", {"axes": [0]}, [A > 1], (A > 1).any(0, keepdims=True)),
    ("argmax", {"axis": 1}, [A], A.argmax(1, keepdims=True)),
    ("prefix_scan_sum", {"axis": 1}, [A], A.cumsum(1)),
    ("reshape", {"dims": [0, 2, -1]}, [A], A.reshape(3, 2, 2)),
    ("transpose", {"permutation": [1, 0]}, [A], A.T),
    ("unsqueeze", {"axes": [1]}, [A], A[:, None]),
    ("squeeze", {"axes": [0]}, [IMAGE], IMAGE[0]),
    ("squeeze", {}, [A[:1, :1]], A[0, 0]),
    ("multibroadcast", {"out_lens": [2, 3, 4]}, [A], np.stack([A, A])),
    ("broadcast", {"axis": 0, "out_lens": [3, 4, 2]}, [A], np.stack([A, A], -1)),
    ("slice", {"axes": [1], "starts": [1], "ends": [3]}, [A], A[:, 1:3]),
    ("step", {"axes": [1], "steps": [2]}, [A], A[:, ::2]),
    ("reverse", {"axes": [0]}, [A], A[::-1]),
    ("concat", {"axis": 1}, [A, B], np.hstack([A, B])),
    ("pad", {"pads": [1, 0, 0, 2], "value": 7}, [A], np.pad(A, [(1, 0), (0, 2)], constant_values=7)),
    ("gather", {"axis": 1}, [A, np.int32([3, 0])], A[:, [3, 0]]),
    (
        "scatter_add",
        {"axis": 0},
        [A[0], np.int64([1, 1]), B[0, :2]],
        A[0] + np.float32([0, B[0, :2].sum(), 0, 0]),
    ),
    (
        "convolution",
        {"padding": [1, 1], "stride": [2, 2]},
        [IMAGE, FILTERS],
        np.einsum("nchwij,kcij->nkhw", WINDOWS, FILTERS),
    ),
    ("pooling", {"mode": op.pooling_mode.max, **POOL}, [IMAGE], TILES.max((3, 5))),
    ("pooling", {"mode": op.pooling_mode.average, **POOL}, [IMAGE], TILES.mean((3, 5))),
    ("resize", {"scales": [1, 2], "coordinate_transformation_mode": "asymmetric"}, [A], A.repeat(2, 1)),
    ("quantizelinear", {}, [A, STEP, BYTES], np.clip(np.rint(A / STEP) + BYTES, -128, 127).astype(np.int8)),
    ("dequantizelinear", {}, [BYTES, STEP], BYTES * STEP),
    ("gather", {"axis": 1}, [A, np.int32(2)], A[:, 2]),
    ("unsqueeze", {"axes": [1], "steps": [2]}, [A], A.reshape(3, 2, 2)),
    ("slice", {"axes": [1], "ends": [3]}, [A, np.int64([1])], A[:, 1:3]),
    ("reshape", {}, [A, B.reshape(2, 6)], A.reshape(2, 6)),
    ("reshape_lazy", {"dims": [12]}, [A], A.ravel()),
    ("layout", {"permutation": [1, 0]}, [A], A),
    ("multibroadcast", {}, [A[0], B], np.stack([A[0]] * 3)),
    ("broadcast", {"axis": 0}, [A[:, 0], B], A[:, [0] * 4]),
    ("broadcast_for_dot", {}, [A, np.stack([B.T, B.T])], np.stack([A, A])),
    ("broadcast_with_dims", {}, [A[0], np.int64([2, 4])], A[[0, 0]]),
    ("scalar", {"scalar_bcst_dims": [2, 2]}, [A[0, :1]], np.full((2, 2), A[0, 0])),
    ("fill", {}, [A[0, :1], B], np.full((3, 4), A[0, 0])),
    ("dimensions_of", {"start": 1, "end": 2}, [A], np.int64([4])),
    ("bit_cast", {"target_type": "int32_type"}, [A], A.view(np.int32)),
    ("onehot", {"depth": 3}, [np.int64([2, -3]), np.float32([0, 1])], np.eye(3, dtype=np.float32)[[2, 0]]),
    ("nonzero", {}, [A > 0], np.pad(np.nonzero(A > 0), [(0, 0), (0, (A <= 0).sum())])),
    ("multinomial", {}, [np.float32([[1, 3, 4]]), np.float32([[0.1, 0.5, 0.9]])], np.int32([[0, 1, 2]])),
    (
        "nonmaxsuppression",
        {},
        [BOXES, np.float32([[[0.9, 0.8, 0.7]]]), np.int64([3]), np.float32([0.5])],
        np.int64([[0, 0, 0], [0, 0, 2], [0, 0, 0]]),
    ),
    (
        "roialign",
        {"output_height": 3, "output_width": 3, "sampling_ratio": 2},
        [IMAGE, np.float32([[0, 0, 6, 6]]), np.int64([0])],
        TILES.mean((3, 5)),
    ),
    ("pack_int4", {}, [np.int8([1, -2, 9, -9])], np.uint8([0xE1, 0x87]).view(np.int8)),
    ("unpack_int4", {}, [np.uint8([0xE1, 0x87]).view(np.int8)], np.int8([1, -2, 7, -8])),
    ("unpack_int4", {"axis": 0}, [np.uint8([[0xE1, 0x87]])], np.uint8([[1, 7], [14, 8]])),
    ("hard_sigmoid", {"onnx": "HardSigmoid", "alpha": 0.5}, [A], np.clip(A / 2 + 0.5, 0, 1)),
]
GELU = A * (1 + erf(A / np.float32(2**0.5))) / 2
MACROS = [
    ("add", {}, [A, np.int32([1, 2, 3, 4])], A + np.float32([1, 2, 3, 4])),
    ("sub", {"broadcasted_axis": 0}, [A, B[:, 0]], A - B[:, :1]),
    ("clip", {}, [A, np.int32(0)], np.maximum(A, 0)),
    ("gemm", {"alpha": 2.0, "transB": True}, [A, B, B[:, 0]], 2 * A @ B.T + B[:, 0]),
    ("einsum", {"equation": "ij,ij->"}, [A, B], (A * B).sum()),
    ("gelu_erf", {}, [A], GELU),
    ("gelu_split", {}, [A], A[:, :2] * GELU[:, 2:]),
    ("gelu_quick", {"alpha": 1.5}, [A], A / (1 + np.exp(-1.5 * A))),
    (
        "batchnorm",
        {"epsilon": 1},
        [A, B[0], B[1], B[2], B[0] ** 2],
        (A - B[2]) / np.hypot(B[0], 1) * B[0] + B[1],
    ),
    (
        "convolution",
        {"paddings": [1, 1], "strides": [2, 2]},
        [IMAGE, FILTERS, np.ones(5, np.float32)],
        np.einsum("nchwij,kcij->nkhw", WINDOWS, FILTERS) + 1,
    ),
    ("dequantizelinear", {"axis": 0}, [BYTES, A[:, 0]], BYTES * A[:, :1]),
    ("tile", {"repeats": [2, 1]}, [A], np.tile(A, (2, 1))),
]


def results(program, inputs):
    program.compile(migraphx.get_target("ref"))
    return [np.array(result) for result in program.run(inputs)]


def parameter(module, name, array):
    return module.add_parameter(name, migraphx.argument(array).get_shape())


@pytest.mark.parametrize(("name", "attributes", "arrays", "expected"), CASES, ids=[case[0] for case in CASES])
def test_operator(name, attributes, arrays, expected):
    program = migraphx.program()
    main = program.get_main_module()
    operands = [parameter(main, "x", arrays[0]), *map(main.add_literal, arrays[1:])]
    instruction = main.add_instruction(op(name, **attributes), operands)
    assert instruction.shape() == migraphx.argument(np.array(expected, order="C")).get_shape()
    np.testing.assert_allclose(results(program, {"x": arrays[0]})[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "options", "arrays", "expected"), MACROS, ids=[case[0] for case in MACROS])
def test_macro(name, options, arrays, expected):
    program, scope = migraphx.program(), {"migraphx": migraphx}
    main = program.get_main_module()
    operands = [parameter(main, "x", arrays[0]), *map(main.add_literal, arrays[1:])]
    returned = main.add_return([main.add_instruction(op("neg"), operands[:1])])
    inserted = main.insert_macro(returned.inputs()[0], migraphx.macro(name, **options), operands)
    assert list(main)[-3:-2] == inserted
    main.replace_return(inserted)
    exec(program.to_py(), scope)
    assert scope["p"] == program
    np.testing.assert_allclose(results(program, {"x": arrays[0]})[0], expected, rtol=1e-5, atol=1e-5)


def test_a_loop_pads_its_rows():
    program = migraphx.program()
    main, body = program.get_main_module(), program.create_module("body")
    start = [np.int64(9), np.bool_(True), A[0]]
    step, _, total = (parameter(body, str(number), each) for number, each in enumerate(start))
    doubled = body.add_instruction(op("add"), [total, total])
    body.add_return(
        [body.add_instruction(op("less"), [step, body.add_literal(np.int64(1))]), doubled, doubled]
    )
    operands = [*map(main.add_literal, start[:2]), parameter(main, "x", A[0])]
    main.add_instruction(op("loop", max_iterations=3), operands, [body])
    assert [each.lens() for each in program.get_output_shapes()] == [[4], [3, 4]]
    last, rows = results(program, {"x": A[0]})
    np.testing.assert_array_equal(last, 4 * A[0])
    np.testing.assert_array_equal(rows, np.outer([2, 4, 0], A[0]))


@pytest.mark.parametrize(("name", "gates"), [("rnn", 1), ("gru", 3), ("lstm", 4)])
def test_recurrent_layers(name, gates):
    x, weights = normal(0, 5, 2, 3), {"w": normal(1, 2, 4 * gates, 3), "r": normal(2, 2, 4 * gates, 4)}
    weights["first"] = normal(3, 2, 2, 4)
    selectors = ["rnn_last_hs_output", "rnn_last_cell_output"][: 1 + (name == "lstm")]
    declared = ", ".join(f"float[2,2,4] {each}" for each in selectors)
    text = f"""g (float[5,2,3] x) => (float[5,2,2,4] y, {declared}) {{ y, {", ".join(selectors)} =
        {name.upper()} <hidden_size = 4, direction = "bidirectional"> (x, w, r, , , first) }}"""
    functions = ["Tanh", "Sigmoid", "Sigmoid"][: (gates + 2) // 2] * 2
    text = text.replace("<hidden", f"<activations = {json.dumps(functions)}, hidden")
    expected = onnxruntime_outputs(parse_model(text, weights), {"x": x}).values()

    program = migraphx.program()
    main = program.get_main_module()
    w, r, first = map(main.add_literal, weights.values())
    absent = main.add_instruction(op("undefined"), [])
    layer = op(
        name,
        hidden_size=4,
        actv_func=[op(each.lower()) for each in functions],
        direction=op.rnn_direction.bidirectional,
    )
    y = main.add_instruction(layer, [parameter(main, "x", x), w, r, absent, absent, first])
    main.add_return([y, *(main.add_instruction(op(each), [y]) for each in selectors)])
    for got, wanted in zip(results(program, {"x": x}), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def branching():
    """The two largest of each row of x or of -x, and x itself."""
    program = migraphx.program()
    main = program.get_main_module()
    flag, x = parameter(main, "flag", np.array([True])), parameter(main, "x", A)
    then, otherwise = program.create_module("then"), program.create_module("else")
    then.add_return([x])
    otherwise.add_return([otherwise.add_instruction(op("neg"), [x])])
    chosen = main.add_instruction(
        op("get_tuple_elem", index=0), [main.add_instruction(op("if"), [flag], [then, otherwise])]
    )
    top = main.add_instruction(op("topk", k=2, axis=1), [chosen])
    main.add_return([x])
    main.replace_return([main.add_instruction(op("get_tuple_elem", index=1), [top]), x])
    return program


@pytest.mark.parametrize("flag", [True, False])
def test_branches_tuples_and_source(flag):
    scope = {"migraphx": migraphx}
    exec(branching().to_py(), scope)
    assert scope["p"] == branching()
    indices, x = results(scope["p"], {"flag": np.array([flag]), "x": A})
    np.testing.assert_array_equal(indices, np.argsort(-A if flag else A)[:, :2])
    np.testing.assert_array_equal(x, A)


def test_instructions_know_their_neighbours():
    main = migraphx.program().get_main_module()
    rows = migraphx.shape.dynamic_dimension(1, 4)
    x = main.add_parameter("x", migraphx.shape(dyn_dims=[rows, migraphx.shape.dynamic_dimension(4, 4)]))
    weights = main.add_literal(B.T)
    y = main.add_instruction(op("dot"), [x, weights])
    assert [each.name() for each in main] == ["@param", "@literal", "dot"]
    assert (y.inputs(), x.outputs(), weights.get_literal().tolist()) == (
        [x, weights],
        [y],
        B.T.ravel().tolist(),
    )
    assert [(axis.min, axis.max) for axis in y.shape().dyn_dims()] == [(1, 4), (3, 3)]


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_a_built_program_quantizes(gpu):
    x, weights = normal(0, 16, 32), normal(1, 32, 32)
    program = migraphx.program()
    main = program.get_main_module()
    main.add_instruction(op("dot"), [parameter(main, "x", x), main.add_literal(weights)])
    migraphx.quantize_int8(program, gpu, [{"x": migraphx.argument(x)}])
    program.compile(gpu)
    assert 1e-3 < relative_error(program.run({"x": x})[0], x @ weights) < 0.02
    with pytest.raises(RuntimeError, match="cannot be edited"):
        main.add_literal(x)


def test_mistakes_are_reported_on_insertion():
    main = migraphx.program().get_main_module()
    x = parameter(main, "x", A)
    with pytest.raises(ingot.ModelError, match=r"dot of \(float_type, \{3, 4\}"):
        main.add_instruction(op("dot"), [x, x])
    with pytest.raises(ingot.UnsupportedError, match="no operator 'Conv'"):
        op("Conv")
    with pytest.raises(ingot.UnsupportedError, match="'perm', but takes only: permutation"):
        op("transpose", perm=[1, 0])
    assert list(main) == [x]


def test_a_long_chain_may_outlive_its_program():
    def build_and_drop():
        main = migraphx.program().get_main_module()
        last, first_result = parameter(main, "x", A), op("get_tuple_elem", index=0)
        for _ in range(20_000):
            last = main.add_instruction(first_result, [last])
        del main
        return last.shape().lens()

    usual = threading.stack_size(1 << 19)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(build_and_drop).result() == [3, 4]
    finally:
        threading.stack_size(usual)

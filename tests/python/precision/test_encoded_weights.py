"""Weight-only quantization: the codes reach the kernels as narrow as the file has them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import ingot
from small_models import onnxruntime_outputs, parse_model, relative_error

K, N = 96, 40
RNG = np.random.default_rng(0)


def model_of(body, weights, outputs="y"):
    model = parse_model(f"g (float[rows,{K}] x) => ({outputs}) {{ {body} }}", weights, opset=23)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def codes(dtype, *shape):
    if "float" in np.dtype(dtype).name:
        return (2 * RNG.standard_normal(shape)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return RNG.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape, around=0.02):
    return np.asarray(RNG.uniform(0.5, 1.5, shape) * around, np.float32)


def run(model, target, folder, rows=3, **options):
    """The input, the outputs, and the text of the graph that the target got."""
    x = RNG.standard_normal((rows, K)).astype(np.float32)
    program = ingot.compile(model, target, tune="none", dump=folder, **options)
    outputs = {name: np.asarray(y.to_host()) for name, y in program.run({"x": x}).items()}
    last = max(folder.glob("pass*.txt"), key=lambda path: int(path.name[4:].partition("_")[0]))
    return x, outputs, last.read_text()


LAYOUTS = {
    "tensor": ((), ""),
    "channel": ((N,), "<axis = 1>"),
    "group": ((3, N), "<axis = 0, block_size = 32>"),
    "short last group": ((2, N), "<axis = 0, block_size = 64>"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, ml_dtypes.float8_e4m3fn]
)
def test_dequantized_weights_match_onnxruntime(dtype, layout, tmp_path):
    shape, attributes = LAYOUTS[layout]
    zeros = codes(dtype, *shape) if "int" in np.dtype(dtype).name else np.zeros(shape, dtype)
    model = model_of(
        f"w = DequantizeLinear {attributes} (q, s, z) y = MatMul (x, w)",
        {"q": codes(dtype, K, N), "s": scales(*shape), "z": zeros},
    )
    x, outputs, graph = run(model, "cpu", tmp_path)
    assert f"matmul<{np.dtype(dtype).name}" in graph
    assert relative_error(outputs["y"], onnxruntime_outputs(model, {"x": x})["y"]) < 2e-6


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
@pytest.mark.parametrize("rows", [2, 80])
def test_fp8_in_square_blocks(target, rows, tmp_path):
    """Scales that are too small for float16 keep their digits."""
    q = (200 * RNG.standard_normal((N, K))).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    s = scales(3, 3, around=3e-6)
    body = """
        repeats = Constant <value_ints = [3, 16, 3]> ()
        rows = Constant <value_ints = [48, 3]> ()
        start = Constant <value_ints = [0]> ()
        end = Constant <value_ints = [40]> ()
        spread = Expand (s, repeats)
        merged = Reshape (spread, rows)
        by_row = Slice (merged, start, end)
        w = DequantizeLinear <axis = 1, block_size = 32> (q, by_row)
        y = Gemm <transB = 1> (x, w)
    """
    x, outputs, graph = run(
        model_of(body, {"q": q, "s": s[:, None]}), target, tmp_path, rows, precision="fp16"
    )
    assert "matmul<float8_e4m3fn by float32" in graph
    weights = q.astype(np.float64) * s.repeat(16, 0).repeat(32, 1)[:N]
    assert relative_error(outputs["y"], x @ weights.T) < 1e-3


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
def test_mxfp4_keeps_its_scales_in_a_byte(target, tmp_path):
    q, s = codes(ml_dtypes.float4_e2m1fn, K, 128), scales(3, 128).astype(ml_dtypes.float8_e8m0fnu)
    body = "w = DequantizeLinear <axis = 0, block_size = 32, output_dtype = 1> (q, s) y = MatMul (x, w)"
    x, outputs, graph = run(model_of(body, {"q": q, "s": s}), target, tmp_path)
    assert "matmul<float4_e2m1fn by float8_e8m0fnu in groups of 32>" in graph
    assert (
        relative_error(outputs["y"], x @ (q.astype(np.float64) * s.astype(np.float64).repeat(32, 0))) < 2e-6
    )


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
@pytest.mark.parametrize("bits", [4, 8])
def test_projections_of_one_input_are_joined(bits, target, tmp_path):
    body, weights = "", {}
    for name, n in {"q": 32, "k": 8, "v": 8}.items():
        body += f"""{name} = com.microsoft.MatMulNBits <K = {K}, N = {n}, bits = {bits}, block_size = 32>
                    (x, {name}_codes, {name}_scales, {name}_zeros, "", {name}_bias)\n"""
        weights[f"{name}_codes"] = codes(np.uint8, n, 3, 4 * bits)
        weights[f"{name}_zeros"] = codes(np.uint8, n, -(-3 * bits // 8))
        weights |= {f"{name}_scales": scales(n, 3), f"{name}_bias": scales(n, around=1)}
    model = model_of(body, weights, "q, k, v")
    x, outputs, graph = run(model, target, tmp_path)
    assert graph.count("matmul<") == 1
    for name, expected in onnxruntime_outputs(model, {"x": x}).items():
        assert relative_error(outputs[name], expected) < 2e-6


@pytest.mark.parametrize("level", [0, 3, 4])
@pytest.mark.parametrize("bits", [4, 8])
def test_only_an_accuracy_level_of_4_rounds_activations(bits, level, tmp_path):
    def model(level):
        sizes = f"K = {K}, N = {N}, bits = {bits}, block_size = 32"
        return model_of(
            f"y = com.microsoft.MatMulNBits <{sizes}, accuracy_level = {level}> (x, q, s)", weights
        )

    weights = {"q": codes(np.uint8, N, 3, 4 * bits), "s": scales(N, 3)}
    x, outputs, _ = run(model(level), "cpu", tmp_path, rows=20)
    error = relative_error(outputs["y"], onnxruntime_outputs(model(0), {"x": x})["y"])
    assert 1e-3 < error < 1e-2 if level == 4 else error < 2e-6


@pytest.mark.parametrize(
    "follower",
    ["y = Mul (product, gain)", "chances = Softmax (product) y = MatMul (chances, values)"],
    ids=["scale", "softmax"],
)
def test_rules_for_float_weights_leave_codes_alone(follower, tmp_path):
    weights = {"q": codes(np.int8, K, N), "s": scales(N, around=0.002), "gain": scales(N, around=3)}
    body = "w = DequantizeLinear <axis = 1> (q, s) product = MatMul (x, w) values = Transpose (product)"
    model = model_of(f"{body} {follower}", weights)
    x, outputs, _ = run(model, "cpu", tmp_path)
    assert relative_error(outputs["y"], onnxruntime_outputs(model, {"x": x})["y"]) < 1e-5


def test_quantized_activations_still_multiply_in_8_bits(tmp_path):
    body = """
        coded = QuantizeLinear (x, step, zero)
        rounded = DequantizeLinear (coded, step, zero)
        w = DequantizeLinear <axis = 1> (q, s)
        y = MatMul (rounded, w)
    """
    weights = {"q": codes(np.int8, K, N), "s": scales(N), "step": scales(), "zero": np.array(0, np.int8)}
    _, _, graph = run(model_of(body, weights), "cpu", tmp_path)
    assert "matmul<" not in graph
    assert "int32" in next(line for line in graph.splitlines() if "matmul(" in line)


def test_scales_that_do_not_fit_the_codes_are_refused():
    weights = {"q": codes(np.uint8, 4, 3, 16), "s": scales(4, 2)}
    model = model_of("y = com.microsoft.MatMulNBits <K = 96, N = 4, block_size = 32> (x, q, s)", weights)
    with pytest.raises(ingot.InputError, match="MatMulNBits"):
        ingot.compile(model, "cpu").run({"x": np.zeros((2, K), np.float32)})

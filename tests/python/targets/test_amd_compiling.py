"""Real code objects for AMD's chips, which need a compiler but no GPU; and HIP's declarations."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ingot
from small_models import layer, parse_model

ROOT = Path(__file__).parents[3]
sys.path.append(str(ROOT / "bench"))
import amd_kernels  # noqa: E402
import code_objects  # noqa: E402
import main_loop  # noqa: E402

MATRIX_FAMILIES = """
g (float16[1,16,16,16] image, float16[1,2,64,64] heads, float[64,128] wide, uint8[64,128] bytes,
   float8e4m3fn[64,128] codes, float16[1,128] row)
  => (float16 features, float16 attended, float product, int32 sums, float coded, float16 projected) {
    dense = Conv <pads = [1, 1, 1, 1]> (image, filters)
    features = Conv <group = 16> (dense, depthwise)
    attended = Attention <is_causal = 1> (heads, heads, heads)
    product = MatMul (wide, floats)
    sums = MatMulInteger (bytes, integers)
    left = DequantizeLinear (codes, scale)
    weight_codes = Cast <to = 17> (floats)
    right = DequantizeLinear (weight_codes, scale)
    coded = MatMul (left, right)
    projected = MatMul (row, halves)
}"""
GENERAL_FAMILIES = """
g (float[8,300] x, int64[4,1] places, float[1,16,9,9] image, float[1,20,4] boxes, float[1,1,20] scores)
  => (float soft, float best, int64 order, float totals, float pooled, int64 kept, float sorted) {
    waves = Sin (x)
    soft = Softmax (waves)
    best, order = TopK (x, four)
    sorted, ranks = TopK (x, many)
    rows = Slice (x, zero, four)
    scattered = ScatterND (x, places, rows)
    totals = CumSum (scattered, axis)
    pooled = MaxPool <kernel_shape = [3, 3]> (image)
    kept = NonMaxSuppression (boxes, scores, four)
}"""
INSTRUCTIONS = {
    "gfx908": "mfma_f32_16x16x16f16 mfma_f32_16x16x4f32 mfma_i32_16x16x16i8",
    "gfx90a": "mfma_f32_16x16x16f16 mfma_f32_16x16x4f32 mfma_i32_16x16x16i8",
    "gfx942": "mfma_f32_16x16x16_f16 mfma_f32_16x16x4_f32 mfma_i32_16x16x32_i8 mfma_f32_16x16x32_fp8_fp8",
    "gfx950": "mfma_f32_16x16x32_f16 mfma_f32_16x16x4_f32 mfma_i32_16x16x64_i8 mfma_f32_16x16x128_f8f6f4",
    "gfx1102": "wmma_f32_16x16x16_f16 wmma_i32_16x16x16_iu8",
    "gfx1201": "wmma_f32_16x16x16_f16 wmma_i32_16x16x16_iu8 wmma_f32_16x16x16_fp8_fp8",
}
CHIPS = [
    "gfx942",
    "gfx950",
    "gfx1102",
    *(pytest.param(c, marks=pytest.mark.slow) for c in ("gfx908", "gfx90a", "gfx1201")),
]
needs_llvm = pytest.mark.skipif(
    not all(map(shutil.which, ("clang-22", *code_objects.TOOLS))), reason="LLVM 22 is not installed"
)


def matrix_families():
    def normal(dtype, *shape):
        return np.random.default_rng(0).normal(size=shape).astype(dtype)

    weights = {
        "filters": normal("float16", 16, 16, 3, 3),
        "depthwise": normal("float16", 16, 1, 3, 3),
        "floats": normal("float32", 128, 64),
        "halves": normal("float16", 128, 64),
        "integers": normal("int8", 128, 64),
        "scale": np.array(0.5, "float32"),
    }
    return parse_model(MATRIX_FAMILIES, weights, opset=23)


def compiled(model, chip, folder, caplog):
    ingot.compile(model, target=f"hip:{chip}", dump=folder)
    assert not caplog.records  # A kernel that does not build is dropped with a warning.
    return code_objects.read_code_objects(folder)


@needs_llvm
@pytest.mark.parametrize("chip", CHIPS)
def test_matrix_kernels_hold_matrix_instructions_and_spill_nothing(chip, tmp_path, caplog):
    kernels = compiled(matrix_families(), chip, tmp_path, caplog)
    for family in ("conv", "matmul", "attention"):
        assert any(kernel.matrix_instructions for kernel in kernels if family in kernel.name)
    for family in ("depthwise", "gemv"):
        assert any(family in kernel.name for kernel in kernels)
    found = {name for kernel in kernels for name in kernel.matrix_instructions}
    assert found == {f"v_{name}" for name in INSTRUCTIONS[chip].split()}
    assert [fault for kernel in kernels for fault in kernel.faults()] == []


@needs_llvm
@pytest.mark.parametrize("chip", amd_kernels.CHIPS)
def test_large_kernels_leave_the_matrix_cores_room_to_work(chip, tmp_path):
    amd_kernels.dump_large_kernels(tmp_path, chip)
    attention, conv, matmul = reports = amd_kernels.reports_on(tmp_path, chip)
    assert [fault for report in reports for fault in report.faults] == []
    assert min(report.waves for report in reports) >= 2
    assert conv.mix["branch"] == matmul.mix["branch"] == 1
    assert min(conv.matrix_share, matmul.matrix_share) >= 0.8
    assert attention.matrix_share >= 0.6


def generation_kernels():
    """Products of a few rows and of many by int4 weights, and a step of decoding."""
    builder = ingot.ModelBuilder()
    for rows, columns in ((8, 512), (512, 1 << 17)):  # The second is too large to dequantize first.
        codes = builder.constant(np.zeros((columns, 16, 64), np.uint8))
        scales = builder.constant(np.ones(columns * 16, np.float16))
        x = builder.input(f"x{rows}", np.float16, [rows, 2048])
        sizes = {"K": 2048, "N": columns, "bits": 4, "block_size": 128}
        builder.output(builder.node("com.microsoft.MatMulNBits", x, codes, scales, **sizes))
    operands = [
        builder.input(name, np.float16, [4, heads, 128]) for name, heads in (("q", 32), ("k", 8), ("v", 8))
    ]
    operands += [builder.input(name, np.float16, [64, 8, 16, 128]) for name in ("keys", "values")]
    operands.append(builder.input("table", np.int32, [4, 16]))
    operands += [builder.input(name, np.int32, [4]) for name in ("sequence", "position")]
    builder.node("ingot.PagedAttention", *operands, outputs=["y", "new_keys", "new_values"])
    builder.output("y")
    return builder.build()


@needs_llvm
@pytest.mark.parametrize(
    "chip", ["gfx942", *(pytest.param(c, marks=pytest.mark.slow) for c in ("gfx950", "gfx1102", "gfx1201"))]
)
def test_generation_runs_on_the_matrix_cores_without_branches_around_loads(chip, tmp_path, caplog):
    compiled(generation_kernels(), chip, tmp_path, caplog)
    gemv, matmul, decoding = reports = amd_kernels.reports_on(tmp_path, chip)
    assert "amd_gemv" in gemv.name and "paged_decoding" in decoding.name
    assert [fault for report in reports for fault in report.faults] == []
    assert gemv.mix["branch"] == matmul.mix["branch"] == 1


@pytest.mark.parametrize(("shift", "cycles"), [(4, 8), (5, 16), (7, 64)])
def test_bank_conflicts_are_found_in_a_disassembly(shift, cycles):
    """Each lane reads 16 bytes, 2^shift bytes after its neighbour. gfx942 serves eight lanes at a time."""
    disassembly = f"""
\tv_lshlrev_b32_e32 v1, {shift}, v0 // 100: 0
\tds_read_b128 v[4:7], v1 offset:16 // 104: 0
\tv_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], v[8:11] // 10C: 0
\tv_add_u32_e32 v1, v1, v4 // 114: 0
\tds_write_b32 v1, v8 // 118: 0
\ts_cbranch_scc1 65530 // 120: 0 <kernel+0x4>
\ts_endpgm // 124: 0"""
    read, write = main_loop.lds_accesses(*main_loop.Kernel(disassembly).main_loop(), 64, 64)
    assert amd_kernels.lds_cycles(read, amd_kernels.CHIPS["gfx942"]) == (cycles, 8)
    assert write.addresses is None


@needs_llvm
@pytest.mark.parametrize("chip", ["gfx1030", pytest.param("gfx1036", marks=pytest.mark.slow)])
def test_chips_without_matrix_cores_get_plain_kernels(chip, tmp_path, caplog):
    kernels = compiled(matrix_families(), chip, tmp_path, caplog)
    for family in ("conv", "matmul", "attention"):
        assert any(family in kernel.name for kernel in kernels)
    assert not any(kernel.matrix_instructions for kernel in kernels)
    assert [fault for kernel in kernels for fault in kernel.faults()] == []


@needs_llvm
@pytest.mark.parametrize("chip", CHIPS)
def test_general_kernels_compile(chip, tmp_path, caplog):
    weights = {"four": np.array([4]), "many": np.array([100]), "zero": np.array([0]), "axis": np.array(1)}
    kernels = compiled(parse_model(GENERAL_FAMILIES, weights), chip, tmp_path, caplog)
    for family in ("pointwise", "rows", "sort", "rank", "select", "scatter", "scan", "pool", "nms"):
        assert any(family in kernel.name for kernel in kernels), family


@needs_llvm
def test_a_saved_program_loads_with_no_compiler(tmp_path):
    ingot.compile(layer(), target="hip:gfx942", shapes={"batch": 5}).save(tmp_path / "program")
    bare = os.environ | {"PATH": "", "ROCM_PATH": str(tmp_path), "INGOT_CACHE_DIR": str(tmp_path / "cache")}

    def load(target):
        script = f"import ingot; ingot.load('program', target='{target}')"
        return subprocess.run(
            [sys.executable, "-c", script], env=bare, cwd=tmp_path, capture_output=True, text=True
        )

    assert load("hip:gfx942").stderr == ""
    assert (
        "DeviceError: nothing here compiles for gfx950: install ROCm 7.0 or later"
        in load("hip:gfx950").stderr
    )


@needs_llvm
@pytest.mark.slow
def test_every_workload_compiles():
    models = os.environ.get("INGOT_TEST_MODELS", ROOT / "build" / "models")
    subprocess.run([sys.executable, ROOT / "bench" / "amd.py", "--models", models], check=True)


def test_an_unknown_chip_is_refused():
    with pytest.raises(ingot.OptionError, match="'hip:gfx906' is unknown: it must be one of gfx908, gfx90a"):
        ingot.compile(layer(), target="hip:gfx906")


def test_declarations_agree_with_amds_headers():
    folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "include"]
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends" / "amd" / "include")
    folders = [folder for folder in folders if (folder / "hip" / "hip_runtime_api.h").exists()]
    if not folders or not (ROOT / "src").exists():
        pytest.skip("this needs Ingot's sources, and HIP's headers from ROCm or from the package triton")
    for folder in folders:
        flags = ["-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
        subprocess.run(
            ["c++", *flags, "-I", ROOT / "src", "-I", folder, ROOT / "tests/hip/check_abi.cpp"], check=True
        )

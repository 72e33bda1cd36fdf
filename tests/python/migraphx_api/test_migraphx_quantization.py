"""Calibration as MIGraphX's users write it."""

import gc
import itertools
import mmap
import warnings

import ml_dtypes
import numpy as np
import pytest

import ingot
from ingot import migraphx
from ingot.migraphx import argument, to_gpu
from migraphx_support import parse, pointer_to, run_with_buffers
from quantizable_models import convolutional, images, matrix, normal, transformer
from small_models import onnxruntime_outputs, parse_model, relative_error

on_hardware = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)


def product():
    return parse_model(
        "g (float[16,32] x) => (float[16,32] y) { y = MatMul (x, w) }", {"w": matrix(0, 32, 32)}
    )


def temporary(seed):
    return normal(seed, 16, 32, scale=1 + seed)


def report(gpu, samples, quantize=migraphx.quantize_int8, program=None):
    program = program or parse(product())
    quantize(program, gpu, samples)
    return program.quantization_report


@pytest.mark.parametrize(
    ("target", "count"), [("sim", 4), *itertools.product(["cpu", "cuda"], [1, 4, 64])], indirect=["target"]
)
def test_equal_data_gives_equal_scales_however_samples_are_built(gpu, count):
    def one_at_a_time(wait):
        samples = []
        for seed in range(count):
            samples.append({"x": to_gpu(argument(temporary(seed)))})
            wait()
        return samples

    kept = [{"x": temporary(seed)} for seed in range(count)]
    expected = ingot.quantize(product(), "fp8", kept, target=gpu.ingot_target).report
    assert expected[0].precision == "fp8"
    for samples in (
        [{"x": argument(temporary(seed))} for seed in range(count)],
        [{"x": to_gpu(argument(temporary(seed)))} for seed in range(count)],
        one_at_a_time(migraphx.gpu_sync),
        one_at_a_time(lambda: None),
        [{"x": (argument, to_gpu)[seed % 2](argument(temporary(seed)))} for seed in range(count)],
        ({"x": argument(temporary(seed))} for seed in range(count)),
    ):
        assert report(gpu, samples, migraphx.quantize_fp8) == expected


@on_hardware
@pytest.mark.parametrize("fate", ["rebound", "overwritten", "unmapped"])
def test_a_list_of_pointers_is_read_from_snapshots(gpu, fate):
    program, samples, array = parse(product()), [], temporary(0)
    blocks = [mmap.mmap(-1, array.nbytes) for _ in range(4)]
    for seed, block in enumerate(blocks):
        if fate == "unmapped":
            array = np.frombuffer(block, np.float32).reshape(16, 32)
        if fate == "rebound":
            array = temporary(3 - seed)
        array[...] = temporary(3 - seed)
        samples.append({"x": pointer_to(array)})
    del array
    for block in blocks:
        block.close()
    with pytest.warns(RuntimeWarning, match="calibration sample [0-3]: input 'x'.*changed"):
        got = report(gpu, samples, program=program)
    assert got == report(gpu, [{"x": temporary(3 - seed)} for seed in range(4)])


@on_hardware
def test_generators_run_and_to_gpu_use_the_live_address(gpu):
    program, array = parse(product()), temporary(0)
    wrapped = pointer_to(array)

    def refilled():
        for seed in (5, 1):
            array[...] = temporary(seed)
            yield {"x": wrapped}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert report(gpu, [{"x": wrapped}]) == report(gpu, [{"x": temporary(0)}])
        assert report(gpu, refilled()) == report(gpu, [{"x": temporary(5)}, {"x": temporary(1)}])
    np.testing.assert_array_equal(np.array(to_gpu(wrapped)), temporary(1))
    program.compile(gpu)
    assert relative_error(program.run({"x": wrapped})[0], temporary(1) @ matrix(0, 32, 32)) < 1e-5


@on_cpu
def test_no_snapshot_is_taken_once_every_program_is_compiled(gpu):
    gc.collect()
    program, array = parse(product()), temporary(0)
    program.compile(gpu)
    wrapped = pointer_to(array)
    array[...] = temporary(9)
    assert report(gpu, [{"x": wrapped}]) == report(gpu, [{"x": temporary(9)}])


@on_hardware
def test_int8_from_pointers_with_a_head_that_transposes_into_a_convolution(gpu):
    program = parse(convolutional(), default_dim_value=2)
    arrays = [sample["x"] for sample in images(8)]
    migraphx.quantize_int8(program, gpu, calibration=[{"x": pointer_to(array)} for array in arrays])
    assert {layer.name: layer.precision for layer in program.quantization_report}["head"] == "int8"
    program.compile(gpu, exhaustive_tune=True, offload_copy=False)
    (unseen,) = images(1, first=50)
    error = relative_error(
        run_with_buffers(program, unseen)[0], onnxruntime_outputs(convolutional(), unseen)["y"]
    )
    assert 1e-3 < error < 0.03


@on_hardware
@pytest.mark.parametrize(
    ("quantize", "limit"), [(migraphx.quantize_fp16, 3e-3), (migraphx.quantize_bf16, 3e-2)]
)
def test_sixteen_bits_with_a_target_as_the_second_argument(gpu, quantize, limit):
    program, inputs = parse(transformer()), {"x": normal(0, 1, 16, 32)}
    quantize(program, gpu)
    program.compile(gpu)
    (y,) = program.run(inputs)
    assert y.get_shape().type_string() == "float_type"
    assert 1e-5 < relative_error(y, onnxruntime_outputs(transformer(), inputs)["y"]) < limit


@on_cpu
def test_ins_names_choose_the_operators(gpu):
    def error(names):
        program = parse(product())
        migraphx.quantize_bf16(program, names)
        program.compile(gpu)
        return relative_error(program.run({"x": temporary(0)})[0], temporary(0) @ matrix(0, 32, 32))

    assert error(["convolution"]) < 1e-6 < 1e-4 < error(["dot"])
    assert error([]) < 1e-6 < 1e-4 < error("all")
    program = parse(product())
    migraphx.quantize_int8(program, gpu, [{"x": temporary(0)}], ins_names={"convolution"})
    assert program.quantization_report[0].precision == "float"


@on_cpu
@pytest.mark.parametrize("quantize", [migraphx.quantize_int8, migraphx.quantize_fp8])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "no samples.*'x'"),
        ({}, "sample 1: .*input 'x'"),
        ({"X": temporary(0)}, "sample 1: .*no input 'X'.*'x'"),
        ({"x": temporary(0)[:3]}, "sample 1: .*input 'x'.*size 3"),
        ({"x": temporary(0) * np.nan}, "sample 1: .*input 'x' holds NaN"),
    ],
)
def test_a_bad_sample_is_named_and_changes_nothing(gpu, quantize, bad, message):
    program = parse(product())
    samples = [] if bad is None else [{"x": temporary(0)}, bad]
    with pytest.raises(RuntimeError, match=message):
        quantize(program, gpu, [{name: argument(x) for name, x in sample.items()} for sample in samples])
    assert program == parse(product())
    program.compile(gpu)
    assert relative_error(program.run({"x": temporary(1)})[0], temporary(1) @ matrix(0, 32, 32)) < 1e-5
    with pytest.raises(RuntimeError, match="not yet compiled"):
        quantize(program, gpu, samples)


@on_hardware
def test_zeros_calibrate_cleanly(gpu):
    program = parse(product())
    zeros = {"x": migraphx.fill_argument(program.get_parameter_shapes()["x"], 0)}
    migraphx.quantize_int8(program, gpu, [zeros])
    program.compile(gpu)
    assert set(program.run(zeros)[0].tolist()) == {0}


def test_autocast_fp8():
    text = "g (float8e4m3fn[2] x) => (float8e4m3fn[2] y) { y = Identity (x) }"
    program = parse(parse_model(text, opset=21))
    migraphx.autocast_fp8(program)
    assert program.get_output_shapes() == [program.get_parameter_shapes()["x"]] == [migraphx.shape(lens=[2])]
    program.compile(migraphx.get_target("ref"))
    x = np.float32([1.1, 33]).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert program.run({"x": x})[0].tolist() == x.tolist()

"""Quantizes two workloads at full size, as scripts written for MIGraphX do. Exits with 1 if a check fails.

block     fp8 from four samples: calibration time, error, and time beside fp16
detector  int8 from pointers to arrays that a loop rebinds, with exhaustive tuning: the same figures
samples   block again: memory against the number of samples, and scales from each way of building them
"""

import argparse
import ctypes
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingot import migraphx
from ingot.migraphx import argument, to_gpu
from measure import read_arrays, resident_bytes
from metrics import latency_ms, relative_error
from samples import calibration_samples

ERROR_LIMIT = 0.02
CALIBRATION_LIMIT_S = 2
COUNTS = (1, 4, 64)
GROWTH_LIMIT_MIB = 128
Sample = dict[str, argument]
failures: list[str] = []


def check(holds: bool, claim: str) -> None:
    print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)
    if not holds:
        failures.append(claim)


class Workload:
    def __init__(self, file: Path, quantize: Callable[..., None]) -> None:
        self.file, self.quantize, self.target = file, quantize, migraphx.get_target("gpu")
        self.inputs = read_arrays(file, expected=False)
        self._draws = [sample["x"] for sample in calibration_samples(file.stem, self.inputs)]

    def temporary(self, number: int) -> NDArray[Any]:
        """A new array each time. Past the first few, they are those again with a growing gain."""
        lap, draw = divmod(number, len(self._draws))
        return self._draws[draw] * np.float32(1 + lap / 64)

    def calibrated(self, samples: Iterable[Sample]) -> tuple[migraphx.program, float]:
        program = migraphx.parse_onnx(self.file)
        start = time.perf_counter()
        self.quantize(program, self.target, calibration=samples)
        return program, time.perf_counter() - start

    def measure(self, label: str, program: migraphx.program, exhaustive_tune: bool) -> tuple[float, float]:
        """The milliseconds of a request, and its error."""
        start = time.perf_counter()
        program.compile(self.target, exhaustive_tune=exhaustive_tune, offload_copy=False)
        seconds = time.perf_counter() - start
        params = {
            name: to_gpu(argument(self.inputs[name])) if name in self.inputs else migraphx.allocate_gpu(shape)
            for name, shape in program.get_parameter_shapes().items()
        }
        ms = latency_ms(lambda: program.run(params), patience_s=1)
        outputs = map(migraphx.from_gpu, program.run(params))
        error = relative_error(outputs, read_arrays(self.file, expected=True)["expected"])
        print(
            f"       {self.file.stem} {label}: {ms:.3f} ms, error {error:.2e}, compiled in {seconds:.1f} s",
            flush=True,
        )
        return ms, error

    def compare_with_fp16(self, label: str, program: migraphx.program, exhaustive_tune: bool) -> None:
        ms, error = self.measure(label, program, exhaustive_tune)
        check(error <= ERROR_LIMIT, f"{self.file.stem} {label}: the error is at most {ERROR_LIMIT}")
        half = migraphx.parse_onnx(self.file)
        migraphx.quantize_fp16(half, self.target)
        half_ms, _ = self.measure("fp16", half, exhaustive_tune)
        check(ms < half_ms, f"{self.file.stem} {label}: faster than fp16 ({half_ms / ms:.2f} times)")


def block(folder: Path) -> None:
    work = Workload(folder / "block.onnx", migraphx.quantize_fp8)
    samples = [{"x": argument(work.temporary(number))} for number in range(4)]
    _, first = work.calibrated(samples)
    program, again = work.calibrated(samples)
    claim = (
        f"block: four samples take {again:.2f} s, or {first:.2f} s with compiling the calibration's kernels"
    )
    check(again <= CALIBRATION_LIMIT_S, claim)
    work.compare_with_fp16("fp8", program, exhaustive_tune=False)


def detector(folder: Path) -> None:
    work = Workload(folder / "detector.onnx", migraphx.quantize_int8)
    program, samples = migraphx.parse_onnx(work.file), []
    for number in range(4):
        array = work.temporary(number)
        strides = [stride // array.itemsize for stride in array.strides]
        shape = migraphx.shape(type="float_type", lens=list(array.shape), strides=strides)
        samples.append({"x": migraphx.argument_from_pointer(shape, array.ctypes.data)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        migraphx.quantize_int8(program, work.target, calibration=samples)
    kept, seconds = work.calibrated([{"x": argument(work.temporary(number))} for number in range(4)])
    print(
        f"       detector: four samples take {seconds:.2f} s; {len(caught)} had been freed or reused",
        flush=True,
    )
    is_equal = program.quantization_report == kept.quantization_report
    check(is_equal, "detector: rebound arrays give the scales of arrays kept alive")
    work.compare_with_fp16("int8", program, exhaustive_tune=True)


def device_bytes_in_use(target: migraphx.target) -> int:
    if target.ingot_target != "cuda":
        return 0
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) != 0:
        raise OSError("the driver does not report its free memory")
    return total.value - free.value


def from_generator(work: Workload, count: int) -> tuple[migraphx.program, NDArray[Any]]:
    """Also the most host and device memory, in MiB, that was in use between samples."""
    levels = []

    def generate() -> Iterator[Sample]:
        for number in range(count):
            yield {"x": argument(work.temporary(number))}
            levels.append((resident_bytes()[0], device_bytes_in_use(work.target)))

    program, seconds = work.calibrated(generate())
    host, device = peak = np.max(levels, axis=0) >> 20
    print(f"       generator of {count}: {seconds:.2f} s, host {host} MiB, device {device} MiB", flush=True)
    return program, peak


def ways_of_building(work: Workload, count: int) -> dict[str, Callable[[], list[Sample]]]:
    def host(number: int) -> argument:
        return argument(work.temporary(number))

    def one_at_a_time(wait: Callable[[], None]) -> list[Sample]:
        samples = []
        for number in range(count):
            samples.append({"x": to_gpu(host(number))})
            wait()
        return samples

    return {
        "a list on the host": lambda: [{"x": host(n)} for n in range(count)],
        "a list on the device": lambda: [{"x": to_gpu(host(n))} for n in range(count)],
        "one at a time": lambda: one_at_a_time(lambda: None),
        "one at a time with gpu_sync": lambda: one_at_a_time(migraphx.gpu_sync),
        "a mix": lambda: [{"x": to_gpu(host(n)) if n % 2 else host(n)} for n in range(count)],
    }


def samples(folder: Path) -> None:
    work = Workload(folder / "block.onnx", migraphx.quantize_fp8)
    reports, peaks = {}, {}
    for count in COUNTS:
        program, peaks[count] = from_generator(work, count)
        reports[count] = program.quantization_report
    growth = int(np.max(peaks[COUNTS[-1]] - peaks[COUNTS[-2]]))
    check(
        growth <= GROWTH_LIMIT_MIB,
        f"block: memory grows by {growth} MiB from {COUNTS[-2]} samples to {COUNTS[-1]}",
    )

    def report_from(build: Callable[[], list[Sample]]) -> object:
        return work.calibrated(build())[0].quantization_report

    for count in COUNTS:
        ways = ways_of_building(work, count)
        with ThreadPoolExecutor(len(ways)) as pool:
            for way, report in zip(ways, pool.map(report_from, ways.values()), strict=True):
                check(report == reports[count], f"block: {count} as {way} give a generator's scales")


def main() -> int:
    parts = {part.__name__: part for part in (block, detector, samples)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path, help="a folder that compare.py --prepare has filled")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--target", help='what "gpu" means')
    arguments = parser.parse_args()
    migraphx.set_gpu_target(arguments.target)
    for name in arguments.only or parts:
        parts[name](arguments.models)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())

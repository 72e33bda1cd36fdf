"""Prints Ingot beside ONNX Runtime and OpenVINO on the CPU, in fp32 and on the same number of threads.

Each engine runs in a process of its own. OpenVINO is left out if it is not installed. The engine
`ingot-int8` calibrates first, which its peak of memory includes.
Exits with 1 if Ingot's error in fp32 is over 1e-4.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ingot
from compare import ERROR_LIMITS, HERE, prepare
from measure import read_arrays
from metrics import latency_ms, relative_error
from samples import calibration_samples

Inputs = dict[str, NDArray[Any]]
Request = Callable[[Inputs], Iterable[Any]]


def open_ingot(model: Path, threads: int, kernels: list[str] | None = None) -> Request:
    program = ingot.compile(model, target="cpu", threads=threads, kernels=kernels)
    return lambda inputs: program.run(inputs).values()


def open_ingot_int8(model: Path, threads: int) -> Request:
    samples = calibration_samples(model.stem, read_arrays(model, expected=False))
    program = ingot.compile(model, target="cpu", threads=threads, precision="int8", calibration=samples)
    return lambda inputs: program.run(inputs).values()


def open_onnxruntime(model: Path, threads: int) -> Request:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_openvino(model: Path, threads: int) -> Request:
    import openvino

    # Unasked, it would switch to bf16 on a processor that has it.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return lambda inputs: compiled(inputs).values()


ENGINES: dict[str, Callable[[Path, int], Request]] = {
    "ingot": open_ingot,
    "ingot-onednn": lambda model, threads: open_ingot(model, threads, ["vendor"]),
    "ingot-int8": open_ingot_int8,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}


@dataclass
class Measurement:
    ms: float
    error: float
    peak_mib: float


def measure(engine: str, model: Path, arguments: argparse.Namespace) -> Measurement:
    inputs = read_arrays(model, expected=False)
    request = ENGINES[engine](model, arguments.threads)
    outputs = request(inputs)
    if arguments.cpu_runs:
        ms = 1e3 * min(
            timeit.repeat(
                lambda: request(inputs), timer=time.process_time, repeat=arguments.cpu_runs, number=1
            )
        )
    else:
        ms = latency_ms(lambda: request(inputs))
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return Measurement(
        ms, relative_error(outputs, read_arrays(model, expected=True)["expected"]), peak_kib / 1024
    )


def parse_arguments() -> argparse.Namespace:
    installed = [name for name in ("ingot", "onnxruntime", "openvino") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("names", nargs="*", metavar="NAME", default=["resnet50_b1", "detector", "bert_b1", "block"])
    option(
        "--engines", nargs="+", choices=ENGINES, default=installed, help="the first is compared with the rest"
    )
    option("--threads", type=int, default=len(os.sched_getaffinity(0)))
    option(
        "--cpu-runs", type=int, metavar="N", help="for a busy machine: report the least CPU time of N runs"
    )
    option("--models", type=Path, default=HERE.parent / "build" / "models", help="where exports are kept")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    prepare(arguments.names, arguments.models)
    print(f"{ingot.describe_target('cpu')}, threads: {arguments.threads}")
    print(f"{'workload':14}{'engine':14}{'ms':>10}{'ratio':>8}{'error':>10}{'peak MiB':>10}")
    ratios: dict[str, list[float]] = {engine: [] for engine in arguments.engines}
    accurate = True
    for name in arguments.names:
        results: list[Measurement] = []
        for engine in arguments.engines:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(
                    measure, engine, arguments.models / f"{name}.onnx", arguments
                ).result()
            results.append(result)
            ratios[engine].append(result.ms / results[0].ms)
            accurate &= result.error <= ERROR_LIMITS["fp32"] or engine not in ("ingot", "ingot-onednn")
            figures = f"{result.ms:10.1f}{ratios[engine][-1]:8.2f}{result.error:10.1e}{result.peak_mib:10.0f}"
            print(f"{name:14}{engine:14}{figures}", flush=True)
    for engine in arguments.engines[1:]:
        print(
            f"{engine} takes {statistics.geometric_mean(ratios[engine]):.2f} times as long (geometric mean)"
        )
    return 0 if accurate else 1


if __name__ == "__main__":
    sys.exit(main())

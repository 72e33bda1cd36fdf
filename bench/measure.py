"""One measurement, in a process of its own that never imports PyTorch. Prints one JSON line.

python bench/measure.py full|profile|compile|onnxruntime MODEL.onnx OPTIONS_JSON
"""

import dataclasses
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ingot
from metrics import latency_ms, relative_error
from samples import calibration_samples


def read_arrays(model: Path, *, expected: bool) -> dict[str, NDArray[Any]]:
    with np.load(model.with_suffix(".npz")) as arrays:
        return {name: arrays[name] for name in arrays if (name == "expected") == expected}


def resident_bytes() -> tuple[int, int]:
    """The process's resident memory, and the part of it that maps files, such as libraries."""
    _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return resident * resource.getpagesize(), mapped * resource.getpagesize()


def measure_ingot(mode: str, model: Path, options: dict[str, Any]) -> dict[str, Any]:
    # Placing the inputs also starts the driver, which is no part of compiling. The host's arrays stay
    # alive so that the peak of memory so far is the present level.
    arrays = read_arrays(model, expected=False)
    inputs = {name: ingot.to_device(array, options["target"]) for name, array in arrays.items()}
    if options.get("precision") in ("int8", "fp8"):
        options = options | {"calibration": list(calibration_samples(model.stem, arrays))}
    resident_before, mapped_before = resident_bytes()

    start = time.perf_counter()
    program = ingot.compile(model, **options)
    program.run(inputs)
    result: dict[str, Any] = {"compile_s": time.perf_counter() - start}
    result["host_peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident_before
    if mode == "compile":
        return result

    result["host_library_bytes"] = resident_bytes()[1] - mapped_before
    result["weight_bytes"] = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*"))
    result["target"], result["device"] = program.target, ingot.describe_target(program.target)
    result["ms"] = latency_ms(lambda: program.run(inputs))
    outputs = [output.to_host() for output in program.run(inputs).values()]
    result["error"] = relative_error(outputs, read_arrays(model, expected=True)["expected"])
    result["stats"] = program.stats()
    if mode == "profile":
        result["steps"] = [dataclasses.asdict(step) for step in program.profile(inputs)]
    return result


def measure_onnxruntime(model: Path) -> dict[str, Any]:
    import onnxruntime

    inputs = read_arrays(model, expected=False)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    ms = latency_ms(lambda: session.run(None, inputs))
    expected = read_arrays(model, expected=True)["expected"]
    return {"ms": ms, "error": relative_error(session.run(None, inputs), expected)}


def main(mode: str, model: str, options: str) -> None:
    if mode == "onnxruntime":
        print(json.dumps(measure_onnxruntime(Path(model))))
    else:
        print(json.dumps(measure_ingot(mode, Path(model), json.loads(options))))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])

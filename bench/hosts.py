"""Times Ingot inside PyTorch or ONNX Runtime beside Ingot alone. Prints one JSON line a workload.

    python bench/hosts.py torch|onnxruntime FOLDER NAME... [--target cuda] [--precision fp16]

FOLDER holds what bench/workloads.py exports. A time is the median wall clock of one request and the wait for
its result. For a cold `compile_s`, point INGOT_CACHE_DIR at an empty folder and name one workload.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ingot
from measure import read_arrays
from metrics import latency_ms, relative_error

Requests = dict[str, Callable[[], object]]


def alone(model: Path, options: dict[str, Any], *, on_device: bool) -> Callable[[], object]:
    program = ingot.compile(model, **options)
    inputs: dict[str, Any] = read_arrays(model, expected=False)
    if on_device:
        inputs = {name: ingot.to_device(array, options["target"]) for name, array in inputs.items()}
    return lambda: program.run(inputs)


def in_torch(name: str, options: dict[str, Any]) -> tuple[Requests, dict[str, float]]:
    import torch

    import workloads

    device = "cpu" if options["target"] == "cpu" else "cuda"
    torch.backends.cudnn.allow_tf32 = False
    model, inputs = workloads.load(name)
    model, inputs = model.to(device), tuple(x.to(device) for x in inputs)
    function = torch.compile(model, backend="ingot", fullgraph=True, options=options | {"fallback": False})
    wait = torch.get_device_module(device).synchronize
    start = time.perf_counter()
    actual = workloads.flat(function(*inputs)).cpu()
    facts = {"compile_s": time.perf_counter() - start}
    facts["error"] = relative_error([actual.numpy()], workloads.flat(model(*inputs)).cpu().numpy())

    # The same graph with nothing behind it shows what PyTorch's own checks and calls cost.
    empty = torch.compile(model, backend=lambda graph, examples: _returning(graph(*examples)), fullgraph=True)
    return {
        "torch_ms": lambda: (function(*inputs), wait()),
        "empty_backend_ms": lambda: (empty(*inputs), wait()),
    }, facts


def _returning(results: object) -> Callable[..., object]:
    return lambda *_: results


def in_onnxruntime(model: Path, options: dict[str, Any]) -> tuple[Requests, dict[str, float]]:
    import onnxruntime

    def open_session(**more: bool) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        ingot.ort.add_provider(settings, options | more)
        return onnxruntime.InferenceSession(model, settings, enable_fallback=False)

    inputs, session = read_arrays(model, expected=False), open_session()
    outputs = session.run(None, inputs)
    facts = {"error": relative_error(outputs, read_arrays(model, expected=True)["expected"])}
    requests: Requests = {"session_ms": lambda: session.run(None, inputs)}
    if options["target"] == "cuda":
        bound = open_session(device_io=True)
        binding = bound.io_binding()
        place = {"device_type": "gpu", "device_id": 0, "vendor_id": 0x10DE}
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, **place))
        for info, array in zip(bound.get_outputs(), outputs, strict=True):
            value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(array), **place)
            binding.bind_ortvalue_output(info.name, value)
        requests["bound_ms"] = lambda: bound.run_with_iobinding(binding)
    return requests, facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("host", choices=["torch", "onnxruntime"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    options = {"target": arguments.target, "precision": arguments.precision}
    for name in arguments.names:
        model = arguments.folder / f"{name}.onnx"
        if arguments.host == "torch":
            requests, facts = in_torch(name, options)
        else:
            requests, facts = in_onnxruntime(model, options)
            requests["alone_from_host_ms"] = alone(model, options, on_device=False)
        requests["alone_ms"] = alone(model, options, on_device=True)
        facts |= {column: latency_ms(request) for column, request in requests.items()}
        print(json.dumps({"workload": name} | {key: float(f"{value:.4g}") for key, value in facts.items()}))


if __name__ == "__main__":
    main()

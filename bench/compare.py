"""Prints Ingot beside its peers: time, error, compile time and memory.

Exits with 1 if a measurement failed, or an error is over its precision's limit.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ingot
import report
from report import Result

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())
NAMES = [*RECORDED["workloads"], *RECORDED["others"]]
ERROR_LIMITS = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 3e-2, "int8": 0.02, "fp8": 0.02}
RESNET_INT8_ERROR_LIMIT = 0.05
PYTORCH_MODES = {"eager": "eager", "torch.compile": "compile"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default the first six")
    option("--target", default="auto")
    option("--precision", help="one, or several with commas (default: fp16 on a GPU, fp32 on the CPU)")
    option("--kernels", action="append", help="all, or families with commas; repeat it to compare sets")
    option("--tune", default="quick")
    option("--replay")
    option("--models", type=Path, default=HERE.parent / "build" / "models", help="where exports are kept")
    option("--peers", action="store_true", help="measure the peers here, instead of quoting an H100's times")
    option("--profile", action="store_true", help="also print the time of each step")
    option("--no-warm", action="store_true", help="skip the second process, which compiles from the cache")
    option("--prepare", action="store_true", help="only export the workloads")
    option("--timeout", type=float, default=900, help="seconds allowed for one measurement")
    option("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    arguments.names = arguments.names or list(RECORDED["workloads"])
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no workload is named {unknown[0]}: choose from {', '.join(NAMES)}")
    if unknown := [name for name in (arguments.precision or "fp32").split(",") if name not in ERROR_LIMITS]:
        parser.error(f"no precision is named '{unknown[0]}': choose from {', '.join(ERROR_LIMITS)}")
    return arguments


def prepare(names: list[str], folder: Path) -> None:
    """Exports the workloads that the folder lacks, side by side. A failure shows when one is measured."""
    missing = [
        name for name in names if not all((folder / f"{name}.{end}").exists() for end in ("onnx", "npz"))
    ]
    if not missing:
        return
    print(f"exporting {', '.join(missing)} to {folder}", flush=True)
    cores = len(os.sched_getaffinity(0))
    workers = min(cores, len(missing))
    environment = {"OMP_NUM_THREADS": str(-(-cores // workers)), **os.environ}

    def export(name: str) -> None:
        command = [sys.executable, str(HERE / "workloads.py"), str(folder), name]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            print(f"exporting {name} FAILED:\n{done.stderr}", file=sys.stderr)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(export, missing))


def run_script(script: str, words: list[str], timeout: float, **environment: str) -> Result:
    """The JSON that a script prints last, or else {"failure": why}. Its standard error passes through."""
    command = [sys.executable, "-X", "faulthandler", str(HERE / script), *words]
    try:
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"failure": f"{script} {words[0]} took over {timeout:g} s"}
    if done.returncode != 0:
        return {"failure": f"{script} {words[0]} ended with status {done.returncode}"}
    result: Result = json.loads(done.stdout.splitlines()[-1])
    return result


def measure_ingot(model: Path, options: dict[str, Any], arguments: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as cache:

        def measure(mode: str) -> Result:
            words = [mode, str(model), json.dumps(options)]
            # NVRTC has a cache of its own, in the driver's.
            return run_script(
                "measure.py", words, arguments.timeout, INGOT_CACHE_DIR=cache, CUDA_CACHE_PATH=cache
            )

        result = measure("profile" if arguments.profile else "full")
        if "failure" not in result and not arguments.no_warm:
            warm = measure("compile")
            result |= warm if "failure" in warm else {f"warm_{key}": value for key, value in warm.items()}
    limit = ERROR_LIMITS[options["precision"]]
    if options["precision"] == "int8" and model.stem.startswith("resnet50"):
        limit = RESNET_INT8_ERROR_LIMIT
    if not result.get("error", 0) <= limit:  # A NaN fails too.
        result["failure"] = f"the error is over {limit:g}"
    return result


def measure_peers(model: Path, precision: str, peer: str, timeout: float) -> dict[str, Result]:
    if peer == "onnxruntime":
        return {peer: run_script("measure.py", [peer, str(model), "{}"], timeout)}
    if precision == "int8":  # torch.compile has no int8 convolutions on a GPU.
        return {}
    return {
        label: run_script("peers.py", [mode, precision, model.stem], timeout)
        for label, mode in PYTORCH_MODES.items()
    }


def compare(name: str, options: dict[str, Any], peer: str, arguments: argparse.Namespace) -> Result:
    model, precision = arguments.models / f"{name}.onnx", options["precision"]
    result = {"workload": name, "options": options, "peer": peer} | measure_ingot(model, options, arguments)
    if arguments.peers:
        result["peers"] = measure_peers(model, precision, peer, arguments.timeout)
    elif RECORDED["device"] in result.get("device", ""):
        result["peers"] = RECORDED["workloads"].get(name, {}).get(precision, {})
    else:
        result["peers"] = {}
    return result


def main() -> int:
    arguments = parse_arguments()
    prepare(arguments.names, arguments.models)
    if arguments.prepare:
        return 0
    print(ingot.describe_target(arguments.target))
    on_gpu = ingot.to_device(b"\0", arguments.target).device != "cpu"
    peer = "torch.compile" if on_gpu else "onnxruntime"
    precisions = (arguments.precision or ("fp16" if on_gpu else "fp32")).split(",")
    kernel_sets = [None if names == "all" else names.split(",") for names in arguments.kernels or ["all"]]

    everything: list[Result] = []
    for precision, kernels in itertools.product(precisions, kernel_sets):
        options = {name: getattr(arguments, name) for name in ("target", "tune", "replay")}
        options |= {"precision": precision, "kernels": kernels}
        print(report.heading(options, peer), flush=True)
        results: list[Result] = []
        for name in arguments.names:
            results.append(compare(name, options, peer, arguments))
            print(report.row(results[-1]), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(everything + results, indent=1))
        print(report.summary(results), flush=True)
        for result in results:
            if "steps" in result:
                print(report.steps(result), flush=True)
        everything += results
    print(f"\n{report.LEGEND}")
    return int(any("failure" in result for result in everything))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ingot.Error as error:
        sys.exit(f"compare.py: {error}")

"""Compiles the workloads for AMD's chips, with no GPU and an empty cache, and inspects the code objects.

Exits with 1 if a matrix kernel spills or lacks matrix instructions, or a saved program compiles anything.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import ingot
from code_objects import read_code_objects

HERE = Path(__file__).parent
NETWORKS = ("block", "detector", "resnet50_b1", "resnet50_b64", "bert_b1", "bert_b32")
CASES = (
    *(f"{name}:fp16" for name in NETWORKS),
    "block:fp8",
    "detector:fp32",
    "detector:int8",
    "inverse:fp32",
)
INVERSE = """<ir_version: 10, opset_import: ["" : 20, "ingot" : 1]>
inverse (float[48000,48000] a) => (float[48000,48000] b) {
    factor, status = ingot.Cholesky (a)
    b = ingot.CholeskyInverse (factor)
}"""


def model_file(name: str, precision: str, folder: Path) -> Path:
    """Exports or calibrates it, the first time."""
    file = folder / f"{name}.onnx"
    if name == "inverse":
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(onnx.parser.parse_model(INVERSE), file)
    elif not file.exists():
        subprocess.run([sys.executable, HERE / "workloads.py", folder, name], check=True)
    if precision not in ("int8", "fp8"):
        return file
    quantized = folder / f"{name}-{precision}.onnx"
    if not quantized.exists():
        sample = {"x": np.load(folder / f"{name}.npz")["x"]}
        ingot.quantize(file, precision, [sample], target="cpu").save(quantized)
    return quantized


def processor_seconds() -> float:
    return sum(os.times()[:4])


def measure(case: str, chip: str, models: Path) -> list[str]:
    """Prints a row, and returns the faults."""
    name, precision = case.split(":")
    file = model_file(name, precision, models)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["INGOT_CACHE_DIR"] = str(folder / "cache")
        wall, processor = time.perf_counter(), processor_seconds()
        program = ingot.compile(file, target=f"hip:{chip}", precision=precision, dump=folder / "dump")
        wall, processor = time.perf_counter() - wall, processor_seconds() - processor
        kernels = read_code_objects(folder / "dump")
        program.save(folder / "program")
        os.environ["INGOT_CACHE_DIR"] = str(folder / "another cache")
        recompiled = ingot.load(folder / "program").stats()["kernels_compiled"]
    on_unit = [kernel for kernel in kernels if kernel.matrix_instructions]
    instructions = sorted({name for kernel in on_unit for name in kernel.matrix_instructions})
    print(
        f"{case:<18} {chip:<8} {wall:6.1f} {processor:6.1f} {len(kernels):7} {len(on_unit):7}",
        f"{max(kernel.registers for kernel in kernels):9}  {' '.join(instructions)}",
        flush=True,
    )
    faults = [fault for kernel in kernels for fault in kernel.faults()]
    faults += [f"loading it compiled {recompiled} kernels"] if recompiled else []
    return [f"{case} on {chip}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME:PRECISION")
    parser.add_argument("--chips", default="gfx942,gfx950,gfx1102", help="with commas")
    parser.add_argument("--models", type=Path, default=HERE.parent / "build" / "models", help="for exports")
    arguments = parser.parse_args()
    print(f"{'workload':<18} {'chip':<8} wall s  CPU s kernels on unit registers  instructions")
    pairs = itertools.product(arguments.cases, arguments.chips.split(","))
    if faults := [fault for case, chip in pairs for fault in measure(case, chip, arguments.models)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()

"""Runs a script whose `import migraphx` and `import onnx_migraphx` then get Ingot."""

import argparse
import runpy
import sys
from pathlib import Path

import ingot
from ingot import migraphx
from ingot.migraphx import onnx_migraphx


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ingot.migraphx", description=__doc__)
    parser.add_argument("--target", help='what "gpu" means, such as cpu (default: the GPU that is present)')
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if not Path(options.script).is_file():
        parser.error(f"there is no file '{options.script}'")
    try:
        migraphx.set_gpu_target(options.target)
    except ingot.Error as error:
        parser.error(str(error))

    sys.modules["migraphx"] = migraphx
    sys.modules["onnx_migraphx"] = onnx_migraphx
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()

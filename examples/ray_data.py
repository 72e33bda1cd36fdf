"""Scores the rows of a .npy file with a model of one input, on several replicas under Ray Data."""

import argparse

import ray

import ingot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file whose input has a free batch size")
    parser.add_argument("rows", help="a .npy file, or a folder of them")
    parser.add_argument("results", help="a folder for Parquet files")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--target", default="auto")
    arguments = parser.parse_args()

    program = ingot.compile(arguments.model, arguments.target)
    name = program.inputs[0].name
    rows = ray.data.read_numpy(arguments.rows).map_batches(
        lambda batch: {name: batch["data"], "row": batch["data"]}
    )
    ingot.ray.map_batches(rows, program, replicas=arguments.replicas).write_parquet(arguments.results)


if __name__ == "__main__":
    main()

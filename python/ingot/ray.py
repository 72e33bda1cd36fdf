"""Runs a Program on a Ray cluster, with one replica to a device."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from ingot._compile import Path, load
from ingot._core import Program
from ingot._errors import InputError, OptionError, UnsupportedError

__all__ = ["deployment", "map_batches"]

Batch = dict[str, NDArray[Any]]


def _stateless(program: Program) -> Program:
    if program.stats()["state_tensors"]:
        raise UnsupportedError(
            "the program has state, but a replica gets unrelated requests in any order: "
            "load it in an actor of your own, with a State for each stream"
        )
    return program


def _shipped(
    program: Program | Path, target: str | None, threads: int
) -> tuple[list[Any], str, dict[str, int]]:
    """What a replica loads, the target that it loads it for, and the resources that it takes."""
    if target is None and not isinstance(program, Program):
        raise OptionError("a saved program needs target=, which decides whether a replica takes a GPU")
    if isinstance(program, Program):
        # In a list, the reference reaches each replica as it is, and the weights are stored once.
        source, target = ray.put(_stateless(program).serialize()), target or program.target
    else:
        source = os.path.abspath(program)
    if target not in ("cpu", "ref", "cuda", "hip"):
        raise OptionError(f"target is '{target}', but for a cluster it must be cpu, ref, cuda or hip")
    return [source], target, {"num_cpus": threads, "num_gpus": int(target in ("cuda", "hip"))}


class _Replica:
    def __init__(self, source: list[Any], target: str) -> None:
        saved = source[0] if isinstance(source[0], str) else ray.get(source[0])
        self._program = _stateless(load(saved, target, device=0))  # Ray shows a replica its own GPU alone.
        self._types = {each.name: each.dtype for each in self._program.inputs}

    def run(self, inputs: Mapping[str, Any]) -> Batch:
        return {name: np.asarray(value) for name, value in self._program.run(inputs).items()}


class _Rows(_Replica):
    def __call__(self, batch: Batch) -> Batch:
        if missing := [name for name in self._types if name not in batch]:
            raise InputError(f"the dataset has the columns {list(batch)}, but the model needs {missing}")
        rows = len(next(iter(batch.values())))
        outputs = self.run({name: batch[name] for name in self._types})
        others = {name: column for name, column in batch.items() if name not in self._types}
        for name, output in outputs.items():
            if output.shape[:1] != (rows,):
                raise InputError(
                    f"output '{name}' has the shape {output.shape}, but the batch has {rows} rows"
                )
            if name in others:
                raise InputError(f"output '{name}' would replace the dataset's column of that name")
        return others | outputs


class _Requests(_Replica):
    async def __call__(self, request: Any) -> Any:
        """Answers a JSON object of nested lists, by input name, with one by output name."""
        from starlette.concurrency import run_in_threadpool
        from starlette.responses import JSONResponse

        try:
            outputs = await run_in_threadpool(self.run, self._arrays(await request.json()))
        except (InputError, ValueError, OverflowError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return JSONResponse({name: _as_json(output) for name, output in outputs.items()})

    def _arrays(self, body: object) -> Batch:
        if not isinstance(body, dict):
            raise InputError(f"the body must be a JSON object with the keys {list(self._types)}")
        arrays = {}
        for name, value in body.items():
            given = np.asarray(value)
            if given.dtype.kind not in "biuf":
                raise InputError(f"input '{name}' must hold numbers")
            with np.errstate(over="ignore", invalid="ignore"):
                array = arrays[name] = given.astype(self._types.get(name) or given.dtype)
            is_lost = (
                array != given if array.dtype.kind in "biu" else np.isfinite(given) & ~np.isfinite(array)
            )
            if is_lost.any():
                raise InputError(f"input '{name}' holds numbers that {array.dtype} cannot")
        return arrays


def _as_json(array: NDArray[Any]) -> object:
    """JSON has no NaN and no infinity, so those are null."""
    if array.dtype.kind in "biu":
        return array.tolist()
    wide = array.astype(np.float64)
    return np.where(np.isfinite(wide), wide.astype(object), np.array(None)).tolist()


def map_batches(
    dataset: Any,
    program: Program | Path,
    *,
    replicas: int = 1,
    batch_size: int = 32,
    target: str | None = None,
    threads: int = 1,
) -> Any:
    """A Ray Dataset in which the columns named as the model's inputs give way to its outputs.

    Args:
        program: A Program, or the path of a saved one that every node can read.
        target: "cpu", "cuda" or "hip"; by default, the Program's. For a GPU, each replica takes one.
        threads: The processors that each replica takes, and uses unless the Program has `threads` of its own.
    """
    source, target, resources = _shipped(program, target, threads)
    return dataset.map_batches(
        _Rows,
        fn_constructor_args=(source, target),
        compute=ray.data.ActorPoolStrategy(size=replicas),
        batch_size=batch_size,
        batch_format="numpy",
        **resources,
    )


def deployment(
    program: Program | Path, *, replicas: int = 1, target: str | None = None, threads: int = 1, **options: Any
) -> Any:
    """An application for `ray.serve.run`, which answers `handle.run.remote(inputs)` and JSON over HTTP.

    The arguments are those of `map_batches`, and `options` go to `ray.serve.deployment`.
    """
    from ray import serve

    source, target, resources = _shipped(program, target, threads)
    options["ray_actor_options"] = resources | options.get("ray_actor_options", {})
    options = {"name": "ingot", "num_replicas": replicas} | options
    return serve.deployment(**options)(_Requests).bind(source, target)

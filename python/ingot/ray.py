"""Runs a Program on a Ray cluster, with one replica to a device."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from numpy.typing import NDArray

from ingot._compile import Path, load
from ingot._core import Program
from ingot._errors import InputError, OptionError, UnsupportedError

if TYPE_CHECKING:
    from ingot.serve import Access, Settings

__all__ = ["deployment", "map_batches"]

Batch = dict[str, NDArray[Any]]

# Ray's own default of 5 would leave a replica nothing to batch.
_MOST_ONGOING = 256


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


class _Rows:
    def __init__(self, source: list[Any], target: str) -> None:
        saved = source[0] if isinstance(source[0], str) else ray.get(source[0])
        self._program = _stateless(load(saved, target, device=0))  # Ray shows a replica its own GPU alone.
        self._names = [each.name for each in self._program.inputs]

    def __call__(self, batch: Batch) -> Batch:
        if missing := [name for name in self._names if name not in batch]:
            raise InputError(f"the dataset has the columns {list(batch)}, but the model needs {missing}")
        rows = len(next(iter(batch.values())))
        results = self._program.run({name: batch[name] for name in self._names})
        outputs = {name: np.asarray(value) for name, value in results.items()}
        others = {name: column for name, column in batch.items() if name not in self._names}
        for name, output in outputs.items():
            if output.shape[:1] != (rows,):
                raise InputError(
                    f"output '{name}' has the shape {output.shape}, but the batch has {rows} rows"
                )
            if name in others:
                raise InputError(f"output '{name}' would replace the dataset's column of that name")
        return others | outputs


class _Requests:
    """`sources` has, by name, the path of a model or a reference to a Program's bytes."""

    def __init__(
        self, sources: Mapping[str | None, Any], target: str, flags: list[str], settings: Any, access: Any
    ) -> None:
        from starlette.responses import Response

        from ingot.serve._replica import Replica

        models = {
            name: x if isinstance(x, str) else load(ray.get(x), target, device=0)
            for name, x in sources.items()
        }
        self._replica = Replica(models, [*flags, "--target", target, "--device", "0"], settings, access)
        for served in self._replica.programs:
            _stateless(served.program)
        application = self._replica.application

        class Delegated(Response):
            """Ray calls a Response as an ASGI application."""

            async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
                await application(scope, receive, send)

        self._response = Delegated()

    async def run(self, inputs: Mapping[str, Any]) -> Batch:
        return await self._replica.run(inputs)

    async def __call__(self, request: Any) -> Any:
        return self._response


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
    program: Program | Path | Mapping[str, Program | Path],
    *,
    replicas: int = 1,
    target: str | None = None,
    threads: int = 1,
    flags: Sequence[str] = (),
    settings: "Settings | None" = None,
    access: "Access | None" = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, in which each replica runs what `ingot serve` does over HTTP.

    It also answers `handle.run.remote(inputs)`, and plain JSON at any other path, with its first Program.
    The other arguments are those of `map_batches`, and `options` go to `ray.serve.deployment`.

    Args:
        program: A Program, anything that `ingot serve` takes for a model, or a dict of those by name.
        flags: How files are compiled and language models loaded, as in ["--precision", "fp16"].
        settings: By default, requests wait in a replica for as long as they must.
        access: By default, any Host header is allowed, and there is no API key.
    """
    from ray import serve

    from ingot.serve._flags import parse_flags

    named = dict(program) if isinstance(program, Mapping) else {None: program}
    if not named:
        raise OptionError("there is no model to serve")
    sources = {}
    for name, model in named.items():
        (source,), target, resources = _shipped(model, target, threads)
        # A name on the Hugging Face hub is no path.
        is_on_hub = isinstance(model, str) and "." not in model[:1] and not os.path.exists(model)
        sources[name or (options.get("name", "ingot") if isinstance(model, Program) else None)] = (
            model if is_on_hub else source
        )
    parse_flags(flags)  # A mistake is raised here, and not in each replica.
    options["ray_actor_options"] = resources | options.get("ray_actor_options", {})
    options = {"name": "ingot", "num_replicas": replicas, "max_ongoing_requests": _MOST_ONGOING} | options
    return serve.deployment(**options)(_Requests).bind(sources, target, list(flags), settings, access)

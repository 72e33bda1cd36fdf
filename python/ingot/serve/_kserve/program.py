"""A Program behind its batcher, as both HTTP and gRPC serve it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingot import _core
from ingot._batcher import Batcher
from ingot._core import Program, State
from ingot._errors import Error, InputError, ModelError, OutOfMemoryError, UnsupportedError
from ingot._records import ValueInfo
from ingot._setup import log
from ingot.serve._kserve import samples, tensors
from ingot.serve._kserve.config import Config, TensorConfig
from ingot.serve._kserve.sequences import Sequences, Step
from ingot.serve._kserve.tensors import Array
from ingot.serve._metrics import Metrics
from ingot.serve._settings import MOST_SECONDS, Settings

Parameters = Mapping[str, Any]


def _describe(value: ValueInfo) -> TensorConfig:
    sizes = (-1,) if value.shape is None else value.shape
    return TensorConfig(
        tensors.datatype_of(value.dtype), tuple(n if isinstance(n, int) else -1 for n in sizes)
    )


def _fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    return len(shape) == len(pattern) and all(
        a == b or -1 in (a, b) for a, b in zip(shape, pattern, strict=True)
    )


def _reshaped(array: Array, pattern: Sequence[int], wanted: Sequence[int]) -> Array:
    """The free sizes of the one pattern are those of the other, in order."""
    free = iter([size for size, fixed in zip(array.shape, pattern, strict=True) if fixed == -1])
    return array.reshape([next(free, -1) if size == -1 else size for size in wanted])


def _check_config(role: str, configs: Mapping[str, TensorConfig], values: Sequence[ValueInfo]) -> None:
    by_name = {value.name: value for value in values}
    for name, config in configs.items():
        if name not in by_name:
            raise ModelError(f"config.pbtxt has the {role} '{name}', but the model's are {list(by_name)}")
        value, shape = by_name[name], config.shape if config.model_shape is None else config.model_shape
        own = _describe(value)
        if own.datatype not in (config.datatype, "INVALID") or not (
            value.shape is None or _fits(shape, own.shape)
        ):
            raise ModelError(
                f"config.pbtxt makes the {role} '{name}' {config.datatype}{list(shape)}, but the model's is "
                f"{own.datatype}{list(own.shape)}"
            )


class ServedProgram:
    """Warm once it is made."""

    def __init__(
        self, name: str, version: str, program: Program, config: Config, settings: Settings, metrics: Metrics
    ) -> None:
        self.name, self.version, self.program, self.config = name, version, program, config
        self._declared = program.inputs
        if sequences := [value.name for value in (*program.inputs, *program.outputs) if value.is_sequence]:
            raise UnsupportedError(f"'{sequences[0]}' is a sequence, but the protocol has only tensors")
        self._state_inputs = _core.state_inputs_of(program)
        _check_config("input", config.inputs, program.inputs)
        _check_config("output", config.outputs, program.outputs)
        fed = [value for value in program.inputs if value.name not in config.controls]
        self.inputs = {value.name: config.inputs.get(value.name) or _describe(value) for value in fed}
        self.outputs = config.outputs or {value.name: _describe(value) for value in program.outputs}
        self.optional_inputs = {value.name for value in fed if value.is_optional}

        rows = settings.max_batch_size if config.max_batch_size is None else config.max_batch_size
        self.max_queue_delay = config.max_queue_delay or settings.max_queue_delay
        self.batcher = Batcher(
            program,
            max_batch_size=max(rows, 1),
            max_queue_delay=self.max_queue_delay,
            preferred_batch_sizes=config.preferred_batch_sizes,
            max_queue_size=config.max_queue_size or settings.max_queue_size,
            workers=config.workers,
        )
        patience = config.max_queue_time or self.max_queue_delay + settings.max_queue_time
        self._timeout_us = round(1e6 * min(patience, MOST_SECONDS))
        self.sequences = None
        if self._state_inputs or config.has_sequences:
            self.sequences = Sequences(settings, config.sequence_timeout or settings.sequence_timeout)
        self.joins = self._warm_up() and rows > 1
        shapes = [each.shape for each in (*self.inputs.values(), *self.outputs.values())]
        has_batch = bool(self.inputs) and all(shape[:1] == (-1,) for shape in shapes)
        # As Triton means it: with 0, clients see no batch axis.
        self.max_batch_size = rows if config.max_batch_size is not None or has_batch else 0
        self.compute_ns = 0
        self.meter = metrics.add(name, version, self._readings)

    def _warm_up(self) -> bool:
        """Returns whether such requests are joined."""
        if self.config.samples:
            given = [
                {name: each[name] for name in each if name in self.inputs} for each in self.config.samples
            ]
            return any([self._warm_up_with(self._for_model(sample)) for sample in given])  # noqa: C419
        fixed = {
            name: each.shape if each.model_shape is None else each.model_shape
            for name, each in self.config.inputs.items()
        }
        problem: Error = InputError("an input declares no type or no rank")
        for sample in samples.guesses([each for each in self._declared if each.name in self.inputs], fixed):
            try:
                return self._warm_up_with(sample)
            except (InputError, UnsupportedError, OutOfMemoryError) as error:
                problem = error
        log(logging.WARNING, f"'{self.name}' is not warm, as no made-up request suits it: {problem}")
        return False

    def _warm_up_with(self, sample: dict[str, Array]) -> bool:
        sample = sample | self._controls(Step(1, True, False))
        joins = self.batcher.warmup(sample, state=self._new_state(sample))
        # Clients need the rank of each output, which a model may leave out.
        if unknown := [x.name for x in self.program.outputs if x.shape is None and not self.config.outputs]:
            outputs = self.program.run(sample, state=self._new_state(sample))
            for name in (name for name in unknown if isinstance(outputs[name], _core.Tensor)):
                rank = len(outputs[name].shape)
                self.outputs[name] = TensorConfig(tensors.datatype_of(outputs[name].dtype), (-1,) * rank)
        return joins

    def _new_state(self, request: Mapping[str, Array]) -> State:
        given = self.config.first_values
        try:
            return self.program.new_state(given)
        except InputError:
            others = [value for value in self._state_inputs if value.name not in given]
            return self.program.new_state(samples.empty_caches(others, self._declared, request) | given)

    def _controls(self, step: Step) -> dict[str, Array]:
        inputs, ranks = {}, {value.name: len(value.shape or ()) for value in self._declared}
        for name, control in self.config.controls.items():
            if control.kind != "CORRID":
                value = control.values[int({"START": step.starts, "END": step.ends}.get(control.kind, True))]
            elif isinstance(step.sequence, int) and step.sequence <= np.iinfo(control.values.dtype).max:
                value = step.sequence
            else:
                raise InputError(f"sequence_id must be a number that {control.values.dtype} can hold")
            inputs[name] = np.full([1] * ranks.get(name, 1), value, control.values.dtype)
        return inputs

    def _for_model(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Applies a repository's limits and reshapes."""
        limit = self.config.max_batch_size
        if limit and len(rows := {array.shape[:1] for array in inputs.values()}) > 1:
            raise InputError(f"the inputs must have one batch size, but have {sorted(map(list, rows))}")
        for name, array in inputs.items():
            if name in self.config.controls:
                raise InputError(f"input '{name}' is a control, which the server fills")
            if limit and array.ndim and len(array) > limit:
                raise InputError(f"input '{name}' has {len(array)} rows, but max_batch_size is {limit}")
            if config := self.config.inputs.get(name):
                if not _fits(array.shape, config.shape):
                    raise InputError(
                        f"input '{name}' is {list(array.shape)}, but must be {list(config.shape)}"
                    )
                if config.model_shape is not None:
                    inputs[name] = _reshaped(array, config.shape, config.model_shape)
        return inputs

    def _limited(self, timeout_us: int) -> int:
        return min(timeout_us or self._timeout_us, self._timeout_us)

    async def run(
        self, inputs: Mapping[str, Any], state: State | None = None, timeout_us: int = 0
    ) -> dict[str, Any]:
        """In the model's own terms."""
        outputs, queue_ns, compute_ns = await self.batcher._reply(inputs, state, self._limited(timeout_us))
        self.meter.waits.add(queue_ns)
        self.compute_ns += compute_ns
        return outputs

    async def infer(
        self, inputs: dict[str, Array], wanted: Mapping[str, Parameters], parameters: Parameters
    ) -> dict[str, Array]:
        """`wanted` has the parameters of each output. If it is empty, all are given."""
        for name, asked in wanted.items():
            if name not in self.outputs:
                raise InputError(f"the model has no output '{name}'; its outputs are {list(self.outputs)}")
            refuse_shared_memory(asked)
            if "classification" in asked:
                _count("classification", asked)
        timeout_us = _count("timeout", parameters) if "timeout" in parameters else 0
        if self.config.max_batch_size is not None or self.config.controls:
            inputs = self._for_model(inputs)
        if self.sequences is None:
            outputs = await self.run(inputs, None, timeout_us)
        else:
            step = Step.of(parameters)
            inputs |= self._controls(step)
            patience = self._limited(timeout_us) / 1e6
            async with self.sequences.turn(step, lambda: self._new_state(inputs), patience) as state:
                outputs = await self.run(inputs, state, timeout_us)

        results = {}
        for name in wanted or self.outputs:
            if outputs[name] is None:
                continue
            array, config = np.asarray(outputs[name]), self.outputs[name]
            if tensors.datatype_of(array.dtype) == "INVALID":
                raise UnsupportedError(
                    f"output '{name}' is {array.dtype}, which the protocol lacks: see --io-type"
                )
            if config.model_shape is not None:
                array = _reshaped(array, config.model_shape, config.shape)
            if wanted and (count := wanted[name].get("classification")):
                array = tensors.classified(array, count, self.max_batch_size > 0, config.labels)
            results[name] = array
        return results

    def _readings(self) -> dict[str, Any]:
        stats = self.batcher.stats()
        readings = {"queue_length": stats["waiting"], "batches": stats["batches"]}
        readings["plans"] = self.program.stats()["plans"]
        return readings if self.sequences is None else readings | {"sequences": len(self.sequences)}


def _count(name: str, parameters: Parameters) -> int:
    value = parameters[name]
    if type(value) is not int or value < 0:
        raise InputError(f"the parameter {name} must be a whole number, 0 or more")
    return value


def refuse_shared_memory(parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise InputError("shared memory is not supported: send tensors in the request")

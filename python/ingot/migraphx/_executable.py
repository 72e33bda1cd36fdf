"""A compiled program under MIGraphX's calling conventions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ingot
from ingot import _core
from ingot.migraphx._argument import argument, live_tensor
from ingot.migraphx._shape import shape
from ingot.migraphx._signature import Output


def with_rank(tensor: ingot.Tensor, is_scalar: bool) -> ingot.Tensor:
    """MIGraphX has no rank 0: a scalar comes as one element along one axis."""
    return _core.strided(tensor, [], []) if is_scalar and tensor.shape == (1,) else tensor


@dataclass
class Executable:
    program: ingot.Program
    target_name: str
    find_outputs: Callable[[], list[Output]]
    buffer_names: dict[str, str] | None
    """The parameter for each output that may have one. None with `offload_copy`."""

    def __post_init__(self) -> None:
        if self.program.stats()["state_tensors"]:
            raise ingot.UnsupportedError(
                "the model has state, which MIGraphX's programs lack: use ingot.compile or ingot.load"
            )

    @cached_property
    def outputs(self) -> list[Output]:
        return self.find_outputs()

    @cached_property
    def buffers(self) -> dict[str, Output]:
        """By parameter name."""
        names = self.buffer_names
        if not names:
            return {}
        return {names[each.name]: each for each in self.outputs if each.name in names and each.is_sized}

    @cached_property
    def _scalars(self) -> set[str]:
        return {info.name for info in (*self.program.inputs, *self.program.outputs) if info.shape == ()}

    @cached_property
    def _output_names(self) -> list[str]:
        return [info.name for info in self.program.outputs]

    @cached_property
    def _has_fixed_outputs(self) -> bool:
        return all(
            info.shape is not None and all(isinstance(size, int) for size in info.shape)
            for info in self.program.outputs
        )

    def run(
        self, inputs: Mapping[str, shape], params: Mapping[str, object], stream: int | None
    ) -> list[argument]:
        given = {name: self._parameter(params, name, name) for name in inputs}
        out = {each.name: self._parameter(params, name, each.name) for name, each in self.buffers.items()}
        if self._has_fixed_outputs:
            results = self.program.run(given, out, stream)
        else:
            results = self.program.run(given, None, stream)
            for name, each in self.buffers.items():
                results[each.name] = _stored(results[each.name], out[each.name], name)
        return [self._result(results[name], name) for name in self._output_names]

    def _parameter(self, params: Mapping[str, object], name: str, value_name: str) -> Any:
        if name not in params:
            raise ingot.InputError(f"Parameter not found: {name}; those given are {list(params)}")
        value = params[name]
        if isinstance(value, argument):
            return with_rank(live_tensor(value, f"parameter '{name}'"), value_name in self._scalars)
        return with_rank(_core.as_tensor(value, name), True) if value_name in self._scalars else value

    def _result(self, value: object, name: str) -> argument:
        if not isinstance(value, ingot.Tensor):
            raise ingot.UnsupportedError(f"output '{name}' is not a tensor: run the model with ingot.compile")
        return argument(value.to_host() if self.buffer_names is None else value)


def _stored(result: ingot.Tensor, buffer: object, parameter: str) -> ingot.Tensor:
    """Copies a result whose size was not known beforehand to the start of its buffer."""
    room = argument(buffer)
    has, needs = room.get_shape(), shape(type=result.dtype, lens=result.shape)
    if has.type() != needs.type() or not has.standard() or has.elements() < math.prod(result.shape):
        raise ingot.InputError(f"parameter '{parameter}' is {has}, which cannot hold the result, {needs}")
    stored = _core.strided(room._tensor, needs.lens(), needs.strides())
    _core.copy(argument(result)._tensor, stored)
    return stored

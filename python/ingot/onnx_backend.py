"""ONNX's standard backend interface, as `onnx.backend.test.BackendTest` and other tools expect it.

The device "CPU" is the target "cpu", and "CUDA" or "CUDA:1" is "cuda". Any other keyword is an option of
`ingot.compile`; `target=` overrides the device.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import ingot

_OPTIONS = frozenset(inspect.signature(ingot.compile).parameters) - {"model"}


def _options_for(device: str) -> dict[str, Any]:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
        raise ingot.OptionError(
            f"the device is '{device}', but must be 'CPU', 'CUDA' or 'CUDA:' and a number"
        )
    return {"target": kind.lower(), "device": int(number or "0")}


def _to_input(value: Any) -> Any:
    if isinstance(value, list):
        return [np.asarray(item) for item in value]
    return np.asarray(value) if np.isscalar(value) else value


def _to_output(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_output(item) for item in value]
    return None if value is None else np.asarray(value.to_host())


class IngotRep(BackendRep):
    """A compiled model."""

    def __init__(self, program: ingot.Program) -> None:
        self.program = program

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name or in order, and returns arrays that are indexed either way."""
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self.program.inputs]
            values = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(values) != len(names):
                raise ingot.InputError(f"the model takes the inputs {names}, but is given {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        outputs = self.program.run({name: _to_input(value) for name, value in inputs.items()})
        names = [info.name for info in self.program.outputs]
        return namedtupledict("Outputs", names)(*(_to_output(outputs[name]) for name in names))


class IngotBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            ingot.describe_target(**_options_for(device))
        except (ingot.DeviceError, ingot.OptionError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> IngotRep:
        # ONNX's test runner also passes its tolerances here.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ingot.OptionError(f"there is no option {', '.join(unknown)}")
        return IngotRep(ingot.compile(model, **{**_options_for(device), **options}))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node on an array for each input that it names. `opset_version` defaults to the newest."""
        version = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = IngotBackend.is_compatible
prepare = IngotBackend.prepare
run_model = IngotBackend.run_model
run_node = IngotBackend.run_node
supports_device = IngotBackend.supports_device

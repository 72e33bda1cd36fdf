"""A compiled program, as ONNX's backend interface runs one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep

from ingot import migraphx
from ingot._errors import InputError


class MIGraphXBackendRep(BackendRep):
    def __init__(self, prog: migraphx.program, input_names: Sequence[str] = ()) -> None:
        self._program = prog
        self._input_names = list(input_names or prog.get_parameter_names())

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """Takes the inputs by name or in order, and returns a list of arrays."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._input_names):
                raise InputError(
                    f"the model takes the inputs {self._input_names}, but is given {len(values)}"
                )
            inputs = dict(zip(self._input_names, values, strict=True))
        return [np.array(result) for result in self._program.run(inputs)]

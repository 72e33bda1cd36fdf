"""A model on its way from parsing, through quantizing, to running."""

from collections.abc import Mapping

import ingot
from ingot import _core
from ingot.migraphx._argument import argument, live_tensor
from ingot.migraphx._memory import uncompiled_programs
from ingot.migraphx._module import module
from ingot.migraphx._shape import shape
from ingot.migraphx._target import checked_target, target


class program:
    def __init__(self, _native: _core.MgxProgram | None = None, /) -> None:
        self._native = _native or _core.MgxProgram()
        self.quantization_report: list[ingot.LayerReport] = []
        """Each layer's precision, scales and error, after `quantize_int8` or `quantize_fp8`."""
        if not self.is_compiled():
            uncompiled_programs[id(self)] = self

    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        """`fast_math` changes nothing."""
        self._native.compile(
            checked_target(t).name, t.ingot_target, bool(offload_copy), bool(exhaustive_tune)
        )
        uncompiled_programs.pop(id(self), None)

    def is_compiled(self) -> bool:
        return self._native.is_compiled

    def run(self, params: Mapping[str, object], /) -> list[argument]:
        """Returns the outputs in the model's order, once they are ready."""
        return self._run(params, None, "")

    def run_async(self, params: Mapping[str, object], stream: int, stream_name: str, /) -> list[argument]:
        """Queues the work on a driver's stream handle. It waits only for outputs that go to the host."""
        return self._run(params, stream or 0, stream_name)

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {name: shape._of(each) for name, each in self._native.parameters()}

    def get_output_shapes(self) -> list[shape]:
        return list(map(shape._of, self._native.output_shapes()))

    def get_main_module(self) -> module:
        return module(self._native.main)

    def create_module(self, name: str) -> module:
        """For `op("if")` or `op("loop")`. It may read the main module's instructions."""
        return module(_core.MgxModule(name))

    def sort(self) -> "program":
        """Instructions are always in an order that can run, and equality does not depend on it."""
        return self

    def print(self) -> None:
        print(self)

    def to_py(self) -> str:
        """Python source that builds it again, as `p`. A parsed model's large weights are generated."""
        return self._native.main.to_python()

    def __eq__(self, other: object) -> bool:
        return self._native == other._native if isinstance(other, program) else NotImplemented

    def __repr__(self) -> str:
        return str(self._native)

    def _run(self, params: Mapping[str, object], stream: int | None, stream_name: str) -> list[argument]:
        arrays = {
            name: live_tensor(value, f"parameter '{name}'") if isinstance(value, argument) else value
            for name, value in params.items()
        }
        return list(map(argument, self._native.run(arrays, stream, stream_name)))

"""A model on its way from parsing, through quantizing, to running."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import ingot
from ingot import _core
from ingot.migraphx._argument import argument
from ingot.migraphx._emit import to_model
from ingot.migraphx._executable import Executable
from ingot.migraphx._memory import uncompiled_programs
from ingot.migraphx._module import module
from ingot.migraphx._shape import shape
from ingot.migraphx._signature import declared_outputs, infer_outputs, output_parameters
from ingot.migraphx._target import checked_target, target


@dataclass(frozen=True)
class Recipe:
    """What `compile` will be given. Each quantize function makes a new one, so a failure changes nothing."""

    model: ingot.Model
    parameters: dict[str, shape]
    precision: str = "fp32"
    keep_float: list[str] = field(default_factory=list)
    io_types: dict[str, str] = field(default_factory=dict)


class program:
    def __init__(self) -> None:
        self._main = module("main", self_contained=True)
        self._recipe: Recipe | None = None
        self._parameters: dict[str, shape] = {}
        self._executable: Executable | None = None
        self.quantization_report: list[ingot.LayerReport] = []
        """Each layer's precision, scales and error, after `quantize_int8` or `quantize_fp8`."""
        uncompiled_programs[id(self)] = self

    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        """`fast_math` changes nothing."""
        recipe = self._uncompiled("compile")
        compiled = ingot.compile(
            recipe.model,
            checked_target(t).ingot_target,
            precision=recipe.precision,
            keep_float=recipe.keep_float,
            io_types=recipe.io_types,
            tune="exhaustive" if exhaustive_tune else "quick",
        )
        find_outputs = (
            functools.partial(infer_outputs, recipe.model, recipe.parameters, recipe.io_types)
            if any(s.dynamic() for s in recipe.parameters.values())
            else functools.partial(declared_outputs, compiled.outputs)
        )
        buffer_names = None if offload_copy or t.name != "gpu" else output_parameters(recipe.model)
        self._adopt(recipe)
        self._become(Executable(compiled, t.name, find_outputs, buffer_names))

    def is_compiled(self) -> bool:
        return self._executable is not None

    def run(self, params: Mapping[str, object], /) -> list[argument]:
        """Returns the outputs in the model's order, once they are ready."""
        return self._compiled().run(self._parameters, params, None)

    def run_async(self, params: Mapping[str, object], stream: int, stream_name: str, /) -> list[argument]:
        """Queues the work on a driver's stream handle. It waits only for outputs that go to the host."""
        if stream_name not in ("ihipStream_t", "CUstream_st"):
            raise ingot.InputError(
                f"stream_name is {stream_name!r}, but must be 'ihipStream_t' or 'CUstream_st'"
            )
        return self._compiled().run(self._parameters, params, stream)

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        if self._executable is not None:
            return self._parameters | {name: each.shape for name, each in self._executable.buffers.items()}
        return dict(self._parameters if self._recipe else self._main._parameters())

    def get_output_shapes(self) -> list[shape]:
        if self._executable is not None:
            return [each.shape for each in self._executable.outputs]
        if self._recipe is None:
            return [each.shape() for each in self._main._results()]
        recipe = self._recipe
        return [each.shape for each in infer_outputs(recipe.model, recipe.parameters, recipe.io_types)]

    def get_main_module(self) -> module:
        return self._main

    def create_module(self, name: str) -> module:
        """A branch for `op("if")`, which may read the main module's instructions."""
        return module(name, self_contained=False)

    def sort(self) -> "program":
        """Instructions are always in an order that can run."""
        return self

    def print(self) -> None:
        print(self)

    def to_py(self) -> str:
        """Python source that builds the program again, as `p`."""
        if not self._main._instructions and (self._recipe or self._executable):
            raise ingot.UnsupportedError(
                "to_py needs a program built from instructions: use save for this one"
            )
        return self._main._source()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, program):
            return NotImplemented
        return self is other or self._identity() == other._identity()

    def __repr__(self) -> str:
        if self._recipe is None and self._executable is None:
            return repr(self._main)
        lines = [f"{name} = @param:{name} -> {s}" for name, s in self.get_parameter_shapes().items()]
        for _, op_type, inputs, outputs in _core.list_nodes(self._recipe.model) if self._recipe else []:
            lines.append(f"{', '.join(outputs)} = {op_type}({', '.join(inputs)})")
        return "\n".join(['module: "main"', *lines])

    def _adopt(self, recipe: Recipe) -> "program":
        self._recipe, self._parameters = recipe, recipe.parameters
        self._main._is_sealed = True
        return self

    def _become(self, executable: Executable) -> None:
        self._executable = executable
        self._main._is_sealed = True
        del uncompiled_programs[id(self)]

    def _uncompiled(self, action: str) -> Recipe:
        if self._executable is not None:
            raise ingot.OptionError(f"{action} needs a program that is not yet compiled")
        return self._recipe or Recipe(to_model(self._main), self._main._parameters())

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise ingot.OptionError("the program must be compiled before it can run")
        return self._executable

    def _identity(self) -> object:
        if self._recipe is None:
            return self._executable or self._main._source()
        compiled_for = self._executable and self._executable.target_name
        return (
            _core.encode_onnx(self._recipe.model, "weights"),
            self._recipe.precision,
            self._recipe.keep_float,
            self.get_parameter_shapes(),
            compiled_for,
        )

"""ONNX's backend interface over MIGraphX's API. As there, `set_device` chooses the target."""

from typing import Any, ClassVar

import onnx
from onnx.backend.base import Backend

from ingot import migraphx
from ingot._errors import OptionError
from ingot.migraphx.onnx_migraphx.backend_rep import MIGraphXBackendRep


def get_device() -> tuple[str, str]:
    return "CPU", "GPU"


class MIGraphXBackend(Backend):
    _device: ClassVar[str] = "GPU"
    _last: ClassVar[migraphx.program | None] = None

    @classmethod
    def set_device(cls, device: str) -> None:
        cls._device = device

    @classmethod
    def get_program(cls) -> str:
        """The text of the program that was prepared last."""
        return "" if cls._last is None else repr(cls._last)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in get_device()

    @classmethod
    def is_compatible(cls, model: Any, device: str | None = None, **kwargs: Any) -> bool:
        return cls.supports_device(cls._device)

    @classmethod
    def prepare(cls, model: Any, device: str | None = None, **kwargs: Any) -> MIGraphXBackendRep:
        """`model` is a ModelProto, its bytes, a file's name, a program, or an earlier result."""
        if isinstance(model, MIGraphXBackendRep):
            return model
        if device is not None and not cls.supports_device(device):
            raise OptionError(f"the device is {device!r}, but must be one of {get_device()}")
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        if not isinstance(model, migraphx.program):
            model = (
                migraphx.parse_onnx_buffer(model) if isinstance(model, bytes) else migraphx.parse_onnx(model)
            )
        if not model.is_compiled():
            model.compile(migraphx.get_target(cls._device.lower()))
        cls._last = model
        return MIGraphXBackendRep(model)

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> Any:
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(cls, *arguments: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "MIGraphX's backend runs whole models: ingot.onnx_backend runs single nodes"
        )


is_compatible = MIGraphXBackend.is_compatible
prepare = MIGraphXBackend.prepare
run = MIGraphXBackend.run_model
supports_device = MIGraphXBackend.supports_device

"""MIGraphX's targets, and which of Ingot's each one means."""

from dataclasses import dataclass

from ingot import _core
from ingot._errors import OptionError


def set_gpu_target(name: str | None) -> None:
    """Makes "gpu" mean one of Ingot's targets, such as "cpu". With None, it is the GPU that is present."""
    _core.mgx_set_gpu(name)


def gpu_or_cpu() -> str:
    return _core.mgx_gpu_or_cpu()


def gpu() -> str:
    return _core.mgx_target("gpu")


@dataclass(frozen=True)
class target:
    name: str
    ingot_target: str


def get_target(name: str, /) -> target:
    return target(name, _core.mgx_target(str(name)))


def checked_target(t: object) -> target:
    if not isinstance(t, target):
        raise OptionError(f"the target is {t!r}, but must be a result of get_target")
    return t

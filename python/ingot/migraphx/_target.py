"""MIGraphX's targets, and which of Ingot's each one means."""

import functools
from dataclasses import dataclass

import ingot

_chosen: str | None = None


def set_gpu_target(name: str | None) -> None:
    """Makes "gpu" mean one of Ingot's targets, such as "cpu". With None, it is the GPU that is present."""
    global _chosen
    if name is not None:
        ingot.describe_target(name)
    _chosen = name


@functools.cache
def _present_platform() -> str:
    platform, _, number = ingot.to_device(b"\0", "auto").device.partition(":")
    return platform if number in ("", "0") else "auto"  # A platform's name alone means its first GPU.


def gpu_or_cpu() -> str:
    return _chosen or _present_platform()


def gpu() -> str:
    if _chosen is None and _present_platform() == "cpu":
        raise ingot.DeviceError(
            'the target "gpu" needs a GPU, but none is present; '
            "to use the CPU in its place, run: python -m ingot.migraphx --target cpu SCRIPT"
        )
    return gpu_or_cpu()


@dataclass(frozen=True)
class target:
    name: str
    ingot_target: str


def get_target(name: str, /) -> target:
    if name not in ("gpu", "cpu", "ref"):
        raise ingot.OptionError(f"the target is {name!r}, but must be 'gpu', 'cpu' or 'ref'")
    return target(name, gpu() if name == "gpu" else name)


def checked_target(t: object) -> target:
    if not isinstance(t, target):
        raise ingot.OptionError(f"the target is {t!r}, but must be a result of get_target")
    return t

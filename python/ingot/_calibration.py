"""What the extension calls while it calibrates."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ingot._errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Samples = Iterable[Mapping[str, object]]
Metric = Callable[[dict[str, "NDArray[Any]"], dict[str, "NDArray[Any]"]], float]

_QUIET_SECONDS = 0.5


class Progress:
    """One line on a terminal, once the work has lasted long enough to be waited for."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._shown = False

    def __call__(self, stage: str, done: int | str) -> None:
        if sys.stderr is not None and sys.stderr.isatty() and time.monotonic() >= self._due:
            print(f"\ringot: {stage}: {done}\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = True

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def calibration_options(
    samples: Samples | None, max_error: float | None, metric: Metric | None, progress: Progress
) -> dict[str, object]:
    if samples is not None and (isinstance(samples, Mapping) or not _is_iterable(samples)):
        raise InputError(
            f"calibration is of type {type(samples).__name__}, "
            "but must be an iterable of samples, each a dict of arrays keyed by input name"
        )
    return {
        "calibration": None if samples is None else iter(samples),
        "max_error": max_error,
        "metric": None if metric is None else _on_arrays(metric),
        "progress": progress,
    }


def _is_iterable(samples: object) -> bool:
    return isinstance(samples, Iterable) or hasattr(samples, "__getitem__")


def _on_arrays(metric: Metric) -> Callable[[dict[str, Any], dict[str, Any]], float]:
    import numpy as np  # Not at the top, as it would take most of the time of `import ingot`.

    def arrays(outputs: dict[str, Any]) -> dict[str, Any]:
        return {name: np.asarray(value) for name, value in outputs.items()}

    return lambda reference, actual: float(metric(arrays(reference), arrays(actual)))

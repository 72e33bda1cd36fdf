"""How Ingot and its peers are timed and judged."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def latency_ms(request: Callable[[], object], runs: int = 220, patience_s: float = 5) -> float:
    """The median wall clock of a request, which must wait for its result. The first runs are warm-up."""
    fewest_runs = 5
    times: list[float] = []
    deadline = time.perf_counter() + patience_s
    while len(times) < fewest_runs or (len(times) < runs and time.perf_counter() < deadline):
        start = time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[max(2, len(times) // 11) :])


def relative_error(outputs: Iterable[ArrayLike], expected: NDArray[Any]) -> float:
    """|outputs - expected| / |expected| in the Euclidean norm, with the outputs flattened and joined."""
    got = np.concatenate([np.asarray(output).ravel() for output in outputs], dtype=np.float64)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected.astype(np.float64)))

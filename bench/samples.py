"""Calibration samples: other draws from the distribution that each workload's timed input comes from."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def calibration_samples(workload: str, like: Mapping[str, Any], count: int = 4) -> Iterator[Arrays]:
    """Only the shapes of the arrays in `like` are read."""
    random = np.random.default_rng(1)
    for _ in range(count):
        if workload.startswith("bert"):
            batch, tokens = like["input_ids"].shape
            mask = np.arange(tokens) < random.integers(96, tokens + 1, (batch, 1))
            yield {
                "input_ids": random.integers(1000, 30000, (batch, tokens)),
                "attention_mask": mask.astype(np.int64),
            }
        else:
            draw = random.random if workload == "detector" else random.standard_normal
            yield {"x": draw(like["x"].shape, np.float32)}

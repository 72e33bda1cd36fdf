"""Made-up requests and first values, for a model that comes with none."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ingot._errors import InputError
from ingot._records import ValueInfo
from ingot.serve._kserve.tensors import Array

# For the free axes, by position. The first is what `compile` guesses: a sequence, and an image's sides.
_GUESSES = ((1, 128, 224, 256), (1, 32, 32, 32), (2, 2, 2, 2))
_MOST_ELEMENTS = 1 << 24


def _values(value: ValueInfo, shape: Sequence[int]) -> Array:
    """Ones are valid indices, masks and divisors. Tiny floats widen fp16, and negative ones may give NaN."""
    assert value.dtype is not None
    if value.dtype.kind in "biu":
        return np.ones(shape, value.dtype)
    return np.asarray(np.random.default_rng(0).uniform(0.5, 1, shape)).astype(value.dtype)


def guesses(inputs: Sequence[ValueInfo], fixed: Mapping[str, Sequence[int]]) -> Iterator[dict[str, Array]]:
    """The likeliest first. `fixed` narrows the shapes of some inputs, with -1 for a size that stays free."""
    for typical in _GUESSES:
        named: dict[object, int] = {}
        shapes = {}
        for value in inputs:
            narrowed = tuple(fixed.get(value.name, ()))
            declared = [None] * len(narrowed) if value.shape is None and value.name in fixed else value.shape
            if declared is None or value.dtype is None:
                if value.is_optional:
                    continue
                return
            shapes[value.name] = shape = list[int]()
            for axis, size in enumerate(declared):
                guess = narrowed[axis] if narrowed[axis : axis + 1] > (-1,) else (*typical, 4)[min(axis, 4)]
                shape.append(size if isinstance(size, int) else named.setdefault(size or object(), guess))
        if all(np.prod(shape, dtype=float) <= _MOST_ELEMENTS for shape in shapes.values()) or not named:
            yield {value.name: _values(value, shapes[value.name]) for value in inputs if value.name in shapes}


def empty_caches(
    state: Sequence[ValueInfo], inputs: Sequence[ValueInfo], request: Mapping[str, Array]
) -> dict[str, Array]:
    """First values for the tensors of a State that grow. The size that no input settles is 0."""
    named = {
        axis: size
        for value in inputs
        if value.name in request
        for axis, size in zip(value.shape or (), request[value.name].shape, strict=False)
        if isinstance(axis, str)
    }
    caches = {}
    for value in state:
        if value.shape is None or value.dtype is None:
            raise InputError(f"the state '{value.name}' declares no shape, so it needs an initial_state")
        if not all(isinstance(axis, int) or axis in named for axis in value.shape):
            shape = [axis if isinstance(axis, int) else named.get(axis or "", 0) for axis in value.shape]
            caches[value.name] = np.zeros(shape, value.dtype)
    return caches

"""Notices writes to weights, by whichever tensor they are made.

`_version` misses a write through `.data`, in inference mode, by a fused optimizer or by batch normalization.
But PyTorch clears a storage's copy-on-write mark whenever it hands out a pointer to write through. So each
storage is marked, with no second owner and hence no copy. Some readers take such a pointer too, so a storage
that has lost its mark has changed only if its fingerprint has.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

import ingot
from ingot.torch._memory import is_shared, lent_storages

_WORDS_AT_ONCE = 1 << 19

_is_marked = torch._C._is_cow_tensor
_version = operator.attrgetter("_version")


class _State(NamedTuple):
    is_marked: bool
    fingerprint: int


# Each storage's state when it was last read. Several programs may hold one weight.
_states: "weakref.WeakKeyDictionary[torch.UntypedStorage, _State]" = weakref.WeakKeyDictionary()
# Counts the times that a state was withdrawn. A Watch trusts marks only while this stands still.
_markings = 0
_lock = threading.RLock()

Places = tuple[tuple[object, ...], ...]
# `data_ptr` would clear a mark. With the strides, a count tells as much as a shape, which is slower to get.
_PLACE = (torch._C._data_address, torch.Tensor.storage_offset, torch.Tensor.stride, torch.Tensor.numel)


def places_of(weights: Sequence[torch.Tensor]) -> Places:
    """Where and how the weights lie. Dynamo's guards miss an assignment to `.data`."""
    return tuple(tuple(map(fact, weights)) for fact in _PLACE)


def _versions(weights: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version, weights))
    except RuntimeError:  # Tensors made in inference mode count no changes.
        return [0 if weight.is_inference() else weight._version for weight in weights]


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    keys = torch.empty(_WORDS_AT_ONCE, dtype=torch.int64, device="cpu")
    return keys.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(device)


def _fingerprint(storage: torch.UntypedStorage) -> int:
    """A multilinear hash, computed where the storage is. It misses at most one change in 2^32."""
    if storage.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ingot.InputError(
            "a weight may have changed since the last call, which cannot be checked while a CUDA graph is "
            "captured: call the function once more just before the capture"
        )
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole, keys = len(data) // 4 * 4, _keys(storage.device)
    pieces = [*data[:whole].view(torch.int32).split(_WORDS_AT_ONCE), data[whole:]]
    sums = torch.stack([(piece * keys[: len(piece)]).sum() for piece in pieces])
    # The size counts, since a storage that has grown gives its weight room to slide.
    return hash((len(data), sums.cpu().numpy().tobytes()))


def _mark(weight: torch.Tensor, lent: set[int]) -> bool:
    """Marks the weight's storage, unless it can be written with no word to PyTorch."""
    storage = weight.untyped_storage()
    # `numpy()` fixes a storage's size, and its array holds another tensor.
    if storage._cdata in lent or (not storage.resizable() and is_shared(weight)):
        return False
    try:
        weight._lazy_clone()
    except RuntimeError:  # The memory is NumPy's, a file's or another process's.
        return False
    return True


def _state_of(weight: torch.Tensor, lent: set[int]) -> _State:
    global _markings
    storage = weight.untyped_storage()
    if (known := _states.get(storage)) and _is_marked(weight):
        return known
    # Withdrawn first, so that no Watch trusts the new mark, even if reading fails.
    _states.pop(storage, None)
    _markings += 1
    state = _states[storage] = _State(_mark(weight, lent), _fingerprint(storage))
    return state


def _states_of(weights: Sequence[torch.Tensor], lent: set[int]) -> list[_State]:
    """Adds to the storages that are known to be `lent`. Lending one clears its mark."""
    unmarked = (x for x in weights if not _is_marked(x) and x.untyped_storage()._cdata not in lent)
    if any(is_shared(x) and x.untyped_storage().resizable() for x in unmarked):
        lent |= lent_storages(weights)
    return [_state_of(weight, lent) for weight in weights]


def _can_slide(weight: torch.Tensor) -> bool:
    """Whether its storage has room for the same shape and strides at another offset."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return bool((last + 1) * weight.element_size() < weight.untyped_storage().nbytes())


class Watch:
    """The state of some weights at one time. It does not keep them alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._versions = _versions(weights)
        self._lent: set[int] = set()
        with _lock:
            self._states = _states_of(weights, self._lent)
            self._seen_markings = _markings
        # False for each weight that `is_current` has to read every time.
        self.marks = [state.is_marked for state in self._states]
        # One for each weight, which differs from another Watch's if the weight does.
        self.stamps = list(zip(*places_of(weights), self._versions, self._states, strict=True))
        self._sliding = [number for number, weight in enumerate(weights) if _can_slide(weight)]
        self._homes = self._homes_of(weights)
        self._layouts = torch._C._dynamo.guards.TensorGuards(
            *weights, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _homes_of(self, weights: Sequence[torch.Tensor]) -> tuple[int, list[int]]:
        """A storage keeps its Python object, so a 64-bit hash of those stands for the storages' addresses."""
        storages = tuple(map(torch.Tensor.untyped_storage, weights))
        return hash(storages), [weights[number].storage_offset() for number in self._sliding]

    def is_untouched(self, weights: Sequence[torch.Tensor]) -> bool:
        """A quick test, good while the watched storages live. If it fails, `is_current` decides."""
        return bool(
            all(map(_is_marked, weights))
            and self._seen_markings == _markings
            and self._homes == self._homes_of(weights)
            and self._layouts.check(*weights)
            and self._versions == _versions(weights)
        )

    def is_current(self, weights: Sequence[torch.Tensor]) -> bool:
        """For weights in the same places."""
        if self._versions != _versions(weights):
            return False
        if all(map(_is_marked, weights)) and self._seen_markings == _markings:
            return True
        with _lock:
            if self._states != _states_of(weights, self._lent):
                return False
            self._seen_markings = _markings
        return True


def forget(weights: Sequence[torch.Tensor]) -> None:
    """Has the next look at these weights read them."""
    global _markings
    with _lock:
        for weight in weights:
            _states.pop(weight.untyped_storage(), None)
        _markings += 1

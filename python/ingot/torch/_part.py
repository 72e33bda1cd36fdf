"""A part of a graph that runs on Ingot, with a program for each set of weights that it is called with."""

import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ingot.torch._options import Settings, logger
from ingot.torch._runner import Runner

# Weights that change this many times in a row, each within so many calls, become ordinary inputs.
_MOST_QUICK_CHANGES = 3
_QUICK_CALLS = 16

_parts: "weakref.WeakSet[Part]" = weakref.WeakSet()
_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


def _versions(weights: list[torch.Tensor]) -> tuple[int, ...]:
    try:
        return tuple(map(_version, weights))
    except RuntimeError:  # Tensors made in inference mode count no changes.
        return tuple(0 if weight.is_inference() else weight._version for weight in weights)


@dataclass
class _Packed:
    runner: Runner
    addresses: tuple[int, ...]
    versions: tuple[int, ...]
    # Weak references to the weights' memory, which another tensor may get once it is freed.
    watchers: list[Any]
    calls: int = 0


class Part:
    def __init__(self, module: fx.GraphModule, weights: Iterable[int], settings: Settings) -> None:
        """`weights` are the numbers of the arguments that are expected to stay the same."""
        self.__name__ = "ingot_part"  # For the code that torch.fx generates.
        self._module, self._settings = module, settings
        self._frozen = list(weights)
        self._packed: dict[tuple[int, ...], _Packed] = {}
        # Set while there is just one program, and it runs on a GPU.
        self._only: _Packed | None = None
        # The addresses and versions of the last weights that went stale, and the calls that they served.
        self._retired: tuple[list[tuple[int, int]], int] | None = None
        self._quick_changes = 0
        self._lock = threading.RLock()
        self._samples: list[list[Any]] | None = None if settings.calibration is None else []
        self.is_sampling = settings.calibration is not None
        _parts.add(self)

    def __call__(self, *arguments: Any) -> Any:
        if self.is_sampling:
            return self._sample(arguments)
        # Looking at hundreds of weights takes a while, so the GPU starts first.
        guess = self._only
        results = guess.runner(arguments) if guess else None
        packed = self._packed_for(arguments)
        packed.calls += 1
        return results if packed is guess else packed.runner(arguments)

    def programs(self) -> list[Any]:
        return [packed.runner.program for packed in self._packed.values()]

    def _sample(self, arguments: Sequence[Any]) -> Any:
        """Keeps the arguments for calibration, and computes in PyTorch."""
        assert self._samples is not None
        frozen = set(self._frozen)
        self._samples.append(
            [
                x.detach().to("cpu", copy=True) if isinstance(x, torch.Tensor) and i not in frozen else x
                for i, x in enumerate(arguments)
            ]
        )
        self.is_sampling = len(self._samples) != self._settings.calibration
        with torch.no_grad():
            return self._module(*arguments)

    def _packed_for(self, arguments: Sequence[Any]) -> _Packed:
        weights = [arguments[number] for number in self._frozen]
        packed = self._packed.get(tuple(map(_address, weights)))
        if packed and packed.versions == _versions(weights):
            return packed
        with self._lock, torch.no_grad():
            return self._pack(arguments)

    def _pack(self, arguments: Sequence[Any]) -> _Packed:
        weights = [arguments[number] for number in self._frozen]
        addresses, versions = tuple(map(_address, weights)), _versions(weights)
        if (packed := self._packed.get(addresses)) and packed.versions == versions:
            return packed  # Another thread was first.
        self._retire(addresses)
        if self._thaw(list(zip(addresses, versions, strict=True))):
            return self._pack(arguments)
        runner = Runner(self._module, arguments, set(self._frozen), self._settings, self._samples)
        retire = weakref.WeakMethod(self._retire)

        def on_release(_: object) -> None:
            if method := retire():
                method(addresses)

        watchers = [weakref.ref(weight.untyped_storage(), on_release) for weight in weights]
        packed = self._packed[addresses] = _Packed(runner, addresses, versions, watchers)
        is_queued = any(weight.is_cuda for weight in weights)
        self._only = packed if len(self._packed) == 1 and is_queued else None
        return packed

    def _retire(self, addresses: tuple[int, ...]) -> None:
        if packed := self._packed.pop(addresses, None):
            self._only = None
            self._retired = (list(zip(packed.addresses, packed.versions, strict=True)), packed.calls)

    def _thaw(self, stamps: list[tuple[int, int]]) -> bool:
        """Stops packing the weights that differ from the last stale ones, if they keep changing."""
        if self._retired is None:
            return False
        (old_stamps, calls), self._retired = self._retired, None
        self._quick_changes = self._quick_changes + 1 if calls < _QUICK_CALLS else 0
        # A quantized layer needs its weights packed.
        if self._quick_changes < _MOST_QUICK_CHANGES or self._samples is not None:
            return False
        kept = [n for n, old, new in zip(self._frozen, old_stamps, stamps, strict=True) if old == new]
        logger.info("%d weights keep changing, so they are now read in place", len(stamps) - len(kept))
        self._packed.clear()
        self._frozen, self._only, self._quick_changes = kept, None, 0
        return True

    def forget(self, addresses: set[int]) -> None:
        with self._lock:
            for key in [key for key in self._packed if not addresses.isdisjoint(key)]:
                del self._packed[key]
                self._only = None


def refresh(model: torch.nn.Module) -> None:
    """Has the next call pack the model's weights again. Needed after a write through `.data`."""
    addresses = {
        tensor.data_ptr()
        for module in model.modules()
        for tensor in (*module.parameters(False), *module.buffers(False), *vars(module).values())
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    }
    for part in list(_parts):
        part.forget(addresses)


def programs() -> list[Any]:
    """Every `ingot.Program` that torch.compile holds now, for `stats` and the like."""
    return [program for part in list(_parts) for program in part.programs()]

"""A part of a graph that runs on Ingot, with a program for each set of weights that it is called with."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

import ingot
from ingot.torch._importer import example_of
from ingot.torch._memory import copy_mapped
from ingot.torch._options import Settings, logger
from ingot.torch._runner import Runner
from ingot.torch._weights import Places, Watch, forget, places_of

# Weights that change this many times in a row, each within so many calls, become ordinary inputs.
_MOST_QUICK_CHANGES = 3
_QUICK_CALLS = 16

_parts: "weakref.WeakSet[Part]" = weakref.WeakSet()


@dataclass
class _Packed:
    runner: Runner
    watch: Watch
    # Weak references to the weights' memory, which another tensor may get once it is freed.
    releases: list[Any]
    calls: int = 0


class Part:
    def __init__(
        self, module: fx.GraphModule, weights: Iterable[int], written: dict[int, int], settings: Settings
    ) -> None:
        """`weights` are the numbers of the arguments that are expected to stay the same.

        `written` gives the argument that each of some results is stored in.
        """
        self.__name__ = "ingot_part"  # For the code that torch.fx generates.
        self._module, self._written, self._settings = module, written, settings
        self._frozen = list(weights)
        self._packed: dict[Places, _Packed] = {}
        self._latest: _Packed | None = None
        # Set while there is just one program, and it runs on a GPU without waiting and may safely run twice.
        self._only: _Packed | None = None
        # The stamps of the last weights that went stale, and the calls that they served.
        self._retired: tuple[Sequence[object], int] | None = None
        # A CUDA graph may be replayed after its program has gone stale.
        self._captured: set[Runner] = set()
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
        if packed is not guess:
            results = packed.runner(arguments)
        if packed.runner.is_on_gpu and torch.cuda.is_current_stream_capturing():
            self._captured.update(each.runner for each in (guess, packed) if each)
        return results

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
        if (latest := self._latest) and latest.watch.is_untouched(weights):
            return latest
        packed = self._packed.get(places_of(weights))
        if packed and packed.watch.is_current(weights):
            return packed
        with self._lock, torch.no_grad():
            return self._pack(arguments)

    def _pack(self, arguments: Sequence[Any]) -> _Packed:
        weights = [arguments[number] for number in self._frozen]
        copy_mapped(weights)
        places = places_of(weights)
        if (packed := self._packed.get(places)) and packed.watch.is_current(weights):
            return packed  # Another thread was first.
        self._retire(places)
        self._require_traced_shapes(arguments)
        watch = Watch(weights)
        if self._thaw(watch.marks, "can be written from outside PyTorch"):
            return self._pack(arguments)
        if self._thaw(self._steady(watch), "keep changing"):
            return self._pack(arguments)
        runner = Runner(
            self._module, arguments, set(self._frozen), self._written, self._settings, self._samples
        )
        # Lending the weights has cleared their marks, and the next call may be captured.
        watch.is_current(weights)
        retire = weakref.WeakMethod(self._retire)

        def on_release(_: object) -> None:
            if method := retire():
                method(places)

        releases = [weakref.ref(weight.untyped_storage(), on_release) for weight in weights]
        packed = self._latest = self._packed[places] = _Packed(runner, watch, releases)
        is_queued = any(weight.is_cuda for weight in weights) and not runner.has_checks
        self._only = packed if len(self._packed) == 1 and is_queued and not self._written else None
        return packed

    def _require_traced_shapes(self, arguments: Sequence[Any]) -> None:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        for number in self._frozen:
            old, new = example_of(placeholders[number]), arguments[number]
            if (old.dtype, old.shape) != (new.dtype, new.shape):
                raise ingot.InputError(
                    f"a weight was traced as {old.dtype} {list(old.shape)}, and its .data is now "
                    f"{new.dtype} {list(new.shape)}: call torch.compiler.reset()"
                )

    def _retire(self, places: Places) -> None:
        if packed := self._packed.pop(places, None):
            self._only = self._latest = None
            self._retired = (packed.watch.stamps, packed.calls)

    def _steady(self, watch: Watch) -> list[bool]:
        """False for each weight that differs from the last stale ones, if they keep changing."""
        retired, self._retired = self._retired, None
        if retired:
            stamps, calls = retired
            self._quick_changes = self._quick_changes + 1 if calls < _QUICK_CALLS else 0
            if self._quick_changes >= _MOST_QUICK_CHANGES:
                return [old == new for old, new in zip(stamps, watch.stamps, strict=True)]
        return [True] * len(watch.stamps)

    def _thaw(self, stays_packed: Sequence[bool], reason: str) -> bool:
        """Has the other weights read in place from now on. Returns whether there are any."""
        if all(stays_packed) or self._settings.needs_packed_weights:
            return False
        logger.info("%d weights %s, so they are read in place", stays_packed.count(False), reason)
        self._packed.clear()
        self._frozen = [number for number, stays in zip(self._frozen, stays_packed, strict=True) if stays]
        self._only, self._latest, self._retired, self._quick_changes = None, None, None, 0
        return True


def refresh(model: torch.nn.Module) -> None:
    """Has the next call compare the model's weights with those that were packed.

    Needed only after a write in which PyTorch had no part, such as the replay of a CUDA graph.
    """
    forget(
        [
            tensor
            for module in model.modules()
            for tensor in (*module.parameters(False), *module.buffers(False), *vars(module).values())
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        ]
    )


def programs() -> list[Any]:
    """Every `ingot.Program` that torch.compile holds now, for `stats` and the like."""
    return [program for part in list(_parts) for program in part.programs()]

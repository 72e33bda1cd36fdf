"""A part of a graph that runs on Ingot, with a program for each set of weights that it is called with."""

import gc
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from ingot.torch._options import Settings, logger
from ingot.torch._runner import Runner

# Weights that change this many times in a row, each within so many calls, become ordinary inputs.
_MOST_QUICK_CHANGES = 3
_QUICK_CALLS = 16
_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default

_parts: "weakref.WeakSet[Part]" = weakref.WeakSet()
_address = torch.Tensor.data_ptr
_version = operator.attrgetter("_version")


def _versions(weights: list[torch.Tensor]) -> tuple[int, ...]:
    try:
        return tuple(map(_version, weights))
    except RuntimeError:  # Tensors made in inference mode count no changes.
        return tuple(0 if weight.is_inference() else weight._version for weight in weights)


def _counters(statistics: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The `num_batches_tracked` of these running statistics. Training changes its version, and not theirs.

    No graph reads it, and a tensor does not know its module, so the module's buffers are searched for.
    """
    wanted = set(map(id, statistics))
    return [
        buffers["num_batches_tracked"]
        for buffers in (gc.get_objects() if wanted else ())
        if type(buffers) in (dict, OrderedDict)
        and id(buffers.get("running_mean")) in wanted
        and isinstance(buffers.get("num_batches_tracked"), torch.Tensor)
    ]


@dataclass
class _Packed:
    runner: Runner
    addresses: tuple[int, ...]
    versions: tuple[int, ...]
    # Weak references to the weights' memory, which another tensor may get once it is freed.
    watchers: list[Any]
    # The addresses of batch normalization's statistics, and the tensors whose versions stand for theirs.
    statistics: set[int]
    counters: list[torch.Tensor]
    calls: int = 0

    def __post_init__(self) -> None:
        self._counts = _versions(self.counters)
        self._held = set(self.addresses)

    def is_current(self, weights: list[torch.Tensor]) -> bool:
        if self.counters and self._counts != _versions(self.counters):
            self.mark_changed(self.statistics)
        return self.versions == _versions(weights)

    def mark_changed(self, addresses: Set[int]) -> None:
        if not self._held.isdisjoint(addresses):
            pairs = zip(self.addresses, self.versions, strict=True)
            self.versions = tuple(-1 if address in addresses else version for address, version in pairs)


class Part:
    def __init__(self, module: fx.GraphModule, weights: Iterable[int], settings: Settings) -> None:
        """`weights` are the numbers of the arguments that are expected to stay the same."""
        self.__name__ = "ingot_part"  # For the code that torch.fx generates.
        self._module, self._settings = module, settings
        self._frozen = list(weights)
        norms = module.graph.find_nodes(op="call_function", target=_BATCH_NORM)
        read = {operand for node in norms for operand in node.args[3:5]}
        self._statistics = {
            i for i, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in read
        }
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
        if packed and packed.is_current(weights):
            return packed
        with self._lock, torch.no_grad():
            return self._pack(arguments)

    def _pack(self, arguments: Sequence[Any]) -> _Packed:
        weights = [arguments[number] for number in self._frozen]
        addresses, versions = tuple(map(_address, weights)), _versions(weights)
        if (packed := self._packed.get(addresses)) and packed.is_current(weights):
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
        statistics = [arguments[number] for number in self._frozen if number in self._statistics]
        packed = self._packed[addresses] = _Packed(
            runner, addresses, versions, watchers, set(map(_address, statistics)), _counters(statistics)
        )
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

    def mark_changed(self, addresses: Set[int]) -> None:
        for packed in list(self._packed.values()):
            packed.mark_changed(addresses)

    def forget(self, addresses: set[int]) -> None:
        with self._lock:
            for key in [key for key in self._packed if not addresses.isdisjoint(key)]:
                del self._packed[key]
                self._only = None


def mark_changed(tensors: Iterable[torch.Tensor]) -> None:
    """Stands in for a new `_version` of tensors that were written without getting one."""
    addresses = {_address(tensor) for tensor in tensors if torch._C._has_storage(tensor)}
    for part in list(_parts):
        part.mark_changed(addresses)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mark_stepped(weights: list[torch.Tensor]) -> None:
    mark_changed(weight for weight in weights if weight.grad is not None)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimizer leaves versions as they are."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            _mark_stepped(group["params"])


register_optimizer_step_post_hook(_after_step)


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

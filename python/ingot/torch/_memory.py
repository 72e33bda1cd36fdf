"""Who else holds a weight's memory."""

import collections
import gc
import mmap
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch


def _references_to_base(view: Any) -> int:
    return sys.getrefcount(view._base) + int(view._base._use_count())


def is_shared(weight: torch.Tensor) -> bool:
    """Whether another tensor has the weight's storage, other than a base that only the weight refers to."""
    storage = weight.untyped_storage()  # This is a user too.
    others: int = torch._C._storage_Use_Count(storage._cdata) - 2
    if others != 1 or weight._base is None or torch._C._storage_id(weight._base) != storage._cdata:
        return others > 0
    with torch.inference_mode(False):
        return _references_to_base(weight) > _references_to_base(torch.empty(1, device="cpu")[:1])


def lent_storages(weights: Collection[torch.Tensor]) -> set[int]:
    """The `_cdata` of the storages that an alias of these weights has lent out through DLPack.

    A consumer holds the alias from C++, and so does each view of it. Autograd may hold a weight itself, or a
    tensor with a gradient, so those tell nothing. This walks Python's heap.
    """
    kinds, own = (torch.Tensor, torch.nn.Parameter), set(map(id, weights))
    tensors = [x for x in gc.get_referrers(*kinds) if type(x) in kinds and torch._C._has_storage(x)]
    views = collections.Counter(id(x._base) for x in tensors)
    return {
        torch._C._storage_id(x)
        for x in tensors
        if x._use_count() > 1 + views[id(x)] and not x.requires_grad and id(x) not in own
    }


def _private_mappings() -> list[range]:
    """The addresses of the files that are mapped privately, other than by `mmap`, which arrays may share."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = [
        range(*(int(end, 16) for end in span.split(b"-")))
        for span, mode, _, _, inode, *_ in rows
        if mode.endswith(b"p") and int(inode)
    ]
    held = [x for x in gc.get_referrers(mmap.mmap) if type(x) is mmap.mmap and not x.closed]
    starts = [np.frombuffer(x, np.uint8).ctypes.data for x in held]
    return [span for span in spans if not any(start in span for start in starts)]


def copy_mapped(weights: Sequence[torch.Tensor]) -> None:
    """Gives memory of PyTorch's own to each weight that alone holds part of a privately mapped checkpoint."""
    foreign = [x for x in weights if x.is_cpu and not x.untyped_storage().resizable() and not is_shared(x)]
    spans = _private_mappings() if foreign else []
    for weight in foreign:
        if any(torch._C._data_address(weight) in span for span in spans):
            mapped = weight.untyped_storage()
            storage = mapped.clone()
            storage._source = mapped  # Another thread may still be reading it.
            with torch.inference_mode(weight.is_inference()):
                layout = weight.storage_offset(), weight.shape, weight.stride()
                weight.data = torch.empty(0, dtype=weight.dtype, device="cpu").set_(storage, *layout)

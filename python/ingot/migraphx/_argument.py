"""Arrays, as MIGraphX passes them."""

import contextlib
import os
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ingot import _core
from ingot._compile import Path
from ingot._core import Tensor
from ingot._errors import FileError, InputError
from ingot.migraphx._pageable import Pageable
from ingot.migraphx._shape import dtype_of, shape
from ingot.migraphx._target import gpu_or_cpu


class argument(_core.Exporter):
    """A view of any array with the buffer protocol or DLPack, which it keeps alive."""

    _tensor: Tensor
    _pageable: Pageable | None = None

    def __init__(self, buffer: object, /) -> None:
        if isinstance(buffer, argument):
            self._pageable, buffer = buffer._pageable, buffer._tensor
        # Borrowing a Tensor would wait for the stream that is still writing it.
        tensor = buffer if isinstance(buffer, Tensor) else _core.as_tensor(buffer, "buffer")
        self._tensor = tensor if tensor.shape else _core.strided(tensor, [1], [0])

    def get_shape(self) -> shape:
        tensor = self._tensor
        return shape(type=tensor.dtype, lens=tensor.shape, strides=_core.layout_of(tensor)[1])

    def data_ptr(self) -> int:
        return _core.layout_of(self._tensor)[0]

    def tolist(self) -> list[Any]:
        """Flat, in row-major order."""
        return list(np.asarray(self).ravel().tolist())

    @staticmethod
    def save(arg: "argument", filename: Path) -> None:
        """In MIGraphX's own format."""
        tensor = live_tensor(arg, "the argument")
        if tensor.device != "cpu":
            _core.synchronize(gpu_or_cpu())
        _core.mgx_save_argument(tensor, filename)

    @staticmethod
    def load(filename: Path) -> "argument":
        if not is_zip(filename):
            return argument(_core.mgx_load_argument(filename))
        try:  # Release 0.1 saved NumPy's archives.
            with np.load(filename) as saved:
                return argument(saved["bits"].view(dtype_of(shape(type=str(saved["type"])).type())))
        except Exception as error:
            raise FileError(f"cannot read '{os.fspath(filename)}' as a saved argument: {error}") from error

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A view of host memory, or a read-only copy of device memory."""
        tensor = live_tensor(self, "the argument")
        if tensor.device == "cpu":
            return tensor.__array__(dtype, copy)
        if copy is False:
            raise ValueError(f"the argument is on {tensor.device}, so NumPy needs a copy")
        _core.synchronize(gpu_or_cpu())
        array = tensor.to_host().__array__(dtype)
        array.flags.writeable = bool(copy)
        return array

    def _exported(self) -> NDArray[Any]:
        if self._tensor.dtype.isbuiltin != 1:
            raise BufferError(f"{self._tensor.dtype} has no buffer format: use numpy.asarray")
        return self.__array__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, argument):
            return NotImplemented
        return self.get_shape() == other.get_shape() and np.array_equal(self, other)

    def __repr__(self) -> str:
        return ", ".join(map(str, self.tolist()))


def is_zip(filename: Path) -> bool:
    """False too if the file cannot be read, which is left for its reader to report."""
    with contextlib.suppress(OSError):
        if os.path.isfile(filename):
            with open(filename, "rb") as file:
                return file.read(4) == b"PK\3\4"
    return False


def live_tensor(value: object, subject: str) -> Tensor:
    """What an argument's address holds now."""
    if not isinstance(value, argument):
        raise InputError(f"{subject} is of type {type(value).__name__}, but must be an argument")
    if value._pageable is not None:
        value._pageable.require_mapped(subject)
    return value._tensor


def recorded_tensor(value: argument, subject: str) -> Tensor:
    """The argument's snapshot if it has one, and otherwise what its address holds now."""
    if value._pageable is None or value._pageable.snapshot is None:
        return live_tensor(value, subject)
    value._pageable.warn_if_changed(subject)
    span = np.frombuffer(value._pageable.snapshot, value._tensor.dtype)
    return laid_out(_core.as_tensor(span, "snapshot"), value.get_shape())


def laid_out(span: Tensor, s: shape) -> Tensor:
    return _core.strided(span, s.lens(), s.strides())

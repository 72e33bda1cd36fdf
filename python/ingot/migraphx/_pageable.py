"""Reading host memory that the caller owns, and may have freed."""

import ctypes
import errno
import os
import warnings
from collections.abc import Iterator
from typing import Any

from ingot._errors import InputError

_PIECE_BYTES = 1 << 20


def _pieces(address: int, size: int) -> Iterator[bytes]:
    """The range's contents, as far as they can be read.

    The kernel does the reading, since it reports an unmapped page where a load would crash.
    """
    scratch = os.memfd_create("ingot")
    try:
        end = address + size
        while address < end:
            window: Any = (ctypes.c_char * min(_PIECE_BYTES, end - address)).from_address(address)
            count = os.pwrite(scratch, window, 0)
            yield os.pread(scratch, count, 0)
            address += count
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
    finally:
        os.close(scratch)


class Pageable:
    """A range of ordinary host memory, with a copy of what it first held if `take_snapshot`."""

    def __init__(self, address: int, size: int, take_snapshot: bool) -> None:
        self._address, self._size = address, size
        self.snapshot = b"".join(_pieces(address, size)) if take_snapshot else None
        if self.snapshot is None:
            self.require_mapped("argument_from_pointer")
        elif len(self.snapshot) != size:
            raise self._unmapped("argument_from_pointer")

    def require_mapped(self, subject: str) -> None:
        """Probes both ends, which finds a freed or a short block without reading all of it."""
        if not all(list(_pieces(self._address + offset, 1)) for offset in (0, self._size - 1)):
            raise self._unmapped(subject)

    def warn_if_changed(self, subject: str) -> None:
        if b"".join(_pieces(self._address, self._size)) != self.snapshot:
            warnings.warn(
                f"{subject}: the memory has been freed or changed since argument_from_pointer wrapped it, "
                "so what it held then is used",
                RuntimeWarning,
                stacklevel=2,
            )

    def _unmapped(self, subject: str) -> InputError:
        return InputError(
            f"{subject}: the {self._size} bytes at {self._address:#x} cannot be read; "
            "was their array freed, or is it smaller than the shape?"
        )

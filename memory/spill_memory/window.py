"""Short-lived mappings of part of a file. Mapped pages are resident, so they are reserved."""

import errno
import mmap
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from spill_memory import filesystem
from spill_memory.reservation import Reservation
from spill_memory.system import libc

# Touching one byte of a mapping can make a whole huge page of the file's cache resident.
HUGE_PAGE_BYTES = 2 << 20


class _Mapping:
    """Owns mapped pages, and shows them to numpy, whose array keeps this object alive."""

    def __init__(self, address: int, size: int) -> None:
        read_only = True
        self.__array_interface__ = {
            "data": (address, read_only),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def map_window(
    descriptor: int, offset: int, size: int, reservation: Reservation | None
) -> memoryview:
    """Map a range of a file. It is unmapped, and its memory returned, with the last view of it."""
    if size == 0:
        return memoryview(b"")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    if reservation is None:
        return _map(descriptor, offset - lead, lead + size, lambda: None).data[lead:]
    mapped_bytes = whole_pages(lead + size)
    reservation.grow(mapped_bytes)
    try:
        pages = _map(
            descriptor, offset - lead, lead + size, lambda: reservation.shrink(mapped_bytes)
        )
    except BaseException:
        reservation.shrink(mapped_bytes)
        raise
    return pages.data[lead:]


class PagedWindow:
    """A mapping of any size, whose pages become resident as they are read."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._pages = _map(descriptor, offset, size, lambda: None, on_demand=True)
        self.data = self._pages.data

    def drop_pages(self) -> None:
        """Nothing is reserved for this window, so its reader must call this often."""
        libc.madvise(self._pages.ctypes.data, len(self._pages), mmap.MADV_DONTNEED)


def _map(
    descriptor: int, offset: int, size: int, unmapped: Callable[[], None], on_demand: bool = False
) -> NDArray[np.uint8]:
    files = filesystem.current
    if offset < 0 or offset + size > files.size(descriptor):  # Touching it would be a SIGBUS.
        raise OSError(errno.EIO, "the file is shorter than it should be")
    address = files.map(descriptor, offset, whole_pages(size), on_demand)

    def release() -> None:
        files.unmap(address, whole_pages(size))
        unmapped()

    mapping = _Mapping(address, size)
    # Not at exit, when another thread may still be reading.
    weakref.finalize(mapping, release).atexit = False
    return np.asarray(mapping)


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE

"""Short-lived mappings of part of a file. Mapped pages are resident, so they are reserved."""

import errno
import mmap
import weakref

import numpy as np

from spill_memory import filesystem
from spill_memory.reservation import Reservation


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


def map_window(descriptor: int, offset: int, size: int, reservation: Reservation) -> memoryview:
    """Map a range of a file. It is unmapped, and its memory returned, with the last view of it."""
    if size == 0:
        return memoryview(b"")
    files = filesystem.current
    if offset < 0 or offset + size > files.size(descriptor):  # Touching it would be a SIGBUS.
        raise OSError(errno.EIO, "the file is shorter than it should be")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    mapped_bytes = whole_pages(lead + size)
    reservation.grow(mapped_bytes)
    try:
        address = files.map(descriptor, offset - lead, mapped_bytes)
    except BaseException:
        reservation.shrink(mapped_bytes)
        raise

    def release() -> None:
        files.unmap(address, mapped_bytes)
        reservation.shrink(mapped_bytes)

    mapping = _Mapping(address + lead, size)
    # Not at exit, when another thread may still be reading.
    weakref.finalize(mapping, release).atexit = False
    return np.asarray(mapping).data


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE

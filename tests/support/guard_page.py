"""Bytes that end where an unreadable page begins, so that reading past them is a crash."""

import ctypes
import itertools
import mmap

import pyarrow as pa

_PROT_NONE, _mprotect = 0, ctypes.CDLL(None).mprotect


def guarded(data):
    size = -(-max(len(data), 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, size + mmap.PAGESIZE)
    pages[size - len(data) : size] = data
    buffer = pa.py_buffer(pages)
    guard = ctypes.c_void_p(buffer.address + size)
    assert _mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE) == 0
    return buffer.slice(size - len(data), len(data))


def guarded_rows(rows):
    offsets = pa.array(itertools.accumulate(map(len, rows), initial=0), pa.int64()).buffers()[1]
    return pa.Array.from_buffers(
        pa.large_binary(), len(rows), [None, offsets, guarded(b"".join(rows))]
    )

"""Dask has glibc return freed memory at once, so that every buffer's pages are faulted in anew.

A job hands pages back itself as it nears its limit. So while any task runs, they are reused.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from spill_memory import system

_DEFAULT_MMAP_BYTES = 128 << 10
_lock, _running = threading.Lock(), set[object]()


@contextlib.contextmanager
def reusing_pages() -> Iterator[None]:
    if not (setting := os.environ.get("MALLOC_TRIM_THRESHOLD_", "")).isdigit():
        yield
        return
    with _lock:
        _running.add(task := object())
        # About where glibc puts them itself, when it has been left to.
        system.set_heap_thresholds(trim_bytes=16 << 20, mmap_bytes=8 << 20)
    try:
        yield
    finally:
        with _lock:
            _running.remove(task)
            if not _running:
                mmap_bytes = int(os.environ.get("MALLOC_MMAP_THRESHOLD_", _DEFAULT_MMAP_BYTES))
                system.set_heap_thresholds(trim_bytes=int(setting), mmap_bytes=mmap_bytes)

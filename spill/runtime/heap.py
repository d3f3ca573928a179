"""Keeps the process's resident size near what is really in use.

A budget counts live bytes, but freed ones stay resident until the allocator returns them. Returning
them at once would cost a page fault for every page reused, so it happens only near the limit.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import pyarrow as pa

from spill_memory import system

# Pages and look-up tables come in megabytes, and many at once, however small the job is.
_LEAST_LEAP_BYTES = 16_000_000
# Releasing less than this is not worth walking the heap, and faulting the pages in again.
_LEAST_GROWTH_BYTES = 500_000
# One call of pyarrow starts on every column.
_COLUMN_LEAP_BYTES = 6000
# Asking the system holds the GIL, and calls come in bursts. A thread fills about 1 MB in this time.
_PAUSE_SECONDS = 0.001


class HeapWatch:
    def __init__(
        self, ceiling: Callable[[], int], margin_bytes: int, threads: int, columns: int
    ) -> None:
        """`margin_bytes` is the part of the budget that is set aside for freed memory."""
        self._ceiling, self._growth_bytes = ceiling, max(margin_bytes // 4, _LEAST_GROWTH_BYTES)
        self._leap_bytes = max(margin_bytes, _LEAST_LEAP_BYTES + _COLUMN_LEAP_BYTES * columns)
        """What may be added between two calls of `trim`."""
        self._in_use_bytes = self.peak_bytes = self.largest_row_bytes = 0
        self._pause_seconds, self._due_at = _PAUSE_SECONDS / max(threads / 4, 1), 0.0
        self._leaping_bytes: list[int] = []

    @contextlib.contextmanager
    def leaping(self, nbytes: int) -> Iterator[None]:
        """Mapped pages and large allocations come on top of the heap, however much is free."""
        self._leaping_bytes.append(nbytes)
        try:
            self._trim()
            yield
        finally:
            self._leaping_bytes.remove(nbytes)

    def trim(self) -> None:
        """Call this between batches."""
        if time.monotonic() >= self._due_at:
            self._trim()

    def _trim(self) -> None:
        self._due_at = time.monotonic() + self._pause_seconds
        resident_bytes = system.resident_bytes()
        self.peak_bytes = max(self.peak_bytes, resident_bytes)
        self._in_use_bytes = min(self._in_use_bytes, resident_bytes)
        leaping_bytes = sum(self._leaping_bytes)
        room_bytes = self._ceiling() - resident_bytes - leaping_bytes
        # Just after a release, all that is resident is in use, and another would seldom help.
        has_grown = resident_bytes > self._in_use_bytes + self._growth_bytes
        row_bytes = self.largest_row_bytes
        is_pressing = room_bytes < 2 * row_bytes and (leaping_bytes or row_bytes)
        if is_pressing or (has_grown and room_bytes < self._leap_bytes):
            release_free_memory()
            self._in_use_bytes = system.resident_bytes()


def has_arenas() -> bool:
    """Whether Arrow's compute functions allocate elsewhere than on the C library's heap."""
    return bool(pa.default_memory_pool().backend_name != "system")


def release_free_memory() -> None:
    if has_arenas():
        pa.default_memory_pool().release_unused()
    system.release_free_heap()

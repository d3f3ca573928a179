"""Keeps the process's resident size near what is really in use.

A budget counts live bytes, but freed ones stay resident until the allocator returns them. Returning
them at once would cost a page fault for every page reused, so it happens only near the limit.
"""

import threading

import pyarrow as pa

from spill_memory import system


class HeapWatch:
    def __init__(self, ceiling_bytes: int, margin_bytes: int) -> None:
        """`margin_bytes` is how far the process may grow between two calls of `tend`."""
        self._usual_trigger_bytes = self._trigger_bytes = ceiling_bytes - margin_bytes
        self._margin_bytes = margin_bytes
        self._releasing = threading.Lock()
        self.peak_bytes = 0

    def tend(self, coming_bytes: int = 0) -> None:
        """Call this between batches, and before allocating `coming_bytes` at once."""
        resident_bytes = system.resident_bytes()
        self.peak_bytes = max(self.peak_bytes, resident_bytes)
        if resident_bytes + coming_bytes > self._trigger_bytes:
            with self._releasing:
                release_free_memory()
                # What is left is in use, perhaps by the host: releasing again at once would not help.
                floor_bytes = system.resident_bytes() + self._margin_bytes // 4
                self._trigger_bytes = max(self._usual_trigger_bytes, floor_bytes)
        elif resident_bytes < self._usual_trigger_bytes:
            self._trigger_bytes = self._usual_trigger_bytes


def release_free_memory() -> None:
    if (pool := pa.default_memory_pool()).backend_name != "system":
        pool.release_unused()
    system.release_free_heap()

"""Batches kept by number: in memory while they fit, and on disk after."""

import array
from collections.abc import Callable

import pyarrow as pa

from spill.batches.gather import slab_of
from spill.batches.slabs import Slabs, format_of
from spill.runtime.runs import Run, RunFormat
from spill_memory import Reservation

_OBJECT_BYTES = 1000
_IN_MEMORY = -1


class Spool:
    """Threads may add and read at once. The reclaim callback of `memory` calls `spill`."""

    def __init__(
        self, run_format: RunFormat, memory: Reservation, obtain: Callable[[int], bool]
    ) -> None:
        """`obtain` grows `memory` for a batch, or says that the batch should go to disk."""
        self._format, self._memory, self._obtain = run_format, memory, obtain
        self._run: Run | None = None
        self._held: dict[int, Slabs] = {}
        self._places = array.array("q")  # Of each batch in the run.
        self.rows = 0

    def __len__(self) -> int:
        return len(self._places)

    def add(self, batch: pa.RecordBatch) -> int:
        """Keeps a copy, and returns its number."""
        slab = slab_of(self._format.tree, batch)
        is_held = self._obtain(slab.buffer.size + _OBJECT_BYTES)
        place = _IN_MEMORY if is_held else self._on_disk().append(slab)
        with self._memory.guard():
            if is_held:
                self._held[len(self)] = slab
            self._places.append(place)
            self.rows += batch.num_rows
            return len(self) - 1

    def spill(self) -> None:
        """Under the guard. A failure loses no batch."""
        for number in list(self._held):
            self._places[number] = self._on_disk().append(self._held[number])
            self._memory.shrink(self._held.pop(number).buffer.size + _OBJECT_BYTES)

    def reading_bytes(self, number: int) -> int:
        """The most that `get` takes."""
        with self._memory.guard():
            slab, place = self._held.get(number), self._places[number]
            return 2 * int(self._on_disk().sizes[place] if slab is None else slab.buffer.size)

    def get(self, number: int) -> pa.RecordBatch:
        with self._memory.guard():
            slab, place = self._held.get(number), self._places[number]
        if slab is None:
            return self._on_disk().batch(place)
        return format_of(self._format.tree).batch(slab.buffer)

    def close(self) -> None:
        self._memory.close()
        self._held = {}
        if self._run is not None:
            self._run.close()

    def _on_disk(self) -> Run:
        with self._memory.guard():
            if self._run is None:
                self._run = Run(self._format)
            return self._run

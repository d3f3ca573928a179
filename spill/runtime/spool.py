"""Batches kept in order: in memory while they fit, and on disk after."""

import bisect
import itertools
from collections.abc import Iterator

import pyarrow as pa

from spill.batches.sizing import compact, concat, held_bytes
from spill.runtime.runs import Run, RunFormat
from spill_memory import Reservation


class Spool:
    """Threads may append and read at once. `spill` is the reclaim callback of `memory`."""

    def __init__(self, run_format: RunFormat, memory: Reservation, reading: Reservation) -> None:
        self._format, self._memory, self._reading = run_format, memory, reading
        self._runs: list[Run] = []
        self._run_starts = [0]  # The number of each run's first batch, then of the first in memory.
        self._batches: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self.rows = 0

    @property
    def held_bytes(self) -> int:
        return self._held_bytes

    @property
    def has_spilled(self) -> bool:
        return bool(self._runs)

    def append(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self._memory.grow(nbytes := held_bytes(batch := compact(batch)))
            with self._memory.guard():
                self._batches.append(batch)
                self._held_bytes += nbytes
                self.rows += batch.num_rows

    def spill(self, wanted_bytes: int = 0) -> None:
        """Under the guard. A failure leaves every batch in memory."""
        if self._batches:
            self._runs.append(self._format.write(self._batches))
            self._run_starts.append(self._run_starts[-1] + len(self._batches))
            self._batches = []
            self._memory.shrink(self._held_bytes)
            self._held_bytes = 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Those that have been appended when the first is read. None points into a file."""
        with self._memory.guard():
            number, count = 0, self._run_starts[-1] + len(self._batches)
        while number < count:
            with self._memory.guard():
                index = bisect.bisect_right(self._run_starts, number) - 1
                start = number - self._run_starts[index]
                if index == len(self._runs):
                    stretch: Iterator[pa.RecordBatch] = iter([self._batches[start]])
                else:
                    stretch = (concat([b]) for b in self._runs[index].batches(self._reading, start))
            for batch in itertools.islice(stretch, count - number):
                number += 1
                yield batch
            del stretch, batch

    def close(self) -> None:
        self._memory.close()
        self._reading.close()
        self._batches = []
        for run in self._runs:
            run.close()

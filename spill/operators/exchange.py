"""Rows held in memory and, once they have had to spill, split by hash into runs of raw blocks."""

import math
from collections.abc import Iterator

import pyarrow as pa

from spill.batches.buckets import picks_by_bucket
from spill.batches.gather import gather_all
from spill.batches.sizing import coalesce, concat
from spill.operators.hashing import Hashed, all_equal
from spill.runtime.job import Job
from spill.storage.runs import Run, RunFormat
from spill_memory import Reservation
from spill_rowformat.keys import Keys
from spill_rowformat.nodes import NodeTable

_MAX_FAN_OUT = 128
# Blocks are then large enough for their fixed costs not to matter.
_BYTES_PER_PARTITION = 2_000_000
# Each level uses a fresh hash, so distinct keys are apart long before this.
MAX_DEPTH = 48


def fan_out(job: Job, expected_bytes: int | None) -> int:
    """Enough partitions for each to fit easily, but not so many that blocks are tiny."""
    most = min(max(job.share_bytes // _BYTES_PER_PARTITION, _MAX_FAN_OUT // 2), _MAX_FAN_OUT)
    if expected_bytes is None:
        return most
    return min(max(expected_bytes // (8 * job.batch_bytes), 4), most)


class Exchange:
    """Each partition keeps its rows in their order. Use it only under the reservation's guard."""

    def __init__(
        self, job: Job, run_format: RunFormat, memory: Reservation, partitions: int
    ) -> None:
        self._job, self._format, self._memory = job, run_format, memory
        self._table = NodeTable(run_format.schema)
        self.partitions = partitions
        self.batches: list[Hashed] = []
        self.held_bytes = 0
        self.has_spilled = False
        self.has_one_key = True
        self._first_keys: Keys | None = None
        self._runs: dict[int, Run] = {}

    @staticmethod
    def cost(batch: Hashed) -> int:
        return batch.nbytes + 16 * batch.keys.count

    def add(self, batch: Hashed, reserved_bytes: int) -> None:
        """Takes over bytes that the caller has grown the reservation by: `cost` at least."""
        self.held_bytes += reserved_bytes
        if batch.keys.count:
            self.batches.append(batch)
            first = self._first_keys or batch.keys
            self.has_one_key = self.has_one_key and bool(all_equal(batch.keys, first))
            self._first_keys = first if self.has_one_key else None
        # Holding more than makes blocks of a good size would only starve other consumers.
        if self.has_spilled and self.held_bytes > self.partitions * self._job.batch_bytes:
            self.spill()

    def hand_over(self) -> tuple[list[Hashed], int]:
        """The batches in memory, and their reserved bytes, which are now the caller's."""
        batches, held_bytes = self.batches, self.held_bytes
        self.batches, self.held_bytes = [], 0
        return batches, held_bytes

    def spill(self) -> None:
        self.has_spilled = True
        self._write(self.batches)
        self._memory.shrink(self.hand_over()[1])

    def finish(self) -> dict[int, Run]:
        """The partitions that have rows, by number."""
        self.spill()
        for run in self._runs.values():
            run.finish()
        return dict(sorted(self._runs.items()))

    def _write(self, batches: list[Hashed]) -> None:
        numbers = [(batch.hashes & 0xFFFFFFFF) * self.partitions >> 32 for batch in batches]
        picks, starts = picks_by_bucket(numbers, self.partitions)
        sources = [self._table.bind(batch.batch) for batch in batches]
        for number in (starts[1:] > starts[:-1]).nonzero()[0].tolist():
            if number not in self._runs:
                self._runs[number] = self._format.create()
            own = picks[starts[number] : starts[number + 1]]
            for batch in self._job.checked(gather_all(sources, own, self._job.batch_bytes)):
                self._runs[number].append(batch)


def read_partition(
    job: Job, run: Run | None, reading: Reservation, *, copy: bool = True
) -> Iterator[pa.RecordBatch]:
    """Batches of a good size. Without `copy`, they may point into the file."""
    if run is not None:
        job.require(reading, 3 * run.read_bytes, "reading a spilled partition")
        # A small batch may wait for others, and must not hold a whole window meanwhile.
        least_bytes = math.inf if copy else job.batch_bytes // 2
        batches = (concat([b]) if b.nbytes < least_bytes else b for b in run.batches(reading))
        yield from job.checked(coalesce(batches, job.batch_bytes))

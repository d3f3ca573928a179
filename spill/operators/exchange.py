"""Rows held in memory and, once they have had to spill, split by hash into runs of raw blocks."""

import math
from collections.abc import Iterator

import pyarrow as pa

from spill.batches.buckets import Routed, picks_by_bucket
from spill.batches.gather import gather_all, take
from spill.batches.sizing import coalesce, concat, is_narrow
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
        self._routed: list[Routed] = []  # Takes the place of `batches` after the first spill.
        self._runs: dict[int, Run] = {}

    @staticmethod
    def cost(batch: Hashed) -> int:
        return batch.nbytes + 16 * batch.keys.count

    def add(self, batch: Hashed, reserved_bytes: int) -> None:
        """Takes over bytes that the caller has grown the reservation by: `cost` at least."""
        self.held_bytes += reserved_bytes
        if batch.keys.count:
            if self.has_spilled:
                self._routed.append(routed := self._grouped(self._route(batch)))
                spare_bytes = max(reserved_bytes - routed.nbytes, 0)
                self._memory.shrink(spare_bytes)
                self.held_bytes -= spare_bytes
            else:
                self.batches.append(batch)
            first = self._first_keys or batch.keys
            self.has_one_key = self.has_one_key and bool(all_equal(batch.keys, first))
            self._first_keys = first if self.has_one_key else None
        # Holding more than makes blocks of a good size would only starve other consumers.
        if self.has_spilled and self.held_bytes > self.partitions * self._job.batch_bytes:
            self.spill()

    def hand_over(self) -> tuple[list[Hashed], int]:
        """The batches in memory, and their reserved bytes, which are now the caller's."""
        handed = self.batches, self.held_bytes
        self.batches, self.held_bytes = [], 0
        return handed

    def spill(self) -> None:
        self.has_spilled = True
        self._write([*map(self._route, self.batches), *self._routed])
        self._routed = []
        self._memory.shrink(self.hand_over()[1])

    def finish(self) -> dict[int, Run]:
        """The partitions that have rows, by number."""
        self.spill()
        for run in self._runs.values():
            run.finish()
        return dict(sorted(self._runs.items()))

    def _route(self, batch: Hashed) -> Routed:
        return Routed(batch.batch, (batch.hashes & 0xFFFFFFFF) * self.partitions >> 32)

    def _grouped(self, routed: Routed) -> Routed:
        """Narrow rows are put with their partition's while they are still in the cache."""
        if not is_narrow(routed.batch):
            return routed
        rows, _ = picks_by_bucket([routed.buckets], self.partitions)
        return Routed(take([self._table.bind(routed.batch)], rows), routed.buckets[rows])

    def _write(self, batches: list[Routed]) -> None:
        picks, starts = picks_by_bucket([each.buckets for each in batches], self.partitions)
        sources = [self._table.bind(each.batch) for each in batches]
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

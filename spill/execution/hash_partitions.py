"""Rows held in memory and, once they have had to spill, split by hash into runs of raw blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.buckets import picks_by_bucket
from spill.batches.gather import ROW_BITS, gather_all, take
from spill.batches.sizing import coalesce, concat, held_bytes, is_narrow
from spill.execution.hashing import Hashed, all_equal
from spill.runtime.job import Job
from spill.runtime.runs import Run, RunFormat
from spill_kernels import Int64s
from spill_memory import Reservation
from spill_rowformat.keys import Keys
from spill_rowformat.type_tree import BoundBatch, TypeTree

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


class _Stretches(NamedTuple):
    """A batch, as stretches of rows that each belong to one partition."""

    bound: BoundBatch
    partitions: Int64s
    lengths: Int64s

    @property
    def nbytes(self) -> int:
        """With what sorting the stretches takes."""
        return held_bytes(self.bound.batch) + 6 * self.lengths.nbytes


class HashPartitions:
    """Each partition keeps its rows in order. All but `hold` needs the reservation's guard."""

    def __init__(
        self, job: Job, run_format: RunFormat, memory: Reservation, partitions: int
    ) -> None:
        self._job, self._format, self._memory = job, run_format, memory
        self._table = TypeTree(run_format.schema)
        self.partitions = partitions
        self.batches: list[Hashed] = []
        self.held_bytes = 0
        self.has_spilled = False
        self.has_one_key = True
        self._first_keys: Keys | None = None
        self._routed: list[_Stretches] = []  # Takes the place of `batches` after the first spill.
        self._runs: dict[int, Run] = {}

    def hold(self, batch: Hashed, in_memory_bytes: int = 0) -> None:
        """`in_memory_bytes` is what the owner will need for it, if nothing has to spill."""
        routing_bytes = batch.nbytes + 16 * batch.keys.count
        self._memory.grow(cost := max(routing_bytes, 0 if self.has_spilled else in_memory_bytes))
        with self._memory.guard():
            self.add(batch, cost)

    def add(self, batch: Hashed, reserved_bytes: int) -> None:
        """Takes over bytes that the caller has grown the reservation by."""
        self.held_bytes += reserved_bytes
        if batch.keys.count:
            if self.has_spilled:
                self._routed.append(routed := self._route(batch))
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
        while self.batches:  # One at a time, as each may be copied.
            self._routed.append(self._route(self.batches.pop(0)))
        blocks = self._job.in_background(self._blocks(), lambda each: held_bytes(each[1]))
        for number, batch in self._job.checked(blocks if self._routed else ()):
            if number not in self._runs:
                self._runs[number] = self._format.create()
            self._runs[number].append(batch)
        self._routed = []
        self._memory.shrink(self.hand_over()[1])

    def finish(self) -> dict[int, Run]:
        """The partitions that have rows, by number."""
        self.spill()
        for run in self._runs.values():
            run.finish()
        return dict(sorted(self._runs.items()))

    def _route(self, batch: Hashed) -> _Stretches:
        bound = self._table.bind(batch.batch)
        numbers = (batch.hashes & 0xFFFFFFFF) * self.partitions >> 32
        if not is_narrow(batch.batch):
            return _Stretches(bound, numbers, np.ones_like(numbers))
        # Narrow rows are put with their partition's while they are still in the cache.
        rows, starts = picks_by_bucket([numbers], self.partitions)
        numbers = np.flatnonzero(lengths := np.diff(starts))
        return _Stretches(self._table.bind(take([bound], rows)), numbers, lengths[numbers])

    def _blocks(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        sources, numbers, sizes = zip(*self._routed, strict=True)
        firsts = [(index << ROW_BITS) + own.cumsum() - own for index, own in enumerate(sizes)]
        order, starts = picks_by_bucket([np.concatenate(numbers)], self.partitions)
        picks, lengths = np.concatenate(firsts)[order], np.concatenate(sizes)[order]
        for number in np.flatnonzero(np.diff(starts)).tolist():
            own = slice(starts[number], starts[number + 1])
            for batch in gather_all(sources, picks[own], self._job.batch_bytes, lengths[own]):
                yield number, batch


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

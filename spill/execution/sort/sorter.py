"""The state of a sort: sorted batches in memory, and sorted runs on disk."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spill.batches.gather import take
from spill.batches.sizing import compact, held_bytes, is_narrow
from spill.execution.pending_output import PendingOutput
from spill.execution.sort.merge import MAX_SPENT_BATCHES, Merge, SortedBatch
from spill.execution.sort.order import sorted_rows
from spill.runtime.job import Job
from spill.runtime.runs import Run
from spill_rowformat.keys import KeyEncoder
from spill_rowformat.parts import schema_at
from spill_rowformat.type_tree import TypeTree

_SMALL_BATCHES = 16
# Below this, the cost of each block outweighs that of another pass.
_LEAST_BLOCK_BYTES = 32_000
# Once a sort has had to spill, it starts each later run when memory is this full, and writes it
# this much faster than new rows arrive. Memory then never fills, and the readers never stand still.
_EARLY_START, _EARLY_PACE = 0.6, 2


@dataclass
class _UnfinishedRun:
    rows: Iterator[pa.RecordBatch]
    run: Run
    held_bytes: int


class Sorter:
    """Takes batches in order, then gives their rows sorted. It can spill until the last one."""

    def __init__(
        self,
        job: Job,
        name: str,
        schema: pa.Schema,
        keys: Sequence[tuple[int, bool]],
        limit: int | None = None,
    ) -> None:
        """`keys` are columns, each with whether it descends. `limit` keeps only the first rows."""
        self._job, self._name, self._limit = job, name, limit
        self._table, self._format = TypeTree(schema), job.run_format(schema)
        self._key_columns = [column for column, _ in keys]
        key_schema = schema_at(schema, self._key_columns)
        self._key_table = TypeTree(key_schema)
        self._key_encoder = KeyEncoder(key_schema, [descending for _, descending in keys])

        self._rows = job.reserve(name, 4 * job.batch_bytes, self._spill)
        self._merging = job.reserve(f"{name} merge", 4 * job.batch_bytes + 64_000)
        self._output = job.reserve(f"{name} output", 4 * job.batch_bytes)

        # Guarded by `_rows`. Once emitting starts, the batches belong to `_newest`.
        self._runs: list[Run] = []
        self._batches: list[SortedBatch] = []
        self._newest = PendingOutput(job, self._format, self._rows, self._merging)
        self._unfinished: _UnfinishedRun | None = None
        self._starts_early = False
        self._held_bytes = self._held_rows = 0
        self._key_bytes_per_byte = 0.0

    @property
    def _merge_share_bytes(self) -> int:
        return self._job.share_bytes // (1 + self._job.holding_operators)

    def sort_batch(self, batch: pa.RecordBatch) -> Iterator[SortedBatch]:
        """The first step for each batch, which any thread may take."""
        if not batch.num_rows or self._limit == 0:
            return
        key_columns = batch.select(self._key_columns)
        order = sorted_rows(self._key_encoder.encode(key_columns))[: self._limit]
        if len(order) < batch.num_rows or is_narrow(batch):
            yield self._keyed(take([self._table.bind(batch)], order))
        else:
            keys = self._key_encoder.encode(take([self._key_table.bind(key_columns)], order))
            yield SortedBatch(self._table.bind(compact(batch)), keys, order)

    def add(self, batch: SortedBatch) -> None:
        self._rows.grow(nbytes := batch.nbytes)
        with self._rows.guard():
            self._batches.append(batch)
            self._held_bytes += nbytes
            self._held_rows += batch.keys.count
            key_share = batch.keys.nbytes / (nbytes - batch.keys.nbytes)
            self._key_bytes_per_byte = max(self._key_bytes_per_byte, key_share)
            # Merging in memory drops rows beyond the limit, or joins batches that a filter thinned.
            if self._limit is not None and self._held_rows > 2 * self._limit:
                self._merge_in_memory(len(self._batches))
            elif self._ends_in_small_batches():
                self._merge_in_memory(_SMALL_BATCHES)
            is_due = self._held_bytes > _EARLY_START * self._capacity_bytes()
            if self._starts_early and is_due and not self._unfinished:
                self._start_run()
            self._continue_run(_EARLY_PACE * nbytes)

    def sorted(self) -> Iterator[pa.RecordBatch]:
        with self._rows.guard():
            self._continue_run(math.inf)
        while self._runs and self._make_room_to_merge():
            pass
        with self._rows.guard():
            self._newest.take_over(self._merge_batches(self._job.batch_bytes), self._held_bytes)
            streams = [self._read(run) for run in self._runs]
        batches = self._newest.batches()
        if streams:
            streams.append(self._charged(batches))
            merge = Merge(streams, self._job.batch_bytes, self._limit)
            batches = self._job.in_background(merge, held_bytes)
        yield from self._job.checked(batches)
        self.close()

    def close(self) -> None:
        for reservation in (self._rows, self._merging, self._output):
            reservation.close()
        for run in self._runs:
            run.close()

    def _keyed(self, batch: pa.RecordBatch) -> SortedBatch:
        keys = self._key_encoder.encode(batch.select(self._key_columns))
        return SortedBatch(self._table.bind(batch), keys)

    def _merge_batches(self, target_bytes: int) -> Merge:
        batches, self._batches = self._batches, []
        return Merge([iter([batch]) for batch in batches], target_bytes, self._limit)

    def _ends_in_small_batches(self) -> bool:
        latest, batch_bytes = self._batches[-_SMALL_BATCHES:], self._job.batch_bytes
        if len(latest) < _SMALL_BATCHES or latest[-1].nbytes >= batch_bytes:
            return False
        return sum(batch.nbytes for batch in latest) < batch_bytes

    def _merge_in_memory(self, count: int) -> None:
        """Replace the latest batches by their merge, if there is room to."""
        old = self._batches[-count:]
        old_bytes, old_rows = sum(b.nbytes for b in old), sum(b.keys.count for b in old)
        if not self._rows.try_grow(old_bytes):
            return
        merge = Merge([iter([batch]) for batch in old], self._job.batch_bytes, self._limit)
        self._batches[-count:] = new = [self._keyed(batch) for batch in merge]
        new_bytes = min(sum(batch.nbytes for batch in new), 2 * old_bytes)
        self._rows.shrink(2 * old_bytes - new_bytes)
        self._held_bytes += new_bytes - old_bytes
        self._held_rows += sum(batch.keys.count for batch in new) - old_rows

    def _spill(self, wanted_bytes: int) -> None:
        """Write all that is in memory as one run: shorter runs would only mean more merging."""
        if self._unfinished:
            self._continue_run(math.inf)
        elif self._batches:
            self._starts_early = self._job.threads > 1
            self._start_run()
            self._continue_run(math.inf)
        else:
            self._newest.spill()

    def _capacity_bytes(self) -> int:
        return max(self._held_bytes, self._rows.minimum_bytes) + self._job.free_bytes

    def _start_run(self) -> None:
        rows = self._job.in_background(self._merge_batches(self._block_bytes()), held_bytes)
        self._unfinished = _UnfinishedRun(rows, self._format.create(), self._held_bytes)
        self._held_bytes = self._held_rows = 0

    def _continue_run(self, nbytes: float) -> None:
        if (unfinished := self._unfinished) is None:
            return
        goal_bytes = unfinished.run.nbytes + nbytes
        for batch in self._job.checked(unfinished.rows):
            unfinished.run.append(batch)
            if unfinished.run.nbytes >= goal_bytes:
                return
        unfinished.run.finish()
        self._runs.append(unfinished.run)
        self._unfinished = None
        self._rows.shrink(unfinished.held_bytes)

    def _block_bytes(self) -> int:
        """A merge holds one block of every run, so blocks shrink as runs multiply."""
        cost_per_byte = 1.0
        if self._runs:
            cost_per_byte = self._merge_cost(self._runs[-1]) / self._runs[-1].largest_batch_bytes
        fair_bytes = int(self._merge_share_bytes / (4 * cost_per_byte * (len(self._runs) + 8)))
        least_bytes = max(self._job.batch_bytes // 16, _LEAST_BLOCK_BYTES)
        return min(max(fair_bytes, least_bytes), self._job.batch_bytes)

    def _read(self, run: Run) -> Iterator[SortedBatch]:
        return self._charged(run.batches(self._merging))

    def _charged(self, batches: Iterator[pa.RecordBatch]) -> Iterator[SortedBatch]:
        for batch in map(self._keyed, batches):
            self._merging.grow(key_bytes := batch.keys.nbytes)
            yield batch
            del batch
            self._merging.shrink(key_bytes)

    def _merge_cost(self, run: Run) -> int:
        return int(run.read_bytes + run.largest_batch_bytes * self._key_bytes_per_byte * 1.25)

    def _make_room_to_merge(self) -> bool:
        """Secure memory for a block of every run. If there is too little, merge some and say so."""
        run_count = len(self._runs)
        costs = np.array([self._merge_cost(run) for run in self._runs])
        spare_bytes = (MAX_SPENT_BATCHES + 1) * int(costs.max()) + self._job.batch_bytes * 2
        least_bytes = spare_bytes + 2 * int(costs.max())
        self._job.require(self._merging, least_bytes, f"merging the runs of {self._name}")
        wanted_bytes = min(spare_bytes + int(costs.sum()), self._merge_share_bytes)
        room_bytes = self._job.secure(self._merging, wanted_bytes, reclaim=True) - spare_bytes
        with self._rows.guard():
            if len(self._runs) != run_count:  # Our own batches were spilled to make that room.
                return True
            if costs.sum() <= room_bytes:
                return False
            chosen = _runs_to_merge(costs, [run.nbytes for run in self._runs], room_bytes)
            runs = self._runs[chosen]
        merge = Merge([self._read(run) for run in runs], self._block_bytes(), self._limit)
        merged = self._format.write(self._job.checked(self._job.in_background(merge, held_bytes)))
        with self._rows.guard():
            self._runs[chosen] = [merged]
        for run in runs:
            run.close()
        self._job.count("intermediate_merges")
        return True


def _runs_to_merge(costs: np.ndarray, sizes: list[int], room_bytes: int) -> slice:
    """The smallest neighbours (which keeps the sort stable), and no more of them than need be."""
    can_read = room_bytes // int(costs.max())
    must_go = -(-(int(costs.sum()) - room_bytes) // int(costs.mean()))
    # Their copy exists beside them for a while, so a quarter at a time bounds the disk used.
    count = max(min(can_read, must_go + 1, len(costs) // 4), 2)
    totals = [0, *itertools.accumulate(sizes)]
    start = min(range(len(sizes) - count + 1), key=lambda i: totals[i + count] - totals[i])
    return slice(start, start + count)

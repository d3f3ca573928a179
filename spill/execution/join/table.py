"""The rows of one side, in memory and indexed by key."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from spill.batches.buckets import picks_by_bucket
from spill.batches.gather import ROW_BITS, RowsPerBatch, mean_row_bytes
from spill.execution.hashing import NOT_FOUND, Hashed, KeyTable
from spill.execution.join.sides import Output, Side
from spill_kernels import Int64s, kernel


class JoinTable:
    def __init__(
        self, side: Side, other: Side, batches: list[Hashed], output: Output, target_bytes: int
    ) -> None:
        self.side, self.other, self._batches = side, other, batches
        self.output, self.target_bytes = output, target_bytes
        self.keys = KeyTable(batches)
        self.picks, self.starts = picks_by_bucket(self.keys.numbers, len(self.keys))
        self.sources = [*(side.table.bind(batch.batch) for batch in batches), side.null_row]
        # By key, with a last one that rows without a match can mark harmlessly.
        self.matched = np.zeros(len(self.keys) + 1, bool)
        self.rows_per_batch: RowsPerBatch | None = None

    @staticmethod
    def cost(batch: Hashed) -> int:
        return batch.nbytes + batch.table_bytes + 24 * batch.keys.count

    def flagged_batches(self) -> Iterator[Hashed]:
        """The rows as they came, but knowing whether they have been matched."""
        for batch, numbers in zip(self._batches, self.keys.numbers, strict=True):
            if self.side.has_flag:
                flags = self.side.flags(batch.batch) | self.matched[numbers]
                batch.batch = self.side.with_flags(batch.batch, flags)
            yield batch

    def lone_rows(self) -> Iterator[pa.RecordBatch]:
        """The output for rows of this side that go without a partner, once all are probed."""
        for source, batch in enumerate(self.flagged_batches() if self.side.has_flag else ()):
            rows = np.flatnonzero(self.side.alone(self.side.flags(batch.batch)))
            while len(rows):
                sources = [self.sources[source]], rows, [self.other.null_row], np.zeros_like(rows)
                yield (piece := self.output.batch(self.side, *sources, self.target_bytes))
                rows = rows[piece.num_rows :]


class Probe:
    """The output for one batch of the other side, in its order, cut by bytes."""

    def __init__(self, table: JoinTable, batch: Hashed, emits_lone_rows: bool) -> None:
        self._table, self._batch, side = table, batch.batch, table.other
        self._source = side.table.bind(batch.batch)
        self._numbers = table.keys.find(batch)
        if (nulls := side.null_keys(batch.batch)) is not None:
            self._numbers[nulls] = NOT_FOUND
        table.matched[self._numbers] = True

        is_found = self._numbers != NOT_FOUND
        counts = np.zeros(len(is_found), np.int64)
        if table.output.has_pairs:
            counts = np.where(
                is_found, table.starts[self._numbers + 1] - table.starts[self._numbers], 0
            )
        else:
            self._numbers.fill(NOT_FOUND)
        if side.has_flag and emits_lone_rows:
            counts += side.alone(is_found | side.flags(batch.batch))
        self._ends, self._done = np.cumsum(counts), 0

    @property
    def is_finished(self) -> bool:
        return bool(self._done == self._ends[-1])

    @property
    def is_between_rows(self) -> bool:
        return bool(self._done == (self._ends[row - 1] if (row := self._next_row()) else 0))

    def rest(self) -> pa.RecordBatch:
        """The rows not yet joined. Only between rows."""
        return self._batch.slice(self._next_row())

    def next_batch(self, only_this_row: bool) -> pa.RecordBatch:
        table, row = self._table, self._next_row()
        if table.rows_per_batch is None:
            row_bytes = mean_row_bytes([self._source]) + mean_row_bytes(table.sources)
            table.rows_per_batch = RowsPerBatch(table.target_bytes, row_bytes)
        count = min(
            int(table.rows_per_batch), int(self._ends[row if only_this_row else -1]) - self._done
        )
        rows, picks = np.empty((2, count), np.int64)
        null_pick = len(table.sources) - 1 << ROW_BITS
        _pair_up(
            self._numbers,
            self._ends,
            table.starts,
            table.picks,
            null_pick,
            row,
            self._done,
            count,
            rows,
            picks,
        )
        batch = table.output.batch(
            table.other, [self._source], rows, table.sources, picks, table.target_bytes
        )
        table.rows_per_batch.observe(batch)
        self._done += batch.num_rows
        return batch

    def _next_row(self) -> int:
        return int(np.searchsorted(self._ends, self._done, "right"))


@kernel
def _pair_up(
    numbers: Int64s,
    ends: Int64s,
    starts: Int64s,
    table_picks: Int64s,
    null_pick: int,
    row: int,
    done: int,
    count: int,
    out_rows: Int64s,
    out_picks: Int64s,
) -> None:
    """`ends` numbers the batch's output rows; this writes `count` of them, from number `done`."""
    for index in range(count):
        while ends[row] <= done + index:
            row += 1
        out_rows[index] = row
        if numbers[row] == NOT_FOUND:
            out_picks[index] = null_pick
        else:
            out_picks[index] = table_picks[starts[numbers[row] + 1] - (ends[row] - done - index)]

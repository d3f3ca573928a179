"""Reading about a batch at a time, where the size of a row is known only as it is read."""

from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa

from spill.batches.row_sets import Rows
from spill.formats.reading import Context
from spill_memory import format_size

# Rows are read by their mean size, which those at hand may exceed by this much.
SLACK = 2

Spend: TypeAlias = Callable[[int], None]
"""Is told of each allocation before it is made. It may raise, to start again with fewer rows."""


class _TooManyRowsError(Exception):
    pass


class Steps:
    def __init__(self, context: Context, rows: int, nbytes: int) -> None:
        """This many rows are expected to take this much."""
        self._context, self._step = context, context.batch_bytes * rows // max(nbytes, 1)
        self._spent_bytes = self._row_count = 0

    def first(self, rows: Rows, read: Callable[[Rows], pa.RecordBatch]) -> pa.RecordBatch:
        """As many of these rows as make about one batch. `read` must `spend` what it takes."""
        while True:
            rows = rows[: max(self._step, 1)]
            self._spent_bytes, self._row_count = 0, len(rows)
            try:
                batch = read(rows)
            except _TooManyRowsError:
                self._step = len(rows) // 4
                continue
            fitting = self._context.batch_bytes * len(rows) // (self._spent_bytes + 1)
            self._step = min(fitting, 4 * len(rows) + self._step)
            return batch

    def spend(self, column: str, nbytes: int) -> None:
        self._spent_bytes += nbytes
        if self._spent_bytes > SLACK * self._context.batch_bytes:
            if self._row_count > 1:
                raise _TooManyRowsError
            purpose = f"a row with {format_size(nbytes)} in column {column!r}"
            self._context.job.make_room_for_row(self._spent_bytes, purpose)

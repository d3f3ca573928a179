"""A stable counting sort of the rows of several batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.gather import ROW_BITS
from spill.batches.sizing import held_bytes
from spill_rowformat.jit import Int64s, kernel


class Routed(NamedTuple):
    """A batch, and the bucket of each of its rows."""

    batch: pa.RecordBatch
    buckets: Int64s

    @property
    def nbytes(self) -> int:
        """With a pick for each row."""
        return held_bytes(self.batch) + 2 * self.buckets.nbytes


def picks_by_bucket(buckets: Sequence[Int64s], bucket_count: int) -> tuple[Int64s, Int64s]:
    """Given each row's bucket, by batch: all the rows' picks, and where each bucket starts."""
    starts = np.zeros(bucket_count + 2, np.int64)
    for each in buckets:
        _count(each, len(each), starts[2:])
    np.cumsum(starts, out=starts)
    picks = np.empty(starts[-1], np.int64)
    for source, each in enumerate(buckets):
        _scatter(each, len(each), source << ROW_BITS, starts[1:], picks)
    return picks, starts[:-1]


@kernel
def _count(buckets: Int64s, rows: int, counts: Int64s) -> None:
    for row in range(rows):
        counts[buckets[row]] += 1


@kernel
def _scatter(buckets: Int64s, rows: int, first_pick: int, cursors: Int64s, picks: Int64s) -> None:
    for row in range(rows):
        picks[cursors[buckets[row]]] = first_pick + row
        cursors[buckets[row]] += 1

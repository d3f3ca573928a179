"""A stable counting sort of the rows of several batches."""

from collections.abc import Sequence

import numpy as np

from spill.batches.copying import ROW_BITS
from spill_kernels import Int64s, kernel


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

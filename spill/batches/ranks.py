"""A shuffle gives each position a rank, which looks random and has no ties, and sorts by it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spill.batches.row_sets import Rows, as_array, picked
from spill_kernels import Int64s, kernel
from spill_kernels.intrinsics import wrapping_add
from spill_rowformat.hashes import mix

RANK = pa.field("rank", pa.uint64())

_STEP_ROWS, _BIN_BITS = 1 << 15, 12


def ranks_of(positions: Int64s, seed: int) -> NDArray[np.uint64]:
    ranks = positions.copy()
    _rank(ranks, len(ranks), (seed + 2**63) % 2**64 - 2**63)
    return ranks.view(np.uint64)


@dataclass(frozen=True)
class RankRange:
    """The rows that a shuffle of `count` puts at a stretch of `places`, which is not empty."""

    seed: int
    count: int
    places: range
    first_row: int = 0
    """The number of the row whose position is 0."""

    @property
    def fraction(self) -> float:
        return len(self.places) / self.count

    def ranks(self, rows: Rows) -> NDArray[np.uint64]:
        return ranks_of(as_array(rows) - self.first_row, self.seed)

    def find(self, ranks: NDArray[np.uint64]) -> Int64s:
        least, greatest = self._bounds
        return np.flatnonzero((least <= ranks) & (ranks <= greatest))

    def among(self, rows: Rows, first_row: int) -> Iterator[tuple[Rows, int]]:
        """Of rows counted from `first_row`, a few at a time, with how many were left out."""
        for start in range(0, len(rows), _STEP_ROWS):
            some = rows[start : start + _STEP_ROWS]
            found = self.find(self.ranks(as_array(some) + first_row))
            yield picked(some, found), len(some) - len(found)

    @functools.cached_property
    def _bounds(self) -> tuple[np.uint64, np.uint64]:
        """One pass counts the ranks in bins, and another collects just the two bins that matter."""
        places, sizes = [self.places[0], self.places[-1]], np.zeros(1 << _BIN_BITS, np.int64)
        for _, bins in self._every_rank():
            sizes += np.bincount(bins, minlength=len(sizes))
        first, last = sizes.cumsum().searchsorted(places, "right")
        parts = [ranks[(bins == first) | (bins == last)] for ranks, bins in self._every_rank()]
        near = np.sort(np.concatenate(parts))
        return near[places[0] - sizes[:first].sum()], near[places[1] - sizes[: last + 1].sum()]

    def _every_rank(self) -> Iterator[tuple[NDArray[np.uint64], Int64s]]:
        for start in range(0, self.count, _STEP_ROWS):
            ranks = ranks_of(np.arange(start, min(start + _STEP_ROWS, self.count)), self.seed)
            yield ranks, (ranks >> 64 - _BIN_BITS).view(np.int64)


@kernel
def _rank(positions: Int64s, count: int, seed: int) -> None:
    first = mix(seed)
    second = mix(first)
    for row in range(count):
        positions[row] = mix(wrapping_add(mix(positions[row] ^ first), second))

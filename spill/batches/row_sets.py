"""Sets of row numbers. A stretch of rows is a range, so that it takes no memory."""

import bisect
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from spill_kernels import Int64s

# Ascending, and without repeats.
Rows: TypeAlias = range | Int64s


def simplified(rows: Int64s) -> Rows:
    is_stretch = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    return range(int(rows[0]), int(rows[-1]) + 1) if is_stretch else rows


def as_array(rows: Rows) -> Int64s:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def shifted(rows: Rows, by: int) -> Rows:
    return range(rows.start + by, rows.stop + by) if isinstance(rows, range) else rows + by


def picked(rows: Rows, places: Int64s) -> Rows:
    return simplified(places + rows.start if isinstance(rows, range) else rows[places])


def split(rows: Rows, at: int) -> tuple[Rows, Rows]:
    """Those before `at`, and the rest."""
    count = max(at - rows.start, 0) if isinstance(rows, range) else int(rows.searchsorted(at))
    return rows[:count], rows[count:]


def clipped_to(stretches: Iterable[Rows], ranges: Sequence[range]) -> Iterator[Rows]:
    """The parts of some stretches that lie in these ranges, which ascend and are apart."""
    starts, stops = [each.start for each in ranges], [each.stop for each in ranges]
    for rows in filter(len, stretches):
        touched = ranges[bisect.bisect(stops, rows[0]) : bisect.bisect(starts, rows[-1])]
        parts = (split(split(rows, each.start)[1], each.stop)[0] for each in touched)
        yield from filter(len, parts)


@dataclass(frozen=True)
class RowChoice:
    """The rows that lie in some read ranges, and are in a selection if there is one."""

    starts: Int64s
    stops: Int64s
    selection: Int64s | None = None

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]], selection: Int64s | None = None) -> Self:
        """The ranges may overlap, and come in any order."""
        merged: list[list[int]] = []
        for start, stop in sorted(pair for pair in ranges if pair[0] < pair[1]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        starts, stops = np.array(merged, np.int64).reshape(-1, 2).T
        return cls(starts, stops, selection)

    def clipped(self, rows: range) -> Self:
        pairs = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return self.of(((max(a, rows.start), min(b, rows.stop)) for a, b in pairs), self.selection)

    def stretch(self, row_count: int) -> range | None:
        """If it is just one."""
        if self.selection is not None or len(self.starts) > 1:
            return None
        return range(row_count)[self.starts[0] : self.stops[0]] if len(self.starts) else range(0)

    def within(self, start: int, stop: int) -> Iterator[Rows]:
        """The chosen rows from `start` to `stop`, counted from `start`."""
        first, last = self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop)
        for low, high in zip(self.starts[first:last], self.stops[first:last], strict=True):
            rows: Rows = range(max(int(low), start), min(int(high), stop))
            if self.selection is not None:
                chosen = slice(*self.selection.searchsorted([max(low, start), min(high, stop)]))
                rows = simplified(self.selection[chosen])
            if len(rows):
                yield shifted(rows, -start)


EVERY_ROW = RowChoice.of([(0, 2**63 - 1)])


def checked_ranges(ranges: Iterable[range | tuple[int, int]]) -> list[tuple[int, int]]:
    pairs = []
    for each in ranges:
        if isinstance(each, range) and each.step != 1:
            raise ValueError(f"a read range cannot have a step: {each}")
        start, stop = (each.start, each.stop) if isinstance(each, range) else each
        if not 0 <= operator.index(start) <= operator.index(stop):
            raise ValueError(f"({start}, {stop}) is not a range of rows")
        pairs.append((int(start), min(int(stop), 2**63 - 1)))
    return pairs


def checked_selection(selection: Any, row_count: int) -> Int64s:
    """From row numbers in any order, or from a flag for each row."""
    rows = np.asarray(sorted(selection) if isinstance(selection, set | frozenset) else selection)
    if rows.dtype == np.bool_:
        if rows.shape != (row_count,):
            raise ValueError(f"the selection has {rows.size:,} flags for {row_count:,} rows")
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError("a selection is a sequence of row numbers, or of a flag for each row")
    if rows.size and not 0 <= rows.min() <= rows.max() < row_count:
        raise ValueError(f"the selection has rows outside the {row_count:,} that there are")
    return np.unique(rows.astype(np.int64))

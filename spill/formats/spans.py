"""Stretches of an array or a file, and their bytes read end to end."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from spill.batches.row_sets import Rows
from spill.io.files import OpenFile
from spill_kernels import Address, Int64s, address_of, inline, kernel
from spill_kernels.intrinsics import copy_bytes, read_file
from spill_kernels.raw import allocate
from spill_rowformat.plain.converter import running_totals

# Reading through a gap of this size costs about as much as another call to the system.
GAP_BYTES = 1 << 12
_WINDOW_BYTES = 1 << 18


class Spans(NamedTuple):
    """In any order. They may overlap, but none is empty.

    Most often there is just one, and then Python's arithmetic is ten times as fast as numpy's.
    """

    starts: Int64s
    stops: Int64s

    @classmethod
    def of(cls, starts: Int64s, stops: Int64s) -> Self:
        """With those that touch joined."""
        if len(starts) == 1 and starts.item() != stops.item():
            return cls(starts, stops)
        if not (is_kept := starts != stops).all():
            starts, stops = starts[is_kept], stops[is_kept]
        if len(starts) < 2:
            return cls(starts, stops)
        is_apart = np.ones(len(starts) + 1, np.bool_)
        np.not_equal(starts[1:], stops[:-1], out=is_apart[1:-1])
        return cls(starts[is_apart[:-1]], stops[is_apart[1:]])

    @classmethod
    def of_rows(cls, rows: Rows) -> Self:
        if isinstance(rows, range):
            return cls.of(np.array([rows.start]), np.array([rows.stop]))
        return cls.of(rows, rows + 1)

    @property
    def sizes(self) -> Int64s:
        return self.stops - self.starts

    @property
    def total(self) -> int:
        if len(self.starts) == 1:
            return self.stops.item() - self.starts.item()
        return int(self.sizes.sum())

    def lie_within(self, length: int) -> bool:
        if len(self.starts) == 1:
            return 0 <= self.starts.item() < self.stops.item() <= length
        return bool(
            ((self.starts >= 0) & (self.starts < self.stops) & (self.stops <= length)).all()
        )

    def scaled(self, factor: int) -> Self:
        kept = slice(None if factor else 0)
        return type(self)(self.starts[kept] * factor, self.stops[kept] * factor)

    def indices(self) -> Int64s:
        totals = running_totals(self.sizes)
        return np.arange(totals[-1]) + np.repeat(self.starts - totals[:-1], self.sizes)


def copy_spans(source: pa.Buffer, spans: Spans) -> pa.Buffer:
    """They must lie within it."""
    out = allocate(spans.total)
    _copy_spans(source.address, *spans, len(spans.starts), out.address)
    return out


def read_spans(file: OpenFile, base: int, spans: Spans) -> pa.Buffer:
    out, count = allocate(spans.total), len(spans.starts)
    if count > 1:
        file.will_need(*spans, base)
    window = np.empty(_WINDOW_BYTES * (count > 1), np.uint8)
    if not _read_spans(file.descriptor, base, *spans, count, address_of(window), out.address):
        file.read(base + int(spans.starts[0]), 1)  # For its error.
        raise ValueError("part of it cannot be read")
    return out


@inline
def read_fully(descriptor: int, target: Address, size: int, offset: int) -> bool:
    while size > 0:
        done = read_file(descriptor, target, size, offset)
        if done <= 0:
            return False
        target, size, offset = target + done, size - done, offset + done
    return True


@kernel
def _copy_spans(source: Address, starts: Int64s, stops: Int64s, count: int, out: Address) -> None:
    for span in range(count):
        copy_bytes(out, source + starts[span], stops[span] - starts[span])
        out += stops[span] - starts[span]


@kernel
def _read_spans(
    descriptor: int,
    base: int,
    starts: Int64s,
    stops: Int64s,
    count: int,
    window: Address,
    out: Address,
) -> int:
    span = 0
    while span < count:
        low, high, later = starts[span], stops[span], span + 1
        while (
            later < count
            and low <= starts[later] <= high + GAP_BYTES
            and max(high, stops[later]) - low <= _WINDOW_BYTES
        ):
            high, later = max(high, stops[later]), later + 1
        is_alone = later == span + 1
        if not read_fully(descriptor, out if is_alone else window, high - low, base + low):
            return 0
        while span < later:
            size = stops[span] - starts[span]
            if not is_alone:
                copy_bytes(out, window + starts[span] - low, size)
            out, span = out + size, span + 1
    return 1

"""Which of a page's levels and values belong to which of its rows."""

from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from spill.batches.row_sets import Rows
from spill.formats.parquet.hybrid import decode_levels
from spill.formats.spans import Spans, copy_spans
from spill_kernels import Address, Int64s, Record, kernel
from spill_kernels.intrinsics import bytes_below, count_ones, trailing_zeros
from spill_kernels.raw import allocate, fill, low_bits

MAX_LEVEL = 127
_REMEMBERED_PAGES, _MAX_REMEMBERED_BYTES = 4, 1 << 14


class Levels(NamedTuple):
    """A byte for each, in padded buffers."""

    repetitions: pa.Buffer
    definitions: pa.Buffer

    @property
    def size(self) -> int:
        return int(self.repetitions.size)

    @property
    def span(self) -> tuple[Address, Address, int]:
        return self.repetitions.address, self.definitions.address, self.repetitions.size


class EvenRows(NamedTuple):
    """Rows that each have the same number of values, and no null: their levels say nothing new."""

    rows: int
    length: int

    @property
    def values(self) -> int:
        return self.rows * self.length

    @property
    def size(self) -> int:
        return self.values

    @property
    def begins_mid_row(self) -> bool:
        return False

    def places(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        return (places := rows * self.length), places

    def pick(self, rows: Rows) -> tuple["EvenRows", Spans]:
        return EvenRows(len(rows), self.length), Spans.of_rows(rows).scaled(self.length)


class UnevenRows(NamedTuple):
    levels: Levels
    highest_definition: int
    rows: int
    """That begin in the page. Row -1 is the end of one that began before."""
    values: int

    @property
    def begins_mid_row(self) -> bool:
        return bool(self.levels.repetitions[0])

    def places(self, rows: Int64s) -> tuple[Int64s, Int64s]:
        """How many levels, and how many values, come before each of these ascending rows."""
        levels, values = np.empty((2, len(rows)), np.int64)
        _find_rows(*self.levels.span, self.highest_definition, rows, len(rows), levels, values)
        return levels, values

    def pick(self, rows: Rows) -> tuple[Levels, Spans]:
        """Their levels, and where their values are. Scattered ones do not keep the page."""
        if isinstance(rows, range):
            levels, values = self.places(np.array([rows.start, rows.stop]))
            own = slice(*levels.tolist())
            shape = Levels(self.levels.repetitions[own], self.levels.definitions[own])
            return shape, Spans.of(values[:1], values[1:])
        places = self.places(np.stack(Spans.of_rows(rows), axis=1).ravel())
        of_levels, of_values = (Spans.of(*each.reshape(-1, 2).T.copy()) for each in places)
        return Levels(*(copy_spans(each, of_levels) for each in self.levels)), of_values


PageRows: TypeAlias = EvenRows | UnevenRows
Shape: TypeAlias = EvenRows | Levels


class _Counts(Record):
    highest_repetition: int
    highest_definition: int
    rows: int
    values: int


class LevelDecoder:
    """For the pages of one column.

    Pages of as many vectors have the same bytes for their levels, so only the first is decoded.
    """

    def __init__(self, highest_repetition: int, highest_definition: int) -> None:
        self.highest = highest_repetition, highest_definition
        self._even: dict[tuple[bytes, bytes, int], EvenRows] = {}

    def decode(self, repetitions: pa.Buffer, definitions: pa.Buffer, count: int) -> PageRows:
        """Raises ValueError at damage."""
        if not any(self.highest):
            return EvenRows(count, 1)
        if repetitions.size + definitions.size > _MAX_REMEMBERED_BYTES:
            return self._decoded(repetitions, definitions, count)
        key = bytes(repetitions), bytes(definitions), count
        found = self._even.get(key) or self._decoded(repetitions, definitions, count)
        if isinstance(found, EvenRows):
            self._even = dict([*self._even.items()][1 - _REMEMBERED_PAGES :]) | {key: found}
        return found

    def _decoded(self, repetitions: pa.Buffer, definitions: pa.Buffer, count: int) -> PageRows:
        if self.highest[0]:
            repetitions = decode_levels(repetitions, count, self.highest[0])
        else:
            fill((repetitions := allocate(count)).address, 0, count)
        levels = Levels(repetitions, decode_levels(definitions, count, self.highest[1]))
        if not _count(*levels.span, counts := _Counts(*self.highest)):
            raise ValueError("a page's levels are damaged")
        if counts.values == count and self.highest[0] <= 1 and counts.rows:
            length, rest = divmod(count, counts.rows)
            if not (rest or np.frombuffer(repetitions, np.uint8)[::length].any()):
                return EvenRows(counts.rows, length)
        return UnevenRows(levels, self.highest[1], counts.rows, counts.values)


@kernel
def _count(repetitions: Address, definitions: Address, count: int, out: _Counts) -> int:
    """Returns 0 if a level is too high."""
    rows, values, too_high, highest = 0, 0, 0, out.highest_definition
    for word in range((count + 63) >> 6):
        inside = low_bits(count - 64 * word)
        repeated, defined = repetitions + 64 * word, definitions + 64 * word
        too_high |= inside & ~bytes_below(repeated, out.highest_repetition + 1)
        too_high |= inside & ~bytes_below(defined, highest + 1)
        rows += count_ones(inside & bytes_below(repeated, 1))
        values += count_ones(inside & ~bytes_below(defined, highest))
    out.rows, out.values = rows, values
    return 0 if too_high else 1


@kernel
def _find_rows(
    repetitions: Address,
    definitions: Address,
    count: int,
    highest: int,
    rows: Int64s,
    row_count: int,
    levels: Int64s,
    values: Int64s,
) -> None:
    # Of the 64 levels from `done`, `starts` has those that begin rows and have not been passed.
    done, passed, values_before = 0, 0, 0
    starts = bytes_below(repetitions, 1) & low_bits(count)
    for index in range(row_count):
        while passed + count_ones(starts) <= rows[index] and done + 64 < count:
            values_before += count_ones(~bytes_below(definitions + done, highest))
            done, passed = done + 64, passed + count_ones(starts)
            starts = bytes_below(repetitions + done, 1) & low_bits(count - done)
        while passed < rows[index] and starts != 0:
            starts, passed = starts & (starts - 1), passed + 1
        place = min(trailing_zeros(starts), count - done) if rows[index] >= 0 else 0
        present = ~bytes_below(definitions + done, highest) & low_bits(place)
        levels[index], values[index] = done + place, values_before + count_ones(present)

"""Any rows of one leaf column, as their levels and their values, from just their own pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spill.batches.row_sets import Rows, as_array, shifted, split
from spill.formats.parquet import pages
from spill.formats.parquet.levels import EvenRows, LevelDecoder, PageRows, Shape
from spill.formats.parquet.metadata import miscount
from spill.formats.parquet.page_bytes import PageBytes, may_be_stored_as_is, open_page
from spill.formats.parquet.page_table import PageTable
from spill.formats.parquet.pages import Page
from spill.formats.parquet.stored_types import VALUE_BYTES
from spill.formats.parquet.values import (
    Plain,
    Strings,
    Values,
    check_empty,
    decode_values,
    numbers,
    plain_values,
)
from spill.formats.parquet.vector_runs import VectorRun, Vectors, vector_run
from spill.formats.spans import Spans, read_spans
from spill.formats.steps import Spend
from spill.io.files import OpenFile
from spill_kernels import Int64s
from spill_kernels.raw import POOL

_LEVEL_BYTES, _INDEX_BYTES, _OFFSET_BYTES = 2, 4, 8
# Pages of rows this wide are many, and have few bytes of levels.
_VECTOR_BYTES, _MAX_RUN_PAGES = 256, 64


def held_bytes(table: PageTable) -> int:
    """What its reader is likely to hold: a page, and the dictionary."""
    distinct = {page[2:]: page for page in table.likely_pages}.values()
    sizes = [(page.is_dictionary, _open_bytes(table, page)) for page in distinct]
    return sum(max((n for own, n in sizes if own == kind), default=0) for kind in (True, False))


def _open_bytes(table: PageTable, page: Page) -> int:
    physical_type = table.column.physical_type
    if page.uses_dictionary:
        value_bytes = _INDEX_BYTES
    elif physical_type == "BYTE_ARRAY":
        value_bytes = _OFFSET_BYTES * (1 if page.encoding == pages.PLAIN else 4)
    else:
        is_ready = page.encoding == pages.PLAIN and physical_type != "BOOLEAN"
        value_bytes = 0 if is_ready else VALUE_BYTES.get(physical_type, table.column.length)
    value_bytes += _LEVEL_BYTES * (not page.is_dictionary)
    stored_bytes = page.stored_bytes * (table.codec != "UNCOMPRESSED")
    return stored_bytes + page.uncompressed_bytes + value_bytes * page.values


@dataclass
class _OpenPage:
    number: int
    header: Page
    rows: PageRows
    body: PageBytes
    values: Values | None = None
    run: VectorRun | None = None
    """If it stands for some of the pages after it too."""

    @property
    def count(self) -> int:
        return len(self.run.offsets) if self.run else 1


class LeafReader:
    """Raises ValueError at damage."""

    def __init__(
        self, file: OpenFile, table: PageTable, stored: pa.DataType, grow: Callable[[int], None]
    ) -> None:
        """`grow` is told at each page how much more it needs than `held_bytes` and before."""
        self._file, self._table, self._type, self._grow = file, table, stored, grow
        column = table.column
        self._levels = LevelDecoder(column.max_repetition_level, column.max_definition_level)
        self._width = stored.byte_width if pa.types.is_fixed_size_binary(stored) else 0
        self._has_plain_numbers = bool(self._width) and column.physical_type != "BOOLEAN"
        self._page: _OpenPage | None = None
        self._dictionary: Plain | None = None
        self._granted_bytes, self._dictionary_bytes = held_bytes(table), 0
        self._read_bytes = table.prepare(file, self._admit)

    @property
    def read_bytes(self) -> int:
        return self._read_bytes + (self._page.body.read_bytes if self._page else 0)

    def take(self, rows: Rows, spend: Spend) -> tuple[list[Shape], pa.Array]:
        """Their levels, page by page, and those of their values that are present."""
        shapes, parts, unread = list[Shape](), list[pa.Array](), list[Spans]()
        may_share = False  # If the parts are to be joined anyway.
        for own in self._visits(rows):
            shape, spans = self._current.rows.pick(own)
            spend(shape.size * (self._width or _OFFSET_BYTES))
            shapes.append(shape)
            if run := self._current.run:
                unread.append(Spans.of(*run.spans_of(own)))
                continue
            if (start := self._start_in_file(self._current)) is not None:
                unread.append(Spans(*(start + self._width * each for each in spans)))
                continue
            parts += self._read(unread)
            if len(spans.starts):
                may_share |= len(own) < len(rows)
                parts.append(self._values().take(spans, spend, may_share))
        parts += self._read(unread)
        if len(parts) == 1 and not may_share:
            return shapes, parts[0]
        return shapes, pa.concat_arrays(parts or [pa.array([], self._type)], POOL)

    def locate(self, rows: Rows) -> tuple[Int64s, Int64s]:
        """Where the values of each row lie in the file, and their size; or 0 and 0.

        Only a row that is just some values, stored as they are and in one place, has such a place.
        """
        (offsets, sizes), done, table = np.zeros((2, len(rows)), np.int64), 0, self._table
        while done < len(rows):
            number, count = table.page_of(rows[done]), 1
            if may_have_places := is_addressable(table, table.page(self._file, number)):
                page = self._open(number, rows[-1])
                number, count = page.number, page.count
            first, stop = table.first_rows[[number, number + count]].tolist()
            own = as_array(split(rows[done:], stop)[0]) - first
            if may_have_places:
                found = slice(done, done + len(own))
                offsets[found], sizes[found] = self._locate_in(page, own)
                if own[-1] == stop - first - 1 and self._begins_mid_row(number + count):
                    sizes[found.stop - 1] = 0
            done += len(own)
        return offsets * (sizes > 0), sizes

    def _locate_in(self, page: _OpenPage, rows: Int64s) -> tuple[Int64s | int, Int64s | int]:
        if page.run:
            spans = page.run.spans_of(rows)
            return spans.starts, spans.sizes
        if page.body.offset is None or not page.rows.values:
            return 0, 0
        levels, values = page.rows.places(np.stack([rows, rows + 1], axis=1).ravel())
        is_whole = np.diff(levels)[::2] == np.diff(values)[::2]
        if self._width:
            self._check_size(page)
            starts, stops = self._width * values[::2], self._width * values[1::2]
        else:
            strings = self._values()
            assert isinstance(strings, Strings)
            starts = strings.offsets[values[::2]] + strings.gap
            stops = strings.offsets[values[1::2]]
        return page.body.offset + starts, (stops - starts) * is_whole

    @property
    def _current(self) -> _OpenPage:
        assert self._page
        return self._page

    def _visits(self, rows: Rows) -> Iterator[Rows]:
        """Opens each page that has any of them, and gives those, counted from its first."""
        table = self._table
        number = table.page_of(rows[0])
        while True:
            page = self._open(number, rows[-1])
            number = page.number + page.count
            first, stop = int(table.first_rows[page.number]), int(table.first_rows[number])
            rows = split(rows, first - page.rows.begins_mid_row)[1]
            own, later = split(rows, stop)
            if len(own):
                yield shifted(own, -first)
            is_dense = len(later) and later[0] == stop
            if len(own) and own[-1] == stop - 1 and (is_dense or self._begins_mid_row(number)):
                continue
            if not len(later):
                return
            number = table.page_of(later[0])

    def _begins_mid_row(self, number: int) -> bool:
        table = self._table
        if not table.has_rows_across_pages or number == len(table.starts):
            return False
        rows, nbytes = table.rows_begun(self._file, table.page(self._file, number), 1, self._admit)
        self._read_bytes += nbytes
        return not rows

    def _open(self, number: int, last_row: int) -> _OpenPage:
        """`last_row` is the last that is wanted for now."""
        if self._page and 0 <= number - self._page.number < self._page.count:
            return self._page
        self._read_bytes, self._page = self.read_bytes, None
        self._page = page = self._load(number)
        stop = min(self._table.page_of(last_row) + 1, number + _MAX_RUN_PAGES)
        if stop > number + 1 and (first := self._as_vectors(page)):
            numbers = range(number, stop)
            page.run = vector_run(self._file, self._table, numbers, first, self._vectors_in)
            self._read_bytes += page.run.read_bytes
        return page

    def _load(self, number: int) -> _OpenPage:
        table = self._table
        self._admit(_open_bytes(table, header := table.page(self._file, number)))
        stored = PageBytes.stored(self._file, header)
        levels, body = open_page(stored, header, table.codec, self._levels.highest)
        rows = self._levels.decode(levels[0], levels[1], header.values)
        may_begin_mid_row = table.has_rows_across_pages and table.first_rows[number] > 0
        stated = table.first_rows[number + 1] - table.first_rows[number]
        if rows.rows != stated or rows.begins_mid_row > may_begin_mid_row:
            raise miscount(table.column)
        if body.size and not rows.values:
            check_empty(header, body.whole)
        return _OpenPage(number, header, rows, body)

    def _vectors_in(self, number: int) -> Vectors | None:
        header = self._table.page(self._file, number)
        is_cheap = header.crc is None and is_addressable(self._table, header)
        return self._as_vectors(self._load(number)) if is_cheap else None

    def _as_vectors(self, page: _OpenPage) -> Vectors | None:
        row_bytes = page.rows.length * self._width if isinstance(page.rows, EvenRows) else 0
        if row_bytes < _VECTOR_BYTES or (offset := self._start_in_file(page)) is None:
            return None
        return Vectors(offset, row_bytes)

    def _start_in_file(self, page: _OpenPage) -> int | None:
        """Of its values, if they are best read from there as they are wanted."""
        is_plain = self._has_plain_numbers and page.header.encoding == pages.PLAIN
        if not (is_plain and page.body.data is None and self._file.is_in_place):
            return None
        self._check_size(page)
        return page.body.offset

    def _check_size(self, page: _OpenPage) -> None:
        if page.rows.values * self._width > page.body.size:
            raise ValueError("a page ends too soon")

    def _read(self, unread: list[Spans]) -> list[pa.Array]:
        """In one call, however many pages they are in. It empties the list."""
        if not unread:
            return []
        spans = Spans(*map(np.concatenate, zip(*unread, strict=True)))
        unread.clear()
        self._read_bytes += spans.total
        return [numbers(self._type, read_spans(self._file, 0, spans))] if spans.total else []

    def _values(self) -> Values:
        page, physical_type = self._current, self._table.column.physical_type
        page.values = page.values or decode_values(
            *(page.header, physical_type, self._type, page.body.whole(), page.rows.values),
            self._entries,
            lambda nbytes: self._admit(_open_bytes(self._table, page.header) + nbytes),
        )
        return page.values

    def _entries(self) -> Plain:
        if self._dictionary is None:
            if (header := self._table.dictionary(self._file)) is None:
                raise ValueError("a dictionary is missing")
            self._dictionary_bytes = _open_bytes(self._table, header)
            self._admit(_open_bytes(self._table, self._current.header))
            _, body = open_page(PageBytes.stored(self._file, header), header, self._table.codec)
            self._dictionary = plain_values(self._type, body.whole(), header.values)
            self._read_bytes += body.read_bytes
        return self._dictionary

    def _admit(self, page_bytes: int) -> None:
        self._grow(more_bytes := max(page_bytes + self._dictionary_bytes - self._granted_bytes, 0))
        self._granted_bytes += more_bytes


def is_addressable(table: PageTable, page: Page) -> bool:
    """Whether the values of its rows may each be one stretch of the file."""
    column = table.column
    return (
        page.encoding == pages.PLAIN
        and not page.is_dictionary
        and column.max_repetition_level <= (column.physical_type != "BYTE_ARRAY")
        and may_be_stored_as_is(page, table.codec)
    )

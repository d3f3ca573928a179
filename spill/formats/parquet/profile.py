"""Where the decoded bytes of a column chunk lie among its rows.

Headers do not say how many rows a version 1 page of a list holds, nor how long the strings behind a
dictionary or a run of prefixes are. Where that could matter, the page itself is looked at.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.formats.parquet.contents import PageStream, page_pieces
from spill.formats.parquet.metadata import Footer, miscount
from spill.formats.parquet.pages import DELTA_BYTE_ARRAY, PLAIN, Page, pages_of
from spill.formats.parquet.stored_types import VALUE_BYTES
from spill.formats.parquet.sums import delta_totals, index_totals, level_totals, plain_totals
from spill.formats.parquet.trailer import Readable
from spill_kernels import Float64s, Int64s

_OFFSET_BYTES = 4
_LEVEL_BYTES = 2
_MAX_MARKS = 1 << 16


@dataclass
class ChunkPages:
    """One leaf column of one row group, as its page headers describe it."""

    leaf: int
    column: pq.ColumnSchema
    codec: str
    rows: int
    pages: list[Page]

    @classmethod
    def read(cls, file: Readable, footer: Footer, group: int, leaves: Sequence[int]) -> list[Self]:
        rows, places = int(footer.groups["rows"][group]), footer.checked_chunks(group, leaves)
        return [
            cls(leaf, footer.columns[leaf], place.codec, rows, list(pages_of(file, place)))
            for leaf, place in zip(leaves, places, strict=True)
        ]

    @functools.cached_property
    def dictionary(self) -> Page | None:
        return next((page for page in self.pages if page.is_dictionary), None)

    @functools.cached_property
    def data(self) -> list[Page]:
        return [page for page in self.pages if page.values and not page.is_dictionary]

    @functools.cached_property
    def has_strings(self) -> bool:
        return bool(self.column.physical_type == "BYTE_ARRAY")

    @functools.cached_property
    def level_bytes(self) -> int:
        """What each level decodes to, but for the bytes of a string."""
        column = self.column
        levels = bool(column.max_definition_level) + bool(column.max_repetition_level)
        width = VALUE_BYTES.get(column.physical_type, column.length)
        return int(_LEVEL_BYTES * levels + (_OFFSET_BYTES if self.has_strings else width))

    def likely_string_bytes(self, page: Page) -> float:
        if not self.has_strings:
            return 0
        if page.uses_dictionary and self.dictionary:
            return page.values * self.dictionary.uncompressed_bytes / max(self.dictionary.values, 1)
        return page.uncompressed_bytes

    @property
    def likely_decoded_bytes(self) -> int:
        return int(
            sum(p.values * self.level_bytes + self.likely_string_bytes(p) for p in self.data)
        )


class Profile(NamedTuple):
    rows: Float64s
    decoded_bytes: Float64s
    """Running totals from zero. Between two points, rows are about equally wide."""
    first_rows: Float64s
    """Of each data page."""


class Profiler:
    def __init__(
        self,
        file: Readable,
        chunk: ChunkPages,
        resolution_bytes: int,
        admit: Callable[[int], None],
        checks_rows: bool,
    ) -> None:
        """`checks_rows` says that its reader will count the rows, so headers may be believed."""
        self._checks_rows = checks_rows
        self._file, self._chunk, self._admit = file, chunk, admit
        self._resolution_bytes = resolution_bytes

    def profile(self) -> Profile:
        """Raises ValueError if the chunk has other than its group's rows, which would shift."""
        if (even := self._even_profile()) is not None:
            return even
        try:
            parts = [self._measure(page) for page in self._chunk.data]
        except (ValueError, pa.ArrowException, OSError):
            # An old encoding; or damage, of which the reader will give a better account.
            parts = [self._guess(page) for page in self._chunk.data]
        else:
            if sum(rows[-1] for rows, _ in parts) != self._chunk.rows:
                raise miscount(self._chunk.column)
        first_rows = np.cumsum([0.0, *(rows[-1] for rows, _ in parts)])
        first_bytes = np.cumsum([0.0, *(sizes[-1] for _, sizes in parts)])
        rows, sizes = (
            np.concatenate([[0.0], *(part[axis] + firsts[i] for i, part in enumerate(parts))])
            for axis, firsts in enumerate((first_rows, first_bytes))
        )
        scale = self._chunk.rows / max(rows[-1], 1)  # Other than 1 only after a guess.
        return Profile(*_by_row(rows * scale, sizes), first_rows[:-1] * scale)

    def _even_profile(self) -> Profile | None:
        """If the headers are enough to tell that all its rows are about equally wide."""
        chunk, value_bytes = self._chunk, 0
        if chunk.column.max_repetition_level or not chunk.data:
            return None
        if chunk.has_strings:
            if not all(page.uses_dictionary for page in chunk.data):
                return None
            try:
                value_bytes = self._longest_entry
            except (ValueError, pa.ArrowException, OSError):
                return None
            if not self._has_even_entries:
                return None
        first_rows = np.cumsum([0.0, *(page.values for page in chunk.data)])
        rows = first_rows[[0, -1]]
        return Profile(rows, rows * (chunk.level_bytes + value_bytes), first_rows[:-1])

    def _guess(self, page: Page) -> tuple[Int64s, Int64s]:
        size = page.values * self._chunk.level_bytes + self._chunk.likely_string_bytes(page)
        return np.array([page.values if page.rows is None else page.rows]), np.array([int(size)])

    def _measure(self, page: Page) -> tuple[Int64s, Int64s]:
        """The rows begun, and the bytes decoded, at each of some marks among the page's levels."""
        chunk, string_bytes = self._chunk, self._even_string_bytes(page)
        size = page.values * chunk.level_bytes + (string_bytes or 0)
        rows_stated = page.rows if chunk.column.max_repetition_level else page.values
        is_trusted = self._checks_rows or not chunk.column.max_repetition_level
        if (
            string_bytes is not None
            and rows_stated
            and is_trusted
            and size <= 4 * self._resolution_bytes
        ):
            return np.array([rows_stated]), np.array([size])
        count = _MAX_MARKS if string_bytes is None else size // self._resolution_bytes + 1
        count = min(count, page.values, _MAX_MARKS)
        marks = np.arange(1, count + 1) * page.values // count
        stream = self._stream(page)

        rows = marks
        if chunk.column.max_repetition_level:
            if not page.has_hybrid_levels(chunk.column):
                raise ValueError("its levels are in the old encoding")
            rows = self._count_levels(stream, page, marks, is_repetition=True)
        if string_bytes is not None:
            return rows, (marks * (size / page.values)).astype(np.int64)

        values = marks
        if chunk.column.max_definition_level:
            values = self._count_levels(stream, page, marks, is_repetition=False)
        sizes = marks * chunk.level_bytes + self._string_totals(stream, page, values)
        # Only the marks on either side of each step of the resolution say anything.
        steps = np.diff(sizes // self._resolution_bytes, prepend=0) > 0
        is_kept = steps | np.append(steps[1:], True)
        return rows[is_kept], sizes[is_kept]

    def _even_string_bytes(self, page: Page) -> int | None:
        """A bound on the page's strings, if it is safe to think of them as spread evenly."""
        chunk, small_bytes = self._chunk, 4 * self._resolution_bytes
        if not chunk.has_strings:
            return 0
        if not page.uses_dictionary:
            size = page.uncompressed_bytes
            size *= page.values if page.encoding == DELTA_BYTE_ARRAY else 1
            # Text often comes in pages of 1,024 values, and looking would decompress it twice.
            return size if size <= 2 * small_bytes else None
        size = page.values * self._longest_entry
        return size if self._has_even_entries or size <= small_bytes else None

    @functools.cached_property
    def _longest_entry(self) -> int:
        return int(self._entry_sizes.max(initial=0))

    @functools.cached_property
    def _has_even_entries(self) -> bool:
        longest = self._longest_entry
        return bool(longest <= 2 * self._entry_sizes.min(initial=longest) + 32)

    @functools.cached_property
    def _entry_sizes(self) -> Int64s:
        if (page := self._chunk.dictionary) is None or 4 * page.values > page.uncompressed_bytes:
            raise ValueError("a dictionary is missing, or too short")
        return np.diff(plain_totals(self._stream(page), np.arange(page.values + 1)))

    def _stream(self, page: Page) -> PageStream:
        return PageStream(page_pieces(self._file, page, self._chunk.codec, self._admit))

    def _count_levels(
        self, stream: PageStream, page: Page, marks: Int64s, *, is_repetition: bool
    ) -> Int64s:
        """How many levels before each mark begin a row, or else have a value."""
        column = self._chunk.column
        highest = column.max_repetition_level if is_repetition else column.max_definition_level
        if page.level_bytes is None:
            stop = stream.number(4) + stream.position
        else:
            stop = page.level_bytes[0] if is_repetition else sum(page.level_bytes)
        counts = level_totals(stream, marks, highest, 0 if is_repetition else highest)
        stream.skip(stop - stream.position)
        return counts

    def _string_totals(self, stream: PageStream, page: Page, values: Int64s) -> Int64s:
        if values[-1] == 0:
            return values
        if page.uses_dictionary:
            return index_totals(stream, values, self._entry_sizes)
        has_prefixes = page.encoding == DELTA_BYTE_ARRAY
        prefixes = delta_totals(stream, values) if has_prefixes else 0 * values
        stored = (plain_totals if page.encoding == PLAIN else delta_totals)(stream, values)
        if stored[-1] > page.uncompressed_bytes or prefixes[-1] > stored[-1] * values[-1]:
            raise ValueError("a page's strings are longer than the page")
        return prefixes + stored


def _by_row(rows: Float64s, sizes: Float64s) -> tuple[Float64s, Float64s]:
    """Several points with as many rows begun lie inside one long row, which gets their bytes."""
    is_last = np.append(np.diff(rows) > 0, True)
    is_first = np.insert(is_last[:-1], 0, False)
    opens_long_row = is_first & ~is_last & (np.diff(rows, prepend=0) > 1)
    is_kept = is_last | opens_long_row
    return (rows - opens_long_row)[is_kept], sizes[is_kept]

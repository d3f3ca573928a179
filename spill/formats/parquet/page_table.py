"""Which page of a column chunk holds which rows: by its offset index, or else by its pages."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pyarrow.parquet as pq

from spill.batches.row_sets import Rows
from spill.formats.parquet.contents import PageStream, page_pieces, stored_pieces, verify_checksum
from spill.formats.parquet.metadata import ChunkPlace, miscount
from spill.formats.parquet.page_index import OffsetIndex
from spill.formats.parquet.pages import Page, pages_of
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.sums import level_totals
from spill.formats.parquet.trailer import Readable
from spill.formats.spans import Spans
from spill_kernels import Int64s
from spill_rowformat.plain.converter import running_totals


class PageTable:
    """Pages are numbered from the first that has data."""

    column: pq.ColumnSchema
    codec: str
    starts: Int64s
    stops: Int64s
    """Of each page in the file, with its header."""
    first_rows: Int64s
    """How many rows begin before each page, and then how many there are. Call `prepare` first."""
    likely_pages: Sequence[Page]
    """Enough to tell how much memory reading will take."""
    has_rows_across_pages = False
    """Whether it may have."""

    def prepare(self, file: Readable, admit: Callable[[int], None]) -> int:
        """Returns how many bytes it had to read."""
        return 0

    def page(self, file: Readable, number: int) -> Page:
        raise NotImplementedError

    def dictionary(self, file: Readable) -> Page | None:
        raise NotImplementedError

    def likenesses(self, numbers: range) -> tuple[Int64s, Sequence[Hashable]]:
        """A place in each of these pages, and all that is known of it but for where it is.

        Two that are alike in that, and in their bytes from there to their values, have one shape.
        """
        own = slice(numbers.start, numbers.stop)
        return self.starts[own], (self.stops[own] - self.starts[own]).tolist()

    def page_of(self, row: int) -> int:
        return int(self.first_rows.searchsorted(row, "right")) - 1

    def spans_for(self, rows: Rows) -> Spans:
        """Of the pages in which these begin."""
        if isinstance(rows, range):
            numbers = np.arange(self.page_of(rows[0]), self.page_of(rows[-1]) + 1)
        else:
            numbers = np.flatnonzero(np.diff(rows.searchsorted(self.first_rows)))
        return Spans.of(self.starts[numbers], self.stops[numbers])

    def rows_begun(
        self, file: Readable, page: Page, levels: int, admit: Callable[[int], None]
    ) -> tuple[int, int]:
        """Among a page's first levels; and how many bytes it took to tell."""
        verify_checksum(page, stored_pieces(file, page.offset, page.stored_bytes))
        stream = PageStream(page_pieces(file, page, self.codec, admit))
        stream.skip(4 * (page.level_bytes is None))  # Their length.
        (count,) = level_totals(stream, np.array([levels]), self.column.max_repetition_level, 0)
        return int(count), stream.position if page.crc is None else page.stored_bytes


class IndexedPages(PageTable):
    """It reads no header but that of a page which is wanted."""

    def __init__(
        self, column: pq.ColumnSchema, chunk: ChunkPlace, rows: int, index: OffsetIndex
    ) -> None:
        self.column, self.codec, self._chunk = column, chunk.codec, chunk
        self.starts, self.stops = index.starts, index.stops
        self.first_rows = np.append(index.first_rows, rows)
        sizes = int(index.starts[0]) - chunk.offset, int((index.stops - index.starts).max())
        first, largest = (
            Page(0, 0, size, chunk.uncompressed_bytes * size // chunk.stored_bytes, None)
            for size in sizes
        )
        values = chunk.values * sizes[1] // chunk.stored_bytes
        self.likely_pages = first._replace(is_dictionary=True), largest._replace(values=values)

    def page(self, file: Readable, number: int) -> Page:
        page = self._page_at(file, int(self.starts[number]), int(self.stops[number]))
        if page.is_dictionary or not (page.values and page.has_hybrid_levels(self.column)):
            raise ValueError("an offset index does not match its pages")
        return page

    def dictionary(self, file: Readable) -> Page | None:
        if self.starts[0] == self._chunk.offset:
            return None
        page = self._page_at(file, self._chunk.offset, int(self.starts[0]))
        return page if page.is_dictionary else None

    def _page_at(self, file: Readable, start: int, stop: int) -> Page:
        page = next(pages_of(file, self._chunk._replace(offset=start, stored_bytes=stop - start)))
        if page.offset + page.stored_bytes != stop:
            raise ValueError("an offset index does not match its pages")
        return page


class ListedPages(PageTable):
    """Of a chunk whose headers have all been read."""

    def __init__(self, chunk: ChunkPages, first_rows: Int64s | None = None) -> None:
        self.column, self.codec, self._chunk = chunk.column, chunk.codec, chunk
        self.likely_pages = chunk.pages
        self.starts = np.array([page.header_offset for page in chunk.data], np.int64)
        self.stops = np.array([page.offset + page.stored_bytes for page in chunk.data], np.int64)
        self.has_rows_across_pages = is_repeated = bool(chunk.column.max_repetition_level)
        stated = [(page.rows or 0) if is_repeated else page.values for page in chunk.data]
        self.is_counted = first_rows is not None or (sum(stated) == chunk.rows and all(stated))
        self.first_rows = (
            running_totals(np.array(stated, np.int64))
            if first_rows is None
            else np.append(first_rows, chunk.rows)
        )

    def prepare(self, file: Readable, admit: Callable[[int], None]) -> int:
        """Every page is counted, as damage to one that is skipped would shift the rows after it."""
        if self.is_counted:
            return 0
        counts = np.array([self.rows_begun(file, p, p.values, admit) for p in self._chunk.data])
        self.first_rows, self.is_counted = running_totals(counts[:, 0]), True
        if self.first_rows[-1] != self._chunk.rows:
            raise miscount(self.column)
        return int(counts[:, 1].sum())

    def likenesses(self, numbers: range) -> tuple[Int64s, Sequence[Hashable]]:
        """From after their headers, whose statistics differ."""
        pages = self._chunk.data[numbers.start : numbers.stop]
        return np.array([page.offset for page in pages]), [page[2:] for page in pages]

    def page(self, file: Readable, number: int) -> Page:
        return self._chunk.data[number]

    def dictionary(self, file: Readable) -> Page | None:
        return self._chunk.dictionary

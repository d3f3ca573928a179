"""Some rows of a row group, from just the pages that hold them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.row_sets import Rows
from spill.batches.sizing import least_row_bytes
from spill.formats.parquet.assembly import ColumnReader, stored_types_of
from spill.formats.parquet.cursor import COPIES_OF_A_BATCH, GroupCursor, columns_with_rules
from spill.formats.parquet.leaf_reader import held_bytes
from spill.formats.parquet.page_bytes import CODECS
from spill.formats.parquet.page_index import OffsetIndex
from spill.formats.parquet.page_table import IndexedPages, ListedPages, PageTable
from spill.formats.parquet.pages import pages_of
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.row_groups import RowGroups
from spill.formats.parquet.sizes import BATCH_SLACK, has_usual_pages
from spill.formats.reading import Context, Cursor, Wanted, schema_of
from spill.formats.spans import Spans
from spill.formats.steps import Steps
from spill.formats.windows import CursorsBeside
from spill.io.files import OpenFile
from spill_rowformat.parts import batch_of
from spill_rowformat.validation import validate_leaves

_USUAL_PAGE_BYTES = 1 << 20


class PagedColumn(NamedTuple):
    column: Wanted
    tables: list[PageTable]

    @property
    def held_bytes(self) -> int:
        return sum(map(held_bytes, self.tables))


def paged_column(
    file: RowGroups, opened: OpenFile, group: int, column: Wanted, first_wanted: Rows = range(0)
) -> PagedColumn | None:
    """None if our own kernels cannot read it."""
    footer, leaves, rows = file.footer, file.leaves[column.position], file.group_rows(group)
    if not stored_types_of(column, [footer.columns[leaf] for leaf in leaves]):
        return None
    tables: list[PageTable] = []
    for leaf, chunk in zip(leaves, footer.checked_chunks(group, leaves), strict=True):
        if chunk.codec in CODECS and (index := OffsetIndex.read(opened, chunk, rows)):
            tables.append(IndexedPages(footer.columns[leaf], chunk, rows, index))
            continue
        if _touches_most_pages(first_wanted, rows, chunk.stored_bytes):
            _fetch(opened, chunk.offset, chunk.offset + chunk.stored_bytes)
        pages = ChunkPages(
            leaf, footer.columns[leaf], chunk.codec, rows, [*pages_of(opened, chunk)]
        )
        if not has_usual_pages(pages):
            return None
        tables.append(table := ListedPages(pages))
        if not table.is_counted:
            _fetch(opened, chunk.offset, chunk.offset + chunk.stored_bytes)
    return PagedColumn(column, tables)


def _touches_most_pages(rows: Rows, group_rows: int, chunk_bytes: int) -> bool:
    """If so, a store had better send them at once than be asked for each header."""
    pages = chunk_bytes / _USUAL_PAGE_BYTES
    stretches = len(Spans.of_rows(rows).starts)
    return pages * len(rows) / group_rows + stretches > pages / 2


def _fetch(opened: OpenFile, start: int, stop: int) -> None:
    opened.fetch(np.array([start]), np.array([min(stop, opened.size)]))


class PickingCursor(Cursor):
    """pyarrow reads the columns that our own kernels cannot, or whose pages are too large."""

    def __init__(
        self, file: RowGroups, group: int, columns: Sequence[Wanted], context: Context
    ) -> None:
        self._file, self._group, self._columns, self._context = file, group, columns, context
        self._opened: OpenFile | None = None
        self._inner: Cursor | None = None
        if file.file.is_remote:  # Each header would be a request, so for now this is a guess.
            self.weigh_like(GroupCursor(file, group, columns, context))
        else:
            with file.file.open() as opened:
                self._choose(opened, range(0))

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        if self._inner is None:
            guessed_bytes = self.working_bytes
            self._choose(self._open(), rows)
            self._context.job.make_room(self.working_bytes - guessed_bytes, self.purpose)
        assert self._inner
        yield from self._inner.take(rows)

    def close(self) -> None:
        if self._inner is not None:
            self._inner.close()
        if self._opened is not None:
            self._opened.close()

    def _open(self) -> OpenFile:
        self._opened = self._opened or self._context.open(self._file.file)
        return self._opened

    def _choose(self, opened: OpenFile, first_wanted: Rows) -> None:
        file, group, context = self._file, self._group, self._context
        found = (paged_column(file, opened, group, each, first_wanted) for each in self._columns)
        readable = list(filter(None, found))
        if len(ours := _fitting(readable, context.pages_bytes)) < len(self._columns):
            ours = _fitting(readable, context.pages_bytes // 2)
            context = context.shared_by(2 if ours else 1)
        positions = {each.column.position for each in ours}
        others = [column for column in self._columns if column.position not in positions]
        cursors: list[tuple[Cursor, Sequence[Wanted]]] = []
        if others:
            cursors.append((GroupCursor(file, group, others, context), others))
        if ours:
            own = _PagesCursor(file, group, ours, context, self._open, counts_rows=not others)
            cursors.append((own, [each.column for each in ours]))
        self._inner = CursorsBeside.of(cursors)
        self.weigh_like(self._inner)


def _fitting(columns: list[PagedColumn], room_bytes: int) -> list[PagedColumn]:
    """Those whose pages can be held together."""
    fitting = []
    for each in columns:
        if each.held_bytes <= room_bytes:
            fitting.append(each)
            room_bytes -= each.held_bytes
    return fitting


class _PagesCursor(Cursor):
    def __init__(
        self,
        file: RowGroups,
        group: int,
        columns: list[PagedColumn],
        context: Context,
        open_file: Callable[[], OpenFile],
        counts_rows: bool,
    ) -> None:
        self._columns, self._context, self._open = columns, context, open_file
        self._schema, self._counts_rows = schema_of([c.column for c in columns]), counts_rows
        self._checked = columns_with_rules(self._schema)
        self._readers: list[ColumnReader] = []
        self._counted_bytes = 0
        leaves = [leaf for each in columns for leaf in file.leaves[each.column.position]]
        rows, self.decoded_bytes = file.group_rows(group), file.likely_bytes(group, leaves)
        floor_bytes = max(least_row_bytes(pa.struct(self._schema)), MIN_ROW_BYTES)
        self._steps = Steps(context, rows, max(self.decoded_bytes, rows * floor_bytes))
        self._most_rows = context.batch_bytes // MIN_ROW_BYTES
        self.room_bytes = int(COPIES_OF_A_BATCH * BATCH_SLACK * context.batch_bytes)
        self.working_bytes = self.room_bytes + sum(each.held_bytes for each in columns)
        self.purpose = f"reading {str(file.file)!r}"

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        opened, context = self._open(), self._context
        if not self._readers:
            grow = context.growing(self.purpose)
            self._readers = [ColumnReader(opened, *each, grow) for each in self._columns]
        for table in () if opened.is_in_place else (t for c in self._columns for t in c.tables):
            opened.fetch(*table.spans_for(rows))
        while len(rows):
            batch = self._steps.first(rows[: self._most_rows], self._read)
            validate_leaves(batch.select(self._checked).columns)
            read_bytes = sum(leaf.read_bytes for each in self._readers for leaf in each.leaves)
            new_bytes, self._counted_bytes = read_bytes - self._counted_bytes, read_bytes
            context.count(stored_bytes=new_bytes, rows=len(batch) * self._counts_rows)
            rows = rows[len(batch) :]
            yield batch
            del batch
            context.job.check()

    def close(self) -> None:
        self._readers = []

    def _read(self, rows: Rows) -> pa.RecordBatch:
        arrays = [
            reader.take(rows, functools.partial(self._steps.spend, name))
            for reader, name in zip(self._readers, self._schema.names, strict=True)
        ]
        return batch_of(self._schema, arrays, len(rows))

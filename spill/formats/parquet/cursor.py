"""A whole row group, in batches planned from its pages. To reach a row, it decodes all before."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.sizing import least_row_bytes, side_by_side
from spill.formats.parquet.assembly import ColumnReader
from spill.formats.parquet.inflating import InflatedChunks
from spill.formats.parquet.page_table import ListedPages
from spill.formats.parquet.profile import ChunkPages, Profiler
from spill.formats.parquet.row_groups import RowGroups
from spill.formats.parquet.sizes import (
    BATCH_SLACK,
    BUFFER_BYTES,
    ColumnChunks,
    ColumnSet,
    column_sets_of,
    plan_batches,
)
from spill.formats.reading import (
    Context,
    Wanted,
    converters_of,
    schema_of,
)
from spill.formats.windows import StreamCursor, through_disk
from spill.io.files import OpenFile
from spill_kernels import Int64s
from spill_memory import format_size
from spill_rowformat.parts import batch_of, with_schema
from spill_rowformat.plain import Converter
from spill_rowformat.validation import validate_leaves

# A batch exists as levels, as values in a builder that doubles, and as the result.
COPIES_OF_A_BATCH = 3
_USUAL_PAGES_BYTES = 3_500_000
# Our plan for a column, and its arrays, however few its rows.
_LEAF_BYTES = 3000


class GroupCursor(StreamCursor):
    """Columns that do not fit together are read in sets, all but the last of them to disk."""

    def __init__(
        self, file: RowGroups, group: int, columns: Sequence[Wanted], context: Context
    ) -> None:
        super().__init__([as_plain(column) for column in columns], context)
        self._file, self._group, self._wanted = file, group, columns
        self._tables: dict[int, ListedPages] = {}
        self._leaves = [leaf for column in columns for leaf in file.leaves[column.position]]
        pages_bytes = context.pages_bytes
        self._cap_bytes = max(pages_bytes - _LEAF_BYTES * len(self._leaves), pages_bytes // 4)
        if not file.file.is_remote:
            with file.file.open() as opened:
                self._weigh(opened)
            return
        # Each page header would be a request, so until the chunks are here, this is a guess.
        sizes = [chunk.uncompressed_bytes for chunk in file.footer.chunks(group, self._leaves)]
        self.decoded_bytes = sum(sizes)
        self.working_bytes = min(
            sum(min(2 * size, _USUAL_PAGES_BYTES) for size in sizes), self._cap_bytes
        )
        self.working_bytes += int(COPIES_OF_A_BATCH * BATCH_SLACK * context.batch_bytes)

    def _fetch(self, opened: OpenFile) -> None:
        chunks = self._file.footer.chunks(self._group, self._leaves)
        spans = np.array([(chunk.offset, chunk.stored_bytes) for chunk in chunks])
        opened.fetch(spans[:, 0], np.minimum(spans.sum(axis=1), opened.size), margin=BUFFER_BYTES)
        guessed_bytes = self.working_bytes
        self._weigh(opened)
        if self.working_bytes > guessed_bytes:
            self._context.job.make_room(self.working_bytes - guessed_bytes, self.purpose)

    def _weigh(self, opened: OpenFile) -> None:
        file, group, context = self._file, self._group, self._context
        chunks = iter(ChunkPages.read(opened, file.footer, group, self._leaves))
        pages = [
            ColumnChunks(column, list(itertools.islice(chunks, len(file.leaves[column.position]))))
            for column in self._wanted
        ]
        self.decoded_bytes = sum(c.likely_decoded_bytes for each in pages for c in each.chunks)
        row_bytes = self.decoded_bytes // file.group_rows(group)
        self._planned_bytes = max(int(BATCH_SLACK * context.batch_bytes), row_bytes)
        self._column_sets = column_sets_of(pages, self._cap_bytes, 2 * self._planned_bytes)
        self.working_bytes = max(column_set.reader_bytes for column_set in self._column_sets)
        self.working_bytes += _LEAF_BYTES * len(self._leaves)
        self.room_bytes = COPIES_OF_A_BATCH * min(self._planned_bytes, self.decoded_bytes)
        self.working_bytes += self.room_bytes
        if len(self._column_sets) > 1:
            self.working_bytes += 2 * self._planned_bytes
            sizes = [column_set.reader_bytes for column_set in self._column_sets]
            context.job.advisor.foresee_passes(self.working_bytes, sum(sizes) - max(sizes))
        widest = max(pages, key=lambda each: each.page_bytes)
        self.purpose = (
            f"reading {str(file.file)!r}, whose column {widest.column.field.name!r} "
            f"has a page of {format_size(widest.page_bytes)},"
        )

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        context = self._context
        with context.open(self._file.file) as opened, contextlib.ExitStack() as cleanup:
            if self._file.file.is_remote:
                self._fetch(opened)
            first_rows, page_bytes = self._plan(opened)
            column_sets: list[Iterator[pa.RecordBatch]] = []
            for column_set in self._column_sets:
                batches = cleanup.enter_context(
                    contextlib.closing(self._decoded(opened, column_set))
                )
                if column_set is self._column_sets[-1]:
                    column_sets.append(batches)
                else:
                    schema = schema_of([each.column for each in column_set.columns])
                    column_sets.append(
                        cleanup.enter_context(through_disk(context, schema, batches))
                    )
            rows = pages = 0
            for batch in side_by_side(column_sets):
                rows += batch.num_rows
                reached = slice(pages, pages := int(first_rows.searchsorted(rows)))
                context.count(stored_bytes=page_bytes[reached].sum(), rows=batch.num_rows)
                yield batch
                del batch

    def _plan(self, opened: OpenFile) -> tuple[Int64s, Int64s]:
        """Chooses the batches. Returns the row at which each page is read, and its stored size."""
        context, profiles, first_rows, spans = self._context, [], [], []
        for column_set in self._column_sets:
            is_streamed = column_set is self._column_sets[-1] and not column_set.is_inflated
            for column, chunk in ((c, chunk) for c in column_set.columns for chunk in c.chunks):
                is_ours = column.is_assembled and not column_set.is_inflated
                profiler = Profiler(
                    opened, chunk, context.batch_bytes // 8, self._admit_page, is_ours
                )
                profiles.append(profile := profiler.profile())
                if is_ours:
                    self._tables[chunk.leaf] = ListedPages(chunk, profile.first_rows.astype(int))
                pages = [*filter(None, [chunk.dictionary]), *chunk.data]
                spans += [(page.header_offset, page.offset + page.stored_bytes) for page in pages]
                first_rows += [0] * bool(chunk.dictionary)
                first_rows += (profile.first_rows * is_streamed).tolist()
        floor_bytes = max(least_row_bytes(pa.struct(schema_of(self._columns))), MIN_ROW_BYTES)
        self._cuts, self._batch_sizes = plan_batches(
            profiles, self._file.group_rows(self._group), floor_bytes, context.batch_bytes
        )
        order = np.argsort(first_rows, kind="stable")
        starts, stops = np.array(spans, np.int64).reshape(-1, 2)[order].T
        soon = np.cumsum(stops - starts) < 16 * context.batch_bytes
        if soon.any():
            opened.will_need(starts[soon], stops[soon])
        return np.array(first_rows)[order], stops - starts

    def _admit_page(self, nbytes: int) -> None:
        self._context.job.check()
        if nbytes > self.working_bytes:
            self._context.job.make_room(nbytes, self.purpose)

    def _decoded(
        self, opened: OpenFile, column_set: ColumnSet
    ) -> Generator[pa.RecordBatch, None, None]:
        job, footer = self._context.job, self._file.footer
        if not column_set.is_inflated:
            # With any other buffering, pyarrow holds the whole row group.
            metadata = footer.for_pyarrow([footer.group_bytes(self._group)])
            file = self._file.for_pyarrow(opened.native, metadata, BUFFER_BYTES)
            grow = self._context.growing(self.purpose)
            lists = {
                place: ColumnReader(
                    opened, each.column, [self._tables[c.leaf] for c in each.chunks], grow
                )
                for place, each in enumerate(column_set.columns)
                if each.is_assembled
            }
            yield from self._planned_batches(file, column_set, lists)
            return
        inflated = InflatedChunks(opened, footer, self._group, column_set.chunks)
        with contextlib.closing(job.scratch_file()) as scratch:
            window = scratch.fill(inflated.size, job.checked(inflated.pieces(self._admit_page)))
            file = self._file.for_pyarrow(
                pa.BufferReader(pa.py_buffer(window.data)), inflated.metadata
            )
            for batch in self._planned_batches(file, column_set, {}):
                window.drop_pages()
                yield batch
                del batch

    def _planned_batches(
        self, file: pq.ParquetReader, column_set: ColumnSet, lists: dict[int, ColumnReader]
    ) -> Iterator[pa.RecordBatch]:
        """pyarrow reads the columns that have no place in `lists`."""
        others = [each for place, each in enumerate(column_set.columns) if place not in lists]
        leaves = [chunk.leaf for each in others for chunk in each.chunks]
        converters = converters_of([each.column for each in others])
        schema = schema_of([each.column for each in column_set.columns])
        checked = columns_with_rules(schema)
        job, counts, rows = self._context.job, np.diff(self._cuts).tolist(), range(0)
        batches = file.iter_batches(counts[0], [0], leaves, use_threads=False)
        for count, size in job.checked(zip(counts, self._batch_sizes.tolist(), strict=True)):
            file.set_batch_size(count)
            while count > 0:  # A batch comes in parts where its strings overflow their offsets.
                self._make_room_for(size)
                batch = next(batches, None) if others else batch_of(pa.schema([]), [], count)
                if batch is None:
                    raise ValueError("a row group has fewer rows than its footer says")
                batch = converters.to_plain(batch)
                if lists:
                    columns, rows = batch.columns, range(rows.stop, rows.stop + batch.num_rows)
                    for place, reader in lists.items():
                        columns.insert(place, reader.take(rows, lambda _: None))
                    batch = batch_of(schema, columns, batch.num_rows)
                    del columns
                validate_leaves(batch.select(checked).columns)
                batch, count = with_schema(schema, batch), count - batch.num_rows
                yield batch
                del batch

    def _make_room_for(self, batch_bytes: int) -> None:
        if batch_bytes <= 1.5 * self._planned_bytes:
            return
        columns = (column for column_set in self._column_sets for column in column_set.columns)
        widest = max(columns, key=lambda each: sum(c.likely_decoded_bytes for c in each.chunks))
        purpose = f"a row with {format_size(batch_bytes)} in column {widest.column.field.name!r}"
        self._context.job.make_room_for_row(batch_bytes, purpose)


def columns_with_rules(schema: pa.Schema) -> list[int]:
    """Those in which not just any bits are valid."""
    is_number = (pa.types.is_integer(each) or pa.types.is_floating(each) for each in schema.types)
    return [place for place, is_free in enumerate(is_number) if not is_free]


def as_plain(column: Wanted) -> Wanted:
    return column._replace(
        field=column.plain_field, converter=Converter(column.converter.plain_type)
    )

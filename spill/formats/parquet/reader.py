"""Parquet, a row group at a time, in batches planned from its pages.

pyarrow cannot skip inside a row group: to reach a row, it decodes all those before it.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.sizing import coalesce, least_row_bytes, side_by_side
from spill.expressions.pruning import Bounds
from spill.formats.parquet import int96
from spill.formats.parquet.annotations import annotated
from spill.formats.parquet.assembly import ListReader
from spill.formats.parquet.bounds import column_bounds
from spill.formats.parquet.inflating import InflatedChunks
from spill.formats.parquet.leaves import leaves_by_field
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.profile import ChunkPages, Profiler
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
    Cursor,
    DataFile,
    StoredPart,
    Wanted,
    converters_of,
    schema_of,
)
from spill.formats.windows import StreamCursor
from spill.io.files import InputFile, OpenFile
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_memory import format_size
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import Converter, converter_of
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import TypeTree
from spill_rowformat.validation import validate_leaves

# A batch exists as levels, as values in a builder that doubles, and as the result.
_COPIES_OF_A_BATCH = 3
_MAX_JOINED_GROUPS, _TINY_GROUPS_PER_BATCH = 64, 16
_COLUMN_BYTES = 2000  # In pyarrow's schemas, and ours.
_LIKELY_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 24}
_USUAL_PAGES_BYTES = 3_500_000


class ParquetFile(DataFile):
    title = "Parquet"

    def __init__(self, file: InputFile) -> None:
        self.file, self._int96_unit = file, "ns"
        with file.open() as opened:
            self.footer = footer = Footer(opened)
            if int96.has_int96(footer) and int96.is_by_spark(footer):
                self._int96_unit = "us"
            elif int96.has_int96(footer):
                if "INT96" not in file.facts:
                    file.facts["INT96"] = int96.lossless_unit(opened, footer)
                self._int96_unit = file.facts["INT96"]
            schema = self.for_pyarrow(opened.native, footer.without_groups).schema_arrow
        self.held_bytes = len(footer.data) + _COLUMN_BYTES * footer.leaf_count
        self.exceeds_nanoseconds = self._int96_unit == "us"
        # pyarrow takes the keys inside its own for all that there are.
        keys = (schema.metadata or {}) | (footer.without_groups.metadata or {})
        keys.pop(b"ARROW:schema", None)
        self.schema = annotated(schema.with_metadata(keys) if keys else schema, footer)
        self.group_starts = running_totals(footer.groups["rows"])
        self.leaves = leaves_by_field(self.schema)
        if sum(map(len, self.leaves)) != footer.leaf_count:
            raise ValueError("its schema is damaged")

    def for_pyarrow(
        self, source: pa.NativeFile, metadata: pq.FileMetaData, buffer_bytes: int = 0
    ) -> pq.ParquetFile:
        return pq.ParquetFile(
            source,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=buffer_bytes,
            coerce_int96_timestamp_unit=self._int96_unit,
            page_checksum_verification=True,
            memory_pool=POOL,
        )

    @property
    def heaviest_group(self) -> tuple[int, int]:
        sizes = self.footer.groups["uncompressed_bytes"]
        return int(sizes.max()), int(sizes.argmax())

    @property
    def decoded_bytes(self) -> int:
        """Going by its heaviest group."""
        chunks = self.footer.chunks(self.heaviest_group[1], range(self.footer.leaf_count))
        decoded_bytes = sum(
            max(
                chunk.uncompressed_bytes,
                chunk.values * _LIKELY_BYTES.get(self.footer.columns[leaf].physical_type, 8),
            )
            for leaf, chunk in enumerate(chunks)
        )
        return decoded_bytes * self.file.size // max(sum(chunk.stored_bytes for chunk in chunks), 1)

    def bounds(self, column: int) -> Bounds | None:
        field = self.schema.field(column)
        if pa.types.is_nested(data_type := converter_of(field).plain_type):
            return None
        return column_bounds(self.footer, self.leaves[column][0], field.with_type(data_type))

    def joinable_groups(self, first: int, batch_bytes: int) -> int:
        groups = self.footer.groups[first : first + _MAX_JOINED_GROUPS]
        sizes = np.maximum(groups["uncompressed_bytes"], MIN_ROW_BYTES * groups["rows"])
        is_tiny = sizes < batch_bytes // _TINY_GROUPS_PER_BATCH
        is_joined = is_tiny & (sizes.cumsum() < batch_bytes) & (groups["rows"] > 0)
        return 1 if self.file.is_remote else max(int(np.argmin([*is_joined, False])), 1)

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        if len(groups) > 1:
            return _TinyGroupsCursor(self, groups, columns, context)
        return _ParquetCursor(self, groups.start, columns, context)

    def stored_parts(self) -> Iterator[StoredPart]:
        columns = [column for column, leaves in enumerate(self.leaves) for _ in leaves]
        for group in range(len(self.footer.groups)):
            chunks = self.footer.chunks(group, range(len(columns)))
            for column, chunk in zip(columns, chunks, strict=True):
                sizes = chunk.stored_bytes, chunk.uncompressed_bytes
                yield StoredPart(group, column, chunk.codec.lower(), *sizes)


class _ParquetCursor(StreamCursor):
    """Columns that do not fit together are read in sets, all but the last of them to disk."""

    def __init__(
        self, file: ParquetFile, group: int, columns: Sequence[Wanted], context: Context
    ) -> None:
        super().__init__([_as_plain(column) for column in columns], context)
        self._file, self._group, self._wanted = file, group, columns
        self._leaves = [leaf for column in columns for leaf in file.leaves[column.position]]
        self._cap_bytes = context.job.policy.pages_bytes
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
        self.working_bytes += int(_COPIES_OF_A_BATCH * BATCH_SLACK * context.batch_bytes)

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
        self._column_sets = column_sets_of(pages, self._cap_bytes)
        self.decoded_bytes = sum(c.likely_decoded_bytes for each in pages for c in each.chunks)
        row_bytes = self.decoded_bytes // file.group_rows(group)
        self._planned_bytes = max(int(BATCH_SLACK * context.batch_bytes), row_bytes)
        self.working_bytes = max(column_set.reader_bytes for column_set in self._column_sets)
        self.room_bytes = _COPIES_OF_A_BATCH * min(self._planned_bytes, self.decoded_bytes)
        self.working_bytes += self.room_bytes
        self.working_bytes += 2 * self._planned_bytes * (len(self._column_sets) > 1)
        widest = max(pages, key=lambda each: each.page_bytes)
        self.purpose = (
            f"reading {str(file.file)!r}, whose column {widest.column.field.name!r} "
            f"has a page of {format_size(widest.page_bytes)},"
        )

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        context, job = self._context, self._context.job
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
                    run = job.run_format(schema_of([c.column for c in column_set.columns]))
                    spooled = cleanup.enter_context(contextlib.closing(run.write(batches)))
                    drained = spooled.drained()
                    column_sets.append(cleanup.enter_context(contextlib.closing(drained)))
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
            lists = {
                place: ListReader(opened, each.column.field, each.chunks)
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
        self, file: pq.ParquetFile, column_set: ColumnSet, lists: dict[int, ListReader]
    ) -> Iterator[pa.RecordBatch]:
        """pyarrow reads the columns that have no place in `lists`."""
        others = [each for place, each in enumerate(column_set.columns) if place not in lists]
        leaves = [chunk.leaf for each in others for chunk in each.chunks]
        converters = converters_of([each.column for each in others])
        schema = schema_of([each.column for each in column_set.columns])
        job, counts = self._context.job, np.diff(self._cuts).tolist()
        batches = file.reader.iter_batches(counts[0], [0], leaves, use_threads=False)
        for count, size in job.checked(zip(counts, self._batch_sizes.tolist(), strict=True)):
            file.reader.set_batch_size(count)
            while count > 0:  # A batch comes in parts where its strings overflow their offsets.
                self._make_room_for(size)
                batch = next(batches, None) if others else batch_of(pa.schema([]), [], count)
                if batch is None:
                    raise ValueError("a row group has fewer rows than its footer says")
                columns = converters.to_plain(batch).columns
                for place, reader in lists.items():
                    columns.insert(place, reader.read(batch.num_rows))
                validate_leaves(columns)
                batch = batch_of(schema, columns, batch.num_rows)
                count -= batch.num_rows
                del columns
                yield batch
                del batch

    def _make_room_for(self, batch_bytes: int) -> None:
        if batch_bytes <= 1.5 * self._planned_bytes:
            return
        columns = (column for column_set in self._column_sets for column in column_set.columns)
        widest = max(columns, key=lambda each: sum(c.likely_decoded_bytes for c in each.chunks))
        purpose = f"a row with {format_size(batch_bytes)} in column {widest.column.field.name!r}"
        self._context.job.make_room_for_row(batch_bytes, purpose)


class _TinyGroupsCursor(StreamCursor):
    """Setting about a group costs more than reading a tiny one, so these share a reader."""

    def __init__(
        self, file: ParquetFile, groups: range, columns: Sequence[Wanted], context: Context
    ) -> None:
        super().__init__([_as_plain(column) for column in columns], context)
        self._file, self._groups, self._wanted = file, groups, columns
        self._leaves = [leaf for column in columns for leaf in file.leaves[column.position]]
        self.decoded_bytes = int(file.footer.groups["uncompressed_bytes"][groups].sum())
        self.working_bytes = _COPIES_OF_A_BATCH * context.batch_bytes
        self.purpose = f"reading {str(file.file)!r}"

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        yield from coalesce(
            self._group_batches(), TypeTree(schema_of(self._wanted)), self._context.batch_bytes
        )

    def _group_batches(self) -> Iterator[pa.RecordBatch]:
        file, context, footer = self._file, self._context, self._file.footer
        converters, schema = converters_of(self._wanted), schema_of(self._wanted)
        with context.open(file.file) as opened:
            metadata = footer.for_pyarrow(list(map(footer.group_bytes, self._groups)))
            reader = file.for_pyarrow(opened.native, metadata).reader
            for place, group in enumerate(self._groups):
                chunks, rows = (
                    ChunkPages.read(opened, footer, group, self._leaves),
                    file.group_rows(group),
                )
                most_bytes = sum(chunk.most_decoded_bytes for chunk in chunks)
                if max(most_bytes, rows * least_row_bytes(pa.struct(schema))) > context.batch_bytes:
                    yield from self._carefully(group)
                    continue
                table = reader.read_row_group(place, self._leaves, use_threads=False)
                table.validate()
                if table.num_rows != rows:
                    raise ValueError("a row group does not have the rows that its footer says")
                context.count(stored_bytes=sum(c.stored_bytes for c in chunks), rows=rows)
                for batch in table.to_batches():
                    validate_leaves(columns := converters.to_plain(batch).columns)
                    yield batch_of(schema, columns, batch.num_rows)

    def _carefully(self, group: int) -> Iterator[pa.RecordBatch]:
        """It is small in the file, but might not be in memory."""
        cursor = _ParquetCursor(self._file, group, self._wanted, self._context)
        self._context.job.make_room(cursor.working_bytes - self.working_bytes, cursor.purpose)
        with contextlib.closing(cursor):
            yield from cursor.take(range(self._file.group_rows(group)))


def _as_plain(column: Wanted) -> Wanted:
    return column._replace(
        field=column.plain_field, converter=Converter(column.converter.plain_type)
    )

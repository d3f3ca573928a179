"""`.spill` files, which can be read a row at a time. A group is a segment."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.row_sets import Rows
from spill.batches.sizing import stops_by_size
from spill.blocks.block import HEADER, codec_tagged
from spill.blocks.container import ContainerReader
from spill.expressions.pruning import Bounds
from spill.formats.reading import Context, Cursor, DataFile, Locator, StoredPart, Wanted, schema_of
from spill.formats.spill.checked_block import WINDOW_BYTES, BlockReader, CheckedBlock
from spill.formats.spill.columns import Layout, SparseColumn, StoredColumn
from spill.formats.spill.table import TableFooter, is_stored_lazily
from spill.formats.windows import admit_row
from spill.io.files import InputFile, OpenFile
from spill.runtime.decoding import JointDecoder
from spill_kernels import Int64s
from spill_memory import format_size
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.parts import batch_of
from spill_rowformat.plain.converter import running_totals


class SpillTableFile(DataFile):
    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.container = ContainerReader(self._read, file.size, repr(str(file)))
        self.title = f"spill version {self.container.version}"
        self.footer = TableFooter(self.container)
        self.schema = self.footer.schema.original
        self.group_starts = running_totals(self.container.segment_rows)
        self.layouts = list(map(Layout, self.container.schemas))
        converters = enumerate(self.footer.schema.converters)
        self.lazy_columns = frozenset(
            index for index, converter in converters if is_stored_lazily(converter)
        )

    def bounds(self, column: int) -> Bounds | None:
        if (summaries := self.footer.summaries(column)) is None:
            return None
        data_type = self.footer.schema.plain[column].type
        least, greatest, *counts = summaries.flatten()
        if pa.types.is_string(data_type) or pa.types.is_large_string(data_type):
            least, greatest = (end.view(pa.large_string()) for end in (least, greatest))
        if least.type != data_type:
            least, greatest = least.cast(data_type), greatest.cast(data_type)
        nulls, nans = (count.to_numpy() for count in counts)
        has_values = nulls + nans < self.container.segment_rows
        return Bounds(least, greatest, has_values, nulls > 0, nans > 0)

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        return _SpillCursor(self, groups.start, columns, context)

    def addressed_bytes(self, group: int, column: Wanted) -> int:
        entry = self.container.entries(group)[column.position]
        layout = self.layouts[column.position]
        is_as_stored = column.is_lazy or column.position not in self.lazy_columns
        return entry.body_bytes * (is_as_stored and layout.has_offsets and layout.is_sparse(entry))

    def locator(self, group: int, column: Wanted, context: Context) -> Locator | None:
        return _SpillLocator(self, group, column) if self.addressed_bytes(group, column) else None

    def stored_parts(self) -> Iterator[StoredPart]:
        with self.file.open() as opened:
            for group in range(len(self.container.segment_rows)):
                for column, entry in enumerate(self.container.entries(group)[: len(self.schema)]):
                    codec = codec_tagged(HEADER.unpack(opened.read(entry.offset, HEADER.size))[2])
                    yield StoredPart(group, column, codec.name, entry.length, entry.body_bytes)

    def verify(self) -> None:
        """Check every block, and the values in it, whatever a scan would skip."""
        for segment in range(len(self.container.segment_rows)):
            pairs = zip(self.container.entries(segment), self.container.schemas, strict=True)
            for entry, schema in pairs:
                stored = self._read(entry.offset, self.container.stored_bytes(entry))
                self.container.check_block(stored, entry, schema, validate=True)

    def _read(self, offset: int, size: int) -> memoryview:
        with self.file.open() as opened:
            return memoryview(opened.read(offset, size))


class _SpillLocator(Locator):
    def __init__(self, file: SpillTableFile, group: int, column: Wanted) -> None:
        self._file, self._column = file, column
        self._entry = file.container.entries(group)[column.position]
        self._layout = file.layouts[column.position]
        self.working_bytes = WINDOW_BYTES + self._layout.held_bytes(self._entry)

    def locate(self, file: OpenFile, rows: Rows) -> tuple[Int64s, Int64s]:
        self._file.footer.teach_orders(self._column.position, self._column.converter)
        block = CheckedBlock(BlockReader(file, self._file.container), self._entry)
        return SparseColumn(block, self._layout).addresses(rows)


class _SpillCursor(Cursor):
    def __init__(
        self, file: SpillTableFile, group: int, columns: Sequence[Wanted], context: Context
    ) -> None:
        self._file, self._columns, self._context = file, columns, context
        entries = file.container.entries(group)
        self._blocks = [(entries[c.position], file.layouts[c.position]) for c in columns]
        self._reader: BlockReader | None = None
        self._stored: list[StoredColumn] = []
        self._encoded = [
            place
            for place, column in enumerate(columns)
            if column.position in file.lazy_columns and not column.is_lazy
        ]

        # For each row being read, a string has its start, its end and its size.
        self._locating_bytes = MIN_ROW_BYTES + 24 * sum(e.has_offsets for _, e in self._blocks)
        held_bytes = sum(layout.held_bytes(entry) for entry, layout in self._blocks)
        self.decoded_bytes = sum(entry.body_bytes for entry, _ in self._blocks)
        self.working_bytes = (
            WINDOW_BYTES + held_bytes + 2 * min(context.batch_bytes, self.decoded_bytes)
        )
        self.working_bytes += context.batch_bytes * bool(self._encoded)
        self.purpose = f"reading {str(file.file)!r}, whose blocks take {format_size(held_bytes)},"

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        reader, schema = self._reader or self._open(), schema_of(self._columns)
        for count, columns in self._parts(rows):
            self._context.count(stored_bytes=reader.bytes_read, rows=count)
            reader.bytes_read = 0
            if self._encoded:
                yield from self._decoded(schema, columns)
            else:
                yield batch_of(schema, columns, count)
            del columns

    def close(self) -> None:
        self._stored = []
        if self._reader is not None:
            self._reader.file.close()

    def _open(self) -> BlockReader:
        self._reader = BlockReader(self._context.open(self._file.file), self._file.container)
        for column, (entry, layout) in zip(self._columns, self._blocks, strict=True):
            self._file.footer.teach_orders(column.position, column.converter)
            self._stored.append(layout.open(CheckedBlock(self._reader, entry)))
        encoded = (pa.schema([self._columns[place].plain_field]) for place in self._encoded)
        self._decoder = JointDecoder(list(map(RowDecoder, encoded)), self._context.job)
        return self._reader

    def _parts(self, rows: Rows) -> Iterator[tuple[int, list[pa.Array]]]:
        """As few as fit in a batch each, and about equal."""
        batch_bytes = self._context.batch_bytes
        for first in range(0, len(rows), step := max(batch_bytes // self._locating_bytes, 1)):
            window = rows[first : first + step]
            located = [column.locate(window) for column in self._stored]
            totals = np.broadcast_to(sum(each.row_bytes for each in located), len(window))
            total_bytes = int(totals.sum())
            part_bytes = 1.02 * total_bytes / (total_bytes // batch_bytes + 1)
            for start, stop in itertools.pairwise([0, *stops_by_size(totals, int(part_bytes))]):
                if stop == start + 1:
                    sizes = [int(np.broadcast_to(e.row_bytes, len(window))[start]) for e in located]
                    admit_row(self._context, [c.field.name for c in self._columns], sizes)
                yield stop - start, [each.take(slice(start, stop)) for each in located]

    def _decoded(self, schema: pa.Schema, stored: list[pa.Array]) -> Iterator[pa.RecordBatch]:
        lazy = [stored[place] for place in self._encoded]
        for rows, decoded in self._decoder.decode(lazy, self._context.batch_bytes):
            columns = [column[rows] for column in stored]
            for place, column in zip(self._encoded, decoded, strict=True):
                columns[place] = column
            yield batch_of(schema, columns, rows.stop - rows.start)
            del columns, decoded

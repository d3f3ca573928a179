"""Very many very small row groups, or files."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.gather import cuts
from spill.batches.sizing import least_row_bytes
from spill.formats.parquet.cursor import COPIES_OF_A_BATCH, GroupCursor, as_plain
from spill.formats.parquet.row_groups import RowGroups
from spill.formats.reading import (
    Context,
    Wanted,
    converters_of,
)
from spill.formats.windows import StreamCursor
from spill.runtime.tasks import drained
from spill_kernels.raw import POOL
from spill_rowformat.parts import batch_of
from spill_rowformat.validation import validate_leaves

_SHORT_VALUE_BYTES = 16
_NUMBER_TYPES = range(6)  # As parquet.thrift numbers them.


class TinyGroupsCursor(StreamCursor):
    """Setting about a group costs more than reading a tiny one, so these share a reader."""

    def __init__(
        self, file: RowGroups, groups: range, columns: Sequence[Wanted], context: Context
    ) -> None:
        super().__init__([as_plain(column) for column in columns], context)
        self._file, self._groups, self._wanted = file, groups, columns
        self._leaves = [leaf for column in columns for leaf in file.leaves[column.position]]
        self.decoded_bytes = int(file.footer.groups["uncompressed_bytes"][groups].sum())
        self.working_bytes = COPIES_OF_A_BATCH * context.batch_bytes
        self.purpose = f"reading {str(file.file)!r}"

    def _read(self) -> Generator[pa.RecordBatch, None, None]:
        context, footer = self._context, self._file.footer
        chunks = footer.chunk_table(self._groups, self._leaves)
        rows = footer.groups["rows"][self._groups.start : self._groups.stop]
        is_flat = np.array([not footer.columns[leaf].max_repetition_level for leaf in self._leaves])
        if (
            (chunks["values"] < rows[:, None]) | is_flat & (chunks["values"] > rows[:, None])
        ).any():
            raise ValueError("a column does not have the rows that the footer says")
        # Were every value as long as its chunk, as it may be behind a dictionary.
        is_short = np.isin(chunks["type"], _NUMBER_TYPES)
        value_bytes = _SHORT_VALUE_BYTES + np.where(is_short, 0, chunks["uncompressed_bytes"])
        most_bytes = (chunks["values"] * value_bytes.astype(float)).sum(axis=1)
        most_bytes += rows * least_row_bytes(pa.struct(self._plain_rows.schema))
        sizes = most_bytes.clip(0, 2 * context.batch_bytes).astype(np.int64)
        for start, stop in itertools.pairwise(cuts(sizes, context.batch_bytes).tolist()):
            groups = self._groups[start:stop]
            if sizes[start] > context.batch_bytes:
                yield from self._carefully(groups[0])
                continue
            batches = self._together(groups, int(rows[start:stop].sum()))
            # pyarrow stops at a group's last row, and ignores any levels that are left over.
            if is_flat.all() or chunks["values"][start:stop].sum() == sum(
                _level_count(column, len(batch)) for batch in batches for column in batch.columns
            ):
                context.count(
                    stored_bytes=chunks["stored_bytes"][start:stop].sum(),
                    rows=rows[start:stop].sum(),
                )
                yield from drained(batches)
            else:
                yield from itertools.chain.from_iterable(map(self._carefully, groups))

    def _together(self, groups: range, rows: int) -> list[pa.RecordBatch]:
        file, footer = self._file, self._file.footer
        with self._context.open(file.file) as opened:
            metadata = footer.for_pyarrow(list(map(footer.group_bytes, groups)))
            reader = file.for_pyarrow(opened.native, metadata)
            if any(footer.columns[leaf].max_repetition_level for leaf in self._leaves):
                # Together, damage to the levels of one could shift the rows of the next.
                tables = (reader.read_row_group(n, self._leaves, False) for n in range(len(groups)))
                table = pa.concat_tables(tables).combine_chunks(POOL)
            else:
                table = reader.read_all(self._leaves, use_threads=False)
        table.validate()
        if table.num_rows != rows:
            raise ValueError("a row group does not have the rows that its footer says")
        converters, batches = converters_of(self._wanted), []
        for batch in table.to_batches():
            validate_leaves(columns := converters.to_plain(batch).columns)
            batches.append(batch_of(self._plain_rows.schema, columns, batch.num_rows))
        return batches

    def _carefully(self, group: int) -> Iterator[pa.RecordBatch]:
        """It is small in the file, but might not be in memory."""
        cursor = GroupCursor(self._file, group, self._wanted, self._context)
        self._context.job.make_room(cursor.working_bytes - self.working_bytes, cursor.purpose)
        with contextlib.closing(cursor):
            yield from cursor.take(range(self._file.group_rows(group)))


def _level_count(array: pa.Array, entries: int) -> int:
    """Of all its leaves. `entries` counts its own slots, and the empty or null lists above it."""
    if pa.types.is_struct(array.type):
        return sum(_level_count(child, entries) for child in array.flatten())
    if not array.type.num_fields:
        return entries
    if pa.types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    items, lengths = pc.list_flatten(array), pc.list_value_length(array).fill_null(0)
    return _level_count(items, entries + len(items) - int(np.count_nonzero(lengths)))

"""Parquet as an input: the size and bounds of its row groups, and a cursor that suits each."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.expressions.pruning import Bounds
from spill.formats.parquet import locating
from spill.formats.parquet.bounds import column_bounds, index_bounds
from spill.formats.parquet.cursor import GroupCursor
from spill.formats.parquet.page_index import ColumnIndex, OffsetIndex
from spill.formats.parquet.picking import PickingCursor
from spill.formats.parquet.row_groups import RowGroups
from spill.formats.parquet.tiny import TinyGroupsCursor
from spill.formats.reading import (
    MANY_PIECES,
    Context,
    Cursor,
    Locator,
    StoredPart,
    Wanted,
)
from spill_kernels import Int64s
from spill_rowformat.plain import converter_of

_MAX_JOINED_GROUPS, _TINY_GROUPS_PER_BATCH = 256, 16
# With more, chunks are short, and pyarrow sets each one up faster.
_MAX_PICKED_LEAVES = 200


class ParquetFile(RowGroups):
    title = "Parquet"

    @property
    def heaviest_group(self) -> tuple[int, int]:
        sizes = self.footer.groups["uncompressed_bytes"]
        return int(sizes.max()), int(sizes.argmax())

    @property
    def decoded_bytes(self) -> int:
        """Going by its heaviest group."""
        group, leaves = self.heaviest_group[1], range(self.footer.leaf_count)
        stored_bytes = sum(chunk.stored_bytes for chunk in self.footer.chunks(group, leaves))
        return self.likely_bytes(group, leaves) * self.file.size // max(stored_bytes, 1)

    def bounds(self, column: int) -> Bounds | None:
        field = self.schema.field(column)
        if pa.types.is_nested(data_type := converter_of(field).plain_type):
            return None
        return column_bounds(self.footer, self.leaves[column][0], field.with_type(data_type))

    def page_bounds(self, group: int, column: int) -> tuple[Int64s, Bounds] | None:
        field, leaf = self.schema.field(column), self.leaves[column][0]
        (chunk,), rows = self.footer.chunks(group, [leaf]), self.group_rows(group)
        data_type = converter_of(field).plain_type
        if pa.types.is_nested(data_type) or chunk.column_index[1] <= 0:
            return None
        with self.file.open() as opened:
            pages = OffsetIndex.read(opened, chunk, rows)
            if pages is None or len(pages.starts) == 1:
                return None
            index = ColumnIndex.read(opened, chunk, len(pages.starts))
        page_rows, field = np.diff(pages.first_rows, append=rows), field.with_type(data_type)
        return index and (
            pages.first_rows,
            index_bounds(self.footer, leaf, field, index, page_rows),
        )

    def joinable_groups(self, first: int, context: Context) -> int:
        return max(self._tiny_groups(first, context), 1)

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        if len(groups) > 1 or self._tiny_groups(groups.start, context):
            return TinyGroupsCursor(self, groups, columns, context)
        leaf_count = sum(len(self.leaves[column.position]) for column in columns)
        if context.skips_rows and leaf_count <= _MAX_PICKED_LEAVES:
            return PickingCursor(self, groups.start, columns, context)
        return GroupCursor(self, groups.start, columns, context)

    def addressed_bytes(self, group: int, column: Wanted) -> int:
        return locating.addressed_bytes(self, group, column)

    def locator(self, group: int, column: Wanted, context: Context) -> Locator | None:
        return locating.locator(self, group, column, context)

    def _tiny_groups(self, first: int, context: Context) -> int:
        """How many come in a row. A few are better read with every check."""
        if self.file.is_remote or (
            len(self.footer.groups) < MANY_PIECES and not context.has_many_files
        ):
            return 0
        groups = self.footer.groups[first : first + _MAX_JOINED_GROUPS]
        sizes = np.maximum(groups["uncompressed_bytes"], MIN_ROW_BYTES * groups["rows"])
        is_tiny = sizes < context.batch_bytes // _TINY_GROUPS_PER_BATCH
        is_joined = is_tiny & (sizes.cumsum() < context.batch_bytes) & (groups["rows"] > 0)
        return int(np.argmin([*is_joined, False]))

    def stored_parts(self) -> Iterator[StoredPart]:
        columns = [column for column, leaves in enumerate(self.leaves) for _ in leaves]
        for group in range(len(self.footer.groups)):
            chunks = self.footer.chunks(group, range(len(columns)))
            for column, chunk in zip(columns, chunks, strict=True):
                sizes = chunk.stored_bytes, chunk.uncompressed_bytes
                yield StoredPart(group, column, chunk.codec.lower(), *sizes)

"""One file of a dataset, seen with the dataset's schema."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.row_sets import Rows
from spill.batches.sizing import compact, least_row_bytes
from spill.batches.widening import matching_names, widened
from spill.expressions.pruning import Bounds
from spill.formats.reading import Context, Cursor, DataFile, Wanted, schema_of
from spill.formats.windows import CursorsBeside
from spill.sources.addresses import AddressCursor
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import Converter, converter_of
from spill_rowformat.plain.repeats import OrderedDictionaryConverter


class DatasetFile(DataFile):
    def __init__(
        self, inner: DataFile, number: int, schema: pa.Schema, constants: Sequence[pa.Scalar]
    ) -> None:
        """The last columns of `schema` have these values throughout."""
        self._inner, self._number, self.schema = inner, number, schema
        self.file, self.group_starts = inner.file, inner.group_starts
        stored_count = len(schema) - len(constants)
        places = matching_names(schema.names[:stored_count], inner.schema.names)
        self._places = {column: place for column, place in enumerate(places) if place is not None}
        self._constants = dict(enumerate(constants, stored_count))
        self._constants |= {c: pa.scalar(None) for c, place in enumerate(places) if place is None}

    def bounds(self, column: int) -> Bounds | None:
        if (value := self._constants.get(column)) is None:
            return self._widened(self._inner.bounds(self._places[column]), column)
        groups = len(self.group_starts) - 1
        values, is_valid = pa.repeat(value, groups), np.full(groups, value.is_valid)
        bounds = Bounds(values, values, is_valid, ~is_valid, np.zeros(groups, np.bool_))
        return self._widened(bounds, column)

    def page_bounds(self, group: int, column: int) -> tuple[Int64s, Bounds] | None:
        if column in self._constants:
            return None
        found = self._inner.page_bounds(group, self._places[column])
        return (found[0], bounds) if found and (bounds := self._widened(found[1], column)) else None

    def _widened(self, bounds: Bounds | None, column: int) -> Bounds | None:
        if bounds is None:
            return None
        plain_type = converter_of(self.schema[column]).plain_type
        try:
            least, greatest = (widened(end, plain_type) for end in bounds[:2])
        except pa.ArrowInvalid:
            return None
        return bounds._replace(least=least, greatest=greatest)

    def joinable_groups(self, first: int, context: Context) -> int:
        return self._inner.joinable_groups(first, context)

    def cursor(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        """There may be no columns at all."""
        left, others = ([c for c in columns if c.is_left == side] for side in (True, False))
        context = context.shared_by(max(len(left) + bool(others), 1))
        cursors = [(self._addresses(groups, column, context), [column]) for column in left]
        if others or not left:
            cursors.append((self._values(groups, others, context), others))
        return CursorsBeside.of(cursors)

    def addressed_bytes(self, group: int, column: Wanted) -> int:
        own = self._as_stored(column)
        return self._inner.addressed_bytes(group, own) if own else 0

    def _addresses(self, groups: range, column: Wanted, context: Context) -> Cursor:
        own = self._as_stored(fetched := column._replace(is_left=False))
        locator = own and len(groups) == 1 and self._inner.locator(groups.start, own, context)
        values = self._values(groups, [fetched], replace(context, skips_rows=True))
        return AddressCursor(self.file, self._number, column, locator or None, values, context)

    def _as_stored(self, column: Wanted) -> Wanted | None:
        """If this file has it, and in the dataset's own type."""
        if column.position in self._constants:
            return None
        own = self._own(column)
        return own if own.plain_field.type == column.plain_field.type else None

    def _values(self, groups: range, columns: Sequence[Wanted], context: Context) -> Cursor:
        stored = {c.position: self._own(c) for c in columns if c.position not in self._constants}
        ordered = sorted(stored.values(), key=lambda column: column.position)
        inner = self._inner.cursor(groups, ordered, context) if ordered else None
        if inner and len(ordered) == len(columns) and all(map(_is_same, ordered, columns)):
            return inner
        places = {column.position: place for place, column in enumerate(ordered)}
        sources = [
            places[stored[c.position].position]
            if c.position in stored
            else self._constants[c.position]
            for c in columns
        ]
        return _ConformedCursor(inner, sources, schema_of(columns), context)

    def _own(self, column: Wanted) -> Wanted:
        field = self._inner.schema.field(place := self._places[column.position])
        if field.type == column.field.type and not pa.types.is_dictionary(field.type):
            return column._replace(position=place, field=field)
        share_orders(converter := converter_of(field), column.converter)
        return Wanted(place, field, converter, column.is_lazy)


def share_orders(own: Converter, shared: Converter) -> None:
    if isinstance(own, OrderedDictionaryConverter) and isinstance(
        shared, OrderedDictionaryConverter
    ):
        own.share_order_with(shared)
    pairs = list(zip(own.children, shared.children, strict=False))
    if pa.types.is_struct(own.type) and pa.types.is_struct(shared.type):
        places = zip(own.children, matching_names(own.type.names, shared.type.names), strict=True)
        pairs = [(child, shared.children[place]) for child, place in places if place is not None]
    for pair in pairs:
        share_orders(*pair)


def _is_same(own: Wanted, wanted: Wanted) -> bool:
    return own.position == wanted.position and bool(own.plain_field == wanted.plain_field)


class _ConformedCursor(Cursor):
    """Each column is a constant, or one of the inner cursor's in a wider type."""

    def __init__(
        self,
        inner: Cursor | None,
        sources: Sequence[int | pa.Scalar],
        schema: pa.Schema,
        context: Context,
    ) -> None:
        self._inner, self._sources, self._schema = inner, sources, schema
        if inner is not None:
            self.weigh_like(inner)
        self.working_bytes += 2 * context.batch_bytes
        # Constants take no room in a file, nor does a column of the null type.
        row_bytes = least_row_bytes(pa.struct(schema))
        row_bytes += sum(len(str(each)) for each in sources if isinstance(each, pa.StringScalar))
        self._max_rows = max(context.batch_bytes // max(row_bytes, MIN_ROW_BYTES // 2), 1)

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        nothing = [batch_of(pa.schema([]), [], len(rows))]
        for batch in nothing if self._inner is None else self._inner.take(rows):
            for start in range(0, batch.num_rows, self._max_rows):
                count = min(self._max_rows, batch.num_rows - start)
                part = compact(batch.slice(start, count))
                columns = [
                    part.column(each) if isinstance(each, int) else pa.repeat(each, count, POOL)
                    for each in self._sources
                ]
                yield batch_of(self._schema, list(map(_conformed, columns, self._schema)), count)

    def close(self) -> None:
        if self._inner is not None:
            self._inner.close()


def _conformed(array: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return widened(array, field.type)
    except pa.ArrowInvalid:
        raise ValueError(
            f"column {field.name!r} has a time that does not fit in {field.type}, "
            "which other files need"
        ) from None

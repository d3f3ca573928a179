"""One file of a dataset, seen with the dataset's schema."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.sizing import compact, least_row_bytes
from spill.readers.base import Bounds, Context, Cursor, DataFile, Wanted, schema_of
from spill.readers.rows import Rows
from spill.readers.unify import matching_columns
from spill_rowformat.nodes import Kind, kind_and_width
from spill_rowformat.parts import (
    assemble,
    batch_of,
    child_fields,
    offset_dtype,
    offsets_of,
    schema_at,
    split_nested,
)
from spill_rowformat.plain import form_of
from spill_rowformat.plain.repeats import OrderedDictionaryForm
from spill_rowformat.raw import POOL


class Shard(DataFile):
    def __init__(self, inner: DataFile, schema: pa.Schema, constants: Sequence[pa.Scalar]) -> None:
        """The last columns of `schema` have these values throughout."""
        self._inner, self.schema = inner, schema
        self.file, self.group_starts = inner.file, inner.group_starts
        stored = range(len(schema) - len(constants))
        self._places = matching_columns(schema_at(schema, stored), inner.schema)
        self._constants = dict(enumerate(constants, len(stored)))

    def bounds(self, column: int) -> Bounds | None:
        groups = len(self.group_starts) - 1
        if (value := self._constants.get(column)) is not None:
            values, is_valid = pa.repeat(value, groups), np.full(groups, value.is_valid)
            return Bounds(values, values, is_valid, ~is_valid, np.zeros(groups, np.bool_))
        if (bounds := self._inner.bounds(self._places[column])) is None:
            return None
        plain_type = form_of(self.schema.field(column)).plain_type
        least, greatest = (_widened(end, plain_type) for end in bounds[:2])
        return bounds._replace(least=least, greatest=greatest)

    def cursor(self, group: int, columns: Sequence[Wanted], context: Context) -> Cursor:
        """There may be no columns at all."""
        stored = {c.position: self._own(c) for c in columns if c.position not in self._constants}
        ordered = sorted(stored.values(), key=lambda column: column.position)
        inner = self._inner.cursor(group, ordered, context) if ordered else None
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
        form = form_of(field)
        own, shared = (
            [each for each in root.walk() if isinstance(each, OrderedDictionaryForm)]
            for root in (form, column.form)
        )
        for one, other in zip(own, shared, strict=True) if len(own) == len(shared) else ():
            one.share_order_with(other)
        return Wanted(place, field, form, column.is_lazy)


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
        self.working_bytes = 2 * context.batch_bytes
        if inner is not None:
            self.working_bytes += inner.working_bytes
            self.decoded_bytes, self.purpose = inner.decoded_bytes, inner.purpose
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
                    _widened(part.column(source), field.type)
                    if isinstance(source, int)
                    else pa.repeat(source, count, POOL)
                    for source, field in zip(self._sources, self._schema, strict=True)
                ]
                yield batch_of(self._schema, columns, count)

    def close(self) -> None:
        if self._inner is not None:
            self._inner.close()


def _widened(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Between plain types that `unified` found to agree."""
    if array.type == data_type:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), data_type, POOL)
    if (kind := kind_and_width(data_type)[0]) == Kind.BINARY:
        return array.cast(data_type, memory_pool=POOL)
    buffers, children = split_nested(array)
    if kind == Kind.LIST:
        offsets = offsets_of(array)[0]
        buffers[1] = pa.py_buffer(offsets.astype(offset_dtype(data_type), copy=False))
    types = (field.type for field in child_fields(data_type))
    return assemble(data_type, len(array), buffers, list(map(_widened, children, types)))

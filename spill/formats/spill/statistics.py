"""The least and greatest value, nulls and NaNs of each column of a segment, as one lazy row."""

import functools
import sys

import pyarrow as pa
import pyarrow.compute as pc

from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.type_tree import Kind, kind_and_width

_BOUND_BYTES = 64


class Statistics:
    """For a schema of plain types. Nested columns have none."""

    def __init__(self, schema: pa.Schema) -> None:
        self._columns = [i for i, field in enumerate(schema) if not pa.types.is_nested(field.type)]
        self._schema = pa.schema([("", _summary_type(schema[i].type)) for i in self._columns])

    @functools.cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self._schema)

    def measure(self, batch: pa.RecordBatch) -> bytes:
        if not self._columns:
            return b""
        pairs = zip(self._columns, self._schema.types, strict=True)
        summaries = [_summary(batch.column(column), summary_type) for column, summary_type in pairs]
        row = self._encoder.encode(pa.record_batch(summaries, schema=self._schema))
        return bytes(row[0].as_py())

    def of_column(self, rows: pa.Array, column: int) -> pa.StructArray | None:
        """A summary for each of the rows that `measure` made."""
        if column not in self._columns:
            return None
        decoder = RowDecoder(self._schema, [self._columns.index(column)])
        return decoder.decode(rows, max_bytes=sys.maxsize).column(0)


def _summary_type(data_type: pa.DataType) -> pa.DataType:
    bound = pa.large_binary() if kind_and_width(data_type)[0] == Kind.BINARY else data_type
    return pa.struct({"least": bound, "greatest": bound, "nulls": pa.int64(), "nans": pa.int64()})


def _summary(array: pa.Array, summary_type: pa.DataType) -> pa.StructArray:
    nans = pc.is_nan(array).true_count if pa.types.is_floating(array.type) else 0
    bounds = [pa.nulls(1, summary_type[0].type)] * 2
    if array.null_count + nans < len(array):
        bounds = _bounds(array) or bounds
    counts = [pa.repeat(count, 1) for count in (array.null_count, nans)]
    return pa.StructArray.from_arrays([*bounds, *counts], fields=list(summary_type))


def _bounds(array: pa.Array) -> list[pa.Array] | None:
    try:
        least, greatest = pc.min_max(array).values()
    except pa.ArrowNotImplementedError:
        return None
    if kind_and_width(array.type)[0] != Kind.BINARY:
        return [pa.repeat(least, 1), pa.repeat(greatest, 1)]
    low, high = (end.as_buffer()[: _BOUND_BYTES + 1].to_pybytes() for end in (least, greatest))
    if len(high) > _BOUND_BYTES:
        high = None if high[-1] == 0xFF else high[:-1] + b"\xff"
    return [pa.array([end], pa.large_binary()) for end in (low[:_BOUND_BYTES], high)]

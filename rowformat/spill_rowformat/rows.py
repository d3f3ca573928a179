"""Lazy rows for batches of any Arrow type."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.parts import batches_of
from spill_rowformat.plain import PlainSchema, plain_schema

_ALWAYS_ALLOWED_BYTES = 512 << 20
_ALLOWED_EXPANSION = 100


def default_max_bytes(encoded_bytes: int) -> int:
    """How much decoders allocate unasked. Real data stays below this; a hostile size does not."""
    return max(_ALWAYS_ALLOWED_BYTES, _ALLOWED_EXPANSION * encoded_bytes)


def decode_plain(
    decoder: RowDecoder, rows: pa.Array, max_bytes: int | None, validate: bool
) -> pa.RecordBatch:
    if max_bytes is None:
        max_bytes = default_max_bytes(rows.get_total_buffer_size())
    return decoder.decode(rows, max_bytes=max_bytes, validate=validate)


def encode_rows(batch: pa.RecordBatch | pa.Table) -> pa.LargeBinaryArray:
    """Encode each row of a batch or table as one lazy row. The schema is not stored."""
    parts = batches_of(batch)
    schema = plain_schema(batch.schema)
    encoded = [schema.encoder.encode(schema.to_plain(part)) for part in parts]
    return encoded[0] if len(encoded) == 1 else pa.concat_arrays(encoded)


def measure_rows(batch: pa.RecordBatch | pa.Table) -> Int64s:
    """The size in bytes that `encode_rows` will give each row, without holding the rows."""
    parts = batches_of(batch)
    schema = plain_schema(batch.schema)
    return np.concatenate([schema.encoder.measure(schema.to_plain(part)) for part in parts])


def decode_rows(
    rows: pa.Array | pa.ChunkedArray,
    schema: pa.Schema,
    *,
    columns: Sequence[str | int] | None = None,
    like: pa.RecordBatch | pa.Table | None = None,
    max_bytes: int | None = None,
    validate: bool = True,
) -> pa.RecordBatch:
    """Decode lazy rows that were encoded with `schema`. A null row is null in every field.

    Args:
        columns: The fields to decode, by name or position. The others are skipped.
        like: Data of this schema, even without rows, whose ordered dictionaries give their order.
            Rows hold only values, so without it such a dictionary is sorted by value.
        max_bytes: The largest batch to allocate; by default 512 MiB, or 100 times the rows' size.
        validate: Whether to check UTF-8, decimal precision and time ranges. Structure always is.

    Raises:
        CorruptDataError: The rows are damaged, or have another schema.
        SizeLimitError: They decode to more than `max_bytes`, or than one batch can hold.
    """
    output = schema_ordered_like(schema, like)
    decoder = output.decoder
    if columns is not None:
        fields = field_indices(schema, columns)
        decoder, output = RowDecoder(output.plain, fields), output.select(fields)
    if isinstance(rows, pa.ChunkedArray):
        rows = (
            rows.chunk(0) if rows.num_chunks == 1 else rows.cast(pa.large_binary()).combine_chunks()
        )
    if not isinstance(rows, pa.Array):
        raise TypeError(f"rows must be a pyarrow array of binary values, not {type(rows).__name__}")
    return output.from_plain(decode_plain(decoder, rows, max_bytes, validate))


def schema_ordered_like(schema: pa.Schema, like: pa.RecordBatch | pa.Table | None) -> PlainSchema:
    """Converters that have learnt the order of the ordered dictionaries in `like`."""
    plain = plain_schema(schema)
    if like is not None and plain.ordered_dictionaries:
        for converter, column in zip(plain.converters, like.columns, strict=True):
            for chunk in getattr(column, "chunks", [column]):
                converter.to_plain(chunk.slice(0, 0))
    return plain


def field_indices(schema: pa.Schema, columns: Sequence[str | int]) -> list[int]:
    if isinstance(columns, str):
        columns = [columns]
    return [_field_index(schema, column) for column in columns]


def _field_index(schema: pa.Schema, column: str | int) -> int:
    if isinstance(column, str):
        matches: list[int] = schema.get_all_field_indices(column)
    else:
        matches = [column] if 0 <= column < len(schema) else []
    if len(matches) > 1:
        raise ValueError(f"several columns are named {column!r}: give a position instead")
    if not matches:
        raise ValueError(f"there is no column {column!r}; the columns are {schema.names}")
    return matches[0]

"""The bounds of a Parquet column, from the statistics of its row groups or of its pages."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spill.expressions.pruning import Bounds
from spill.formats.parquet.annotations import has_order
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.page_index import ColumnIndex
from spill.formats.parquet.stored_types import unit_of
from spill.formats.parquet.thrift_fields import MISSING
from spill_kernels import Int64s

_NUMBERS = {"INT32": pa.int32(), "INT64": pa.int64(), "FLOAT": pa.float32(), "DOUBLE": pa.float64()}


def column_bounds(footer: Footer, leaf: int, field: pa.Field) -> Bounds:
    """For a plain column that is not nested. Parquet does not count NaNs: any float may be one."""
    statistics, column = footer.statistics(leaf), footer.without_groups.schema.column(leaf)
    is_ordered = has_order(field) and footer.has_known_order(leaf)
    # The deprecated bounds compare everything as signed, even bytes.
    is_signed = column.physical_type in (*_NUMBERS, "BOOLEAN") and has_order(field)
    is_signed &= not pa.types.is_unsigned_integer(field.type)

    def bound(end: str) -> list[bytes | None]:
        old = statistics[f"signed_{end}"] if is_signed else MISSING
        places = np.where((statistics[end] != MISSING) & is_ordered, statistics[end], old)
        return footer.binaries_at(places)

    ends = bound("least"), bound("greatest")
    return _bounds(ends, statistics["nulls"], footer.groups["rows"], column, field.type)


def index_bounds(
    footer: Footer, leaf: int, field: pa.Field, index: ColumnIndex, page_rows: Int64s
) -> Bounds:
    """Some writers call a page null when they have no bounds for it, so only its count tells."""
    unknown: list[bytes | None] = [None] * len(page_rows)
    is_ordered = has_order(field) and footer.has_known_order(leaf)
    ends = (index.least, index.greatest) if is_ordered else (unknown, unknown)
    nulls = np.array(index.null_counts or [MISSING] * len(page_rows))
    return _bounds(ends, nulls, page_rows, footer.columns[leaf], field.type)


def _bounds(
    ends: Sequence[list[bytes | None]],
    nulls: Int64s,
    rows: Int64s,
    column: pq.ColumnSchema,
    data_type: pa.DataType,
) -> Bounds:
    try:
        least, greatest = (_values(each, column, data_type) for each in ends)
        are_crossed = pc.any(pc.greater(least, greatest)).as_py()
    except (pa.ArrowException, ValueError, OverflowError):
        are_crossed = True
    if are_crossed:
        least = greatest = pa.nulls(len(rows), data_type)
    has_values = nulls != rows
    return Bounds(
        least, greatest, has_values, nulls != 0, has_values & pa.types.is_floating(data_type)
    )


def _values(raw: list[bytes | None], column: pq.ColumnSchema, data_type: pa.DataType) -> pa.Array:
    types, number = pa.types, _NUMBERS.get(column.physical_type)
    if types.is_string(data_type) or types.is_large_string(data_type):
        # A bound that was cut short need not be UTF-8.
        return pa.array(raw, pa.large_binary()).view(pa.large_string()).cast(data_type)
    if types.is_binary(data_type) or types.is_large_binary(data_type):
        return pa.array(raw, data_type)
    if types.is_boolean(data_type):
        return pa.array(raw, pa.binary(1)).view(pa.int8()).cast(data_type)
    if types.is_decimal(data_type):
        order: Literal["little", "big"] = "little" if number else "big"
        units = (None if each is None else int.from_bytes(each, order, signed=True) for each in raw)
        width = data_type.byte_width
        wide = [None if n is None else n.to_bytes(width, "little", signed=True) for n in units]
        return pa.array(wide, pa.binary(width)).view(data_type)
    if number is None:
        return pa.nulls(len(raw), data_type)

    values = pa.array(raw, pa.binary(number.byte_width)).view(number)
    if types.is_floating(number):  # Old writers let NaN be a bound.
        values = pc.if_else(pc.is_nan(values), None, values)
    elif types.is_timestamp(data_type):
        values = values.view(pa.timestamp(unit_of(column), data_type.tz))
    elif types.is_date(data_type):
        values = values.view(pa.date32())
    elif types.is_unsigned_integer(data_type):
        values = values.view(pa.type_for_alias(f"u{number}"))
    elif not types.is_integer(data_type):
        return pa.nulls(len(raw), data_type)
    return values.cast(data_type)

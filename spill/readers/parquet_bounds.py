"""The bounds of a Parquet column, from the statistics of its row groups."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.readers.base import Bounds

_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def column_bounds(metadata: pq.FileMetaData, leaf: int, data_type: pa.DataType) -> Bounds:
    """For a column that is not nested. Parquet does not count NaNs, so any float may be one."""
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    statistics = [group.column(leaf).statistics for group in groups]
    nulls = np.array([s.null_count if s and s.has_null_count else -1 for s in statistics], np.int64)
    has_values = nulls != [group.num_rows for group in groups]
    known = [each if each and each.has_min_max else None for each in statistics]
    column = metadata.schema.column(leaf)
    try:
        least, greatest = (_values(known, end, column, data_type) for end in ("min", "max"))
    except (pa.ArrowException, ValueError, TypeError, OverflowError, KeyError):
        least = greatest = pa.nulls(len(groups), data_type)
    return Bounds(
        least, greatest, has_values, nulls != 0, has_values & pa.types.is_floating(data_type)
    )


def _values(
    statistics: list[pq.Statistics | None],
    end: str,
    column: pq.ColumnSchema,
    data_type: pa.DataType,
) -> pa.Array:
    """Python's own dates and text cannot hold every bound, so those are taken as stored."""
    types, raw = pa.types, [each and getattr(each, f"{end}_raw") for each in statistics]
    if types.is_string(data_type) or types.is_large_string(data_type):
        return pa.array(raw, pa.large_binary()).view(pa.large_string()).cast(data_type)
    if types.is_timestamp(data_type) and column.physical_type == "INT64":
        unit = _UNITS[json.loads(column.logical_type.to_json())["timeUnit"]]
        return pa.array(raw, pa.int64()).view(pa.timestamp(unit, data_type.tz)).cast(data_type)
    if types.is_date(data_type) and column.physical_type == "INT32":
        return pa.array(raw, pa.int32()).view(pa.date32()).cast(data_type)
    if types.is_float32(data_type) or types.is_float64(data_type):
        return pa.array(raw, data_type, from_pandas=True)  # Old writers let NaN be a bound.
    kinds = types.is_integer, types.is_boolean, types.is_decimal, types.is_binary
    if any(is_kind(data_type) for is_kind in kinds):
        return pa.array([each and getattr(each, end) for each in statistics], data_type)
    return pa.nulls(len(statistics), data_type)

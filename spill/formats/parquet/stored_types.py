"""From values as Parquet stores them to the Arrow types that pyarrow gives them."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill_rowformat.type_tree import Kind, kind_and_width

VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_INT96 = np.dtype([("nanoseconds", "<u8"), ("julian_day", "<u4")])
_EPOCH_JULIAN_DAY, _DAY_NANOSECONDS = 2_440_588, 86_400 * 10**9


class StoredType(NamedTuple):
    type: pa.DataType
    """Binary, of a fixed size unless it is for byte arrays."""
    convert: Callable[[pa.Buffer], NDArray[np.generic]] | None = None
    """Unless Arrow has the same bits."""


def stored_type_of(column: pq.ColumnSchema, plain: pa.DataType) -> StoredType | None:
    """None for the odd pairs that are left to pyarrow."""
    types, (kind, width), physical = pa.types, kind_and_width(plain), column.physical_type
    if physical == "BYTE_ARRAY" or kind == Kind.BINARY:
        is_same = physical == "BYTE_ARRAY" and kind == Kind.BINARY
        return StoredType(pa.binary() if width == 4 else pa.large_binary()) if is_same else None
    if (stored_width := VALUE_BYTES.get(physical, column.length)) <= 0:
        return None
    convert: Callable[[pa.Buffer], NDArray[np.generic]] | None = None
    if physical == "BOOLEAN":
        is_known, convert = kind == Kind.BOOL, _packed_bits
    elif physical == "INT96":
        is_known = types.is_timestamp(plain) and plain.unit in ("us", "ns")
        convert = functools.partial(_instants, 1000 if is_known and plain.unit == "us" else 1)
    elif types.is_decimal(plain):
        is_known = stored_width <= width and physical not in ("FLOAT", "DOUBLE")
        convert = functools.partial(_widened, stored_width, width, physical not in VALUE_BYTES)
    elif types.is_integer(plain) and width < 4:
        is_known, convert = physical == "INT32", functools.partial(_narrowed, width)
    else:
        is_known = width == stored_width and _has_same_unit(column, plain)
    return StoredType(pa.binary(stored_width), convert) if is_known else None


def unit_of(column: pq.ColumnSchema) -> str | None:
    return _UNITS.get(json.loads(column.logical_type.to_json()).get("timeUnit"))


def _has_same_unit(column: pq.ColumnSchema, plain: pa.DataType) -> bool:
    has_unit = pa.types.is_timestamp(plain) or pa.types.is_time(plain)
    return not has_unit or unit_of(column) == plain.unit


def _packed_bits(data: pa.Buffer) -> NDArray[np.generic]:
    return np.packbits(np.frombuffer(data, np.uint8), bitorder="little")


def _narrowed(width: int, data: pa.Buffer) -> NDArray[np.generic]:
    return np.frombuffer(data, np.int32).astype(f"i{width}")


def _widened(stored: int, width: int, is_big_endian: bool, data: pa.Buffer) -> NDArray[np.generic]:
    values = np.frombuffer(data, np.int8).reshape(-1, stored)[:, :: -1 if is_big_endian else 1]
    return np.hstack([values, np.broadcast_to(values[:, -1:] >> 7, (len(values), width - stored))])


def _instants(unit_nanoseconds: int, data: pa.Buffer) -> NDArray[np.generic]:
    """As in Arrow, day 0 gives 0, and they wrap around, which undoes the same in Spark's writer."""
    values = np.frombuffer(data, _INT96)
    days = values["julian_day"].view(np.int32).astype(np.int64) - _EPOCH_JULIAN_DAY
    in_day = values["nanoseconds"].view(np.int64)
    in_day = np.sign(in_day) * (np.abs(in_day) // unit_nanoseconds)
    instants = days * (_DAY_NANOSECONDS // unit_nanoseconds) + in_day
    return np.where(values["julian_day"] == 0, 0, instants)

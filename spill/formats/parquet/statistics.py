"""The statistics of a column chunk: from the values of its pages, or from those of its parts."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.formats.parquet.page_index import ASCENDING, DESCENDING, UNORDERED, ColumnIndex
from spill.formats.parquet.thrift import BINARY, I64, Struct
from spill_kernels import Address, Int64s, inline, kernel
from spill_kernels.intrinsics import load32
from spill_rowformat.keys import compare_keys

_NULL_COUNT, _GREATEST, _LEAST, _NAN_COUNT = 3, 5, 6, 9
# Longer bounds are left out, as pyarrow does, since every reader of the footer would pay for them.
_MAX_BOUND_BYTES, _MAX_PAGE_BOUND_BYTES = 4096, 256


class Statistics:
    """For integers or strings."""

    def __init__(self, width: int, is_unsigned: bool) -> None:
        """`width` is 0 for strings."""
        self._dtype = np.dtype(f"<{'u' if is_unsigned else 'i'}{width}") if width else None
        self._ends: list[tuple[Any, Any] | None] = []
        self._null_counts: list[int] = []

    def add_page(self, values: pa.Buffer, null_count: int) -> None:
        """They are in PLAIN encoding, and strings are padded."""
        self._null_counts.append(null_count)
        if not values.size:
            self._ends.append(None)
        elif self._dtype:
            numbers = np.frombuffer(values, self._dtype)
            self._ends.append((numbers.min(), numbers.max()))
        else:
            _find_extreme_strings(values.address, values.size, ends := np.zeros(2, np.int64))
            least, greatest = (_start_of_string(values, at) for at in ends.tolist())
            self._ends.append((least, greatest))

    def to_thrift(self) -> Struct:
        ends = sorted(end for pair in self._ends for end in pair or ())
        bounds = [_as_bytes(end) for end in ends[:1] + ends[-1:]]
        least, greatest = (
            bounds if bounds and max(map(len, bounds)) <= _MAX_BOUND_BYTES else (None, None)
        )
        return Struct.of(
            (_NULL_COUNT, I64, sum(self._null_counts)),
            (_GREATEST, BINARY, greatest),
            (_LEAST, BINARY, least),
        )

    def column_index(self) -> bytes:
        """Empty if a bound is too long."""
        least, greatest = ([p and _as_bytes(p[side]) for p in self._ends] for side in (0, 1))
        if any(len(end or b"") > _MAX_PAGE_BOUND_BYTES for end in (*least, *greatest)):
            return b""
        sides = [list(side) for side in zip(*filter(None, self._ends), strict=True)]
        order = UNORDERED
        if all(side == sorted(side) for side in sides):
            order = ASCENDING
        elif all(side == sorted(side, reverse=True) for side in sides):
            order = DESCENDING
        return ColumnIndex(least, greatest, self._null_counts).to_bytes(order)


def joined_statistics(
    parts: Sequence[tuple[Struct | None, int]], column: pq.ColumnSchema
) -> Struct | None:
    """From those of each part of a chunk, with its number of values."""
    known = [(each, values) for each, values in parts if each and _NULL_COUNT in each]
    if len(known) < len(parts):
        return None
    key, least, greatest = _sort_key(column), None, None
    filled = [each for each, values in known if each[_NULL_COUNT] < values]
    ends = [each.get(end) for each in filled for end in (_LEAST, _GREATEST)]
    if ends and None not in ends and all(key(end) is not None for end in ends):
        least, greatest = min(ends, key=key), max(ends, key=key)
    nans = [each.get(_NAN_COUNT) for each, _ in known]
    return Struct.of(
        (_NULL_COUNT, I64, sum(each[_NULL_COUNT] for each, _ in known)),
        (_GREATEST, BINARY, greatest),
        (_LEAST, BINARY, least),
        (_NAN_COUNT, I64, None if None in nans else sum(filter(None, nans))),
    )


def _sort_key(column: pq.ColumnSchema) -> Callable[[Any], Any]:
    """It gives None for a NaN."""

    def of_float(bound: bytes) -> tuple[float, float] | None:
        value = float(np.frombuffer(bound, f"<f{len(bound)}")[0])
        return None if math.isnan(value) else (value, math.copysign(1, value))

    logical = json.loads(column.logical_type.to_json())
    if column.physical_type in ("FLOAT", "DOUBLE") or logical["Type"] == "Float16":
        return of_float
    if column.physical_type in ("INT32", "INT64"):
        return lambda bound: int.from_bytes(bound, "little", signed=logical.get("isSigned", True))
    if logical["Type"] == "Decimal":
        return lambda bound: int.from_bytes(bound, "big", signed=True)
    return bytes


def _as_bytes(end: Any) -> bytes:
    return end if isinstance(end, bytes) else bytes(end.tobytes())


def _start_of_string(values: pa.Buffer, at: int) -> bytes:
    """Enough to tell that it is too long."""
    size = int.from_bytes(values[at : at + 4], "little")
    return bytes(values.slice(at + 4, min(size, _MAX_BOUND_BYTES + 1)))


@inline
def _precedes(one: Address, other: Address) -> bool:
    size, other_size = load32(one), load32(other)
    order = compare_keys(one + 4, size, other + 4, other_size, 0)
    return order < 0 or (order == 0 and size < other_size)


@kernel
def _find_extreme_strings(start: Address, size: int, out: Int64s) -> None:
    at = least = greatest = start
    while at < start + size:
        least = at if _precedes(at, least) else least
        greatest = at if _precedes(greatest, at) else greatest
        at += 4 + load32(at)
    out[0], out[1] = least - start, greatest - start

"""What a stripe's statistics say of its columns: their size once decoded, and their bounds.

ORC numbers the types of a schema in preorder, from 0 for the row, and has statistics for each.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.expressions.pruning import Bounds
from spill.formats.orc.tail import Message, Stripe, number, parse
from spill_rowformat.parts import child_fields

_VALUES, _INTEGERS, _STRINGS, _DATES, _BINARIES, _HAS_NULL = 1, 2, 4, 7, 8, 10
_LEAST, _GREATEST, _STRING_BYTES, _BINARY_BYTES = 1, 2, 3, 1
# For a stripe without statistics.
_LIKELY_EXPANSION = 4


def types_in(data_type: pa.DataType) -> Iterator[pa.DataType]:
    """As ORC has them, whose maps have no struct of a key and a value."""
    yield data_type
    below = data_type.field(0).type if pa.types.is_map(data_type) else data_type
    for field in child_fields(below):
        yield from types_in(field.type)


def column_sizes(stripe: Stripe, schema: pa.Schema) -> list[int]:
    """Roughly, as Arrow arrays."""
    if not stripe.statistics:
        return [_LIKELY_EXPANSION * stripe.stored_bytes // len(schema) + 8 * stripe.rows] * len(
            schema
        )
    statistics = iter(parse(stripe.statistics)[1][1:])
    return [
        sum(
            _decoded_bytes(parse(next(statistics, b"")), each, stripe.rows * (each is field_type))
            for each in types_in(field_type)
        )
        for field_type in schema.types
    ]


def _decoded_bytes(statistics: Message, data_type: pa.DataType, least_values: int) -> int:
    values = max(number(statistics, _VALUES), least_values)
    totals = [(own, _STRING_BYTES) for own in statistics[_STRINGS]]
    totals += [(own, _BINARY_BYTES) for own in statistics[_BINARIES]]
    width = data_type.bit_width // 8 if pa.types.is_primitive(data_type) else 4
    width = 16 if pa.types.is_decimal(data_type) else max(width, 1)
    return values * width + sum(max(_signed(number(parse(own), at)), 0) for own, at in totals)


def has_null_key(stripe: Stripe, index: int, data_type: pa.DataType) -> bool:
    """ORC allows that in a map, but Arrow does not, and pyarrow aborts the process at one."""
    keys = [n + 1 for n, each in enumerate(types_in(data_type), index) if pa.types.is_map(each)]
    statistics = parse(stripe.statistics)[1] if keys and stripe.statistics else []
    return any(number(parse(statistics[key]), _HAS_NULL) for key in keys if statistics)


def column_bounds(stripes: Sequence[Stripe], index: int, data_type: pa.DataType) -> Bounds | None:
    """For integers and dates. Writers have differed on the order of strings, floats and times."""
    is_date = pa.types.is_date32(data_type)
    if not (is_date or pa.types.is_integer(data_type)) or not all(s.statistics for s in stripes):
        return None
    statistics = [parse(parse(stripe.statistics)[1][index]) for stripe in stripes]
    typed = [parse(b"".join(each[_DATES if is_date else _INTEGERS][:1])) for each in statistics]
    least, greatest = (
        pa.array([_signed(number(each, end)) if each[end] else None for each in typed], pa.int64())
        .cast(pa.int32() if is_date else data_type)
        .cast(data_type)
        for end in (_LEAST, _GREATEST)
    )
    has_values = np.array([each[_VALUES] != [0] for each in statistics], np.bool_)
    has_nulls = np.array([each[_HAS_NULL] != [0] for each in statistics], np.bool_)
    return Bounds(least, greatest, has_values, has_nulls, np.zeros_like(has_values))


def _signed(zigzagged: int) -> int:
    return zigzagged >> 1 ^ -(zigzagged & 1)

"""SQL's types as Arrow's, and the one type in which two others meet."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from spill.expressions.exact import is_exact, scale_of
from spill.expressions.tree import BOOLEAN, Expression, Literal
from spill_rowformat.parts import is_list

NULL, TEXT, BLOB = pa.null(), pa.large_string(), pa.large_binary()
INTEGER, BIGINT, HUGEINT = pa.int32(), pa.int64(), pa.decimal256(39)
FLOAT, DOUBLE = pa.float32(), pa.float64()
DATE, TIME, TIMESTAMP = pa.date32(), pa.time64("us"), pa.timestamp("us")
DURATION, INTERVAL = pa.duration("us"), pa.month_day_nano_interval()
# Any sixteen bytes may be one, as not every writer marks them. Beside other bytes, they are a BLOB.
UUID, UUID_PATTERN = pa.binary(16), r"\{?(?:[0-9a-fA-F]{4}-?){8}\}?"
MAX_PRECISION = 38

_SPELLINGS = {
    BOOLEAN: "boolean bool",
    pa.int8(): "tinyint int1",
    pa.int16(): "smallint int2 int16",
    INTEGER: "integer int int4 int32",
    BIGINT: "bigint long int8 int64",
    HUGEINT: "hugeint int128",
    pa.uint8(): "utinyint uint8",
    pa.uint16(): "usmallint uint16",
    pa.uint32(): "uinteger uint32",
    pa.uint64(): "ubigint uint64",
    FLOAT: "float real float4",
    DOUBLE: "double float8 double_precision",
    pa.decimal128(18, 3): "decimal numeric",
    TEXT: "varchar text string",
    BLOB: "blob bytea",
    UUID: "uuid",
    DATE: "date",
    TIME: "time",
    TIMESTAMP: "timestamp datetime timestamp_without_time_zone",
    pa.timestamp("ns"): "timestamp_ns",
    pa.timestamp("us", "UTC"): "timestamptz timestamp_with_time_zone",
    INTERVAL: "interval",
}
_BY_NAME = {name: each for each, names in _SPELLINGS.items() for name in names.split()}


class UnfitError(Exception):
    """Why a part of an expression is refused."""


def type_named(name: str) -> pa.DataType:
    if name.endswith("[]"):
        return pa.list_(type_named(name.removesuffix("[]")))
    if sizes := re.fullmatch(r"(?:decimal|numeric)\((\d+)(?:,(\d+))?\)", name):
        precision, scale = map(int, sizes.groups("0"))
        if max(scale, 1) <= precision <= MAX_PRECISION:
            return pa.decimal128(precision, scale)
    if (found := _BY_NAME.get(name.replace(" ", "_"))) is None:
        raise UnfitError(f"there is no type {name.upper()}")
    return found


def name_of(data_type: pa.DataType) -> str:
    if pa.types.is_decimal128(data_type):
        return f"DECIMAL({data_type.precision},{data_type.scale})"
    return _SPELLINGS[data_type].split()[0].upper() if data_type in _SPELLINGS else str(data_type)


def sql_type(plain: pa.DataType) -> pa.DataType:
    """As DuckDB sees a Parquet column of this type."""
    types = pa.types
    if types.is_string(plain):
        return TEXT
    if types.is_binary(plain) or (plain.id == UUID.id and plain != UUID):
        return BLOB
    if types.is_float16(plain):
        return FLOAT
    if types.is_decimal(plain) and plain.precision - min(plain.scale, 0) <= MAX_PRECISION:
        return pa.decimal128(plain.precision - min(plain.scale, 0), max(plain.scale, 0))
    if types.is_date(plain):
        return DATE
    if getattr(plain, "unit", "ns") == "ns":
        return plain
    if types.is_timestamp(plain):
        return pa.timestamp("us", plain.tz)
    return TIME if types.is_time(plain) else DURATION


def is_integer(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or data_type == HUGEINT)


def is_number(data_type: pa.DataType) -> bool:
    return is_exact(data_type) or bool(pa.types.is_floating(data_type))


def is_instant(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_date(data_type) or pa.types.is_timestamp(data_type))


def is_span(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_duration(data_type) or data_type == INTERVAL)


def range_of(data_type: pa.DataType) -> tuple[Decimal, Decimal]:
    """Of an exact type."""
    if data_type == HUGEINT:
        return Decimal(-(2**127)), Decimal(2**127 - 1)
    if pa.types.is_integer(data_type):
        limits = np.iinfo(data_type.to_pandas_dtype())
        return Decimal(limits.min), Decimal(limits.max)
    greatest = Decimal(f"{'9' * data_type.precision}e{-data_type.scale}")
    return greatest.copy_negate(), greatest


def whole_digits(data_type: pa.DataType) -> int:
    if pa.types.is_integer(data_type):
        return len(str(range_of(data_type)[1]))
    return int(data_type.precision - data_type.scale)


def decimal_type(digits: int, scale: int) -> pa.DataType:
    """With up to this many digits before the point."""
    if scale > MAX_PRECISION:
        return pa.decimal256(76, min(scale, 76))
    return pa.decimal128(min(max(digits + scale, 1), MAX_PRECISION), scale)


def number_literal(text: str) -> Literal:
    text = text.replace("_", "")
    whole, point, fraction = text.lstrip("-").partition(".")
    if whole.isdigit() and not point and len(whole) < 40 and abs(number := int(text)) < 2**127:
        data_type = (
            INTEGER if abs(number) < 2**31 else BIGINT if -(2**63) <= number < 2**63 else HUGEINT
        )
        return Literal(data_type, pa.scalar(number, data_type), adapts=True)
    if (whole + fraction).isdigit() and len(whole + fraction) <= MAX_PRECISION:
        data_type = pa.decimal128(len(whole + fraction), len(fraction))
        return Literal(data_type, pa.scalar(Decimal(text), data_type))
    return Literal(DOUBLE, pa.scalar(float(text)))


def is_text_literal(operand: Expression) -> bool:
    return isinstance(operand, Literal) and operand.adapts and operand.type == TEXT


def common_type(operands: Sequence[Expression]) -> pa.DataType:
    """A string that is written takes any type, and an integer any that holds it."""
    typed = [each for each in operands if each.type != NULL and not is_text_literal(each)]
    if not typed:
        return TEXT if any(map(is_text_literal, operands)) else NULL
    first: Expression | None = typed[0]
    common = typed[0].type
    for operand in typed[1:]:
        fits_first, fits_this = _fits(first, operand.type), _fits(operand, common)
        if fits_first == fits_this:
            common = _wider(common, operand.type)
        elif fits_first:
            common = operand.type
        first = None
    texts = (
        each.value.as_py()
        for each in operands
        if isinstance(each, Literal) and is_text_literal(each)
    )
    if common == UUID and not all(re.fullmatch(UUID_PATTERN, text) for text in texts):
        return BLOB
    return common


def _fits(operand: Expression | None, data_type: pa.DataType) -> bool:
    if not (isinstance(operand, Literal) and operand.adapts and is_integer(data_type)):
        return False
    least, greatest = range_of(data_type)
    return bool(least <= operand.value.as_py() <= greatest)


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    both, types = (one, other), pa.types
    if one == other:
        return one
    if NULL in both:
        return other if one == NULL else one
    if {*both} == {UUID, BLOB}:
        return BLOB
    if all(map(is_list, both)):
        return pa.list_(_wider(*(sql_type(each.value_type) for each in both)))
    if BOOLEAN in both and any(map(is_integer, both)):
        return other if one == BOOLEAN else one
    if all(map(is_integer, both)):
        (low, high), (other_low, other_high) = map(range_of, both)
        return next(
            each
            for each in (one, other, pa.int16(), INTEGER, BIGINT, HUGEINT)
            if range_of(each)[0] <= min(low, other_low)
            and range_of(each)[1] >= max(high, other_high)
        )
    if all(map(is_exact, both)):
        return decimal_type(max(map(whole_digits, both)), max(map(scale_of, both)))
    if all(map(is_number, both)):
        return DOUBLE if DOUBLE in both else FLOAT
    unit = "ns" if any(getattr(each, "unit", "") == "ns" for each in both) else "us"
    if all(map(is_instant, both)):
        zones = [each.tz for each in both if getattr(each, "tz", None)]
        return pa.timestamp(
            unit, next((zone for zone in zones if zone != "UTC"), *zones[:1] or [None])
        )
    if all(map(is_span, both)):
        return pa.duration(unit)
    if all(map(types.is_time, both)):
        return pa.time64(unit)
    raise UnfitError(f"{name_of(one)} and {name_of(other)} do not go together without a CAST")

"""Spark's types as Arrow's, and which of Spark's a column of any Arrow type becomes."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField

from spill.batches.widening import widened
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import batch_of, child_fields
from spill_rowformat.plain import converter_of, plain_schema

_INSTANT, _WALL_TIME, _DURATION = pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.duration("us")
_BY_NAME = {
    "void": pa.null(),
    "boolean": pa.bool_(),
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": _INSTANT,
    "timestamp_ntz": _WALL_TIME,
}
_NEAREST = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.date64(): pa.date32(),
}
_MAX_DIGITS = 38


def arrow_field(field: StructField) -> pa.Field:
    """Nullable at every depth, so that columns which Spark can unite have one encoding."""
    try:
        return pa.field(field.name, arrow_type(field.dataType.jsonValue()))
    except KeyError:
        raise UnsupportedTypeError(
            f"the column {field.name!r} is {field.dataType.simpleString()}, "
            "for which spill has no type"
        ) from None


def arrow_type(described: Any) -> pa.DataType:
    """From Spark's JSON. Raises KeyError if there is none."""
    match described:
        case {"type": "udt", "sqlType": stored}:
            return arrow_type(stored)
        case {"elementType": "void", "containsNull": False} | {"keyType": "void"}:
            pass  # As from `array()`. Arrow has no nulls that cannot be null.
        case {"type": "array", "elementType": items}:
            return pa.list_(arrow_type(items))
        case {"type": "map", "keyType": keys, "valueType": values}:
            return pa.map_(arrow_type(keys), arrow_type(values))
        case {"type": "struct", "fields": fields} if len({f["name"] for f in fields}) == len(
            fields
        ):
            return pa.struct([(each["name"], arrow_type(each["type"])) for each in fields])
        case str() if digits := re.fullmatch(r"decimal\((\d+),(\d+)\)", described):
            return pa.decimal128(*map(int, digits.groups()))
        case str() if re.match("interval (day|hour|minute|second)", described):
            return _DURATION
    return _BY_NAME[str(described)]


def spark_field(field: pa.Field) -> StructField:
    """For a column that Spark itself cannot read."""
    try:
        return StructField(field.name, from_arrow_type(_nearest(field)))
    except KeyError:
        raise UnsupportedTypeError(
            f"Spark has no type for the column {field.name!r} ({field.type}): "
            "give a plan that drops or casts it"
        ) from None


def is_read_alike(ours: pa.Field, sparks: StructField) -> bool:
    """Whether a cast of what spill reads from a file gives what Spark reads from it."""
    try:
        one, other = _nearest(ours), arrow_type(sparks.dataType.jsonValue())
    except KeyError:
        return False
    return bool(_with_leaves(one, _as_stored) == _with_leaves(other, _as_stored))


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Column by column, whatever their names. A value that would change is an error."""
    plain, columns = plain_schema(batch.schema).to_plain(batch), []
    for values, field in zip(plain.columns, schema, strict=True):
        try:
            columns.append(widened(values, field.type, by_name=False))
        except pa.ArrowInvalid as error:
            raise UnsupportedTypeError(
                f"Spark cannot hold a value of the column {field.name!r}: {error}"
            ) from None
    return batch_of(schema, columns, batch.num_rows)


def _nearest(field: pa.Field) -> pa.DataType:
    return _with_leaves(converter_of(field).plain_type, _nearest_leaf)


def _nearest_leaf(leaf: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_timestamp(leaf):
        return _INSTANT if leaf.tz else _WALL_TIME
    if types.is_duration(leaf):
        return _DURATION
    if types.is_decimal(leaf) and 0 <= leaf.scale <= leaf.precision <= _MAX_DIGITS:
        return pa.decimal128(leaf.precision, leaf.scale)
    if types.is_fixed_size_binary(leaf):
        return pa.binary()
    return leaf if leaf in _BY_NAME.values() else _NEAREST[leaf]


def _as_stored(leaf: pa.DataType) -> pa.DataType:
    """Readers differ over a folder's key's width, INT96's zone, and what is a duration."""
    if pa.types.is_integer(leaf) or leaf == _DURATION:
        return pa.int64()
    return _WALL_TIME if leaf == _INSTANT else leaf


def _with_leaves(
    data_type: pa.DataType, change: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    if not pa.types.is_nested(data_type):
        return change(data_type)
    parts = [(each.name, _with_leaves(each.type, change)) for each in child_fields(data_type)]
    if pa.types.is_struct(data_type):
        return pa.struct(parts)
    ((_, item),) = parts
    return pa.map_(item[0].type, item[1].type) if pa.types.is_map(data_type) else pa.list_(item)

"""Arrow types in Spark's JSON, as Spark reads them from Parquet."""

from typing import Any

import pyarrow as pa

from spill_rowformat.plain import converter_of

_NAMES = {
    pa.bool_(): "boolean",
    pa.int8(): "byte",
    pa.int16(): "short",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.uint8(): "short",
    pa.uint16(): "integer",
    pa.uint32(): "long",
    pa.uint64(): "decimal(20,0)",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.large_string(): "string",
    pa.binary(): "binary",
    pa.large_binary(): "binary",
    pa.date32(): "date",
}


def spark_field(field: pa.Field) -> dict[str, Any]:
    """Raises KeyError for a type that is better left to Spark's own judgement."""
    data_type = _spark_type(converter_of(field).plain_type)
    return {"name": field.name, "type": data_type, "nullable": field.nullable, "metadata": {}}


def _spark_type(data_type: pa.DataType) -> Any:
    types = pa.types
    if types.is_timestamp(data_type) and data_type.unit != "ns":
        return "timestamp" if data_type.tz else "timestamp_ntz"
    if types.is_decimal128(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    if types.is_struct(data_type):
        return {"type": "struct", "fields": list(map(spark_field, data_type))}
    if types.is_map(data_type):
        keys, values = _spark_type(data_type.key_type), _spark_type(data_type.item_type)
        return {"type": "map", "keyType": keys, "valueType": values, "valueContainsNull": True}
    if types.is_nested(data_type):
        items = _spark_type(data_type.value_type)
        return {"type": "array", "elementType": items, "containsNull": True}
    return _NAMES[data_type]

"""JSON records that are too long for Arrow's parser, and so go through Python's."""

import json

import pyarrow as pa

from spill_kernels.raw import POOL

# pyarrow 27 refuses a longer one, whatever its block size.
ARROWS_LONGEST_LINE_BYTES = 1_000_000
# A character may take four bytes, in the line and again in a value. A value may be a dict.
PYTHON_COPIES, PYTHON_VALUE_BYTES = 12, 250


def parse_long_lines(text: pa.Buffer, schema: pa.Schema) -> pa.Table:
    """Numbers are kept as text for Arrow to read, so that they round as in any other line."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_float=str, parse_int=str, parse_constant=str
    )
    rows = [decoder.decode(str(line, "utf-8")) for line in text.to_pybytes().splitlines()]
    parsed = pa.array(rows, _numbers_as_text(pa.struct(schema)), memory_pool=POOL)
    return pa.Table.from_struct_array(_with_numbers(parsed, pa.struct(schema)))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return entries


def _numbers_as_text(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct({each.name: _numbers_as_text(each.type) for each in data_type})
    if pa.types.is_list(data_type):
        return pa.list_(_numbers_as_text(data_type.value_type))
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    return pa.string() if is_number else data_type


def _with_numbers(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """One cast would fail on the empty strings that lie under a null struct."""
    if pa.types.is_struct(data_type):
        pairs = zip(array.flatten(), data_type, strict=True)
        parts = [_with_numbers(part, field.type) for part, field in pairs]
        return pa.StructArray.from_arrays(parts, fields=list(data_type), mask=array.is_null())
    if pa.types.is_list(data_type):
        items = _with_numbers(array.values, data_type.value_type)
        return pa.ListArray.from_arrays(array.offsets, items, mask=array.is_null())
    return array.cast(data_type, memory_pool=POOL)

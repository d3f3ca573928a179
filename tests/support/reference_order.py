"""The documented order and equality of keys, in plain Python over `support.values`."""

import struct

import pyarrow as pa

from support.values import is_list_like, value_type

_NULL = (1,)


def key_of(t, value):
    """Hashable, equal for equal keys, and ascending with nulls last."""
    t = value_type(t)
    if value is None:
        return _NULL
    if pa.types.is_floating(t):
        (number,) = struct.unpack(
            "<" + {2: "e", 4: "f", 8: "d"}[t.byte_width], value.to_bytes(t.byte_width, "little")
        )
        return 0, (1, 0) if number != number else (0, number + 0.0)
    if pa.types.is_union(t):
        return 0, (value[0], key_of(t.field(value[0]).type, value[1]))
    if pa.types.is_struct(t):
        return 0, tuple(key_of(t.field(i).type, each) for i, each in enumerate(value))
    if is_list_like(t) or pa.types.is_map(t):
        return 0, tuple(key_of(t.field(0).type, item) for item in value)
    return 0, value


def sorted_rows(schema, rows, keys):
    """`keys` are (name, "ascending" or "descending")."""
    for name, direction in reversed(keys):
        index, t = schema.get_field_index(name), schema.field(name).type
        present = [row for row in rows if row[index] is not None]
        present.sort(key=lambda row: key_of(t, row[index]), reverse=direction == "descending")
        rows = present + [row for row in rows if row[index] is None]
    return rows

"""Arrow arrays as plain Python values that keep every bit, read without any of spill's code.

Numbers, temporals and decimals are ints (a float is its bits), strings are bytes, structs and map
entries are tuples, and a union is (field number, value).
"""

import bisect

import pyarrow as pa

T = pa.types


def is_list_like(t):
    kinds = T.is_list, T.is_large_list, T.is_fixed_size_list, T.is_list_view, T.is_large_list_view
    return any(is_kind(t) for is_kind in kinds)


def is_bytes_like(t):
    kinds = T.is_string, T.is_large_string, T.is_string_view
    kinds += T.is_binary, T.is_large_binary, T.is_binary_view
    return any(is_kind(t) for is_kind in kinds)


def is_opaque(t):
    return t.id == pa.binary(1).id or str(t) in ("day_time_interval", "month_day_nano_interval")


def value_type(t):
    """The type of the values, without extensions, dictionaries and runs."""
    if isinstance(t, pa.BaseExtensionType):
        return value_type(t.storage_type)
    return value_type(t.value_type) if T.is_dictionary(t) or T.is_run_end_encoded(t) else t


def _integers(array, buffer, width, count, signed=True):
    data = array.buffers()[buffer].to_pybytes()[array.offset * width :]
    return [
        int.from_bytes(data[i * width : (i + 1) * width], "little", signed=signed)
        for i in range(count)
    ]


def values_of(array):
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in values_of(chunk)]
    t, count = array.type, len(array)
    if count == 0:
        return []
    if isinstance(t, pa.BaseExtensionType):
        return values_of(array.storage)
    if T.is_dictionary(t):
        entries = values_of(array.dictionary)
        return [None if i is None else entries[i] for i in array.indices.to_pylist()]
    if T.is_run_end_encoded(t):
        ends, entries = array.run_ends.to_pylist(), values_of(array.values)
        return [entries[bisect.bisect_right(ends, array.offset + i)] for i in range(count)]
    if T.is_union(t):
        fields = [values_of(array.field(i)) for i in range(t.num_fields)]
        choices = [t.type_codes.index(code) for code in _integers(array, 1, 1, count)]
        places = _integers(array, 2, 4, count) if t.mode == "dense" else range(count)
        return [
            (choice, fields[choice][place]) for choice, place in zip(choices, places, strict=True)
        ]
    if T.is_null(t) or T.is_boolean(t):
        return array.to_pylist()
    if is_bytes_like(t):
        return [None if s.as_buffer() is None else s.as_buffer().to_pybytes() for s in array]
    is_valid = array.is_valid().to_pylist()
    return [value if valid else None for value, valid in zip(_slots(array), is_valid, strict=True)]


def _slots(array):
    t, count = array.type, len(array)
    if T.is_struct(t):
        fields = [values_of(array.field(i)) for i in range(t.num_fields)]
        return [tuple(field[i] for field in fields) for i in range(count)]
    if T.is_fixed_size_list(t):
        items = values_of(array.values.slice(array.offset * t.list_size, count * t.list_size))
        return [items[i * t.list_size : (i + 1) * t.list_size] for i in range(count)]
    if is_list_like(t) or T.is_map(t):
        items, starts = values_of(array.values), array.offsets.to_pylist()
        sizes = getattr(array, "sizes", None)
        stops = (
            starts[1:]
            if sizes is None
            else [a + b for a, b in zip(starts, sizes.to_pylist(), strict=True)]
        )
        return [items[start:stop] for start, stop in zip(starts, stops, strict=False)]
    width = t.bit_width // 8
    signed = not (T.is_unsigned_integer(t) or T.is_floating(t) or is_opaque(t))
    numbers = _integers(array, 1, width, count, signed) if width else [0] * count
    return [number.to_bytes(width, "little") for number in numbers] if is_opaque(t) else numbers


def rows_of(data):
    columns = [values_of(column) for column in data.columns]
    return [tuple(column[i] for column in columns) for i in range(data.num_rows)]


def assert_same(actual, expected):
    """The same types, metadata and bits, in valid arrays."""
    actual.validate(full=True)
    assert actual.schema.equals(expected.schema, check_metadata=True)
    assert rows_of(actual) == rows_of(expected)

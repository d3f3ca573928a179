"""Thrift's compact protocol, without a schema, so that fields we do not know survive a rewrite."""

from typing import Any

from spill.formats.varints import read_number, write_number

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
_FIXED_SIZES = {BYTE: 1, DOUBLE: 8, UUID: 16}
MAX_DEPTH = 32


class Struct(dict[int, Any]):
    """Values by field number. A list is its items' wire type and its items."""

    def __init__(self) -> None:
        self.wire_types: dict[int, int] = {}

    @classmethod
    def of(cls, *fields: tuple[int, int, Any]) -> "Struct":
        """From each field's number, wire type and value. A value of None is left out."""
        struct = cls()
        for number, wire_type, value in fields:
            if value is not None:
                struct[number], struct.wire_types[number] = value, wire_type
        return struct

    def changed(self, values: dict[int, Any]) -> "Struct":
        """A copy with other values for some of its fields. None removes one."""
        return self.of(*((n, self.wire_types[n], values.get(n, v)) for n, v in self.items()))

    def only(self, *numbers: int) -> "Struct":
        return self.changed(dict.fromkeys(self.keys() - numbers))

    def merged(self, other: "Struct") -> "Struct":
        """With the other's fields too."""
        fields = {n: (n, each.wire_types[n], each[n]) for each in (self, other) for n in each}
        return self.of(*map(fields.__getitem__, sorted(fields)))

    def to_bytes(self) -> bytes:
        _write_struct(written := bytearray(), self)
        return bytes(written)


def read_struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[Struct, int]:
    """Raises IndexError if the data ends too soon, and ValueError if it is not Thrift."""
    if depth > MAX_DEPTH:
        raise ValueError("its metadata is nested too deeply")
    struct, number = Struct(), 0
    while header := data[at]:
        at, wire_type = at + 1, header & 15
        if header >> 4:
            number += header >> 4
        else:
            number, at = read_value(data, at, I16, depth)
        struct.wire_types[number] = wire_type
        if wire_type in (TRUE, FALSE):
            struct[number] = wire_type == TRUE
        else:
            struct[number], at = read_value(data, at, wire_type, depth)
    return struct, at + 1


def read_list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items, their wire type, and where they start."""
    count, start = (data[at] >> 4, at + 1) if data[at] >> 4 < 15 else read_number(data, at + 1)
    return count, data[at] & 15, start


def read_value(data: bytes, at: int, wire_type: int, depth: int = 0) -> tuple[Any, int]:
    if I16 <= wire_type <= I64:
        value, at = read_number(data, at)
        return value >> 1 ^ -(value & 1), at
    if wire_type == STRUCT:
        return read_struct(data, at, depth + 1)
    if wire_type in (LIST, SET) and depth <= MAX_DEPTH:
        count, item_type, at = read_list_header(data, at)
        items = []
        for _ in range(count):
            item, at = read_value(data, at, max(item_type, BYTE), depth + 1)
            items.append(item)
        return (item_type, items), at
    if wire_type == BINARY:
        size, at = read_number(data, at)
    elif (size := _FIXED_SIZES.get(wire_type, 0)) == 0:
        raise ValueError(f"its metadata has the unknown type {wire_type}")
    if at + size > len(data):
        raise IndexError
    return data[at : at + size], at + size


def _write_struct(out: bytearray, struct: Struct) -> None:
    previous = 0
    for number, value in struct.items():
        wire_type = struct.wire_types[number]
        if 0 < number - previous < 16:
            out.append((number - previous) << 4 | wire_type)
        else:
            out.append(wire_type)
            write_value(out, number, I16)
        if wire_type not in (TRUE, FALSE):
            write_value(out, value, wire_type)
        previous = number
    out.append(0)


def write_value(out: bytearray, value: Any, wire_type: int) -> None:
    """A struct may also be given as the bytes that it was already written to."""
    if I16 <= wire_type <= I64:
        write_number(out, value << 1 ^ value >> 63)
    elif isinstance(value, Struct):
        _write_struct(out, value)
    elif wire_type in (LIST, SET):
        item_type, items = value
        out.append(min(len(items), 15) << 4 | item_type)
        if len(items) >= 15:
            write_number(out, len(items))
        for item in items:
            write_value(out, item, item_type)
    else:
        if wire_type == BINARY:
            write_number(out, len(value))
        out += value

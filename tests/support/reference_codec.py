"""Lazy rows in plain Python, following docs/formats.md, over the values of `support.values`."""

import io
import itertools

import pyarrow as pa

from support.values import is_bytes_like, is_list_like, is_opaque, value_type

T = pa.types
QUIET_NAN = {2: 0x7E00, 4: 0x7FC00000, 8: 0x7FF8000000000000}
PLAIN, RLE, RAW = b"\0", b"\1", b"\2"


def _types(t):
    return [t.field(i).type for i in range(t.num_fields)]


def _is_wide_decimal(t):
    return T.is_decimal(t) and t.byte_width > 8


def _is_signed(t):
    return not (T.is_unsigned_integer(t) or T.is_floating(t))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def length(number):
    return varint(number) if number else b"\x80\0"


def encode_row(schema, row):
    return b"".join(map(encode, schema.types, row))


def encode(t, value):
    t = value_type(t)
    if T.is_floating(t):
        nan, width = QUIET_NAN[t.byte_width], t.byte_width
        if value in (nan, nan + 1):
            return (nan + 1).to_bytes(width, "big") + bytes([value - nan])
        return (nan if value is None else value).to_bytes(width, "big")
    if value is None:
        return b"\0"
    if T.is_boolean(t):
        return bytes([1 + value])
    if is_bytes_like(t):
        return length(len(value)) + value
    if is_opaque(t):
        return b"\1" + value
    if T.is_struct(t):
        return b"\1" + b"".join(map(encode, _types(t), value))
    if T.is_union(t):
        fields = [value[1] if i == value[0] else None for i in range(t.num_fields)]
        return b"\1" + encode(pa.int8(), value[0]) + b"".join(map(encode, _types(t), fields))
    if T.is_map(t):
        return _encode_array(t.key_type, [k for k, _ in value]) + _encode_array(
            t.item_type, [v for _, v in value]
        )
    if is_list_like(t):
        return _encode_array(t.value_type, value)
    if _is_wide_decimal(t):
        size = (~value if value < 0 else value).bit_length() // 8 + 1
        return bytes([size]) + value.to_bytes(size, "little", signed=True)
    return varint(1 + ((2 * value if value >= 0 else -2 * value - 1) if _is_signed(t) else value))


def _encode_array(t, items):
    t = value_type(t)
    if not items:
        return length(0)
    choices = [PLAIN + b"".join(encode(t, item) for item in items)]
    if not T.is_nested(t) and not is_bytes_like(t):
        runs = (varint(len(list(run))) + encode(t, item) for item, run in itertools.groupby(items))
        choices.append(RLE + b"".join(runs))
        if None not in items and not T.is_boolean(t):
            raw = (
                i if is_opaque(t) else i.to_bytes(t.bit_width // 8, "little", signed=_is_signed(t))
                for i in items
            )
            choices.insert(0, RAW + b"".join(raw))
    return length(len(items)) + min(choices, key=len)


def decode_row(schema, data):
    stream = io.BytesIO(data)
    row = tuple(decode(t, stream) for t in schema.types)
    assert stream.read() == b""
    return row


def _read_varint(stream):
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte & 127 | _read_varint(stream) << 7


def decode(t, stream):
    t = value_type(t)
    if T.is_floating(t):
        bits, nan = int.from_bytes(stream.read(t.byte_width), "big"), QUIET_NAN[t.byte_width]
        return None if bits == nan else nan + stream.read(1)[0] if bits == nan + 1 else bits
    if stream.read(1) == b"\0":
        return None
    stream.seek(-1, io.SEEK_CUR)
    if T.is_map(t):
        return list(
            zip(_decode_array(t.key_type, stream), _decode_array(t.item_type, stream), strict=True)
        )
    if is_list_like(t):
        return _decode_array(t.value_type, stream)
    first = _read_varint(stream)
    if T.is_boolean(t):
        return first == 2
    if is_bytes_like(t) or is_opaque(t):
        return stream.read(t.bit_width // 8 if is_opaque(t) else first)
    if T.is_struct(t):
        return tuple(decode(each, stream) for each in _types(t))
    if T.is_union(t):
        choice = decode(pa.int8(), stream)
        return choice, [decode(each, stream) for each in _types(t)][choice]
    if _is_wide_decimal(t):
        return int.from_bytes(stream.read(first), "little", signed=True)
    return ((first - 1) >> 1) ^ -((first - 1) & 1) if _is_signed(t) else first - 1


def _decode_array(t, stream):
    t, count, items = value_type(t), _read_varint(stream), []
    encoding = stream.read(1) if count else None
    while len(items) < count:
        if encoding == RAW:
            raw = stream.read(t.bit_width // 8)
            items.append(
                raw if is_opaque(t) else int.from_bytes(raw, "little", signed=_is_signed(t))
            )
        else:
            run = _read_varint(stream) if encoding == RLE else 1
            items += [decode(t, stream)] * run
    return items

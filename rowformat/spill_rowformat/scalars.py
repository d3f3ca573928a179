"""Values without children. Each family has its encoder beside its decoder.

                NULL                a value
    bool        00                  01 or 02
    integer     00                  varint(zigzag(v) + 1), or varint(v + 1) if unsigned
    float       the quiet NaN       big-endian bits; see `_encode_float`
    decimal     00                  n, then its n lowest bytes, little-endian
    fixed       00                  01, then its bytes
    binary      00                  length, then its bytes

Reading takes two passes. `skip_primitive` and `count_binary` check that a value lies inside the
buffer. The decoders rely on that, check the value itself, and append it at `node.length`.
"""

from spill_kernels import Address, helper, inline
from spill_kernels.intrinsics import (
    byte_swap,
    fill_bytes,
    leading_zeros,
    load8,
    load64,
    shift_right,
    store8,
    store64,
)
from spill_kernels.raw import (
    clear_bits,
    copy_padded,
    get_bit,
    load_unsigned,
    peek,
    put_bit,
    sign_extend,
    store_offset,
)
from spill_rowformat.type_tree import Kind, TypeNode, is_null, item_range
from spill_rowformat.varint import (
    FULL,
    MALFORMED,
    NULL_LENGTH,
    TRUNCATED,
    read_length,
    read_shifted,
    skip_varint,
    unzigzag,
    write_length,
    write_null,
    write_shifted,
    zigzag,
)


@inline
def is_integer(node: TypeNode) -> bool:
    return Kind.SIGNED <= node.kind <= Kind.UNSIGNED


@inline
def append_nulls(node: TypeNode, count: int) -> None:
    """Append nulls to a primitive array. Their slots are zeroed, so that no stale bytes leak."""
    clear_bits(node.validity, node.length, count)
    fill_bytes(node.values + node.length * node.width, 0, count * node.width)
    node.null_count += count
    node.length += count


@inline
def mark_null(node: TypeNode, index: int) -> None:
    put_bit(node.validity, index, 0)
    node.null_count += 1


@inline
def encode_integer(out: Address, source: Address, width: int, signed: bool) -> Address:
    value = load_unsigned(source, width)
    return write_shifted(out, zigzag(sign_extend(value, width)) if signed else value)


@inline
def decode_integer(at: Address, end: Address, width: int, signed: bool) -> tuple[int, Address]:
    value, at = read_shifted(at, end)
    if shift_right(value, 8 * width - 1) > 1:
        at = MALFORMED
    return unzigzag(value) if signed else value, at


@inline
def quiet_nan(width: int) -> int:
    return 0x7FF8000000000000 if width == 8 else 0x7FC00000 if width == 4 else 0x7E00


@inline
def _swapped(bits: int, width: int) -> int:
    return shift_right(byte_swap(bits), 64 - 8 * width)


@inline
def _encode_float(out: Address, bits: int, width: int) -> Address:
    """The quiet NaN means NULL. It and the next pattern are written as the next, then 0 or 1."""
    if bits & ~1 != quiet_nan(width):
        store64(out, _swapped(bits, width))
        return out + width
    store64(out, _swapped(bits | 1, width))
    store8(out + width, bits & 1)
    return out + width + 1


@inline
def _skip_float(at: Address, end: Address, width: int) -> Address:
    if at + width > end:
        return TRUNCATED
    if load_unsigned(at, width) != _swapped(quiet_nan(width) | 1, width):
        return at + width
    return at + width + 1 if at + width < end else TRUNCATED


@inline
def _decode_float(node: TypeNode, at: Address) -> Address:
    width, index = node.width, node.length
    bits = _swapped(load_unsigned(at, width), width)
    at += width
    if bits == quiet_nan(width):
        mark_null(node, index)
        bits = 0
    elif bits == quiet_nan(width) | 1:
        if load8(at) > 1:
            return MALFORMED
        bits = quiet_nan(width) | load8(at)
        at += 1
    store64(node.values + index * width, bits)
    node.length = index + 1
    return at


@inline
def _sign_byte(byte: int) -> int:
    return 0xFF if byte & 0x80 else 0


@inline
def _decimal_size(source: Address, width: int) -> int:
    """The fewest bytes that hold it."""
    top = source + width - 8
    while top > source and load64(top) == load64(top - 8) >> 63:
        top -= 8
    word = load64(top)
    return top - source + 9 - ((leading_zeros(word ^ word >> 63) + 7) >> 3)


@helper
def _encode_tagged(node: TypeNode, index: int, out: Address, limit: Address) -> Address:
    """BOOL, DECIMAL and FIXED: a first byte, and for the last two the bytes that it announces."""
    if node.kind == Kind.BOOL:
        store8(out, 1 + get_bit(node.values, node.bit_offset + index))
        return out + 1
    source = node.values + index * node.width
    size = _decimal_size(source, node.width) if node.kind == Kind.DECIMAL else node.width
    if out + size > limit:
        return FULL
    store8(out, size if node.kind == Kind.DECIMAL else 1)
    copy_padded(out + 1, source, size, source + node.width)
    return out + 1 + size


@helper
def _skip_tagged(node: TypeNode, at: Address, end: Address) -> Address:
    if at >= end:
        return TRUNCATED
    tag = load8(at)
    if node.kind == Kind.DECIMAL:
        largest_tag, size = node.width, tag
    elif node.kind == Kind.FIXED:
        largest_tag, size = 1, tag * node.width
    else:
        largest_tag, size = 2 if node.kind == Kind.BOOL else 0, 0
    if tag > largest_tag:
        return MALFORMED
    return at + 1 + size if at + size < end else TRUNCATED


@inline
def _decode_decimal(target: Address, width: int, at: Address, size: int, end: Address) -> Address:
    if size > 1 and load8(at + size - 1) == _sign_byte(load8(at + size - 2)):
        return MALFORMED
    word = 0
    for done in range(0, width, 8):
        left = min(size - done, 8)
        word = sign_extend(peek(at + done, end), left) if left > 0 else word >> 63
        store64(target + done, word)
    return at + size


@helper
def _decode_tagged(node: TypeNode, at: Address, end: Address) -> Address:
    tag, index = load8(at), node.length
    if tag == 0:
        append_nulls(node, 1)
        return at + 1
    node.length = index + 1
    if node.kind == Kind.BOOL:
        put_bit(node.values, index, tag - 1)
        return at + 1
    target = node.values + index * node.width
    if node.kind == Kind.DECIMAL:
        return _decode_decimal(target, node.width, at + 1, tag, end)
    copy_padded(target, at + 1, node.width, end)
    return at + 1 + node.width


@inline
def encode_primitive(node: TypeNode, index: int, out: Address, limit: Address) -> Address:
    if out > limit:
        return FULL
    width = node.width
    if is_null(node, index):
        if node.kind != Kind.FLOAT:
            return write_null(out)
        store64(out, _swapped(quiet_nan(width), width))
        return out + width
    if is_integer(node):
        return encode_integer(out, node.values + index * width, width, node.kind == Kind.SIGNED)
    if node.kind == Kind.FLOAT:
        return _encode_float(out, load_unsigned(node.values + index * width, width), width)
    return _encode_tagged(node, index, out, limit)


@inline
def skip_primitive(node: TypeNode, at: Address, end: Address) -> Address:
    if is_integer(node):
        return skip_varint(at, end)
    if node.kind == Kind.FLOAT:
        return _skip_float(at, end, node.width)
    return _skip_tagged(node, at, end)


@inline
def decode_primitive(node: TypeNode, at: Address, end: Address) -> Address:
    if node.kind == Kind.FLOAT:
        return _decode_float(node, at)
    if not is_integer(node):
        return _decode_tagged(node, at, end)
    width, index = node.width, node.length
    if load8(at) == 0:
        mark_null(node, index)
        value, at = 0, at + 1
    else:
        value, at = decode_integer(at, end, width, node.kind == Kind.SIGNED)
    store64(node.values + index * width, value)
    node.length = index + 1
    return at


@inline
def encode_binary(node: TypeNode, index: int, out: Address, limit: Address) -> Address:
    if is_null(node, index):
        return write_null(out) if out <= limit else FULL
    start, stop = item_range(node, index, index + 1)
    size = stop - start
    if out + size > limit:
        return FULL
    out = write_length(out, size)
    copy_padded(out, node.data + start, size, node.data + node.data_length)
    return out + size


@inline
def count_binary(node: TypeNode, at: Address, end: Address) -> Address:
    size, at = read_length(at, end)
    if at < 0 or size == NULL_LENGTH:
        return at
    node.data_length += size
    return at + size if size <= end - at else TRUNCATED


@inline
def decode_binary(node: TypeNode, at: Address, end: Address) -> Address:
    size, at = read_length(at, end)
    index, start = node.length, node.data_length
    if size == NULL_LENGTH:
        mark_null(node, index)
        size = 0
    copy_padded(node.data + start, at, size, end)
    store_offset(node.values, node.width, index + 1, start + size)
    node.length, node.data_length = index + 1, start + size
    return at + size

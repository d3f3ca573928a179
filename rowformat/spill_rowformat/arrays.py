"""Arrays of primitives, from their encoding byte on. The shortest of three encodings is written.

    00 PLAIN   the items, one after another          [10, NULL, -5]    00  15 00 0A
    01 RLE     pairs of a run length and an item     [NULL × 50, 99]   01  32 00  01 C7 01
    02 RAW     Arrow's own bytes, if none is NULL    [1.0, 2.0] (f32)  02  00 00 80 3F  00 00 00 40

A tie goes to RAW, then to PLAIN.
"""

from spill_kernels import Address, helper, inline
from spill_kernels.intrinsics import (
    compare_bytes,
    copy_bytes,
    count_ones,
    equal_bytes,
    load8,
    shift_right,
    store8,
    trailing_zeros,
)
from spill_kernels.raw import (
    LOW_BIT_OF_EACH_BYTE,
    count_set_bits,
    get_bit,
    load_unsigned,
    low_bits,
    peek_bits,
    put_bit,
)
from spill_rowformat.scalars import (
    append_nulls,
    decode_primitive,
    encode_integer,
    encode_primitive,
    is_integer,
    skip_primitive,
)
from spill_rowformat.type_tree import Kind, TypeNode, is_null
from spill_rowformat.varint import (
    FULL,
    MALFORMED,
    TRUNCATED,
    read_length,
    read_window,
    skip_varints,
    write_varint,
)

PLAIN, RLE, RAW = 0, 1, 2


@inline
def _has_nulls(node: TypeNode, start: int, stop: int) -> bool:
    if node.validity == 0:
        return node.kind == Kind.NULL
    first = node.bit_offset + start
    return count_set_bits(node.validity, first, first + stop - start) < stop - start


@inline
def _same_value(node: TypeNode, left: int, right: int) -> bool:
    if node.kind == Kind.BOOL:
        bits, first = node.values, node.bit_offset
        return get_bit(bits, first + left) == get_bit(bits, first + right)
    width = node.width
    one, other = node.values + left * width, node.values + right * width
    if node.kind <= Kind.FLOAT:
        return load_unsigned(one, width) == load_unsigned(other, width)
    return compare_bytes(one, other, width) == 0


@inline
def _count_repeats(node: TypeNode, start: int, count: int) -> int:
    """How many items equal the one before them. For widths of 1, 2, 4 and 8."""
    width, repeats = node.width, 0
    at, end = node.values + start * width, node.values + node.length * width
    stop = at + (count - 1) * width
    item_starts = 0x01 if width == 8 else 0x11 if width == 4 else 0x55 if width == 2 else 0xFF
    while at < stop and at + width + 64 <= end:
        equal = equal_bytes(at, at + width) & low_bits(stop - at)
        equal &= shift_right(equal, width >> 3 << 2)
        equal &= shift_right(equal, min(width >> 2 << 1, 2))
        equal &= shift_right(equal, min(width >> 1, 1))
        repeats += count_ones(equal & item_starts * LOW_BIT_OF_EACH_BYTE)
        at += 64
    while at < stop:
        repeats += load_unsigned(at, width) == load_unsigned(at + width, width)
        at += width
    return repeats


@inline
def _runs_may_pay(node: TypeNode, start: int, count: int) -> bool:
    """For items without nulls: False only if RLE is certain not to be the shortest."""
    if not Kind.SIGNED <= node.kind <= Kind.FLOAT:
        return True
    repeats = _count_repeats(node, start, count)
    # A repeat saves at most one item, and each run costs at least one byte more.
    return repeats * (node.width + 2) > count - repeats


@inline
def _run_end(node: TypeNode, start: int, stop: int) -> int:
    if node.kind == Kind.NULL:
        return stop
    index = start + 1
    if not is_null(node, start):
        for later in range(index, stop):
            if is_null(node, later) or not _same_value(node, start, later):
                return later
        return stop
    while index < stop:
        valid = peek_bits(node.validity, node.bit_offset + index, node.bit_offset + stop)
        if valid != 0:
            return index + trailing_zeros(valid)
        index += 56
    return stop


@helper
def _encode_runs(
    node: TypeNode, start: int, stop: int, out: Address, limit: Address
) -> tuple[Address, int]:
    """Write RLE. Also returns the size that PLAIN would have."""
    plain_size = 0
    while start < stop:
        run = _run_end(node, start, stop) - start
        item = write_varint(out, run)
        out = encode_primitive(node, start, item, limit)
        if out == FULL:
            break
        plain_size += run * (out - item)
        start += run
    return out, plain_size


@inline
def _encode_integers(
    values: Address, count: int, width: int, signed: bool, out: Address, limit: Address
) -> Address:
    for index in range(count):
        if out > limit:
            return FULL
        out = encode_integer(out, values + index * width, width, signed)
    return out


@inline
def _encode_plain(
    node: TypeNode, start: int, stop: int, has_nulls: bool, out: Address, limit: Address
) -> Address:
    if is_integer(node) and not has_nulls:
        values, count = node.values + start * node.width, stop - start
        if node.kind == Kind.SIGNED and node.width == 4:
            return _encode_integers(values, count, 4, True, out, limit)
        if node.kind == Kind.SIGNED and node.width == 8:
            return _encode_integers(values, count, 8, True, out, limit)
        return _encode_integers(values, count, node.width, node.kind == Kind.SIGNED, out, limit)
    for index in range(start, stop):
        out = encode_primitive(node, index, out, limit)
        if out == FULL:
            break
    return out


@inline
def encode_primitives(
    node: TypeNode, start: int, stop: int, out: Address, limit: Address
) -> Address:
    """Each encoding is written over the one before, until one is known to be the shortest."""
    body = out + 1
    has_nulls = _has_nulls(node, start, stop)
    may_be_raw = not has_nulls and node.kind != Kind.BOOL
    raw_size = (stop - start) * node.width

    if has_nulls or _runs_may_pay(node, start, stop - start):
        end, plain_size = _encode_runs(node, start, stop, body, limit)
        if end == FULL or end - body < (min(plain_size, raw_size) if may_be_raw else plain_size):
            store8(out, RLE)
            return end

    plain_may_shrink = node.kind == Kind.DECIMAL or (is_integer(node) and node.width > 1)
    if plain_may_shrink or not may_be_raw:
        end = _encode_plain(node, start, stop, has_nulls, body, limit)
        if end == FULL or not may_be_raw or end - body < raw_size:
            store8(out, PLAIN)
            return end

    if body + raw_size > limit:
        return FULL
    store8(out, RAW)
    copy_bytes(body, node.values + start * node.width, raw_size)
    return body + raw_size


@inline
def skip_primitives(node: TypeNode, count: int, at: Address, end: Address) -> Address:
    encoding = load8(at)
    at += 1
    if encoding == PLAIN and is_integer(node):
        return skip_varints(at, end, count)
    if encoding == RAW and node.kind > Kind.BOOL:
        return at + count * node.width if count * node.width <= end - at else TRUNCATED
    if encoding > RLE:
        return MALFORMED
    while count > 0 and at > 0:
        run = 1
        if encoding == RLE:
            run, at = read_length(at, end)
            if at < 0:
                break
            if not 0 < run <= count:
                return MALFORMED
        at = skip_primitive(node, at, end)
        count -= run
    return at


@inline
def _decode_integers(node: TypeNode, count: int, at: Address, end: Address) -> tuple[int, Address]:
    """Decode as many as the fast path takes. Returns how many are left, and where they start."""
    while count > 0 and at + 72 <= end:
        out = node.values + node.length * node.width
        if node.kind == Kind.SIGNED:
            taken, size = read_window(at, count, out, node.width, True)
        else:
            taken, size = read_window(at, count, out, node.width, False)
        if taken == 0:
            break
        node.length += taken
        count, at = count - taken, at + size
    return count, at


@inline
def _repeat_last(node: TypeNode, count: int) -> None:
    last, width = node.length - 1, node.width
    if is_null(node, last):
        append_nulls(node, count)
        return
    node.length += count
    if node.kind == Kind.BOOL:
        for index in range(count):
            put_bit(node.values, last + 1 + index, get_bit(node.values, last))
        return
    first, filled, size = node.values + last * width, width, (count + 1) * width
    while filled < size:
        copy_bytes(first + filled, first, min(filled, size - filled))
        filled *= 2


@inline
def decode_primitives(node: TypeNode, count: int, at: Address, end: Address) -> Address:
    encoding = load8(at)
    at += 1
    if encoding == PLAIN and is_integer(node):
        count, at = _decode_integers(node, count, at, end)
    if encoding == RAW:
        copy_bytes(node.values + node.length * node.width, at, count * node.width)
        node.length += count
        return at + count * node.width
    while count > 0 and at > 0:
        run = 1
        if encoding == RLE:
            run, at = read_length(at, end)
        at = decode_primitive(node, at, end)
        if run > 1 and at > 0:
            _repeat_last(node, run - 1)
        count -= run
    return at

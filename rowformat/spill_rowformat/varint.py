"""Varints: seven bits a byte, lowest first, with the high bit set on all bytes but the last.

    300 = 0b10_0101100   ->   1_0101100  0_0000010   =   AC 02

A value of up to 56 bits is spread over, or gathered from, one 64-bit word without a loop.
"""

from spill_kernels import Address, inline
from spill_kernels.intrinsics import (
    bytes_below,
    count_ones,
    leading_zeros,
    load8,
    load64,
    pdep,
    pext,
    shift_right,
    store8,
    store16,
    store64,
    trailing_zeros,
    uses_pdep,
    wrapping_add,
)
from spill_kernels.raw import HIGH_BIT_OF_EACH_BYTE, below, low_bits, peek

_MORE = HIGH_BIT_OF_EACH_BYTE
_WORD_LIMIT = 1 << 56

# Readers return the next address, or one of these.
TRUNCATED = -1
MALFORMED = -2
# Writers return the next address, or this.
FULL = -1

NULL_LENGTH = -1


@inline
def zigzag(value: int) -> int:
    return (value << 1) ^ (value >> 63)


@inline
def unzigzag(value: int) -> int:
    return shift_right(value, 1) ^ -(value & 1)


@inline
def _spread(value: int) -> int:
    if uses_pdep():
        return pdep(value, ~_MORE)
    value = (value & 0x000000000FFFFFFF) | (value & 0x00FFFFFFF0000000) << 4
    value = (value & 0x00003FFF00003FFF) | (value & 0x0FFFC0000FFFC000) << 2
    return (value & 0x007F007F007F007F) | (value & 0x3F803F803F803F80) << 1


@inline
def _gather(word: int) -> int:
    if uses_pdep():
        return pext(word, ~_MORE)
    word = (word & 0x007F007F007F007F) | (word & 0x7F007F007F007F00) >> 1
    word = (word & 0x00003FFF00003FFF) | (word & 0x3FFF00003FFF0000) >> 2
    return (word & 0x000000000FFFFFFF) | (word & 0x0FFFFFFF00000000) >> 4


@inline
def write_varint(out: Address, value: int) -> Address:
    """Write a value below 2**56."""
    extra_bytes = ((63 - leading_zeros(value | 1)) * 37) >> 8  # Divides by 7, up to 63.
    store64(out, _spread(value) | _MORE & ~(-1 << 8 * extra_bytes))
    return out + extra_bytes + 1


@inline
def write_shifted(out: Address, value: int) -> Address:
    """Write an unsigned 64-bit value plus one, which keeps 0 free for NULL."""
    if below(value, _WORD_LIMIT - 1):
        return write_varint(out, value + 1)
    shifted = wrapping_add(value, 1)
    high = shift_right(shifted, 56) if shifted != 0 else 256
    store64(out, _spread(shifted & (_WORD_LIMIT - 1)) | _MORE)
    store16(out + 8, high & 0xFF | (0x80 if high >> 7 else 0) | high >> 7 << 8)
    return out + (10 if high >> 7 else 9)


@inline
def read_shifted(at: Address, end: Address) -> tuple[int, Address]:
    """Read a value that is not NULL, from a varint already known to stop before `end`."""
    word = peek(at, end)
    stops = ~word & _MORE
    if stops != 0:
        last_byte = trailing_zeros(stops) >> 3
        word &= stops ^ wrapping_add(stops, -1)
        is_overlong = shift_right(word, 8 * last_byte) == 0
        return _gather(word) - 1, MALFORMED if is_overlong else at + last_byte + 1

    low, high, size = _gather(word), load8(at + 8), 9
    last = high
    if high & 0x80:
        last, size = load8(at + 9), 10
        high = high & 0x7F | last << 7
    if last == 0 or high > 256 or (high == 256 and low != 0):
        return 0, MALFORMED
    return wrapping_add(low | high << 56, -1), at + size


@inline
def read_window(at: Address, count: int, out: Address, width: int, signed: bool) -> tuple[int, int]:
    """Decode up to `count` shifted values from the next 64 bytes, reading up to 72.

    One vector comparison finds every varint's last byte, so no value waits for the one before it.
    Returns the values and bytes taken, or zeros if any is NULL, long or malformed.
    """
    stops = bytes_below(at, 0x80)
    long_runs = ~stops & shift_right(~stops, 1)
    long_runs &= shift_right(long_runs, 2)
    unusual = long_runs & shift_right(long_runs, 4) | bytes_below(at, 1)
    count, used, all_bits = min(count, count_ones(stops)), 0, 0
    for index in range(count):
        last = trailing_zeros(stops)
        stops &= wrapping_add(stops, -1)
        value = _gather(load64(at + used) & ~(-256 << (8 * (last - used) & 63))) - 1
        store64(out + index * width, unzigzag(value) if signed else value)
        all_bits |= value
        used = last + 1
    if unusual & low_bits(used) or shift_right(all_bits, 8 * width - 1) > 1:
        return 0, 0
    return count, used


@inline
def skip_varints(at: Address, end: Address, count: int) -> Address:
    """Pass over varints by counting their last bytes."""
    while at + 64 <= end:
        stops = bytes_below(at, 0x80)
        found = count_ones(stops)
        if found >= count:
            if uses_pdep():
                return at + trailing_zeros(pdep(1 << (count - 1), stops)) + 1
            for _ in range(count - 1):
                stops &= wrapping_add(stops, -1)
            return at + trailing_zeros(stops) + 1
        count -= found
        at += 64
    while count > 0:
        if at >= end:
            return TRUNCATED
        count -= load8(at) < 0x80
        at += 1
    return at


@inline
def skip_varint(at: Address, end: Address) -> Address:
    if at + 8 <= end and ~load64(at) & _MORE:
        return at + (trailing_zeros(~load64(at) & _MORE) >> 3) + 1
    return skip_varints(at, end, 1)


@inline
def write_length(out: Address, length: int) -> Address:
    """Lengths are not shifted, and 00 is NULL, so zero takes the only overlong form: 80 00."""
    if length >= 0x80:
        return write_varint(out, length)
    store16(out, length if length else 0x80)
    return out + (1 if length else 2)


@inline
def write_null(out: Address) -> Address:
    store8(out, 0)
    return out + 1


@inline
def read_length(at: Address, end: Address) -> tuple[int, Address]:
    """Read a length of up to 56 bits, or NULL_LENGTH."""
    if at >= end:
        return 0, TRUNCATED
    first = load8(at)
    if first < 0x80:
        return first if first else NULL_LENGTH, at + 1
    word = peek(at, end)
    stops = ~word & _MORE
    last_byte = trailing_zeros(stops) >> 3
    if stops == 0:
        return 0, MALFORMED
    if at + last_byte >= end:
        return 0, TRUNCATED
    word &= stops ^ wrapping_add(stops, -1)
    if shift_right(word, 8 * last_byte) == 0 and word != 0x80:
        return 0, MALFORMED
    return _gather(word), at + last_byte + 1

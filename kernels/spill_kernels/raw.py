"""Raw memory: buffers for kernels to fill, and the small reads and writes that they share."""

import ctypes

import numpy as np
import pyarrow as pa

from spill_kernels import Address, inline
from spill_kernels.intrinsics import (
    copy_bytes,
    count_ones,
    fill_bytes,
    load8,
    load16,
    load32,
    load64,
    shift_right,
    store8,
    store32,
    store64,
)

# Kernels write whole words even for one byte, so every buffer they fill has this much to spare.
# They read past the end only of such buffers: other input may end at the edge of a page.
PADDING = 64
_SMALL_BYTES = 1 << 21
SIGN_BIT = -(2**63)
LOW_BIT_OF_EACH_BYTE = 0x0101010101010101
HIGH_BIT_OF_EACH_BYTE = ~0x7F7F7F7F7F7F7F7F

# The C library's heap, which numpy uses too. One heap lets memory freed by one stage serve the
# next, and it is the only one of Arrow's pools that any thread can hand back to the system.
POOL = pa.system_memory_pool()

# These keep the GIL. Up to this size, they take less time than handing it over.
_BRIEF_BYTES = 1 << 18
_BRIEF_CALL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t)
_brief_memmove = ctypes.cast(ctypes.memmove, _BRIEF_CALL)
_brief_memset = ctypes.cast(ctypes.memset, _BRIEF_CALL)


def allocate(size: int) -> pa.Buffer:
    """An uninitialised, aligned buffer with PADDING behind it."""
    if size < _SMALL_BYTES:  # Arrow's allocator lets go of the GIL, which costs more than it does.
        return pa.py_buffer(np.empty(size + PADDING, np.uint8)[:size])
    buffer = pa.allocate_buffer(size + PADDING, POOL, resizable=True)
    buffer.resize(size)  # A slice could not be written to.
    return buffer


def moved(buffer: pa.Buffer, used_bytes: int, new_size: int) -> pa.Buffer:
    """The start of a buffer, in a new one."""
    target = allocate(new_size)
    move = _brief_memmove if used_bytes < _BRIEF_BYTES else ctypes.memmove
    move(target.address, buffer.address, used_bytes)
    return target


def fill(address: Address, byte: int, size: int) -> Address:
    (_brief_memset if size < _BRIEF_BYTES else ctypes.memset)(address, byte, size)
    return address


@inline
def below(left: int, right: int) -> bool:
    """Unsigned `<`."""
    return (left ^ SIGN_BIT) < (right ^ SIGN_BIT)


@inline
def low_bits(count: int) -> int:
    return ~(-1 << count) if count < 64 else -1


@inline
def zero_bytes(word: int) -> int:
    """The high bit of each."""
    nonzero = ((word & ~HIGH_BIT_OF_EACH_BYTE) + LOW_BIT_OF_EACH_BYTE * 0x7F) | word
    return ~nonzero & HIGH_BIT_OF_EACH_BYTE


@inline
def has_zero_byte(word: int) -> bool:
    return zero_bytes(word) != 0


@inline
def peek(at: Address, end: Address) -> int:
    """The eight bytes at `at`, with zeros in place of those from `end` on."""
    if at + 8 <= end:
        return load64(at)
    word = 0
    for index in range(end - at):
        word |= load8(at + index) << (8 * index)
    return word


@inline
def load_unsigned(at: Address, width: int) -> int:
    if width == 8:
        return load64(at)
    if width == 4:
        return load32(at)
    return load16(at) if width == 2 else load8(at)


@inline
def sign_extend(value: int, width: int) -> int:
    spare_bits = 64 - 8 * width
    return (value << spare_bits) >> spare_bits


@inline
def load_offset(offsets: Address, width: int, index: int) -> int:
    return load32(offsets + 4 * index) if width == 4 else load64(offsets + 8 * index)


@inline
def store_offset(offsets: Address, width: int, index: int, value: int) -> None:
    if width == 4:
        store32(offsets + 4 * index, value)
    else:
        store64(offsets + 8 * index, value)


@inline
def copy_padded(target: Address, source: Address, size: int, source_end: Address) -> None:
    """Copy to a padded buffer. Short strings take two moves, with no call or branch on size."""
    if size <= 16 and source + 16 <= source_end:
        copy_bytes(target, source, 16)
    else:
        copy_bytes(target, source, size)


@inline
def get_bit(bitmap: Address, index: int) -> int:
    return (load8(bitmap + (index >> 3)) >> (index & 7)) & 1


@inline
def put_bit(bitmap: Address, index: int, bit: int) -> None:
    byte = bitmap + (index >> 3)
    store8(byte, load8(byte) & ~(1 << (index & 7)) | bit << (index & 7))


@inline
def clear_bits(bitmap: Address, start: int, count: int) -> None:
    """Clear a range of a padded bitmap."""
    byte, skipped = bitmap + (start >> 3), start & 7
    if count > 56:
        whole_bytes = ((skipped + count) >> 3) - 1
        store8(byte, load8(byte) & ~(-1 << skipped))
        fill_bytes(byte + 1, 0, whole_bytes)
        byte, skipped, count = byte + 1 + whole_bytes, 0, (skipped + count) & 7
    store64(byte, load64(byte) & ~(~(-1 << count) << skipped))


@inline
def peek_bits(bitmap: Address, start: int, stop: int) -> int:
    """Bits from `start`, up to 56 of them and none from `stop` on."""
    word = shift_right(peek(bitmap + (start >> 3), bitmap + ((stop + 7) >> 3)), start & 7)
    return word & ~(-1 << min(stop - start, 56))


@inline
def count_set_bits(bitmap: Address, start: int, stop: int) -> int:
    total = 0
    while start < stop:
        total += count_ones(peek_bits(bitmap, start, stop))
        start += 56
    return total


@inline
def is_either(value: int, one: int, other: int) -> bool:
    """`in` would loop over a tuple, which numba can do only with Python's help."""
    return (value == one) | (value == other)

"""Decodes the hybrid of runs and packed bits in which Parquet stores levels and indices."""

import pyarrow as pa

from spill.parquet.varints import read_varint
from spill_rowformat.jit import Address, inline, kernel
from spill_rowformat.jit.intrinsics import fill_bytes, load64, shift_right, store32, store64
from spill_rowformat.raw import allocate, low_bits, peek

MAX_WIDTH = 32


def decode_levels(data: pa.Buffer, count: int, highest: int) -> pa.Buffer:
    """A byte for each."""
    out, end = allocate(count), data.address + data.size
    if not _decode(data.address, end, highest.bit_length(), count, 1, out.address):
        raise ValueError("a page's levels are damaged")
    return out


def decode_indices(data: pa.Buffer, count: int) -> pa.Array:
    """They follow a byte that gives their width."""
    out, end = allocate(4 * count), data.address + data.size
    if count:
        width = data[0] if data.size else MAX_WIDTH + 1
        if width > MAX_WIDTH or not _decode(data.address + 1, end, width, count, 4, out.address):
            raise ValueError("a page's indices are damaged")
    return pa.Array.from_buffers(pa.uint32(), count, [None, out])


@inline
def unpacked(at: Address, end: Address, index: int, width: int) -> int:
    bit = index * width
    return shift_right(peek(at + (bit >> 3), end), bit & 7) & low_bits(width)


@inline
def unpack_eight(word: int, bits: int) -> int:
    """From eight values of up to eight bits to a byte for each."""
    four, two = low_bits(4 * bits), low_bits(2 * bits) * 0x0000000100000001
    one = low_bits(bits) * 0x0001000100010001
    word = (word & four) | (shift_right(word, 4 * bits) & four) << 32
    word = (word & two) | (shift_right(word, 2 * bits) & two) << 16
    return (word & one) | (shift_right(word, bits) & one) << 8


@kernel
def _decode(at: Address, end: Address, width: int, left: int, out_bytes: int, out: Address) -> int:
    """Returns 0 if the bytes end too soon."""
    while left > 0:
        header, at = read_varint(at, end)
        if at > end or not 0 < header >> 1 < 1 << 31:
            return 0
        is_packed = header & 1
        count = min((header >> 1) << 3 * is_packed, left)
        size = ((count if is_packed else 1) * width + 7) >> 3
        if at + size > end or (not is_packed and unpacked(at, end, 0, 8 * size) >> width != 0):
            return 0
        if is_packed and out_bytes == 1:
            for group in range((count + 7) >> 3):
                store64(out + 8 * group, unpack_eight(peek(at + group * width, end), width))
        elif is_packed and at + size + 8 <= end:
            mask = low_bits(width)
            for index in range(count):
                bit = index * width
                store32(out + 4 * index, shift_right(load64(at + (bit >> 3)), bit & 7) & mask)
        elif is_packed:
            for index in range(count):
                store32(out + 4 * index, unpacked(at, end, index, width))
        elif out_bytes == 1:
            fill_bytes(out, unpacked(at, end, 0, width), count)
        else:
            value = unpacked(at, end, 0, width)
            for index in range(count):
                store32(out + 4 * index, value)
        at, out, left = at + size, out + count * out_bytes, left - count
    return 1

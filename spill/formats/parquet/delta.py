"""DELTA_BINARY_PACKED, for integers too varied for a dictionary but far narrower than their type.

    page:   values in a block, miniblocks in a block, values in all, the first value
    block:  its least difference, a width for each miniblock, then the differences less the least

Differences wrap around at the width of the type.
"""

import pyarrow as pa

from spill.formats.parquet.hybrid import DAMAGED, unpacked
from spill.formats.varints import MAX_VARINT_BYTES, read_varint, write_varint
from spill_kernels import Address, Record, inline, kernel
from spill_kernels.intrinsics import (
    leading_zeros,
    load8,
    load64,
    shift_right,
    store8,
    store32,
    store64,
    wrapping_add,
)
from spill_kernels.raw import allocate, load_unsigned, low_bits, peek, sign_extend
from spill_rowformat.varint import unzigzag, zigzag

_BLOCK, _MINIBLOCK = 128, 32
_MINIBLOCKS = _BLOCK // _MINIBLOCK
# fastparquet misreads wider differences, in silence.
_MAX_WRITTEN_BITS = 28


class Deltas(Record):
    """A decoder that can stop after any block, and go on when it has more bytes or more room."""

    out_bytes: int
    left: int
    decoded: int  # By the latest call.
    miniblocks: int  # 0 until the header has been read.
    miniblock_values: int
    previous: int


def encode_deltas(values: pa.Buffer, width: int) -> pa.Buffer | None:
    """Of integers 4 or 8 bytes wide; or None if they are too far apart."""
    count = values.size // width
    block_bytes = MAX_VARINT_BYTES + _MINIBLOCKS + _BLOCK * width
    out = allocate(4 * MAX_VARINT_BYTES + (count // _BLOCK + 1) * block_bytes)
    scratch = allocate(8 * _BLOCK)
    size = _encode(values.address, count, width, scratch.address, out.address)
    return out.slice(0, size) if size else None


def decode_deltas(data: pa.Buffer, count: int, width: int) -> tuple[pa.Buffer, pa.Buffer]:
    """The values, and what follows them."""
    out, state = allocate(count * width), Deltas(width, count)
    reached = decode_delta_blocks(state, data.address, data.address + data.size, count, out.address)
    if state.left:
        raise ValueError("a page's values are damaged")
    return out, data[reached - data.address :]


@inline
def _minus(left: int, right: int) -> int:
    return ~wrapping_add(~left, right)


@inline
def _find_differences(at: Address, count: int, width: int, out: Address) -> int:
    """Of the `count` values after the one at `at`, filled up to a block. Returns the least."""
    least = 2**63 - 1
    for index in range(count):
        before = load_unsigned(at + index * width, width)
        after = load_unsigned(at + (index + 1) * width, width)
        difference = sign_extend(_minus(after, before), width)
        store64(out + 8 * index, difference)
        least = min(least, difference)
    for index in range(count, _BLOCK):
        store64(out + 8 * index, least)
    return least


@inline
def _needed_bits(miniblock: Address, least: int) -> int:
    all_bits = 0
    for index in range(_MINIBLOCK):
        all_bits |= _minus(load64(miniblock + 8 * index), least)
    return 64 - leading_zeros(all_bits) if all_bits != 0 else 0


@inline
def _pack(miniblock: Address, least: int, bits: int, out: Address) -> Address:
    pending = pending_bits = 0
    for index in range(_MINIBLOCK):
        pending |= _minus(load64(miniblock + 8 * index), least) << pending_bits
        pending_bits += bits
        store64(out, pending)
        out += pending_bits >> 3
        pending, pending_bits = shift_right(pending, pending_bits & ~7), pending_bits & 7
    return out


@kernel
def _encode(at: Address, count: int, width: int, scratch: Address, start: Address) -> int:
    """Returns the size, or 0."""
    first = sign_extend(load_unsigned(at, width), width) if count else 0
    out = write_varint(write_varint(start, _BLOCK), _MINIBLOCKS)
    out = write_varint(write_varint(out, count), zigzag(first))
    left = count - 1
    while left > 0:
        if width == 4:  # A constant width lets the loop take several values at once.
            least = _find_differences(at, min(left, _BLOCK), 4, scratch)
        else:
            least = _find_differences(at, min(left, _BLOCK), 8, scratch)
        widths = write_varint(out, zigzag(least))
        out = widths + _MINIBLOCKS
        for index in range(_MINIBLOCKS):
            miniblock = scratch + 8 * _MINIBLOCK * index
            bits = _needed_bits(miniblock, least)
            if bits > _MAX_WRITTEN_BITS:
                return 0
            store8(widths + index, bits)
            out = _pack(miniblock, least, bits, out)
        at, left = at + _BLOCK * width, left - _BLOCK
    return out - start


@inline
def _store(out: Address, width: int, value: int) -> Address:
    if width == 4:
        store32(out, value)
    else:
        store64(out, value)
    return out + width


@inline
def _unpacked_long(at: Address, end: Address, index: int, bits: int) -> int:
    if bits <= 56:
        return unpacked(at, end, index, bits)
    # It may lie across nine bytes, so each half is read from its own word.
    at, shift = at + (index * bits >> 3), index * bits & 7
    low = shift_right(peek(at, end), shift) & low_bits(32)
    return low | (shift_right(peek(at + 4, end), shift) & low_bits(bits - 32)) << 32


@inline
def _is_too_wide(zigzagged: int, width: int) -> bool:
    """For a difference of 32-bit numbers, even from a writer that does not let it wrap around."""
    return width == 4 and shift_right(zigzagged, 33) != 0


@inline
def _read_header(state: Deltas, start: Address, end: Address, out: Address) -> Address:
    block, at = read_varint(start, end)
    miniblocks, at = read_varint(at, end)
    count, at = read_varint(at, end)
    first, at = read_varint(at, end)
    if at > end:
        return start
    if count != state.left or not 0 < miniblocks <= block < 1 << 24:
        return DAMAGED
    if block % (8 * miniblocks) != 0 or (state.out_bytes == 4 and shift_right(first, 32) != 0):
        return DAMAGED
    state.miniblocks, state.miniblock_values = miniblocks, block // miniblocks
    state.previous, state.decoded, state.left = unzigzag(first), 1, count - 1
    _store(out, state.out_bytes, state.previous)
    return at


@kernel
def decode_delta_blocks(
    state: Deltas, at: Address, end: Address, room: int, out: Address
) -> Address:
    """Up to `room` values. Returns how far it has read, with any padding, or DAMAGED."""
    width, state.decoded = state.out_bytes, 0
    if state.miniblocks == 0 and state.left > 0:
        at = _read_header(state, at, end, out)
    miniblock, value = state.miniblock_values, state.previous
    out += width * state.decoded
    while state.miniblocks > 0 and state.left > 0:
        count = min(state.left, state.miniblocks * miniblock)
        least, widths = read_varint(at, end)
        data = stop = widths + state.miniblocks
        if data > end or state.decoded + count > room:
            break
        # The last value's miniblock is padded. Those after it have a width, but no bytes.
        used = (count + miniblock - 1) // miniblock
        for place in range(used):
            if load8(widths + place) > 64 or _is_too_wide(least, width):
                return DAMAGED
            stop += miniblock * load8(widths + place) >> 3
        if stop > end:
            break
        for place in range(used):
            bits = load8(widths + place)
            for index in range(min(miniblock, count - place * miniblock)):
                difference = wrapping_add(unzigzag(least), _unpacked_long(data, end, index, bits))
                value = wrapping_add(value, difference)
                out = _store(out, width, value)
            data += miniblock * bits >> 3
        at, state.previous = data, value
        state.decoded, state.left = state.decoded + count, state.left - count
    return at

"""Decodes the hybrid of runs and packed bits in which Parquet stores levels and indices.

run:     count << 1,      the value, in whole bytes
packed:  groups << 1 | 1, eight values for each group, lowest bits first
"""

import numpy as np
import pyarrow as pa

from spill.formats.spans import Spans
from spill.formats.varints import read_varint
from spill_kernels import Address, Record, address_of, inline, kernel
from spill_kernels.intrinsics import fill_bytes, load64, shift_right, store32, store64
from spill_kernels.raw import allocate, low_bits, peek

MAX_WIDTH = 32
DAMAGED = -1


class Hybrid(Record):
    """A decoder that can stop at any point, and go on when it has more bytes or more room."""

    width: int
    out_bytes: int  # For each value: 1, if it fits, or 4.
    left: int
    decoded: int  # By the latest call.
    run_left: int
    repeated: int  # The run's value, or -1 if it is packed.
    spare_bytes: int  # Of the latest run, in whole groups after the last value.
    # If set, the start and stop of each wanted stretch, and then a stop that is never reached.
    # Runs outside them are passed over, and their part of the output is left as it is.
    wanted: Address


def decode_levels(data: pa.Buffer, count: int, highest: int) -> pa.Buffer:
    """A byte for each."""
    return _decode_all(data, Hybrid(highest.bit_length(), 1, count), "levels")


def decode_indices(data: pa.Buffer, count: int, wanted: Spans | None = None) -> pa.Array:
    """They follow a byte that gives their width. Any but the `wanted` ones may be garbage."""
    state = Hybrid(data[0] if data.size else MAX_WIDTH + 1, 4, count)
    if wanted is not None:
        edges = np.full((len(wanted.starts) + 1, 2), count + 1)
        edges[:-1, 0], edges[:-1, 1], state.wanted = *wanted, address_of(edges)
    out = _decode_all(data[1:], state, "indices")
    return pa.Array.from_buffers(pa.uint32(), count, [None, out])


def _decode_all(data: pa.Buffer, state: Hybrid, what: str) -> pa.Buffer:
    out = allocate(state.left * state.out_bytes)
    end = data.address + data.size
    reached = decode_hybrid(state, data.address, end, state.left, out.address)
    if state.left or reached + state.spare_bytes > end:
        raise ValueError(f"a page's {what} are damaged")
    return out


@inline
def unpacked(at: Address, end: Address, index: int, width: int) -> int:
    bit = index * width
    return shift_right(peek(at + (bit >> 3), end), bit & 7) & low_bits(width)


@inline
def _unpack_eight(word: int, bits: int) -> int:
    """From eight values of up to eight bits to a byte for each."""
    four, two = low_bits(4 * bits), low_bits(2 * bits) * 0x0000000100000001
    one = low_bits(bits) * 0x0001000100010001
    word = (word & four) | (shift_right(word, 4 * bits) & four) << 32
    word = (word & two) | (shift_right(word, 2 * bits) & two) << 16
    return (word & one) | (shift_right(word, bits) & one) << 8


@inline
def _unpack(state: Hybrid, at: Address, end: Address, count: int, out: Address) -> None:
    width = state.width
    if state.out_bytes == 1:
        for group in range((count + 7) >> 3):
            store64(out + 8 * group, _unpack_eight(peek(at + group * width, end), width))
    elif at + (count * width >> 3) + 8 <= end:
        mask = low_bits(width)
        for index in range(count):
            bit = index * width
            store32(out + 4 * index, shift_right(load64(at + (bit >> 3)), bit & 7) & mask)
    else:
        for index in range(count):
            store32(out + 4 * index, unpacked(at, end, index, width))


@inline
def _is_wanted(state: Hybrid, count: int) -> bool:
    """Whether any of the next values is."""
    if state.wanted == 0:
        return True
    while load64(state.wanted + 8) <= state.decoded:
        state.wanted += 16
    return load64(state.wanted) < state.decoded + count


@kernel
def decode_hybrid(state: Hybrid, at: Address, end: Address, room: int, out: Address) -> Address:
    """Up to `room` values. Returns how far it has read, or DAMAGED."""
    width, state.decoded = state.width, 0
    if width > MAX_WIDTH:
        return DAMAGED
    while state.left > 0:
        if state.run_left == 0:
            header, data = read_varint(at, end)
            size = 0 if header & 1 else (width + 7) >> 3
            if data + size > end:
                break
            state.repeated = -1 if header & 1 else unpacked(data, end, 0, 8 * size)
            if not 0 < header >> 1 < 1 << 31 or state.repeated >> width > 0:
                return DAMAGED
            stated = (header >> 1) << 3 * (header & 1)
            at, state.run_left = data + size, min(stated, state.left)
            state.spare_bytes = (header & 1) * ((stated - state.run_left) >> 3) * width
        count = min(state.run_left, room - state.decoded)
        is_wanted = _is_wanted(state, count)
        if state.repeated < 0:
            count = min(count, 8 * (end - at) // width) if width else count
            count = count if count == state.run_left else count & ~7
            if is_wanted:
                _unpack(state, at, end, count, out)
            at += (count * width + 7) >> 3
        elif state.out_bytes == 1:
            fill_bytes(out, state.repeated, count)
        elif is_wanted:
            value = state.repeated
            for index in range(count):
                store32(out + 4 * index, value)
        if count == 0:
            break
        out, state.decoded = out + count * state.out_bytes, state.decoded + count
        state.left, state.run_left = state.left - count, state.run_left - count
    return at

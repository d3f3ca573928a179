"""Snappy, a piece at a time. Libraries decode only whole blocks, and a Parquet page is one."""

import struct
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from spill.formats.varints import read_number, write_number
from spill_kernels import Address, Record, kernel
from spill_kernels.intrinsics import copy_bytes, load8, store8
from spill_kernels.raw import low_bits, peek

# The format allows any distance and any literal, but encoders work in blocks of this size.
_HISTORY_BYTES = 1 << 16
_FIRST_STEP_BYTES, _LAST_STEP_BYTES = 1 << 12, 1 << 20
_LITERAL, _NEAR_COPY, _COPY = 0, 1, 2


class _State(Record):
    at: Address
    end: Address
    history: Address
    out: Address
    limit: Address


def block_header(uncompressed_bytes: int) -> bytes:
    write_number(header := bytearray(), uncompressed_bytes)
    return bytes(header)


def literal_tag(size: int) -> bytes:
    """What goes before bytes that a block holds as they are."""
    return struct.pack("<BI", 63 << 2, size - 1) if size else b""


def is_one_literal(head: bytes, size: int) -> bool:
    """Whether a block that starts so goes on with this many bytes, just as they are."""
    stated, at = read_number(head + b"\0", 0)
    tag, length = head[at : at + 1], int.from_bytes(head[at + 1 :], "little")
    if stated != size or not tag or tag[0] & 3 != _LITERAL:
        return False
    width = max((tag[0] >> 2) - 59, 0)
    return len(head) == at + 1 + width and (length if width else tag[0] >> 2) == size - 1


def elements_of(block: pa.Buffer) -> pa.Buffer:
    """They refer only to each other, so they may follow any others."""
    return block[read_number(block, 0)[1] :]


def decode_in_pieces(read: Callable[[int, int], bytes], stored_bytes: int) -> Iterator[bytes]:
    """Ends early at damage, or at anything that would need more memory than a piece."""
    offset = read_number(read(0, min(stored_bytes, 5)) + b"\0", 0)[1]
    step, history = _FIRST_STEP_BYTES, b""
    while offset < stored_bytes:
        data = np.frombuffer(read(offset, min(step, stored_bytes - offset)), np.uint8)
        buffer = np.empty(len(history) + 2 * step, np.uint8)
        buffer[: len(history)] = np.frombuffer(history, np.uint8)
        source, target = data.ctypes.data, buffer.ctypes.data
        state = _State(source, source + len(data), target, target + len(history))
        state.limit = target + len(buffer)
        _decode(state)
        if state.at == source and step == _LAST_STEP_BYTES:
            return
        yield buffer[len(history) : state.out - target].tobytes()
        history = buffer[: state.out - target][-_HISTORY_BYTES:].tobytes()
        offset, step = offset + state.at - source, min(4 * step, _LAST_STEP_BYTES)


@kernel
def _decode(state: _State) -> None:
    """Decode elements up to the first that is cut short, does not fit, or reaches too far back."""
    at, out, end, limit = state.at, state.out, state.end, state.limit
    while at < end:
        tag, word = load8(at), peek(at + 1, end)
        size = (tag >> 2) + 1
        if tag & 3 == _LITERAL:
            width = max(size - 60, 0)
            if width:
                size = (word & low_bits(8 * width)) + 1
            if at + 1 + width + size > end or out + size > limit:
                break
            copy_bytes(out, at + 1 + width, size)
            at, out = at + 1 + width + size, out + size
            continue
        if tag & 3 == _NEAR_COPY:
            width, size, distance = 1, (tag >> 2 & 7) + 4, tag >> 5 << 8 | word & 0xFF
        else:
            width = 2 if tag & 3 == _COPY else 4
            distance = word & low_bits(8 * width)
        if at + 1 + width > end or out + size > limit or not 0 < distance <= out - state.history:
            break
        if distance >= size:
            copy_bytes(out, out - distance, size)
        else:
            for index in range(size):
                store8(out + index, load8(out + index - distance))
        at, out = at + 1 + width, out + size
    state.at, state.out = at, out

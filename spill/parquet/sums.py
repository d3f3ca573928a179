"""Running totals over Parquet's encodings, taken without storing the values.

Each function walks a stream, and returns the total of the values before each mark. The marks are
ascending counts of values. Kernels stop where the bytes at hand end, and go on when given more.
"""

from collections.abc import Callable

import numpy as np

from spill.parquet.contents import PageStream
from spill.parquet.hybrid import MAX_WIDTH, unpack_eight, unpacked
from spill.parquet.varints import read_varint
from spill_rowformat.jit import Address, Int64s, Record, inline, kernel
from spill_rowformat.jit.intrinsics import count_ones, load8, load32, load64, store64
from spill_rowformat.raw import LOW_BIT_OF_EACH_BYTE, peek, zero_bytes

_DAMAGED = -1


class _Walk(Record):
    marks: Address
    totals: Address
    mark_count: int
    mark: int  # The next one to reach.
    seen: int
    total: int
    # Of the hybrid encoding.
    width: int
    weights: Address
    weight_count: int
    counted: int  # The only value that has a weight, which is 1; or -1.
    # Of the delta encoding.
    miniblocks: int
    miniblock_values: int
    value_count: int
    previous: int


def hybrid_totals(stream: PageStream, marks: Int64s, width: int, weights: Int64s) -> Int64s:
    """Of `weights[value]`, in the hybrid of runs and packed bits that levels and indices use."""
    if width > MAX_WIDTH:
        raise ValueError("a page's indices are too wide")
    walk = _Walk(width=width, weights=weights.ctypes.data, weight_count=len(weights))
    walk.counted = int(weights.argmax()) if width <= 8 and weights.sum() == 1 else -1
    return _walked(_walk_hybrid, walk, stream, marks)


def plain_totals(stream: PageStream, marks: Int64s) -> Int64s:
    """Of the lengths of PLAIN byte arrays."""
    return _walked(_walk_plain, _Walk(), stream, marks)


def delta_totals(stream: PageStream, marks: Int64s) -> Int64s:
    """Of DELTA_BINARY_PACKED lengths. The last mark must count them all."""
    block_values, miniblocks, count, first = (stream.varint() for _ in range(4))
    is_sound = 0 < miniblocks <= block_values < 1 << 24 and block_values % (8 * miniblocks) == 0
    if not is_sound or count != marks[-1] or first >> 32:
        raise ValueError("a page has a damaged delta header")
    walk = _Walk(miniblocks=miniblocks, miniblock_values=block_values // miniblocks)
    walk.value_count, walk.previous = count, first >> 1
    return _walked(_walk_delta, walk, stream, marks)


def _walked(
    step: Callable[[_Walk, Address, Address], int], walk: _Walk, stream: PageStream, marks: Int64s
) -> Int64s:
    marks, totals = np.ascontiguousarray(marks, np.int64), np.zeros(len(marks), np.int64)
    walk.marks, walk.totals, walk.mark_count = marks.ctypes.data, totals.ctypes.data, len(marks)
    walk.mark, least_bytes = int(marks.searchsorted(0, "right")), 0
    while walk.mark < len(marks):
        data = np.frombuffer(stream.peek(least_bytes), np.uint8)
        reached = step(walk, data.ctypes.data, data.ctypes.data + len(data))
        if reached == _DAMAGED:
            raise ValueError("a page's values are damaged")
        used = reached - data.ctypes.data
        stream.skip(used)
        least_bytes = max(len(data) - used, 0) + 1
    return totals


@inline
def _add(walk: _Walk, count: int, weight: int) -> None:
    """Take in `count` values of one weight."""
    while walk.mark < walk.mark_count and load64(walk.marks + 8 * walk.mark) <= walk.seen + count:
        before = load64(walk.marks + 8 * walk.mark) - walk.seen
        store64(walk.totals + 8 * walk.mark, walk.total + before * weight)
        walk.mark += 1
    walk.seen += count
    walk.total += count * weight


@inline
def _weight(walk: _Walk, value: int) -> int:
    return load64(walk.weights + 8 * value) if value < walk.weight_count else 0


@kernel
def _walk_hybrid(walk: _Walk, at: Address, end: Address) -> Address:
    width = walk.width
    while walk.mark < walk.mark_count:
        header, data = read_varint(at, end)
        count = header >> 1
        if data <= end and not 0 < count < 1 << 31:
            return _DAMAGED
        stop = data + (count * width if header & 1 else (width + 7) >> 3)
        if stop > end:
            break
        if not header & 1 or width == 0:
            _add(walk, count << 3 * (header & 1), _weight(walk, unpacked(data, end, 0, width)))
        elif walk.seen + 8 * count < load64(walk.marks + 8 * walk.mark):
            total = 0
            if walk.counted >= 0:
                pattern = walk.counted * LOW_BIT_OF_EACH_BYTE
                for group in range(count):
                    eight = unpack_eight(peek(data + group * width, end), width)
                    total += count_ones(zero_bytes(eight ^ pattern))
            else:
                for index in range(8 * count):
                    total += _weight(walk, unpacked(data, end, index, width))
            walk.seen, walk.total = walk.seen + 8 * count, walk.total + total
        else:
            for index in range(8 * count):
                _add(walk, 1, _weight(walk, unpacked(data, end, index, width)))
        at = stop
    return at


@kernel
def _walk_plain(walk: _Walk, at: Address, end: Address) -> Address:
    while walk.mark < walk.mark_count and at + 4 <= end:
        _add(walk, 1, load32(at))
        at += 4 + load32(at)
    return at


@kernel
def _walk_delta(walk: _Walk, at: Address, end: Address) -> Address:
    if walk.seen == 0:
        _add(walk, 1, walk.previous)
    while walk.seen < walk.value_count:
        zigzag, widths = read_varint(at, end)
        data = stop = widths + walk.miniblocks
        if data > end:
            break
        # Miniblocks after the last value have a width, but no bytes.
        left = walk.value_count - walk.seen
        used = min((left + walk.miniblock_values - 1) // walk.miniblock_values, walk.miniblocks)
        for miniblock in range(used):
            if load8(widths + miniblock) > MAX_WIDTH:
                return _DAMAGED
            stop += load8(widths + miniblock) * walk.miniblock_values >> 3
        if stop > end:
            break
        least = (zigzag >> 1) ^ -(zigzag & 1)
        for miniblock in range(used):
            width = load8(widths + miniblock)
            for index in range(min(walk.miniblock_values, walk.value_count - walk.seen)):
                delta = least + unpacked(data, end, index, width)
                walk.previous = (walk.previous + delta) & 0xFFFFFFFF
                _add(walk, 1, walk.previous)
            data += width * walk.miniblock_values >> 3
        at = stop
    return at

"""Running totals over a page's values, which are decoded a few at a time and never all held.

Each function returns the total of the values before each mark. The marks are ascending counts of
values.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from spill.formats.parquet.contents import PageStream
from spill.formats.parquet.delta import Deltas, decode_delta_blocks
from spill.formats.parquet.hybrid import DAMAGED, Hybrid, decode_hybrid
from spill_kernels import Address, Int64s, Record, address_of, kernel
from spill_kernels.intrinsics import bytes_below, count_ones, load32, load64, store32
from spill_kernels.raw import allocate, low_bits

_STEP_VALUES = 1 << 18


class _Lengths(Record):
    left: int
    decoded: int


class _Sum(Record):
    level: int  # If the values are levels, the one to count; and otherwise -1.
    weights: Address  # If the values are indices, what each stands for.
    weight_count: int
    mark_count: int
    mark: int  # The next one to reach.
    seen: int
    total: int
    all_bits: int  # Of the lengths.


def level_totals(stream: PageStream, marks: Int64s, highest: int, counted: int) -> Int64s:
    """Of the levels that equal `counted`."""
    if highest > 127:
        raise ValueError("a column is nested too deeply")
    state = Hybrid(highest.bit_length(), 1, marks[-1])
    return _totals(stream, marks, decode_hybrid, state, _Sum(counted))


def index_totals(stream: PageStream, marks: Int64s, weights: Int64s) -> Int64s:
    """Of `weights[index]`."""
    state, total = Hybrid(stream.number(1), 4, marks[-1]), _Sum(-1, address_of(weights))
    total.weight_count = len(weights)
    return _totals(stream, marks, decode_hybrid, state, total)


def plain_totals(stream: PageStream, marks: Int64s) -> Int64s:
    """Of the lengths of PLAIN byte arrays."""
    return _totals(stream, marks, _decode_lengths, _Lengths(marks[-1]), _Sum(-1))


def delta_totals(stream: PageStream, marks: Int64s) -> Int64s:
    """Of DELTA_BINARY_PACKED lengths. The last mark must count them all."""
    return _totals(stream, marks, decode_delta_blocks, Deltas(4, marks[-1]), _Sum(-1))


def _totals(
    stream: PageStream, marks: Int64s, decode: Callable[..., int], state: Any, total: _Sum
) -> Int64s:
    marks, totals = np.ascontiguousarray(marks, np.int64), np.zeros(len(marks), np.int64)
    room, least_bytes, total.mark_count = min(state.left, _STEP_VALUES), 0, len(marks)
    values = allocate(4 * room)
    while state.left:
        data = np.frombuffer(stream.peek(least_bytes), np.uint8)
        start = address_of(data) or 1
        if (reached := decode(state, start, start + len(data), room, values.address)) == DAMAGED:
            raise ValueError("a page's values are damaged")
        stream.skip(reached - start)
        least_bytes = 0 if state.decoded else len(data) - (reached - start) + 1
        _add_up(total, values.address, state.decoded, marks, totals)
    if total.all_bits >> 31:
        raise ValueError("a page has a negative length")
    return totals


@kernel
def _decode_lengths(state: _Lengths, at: Address, end: Address, room: int, out: Address) -> Address:
    count = 0
    while count < min(state.left, room) and at + 4 <= end:
        store32(out + 4 * count, load32(at))
        at, count = at + 4 + load32(at), count + 1
    state.left, state.decoded = state.left - count, count
    return at


@kernel
def _add_up(state: _Sum, values: Address, count: int, marks: Int64s, totals: Int64s) -> None:
    done, total = 0, state.total
    while state.mark < state.mark_count:
        stop = min(marks[state.mark] - state.seen, count)
        while done < stop and state.level >= 0:
            up_to = bytes_below(values + done, state.level + 1) & low_bits(stop - done)
            total += count_ones(up_to & ~bytes_below(values + done, state.level))
            done = min(done + 64, stop)
        for index in range(done, stop):
            value = load32(values + 4 * index)
            if state.weights == 0:
                total, state.all_bits = total + value, state.all_bits | value
            elif value < state.weight_count:
                total += load64(state.weights + 8 * value)
        if (done := stop) < marks[state.mark] - state.seen:
            break
        totals[state.mark] = total
        state.mark += 1
    state.seen, state.total = state.seen + count, total

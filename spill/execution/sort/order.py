"""The stable order of a batch's keys.

Each row becomes one word: a window on its key above its row number. numpy sorts such words with
vector instructions, and the row number keeps ties in order. Rows whose windows are equal get a new
window further into their keys or, if they are few, a merge sort on whole keys.
"""

import numpy as np

from spill_kernels import Int64s, helper, inline, kernel
from spill_kernels.intrinsics import leading_zeros, shift_right
from spill_rowformat.keys import Keys, compare_keys, key_at, key_word

# Ties of this many rows are worth another trip through numpy.
_LARGE_TIE_ROWS = 128
_ALL_EQUAL = -1


def sorted_rows(keys: Keys) -> Int64s:
    count = keys.count
    row_bits = -(-max(count - 1, 1).bit_length() // 8) * 8
    words, scratch = np.arange(count), np.empty(_LARGE_TIE_ROWS, np.int64)
    ties = np.empty(2 * (count // _LARGE_TIE_ROWS + 1), np.int64)
    pending = [(0, count, 0)] if count > 1 else []
    while pending:
        start, stop, depth = pending.pop()
        stretch = words[start:stop]
        if (depth := _take_windows(keys, stretch, len(stretch), depth, row_bits)) == _ALL_EQUAL:
            continue
        stretch.view(np.uint64).sort()
        depth += 8 - row_bits // 8
        found = _break_ties(keys, stretch, len(stretch), depth, row_bits, scratch, ties)
        for first, last in ties[: 2 * found].reshape(-1, 2).tolist():
            pending.append((start + first, start + last, depth))
    return words


@inline
def _shared_depth(keys: Keys, rows: Int64s, count: int, depth: int) -> int:
    """How far all these keys agree, given that they do up to `depth`."""
    first, first_size = key_at(keys, rows[0])
    shared = first_size
    for index in range(1, count):
        key, size = key_at(keys, rows[index])
        at = depth
        while at < shared:
            difference = key_word(first, first_size, at) ^ key_word(key, size, at)
            if difference != 0:
                shared = min(shared, at + (leading_zeros(difference) >> 3))
            at += 8
        if shared <= depth:
            break
    return shared if shared < first_size else _ALL_EQUAL


@kernel
def _take_windows(keys: Keys, rows: Int64s, count: int, depth: int, row_bits: int) -> int:
    """Put above each row number the first bytes in which the keys differ. Returns their depth."""
    depth = _shared_depth(keys, rows, count, depth)
    for index in range(count if depth != _ALL_EQUAL else 0):
        key, size = key_at(keys, rows[index])
        rows[index] |= key_word(key, size, depth) & (-1 << row_bits)
    return depth


@inline
def _is_before(keys: Keys, row: int, other_row: int, depth: int) -> bool:
    key, size = key_at(keys, row)
    other, other_size = key_at(keys, other_row)
    return compare_keys(key, size, other, other_size, depth) < 0


@helper
def _merge_sort(
    keys: Keys, rows: Int64s, start: int, stop: int, depth: int, scratch: Int64s
) -> int:
    middle = (start + stop) >> 1
    if middle == start:
        return 0
    _merge_sort(keys, rows, start, middle, depth, scratch)
    _merge_sort(keys, rows, middle, stop, depth, scratch)
    if not _is_before(keys, rows[middle], rows[middle - 1], depth):
        return 0
    for index in range(start, middle):
        scratch[index - start] = rows[index]
    left, right = 0, middle
    while left < middle - start:
        if right < stop and _is_before(keys, rows[right], scratch[left], depth):
            rows[start + left + right - middle] = rows[right]
            right += 1
        else:
            rows[start + left + right - middle] = scratch[left]
            left += 1
    return 0


@kernel
def _break_ties(
    keys: Keys, words: Int64s, count: int, depth: int, row_bits: int, scratch: Int64s, ties: Int64s
) -> int:
    """Strip sorted words to row numbers, and sort small ties. Lists and counts the large ones."""
    found, start = 0, 0
    while start < count:
        window, stop = shift_right(words[start], row_bits), start
        while stop < count and shift_right(words[stop], row_bits) == window:
            words[stop] &= ~(-1 << row_bits)
            stop += 1
        if stop - start > 1 and key_at(keys, words[start])[1] > depth:
            if stop - start < _LARGE_TIE_ROWS:
                _merge_sort(keys, words, start, stop, depth, scratch)
            else:
                ties[2 * found], ties[2 * found + 1] = start, stop
                found += 1
        start = stop
    return found

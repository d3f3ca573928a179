"""Finds lazy rows among others. Arrow would copy them all into a new table for every call."""

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s, inline, kernel
from spill_kernels.intrinsics import compare_bytes, folded_product, shift_right
from spill_kernels.raw import peek
from spill_rowformat.type_tree import TypeNode, TypeTree, item_range

_TREE = TypeTree(pa.schema({"rows": pa.large_binary()}))
_MULTIPLIER = 0x2545F4914F6CDD1D


class RowIndex:
    def __init__(self, rows: pa.Array) -> None:
        self.rows, self._bound = rows, _TREE.bind(pa.record_batch([rows], schema=_TREE.schema))
        self._slots = np.full(len(rows) * 3 // 2 + 1, -1)
        self.is_unique = bool(_insert(self._bound.nodes[1], self._slots, len(self._slots)))

    def find(self, rows: pa.Array) -> Int64s:
        """The place of each, or -1."""
        wanted = _TREE.bind(pa.record_batch([rows], schema=_TREE.schema))
        places = np.empty(len(rows), np.int64)
        _find(self._bound.nodes[1], self._slots, len(self._slots), wanted.nodes[1], places)
        return places


@inline
def _slot_of(known: TypeNode, slots: Int64s, count: int, rows: TypeNode, row: int) -> int:
    """The one that has this row, or else the empty one where it belongs."""
    start, stop = item_range(rows, row, row + 1)
    state = stop - start
    for at in range(start, stop, 8):
        state = folded_product(
            state ^ peek(rows.data + at, rows.data + stop) ^ _MULTIPLIER, _MULTIPLIER
        )
    slot = shift_right(state * _MULTIPLIER, 1) % count
    while slots[slot] >= 0:
        first, last = item_range(known, slots[slot], slots[slot] + 1)
        size = stop - start
        if last - first == size and compare_bytes(known.data + first, rows.data + start, size) == 0:
            break
        slot = slot + 1 if slot + 1 < count else 0
    return slot


@kernel
def _insert(known: TypeNode, slots: Int64s, count: int) -> int:
    """Returns whether they all differ."""
    is_unique = 1
    for row in range(known.length):
        slot = _slot_of(known, slots, count, known, row)
        if slots[slot] < 0:
            slots[slot] = row
        else:
            is_unique = 0
    return is_unique


@kernel
def _find(known: TypeNode, slots: Int64s, count: int, rows: TypeNode, out: Int64s) -> None:
    for row in range(rows.length):
        out[row] = slots[_slot_of(known, slots, count, rows, row)]

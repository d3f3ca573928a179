"""Arrow columns to lazy rows, a row at a time and in one pass."""

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, helper, inline, kernel
from spill_kernels.intrinsics import store8
from spill_kernels.raw import allocate, moved
from spill_rowformat.arrays import PLAIN, encode_primitives
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.scalars import encode_binary, encode_primitive
from spill_rowformat.sizes import bound_bytes
from spill_rowformat.type_tree import (
    MAX_ITEMS,
    Kind,
    TypeNode,
    TypeTree,
    first_child,
    is_null,
    item_range,
    next_sibling,
)
from spill_rowformat.varint import FULL, write_length, write_null

_TOO_MANY_ITEMS = -2
_SCRATCH_BYTES = 1 << 18


class RowEncoder:
    """Encodes batches of one plain schema. Any number of threads may share it."""

    def __init__(self, schema: pa.Schema) -> None:
        self._tree = TypeTree(schema)
        self._latest_ratio = 1.0  # Of encoded to Arrow size: the best guess at the next batch's.

    def encode(self, batch: pa.RecordBatch) -> pa.LargeBinaryArray:
        bound, count = self._tree.bind(batch), batch.num_rows
        offsets = np.zeros(count + 1, np.int64)
        arrow_bytes = bound_bytes(bound) + 1
        data, done = allocate(int(arrow_bytes * self._latest_ratio * 1.03) + 64), 0
        while (done := _fill(bound.root, done, count, offsets, data, int(offsets[done]))) < count:
            data = moved(data, int(offsets[done]), 2 * data.size)
        size = int(offsets[count])
        self._latest_ratio = min(size / arrow_bytes, 2)
        if data.size > size + size // 16:  # Callers budget for the rows, not for room behind them.
            data = moved(data, size, size)
        buffers = [None, pa.py_buffer(offsets), data.slice(0, size)]
        return pa.Array.from_buffers(pa.large_binary(), count, buffers, 0)

    def measure(self, batch: pa.RecordBatch) -> Int64s:
        """The exact size of each row, found by encoding a few at a time into a small buffer."""
        bound, count = self._tree.bind(batch), batch.num_rows
        offsets = np.zeros(count + 1, np.int64)
        scratch, done = allocate(_SCRATCH_BYTES), 0
        while done < count:
            start, done = done, _fill(bound.root, done, count, offsets, scratch, 0)
            if done == start:
                scratch = allocate(2 * scratch.size)
        return np.diff(offsets)


def _fill(root: TypeNode, row: int, count: int, offsets: Int64s, data: pa.Buffer, used: int) -> int:
    row = _encode_rows(root, row, count, offsets, data.address + used, data.address + data.size)
    if row == _TOO_MANY_ITEMS:
        raise SizeLimitError(f"a list or map has more than {MAX_ITEMS} items")
    return row


@inline
def _encode_scalar(node: TypeNode, index: int, out: Address, limit: Address) -> Address:
    if node.kind == Kind.BINARY:
        return encode_binary(node, index, out, limit)
    return encode_primitive(node, index, out, limit)


@helper
def _encode_nested(node: TypeNode, index: int, out: Address, limit: Address) -> Address:
    """Write one row, struct, list or map."""
    if out > limit:
        return FULL
    if is_null(node, index):
        return write_null(out)

    child = first_child(node)
    if node.kind == Kind.STRUCT:
        store8(out, 1)
        out += not node.is_row
        for _ in range(node.children):
            if child.kind <= Kind.BINARY:
                out = _encode_scalar(child, index, out, limit)
            else:
                out = _encode_nested(child, index, out, limit)
            if out < 0:
                break
            child = next_sibling(child)
        return out

    start, stop = item_range(node, index, index + 1)
    if stop - start > MAX_ITEMS:
        return _TOO_MANY_ITEMS
    arrays = 1
    if node.kind == Kind.MAP:
        arrays, child = 2, first_child(child)
    for _ in range(arrays):
        out = write_length(out, stop - start)
        if start < stop and child.kind < Kind.BINARY:
            out = encode_primitives(child, start, stop, out, limit)
        elif start < stop:
            store8(out, PLAIN)
            out += 1
            for item in range(start, stop):
                if child.kind == Kind.BINARY:
                    out = encode_binary(child, item, out, limit)
                else:
                    out = _encode_nested(child, item, out, limit)
                if out < 0:
                    break
        if out < 0:
            break
        child = next_sibling(child)
    return out


@kernel
def _encode_rows(
    root: TypeNode, row: int, count: int, offsets: Int64s, out: Address, limit: Address
) -> int:
    """Encode rows until one does not fit, and return its number. Writes may run into padding."""
    while row < count:
        end = _encode_nested(root, row, out, limit)
        if end == _TOO_MANY_ITEMS:
            return end
        if end == FULL or end > limit:
            break
        offsets[row + 1] = offsets[row] + end - out
        row, out = row + 1, end
    return row

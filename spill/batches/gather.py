"""Builds a batch from rows picked out of several others, with no concatenation first.

A pick is `source << ROW_BITS | row`. The picks of a list's items are ranges, so an embedding moves
with one memcpy.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, Record, address_of, inline, kernel
from spill_kernels.intrinsics import (
    copy_bytes,
    fill_bytes,
    load64,
    prefetch,
    record_at,
    step,
    store64,
)
from spill_kernels.raw import allocate, copy_padded, get_bit, put_bit, store_offset
from spill_rowformat.parts import assemble, batch_of
from spill_rowformat.type_tree import (
    MAX_ITEMS,
    BoundBatch,
    Kind,
    TypeNode,
    TypeTree,
    is_null,
    item_range,
)

ROW_BITS = 40
_ROW_MASK = (1 << ROW_BITS) - 1
_PREFETCH_PICKS = 24


class _Picks(Record):
    roots: Address  # Of each source's nodes.
    sources: int
    starts: Address
    lengths: Address  # 0 if every pick is one value.
    count: int
    total: int  # The sum of the lengths.


class _TooLargeError(Exception):
    pass


def take(sources: Sequence[BoundBatch], picks: Int64s) -> pa.RecordBatch:
    """The picked rows, when their size is known to be in bounds."""
    return _Gather(sources, None).batch(picks)


def keep_rows(table: TypeTree, batch: pa.RecordBatch, rows: Int64s) -> pa.RecordBatch:
    """Some rows of a batch, given in ascending order. If that is all of them, nothing is copied."""
    return batch if len(rows) == batch.num_rows else take([table.bind(batch)], rows)


def gather(sources: Sequence[BoundBatch], picks: Int64s, target_bytes: int) -> pa.RecordBatch:
    """The picked rows, or as many of the first ones as come near `target_bytes`: at least one."""
    return _gather_some(sources, picks, None, target_bytes)[0]


def _gather_some(
    sources: Sequence[BoundBatch], picks: Int64s, lengths: Int64s | None, target_bytes: int
) -> tuple[pa.RecordBatch, int]:
    """With how many of the picks it took."""
    count = len(picks)
    while True:
        gatherer = _Gather(sources, 2 * target_bytes if count > 1 else None)
        try:
            return gatherer.batch(picks[:count], lengths), count
        except _TooLargeError:
            count //= 2


class RowsPerBatch:
    """Guesses how many rows to pick for the next batch, from the width of those in the last."""

    def __init__(self, target_bytes: int, row_bytes: float) -> None:
        self._target_bytes, self._row_bytes = target_bytes, row_bytes

    def __int__(self) -> int:
        return max(1, int(self._target_bytes / max(self._row_bytes, MIN_ROW_BYTES)))

    def observe(self, batch: pa.RecordBatch) -> None:
        self._row_bytes = batch.get_total_buffer_size() / batch.num_rows


# Operators keep keys, hashes and picks beside each row, so no row counts as narrower than this.
MIN_ROW_BYTES = 32


def gather_all(
    sources: Sequence[BoundBatch], picks: Int64s, target_bytes: int, lengths: Int64s | None = None
) -> Iterator[pa.RecordBatch]:
    """With `lengths`, each pick is the first of a stretch of rows, which is never divided."""
    rows = RowsPerBatch(target_bytes, mean_row_bytes(sources))
    while len(picks):
        count = int(rows)
        if lengths is not None:
            count = max(int(lengths[:count].cumsum().searchsorted(count, "right")), 1)
        batch, count = _gather_some(sources, picks[:count], lengths, target_bytes)
        rows.observe(batch)
        picks, lengths = picks[count:], None if lengths is None else lengths[count:]
        yield batch


def mean_row_bytes(sources: Sequence[BoundBatch]) -> float:
    """An estimate, from the first source."""
    batch = sources[0].batch
    return float(batch.nbytes / max(batch.num_rows, 1))


class _Gather:
    def __init__(self, sources: Sequence[BoundBatch], max_bytes: int | None) -> None:
        self._like = sources[0]
        self._roots = np.array([source.address for source in sources], np.int64)
        self._bytes_left = max_bytes

    def batch(self, rows: Int64s, lengths: Int64s | None = None) -> pa.RecordBatch:
        rows = np.ascontiguousarray(rows, np.int64)
        picks = _Picks(address_of(self._roots), len(self._roots), address_of(rows))
        picks.count = picks.total = len(rows)
        if lengths is not None:
            picks.lengths, picks.total = address_of(lengths), int(lengths[: len(rows)].sum())
        return batch_of(self._like.table.schema, self._children(0, picks), picks.total)

    def _children(self, parent: int, picks: _Picks) -> list[pa.Array]:
        return [self._array(index, picks) for index in self._like.table.children[parent]]

    def _array(self, index: int, picks: _Picks) -> pa.Array:
        node, count, data_type = self._like.nodes[index], picks.total, self._like.table.types[index]
        kind = node.kind
        if kind == Kind.NULL:
            return pa.nulls(count)
        validity = self._allocate((count + 7) // 8)
        null_count = _gather_validity(node, index, picks, validity.address)
        buffers: list[pa.Buffer] = [validity if null_count else None]
        children = []

        if kind == Kind.BOOL:
            buffers.append(self._allocate((count + 7) // 8))
            _gather_bools(node, index, picks, buffers[1].address)
        elif kind < Kind.BINARY:
            buffers.append(self._allocate(count * node.width))
            _gather_values(node, index, picks, buffers[1].address)
        elif kind == Kind.STRUCT:
            children = self._children(index, picks)
        else:
            offsets = self._allocate((count + 1) * node.width)
            ranges = allocate(16 * picks.count)
            starts, lengths = ranges.address, ranges.address + 8 * picks.count
            items = _Picks(picks.roots, picks.sources, starts, lengths, picks.count)
            items.total = _gather_offsets(node, index, picks, offsets.address, items)
            if node.width == 4 and items.total > MAX_ITEMS:
                raise _TooLargeError
            if kind != Kind.FIXED_LIST:
                buffers.append(offsets)
            if kind == Kind.BINARY:
                buffers.append(self._allocate(items.total))
                _gather_bytes(node, index, items, buffers[2].address)
            children = self._children(index, items)
        return assemble(data_type, count, buffers, children, null_count)

    def _allocate(self, size: int) -> pa.Buffer:
        if self._bytes_left is not None:
            self._bytes_left -= size
            if self._bytes_left < 0:
                raise _TooLargeError
        return allocate(size)


@inline
def _source(like: TypeNode, index: int, picks: _Picks, source: int) -> TypeNode:
    return step(record_at(like, load64(picks.roots + 8 * source)), index)


@inline
def _picked_node(like: TypeNode, index: int, picks: _Picks, position: int) -> TypeNode:
    return _source(like, index, picks, load64(picks.starts + 8 * position) >> ROW_BITS)


@inline
def _picked_range(picks: _Picks, position: int) -> tuple[int, int]:
    start = load64(picks.starts + 8 * position) & _ROW_MASK
    return start, start + (load64(picks.lengths + 8 * position) if picks.lengths else 1)


@kernel
def _gather_validity(like: TypeNode, index: int, picks: _Picks, out: Address) -> int:
    """Returns the number of nulls, and may leave `out` unwritten if there are none."""
    has_nulls = False
    for source in range(picks.sources):
        has_nulls |= _source(like, index, picks, source).validity != 0
    if not has_nulls:
        return 0
    fill_bytes(out, 0xFF, (picks.total + 7) >> 3)
    done, null_count = 0, 0
    for position in range(picks.count):
        node = _picked_node(like, index, picks, position)
        start, stop = _picked_range(picks, position)
        for value in range(start, stop if node.validity else start):
            if is_null(node, value):
                put_bit(out, done + value - start, 0)
                null_count += 1
        done += stop - start
    return null_count


@kernel
def _gather_bools(like: TypeNode, index: int, picks: _Picks, out: Address) -> None:
    fill_bytes(out, 0, (picks.total + 7) >> 3)
    done = 0
    for position in range(picks.count):
        node = _picked_node(like, index, picks, position)
        start, stop = _picked_range(picks, position)
        for value in range(start, stop):
            put_bit(out, done, get_bit(node.values, node.bit_offset + value))
            done += 1


@inline
def _value_address(like: TypeNode, index: int, picks: _Picks, position: int, width: int) -> Address:
    pick = load64(picks.starts + 8 * position)
    return _source(like, index, picks, pick >> ROW_BITS).values + (pick & _ROW_MASK) * width


@inline
def _ahead(picks: _Picks, position: int) -> int:
    """Picks are scattered, so the processor cannot tell by itself what to fetch."""
    return min(position + _PREFETCH_PICKS, picks.count - 1)


@inline
def _copy_singles(like: TypeNode, index: int, picks: _Picks, out: Address, width: int) -> None:
    for position in range(picks.count):
        prefetch(_value_address(like, index, picks, _ahead(picks, position), width))
        copy_bytes(
            out + position * width, _value_address(like, index, picks, position, width), width
        )


@kernel
def _gather_values(like: TypeNode, index: int, picks: _Picks, out: Address) -> None:
    width = like.width
    if picks.lengths == 0 and width == 8:  # A constant width makes each copy one move.
        _copy_singles(like, index, picks, out, 8)
    elif picks.lengths == 0 and width == 4:
        _copy_singles(like, index, picks, out, 4)
    else:
        for position in range(picks.count):
            node = _picked_node(like, index, picks, position)
            start, stop = _picked_range(picks, position)
            size, end = (stop - start) * width, node.values + node.length * width
            copy_padded(out, node.values + start * width, size, end)
            out += size


@kernel
def _gather_offsets(like: TypeNode, index: int, picks: _Picks, out: Address, items: _Picks) -> int:
    """Write the new offsets, and the picks of the items under them. Returns how many those are."""
    width, done, total = like.width, 0, 0
    if width != 0:
        store_offset(out, width, 0, 0)
    for position in range(picks.count):
        node = _picked_node(like, index, picks, position)
        start, stop = _picked_range(picks, position)
        prefetch(_value_address(like, index, picks, _ahead(picks, position), width))
        first, last = item_range(node, start, stop) if start < stop else (0, 0)
        for value in range(start, stop if width != 0 else start):
            done += 1
            store_offset(out, width, done, total + item_range(node, value, value + 1)[1] - first)
        source_bits = load64(picks.starts + 8 * position) & ~_ROW_MASK
        store64(items.starts + 8 * position, source_bits | first)
        store64(items.lengths + 8 * position, last - first)
        total += last - first
    return total


@kernel
def _gather_bytes(like: TypeNode, index: int, picks: _Picks, out: Address) -> None:
    for position in range(picks.count):
        node = _picked_node(like, index, picks, position)
        start, stop = _picked_range(picks, position)
        ahead = _ahead(picks, position)
        prefetch(_picked_node(like, index, picks, ahead).data + _picked_range(picks, ahead)[0])
        copy_padded(out, node.data + start, stop - start, node.data + node.data_length)
        out += stop - start

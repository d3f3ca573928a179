"""The body of a block of plain types, written by a kernel: see `body.py` for its bytes."""

import ctypes
import functools
import itertools

import pyarrow as pa

from spill_kernels import Address, Record, helper, inline, kernel
from spill_kernels.intrinsics import call_with, copy_bytes, store8, store32, store64
from spill_kernels.raw import allocate, count_set_bits, load_offset, peek_bits, store_offset
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.plain import PlainSchema
from spill_rowformat.type_tree import (
    ArrowArray,
    Kind,
    TypeNode,
    bind_array,
    first_child,
    item_range,
    next_sibling,
)

# A buffer of this size goes to a codec as a piece by itself.
_LARGE_BYTES, _CUTS_PER_NODE = 1024, 6
_MAX_GUESSED_BYTES = 1 << 20


class _Output(Record):
    room: Address
    room_bytes: int
    lead_bytes: int  # To leave before the body.
    cuts: Address  # Where each large buffer starts and ends, if that is wanted.
    cut_count: int
    start: Address  # Of the body. It is 0 while that is only being measured.
    size: int
    all_bits: int  # Of every number.
    largest_bytes: int
    largest_at: int


class PlainWriter:
    def __init__(self, schema: PlainSchema) -> None:
        self._tree = schema.tree
        self._latest_bytes = 0  # The best guess at the next body's size, which saves a call.

    def write(
        self, batch: pa.RecordBatch, lead_bytes: int, cuts: Address = 0
    ) -> tuple[memoryview, int]:
        """The body, with room before it, and how many cuts there are.

        It is placed so that its largest buffer is aligned, which spares a reader its copy.
        """
        room_bytes = min(self._latest_bytes * 9 // 8, _MAX_GUESSED_BYTES)
        while True:
            room = allocate(lead_bytes + room_bytes + 8)
            nodes, out = self._tree.blank(), _Output(room.address, room_bytes, lead_bytes, cuts)
            batch._export_to_c(ctypes.addressof(exported := ArrowArray()))
            _write_body(nodes[0], exported, ctypes.addressof(exported), out)
            if out.all_bits >> 32:
                raise SizeLimitError("a block's buffers and row counts must each stay under 2**32")
            self._latest_bytes = room_bytes = out.size
            if out.start:
                start = out.start - room.address
                view = memoryview(room).cast("B")[start - lead_bytes : start + out.size]
                return view, out.cut_count

    def pieces(self, batch: pa.RecordBatch) -> list[memoryview]:
        cuts = (ctypes.c_int64 * (_CUTS_PER_NODE * len(self._tree.types)))()
        view, count = self.write(batch, 0, ctypes.addressof(cuts))
        return [view[start:stop] for start, stop in itertools.pairwise([0, *cuts[:count], None])]


plain_writer = functools.lru_cache(8)(PlainWriter)


@inline
def _number(out: _Output, value: int) -> None:
    if out.start != 0:
        store32(out.start + out.size, value)
    out.size, out.all_bits = out.size + 4, out.all_bits | value


@inline
def _buffer(out: _Output, size: int) -> Address:
    """Makes room for one, and returns where to fill it, or 0 if there is nothing to fill."""
    _number(out, size)
    at, out.size = out.size, out.size + size
    if size > out.largest_bytes:
        out.largest_bytes, out.largest_at = size, at
    if size >= _LARGE_BYTES:
        if out.cuts != 0:
            store64(out.cuts + 8 * out.cut_count, at)
            store64(out.cuts + 8 * out.cut_count + 8, out.size)
        out.cut_count += 2
    return out.start + at if out.start != 0 and size != 0 else 0


@inline
def _bytes(out: _Output, source: Address, size: int) -> None:
    target = _buffer(out, size)
    if target != 0:
        copy_bytes(target, source, size)


@inline
def _bits(out: _Output, bitmap: Address, start: int, count: int) -> None:
    size = (count + 7) >> 3
    target = _buffer(out, size)
    if target != 0 and start & 7 == 0:
        copy_bytes(target, bitmap + (start >> 3), size)
    elif target != 0:
        for index in range(size):
            store8(target + index, peek_bits(bitmap, start + 8 * index, start + count))


@inline
def _offsets(out: _Output, node: TypeNode, start: int, count: int, first: int) -> None:
    target = _buffer(out, (count + 1) * node.width)
    if target != 0:
        store_offset(target, node.width, 0, 0)
        for index in range(1, count + 1):
            offset = load_offset(node.values, node.width, start + index)
            store_offset(target, node.width, index, offset - first)


@helper
def _write_array(node: TypeNode, start: int, stop: int, out: _Output) -> None:
    count, bit, kind = stop - start, node.bit_offset + start, node.kind
    nulls = count if kind == Kind.NULL else 0
    if node.validity != 0:
        nulls = count - count_set_bits(node.validity, bit, bit + count)
    _number(out, nulls)
    _bits(out, node.validity, bit, count if nulls != 0 and kind != Kind.NULL else 0)
    first, last = item_range(node, start, stop) if count > 0 and kind >= Kind.BINARY else (0, 0)
    _number(out, (Kind.NULL < kind < Kind.FIXED_LIST) + (kind == Kind.BINARY))
    if kind == Kind.BOOL:
        _bits(out, node.values, bit, count)
    elif Kind.BOOL < kind < Kind.BINARY:
        _bytes(out, node.values + start * node.width, count * node.width)
    elif Kind.BINARY <= kind < Kind.FIXED_LIST:
        _offsets(out, node, start, count, first)
    if kind == Kind.BINARY:
        _bytes(out, node.data + first, last - first)
    _number(out, node.children)
    child = first_child(node)
    for _ in range(node.children):
        _number(out, last - first)
        _write_array(child, first, last, out)
        child = next_sibling(child)


@inline
def _write_columns(root: TypeNode, out: _Output) -> None:
    out.size = out.cut_count = 0
    _number(out, root.length)
    column = first_child(root)
    for _ in range(root.children):
        _write_array(column, 0, root.length, out)
        column = next_sibling(column)


@kernel
def _write_body(root: TypeNode, batch: ArrowArray, address: Address, out: _Output) -> None:
    """Only if it fits the room, and fills half. Either way it releases the batch at `address`."""
    bind_array(root, batch, 0)
    _write_columns(root, out)
    if out.size <= out.room_bytes <= 2 * out.size and out.all_bits >> 32 == 0:
        first = out.room + out.lead_bytes
        out.start = first + (-(first + out.largest_at) & 7)
        _write_columns(root, out)
    call_with(batch.release, address)

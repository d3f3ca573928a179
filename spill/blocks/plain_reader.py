"""The body of a block of plain types, checked by a kernel: see `body.py` for its bytes.

The kernel describes the arrays in Arrow's C data interface, so that one call makes the whole batch.
Its side buffer has: a zero | the array that keeps the memory alive | the batch | all the rest.
"""

import ctypes
import functools

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Record, address_of, entry_of, helper, inline, kernel
from spill_kernels.intrinsics import (
    call_with,
    copy_bytes,
    fill_bytes,
    load8,
    load32,
    load64,
    record_at,
    store64,
)
from spill_kernels.raw import HIGH_BIT_OF_EACH_BYTE, allocate, count_set_bits, load_offset, peek
from spill_rowformat.plain import PlainSchema
from spill_rowformat.type_tree import ArrowArray, Kind, TypeNode, first_child, next_sibling
from spill_rowformat.validation import has_rules, validate_leaves

_ARRAY_BYTES = ctypes.sizeof(ArrowArray)
_KEEPER_AT, _BATCH_AT = 8, 8 + _ARRAY_BYTES
# An array, its buffers, its place among its parent's children, and the padding of its copies.
_NODE_BYTES = _ARRAY_BYTES + 64
# Up to this size, room to copy all of a body costs less than finding out how much must be.
_SMALL_BYTES = 1 << 17
_UNUSUAL = -1
_LIKE = ArrowArray()  # Kernels take a type only from an argument.


class _Input(Record):
    at: Address
    end: Address
    side: Address
    side_bytes: int
    room_bytes: int  # For copies. Those beyond it are only counted.
    release: Address
    is_text: Address  # A byte for each node.
    copied_bytes: int
    text_bits: int
    is_unusual: int


class PlainReader:
    def __init__(self, schema: PlainSchema) -> None:
        self._schema, self._nodes = schema.original, schema.tree.blank()
        types = schema.tree.types
        self._is_text = np.array([each in (pa.string(), pa.large_string()) for each in types])
        self._has_rules = any(map(has_rules, types))
        self._constants = entry_of(_release), address_of(self._is_text)
        self._nodes_bytes = _BATCH_AT + _NODE_BYTES * len(types)

    def read(self, body: memoryview, validate: bool) -> pa.RecordBatch | None:
        """None for a body that is damaged, or that our own writer would not have made."""
        data = pa.py_buffer(body)
        start, room_bytes = data.address, len(body) if len(body) < _SMALL_BYTES else 0
        while True:
            side = allocate(self._nodes_bytes + room_bytes)
            source = _Input(start, start + len(body), side.address, 0, room_bytes, *self._constants)
            if _read_body(self._nodes[0], source, _LIKE) == _UNUSUAL:
                return None
            if source.copied_bytes <= room_bytes:
                break
            room_bytes = source.copied_bytes
        keeper = pa.Array.from_buffers(pa.binary(), 0, [None, side, data])
        keeper._export_to_c(side.address + _KEEPER_AT)
        batch = pa.RecordBatch._import_from_c(side.address + _BATCH_AT, self._schema)
        if validate and (self._has_rules or source.text_bits & HIGH_BIT_OF_EACH_BYTE):
            validate_leaves(batch.columns)
        return batch


plain_reader = functools.lru_cache(8)(PlainReader)


@inline
def _number(source: _Input) -> int:
    if source.at + 4 > source.end:
        source.is_unusual = 1
        return 0
    source.at += 4
    return load32(source.at - 4)


@inline
def _expect(source: _Input, value: int) -> None:
    if _number(source) != value:
        source.is_unusual = 1


@inline
def _take(source: _Input, size: int) -> Address:
    """Some of the side buffer."""
    source.side_bytes += (size + 7) & ~7
    return source.side + source.side_bytes - ((size + 7) & ~7)


@inline
def _buffer(source: _Input, size: int, alignment: int) -> Address:
    """The next one, which must have this size."""
    _expect(source, size)
    if source.is_unusual or size > source.end - source.at:
        source.is_unusual = 1
        return 0
    start, source.at = source.at, source.at + size
    if start & (alignment - 1) == 0:
        return start
    source.copied_bytes += size
    if source.copied_bytes > source.room_bytes:
        return start
    copy = _take(source, size)
    copy_bytes(copy, start, size)
    return copy


@inline
def _item_count(source: _Input, offsets: Address, width: int, length: int) -> int:
    previous = load_offset(offsets, width, 0)
    is_unusual = previous != 0
    for index in range(1, length + 1):
        offset = load_offset(offsets, width, index)
        is_unusual, previous = is_unusual or offset < previous, offset
    source.is_unusual |= is_unusual or previous >> (8 * width - 1) != 0
    return previous


@inline
def _new_array(source: _Input, like: ArrowArray, node: TypeNode, length: int) -> ArrowArray:
    array = record_at(like, _take(source, _ARRAY_BYTES))
    fill_bytes(source.side + source.side_bytes - _ARRAY_BYTES, 0, _ARRAY_BYTES)
    array.length, array.release, array.child_count = length, source.release, node.children
    array.buffer_count = (node.kind > Kind.NULL) + (Kind.NULL < node.kind < Kind.FIXED_LIST)
    array.buffer_count += node.kind == Kind.BINARY
    array.buffers, array.children = _take(source, 24), _take(source, 8 * node.children)
    store64(array.buffers, 0)
    return array


@helper
def _read_array(node: TypeNode, number: int, length: int, source: _Input, like: ArrowArray) -> int:
    """Returns the address of its description, which is the next thing in the side buffer."""
    address, kind, width = source.side + source.side_bytes, node.kind, node.width
    array = _new_array(source, like, node, length)
    array.null_count = _number(source)
    has_bits = array.null_count != 0 and kind != Kind.NULL
    validity = _buffer(source, (length + 7) >> 3 if has_bits else 0, 1)
    _expect(source, max(array.buffer_count - 1, 0))
    if source.is_unusual:
        return 0
    if has_bits:
        store64(array.buffers, validity)
        source.is_unusual |= length - count_set_bits(validity, 0, length) != array.null_count
    elif kind == Kind.NULL:
        array.null_count = length

    items = length * node.list_size if kind == Kind.FIXED_LIST else length
    if kind == Kind.BOOL:
        store64(array.buffers + 8, _buffer(source, (length + 7) >> 3, 1))
    elif Kind.BOOL < kind < Kind.BINARY:
        alignment = min(width, 8) if kind != Kind.FIXED or width == 8 or width == 16 else 1
        store64(array.buffers + 8, _buffer(source, length * width, alignment))
    elif Kind.BINARY <= kind < Kind.FIXED_LIST:
        offsets = _buffer(source, (length + 1) * width, width)
        store64(array.buffers + 8, offsets)
        items = 0 if source.is_unusual else _item_count(source, offsets, width, length)
    if kind == Kind.BINARY and not source.is_unusual:
        data = _buffer(source, items, 1)
        store64(array.buffers + 16, data)
        if not source.is_unusual and load8(source.is_text + number):
            bits = 0
            for word in range(items >> 3):
                bits |= load64(data + 8 * word)
            source.text_bits |= bits | peek(data + (items & ~7), data + items)

    _expect(source, node.children)
    child, number = first_child(node), number + 1
    for index in range(node.children):
        _expect(source, items)
        if source.is_unusual:
            return 0
        store64(array.children + 8 * index, _read_array(child, number, items, source, like))
        child, number = next_sibling(child), number + child.span
    if kind == Kind.MAP and not source.is_unusual:
        entries = record_at(like, load64(array.children))
        keys = record_at(like, load64(entries.children))
        source.is_unusual |= entries.null_count != 0 or keys.null_count != 0
    return address


@kernel
def _read_body(root: TypeNode, source: _Input, like: ArrowArray) -> int:
    store64(source.side, 0)
    source.side_bytes = _BATCH_AT
    batch = _new_array(source, like, root, _number(source))
    batch.private_data = source.side + _KEEPER_AT
    column, number = first_child(root), 1
    for index in range(root.children):
        store64(batch.children + 8 * index, _read_array(column, number, batch.length, source, like))
        if source.is_unusual:
            return _UNUSUAL
        column, number = next_sibling(column), number + column.span
    return _UNUSUAL if source.is_unusual or source.at != source.end else 0


@kernel
def _release(address: Address) -> None:
    """Arrow calls this on a batch. The keeper frees its own place, so it moves out first."""
    copy_bytes(address, load64(address + _ARRAY_BYTES - 8), _ARRAY_BYTES)
    call_with(load64(address + _ARRAY_BYTES - 16), address)

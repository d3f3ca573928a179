"""Slabs: batches that each lie in one stretch of memory, as an Arrow IPC message.

    | header: the length of each array, the place of each buffer | buffers, in preorder | padding |

A kernel can make or read any number of slabs in one call, Arrow makes a batch of one without a
copy, and its bytes can go to disk as they are. So none of this costs a Python call for each column.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill_kernels import Address, Int64s, inline, kernel
from spill_kernels.intrinsics import load64, record_at, step
from spill_rowformat.parts import assemble, batch_of, schema_at
from spill_rowformat.type_tree import BoundBatch, Kind, TypeNode, TypeTree

ALIGNMENT = 16
# A slab's size is a multiple of this, as its checksum needs.
GRAIN_BYTES = 256
# Places in the header.
BODY_BYTES_AT, ROWS_AT, ARRAYS_AT = 40, 80, 96
_MAX_IPC_DEPTH = 63


class Sources(NamedTuple):
    """Batches of one schema, as kernels see them."""

    tree: TypeTree
    roots: Int64s
    """The address of each one's nodes."""
    owner: object
    """Keeps their memory alive."""

    @classmethod
    def of(cls, batches: Sequence[BoundBatch]) -> "Sources":
        roots = np.array([batch.address for batch in batches], np.int64)
        return cls(batches[0].tree, roots, list(batches))


class Slabs(NamedTuple):
    buffer: pa.Buffer
    ends: Int64s
    rows: Int64s


class SlabFormat:
    """For some columns of a tree."""

    def __init__(self, tree: TypeTree, columns: Sequence[int] | None = None) -> None:
        self.schema = tree.schema if columns is None else schema_at(tree.schema, columns)
        self.nodes, self._children, self._types = tree.blank(), tree.children, tree.types
        tops = tree.children[0] if columns is None else [tree.children[0][c] for c in columns]
        self.tops = np.array(tops, np.int64)
        kinds = [node.kind for top in tops for node in self.nodes[top : top + self.nodes[top].span]]
        buffer_count = sum(map(_buffer_count, kinds))
        self.buffers_at = ARRAYS_AT + 16 * len(kinds) + 8
        self.header = pa.py_buffer(_header(len(kinds), buffer_count))
        self.overhead_bytes = self.header.size + (ALIGNMENT + 8) * buffer_count + GRAIN_BYTES
        self.depth = max(map(self._depth, tops), default=0)

    def batch(self, slab: pa.Buffer) -> pa.RecordBatch:
        """It shares the slab's memory: keeping one of its columns keeps them all."""
        if self.depth <= _MAX_IPC_DEPTH:
            return pa.ipc.read_record_batch(slab, self.schema)
        arrays, places = (
            struct.iter_unpack("<qq", slab[at : at + (self.header.size - at) // 16 * 16])
            for at in (ARRAYS_AT, self.buffers_at)
        )
        buffers = (slab.slice(self.header.size + at, size) if size else None for at, size in places)
        columns = [self._array(top, arrays, buffers) for top in self.tops]
        return batch_of(self.schema, columns, struct.unpack_from("<q", slab, ROWS_AT)[0])

    def _array(
        self, index: int, arrays: Iterator[tuple[int, ...]], buffers: Iterator[pa.Buffer | None]
    ) -> pa.Array:
        (length, null_count), kind = next(arrays), self.nodes[index].kind
        own = [next(buffers) for _ in range(_buffer_count(kind))] or [None]
        own[1:] = [each or pa.py_buffer(b"") for each in own[1:]]
        children = [self._array(child, arrays, buffers) for child in self._children[index]]
        return assemble(self._types[index], length, own, children, null_count)

    def _depth(self, index: int) -> int:
        return 1 + max(map(self._depth, self._children[index]), default=0)


def format_of(tree: TypeTree) -> SlabFormat:
    """Of all its columns. It is made once."""
    if (found := vars(tree).get("slab_format")) is None:
        found = vars(tree)["slab_format"] = SlabFormat(tree)
    assert isinstance(found, SlabFormat)
    return found


def bind_slabs(tree: TypeTree, addresses: Int64s, owner: object) -> Sources:
    """For whole slabs of this process's own making, whose checksums have been verified."""
    layout = format_of(tree)
    tables = np.tile(np.frombuffer(bytes(layout.nodes), np.int64), (len(addresses), 1))
    roots = tables.ctypes.data + tables.strides[0] * np.arange(len(addresses))
    _bind(layout.nodes[0], roots, addresses, len(addresses), layout.buffers_at, layout.header.size)
    return Sources(tree, roots, (tables, owner))


def _buffer_count(kind: int) -> int:
    return 0 if kind == Kind.NULL else 3 if kind == Kind.BINARY else 1 + (kind < Kind.FIXED_LIST)


@functools.lru_cache(256)
def _header(arrays: int, buffers: int) -> bytes:
    """The flatbuffer of a `Message` that holds a `RecordBatch`, with zeros for a kernel to fill."""
    message = struct.pack("<I6HihBxI4xq", 16, 12, 24, 4, 6, 8, 16, 12, 4, 3, 32, 0)
    batch = struct.pack("<5H6xiII4xq", 10, 24, 16, 4, 8, 16, 24, 28 + 16 * arrays, 0)
    vectors = (struct.pack("<4xI", count) + bytes(16 * count) for count in (arrays, buffers))
    flatbuffer = b"".join([message, batch, *vectors])
    flatbuffer += bytes(-(8 + len(flatbuffer)) % ALIGNMENT)
    return struct.pack("<ii", -1, len(flatbuffer)) + flatbuffer


@inline
def _buffer_at(body: Address, entry: Address) -> Address:
    return body + load64(entry)


@kernel
def _bind(
    like: TypeNode, roots: Int64s, slabs: Int64s, count: int, buffers_at: int, body_at: int
) -> None:
    for source in range(count):
        root, slab = record_at(like, roots[source]), slabs[source]
        root.length = load64(slab + ROWS_AT)
        entry, body = slab + buffers_at, slab + body_at
        for index in range(1, root.span):
            node, array = step(root, index), slab + ARRAYS_AT + 16 * (index - 1)
            node.length = load64(array)
            if node.kind != Kind.NULL:
                node.validity = _buffer_at(body, entry) if load64(array + 8) else 0
                entry += 16
            if Kind.NULL < node.kind < Kind.FIXED_LIST:
                node.values = _buffer_at(body, entry)
                entry += 16
            if node.kind == Kind.BINARY:
                node.data, node.data_length = _buffer_at(body, entry), load64(entry + 8)
                entry += 16

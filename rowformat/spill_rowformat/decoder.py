"""Lazy rows to Arrow columns: count, allocate once, then fill."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill_kernels.raw import POOL, allocate, fill
from spill_rowformat.counting import OVERLONG, Rows, count_rows
from spill_rowformat.errors import CorruptDataError, SizeLimitError
from spill_rowformat.filling import fill_rows
from spill_rowformat.parts import assemble, batch_of, schema_at
from spill_rowformat.type_tree import MAX_ITEMS, Kind, TypeNode, TypeTree
from spill_rowformat.validation import validate_values
from spill_rowformat.varint import MALFORMED, TRUNCATED

_FAILURES = {
    TRUNCATED: "ends before its last field",
    MALFORMED: "holds bytes that are not a value of their field's type",
    OVERLONG: "has bytes left after its last field",
}


class Counted(NamedTuple):
    """Rows whose decoded size is known, but not yet allocated."""

    stop: int
    nbytes: int
    fill: Callable[[], pa.RecordBatch]
    """To be called at most once."""


class RowDecoder:
    """Decodes rows of one plain schema, or only some of their fields. Threads may share it."""

    def __init__(self, schema: pa.Schema, fields: Sequence[int] | None = None) -> None:
        self._tree = TypeTree(schema)
        nodes = self._tree.blank()
        fields = range(len(schema)) if fields is None else fields
        self.schema = schema_at(schema, fields)
        self._output_nodes = [self._tree.children[0][field] for field in fields]
        self._wanted = np.zeros(len(nodes), np.int64)
        for index in self._output_nodes:
            self._wanted[index : index + nodes[index].span] = 1

    def decode(self, rows: pa.Array, *, max_bytes: int, validate: bool = False) -> pa.RecordBatch:
        """All the rows as one batch. A null row gives a null in every field.

        Structure is always checked; `validate` adds the rules of `validate_values`.
        """
        counted = self.count(_with_offsets(rows), 0, len(rows), max_bytes, validate)
        if counted.stop < len(rows) or counted.nbytes > max_bytes:
            raise SizeLimitError(
                f"the rows decode to {counted.nbytes:,} bytes or more, over max_bytes={max_bytes:,}"
            )
        return counted.fill()

    def count(
        self, rows: pa.Array, start: int, stop: int, target_bytes: int, validate: bool = False
    ) -> Counted:
        """Rows from `start`, up to `stop` or to the one that takes them past `target_bytes`."""
        source, nodes = _describe(rows), self._tree.blank()
        size = count_rows(nodes[0], self._wanted, source, start, stop, target_bytes)
        _raise_failure(size, source)
        stop = source.stopped_at
        return Counted(
            stop, size, lambda: self._fill(nodes, _describe(rows), start, stop, validate)
        )

    def _fill(
        self, nodes: "ctypes.Array[TypeNode]", source: Rows, start: int, stop: int, validate: bool
    ) -> pa.RecordBatch:
        buffers = {
            index: _allocate(nodes, index) for index in np.flatnonzero(self._wanted).tolist()
        }
        _raise_failure(fill_rows(nodes[0], self._wanted, source, start, stop), source)
        arrays: dict[int, pa.Array] = {}
        for index, (validity, *values) in reversed(buffers.items()):  # Children first.
            node = nodes[index]
            own = [validity if node.null_count and node.kind != Kind.NULL else None, *values]
            children = [arrays.pop(child) for child in self._tree.children[index]]
            arrays[index] = assemble(
                self._tree.types[index], node.length, own, children, node.null_count
            )
            if validate and node.kind <= Kind.BINARY:
                validate_values(arrays[index])
        return batch_of(self.schema, [arrays[index] for index in self._output_nodes], stop - start)


def _with_offsets(rows: pa.Array) -> pa.Array:
    if pa.types.is_binary_view(rows.type) or pa.types.is_null(rows.type):
        return rows.cast(pa.large_binary(), memory_pool=POOL)
    if not (pa.types.is_binary(rows.type) or pa.types.is_large_binary(rows.type)):
        raise TypeError(f"lazy rows are binary, large_binary or binary_view, not {rows.type}")
    return rows


def _describe(rows: pa.Array) -> Rows:
    validity, offsets, data = rows.buffers()
    width = 4 if pa.types.is_binary(rows.type) else 8
    return Rows(
        validity=validity.address if rows.null_count else 0,
        bit_offset=rows.offset,
        offsets=offsets.address + rows.offset * width if len(rows) else 0,
        offset_width=width,
        data=0 if data is None else data.address,
        data_length=0 if data is None else data.size,
    )


def _raise_failure(result: int, source: Rows) -> None:
    if result < 0:
        raise CorruptDataError(
            f"row {source.stopped_at} {_FAILURES[result]}: "
            "it is damaged, or was encoded with another schema"
        )


def _allocate(nodes: "ctypes.Array[TypeNode]", index: int) -> list[pa.Buffer]:
    """Give a counted node its buffers, in Arrow's order, and rewind it for filling."""
    node = nodes[index]
    kind, length, bitmap_bytes = node.kind, node.length, (node.length + 7) // 8
    buffers = [allocate(bitmap_bytes)]
    node.validity = fill(buffers[0].address, 0xFF, bitmap_bytes)

    if kind == Kind.BOOL:
        buffers.append(allocate(bitmap_bytes))
        node.values = fill(buffers[1].address, 0, bitmap_bytes)
    elif Kind.BOOL < kind < Kind.BINARY:
        buffers.append(allocate(length * node.width))
        node.values = buffers[1].address
    elif Kind.BINARY <= kind < Kind.FIXED_LIST:
        last_offset = node.data_length if kind == Kind.BINARY else nodes[index + 1].length
        if node.width == 4 and last_offset > MAX_ITEMS:
            raise SizeLimitError(
                "the rows overflow a column's 32-bit offsets: decode fewer at once"
            )
        buffers.append(allocate((length + 1) * node.width))
        node.values = fill(buffers[1].address, 0, node.width)
    if kind == Kind.BINARY:
        buffers.append(allocate(node.data_length))
        node.data = buffers[2].address

    node.length = node.data_length = 0
    return buffers

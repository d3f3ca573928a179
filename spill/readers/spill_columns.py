"""One column of one segment of a `.spill` file, read a few rows at a time where it can be."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.readers.checked_block import CheckedBlock
from spill.readers.rows import Rows
from spill.storage.block import HEADER
from spill.storage.container import BlockEntry
from spill_compression import NONE
from spill_rowformat.jit import Int64s
from spill_rowformat.nodes import Kind, kind_and_width
from spill_rowformat.parts import assemble, int64s, offsets_of, sliced_bits
from spill_rowformat.plain import PlainSchema
from spill_rowformat.plain.form import running_totals
from spill_rowformat.raw import POOL

_U32 = struct.Struct("<I")
# A block's header; then its rows, its nulls, and the length of its validity bits.
_START = struct.Struct(HEADER.format + "III")


class Layout:
    """What all the blocks of a stream share."""

    def __init__(self, schema: PlainSchema) -> None:
        self.schema, self.type = schema, schema.plain[0].type
        kind, self.width = kind_and_width(self.type)
        self.has_offsets = kind == Kind.BINARY

    def held_bytes(self, entry: BlockEntry) -> int:
        if self._is_sparse(entry):
            return entry.length // 128 + entry.rows * (17 * self.has_offsets + 1)
        return entry.length + 2 * entry.body_bytes  # Its buffers may be moved into alignment.

    def open(self, block: CheckedBlock) -> "StoredColumn":
        return (_SparseColumn if self._is_sparse(block.entry) else _WholeColumn)(block, self)

    def _is_sparse(self, entry: BlockEntry) -> bool:
        return self.width > 0 and not entry.is_compressed


class StoredColumn:
    _layout: Layout
    _offsets: Int64s | None = None

    def row_bytes(self, rows: Rows) -> Int64s | int:
        if self._offsets is None:
            return self._layout.width
        starts, stops = _spans(self._offsets, rows)
        return stops - starts + self._layout.width

    def take(self, rows: Rows) -> pa.Array:
        raise NotImplementedError


class _WholeColumn(StoredColumn):
    def __init__(self, block: CheckedBlock, layout: Layout) -> None:
        self._layout, entry = layout, block.entry
        data = memoryview(block.read(0, entry.length)).cast("B")
        self._array = block.container.decode_block(data, entry, layout.schema, False).column(0)
        self._offsets = offsets_of(self._array)[0] if layout.has_offsets else None

    def take(self, rows: Rows) -> pa.Array:
        if len(rows) == len(self._array):
            return self._array
        if isinstance(rows, range):
            return pa.concat_arrays([self._array[rows.start : rows.stop]], POOL)
        return pc.take(self._array, int64s(rows), memory_pool=POOL)


class _SparseColumn(StoredColumn):
    """Only its validity and offsets are held."""

    def __init__(self, block: CheckedBlock, layout: Layout) -> None:
        self._block, self._layout, rows = block, layout, block.entry.rows
        self._offsets_bytes = (rows + 1) * layout.width * layout.has_offsets
        longest = _START.size + (rows + 7) // 8 + 3 * _U32.size + self._offsets_bytes
        head = block.read(0, min(longest, block.entry.length))
        try:
            is_sound = self._parse(head, rows)
        except (struct.error, ValueError, IndexError, pa.ArrowException):
            is_sound = False
        if not is_sound:
            raise block.container.damaged(f"the block at byte {block.entry.offset} is malformed")

    def _parse(self, head: pa.Buffer, rows: int) -> bool:
        length, layout = self._block.entry.length, self._layout
        *stated, nulls, validity_bytes = _START.unpack_from(head)
        self._is_valid = None
        if nulls:
            bits = head.slice(_START.size, validity_bytes)
            self._is_valid = assemble(pa.bool_(), rows, [None, bits])
        at, data_bytes = _START.size + validity_bytes + _U32.size, rows * layout.width
        if layout.has_offsets:
            offsets = np.frombuffer(head, f"<i{layout.width}", rows + 1, at + _U32.size)
            self._offsets = offsets = offsets.astype(np.int64)
            if offsets[0] or (offsets[1:] < offsets[:-1]).any():
                return False
            at, data_bytes = at + _U32.size + self._offsets_bytes, int(offsets[-1])
        self._data_start = at + _U32.size
        return (
            stated == [length - 8, 1, NONE.tag, rows]
            and _U32.unpack_from(head, at) == (data_bytes,)
            and self._data_start + data_bytes + _U32.size == length
        )

    def take(self, rows: Rows) -> pa.Array:
        width, base, block = self._layout.width, self._data_start, self._block
        buffers = [self._validity(rows)]
        if self._offsets is not None:
            if isinstance(rows, range):
                first, last = self._offsets[[rows.start, rows.stop]].tolist()
                offsets = self._offsets[rows.start : rows.stop + 1] - first
                data = block.read(base + first, base + last)
            else:
                starts, stops = _spans(self._offsets, rows)
                offsets = running_totals(stops - starts)
                data = block.read_spans(base, starts, stops, int(offsets[-1]))
            buffers.append(pa.py_buffer(offsets if width == 8 else offsets.astype(np.int32)))
        elif isinstance(rows, range):
            data = block.read(base + rows.start * width, base + rows.stop * width)
        else:
            data = block.read_spans(base, starts := rows * width, starts + width, len(rows) * width)
        return assemble(self._layout.type, len(rows), [*buffers, data])

    def _validity(self, rows: Rows) -> pa.Buffer | None:
        if self._is_valid is None:
            return None
        if isinstance(rows, range):
            bits = pa.concat_arrays([self._is_valid[rows.start : rows.stop]], POOL)
        else:
            bits = pc.take(self._is_valid, int64s(rows), memory_pool=POOL)
        return sliced_bits(bits.buffers()[1], 0, len(rows))


def _spans(offsets: Int64s, rows: Rows) -> tuple[Int64s, Int64s]:
    if isinstance(rows, range):
        return offsets[rows.start : rows.stop], offsets[rows.start + 1 : rows.stop + 1]
    return offsets[rows], offsets[1:][rows]

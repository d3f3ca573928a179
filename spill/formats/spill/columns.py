"""One column of one segment of a `.spill` file, read a few rows at a time where it can be."""

import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.row_sets import Rows, as_array
from spill.blocks.block import HEADER
from spill.blocks.container import BlockEntry
from spill.formats.spill.checked_block import CheckedBlock
from spill_compression import NONE
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_rowformat.parts import assemble, int64s, offsets_of, sliced_bits
from spill_rowformat.plain import PlainSchema
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import Kind, kind_and_width

_U32_BYTES = 4
# A block's header; then its rows, its nulls, and the length of its validity bits.
_START = struct.Struct(HEADER.format + "III")


class Layout:
    """What all the blocks of a stream share."""

    def __init__(self, schema: PlainSchema) -> None:
        self.schema, self.type = schema, schema.plain[0].type
        kind, self.width = kind_and_width(self.type)
        self.has_offsets = kind == Kind.BINARY

    def held_bytes(self, entry: BlockEntry) -> int:
        if self.is_sparse(entry):
            return entry.length // 128 + entry.rows // 8
        return entry.length + 2 * entry.body_bytes  # Its buffers may be moved into alignment.

    def open(self, block: CheckedBlock) -> "StoredColumn":
        return (SparseColumn if self.is_sparse(block.entry) else _WholeColumn)(block, self)

    def is_sparse(self, entry: BlockEntry) -> bool:
        return self.width > 0 and not entry.is_compressed


class Located(NamedTuple):
    """Rows of a column that have been found, but not read."""

    row_bytes: Int64s | int
    take: Callable[[slice], pa.Array]


class StoredColumn(Protocol):
    def locate(self, rows: Rows) -> Located: ...


class _WholeColumn:
    def __init__(self, block: CheckedBlock, layout: Layout) -> None:
        self._width, entry = layout.width, block.entry
        data = memoryview(block.read(0, entry.length)).cast("B")
        self._array = block.container.decode_block(data, entry, layout.schema, False).column(0)
        self._sizes = np.diff(offsets_of(self._array)[0]) if layout.has_offsets else None

    def locate(self, rows: Rows) -> Located:
        sizes = 0 if self._sizes is None else self._sizes[as_array(rows)]
        return Located(sizes + self._width, lambda part: _take(self._array, rows[part]))


class SparseColumn:
    """Only its validity is held."""

    def __init__(self, block: CheckedBlock, layout: Layout) -> None:
        self._block, self._layout, rows = block, layout, block.entry.rows
        length = block.entry.length
        head = block.read(0, min(_START.size + (rows + 7) // 8, length))
        *stated, nulls, validity_bytes = _START.unpack_from(head.to_pybytes().ljust(_START.size))
        # Then come the number of buffers, and each one behind its length.
        self._offsets_start = self._data_start = _START.size + validity_bytes + 2 * _U32_BYTES
        if layout.has_offsets:
            self._data_start += (rows + 1) * layout.width + _U32_BYTES
        self._data_bytes = length - self._data_start - _U32_BYTES
        self._check(
            stated == [length - 8, 1, NONE.tag, rows]
            and validity_bytes == (rows + 7) // 8 * bool(nulls)
            and (
                self._data_bytes >= 0
                if layout.has_offsets
                else self._data_bytes == rows * layout.width
            )
        )
        self._is_valid = assemble(pa.bool_(), rows, [None, head[_START.size :]]) if nulls else None

    def locate(self, rows: Rows) -> Located:
        width = self._layout.width
        if not self._layout.has_offsets:
            return Located(width, lambda part: self._take_values(rows[part]))
        starts, stops = self._ends(rows)
        return Located(
            stops - starts + width,
            lambda part: self._take_bytes(rows[part], starts[part], stops[part]),
        )

    def addresses(self, rows: Rows) -> tuple[Int64s, Int64s]:
        """As a `Locator` gives them, for a column that has offsets."""
        starts, stops = self._ends(rows)
        self._block.check_spans(self._data_start, starts, stops)
        is_present = 1 if self._is_valid is None else np.asarray(_take(self._is_valid, rows))
        return self._block.entry.offset + self._data_start + starts, (stops - starts) * is_present

    def _ends(self, rows: Rows) -> tuple[Int64s, Int64s]:
        if isinstance(rows, range):
            offsets = self._read(self._offsets_start, range(rows.start, rows.stop + 1), 1)
        else:
            offsets = self._read(self._offsets_start, rows, 2)
        ends = np.frombuffer(offsets, f"<i{self._layout.width}").astype(np.int64, copy=False)
        self._check(ends[0] >= 0 and ends[-1] <= self._data_bytes and (ends[1:] >= ends[:-1]).all())
        starts, stops = (
            (ends[:-1], ends[1:]) if isinstance(rows, range) else ends.reshape(-1, 2).T.copy()
        )
        return starts, stops

    def _take_values(self, rows: Rows) -> pa.Array:
        data = self._read(self._data_start, rows, 1)
        return assemble(self._layout.type, len(rows), [self._validity(rows), data])

    def _take_bytes(self, rows: Rows, starts: Int64s, stops: Int64s) -> pa.Array:
        if isinstance(rows, range):
            offsets = np.append(0, stops - starts[0])
            starts, stops = starts[:1], stops[-1:]
        else:
            offsets = running_totals(stops - starts)
        data = self._block.read_spans(self._data_start, starts, stops, int(offsets[-1]))
        narrowed = pa.py_buffer(offsets.astype(f"i{self._layout.width}", copy=False))
        return assemble(self._layout.type, len(rows), [self._validity(rows), narrowed, data])

    def _read(self, base: int, rows: Rows, count: int) -> pa.Buffer:
        """`count` values or offsets from each of these on."""
        width = self._layout.width
        if isinstance(rows, range):
            return self._block.read(base + rows.start * width, base + rows.stop * width)
        starts, size = rows * width, count * width
        return self._block.read_spans(base, starts, starts + size, len(rows) * size)

    def _validity(self, rows: Rows) -> pa.Buffer | None:
        if self._is_valid is None:
            return None
        return sliced_bits(_take(self._is_valid, rows).buffers()[1], 0, len(rows))

    def _check(self, is_sound: object) -> None:
        if not is_sound:
            block = self._block
            raise block.container.damaged(f"the block at byte {block.entry.offset} is malformed")


def _take(array: pa.Array, rows: Rows) -> pa.Array:
    if len(rows) == len(array):
        return array
    if isinstance(rows, range):
        return pa.concat_arrays([array[rows.start : rows.stop]], POOL)
    return pc.take(array, int64s(rows), memory_pool=POOL)

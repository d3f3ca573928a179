"""One column of one segment of a `.spill` file. Every byte that is used has been checked."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from spill.readers.base import Context
from spill.readers.files import OpenFile
from spill.readers.rows import Rows, as_array
from spill.storage.block import HEADER
from spill.storage.checksums import range_checksums
from spill.storage.container import BlockEntry, ContainerReader
from spill_compression import NONE
from spill_rowformat.jit import Address, Int64s, kernel
from spill_rowformat.jit.intrinsics import copy_bytes
from spill_rowformat.nodes import Kind, kind_and_width
from spill_rowformat.parts import assemble, int64s, offsets_of, sliced_bits
from spill_rowformat.plain import PlainSchema
from spill_rowformat.plain.form import running_totals
from spill_rowformat.raw import POOL, allocate

# Below this, one read of a whole block costs less than finding the parts that are wanted.
_SPARSE_BYTES = 1 << 16
_BODY_START = struct.Struct("<III")  # Rows, nulls, and the length of the validity bits.
_BUFFERS_START = struct.Struct("<II")  # How many there are, and the length of the offsets.


def is_sparse(entry: BlockEntry, data_type: pa.DataType) -> bool:
    """Whether the block's rows can be read one by one."""
    is_binary = kind_and_width(data_type)[0] == Kind.BINARY
    return is_binary and not entry.is_compressed and entry.length > _SPARSE_BYTES


def held_bytes(entry: BlockEntry, data_type: pa.DataType) -> int:
    """A block is read, and then its buffers may have to be moved into alignment."""
    if is_sparse(entry, data_type):
        return 18 * entry.rows + entry.length // 256
    return entry.length + entry.body_bytes * (1 + entry.is_compressed)


class CheckedBlock:
    def __init__(
        self, file: OpenFile, container: ContainerReader, entry: BlockEntry, context: Context
    ) -> None:
        self._file, self.container, self.entry, self._context = file, container, entry, context
        size = container.stored_bytes(entry) - entry.padded_length
        stored = file.read(entry.offset + entry.padded_length, size)
        context.count(stored_bytes=size)
        if xxhash.xxh3_64_intdigest(stored) != entry.checksum:
            raise container.failed_checksum(entry)
        self._checksums = np.frombuffer(stored, "<u8")

    def read(self, start: int, stop: int) -> pa.Buffer:
        step = self.container.range_bytes
        first, last = start // step, -(-stop // step)
        data = self._ranges(np.array([first]), np.array([last]), self._checksums[first:last])
        return data.slice(start - first * step, stop - start)

    def read_spans(self, starts: Int64s, stops: Int64s) -> tuple[pa.Buffer, Int64s]:
        """A buffer that holds these ascending spans of the block, and where each begins in it."""
        step = self.container.range_bytes
        first, last = starts // step, -(-stops // step)
        opens_run = np.ones(len(first) + 1, np.bool_)
        opens_run[1:-1] = first[1:] > last[:-1]
        first, last = first[opens_run[:-1]], last[opens_run[1:]]
        before = running_totals(last - first)
        skipped = first - before[:-1]
        wanted = np.arange(before[-1]) + np.repeat(skipped, last - first)
        data = self._ranges(first, last, self._checksums[wanted], is_scattered=True)
        return data, starts - step * skipped[np.cumsum(opens_run[:-1]) - 1]

    def _ranges(
        self, first: Int64s, last: Int64s, expected: np.ndarray, is_scattered: bool = False
    ) -> pa.Buffer:
        entry, step = self.entry, self.container.range_bytes
        starts = entry.offset + first * step
        stops = entry.offset + np.minimum(last * step, entry.padded_length)
        if is_scattered:
            self._file.will_need(starts, stops)
        data = self._file.read_spans(starts, stops)
        self._context.count(stored_bytes=data.size)
        if range_checksums([memoryview(data).cast("B")], step) != expected.tobytes():
            raise self.container.failed_checksum(entry)
        return data


class WholeColumn:
    def __init__(self, block: CheckedBlock, schema: PlainSchema) -> None:
        entry = block.entry
        data = memoryview(block.read(0, entry.length)).cast("B")
        self._array = block.container.decode_block(data, entry, schema, validate=False).column(0)
        kind, self._width = kind_and_width(self._array.type)
        self._offsets = offsets_of(self._array)[0] if kind == Kind.BINARY else None

    def costs(self, rows: Rows) -> Int64s | int:
        """The memory that taking each row needs."""
        if self._offsets is None:
            return self._width
        starts, stops = _spans(self._offsets, rows)
        return stops - starts + self._width

    def take(self, rows: Rows) -> pa.Array:
        if len(rows) == len(self._array):
            return self._array
        if isinstance(rows, range):
            return pa.concat_arrays([self._array[rows.start : rows.stop]], POOL)
        return pc.take(self._array, int64s(rows), memory_pool=POOL)


class SparseColumn:
    """Strings or lazy rows, of which only the validity and the offsets are held."""

    def __init__(self, block: CheckedBlock, data_type: pa.DataType) -> None:
        self._block, self._type, rows = block, data_type, block.entry.rows
        self._width = kind_and_width(data_type)[1]
        longest = HEADER.size + 24 + (rows + 7) // 8 + (rows + 1) * self._width
        try:
            self._parse(block.read(0, min(longest, block.entry.length)), rows)
        except (struct.error, IndexError, pa.ArrowException):
            raise block.container.damaged("a block of strings or lazy rows is malformed") from None

    def _parse(self, head: pa.Buffer, rows: int) -> None:
        length = self._block.entry.length
        stated_rows, nulls, validity_bytes = _BODY_START.unpack_from(head, HEADER.size)
        at = HEADER.size + _BODY_START.size
        self._is_valid = None
        if nulls:
            self._is_valid = assemble(pa.bool_(), rows, [None, head.slice(at, validity_bytes)])
        buffers = _BUFFERS_START.unpack_from(head, at := at + validity_bytes)
        offsets = head.slice(at := at + _BUFFERS_START.size, (rows + 1) * self._width)
        self._offsets = np.frombuffer(offsets, f"<i{self._width}").astype(np.int64)
        (data_bytes,) = struct.unpack_from("<I", head, at := at + offsets.size)
        self._data_start = at + 4
        if (
            HEADER.unpack_from(head) != (length - 8, 1, NONE.tag)
            or (stated_rows, *buffers) != (rows, 2, offsets.size)
            or (self._offsets[0], self._offsets[-1]) != (0, data_bytes)
            or self._data_start + data_bytes + 4 != length
            or (self._offsets[1:] < self._offsets[:-1]).any()
        ):
            raise IndexError

    def costs(self, rows: Rows) -> Int64s:
        starts, stops = _spans(self._offsets, rows)
        if isinstance(rows, range):
            return stops - starts + self._width
        # A row is read with what lies before it, or else with the rest of its ranges.
        alone = stops - starts + 2 * self._block.container.range_bytes
        return np.minimum(np.diff(stops, prepend=starts[0]), alone) + self._width

    def take(self, rows: Rows) -> pa.Array:
        starts, stops = _spans(self._offsets, rows)
        if isinstance(rows, range):
            offsets = self._offsets[rows.start : rows.stop + 1] - starts[0]
            data = self._block.read(self._data_start + starts[0], self._data_start + stops[-1])
        else:
            source, places = self._block.read_spans(
                self._data_start + starts, self._data_start + stops
            )
            offsets = running_totals(stops - starts)
            data = allocate(int(offsets[-1]))
            _copy_spans(source.address, places, offsets, len(rows), data.address)
        narrowed = pa.py_buffer(offsets.astype(f"i{self._width}", copy=False))
        return assemble(self._type, len(rows), [self._validity(rows), narrowed, data])

    def _validity(self, rows: Rows) -> pa.Buffer | None:
        if self._is_valid is None:
            return None
        bits = pc.take(self._is_valid, int64s(as_array(rows)), memory_pool=POOL)
        return sliced_bits(bits.buffers()[1], 0, len(rows))


def _spans(offsets: Int64s, rows: Rows) -> tuple[Int64s, Int64s]:
    if isinstance(rows, range):
        return offsets[rows.start : rows.stop], offsets[rows.start + 1 : rows.stop + 1]
    return offsets[rows], offsets[rows + 1]


@kernel
def _copy_spans(source: Address, places: Int64s, offsets: Int64s, count: int, out: Address) -> None:
    for row in range(count):
        copy_bytes(out + offsets[row], source + places[row], offsets[row + 1] - offsets[row])

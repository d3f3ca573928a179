"""Parts of a block of a `.spill` file. Every byte that is handed on has been checked."""

import numpy as np
import pyarrow as pa
import xxhash

from spill.blocks.checksums import hash_state, xxh3
from spill.blocks.container import BlockEntry, ContainerReader
from spill.formats.spans import read_fully
from spill.io.files import OpenFile
from spill_kernels import Address, Int64s, Record, kernel
from spill_kernels.intrinsics import copy_bytes, load64
from spill_kernels.raw import allocate

# Small enough to stay in the processor's cache between being read, checked and copied out.
WINDOW_BYTES = 1 << 17
# Reading this much more costs about as much as another call.
_GAP_BYTES = 8192
_UNREADABLE, _DAMAGED = -1, -2
_ZERO = np.zeros(1, np.int64)


class _Block(Record):
    descriptor: int
    offset: int
    length: int
    range_bytes: int
    checksums: Address
    hash_state: Address
    window: Address
    window_bytes: int


class BlockReader:
    """For one thread."""

    def __init__(self, file: OpenFile, container: ContainerReader) -> None:
        self.file, self.container = file, container
        self.window = allocate(WINDOW_BYTES - WINDOW_BYTES % container.range_bytes)
        self.hash_state = hash_state()
        self.bytes_read = 0


class CheckedBlock:
    def __init__(self, reader: BlockReader, entry: BlockEntry) -> None:
        self._reader, self.entry, self.container = reader, entry, reader.container
        size = self.container.stored_bytes(entry) - entry.padded_length
        stored = reader.file.read(entry.offset + entry.padded_length, size)
        reader.bytes_read += size
        if xxhash.xxh3_64_intdigest(stored) != entry.checksum:
            raise self.container.failed_checksum(entry)
        self._checksums = pa.py_buffer(stored)
        self._block = _Block(
            reader.file.descriptor,
            entry.offset,
            entry.padded_length,
            self.container.range_bytes,
            self._checksums.address,
            reader.hash_state.ctypes.data,
            reader.window.address,
            reader.window.size,
        )

    def read(self, start: int, stop: int) -> pa.Buffer:
        return self.read_spans(start, _ZERO, np.array([stop - start]), stop - start)

    def read_spans(self, base: int, starts: Int64s, stops: Int64s, size: int) -> pa.Buffer:
        """Ascending spans, counted from `base`, end to end. `size` is the sum of their lengths."""
        data = allocate(size)
        self.check_spans(base, starts, stops, data.address)
        return data

    def check_spans(self, base: int, starts: Int64s, stops: Int64s, out: Address = 0) -> None:
        """And copy them, if there is somewhere to."""
        self._reader.file.fetch(
            starts, stops, self.entry.offset + base, margin=self.container.range_bytes
        )
        if len(starts) > 1:
            self._reader.file.will_need(starts, stops, self.entry.offset + base)
        result = _read_spans(self._block, base, starts, stops, len(starts), out)
        if result == _UNREADABLE:
            self._reader.file.read(self.entry.offset + base + int(starts[0]), 1)  # For its error.
            raise ValueError("part of it cannot be read")
        if result == _DAMAGED:
            raise self.container.failed_checksum(self.entry)
        self._reader.bytes_read += result


@kernel
def _read_spans(
    block: _Block, base: int, starts: Int64s, stops: Int64s, count: int, out: Address
) -> int:
    """Returns how many bytes of the file were read, or a failure."""
    # The window has the bytes from low to high. Those of its spans so far are good up to checked.
    low, high, checked, total, step = 0, 0, 0, 0, block.range_bytes
    for span in range(count):
        at, stop = base + starts[span], base + stops[span]
        if at < 0 or stop > block.length or (span > 0 and starts[span] < starts[span - 1]):
            return _DAMAGED
        while at < stop:
            if not low <= at < high:
                low, high, checked, later = at - at % step, stop, 0, span + 1
                limit = min(low + block.window_bytes, block.length)
                while later < count and high < limit and base + starts[later] <= high + _GAP_BYTES:
                    high, later = max(high, base + stops[later]), later + 1
                high = min(high + (-high) % step, limit)
                if not read_fully(block.descriptor, block.window, high - low, block.offset + low):
                    return _UNREADABLE
                total += high - low
            size = min(stop, high) - at
            if at >= checked:
                checked = at - at % step
            while checked < at + size:
                data, length = block.window + checked - low, min(step, high - checked)
                if xxh3(block.hash_state, data, length) != load64(
                    block.checksums + checked // step * 8
                ):
                    return _DAMAGED
                checked += step
            if out != 0:
                copy_bytes(out, block.window + at - low, size)
                out += size
            at += size
    return total

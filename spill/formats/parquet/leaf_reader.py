"""One leaf of a list, read some rows at a time as its levels and its values."""

import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spill.formats.parquet.delta import decode_deltas
from spill.formats.parquet.hybrid import decode_indices, decode_levels
from spill.formats.parquet.pages import DELTA_BINARY_PACKED, Page
from spill.formats.parquet.profile import ChunkPages
from spill.formats.parquet.trailer import Readable
from spill.formats.parquet.varints import read_number
from spill_kernels import Address, Record, kernel
from spill_kernels.intrinsics import (
    bytes_below,
    count_ones,
    load32,
    load64,
    store32,
    store64,
    trailing_zeros,
)
from spill_kernels.raw import POOL, allocate, copy_padded, low_bits, store_offset
from spill_rowformat.parts import assemble
from spill_rowformat.type_tree import Kind, kind_and_width


class Levels(NamedTuple):
    """A byte for each, in padded buffers."""

    repetitions: pa.Buffer
    definitions: pa.Buffer

    @property
    def span(self) -> tuple[Address, Address, int]:
        return self.repetitions.address, self.definitions.address, self.repetitions.size


class _Advance(Record):
    highest_repetition: int
    highest_definition: int
    rows_left: int
    values: int


@dataclass
class _OpenPage:
    """What is left of it."""

    levels: Levels
    values: pa.Array
    is_indices: bool


class LeafReader:
    """Raises ValueError at damage."""

    def __init__(self, file: Readable, chunk: ChunkPages, value_type: pa.DataType) -> None:
        self._file, self._chunk, self._type = file, chunk, value_type
        self._codec = None if chunk.codec == "UNCOMPRESSED" else pa.Codec(chunk.codec)
        self._highest = chunk.column.max_repetition_level, chunk.column.max_definition_level
        self._unread: Iterator[Page] = iter(chunk.data)
        self._page: _OpenPage | None = None
        self._rows_left = chunk.rows
        self._dictionary: pa.Array | None = None

    def read(self, rows: int) -> tuple[list[Levels], pa.Array]:
        """The levels of the next rows, page by page, and those of their values that are present."""
        levels, values, advance = [], [], _Advance(*self._highest, rows)
        # A row may go on into the next page, so only the start of another row ends it.
        while page := self._page or self._open_next():
            count = _advance(*page.levels.span, advance)
            taken, page.values = page.values[: advance.values], page.values[advance.values :]
            levels.append(Levels(*(each[:count] for each in page.levels)))
            values.append(self._looked_up(taken) if page.is_indices else taken)
            if count < page.levels.repetitions.size:
                page.levels, self._page = Levels(*(each[count:] for each in page.levels)), page
                break
            self._page = None
        self._rows_left -= rows
        if advance.rows_left or not levels or (self._page and not self._rows_left):
            raise ValueError("a row group does not have the rows that its footer says")
        if levels[0].repetitions[0]:
            raise ValueError("a page's levels are damaged")
        if len(values) == 1 and page and page.is_indices:
            return levels, values[0]
        return levels, pa.concat_arrays(values, POOL)

    def _open_next(self) -> _OpenPage | None:
        if (page := next(self._unread, None)) is None:
            return None
        head, body = self._contents(page)
        if page.level_bytes is None:
            repetitions, body = _length_prefixed(body)
            definitions, body = _length_prefixed(body)
        else:
            repetitions, definitions = head[: page.level_bytes[0]], head[page.level_bytes[0] :]
        levels = Levels(
            decode_levels(repetitions, page.values, self._highest[0]),
            decode_levels(definitions, page.values, self._highest[1]),
        )
        if (count := _count_values(*levels.span, _Advance(*self._highest))) < 0:
            raise ValueError("a page's levels are damaged")
        if page.encoding == DELTA_BINARY_PACKED:
            body = decode_deltas(body, count, self._type.byte_width)
        decode = (
            decode_indices if page.uses_dictionary else functools.partial(plain_values, self._type)
        )
        return _OpenPage(levels, decode(body, count), page.uses_dictionary)

    def _contents(self, page: Page) -> tuple[pa.Buffer, pa.Buffer]:
        """The levels, if they are stored apart, and the rest."""
        stored = pa.py_buffer(self._file.read(page.offset, page.stored_bytes))
        if page.crc is not None and zlib.crc32(stored) != page.crc % 2**32:
            raise ValueError("a page fails its checksum")
        if (split := sum(page.level_bytes or ())) > min(stored.size, page.uncompressed_bytes):
            raise ValueError("a page's levels run past their end")
        if self._codec is None or page.raw_bytes == stored.size:
            return stored[:split], stored[split:]
        size = page.uncompressed_bytes - split
        # Arrow would leave the rest of a larger buffer as it found it.
        if self._codec.name == "snappy" and read_number(stored[split:], 0)[0] != size:
            raise ValueError("a page is not the size that its header says")
        return stored[:split], self._codec.decompress(stored[split:], size, memory_pool=POOL)

    def _looked_up(self, indices: pa.Array) -> pa.Array:
        if self._dictionary is None:
            if (page := self._chunk.dictionary) is None:
                raise ValueError("a dictionary is missing")
            entries = plain_values(self._type, self._contents(page)[1], page.values)
            self._dictionary = pa.concat_arrays([entries], POOL)
        kind, width = kind_and_width(self._type)
        if kind == Kind.BINARY or not len(indices):
            return pc.take(self._dictionary, indices, memory_pool=POOL)
        entries, out = self._dictionary.buffers()[1], allocate(width * len(indices))
        span = indices.buffers()[1].address + 4 * indices.offset, len(indices)
        if not _look_up(*span, entries.address, len(self._dictionary), width, out.address):
            raise ValueError("a page's indices are outside its dictionary")
        return assemble(self._type, len(indices), [None, out], null_count=0)


def plain_values(data_type: pa.DataType, data: pa.Buffer, count: int) -> pa.Array:
    """Numbers stay where they are, and so may be unaligned."""
    kind, width = kind_and_width(data_type)
    if count * (4 if kind == Kind.BINARY else width) > data.size:
        raise ValueError("a page ends too soon")
    if kind != Kind.BINARY:
        return assemble(data_type, count, [None, data])
    offsets, out = allocate(width * (count + 1)), allocate(data.size)
    end = data.address + data.size
    if not _split_strings(data.address, end, count, width, offsets.address, out.address):
        raise ValueError("a page ends too soon")
    return assemble(data_type, count, [None, offsets, out])


def _length_prefixed(data: pa.Buffer) -> tuple[pa.Buffer, pa.Buffer]:
    stop = 4 + int.from_bytes(data[:4], "little")
    if stop > data.size:
        raise ValueError("a page's levels run past their end")
    return data[4:stop], data[stop:]


@kernel
def _advance(repetitions: Address, definitions: Address, count: int, state: _Advance) -> int:
    """Pass up to `rows_left` rows, and count their values. Returns how many levels they have."""
    done, values, rows_left, highest = 0, 0, state.rows_left, state.highest_definition
    while done < count:
        starts = bytes_below(repetitions + done, 1) & low_bits(count - done)
        if count_ones(starts) > rows_left:
            for _ in range(rows_left):
                starts &= starts - 1
            count, starts, rows_left = done + trailing_zeros(starts), 0, 0
        rows_left -= count_ones(starts)
        values += count_ones(low_bits(count - done) & ~bytes_below(definitions + done, highest))
        done += 64
    state.values, state.rows_left = values, rows_left
    return count


@kernel
def _count_values(repetitions: Address, definitions: Address, count: int, state: _Advance) -> int:
    """Returns -1 if a level is too high."""
    values, too_high, highest = 0, 0, state.highest_definition
    for word in range((count + 63) >> 6):
        inside, defined = low_bits(count - 64 * word), definitions + 64 * word
        too_high |= inside & ~bytes_below(repetitions + 64 * word, state.highest_repetition + 1)
        too_high |= inside & ~bytes_below(defined, highest + 1)
        values += count_ones(inside & ~bytes_below(defined, highest))
    return -1 if too_high else values


@kernel
def _look_up(
    indices: Address, count: int, entries: Address, entry_count: int, width: int, out: Address
) -> int:
    """Of numbers 4 or 8 bytes wide. Returns 0 if an index is too high."""
    for position in range(count):
        index = load32(indices + 4 * position)
        if index >= entry_count:
            return 0
        if width == 4:
            store32(out + 4 * position, load32(entries + 4 * index))
        else:
            store64(out + 8 * position, load64(entries + 8 * index))
    return 1


@kernel
def _split_strings(
    at: Address, end: Address, count: int, width: int, offsets: Address, out: Address
) -> int:
    """From PLAIN byte arrays to Arrow's. Returns 0 if they end too soon."""
    total = 0
    store_offset(offsets, width, 0, 0)
    for index in range(count):
        if at + 4 > end or at + 4 + load32(at) > end:
            return 0
        size = load32(at)
        copy_padded(out + total, at + 4, size, end)
        at, total = at + 4 + size, total + size
        store_offset(offsets, width, index + 1, total)
    return 1

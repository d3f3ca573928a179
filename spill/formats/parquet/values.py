"""A page's values, in any encoding, from which some can be taken. Damage raises ValueError.

They come as they are stored: fixed-size binary for numbers, and a byte for each boolean.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from spill.formats.parquet import pages
from spill.formats.parquet.delta import decode_deltas
from spill.formats.parquet.hybrid import decode_indices, decode_levels
from spill.formats.spans import Spans, copy_spans
from spill.formats.steps import Spend
from spill.formats.varints import read_number
from spill_kernels import Address, Int64s, kernel
from spill_kernels.intrinsics import copy_bytes, load32, load64, store32, store64
from spill_kernels.raw import allocate, copy_padded, store_offset
from spill_rowformat.parts import assemble
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import MAX_ITEMS

_LENGTH_BYTES, _DELTA_HEADER_BYTES = 4, 12
_DELTAS = pages.DELTA_BINARY_PACKED, pages.DELTA_LENGTH_BYTE_ARRAY, pages.DELTA_BYTE_ARRAY
# For less than one in this many of its indices, a page is not decoded whole.
_SPARSE_SHARE = 32
_ENDS_TOO_SOON = "a page ends too soon"
_BAD_INDEX = "a page's indices are outside its dictionary"


class Numbers(NamedTuple):
    type: pa.DataType
    data: pa.Buffer

    def take(self, spans: Spans, spend: Spend, may_share: bool) -> pa.Array:
        """If it `may_share`, most of a page is not copied, and so may be unaligned."""
        own = spans.scaled(self.type.byte_width)
        if may_share and len(own.starts) == 1 and 2 * own.total > self.data.size:
            return numbers(self.type, self.data.slice(own.starts[0], own.total))
        return numbers(self.type, copy_spans(self.data, own))

    def look_up(self, indices: pa.Buffer, spend: Spend) -> pa.Array:
        width, count = self.type.byte_width, indices.size // 4
        entries, out = (self.data.address, self.data.size // width), allocate(width * count)
        if not _look_up(indices.address, count, *entries, width, out.address):
            raise ValueError(_BAD_INDEX)
        return numbers(self.type, out)


class Strings(NamedTuple):
    type: pa.DataType
    data: pa.Buffer
    offsets: Int64s
    gap: int
    """Each starts this far after its offset, and ends at the next."""

    def take(self, spans: Spans, spend: Spend, may_share: bool) -> pa.Array:
        return self.look_up(pa.py_buffer(spans.indices().astype(np.uint32)), spend)

    def look_up(self, indices: pa.Buffer, spend: Spend) -> pa.Array:
        count, width = indices.size // 4, 4 if self.type == pa.binary() else 8
        chosen = indices.address, count, self.offsets, self.gap
        if (total := _measure_strings(*chosen, len(self.offsets) - 1)) < 0:
            raise ValueError(_BAD_INDEX)
        spend(total)
        if width == 4 and total > MAX_ITEMS:
            raise ValueError("the strings of a row are too long for their type")
        offsets, out = allocate(width * (count + 1)), allocate(total)
        source = self.data.address, self.data.address + self.data.size
        _gather_strings(*chosen, *source, width, offsets.address, out.address)
        return assemble(self.type, count, [None, offsets, out], null_count=0)


Plain: TypeAlias = Numbers | Strings


class Indices:
    def __init__(self, encoded: pa.Buffer, count: int, dictionary: Plain) -> None:
        self._encoded, self._count, self._dictionary = encoded, count, dictionary
        self._decoded: pa.Buffer | None = None

    def take(self, spans: Spans, spend: Spend, may_share: bool) -> pa.Array:
        if self._decoded is None and spans.total * _SPARSE_SHARE < self._count:
            decoded = decode_indices(self._encoded, self._count, spans).buffers()[1]
        else:
            decoded = self._decoded or decode_indices(self._encoded, self._count).buffers()[1]
            self._decoded = decoded
        if len((own := spans.scaled(4)).starts) == 1:
            return self._dictionary.look_up(decoded.slice(own.starts[0], own.total), spend)
        return self._dictionary.look_up(copy_spans(decoded, own), spend)


Values: TypeAlias = Plain | Indices


def numbers(stored_type: pa.DataType, data: pa.Buffer) -> pa.Array:
    return assemble(stored_type, data.size // stored_type.byte_width, [None, data], null_count=0)


def plain_values(stored_type: pa.DataType, data: pa.Buffer, count: int) -> Plain:
    is_fixed = pa.types.is_fixed_size_binary(stored_type)
    if (size := count * (stored_type.byte_width if is_fixed else _LENGTH_BYTES)) > data.size:
        raise ValueError(_ENDS_TOO_SOON)
    if is_fixed:
        return Numbers(stored_type, data[:size])
    if not _find_strings(data.address, data.size, count, offsets := np.empty(count + 1, np.int64)):
        raise ValueError(_ENDS_TOO_SOON)
    return Strings(stored_type, data, offsets, _LENGTH_BYTES)


def check_empty(page: pages.Page, body: Callable[[], pa.Buffer]) -> None:
    """For one whose levels give it no values: damage to them may show only in what follows."""
    is_sound = page.encoding != pages.BYTE_STREAM_SPLIT
    if page.encoding in _DELTAS:
        header = bytes(body()[:_DELTA_HEADER_BYTES]).ljust(_DELTA_HEADER_BYTES + 3, b"\0")
        block, at = read_number(header, 0)
        miniblocks, at = read_number(header, at)
        is_sound = 0 < miniblocks <= block and not read_number(header, at)[0]
    if not is_sound:
        raise ValueError("a page's levels give it no values, but it is not empty")


def decode_values(
    page: pages.Page,
    physical_type: str,
    stored_type: pa.DataType,
    data: pa.Buffer,
    count: int,
    dictionary: Callable[[], Plain],
    admit: Callable[[int], None],
) -> Values:
    """`admit` is told of strings that take more than their page."""
    if page.uses_dictionary:
        return Indices(data, count, dictionary())
    match page.encoding, physical_type:
        case pages.PLAIN, "BOOLEAN":
            bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            data = pa.py_buffer(bits)
        case pages.RLE, "BOOLEAN":
            data = decode_levels(data[_LENGTH_BYTES:], count, 1)
        case pages.DELTA_BINARY_PACKED, "INT32" | "INT64":
            data, _ = decode_deltas(data, count, stored_type.byte_width)
        case pages.BYTE_STREAM_SPLIT, kind if kind not in ("BOOLEAN", "BYTE_ARRAY"):
            streams = np.frombuffer(data, np.uint8).reshape(stored_type.byte_width, count)
            data = pa.py_buffer(streams.T.ravel())
        case pages.DELTA_LENGTH_BYTE_ARRAY, "BYTE_ARRAY":
            return Strings(stored_type, *_after_lengths(data, count), 0)
        case pages.DELTA_BYTE_ARRAY, "BYTE_ARRAY":
            return Strings(stored_type, *_with_prefixes(data, count, admit), 0)
        case pages.DELTA_BYTE_ARRAY, "FIXED_LEN_BYTE_ARRAY":
            data, offsets = _with_prefixes(data, count, admit)
            if (np.diff(offsets) != stored_type.byte_width).any():
                raise ValueError("a page's values are not of their type's length")
        case encoding, _ if encoding != pages.PLAIN:
            raise ValueError(f"a page of {physical_type} has the unknown encoding {encoding}")
    return plain_values(stored_type, data, count)


def _lengths(data: pa.Buffer, count: int) -> tuple[Int64s, pa.Buffer]:
    decoded, rest = decode_deltas(data, count, 4)
    if ((lengths := np.frombuffer(decoded, np.int32)) < 0).any():
        raise ValueError("a page has a negative length")
    return lengths.astype(np.int64), rest


def _after_lengths(data: pa.Buffer, count: int) -> tuple[pa.Buffer, Int64s]:
    lengths, rest = _lengths(data, count)
    if (offsets := running_totals(lengths))[-1] > rest.size:
        raise ValueError(_ENDS_TOO_SOON)
    return rest, offsets


def _with_prefixes(
    data: pa.Buffer, count: int, admit: Callable[[int], None]
) -> tuple[pa.Buffer, Int64s]:
    prefixes, rest = _lengths(data, count)
    suffixes, suffix_offsets = _after_lengths(rest, count)
    lengths = prefixes + np.diff(suffix_offsets)
    if prefixes[0] or (prefixes[1:] > lengths[:-1]).any():
        raise ValueError("a page has a prefix that is longer than the value before it")
    admit(int((offsets := running_totals(lengths))[-1]))
    out = allocate(int(offsets[-1]))
    _join_prefixes(prefixes, offsets, count, suffixes.address, out.address)
    return out, offsets


@kernel
def _look_up(
    indices: Address, count: int, entries: Address, entry_count: int, width: int, out: Address
) -> int:
    """Returns 0 if an index is too high."""
    for position in range(count):
        index = load32(indices + 4 * position)
        if index >= entry_count:
            return 0
        if width == 4:
            store32(out + 4 * position, load32(entries + 4 * index))
        elif width == 8:
            store64(out + 8 * position, load64(entries + 8 * index))
        else:
            copy_bytes(out + width * position, entries + width * index, width)
    return 1


@kernel
def _find_strings(data: Address, size: int, count: int, offsets: Int64s) -> int:
    """Each follows its length. Returns 0 if they end too soon."""
    at = offsets[0] = 0
    for index in range(count):
        if at + 4 > size:
            return 0
        at += 4 + load32(data + at)
        offsets[index + 1] = at
    return 1 if at <= size else 0


@kernel
def _measure_strings(
    indices: Address, count: int, offsets: Int64s, gap: int, entry_count: int
) -> int:
    """Returns -1 if an index is too high."""
    total = 0
    for position in range(count):
        index = load32(indices + 4 * position)
        if index >= entry_count:
            return -1
        total += offsets[index + 1] - offsets[index] - gap
    return total


@kernel
def _gather_strings(
    indices: Address,
    count: int,
    offsets: Int64s,
    gap: int,
    data: Address,
    end: Address,
    width: int,
    out_offsets: Address,
    out: Address,
) -> None:
    total = 0
    store_offset(out_offsets, width, 0, 0)
    for position in range(count):
        index = load32(indices + 4 * position)
        size = offsets[index + 1] - offsets[index] - gap
        copy_padded(out + total, data + offsets[index] + gap, size, end)
        total += size
        store_offset(out_offsets, width, position + 1, total)


@kernel
def _join_prefixes(
    prefixes: Int64s, offsets: Int64s, count: int, suffixes: Address, out: Address
) -> None:
    previous = out
    for index in range(count):
        size = offsets[index + 1] - offsets[index] - prefixes[index]
        copy_bytes(out + offsets[index], previous, prefixes[index])
        previous = out + offsets[index]
        copy_bytes(previous + prefixes[index], suffixes, size)
        suffixes += size

"""Page headers: read, since a reader's memory depends on its pages, and written."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from spill.formats.parquet.metadata import ChunkPlace
from spill.formats.parquet.thrift import FALSE, I32, STRUCT, Struct, read_struct, write_value
from spill.formats.parquet.thrift_fields import MISSING, Fields
from spill.formats.parquet.trailer import Readable

DATA_PAGE_V1, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE, RLE_DICTIONARY, BYTE_STREAM_SPLIT = 0, 3, 8, 9
DELTA_BINARY_PACKED, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY = 5, 6, 7
INTEGER_BYTES = {"INT32": 4, "INT64": 8}
_TYPE, _UNCOMPRESSED, _COMPRESSED, _CRC, _DATA_V1, _DICTIONARY, _DATA_V2 = 1, 2, 3, 4, 5, 7, 8
_VALUES, _V1_ENCODING, _V2_IS_COMPRESSED = 1, 2, 7
_HEADER = Fields(
    kind=(_TYPE, I32),
    uncompressed_bytes=(_UNCOMPRESSED, I32),
    stored_bytes=(_COMPRESSED, I32),
    crc=(_CRC, I32),
    **{f"v1_{number}": (_DATA_V1, number, I32) for number in range(1, 5)},
    **{f"dictionary_{number}": (_DICTIONARY, number, I32) for number in range(1, 3)},
    **{f"v2_{number}": (_DATA_V2, number, I32) for number in range(1, 7)},
    is_raw=(_DATA_V2, _V2_IS_COMPRESSED, FALSE),
)
_OWN_FIELDS = {
    DATA_PAGE_V1: slice(4, 8),
    DICTIONARY_PAGE: slice(8, 10),
    DATA_PAGE_V2: slice(10, 16),
}
_DICTIONARY_ENCODINGS = 2, RLE_DICTIONARY
_MAX_HEADER_BYTES = 16 << 20
# Writers get a chunk's total size wrong, so it is held only against a page of more than this.
_HARMLESS_BYTES = 4 << 20


class Page(NamedTuple):
    header_offset: int
    offset: int  # Of its contents.
    stored_bytes: int
    uncompressed_bytes: int
    crc: int | None
    values: int = 0
    encoding: int = PLAIN
    is_dictionary: bool = False
    # Only version 2 headers have these.
    rows: int | None = None
    level_bytes: tuple[int, int] | None = None  # Of repetitions, then of definitions.
    raw_bytes: int = 0  # How much of its start is never compressed.
    level_encodings: tuple[int, int] = RLE, RLE  # In the same order.

    @property
    def uses_dictionary(self) -> bool:
        return self.encoding in _DICTIONARY_ENCODINGS

    def has_hybrid_levels(self, column: pq.ColumnSchema) -> bool:
        """Writers name any encoding for levels that a column does not have."""
        highest = column.max_repetition_level, column.max_definition_level
        return all(e == RLE or not h for e, h in zip(self.level_encodings, highest, strict=True))


def pages_of(file: Readable, chunk: ChunkPlace) -> Iterator[Page]:
    """Raises ValueError if a header is damaged."""
    at, values_left = chunk.offset, chunk.values
    most_bytes = min(max(chunk.uncompressed_bytes, _HARMLESS_BYTES), 2**31 - 1)
    stop, uncounted_bytes = at + chunk.stored_bytes, 0
    headers = _headers(file, at, stop)
    while values_left > 0:
        if at == stop or at >= stop + uncounted_bytes:
            raise ValueError("a column's pages have fewer values than the footer says")
        page = _page(next(headers), at)
        sizes = page.uncompressed_bytes, page.values, page.rows or 0, *(page.level_bytes or ())
        most_values = 8 * page.uncompressed_bytes if page.is_dictionary else values_left
        if (
            min(*sizes, page.stored_bytes - page.raw_bytes) < 0
            or page.uncompressed_bytes > most_bytes
            or page.values > min(most_values, 2**31 - 1)
        ):
            raise ValueError("a page header has an impossible size")
        if (at := page.offset + page.stored_bytes) > file.size:
            raise ValueError("a page runs past the end of the file")
        if page.is_dictionary:  # Old writers left its header out of its chunk's size.
            uncounted_bytes = page.offset - page.header_offset
        values_left -= 0 if page.is_dictionary else page.values
        if not values_left and at > stop and at != stop + uncounted_bytes:
            raise ValueError("a page runs past the end of its column")
        yield page


def dictionary_entries(header: bytes | pa.Buffer) -> int:
    """By the header of a dictionary page that has just been written."""
    return int(read_struct(bytes(header))[0][_DICTIONARY][_VALUES])


def written_page(data: bytes) -> Page:
    """The header of one that has just been written, with offsets counted from its start."""
    header = _HEADER.first(data)
    assert header
    return _page(header, 0)


def _page(header: list[int], at: int) -> Page:
    (kind, uncompressed_bytes, stored_bytes, crc), (is_raw, length) = header[:4], header[-2:]
    own = header[_OWN_FIELDS.get(kind, slice(0))]
    if MISSING in own or MISSING in header[:3]:
        raise ValueError("a page header lacks a field")
    start = at, at + length, stored_bytes, uncompressed_bytes, None if crc == MISSING else crc
    if kind == DATA_PAGE_V2:
        values, _, rows, encoding, definitions, repetitions = own
        raw_bytes = repetitions + definitions if is_raw == MISSING else stored_bytes
        return Page(*start, values, encoding, False, rows, (repetitions, definitions), raw_bytes)
    if kind == DATA_PAGE_V1:
        return Page(*start, own[0], own[1], level_encodings=(own[3], own[2]))
    return Page(*start, own[0], is_dictionary=True) if own else Page(*start)


def _headers(file: Readable, offset: int, stop: int) -> Iterator[list[int]]:
    """Their fields, and their length."""
    while True:
        headers = []
        if file.is_in_place and 0 <= offset < stop:
            headers = _HEADER.chained(
                file.descriptor, offset, min(stop, offset + 2**40), "stored_bytes"
            )
        for header in headers or [_long_header(file, offset)]:
            yield header
            offset += header[-1] + header[2]


def _long_header(file: Readable, offset: int) -> list[int]:
    size = 256  # Enough unless its statistics hold long strings.
    while (
        header := _HEADER.first(data := file.read(offset, min(size, file.size - offset)))
    ) is None:
        if len(data) < size or size >= _MAX_HEADER_BYTES:
            raise ValueError("a page header is damaged, or runs past the end of the file")
        size *= 16
    return header


def uncompressed_header(file: Readable, page: Page) -> bytes:
    """The page's header, were its column not compressed."""
    header, _ = read_struct(file.read(page.header_offset, page.offset - page.header_offset))
    header[_COMPRESSED] = page.uncompressed_bytes
    header.pop(_CRC, None)
    return header.to_bytes()


def dictionary_header(entries: int, sizes: tuple[int, int], crc: int) -> bytes:
    """`sizes` are before compression and after."""
    dictionary = Struct.of((_VALUES, I32, entries), (_V1_ENCODING, I32, PLAIN))
    return _header(DICTIONARY_PAGE, sizes, crc, _DICTIONARY, dictionary.to_bytes())


def data_header(levels: int, encoding: int, sizes: tuple[int, int], crc: int) -> bytes:
    """Of version 1, since fastparquet reads no lists from version 2."""
    return _header(DATA_PAGE_V1, sizes, crc, _DATA_V1, _data_details(levels, encoding))


@functools.lru_cache(64)
def _data_details(levels: int, encoding: int) -> bytes:
    numbers = enumerate((levels, encoding, RLE, RLE), _VALUES)
    return Struct.of(*((number, I32, value) for number, value in numbers)).to_bytes()


def _header(kind: int, sizes: tuple[int, int], crc: int, field: int, details: bytes) -> bytes:
    header = bytearray()
    for value in (kind, *sizes, crc - (crc >> 31 << 32)):  # The first four fields, in turn.
        header.append(1 << 4 | I32)
        write_value(header, value, I32)
    return b"%b%c%b\0" % (bytes(header), (field - _CRC) << 4 | STRUCT, details)

"""Page headers: read, since a reader's memory depends on its pages, and written."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from spill.formats.parquet.metadata import ChunkPlace
from spill.formats.parquet.thrift import I32, STRUCT, Struct, read_struct
from spill.formats.parquet.trailer import Readable

DATA_PAGE_V1, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE, DELTA_BINARY_PACKED, DELTA_BYTE_ARRAY, RLE_DICTIONARY = 0, 3, 5, 7, 8
INTEGER_BYTES = {"INT32": 4, "INT64": 8}
_TYPE, _UNCOMPRESSED, _COMPRESSED, _CRC, _DATA_V1, _DICTIONARY, _DATA_V2 = 1, 2, 3, 4, 5, 7, 8
_VALUES, _V1_ENCODING, _V2_IS_COMPRESSED = 1, 2, 7
_DICTIONARY_ENCODINGS = 2, RLE_DICTIONARY
_MAX_HEADER_BYTES = 16 << 20
# Writers get a chunk's total size wrong, so it is held only against a page of more than this.
_HARMLESS_BYTES = 4 << 20
_UNCOUNTED_BYTES = 100  # Old writers left a dictionary's header out of its chunk's size.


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
    has_hybrid_levels: bool = True

    @property
    def uses_dictionary(self) -> bool:
        return self.encoding in _DICTIONARY_ENCODINGS


def pages_of(file: Readable, chunk: ChunkPlace) -> Iterator[Page]:
    """Raises ValueError if a header is damaged."""
    at, values_left = chunk.offset, chunk.values
    most_bytes = min(max(chunk.uncompressed_bytes, _HARMLESS_BYTES), 2**31 - 1)
    while values_left > 0:
        if (beyond := at - chunk.offset - chunk.stored_bytes) == 0 or beyond > _UNCOUNTED_BYTES:
            raise ValueError("a column's pages have fewer values than the footer says")
        header, length = _read_header(file, at)
        try:
            page = _page(header, at, at + length)
        except (KeyError, TypeError, AttributeError):
            raise ValueError("a page header lacks a field") from None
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
        values_left -= 0 if page.is_dictionary else page.values
        yield page


def dictionary_entries(header: bytes | pa.Buffer) -> int:
    """By the header of a dictionary page that has just been written."""
    return int(read_struct(bytes(header))[0][_DICTIONARY][_VALUES])


def _page(header: Struct, header_offset: int, offset: int) -> Page:
    kind, uncompressed_bytes, stored_bytes = _required(header, 3)
    crc = header[_CRC] if header.wire_types.get(_CRC) == I32 else None
    start = header_offset, offset, stored_bytes, uncompressed_bytes, crc
    if kind == DATA_PAGE_V2:
        values, _, rows, encoding, definitions, repetitions = _required(header[_DATA_V2], 6)
        is_compressed = header[_DATA_V2].get(_V2_IS_COMPRESSED) is not False
        raw_bytes = repetitions + definitions if is_compressed else stored_bytes
        return Page(*start, values, encoding, False, rows, (repetitions, definitions), raw_bytes)
    if kind == DATA_PAGE_V1:
        values, encoding, *of_levels = _required(header[_DATA_V1], 4)
        return Page(*start, values, encoding, has_hybrid_levels=of_levels == [RLE, RLE])
    if kind == DICTIONARY_PAGE:
        return Page(*start, _required(header[_DICTIONARY], 2)[0], is_dictionary=True)
    return Page(*start)


def _required(header: Struct, count: int) -> list[int]:
    """Each part of a header starts with some numbers."""
    if any(header.wire_types[number] != I32 for number in range(1, count + 1)):
        raise KeyError
    return [header[number] for number in range(1, count + 1)]


def _read_header(file: Readable, offset: int) -> tuple[Struct, int]:
    """And its length."""
    size = 256  # Enough unless its statistics hold long strings.
    while True:
        data = file.read(offset, min(size, file.size - offset))
        try:
            return read_struct(data)
        except IndexError:
            if len(data) < size or size >= _MAX_HEADER_BYTES:
                raise ValueError("a page header runs past the end of the file") from None
            size *= 16


def uncompressed_header(file: Readable, page: Page) -> bytes:
    """The page's header, were its column not compressed."""
    header, _ = _read_header(file, page.header_offset)
    header[_COMPRESSED] = page.uncompressed_bytes
    header.pop(_CRC, None)
    return header.to_bytes()


def dictionary_header(entries: int, uncompressed_bytes: int, stored_bytes: int) -> bytes:
    dictionary = Struct.of((_VALUES, I32, entries), (_V1_ENCODING, I32, PLAIN))
    return _header(DICTIONARY_PAGE, uncompressed_bytes, stored_bytes, _DICTIONARY, dictionary)


def data_header(levels: int, encoding: int, uncompressed_bytes: int, stored_bytes: int) -> bytes:
    """Of version 1, since fastparquet reads no lists from version 2."""
    numbers = enumerate((levels, encoding, RLE, RLE), _VALUES)
    data = Struct.of(*((number, I32, value) for number, value in numbers))
    return _header(DATA_PAGE_V1, uncompressed_bytes, stored_bytes, _DATA_V1, data)


def _header(kind: int, uncompressed: int, stored: int, field: int, details: Struct) -> bytes:
    sizes = (_UNCOMPRESSED, I32, uncompressed), (_COMPRESSED, I32, stored)
    return Struct.of((_TYPE, I32, kind), *sizes, (field, STRUCT, details)).to_bytes()

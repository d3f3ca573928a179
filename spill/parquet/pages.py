"""Page headers: read, since a reader's memory depends on its pages, and written."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from spill.parquet.thrift import FALSE, I32, STRUCT, TRUE, Struct, read_struct

DICTIONARY_PAGE, DATA_PAGE_V2 = 2, 3
PLAIN, RLE, DELTA_BINARY_PACKED, DELTA_BYTE_ARRAY, RLE_DICTIONARY = 0, 3, 5, 7, 8
INTEGER_BYTES = {"INT32": 4, "INT64": 8}
_TYPE, _UNCOMPRESSED, _COMPRESSED, _CRC, _DATA_V1, _DICTIONARY, _DATA_V2 = 1, 2, 3, 4, 5, 7, 8
_VALUES, _V1_ENCODING, _V1_DEFINITIONS, _V1_REPETITIONS = 1, 2, 3, 4
_V2_ROWS, _V2_ENCODING = 3, 4
_V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 5, 6, 7
_DICTIONARY_ENCODINGS = 2, RLE_DICTIONARY
_MAX_HEADER_BYTES = 16 << 20


class Readable(Protocol):
    size: int
    native: pa.NativeFile

    def read(self, offset: int, size: int) -> bytes: ...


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


def first_page_offset(chunk: pq.ColumnChunkMetaData) -> int:
    is_first = (
        chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < chunk.data_page_offset
    )
    return int(chunk.dictionary_page_offset if is_first else chunk.data_page_offset)


def pages_of(file: Readable, chunk: pq.ColumnChunkMetaData) -> Iterator[Page]:
    """Raises ValueError if a header is damaged."""
    at = first_page_offset(chunk)
    values_left = chunk.num_values
    while values_left > 0:
        header, length = _read_header(file, at)
        try:
            page = _page(header, at, at + length)
        except (KeyError, TypeError, AttributeError):
            raise ValueError("a page header lacks a field") from None
        sizes = page.uncompressed_bytes, page.values, page.rows or 0, *(page.level_bytes or ())
        if min(*sizes, page.stored_bytes - page.raw_bytes) < 0 or max(sizes) >> 31:
            raise ValueError("a page header has an impossible size")
        if (at := page.offset + page.stored_bytes) > file.size:
            raise ValueError("a page runs past the end of the file")
        values_left -= 0 if page.is_dictionary else page.values
        yield page


def dictionary_entries(header: bytes | pa.Buffer) -> int:
    """By the header of a dictionary page that has just been written."""
    return int(read_struct(bytes(header))[0][_DICTIONARY][_VALUES])


def _page(header: Struct, header_offset: int, offset: int) -> Page:
    stored_bytes, crc = int(header[_COMPRESSED]), header.get(_CRC)
    start = header_offset, offset, stored_bytes, int(header[_UNCOMPRESSED]), crc
    if data := header.get(_DATA_V2):
        levels = int(data[_V2_REPETITION_BYTES]), int(data[_V2_DEFINITION_BYTES])
        raw_bytes = sum(levels) if data.get(_V2_IS_COMPRESSED, True) else stored_bytes
        values, rows = int(data[_VALUES]), int(data[_V2_ROWS])
        return Page(*start, values, data[_V2_ENCODING], False, rows, levels, raw_bytes)
    if data := header.get(_DATA_V1):
        is_hybrid = data.get(_V1_DEFINITIONS) == data.get(_V1_REPETITIONS) == RLE
        return Page(*start, int(data[_VALUES]), data[_V1_ENCODING], has_hybrid_levels=is_hybrid)
    if data := header.get(_DICTIONARY):
        return Page(*start, int(data[_VALUES]), is_dictionary=True)
    return Page(*start)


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


def data_header(
    counts: tuple[int, int, int],
    encoding: int,
    level_bytes: tuple[int, int],
    uncompressed_bytes: int,
    stored_bytes: int,
) -> bytes:
    """Counts are of levels, nulls and rows; level bytes of definitions and repetitions."""
    numbers = enumerate((*counts, encoding, *level_bytes), _VALUES)
    is_compressed = _V2_IS_COMPRESSED, TRUE if stored_bytes < uncompressed_bytes else FALSE, True
    data = Struct.of(*((number, I32, value) for number, value in numbers), is_compressed)
    sizes = uncompressed_bytes + sum(level_bytes), stored_bytes + sum(level_bytes)
    return _header(DATA_PAGE_V2, *sizes, _DATA_V2, data)


def _header(kind: int, uncompressed: int, stored: int, field: int, details: Struct) -> bytes:
    sizes = (_UNCOMPRESSED, I32, uncompressed), (_COMPRESSED, I32, stored)
    return Struct.of((_TYPE, I32, kind), *sizes, (field, STRUCT, details)).to_bytes()

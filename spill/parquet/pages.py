"""Page headers: read, since a reader's memory depends on its pages, and written."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow.parquet as pq

from spill.parquet.thrift import FALSE, I32, STRUCT, TRUE, Struct, read_struct

DICTIONARY_PAGE, DATA_PAGE_V2 = 2, 3
PLAIN, RLE_DICTIONARY = 0, 8
_TYPE, _UNCOMPRESSED, _COMPRESSED, _DATA_V1, _DICTIONARY, _DATA_V2 = 1, 2, 3, 5, 7, 8
_VALUES, _V1_ENCODING, _V2_ROWS, _V2_ENCODING = 1, 2, 3, 4
_DICTIONARY_ENCODINGS = 2, RLE_DICTIONARY
_MAX_HEADER_BYTES = 16 << 20


class Page(NamedTuple):
    offset: int  # Of its contents, after its header.
    stored_bytes: int
    uncompressed_bytes: int
    values: int
    rows: int | None  # Only version 2 headers say.
    is_dictionary: bool
    uses_dictionary: bool


def pages_of(descriptor: int, chunk: pq.ColumnChunkMetaData) -> Iterator[Page]:
    """Raises ValueError if a header is damaged."""
    at = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < at:
        at = chunk.dictionary_page_offset
    values_left = chunk.num_values
    while values_left > 0:
        header, at = _read_header(descriptor, at)
        try:
            page = _page(header, at)
        except (KeyError, TypeError):
            raise ValueError("a page header lacks a field") from None
        if min(page.stored_bytes, page.uncompressed_bytes, page.values, page.rows or 0) < 0:
            raise ValueError("a page header has a negative size")
        at += page.stored_bytes
        values_left -= 0 if page.is_dictionary else page.values
        yield page


def _page(header: Struct, offset: int) -> Page:
    sizes = offset, int(header[_COMPRESSED]), int(header[_UNCOMPRESSED])
    if data := header.get(_DATA_V2):
        rows, encoding = int(data[_V2_ROWS]), data[_V2_ENCODING]
    elif data := header.get(_DATA_V1):
        rows, encoding = None, data[_V1_ENCODING]
    elif data := header.get(_DICTIONARY):
        return Page(*sizes, int(data[_VALUES]), 0, is_dictionary=True, uses_dictionary=False)
    else:
        return Page(*sizes, 0, 0, is_dictionary=False, uses_dictionary=False)
    return Page(*sizes, int(data[_VALUES]), rows, False, encoding in _DICTIONARY_ENCODINGS)


def _read_header(descriptor: int, offset: int) -> tuple[Struct, int]:
    size = 256  # Enough unless its statistics hold long strings.
    while True:
        data = os.pread(descriptor, size, offset)
        try:
            header, length = read_struct(data)
        except IndexError:
            if len(data) < size or size >= _MAX_HEADER_BYTES:
                raise ValueError("a page header runs past the end of the file") from None
            size *= 16
        else:
            return header, offset + length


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
    is_compressed = 7, TRUE if stored_bytes < uncompressed_bytes else FALSE, True
    data = Struct.of(*((number, I32, value) for number, value in numbers), is_compressed)
    sizes = uncompressed_bytes + sum(level_bytes), stored_bytes + sum(level_bytes)
    return _header(DATA_PAGE_V2, *sizes, _DATA_V2, data)


def _header(kind: int, uncompressed: int, stored: int, field: int, details: Struct) -> bytes:
    sizes = (_UNCOMPRESSED, I32, uncompressed), (_COMPRESSED, I32, stored)
    return Struct.of((_TYPE, I32, kind), *sizes, (field, STRUCT, details)).to_bytes()

"""Column chunks, lifted out of one Parquet file or made by us, and the footer that lists them."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.formats.parquet.encodings import most_useful_entries
from spill.formats.parquet.pages import DICTIONARY_PAGE, RLE, RLE_DICTIONARY, dictionary_entries
from spill.formats.parquet.thrift import (
    I32,
    I64,
    LIST,
    STRUCT,
    Struct,
    read_struct,
    read_value,
    write_value,
)
from spill.formats.parquet.thrift_fields import MISSING, Fields, items_of
from spill.formats.parquet.trailer import MAGIC, TRAILER

_FILE_ROWS, FILE_ROW_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_ROWS, _CHUNK_METADATA = 1, 3, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _UNCOMPRESSED, _COMPRESSED = range(1, 8)
_DATA_OFFSET, _DICTIONARY_OFFSET, _STATISTICS, _PAGE_COUNTS = 9, 11, 12, 13
_COUNT_PAGE_TYPE, _COUNT_ENCODING, _COUNT = 1, 2, 3


_FILE = Fields(groups=(FILE_ROW_GROUPS, LIST))
_GROUP = Fields(chunks=(_GROUP_COLUMNS, LIST))
_CHUNK = Fields(
    start=(_CHUNK_METADATA, STRUCT),
    values=(_CHUNK_METADATA, _VALUES, I64),
    uncompressed_bytes=(_CHUNK_METADATA, _UNCOMPRESSED, I64),
    stored_bytes=(_CHUNK_METADATA, _COMPRESSED, I64),
    data_offset=(_CHUNK_METADATA, _DATA_OFFSET, I64),
    dictionary_offset=(_CHUNK_METADATA, _DICTIONARY_OFFSET, I64),
    statistics=(_CHUNK_METADATA, _STATISTICS, STRUCT),
    page_counts=(_CHUNK_METADATA, _PAGE_COUNTS, LIST),
)
# Each of the two offsets is two fields on from the one before it.
_OFFSET_FIELD = 2 << 4 | I64
# A ColumnChunk has a file offset of 0, and then its metadata.
_CHUNK_START = bytes([2 << 4 | I64, 0, 1 << 4 | STRUCT])


class Chunk(NamedTuple):
    """One leaf column of one row group. Its metadata stays as bytes, since there may be many."""

    pages: list[bytes | pa.Buffer]
    before_offsets: bytes
    after_offsets: bytes
    """To the end of the ColumnChunk."""
    dictionary_bytes: int
    stored_bytes: int
    uncompressed_bytes: int
    gains_by_dictionary: bool
    """Whether it has one that holds all its values, and they repeat."""

    @classmethod
    def like(
        cls,
        template: Struct,
        pages: list[bytes | pa.Buffer],
        page_counts: dict[tuple[int, int], int],
        values: int,
        uncompressed_bytes: int,
        dictionary_bytes: int,
        statistics: Struct | None,
        gains_by_dictionary: bool,
    ) -> "Chunk":
        """A chunk of the same column as `template`. Pages are counted by type and encoding."""
        counts = [
            Struct.of(
                (_COUNT_PAGE_TYPE, I32, kind), (_COUNT_ENCODING, I32, encoding), (_COUNT, I32, n)
            )
            for (kind, encoding), n in page_counts.items()
        ]
        stored_bytes = sum(map(len, pages))
        before = Struct.of(
            (_TYPE, I32, template[_TYPE]),
            (_ENCODINGS, LIST, (I32, sorted({RLE, *(encoding for _, encoding in page_counts)}))),
            (_PATH, LIST, template[_PATH]),
            (_CODEC, I32, template[_CODEC]),
            (_VALUES, I64, values),
            (_UNCOMPRESSED, I64, uncompressed_bytes),
            (_COMPRESSED, I64, stored_bytes),
        )
        # A field's number is written as a step from the last, so two bytes stand in for that one.
        after = Struct.of(
            (_DICTIONARY_OFFSET if dictionary_bytes else _DATA_OFFSET, I64, 0),
            (_STATISTICS, STRUCT, statistics),
            (_PAGE_COUNTS, LIST, (STRUCT, counts)),
        )
        parts = before.to_bytes()[:-1], after.to_bytes()[2:] + b"\0"
        sizes = dictionary_bytes, stored_bytes, uncompressed_bytes
        return cls(pages, *parts, *sizes, gains_by_dictionary)

    @classmethod
    def of(
        cls, pages: list[bytes | pa.Buffer], data: bytes, stop: int, fields: Sequence[int]
    ) -> "Chunk":
        """From the `_CHUNK` fields of a ColumnChunk that ends at `stop`."""
        start, values, uncompressed_bytes, stored_bytes, offset, first, statistics, counts = fields
        dictionary_bytes = 0 if first == MISSING else offset - first
        after = (counts if statistics == MISSING else statistics) - 1
        before = after - len(_offset_fields(offset - dictionary_bytes, dictionary_bytes))
        gains = bool(dictionary_bytes) and dictionary_entries(pages[0]) <= most_useful_entries(
            values
        )
        gains = gains and all(
            each[_COUNT_PAGE_TYPE] == DICTIONARY_PAGE or each[_COUNT_ENCODING] == RLE_DICTIONARY
            for each in read_value(data, counts, LIST)[0][1]
        )
        sizes = dictionary_bytes, stored_bytes, uncompressed_bytes
        return cls(pages, data[start:before], data[after:stop], *sizes, gains)

    @property
    def nbytes(self) -> int:
        """Its pages, and at least its part of the footer."""
        return self.stored_bytes + len(self.before_offsets) + len(self.after_offsets) + 32

    def placed_at(self, offset: int) -> bytes:
        offsets = _offset_fields(offset, self.dictionary_bytes)
        return b"".join([_CHUNK_START, self.before_offsets, offsets, self.after_offsets])


def _offset_fields(start: int, dictionary_bytes: int) -> bytearray:
    written = bytearray()
    for offset in (start + dictionary_bytes, start)[: 1 + bool(dictionary_bytes)]:
        written.append(_OFFSET_FIELD)
        write_value(written, offset, I64)
    return written


def footer_of(writes: Sequence[bytes | pa.Buffer]) -> bytes:
    """Of a file that pyarrow has just written, given as the list of its writes."""
    length, _ = TRAILER.unpack(b"".join(writes[-2:])[-TRAILER.size :])
    rest = reversed(writes)
    tail = b""
    while len(tail) < length + TRAILER.size:
        tail = bytes(next(rest)) + tail
    return tail[-length - TRAILER.size : -TRAILER.size]


def chunk_metadata(footer: Struct) -> list[Struct]:
    """For a file of one row group."""
    (group,) = footer[FILE_ROW_GROUPS][1]
    return [chunk[_CHUNK_METADATA] for chunk in group[_GROUP_COLUMNS][1]]


def lift_chunks(writes: Sequence[bytes | pa.Buffer]) -> Iterator[Chunk]:
    """The chunks of such a file of one row group. No write spans two pages."""
    data, rest = footer_of(writes), iter(writes[1:])
    (file,) = _FILE.of(data, np.zeros(1, np.int64))
    (group,) = _GROUP.of(data, items_of(data, file["groups"])[:1])
    starts = items_of(data, group["chunks"])
    for fields, stop in zip(_CHUNK.of(data, starts[:-1]), starts[1:].tolist(), strict=True):
        pages, missing_bytes = [], fields["stored_bytes"]
        while missing_bytes > 0:
            pages.append(next(rest))
            missing_bytes -= len(pages[-1])
        assert (writes[0], missing_bytes) == (MAGIC, 0)
        yield Chunk.of(pages, data, stop, fields.item())


def place_row_group(chunks: Sequence[Chunk], rows: int, start: int) -> bytes:
    """The metadata of a row group whose chunks lie one after another from `start`."""
    *offsets, stop = itertools.accumulate((chunk.stored_bytes for chunk in chunks), initial=start)
    return Struct.of(
        (_GROUP_COLUMNS, LIST, (STRUCT, list(map(Chunk.placed_at, chunks, offsets)))),
        (2, I64, sum(chunk.uncompressed_bytes for chunk in chunks)),
        (_GROUP_ROWS, I64, rows),
        (5, I64, start),
        (6, I64, stop - start),
    ).to_bytes()


def footer_around(template: Struct, group_count: int, rows: int) -> tuple[bytes, bytes]:
    """What comes before and after the row groups, in the footer of an empty file that has them."""
    mark = secrets.token_bytes(16)
    groups = [mark, *[b""] * (group_count - 1)] if group_count else []
    written = template.changed({_FILE_ROWS: rows, FILE_ROW_GROUPS: (STRUCT, groups)}).to_bytes()
    before, _, after = written.partition(mark)
    return before, after


def with_uncompressed_chunks(group: bytes, places: dict[int, tuple[int, int]]) -> bytes:
    """A row group some of whose leaves now have these offsets and sizes."""
    row_group, _ = read_struct(group)
    columns = row_group[_GROUP_COLUMNS][1]
    for leaf, (offset, size) in places.items():
        moved = {_CODEC: 0, _COMPRESSED: size, _DATA_OFFSET: offset, _DICTIONARY_OFFSET: None}
        columns[leaf][_CHUNK_METADATA] = columns[leaf][_CHUNK_METADATA].changed(moved)
    return row_group.to_bytes()

"""Column chunks, lifted out of one Parquet file or made by us, and the footer that lists them."""

import collections
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.formats.parquet.encodings import most_useful_entries
from spill.formats.parquet.page_index import offset_index_bytes, pages_in
from spill.formats.parquet.page_writer import WrittenPage
from spill.formats.parquet.pages import (
    DATA_PAGE_V1,
    DICTIONARY_PAGE,
    PLAIN,
    RLE,
    RLE_DICTIONARY,
    dictionary_entries,
)
from spill.formats.parquet.thrift import (
    FALSE,
    I32,
    I64,
    LIST,
    STRUCT,
    TRUE,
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
    offset_index=(4, I64),
    offset_index_bytes=(5, I32),
    column_index=(6, I64),
    column_index_bytes=(7, I32),
)
_MAX_LOCATION_BYTES, _MAX_INDEX_FIELDS_BYTES = 28, 35
# Each of the two offsets is two fields on from the one before it.
_OFFSET_FIELD = 2 << 4 | I64
# A ColumnChunk has a file offset of 0, and then its metadata.
_CHUNK_START = bytes([2 << 4 | I64, 0, 1 << 4 | STRUCT])


class Chunk(NamedTuple):
    """One leaf column of one row group. Its metadata stays as bytes, since there may be many."""

    pages: list[bytes | pa.Buffer]
    before_offsets: bytes
    after_offsets: bytes
    """To the end of the ColumnMetaData."""
    dictionary_bytes: int
    stored_bytes: int
    uncompressed_bytes: int
    page_sizes: Sequence[int]
    first_rows: Sequence[int]
    """Both of its data pages."""
    column_index: bytes
    gains_by_dictionary: bool = False
    """Whether it has one that holds all its values, and they repeat."""

    @classmethod
    def like(
        cls,
        template: Struct,
        dictionary: WrittenPage | None,
        data: Sequence[WrittenPage],
        first_rows: Sequence[int],
        values: int,
        statistics: Struct | None,
        column_index: bytes,
    ) -> "Chunk":
        """A chunk of the same column as `template`."""
        kinds = [(DICTIONARY_PAGE, PLAIN)] * bool(dictionary)
        kinds += [(DATA_PAGE_V1, page.encoding) for page in data]
        counts = [
            Struct.of(
                (_COUNT_PAGE_TYPE, I32, kind), (_COUNT_ENCODING, I32, encoding), (_COUNT, I32, n)
            )
            for (kind, encoding), n in collections.Counter(kinds).items()
        ]
        pages = [*filter(None, [dictionary]), *data]
        stored_bytes = sum(page.stored_bytes for page in pages)
        uncompressed_bytes = sum(page.uncompressed_bytes for page in pages)
        before = Struct.of(
            (_TYPE, I32, template[_TYPE]),
            (_ENCODINGS, LIST, (I32, sorted({RLE, *(encoding for _, encoding in kinds)}))),
            (_PATH, LIST, template[_PATH]),
            (_CODEC, I32, template[_CODEC]),
            (_VALUES, I64, values),
            (_UNCOMPRESSED, I64, uncompressed_bytes),
            (_COMPRESSED, I64, stored_bytes),
        )
        # A field's number is written as a step from the last, so two bytes stand in for that one.
        after = Struct.of(
            (_DICTIONARY_OFFSET if dictionary else _DATA_OFFSET, I64, 0),
            (_STATISTICS, STRUCT, statistics),
            (_PAGE_COUNTS, LIST, (STRUCT, counts)),
        )
        return cls(
            [buffer for page in pages for buffer in page.buffers],
            before.to_bytes()[:-1],
            after.to_bytes()[2:],
            dictionary.stored_bytes if dictionary else 0,
            stored_bytes,
            uncompressed_bytes,
            [page.stored_bytes for page in data],
            first_rows,
            column_index,
        )

    @classmethod
    def of(
        cls,
        pages: list[bytes | pa.Buffer],
        data: bytes,
        stop: int,
        fields: Sequence[int],
        index_at: Callable[[int, int], bytes],
    ) -> "Chunk":
        """From the `_CHUNK` fields of a ColumnChunk that ends at `stop`."""
        start, values, uncompressed_bytes, stored_bytes, offset, first = fields[:6]
        statistics, counts, *indexes = fields[6:]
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
        stop -= len(_index_fields([each for each in indexes if each != MISSING]))
        return cls(
            *(pages, data[start:before], data[after:stop]),
            *(dictionary_bytes, stored_bytes, uncompressed_bytes),
            *pages_in(index_at(*indexes[:2])),
            b"" if MISSING in indexes else index_at(*indexes[2:]),
            gains,
        )

    @property
    def nbytes(self) -> int:
        """Its pages, and at least its part of the indexes and the footer."""
        metadata_bytes = len(self.before_offsets) + len(self.after_offsets) + len(self.column_index)
        index_bytes = _MAX_LOCATION_BYTES * len(self.page_sizes) + _MAX_INDEX_FIELDS_BYTES
        return self.stored_bytes + metadata_bytes + index_bytes + 40

    @property
    def summary(self) -> tuple[Struct | None, int]:
        """Its statistics, and its number of values."""
        metadata = read_struct(self.placed_at(0) + b"\0")[0][_CHUNK_METADATA]
        return metadata.get(_STATISTICS), metadata[_VALUES]

    def placed_at(self, offset: int) -> bytes:
        """The ColumnChunk, up to the fields that find its indexes."""
        offsets = _offset_fields(offset, self.dictionary_bytes)
        return b"".join([_CHUNK_START, self.before_offsets, offsets, self.after_offsets])


def _index_fields(places: Sequence[int]) -> bytes:
    """The end of a ColumnChunk: the offset and size of one index, and perhaps of the other."""
    written = bytearray()
    for value, wire_type in zip(places, itertools.cycle((I64, I32))):
        written.append(1 << 4 | wire_type)
        write_value(written, value, wire_type)
    return bytes(written) + b"\0"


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
    table = _CHUNK.of(data, starts[:-1])
    pages = [take_buffers(rest, size) for size in table["stored_bytes"].tolist()]
    indexes, first = b"".join(rest), len(MAGIC) + int(table["stored_bytes"].sum())

    def index_at(offset: int, size: int) -> bytes:
        return indexes[offset - first : offset - first + size]

    for own, fields, stop in zip(pages, table.tolist(), starts[1:].tolist(), strict=True):
        yield Chunk.of(own, data, stop, fields, index_at)


def take_buffers(buffers: Iterator[bytes | pa.Buffer], nbytes: int) -> list[bytes | pa.Buffer]:
    """The next ones, which come to just this much."""
    taken = []
    while nbytes > 0:
        taken.append(next(buffers))
        nbytes -= len(taken[-1])
    assert nbytes == 0
    return taken


class PlacedGroup(NamedTuple):
    """The metadata of a row group that is in its file, but whose indexes are not yet."""

    chunks: list[tuple[bytes, int, int]]
    """Each with the sizes of its column index and its offset index."""
    rows: int
    start: int
    stored_bytes: int
    uncompressed_bytes: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk], rows: int, start: int) -> tuple["PlacedGroup", bytes]:
        """For chunks that lie one after another from `start`. Its indexes come second."""
        *offsets, stop = itertools.accumulate((c.stored_bytes for c in chunks), initial=start)
        placed, offset_indexes = [], []
        for chunk, offset in zip(chunks, offsets, strict=True):
            first_page = offset + chunk.dictionary_bytes
            offset_indexes.append(
                offset_index_bytes(first_page, chunk.page_sizes, chunk.first_rows)
            )
            placed.append(
                (chunk.placed_at(offset), len(chunk.column_index), len(offset_indexes[-1]))
            )
        group = cls(placed, rows, start, stop - start, sum(c.uncompressed_bytes for c in chunks))
        return group, b"".join([*(chunk.column_index for chunk in chunks), *offset_indexes])

    @property
    def index_bytes(self) -> int:
        return sum(one + other for _, one, other in self.chunks)

    def to_bytes(self, index_start: int, sorting: list[Struct]) -> bytes:
        at, offsets_at = index_start, index_start + sum(size for _, size, _ in self.chunks)
        chunks = []
        for metadata, size, offsets_size in self.chunks:
            places = [offsets_at, offsets_size, *((at, size) if size else ())]
            chunks.append(metadata + _index_fields(places))
            at, offsets_at = at + size, offsets_at + offsets_size
        return Struct.of(
            (_GROUP_COLUMNS, LIST, (STRUCT, chunks)),
            (2, I64, self.uncompressed_bytes),
            (_GROUP_ROWS, I64, self.rows),
            (4, LIST, (STRUCT, sorting) if sorting else None),
            (5, I64, self.start),
            (6, I64, self.stored_bytes),
        ).to_bytes()


def sorting_column(leaf: int, descends: bool) -> Struct:
    """Nulls come last either way."""
    return Struct.of((1, I32, leaf), (2, TRUE if descends else FALSE, descends), (3, FALSE, False))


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

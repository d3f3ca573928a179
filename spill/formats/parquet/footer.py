"""Column chunks, lifted out of one Parquet file or made by us, and the footer that lists them."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spill.formats.parquet.encodings import most_useful_entries
from spill.formats.parquet.pages import DICTIONARY_PAGE, RLE, RLE_DICTIONARY, dictionary_entries
from spill.formats.parquet.thrift import I32, I64, LIST, STRUCT, Struct, read_struct
from spill.formats.parquet.trailer import MAGIC, TRAILER

_FILE_ROWS, _FILE_ROW_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_ROWS, _CHUNK_METADATA = 1, 3, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _UNCOMPRESSED, _COMPRESSED = range(1, 8)
_DATA_OFFSET, _DICTIONARY_OFFSET, _STATISTICS, _PAGE_COUNTS = 9, 11, 12, 13
_COUNT_PAGE_TYPE, _COUNT_ENCODING, _COUNT = 1, 2, 3


@dataclass
class Chunk:
    """One leaf column of one row group."""

    metadata: Struct
    pages: list[bytes | pa.Buffer]

    @classmethod
    def like(
        cls,
        template: Struct,
        pages: list[bytes | pa.Buffer],
        page_counts: dict[tuple[int, int], int],
        values: int,
        uncompressed_bytes: int,
        dictionary_bytes: int,
    ) -> "Chunk":
        """A chunk of the same column as `template`. Pages are counted by type and encoding."""
        counts = [
            Struct.of(
                (_COUNT_PAGE_TYPE, I32, kind), (_COUNT_ENCODING, I32, encoding), (_COUNT, I32, n)
            )
            for (kind, encoding), n in page_counts.items()
        ]
        metadata = Struct.of(
            (_TYPE, I32, template[_TYPE]),
            (_ENCODINGS, LIST, (I32, sorted({RLE, *(encoding for _, encoding in page_counts)}))),
            (_PATH, LIST, template[_PATH]),
            (_CODEC, I32, template[_CODEC]),
            (_VALUES, I64, values),
            (_UNCOMPRESSED, I64, uncompressed_bytes),
            (_COMPRESSED, I64, sum(map(len, pages))),
            (_DATA_OFFSET, I64, dictionary_bytes),
            (_DICTIONARY_OFFSET, I64, 0 if dictionary_bytes else None),
            (_PAGE_COUNTS, LIST, (STRUCT, counts)),
        )
        return cls(metadata, pages)

    @property
    def nbytes(self) -> int:
        """Its pages, and at least its part of the footer."""
        return int(self.metadata[_COMPRESSED]) + len(self.metadata.to_bytes()) + 32

    @property
    def gains_by_dictionary(self) -> bool:
        """Whether it has one that holds all its values, and they repeat."""
        counts = self.metadata[_PAGE_COUNTS][1]
        encodings = {c[_COUNT_ENCODING] for c in counts if c[_COUNT_PAGE_TYPE] != DICTIONARY_PAGE}
        if encodings != {RLE_DICTIONARY}:
            return False
        return dictionary_entries(self.pages[0]) <= most_useful_entries(self.metadata[_VALUES])

    def add_statistics(self, statistics: Struct) -> None:
        self.metadata = self.metadata.merged(Struct.of((_STATISTICS, STRUCT, statistics)))

    def move_to(self, offset: int) -> None:
        shift = offset - self.metadata.get(_DICTIONARY_OFFSET, self.metadata[_DATA_OFFSET])
        for number in self.metadata.keys() & {_DATA_OFFSET, _DICTIONARY_OFFSET}:
            self.metadata[number] += shift


def read_footer(writes: Sequence[bytes | pa.Buffer]) -> Struct:
    """The footer of a file that pyarrow has just written, given as the list of its writes."""
    length, _ = TRAILER.unpack(b"".join(writes[-2:])[-TRAILER.size :])
    rest = reversed(writes)
    tail = b""
    while len(tail) < length + TRAILER.size:
        tail = bytes(next(rest)) + tail
    return read_struct(tail, len(tail) - length - TRAILER.size)[0]


def chunk_metadata(footer: Struct) -> list[Struct]:
    """For a file of one row group."""
    (group,) = footer[_FILE_ROW_GROUPS][1]
    return [chunk[_CHUNK_METADATA] for chunk in group[_GROUP_COLUMNS][1]]


def lift_chunks(writes: Sequence[bytes | pa.Buffer]) -> Iterator[Chunk]:
    """The chunks of such a file of one row group. No write spans two pages."""
    rest = iter(writes[1:])
    for metadata in chunk_metadata(read_footer(writes)):
        chunk, missing_bytes = Chunk(metadata, []), metadata[_COMPRESSED]
        while missing_bytes > 0:
            chunk.pages.append(next(rest))
            missing_bytes -= len(chunk.pages[-1])
        assert (writes[0], missing_bytes) == (MAGIC, 0)
        yield chunk


def place_row_group(chunks: Sequence[Chunk], rows: int, start: int) -> bytes:
    """The metadata of a row group whose chunks lie one after another from `start`."""
    offset = start
    for chunk in chunks:
        chunk.move_to(offset)
        offset += chunk.metadata[_COMPRESSED]
    columns = [Struct.of((2, I64, 0), (_CHUNK_METADATA, STRUCT, c.metadata)) for c in chunks]
    return Struct.of(
        (_GROUP_COLUMNS, LIST, (STRUCT, columns)),
        (2, I64, sum(chunk.metadata[_UNCOMPRESSED] for chunk in chunks)),
        (_GROUP_ROWS, I64, rows),
        (5, I64, start),
        (6, I64, offset - start),
    ).to_bytes()


def footer_around(template: Struct, group_count: int, rows: int) -> tuple[bytes, bytes]:
    """What comes before and after the row groups, in the footer of an empty file that has them."""
    mark = secrets.token_bytes(16)
    groups = [mark, *[b""] * (group_count - 1)] if group_count else []
    written = template.changed({_FILE_ROWS: rows, _FILE_ROW_GROUPS: (STRUCT, groups)}).to_bytes()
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

"""The page index: where each page of a chunk lies and begins, and the bounds of its values."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from spill.formats.parquet.metadata import ChunkPlace
from spill.formats.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, TRUE, Struct, read_struct
from spill.formats.parquet.thrift_fields import Fields, items_of
from spill.formats.parquet.trailer import Readable
from spill_kernels import Int64s

NULL_PAGES, LEAST, GREATEST, BOUNDARY_ORDER, NULL_COUNTS = range(1, 6)
UNORDERED, ASCENDING, DESCENDING = range(3)
_LOCATIONS, _OFFSET, _SIZE, _FIRST_ROW = 1, 1, 2, 3
_INDEX = Fields(pages=(_LOCATIONS, LIST))
_LOCATION = Fields(offset=(_OFFSET, I64), size=(_SIZE, I32), first_row=(_FIRST_ROW, I64))
# A larger one would cost more to hold than it could save.
_MAX_INDEX_BYTES = 1 << 20
_TRUE, _FALSE = b"\1", b"\2"


class OffsetIndex(NamedTuple):
    """Of the data pages, with their headers."""

    starts: Int64s
    stops: Int64s
    first_rows: Int64s

    @classmethod
    def read(cls, file: Readable, chunk: ChunkPlace, rows: int) -> Self | None:
        """None unless there is one, and it is sound: the pages themselves will then do."""
        if (data := _bytes_at(file, *chunk.offset_index)) is None:
            return None
        try:
            (index,) = _INDEX.of(data, np.zeros(1, np.int64))
            pages = _LOCATION.of(data, items_of(data, index["pages"])[:-1])
        except (ValueError, IndexError):
            return None
        starts, sizes, first_rows = (pages[name].copy() for name in ("offset", "size", "first_row"))
        is_sound = (
            len(pages)
            and first_rows[0] == 0
            and (np.diff(first_rows, append=rows) > 0).all()
            and first_rows.min() >= 0
            and 0 < sizes.min() <= sizes.max() < 2**31
            and chunk.offset <= starts[0] < file.size
            and np.array_equal(starts[1:], (starts + sizes)[:-1])
            and starts[-1] + sizes[-1] == chunk.offset + chunk.stored_bytes
        )
        return cls(starts, starts + sizes, first_rows) if is_sound else None


def offset_index_bytes(start: int, sizes: Sequence[int], first_rows: Sequence[int]) -> bytes:
    """For data pages that lie one after another."""
    pages = []
    for size, first_row in zip(sizes, first_rows, strict=True):
        pages.append(
            Struct.of((_OFFSET, I64, start), (_SIZE, I32, size), (_FIRST_ROW, I64, first_row))
        )
        start += size
    return Struct.of((_LOCATIONS, LIST, (STRUCT, pages))).to_bytes()


def pages_in(offset_index: bytes) -> tuple[list[int], list[int]]:
    """The size and first row of each, by an index that has just been written."""
    _, pages = read_struct(offset_index)[0][_LOCATIONS]
    return [page[_SIZE] for page in pages], [page[_FIRST_ROW] for page in pages]


class ColumnIndex(NamedTuple):
    least: list[bytes | None]
    greatest: list[bytes | None]
    """None for a page that is said to have only nulls."""
    null_counts: list[int] | None

    @classmethod
    def read(cls, file: Readable, chunk: ChunkPlace, page_count: int) -> Self | None:
        if (data := _bytes_at(file, *chunk.column_index)) is None:
            return None
        try:
            index, _ = read_struct(data)
            (_, flags), least, greatest = (index[n] for n in (NULL_PAGES, LEAST, GREATEST))
            kind, counts = index.get(NULL_COUNTS, (I64, None))
            is_sound = (least[0], greatest[0], kind) == (BINARY, BINARY, I64)
            is_sound &= len(flags) == page_count == len(counts or flags) and counts != []
            least, greatest = (
                [None if flag == _TRUE else end for flag, end in zip(flags, ends, strict=True)]
                for _, ends in (least, greatest)
            )
        except (ValueError, LookupError, TypeError):
            return None
        return cls(least, greatest, counts) if is_sound else None

    def to_bytes(self, order: int) -> bytes:
        return Struct.of(
            (NULL_PAGES, LIST, (TRUE, [_TRUE if end is None else _FALSE for end in self.least])),
            (LEAST, LIST, (BINARY, [end or b"" for end in self.least])),
            (GREATEST, LIST, (BINARY, [end or b"" for end in self.greatest])),
            (BOUNDARY_ORDER, I32, order),
            (NULL_COUNTS, LIST, (I64, self.null_counts)),
        ).to_bytes()


def _bytes_at(file: Readable, offset: int, size: int) -> bytes | None:
    is_there = 0 < size <= _MAX_INDEX_BYTES and 0 < offset <= file.size - size
    return file.read(offset, size) if is_there else None


def joined_column_index(parts: Sequence[bytes]) -> bytes:
    """From that of each part of a chunk. Empty unless they all have one."""
    if not all(parts):
        return b""
    first, *others = indexes = [read_struct(part)[0] for part in parts]
    joined: dict[int, object] = {BOUNDARY_ORDER: UNORDERED} if others else {}
    for number in (number for number, kind in first.wire_types.items() if kind == LIST):
        is_everywhere = all(number in each for each in others)
        items = [item for each in indexes if is_everywhere for item in each[number][1]]
        joined[number] = (first[number][0], items) if is_everywhere else None
    return first.changed(joined).to_bytes()

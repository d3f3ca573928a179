"""How to read a row group inside a budget: which columns together, and how many rows at a time."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from spill.batches.sizing import least_row_bytes
from spill.formats.parquet.assembly import stored_types_of
from spill.formats.parquet.contents import STREAMED_CODECS
from spill.formats.parquet.leaf_reader import held_bytes
from spill.formats.parquet.page_bytes import CODECS
from spill.formats.parquet.page_table import ListedPages
from spill.formats.parquet.pages import DELTA_BYTE_ARRAY
from spill.formats.parquet.profile import ChunkPages, Profile
from spill.formats.reading import Wanted
from spill_kernels import Int64s
from spill_memory.window import HUGE_PAGE_BYTES

BUFFER_BYTES = 1 << 16
_READER_BYTES = 4000
_ENTRY_BYTES = 20  # A decoded dictionary has a pointer, a length and an offset for each string.
# Levels inflate a batch's size, and are gone by the time that it is handed on.
BATCH_SLACK = 1.4
# Our own kernels decode a page's levels and indices whole.
_MAX_PAGE_VALUES = 1 << 21


def has_usual_pages(chunk: ChunkPages) -> bool:
    return chunk.codec in CODECS and all(p.has_hybrid_levels(chunk.column) for p in chunk.data)


@dataclass
class ColumnChunks:
    column: Wanted
    chunks: list[ChunkPages]

    def __post_init__(self) -> None:
        """A damaged type is not to be taken for a row that needs more memory."""
        pages = (page for chunk in self.chunks for page in chunk.pages)
        most_bytes = sum(page.uncompressed_bytes + 32 * page.values for page in pages)
        if least_row_bytes(self.column.converter.plain_type) > max(most_bytes, 1 << 20):
            raise ValueError(
                f"the type of column {self.column.field.name!r} is wider than its pages"
            )

    @functools.cached_property
    def is_assembled(self) -> bool:
        """Whether our own kernels will read it, as they do lists faster than pyarrow."""
        if not all(chunk.column.max_repetition_level for chunk in self.chunks):
            return False
        pages = [page for chunk in self.chunks for page in chunk.pages]
        return (
            all(has_usual_pages(chunk) for chunk in self.chunks)
            and all(p.values <= _MAX_PAGE_VALUES and p.encoding != DELTA_BYTE_ARRAY for p in pages)
            and bool(stored_types_of(self.column, [chunk.column for chunk in self.chunks]))
        )

    @property
    def page_bytes(self) -> int:
        return max((p.uncompressed_bytes for c in self.chunks for p in c.pages), default=0)


@dataclass
class ColumnSet:
    """Columns that are decoded together."""

    columns: list[ColumnChunks] = field(default_factory=list)
    reader_bytes: int = 0
    is_inflated: bool = False

    @property
    def chunks(self) -> list[ChunkPages]:
        return [chunk for column in self.columns for chunk in column.chunks]


def column_sets_of(
    columns: Sequence[ColumnChunks], cap_bytes: int, joining_bytes: int
) -> list[ColumnSet]:
    """One for each pass. Several take `joining_bytes` more, and so may save nothing."""
    apart, (together,) = _sets_within(columns, cap_bytes), _sets_within(columns, sys.maxsize)
    apart_bytes = max(each.reader_bytes for each in apart) + joining_bytes
    return [together] if len(apart) > 1 and together.reader_bytes <= apart_bytes else apart


def _sets_within(columns: Sequence[ColumnChunks], cap_bytes: int) -> list[ColumnSet]:
    """Consecutive columns whose pages fit together. Too large pages are inflated to disk."""
    column_sets: list[ColumnSet] = []
    for column in columns:
        size, inflated_size = sum(map(_reader_bytes, column.chunks)), _inflated_bytes(column.chunks)
        if column.is_assembled:
            size = sum(held_bytes(ListedPages(chunk)) + _READER_BYTES for chunk in column.chunks)
        is_inflated = size > cap_bytes and inflated_size < size * 3 // 4
        size = inflated_size if is_inflated else size
        if (
            not column_sets
            or column_sets[-1].is_inflated != is_inflated
            or column_sets[-1].reader_bytes + size > cap_bytes
        ):
            column_sets.append(ColumnSet(is_inflated=is_inflated))
        column_sets[-1].columns.append(column)
        column_sets[-1].reader_bytes += size
    return column_sets


def _reader_bytes(chunk: ChunkPages) -> int:
    """A reader holds a page as stored, a page decompressed, and the decoded dictionary."""
    stored_bytes = max((page.stored_bytes for page in chunk.pages), default=0)
    size = min(BUFFER_BYTES, sum(page.stored_bytes for page in chunk.pages)) + stored_bytes
    if chunk.codec != "UNCOMPRESSED":
        size += max((page.uncompressed_bytes for page in chunk.pages), default=0)
    return size + _dictionary_bytes(chunk) + _READER_BYTES


def _inflated_bytes(chunks: Sequence[ChunkPages]) -> int:
    """Each kind of level, and the values, are a place in the mapping that is being read."""
    if any(chunk.codec not in STREAMED_CODECS for chunk in chunks):
        return 2**62
    size = 2 * HUGE_PAGE_BYTES  # For the pieces on their way to the disk.
    for chunk in chunks:
        size += min(sum(page.uncompressed_bytes for page in chunk.pages), 4 * HUGE_PAGE_BYTES)
        size += 2 * _dictionary_bytes(chunk)
    return size


def _dictionary_bytes(chunk: ChunkPages) -> int:
    page = chunk.dictionary
    return page.uncompressed_bytes + _ENTRY_BYTES * page.values * chunk.has_strings if page else 0


def plan_batches(
    profiles: Sequence[Profile], rows: int, floor_bytes: int, batch_bytes: int
) -> tuple[Int64s, Int64s]:
    """The row at which each batch starts, then the end; and the decoded bytes of each batch."""
    edges = np.unique(np.concatenate([[0.0, rows], *(profile.rows for profile in profiles)]))
    totals = sum((np.interp(edges, p.rows, p.decoded_bytes) for p in profiles), 0 * edges)
    totals = np.cumsum([0, *np.maximum(np.diff(totals), np.diff(edges) * floor_bytes)])
    count = min(int(totals[-1] / (BATCH_SLACK * batch_bytes)) + 1, 4 * rows)
    cuts = np.unique(np.interp(np.linspace(0, totals[-1], count + 1), totals, edges).round())
    return cuts.astype(np.int64), np.diff(np.interp(cuts, edges, totals)).astype(np.int64)

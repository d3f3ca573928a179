"""How much memory a column chunk needs, and where its rows' bytes lie."""

from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spill.batches.gather import MIN_ROW_BYTES
from spill.parquet.pages import Page, pages_of

BUFFER_BYTES = 1 << 16
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_OFFSET_BYTES = 4
_LEVEL_BYTES = 2


@dataclass
class ChunkSizes:
    page_bytes: int
    stored_page_bytes: int
    reader_bytes: int
    """The pages that a reader holds at once."""
    rows: NDArray[np.float64]
    decoded_bytes: NDArray[np.float64]
    """Running totals of rows and of their size, from zero to the end of each page."""


def chunk_sizes(descriptor: int, file: pq.FileMetaData, group: int, leaf: int) -> ChunkSizes:
    column, row_group = file.schema.column(leaf), file.row_group(group)
    chunk = row_group.column(leaf)
    pages = list(pages_of(descriptor, chunk))
    dictionary = next((page for page in pages if page.is_dictionary), None)
    data = [page for page in pages if page.values and not page.is_dictionary]

    decoded = [_decoded_bytes(page, column, dictionary) for page in data]
    # Where headers count only values, spread the rows in proportion.
    rows = np.cumsum([0.0, *(page.values if page.rows is None else page.rows for page in data)])
    rows *= row_group.num_rows / max(rows[-1], 1)

    page_bytes = max((page.uncompressed_bytes for page in pages), default=0)
    stored_bytes = max((page.stored_bytes for page in pages), default=0)
    reader_bytes = min(BUFFER_BYTES, chunk.total_compressed_size) + stored_bytes
    reader_bytes += 0 if chunk.compression == "UNCOMPRESSED" else page_bytes
    if dictionary:
        reader_bytes += dictionary.uncompressed_bytes
        reader_bytes += 20 * dictionary.values if column.physical_type == "BYTE_ARRAY" else 0
    return ChunkSizes(page_bytes, stored_bytes, reader_bytes, rows, np.cumsum([0.0, *decoded]))


def _decoded_bytes(page: Page, column: pq.ColumnSchema, dictionary: Page | None) -> float:
    level_bytes = _LEVEL_BYTES * (
        bool(column.max_definition_level) + bool(column.max_repetition_level)
    )
    if column.physical_type != "BYTE_ARRAY":
        return page.values * (level_bytes + _VALUE_BYTES.get(column.physical_type, column.length))
    if page.uses_dictionary and dictionary:
        return page.values * (
            level_bytes + dictionary.uncompressed_bytes / max(dictionary.values, 1)
        )
    return page.values * (level_bytes + _OFFSET_BYTES) + page.uncompressed_bytes


def batch_row_counts(
    chunks: list[ChunkSizes], rows: int, batch_bytes: int
) -> tuple[list[int], int]:
    """Rows for each batch of a row group, and the bytes of the largest batch."""
    edges = np.unique(np.concatenate([[0.0, rows], *(chunk.rows for chunk in chunks)]))
    totals = sum((np.interp(edges, c.rows, c.decoded_bytes) for c in chunks), np.zeros(len(edges)))
    totals = np.cumsum([0, *np.maximum(np.diff(totals), np.diff(edges) * MIN_ROW_BYTES)])
    # Levels inflate these sizes, and are gone by the time that a batch is handed on.
    count = min(int(totals[-1] / (1.4 * batch_bytes)) + 1, rows)
    cuts = np.unique(np.interp(np.linspace(0, totals[-1], count + 1), totals, edges).round())
    largest_bytes = int(np.diff(np.interp(cuts, edges, totals)).max())
    return np.diff(cuts).astype(np.int64).tolist(), largest_bytes

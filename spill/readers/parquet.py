"""Parquet, a row group at a time, in batches planned from the sizes of its pages."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill.parquet.leaves import leaves_by_field
from spill.readers.base import DataFile, Read, reading
from spill.readers.parquet_sizes import BUFFER_BYTES, ChunkSizes, batch_row_counts, chunk_sizes
from spill_memory import format_size
from spill_rowformat.raw import POOL


class ParquetFile(DataFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), self._open(None) as file:
            self.schema, self._metadata = file.schema_arrow, file.metadata
        self.row_count = self._metadata.num_rows
        self._leaves = leaves_by_field(self.schema)

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        leaves = [leaf for column in columns for leaf in self._leaves[column]]
        names = [self.schema.names[column] for column in columns for _ in self._leaves[column]]
        for group in range(self._metadata.num_row_groups):
            if rows := self._metadata.row_group(group).num_rows:
                sizes = self._sizes(group, leaves)
                counts, largest_bytes = batch_row_counts(sizes, rows, batch_bytes)
                # A batch exists as levels, as values in a builder that doubles, and as the result.
                working_bytes = sum(each.reader_bytes for each in sizes) + 3 * largest_bytes
                working_bytes += max((each.stored_page_bytes for each in sizes), default=0)
                decoded_bytes = int(sum(each.decoded_bytes[-1] for each in sizes))
                yield Read(
                    self._batches(group, leaves, counts),
                    working_bytes,
                    rows,
                    decoded_bytes,
                    self._purpose(names, sizes),
                )

    def _open(self, metadata: pq.FileMetaData | None) -> pq.ParquetFile:
        # With any other buffering, pyarrow holds the whole row group.
        return pq.ParquetFile(
            pa.OSFile(os.fspath(self.path), memory_pool=POOL),
            metadata=metadata,
            pre_buffer=False,
            buffer_size=BUFFER_BYTES,
            page_checksum_verification=True,
            memory_pool=POOL,
        )

    def _sizes(self, group: int, leaves: list[int]) -> list[ChunkSizes]:
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            return [chunk_sizes(file.fileno(), self._metadata, group, leaf) for leaf in leaves]

    def _purpose(self, names: list[str], sizes: list[ChunkSizes]) -> str:
        if not sizes:
            return f"reading {str(self.path)!r}"
        widest = int(np.argmax([each.reader_bytes for each in sizes]))
        page = format_size(sizes[widest].page_bytes)
        return f"reading {str(self.path)!r}, whose column {names[widest]!r} has a page of {page},"

    def _batches(
        self, group: int, leaves: list[int], counts: list[int]
    ) -> Iterator[pa.RecordBatch]:
        with reading(self.path), self._open(self._metadata) as file:
            batches = file.reader.iter_batches(counts[0], [group], leaves, use_threads=False)
            for count in counts:
                file.reader.set_batch_size(count)
                while count > 0:  # A batch comes in parts where its strings overflow their offsets.
                    if (batch := next(batches, None)) is None:
                        raise ValueError("a row group has fewer rows than its footer says")
                    count -= batch.num_rows
                    yield batch
                    del batch

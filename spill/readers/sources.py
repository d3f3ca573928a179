"""What `scan` reads: files, a table, or a stream."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from spill.errors import InputError
from spill.readers.base import DataFile, Read
from spill.readers.paths import find_files, open_file
from spill_rowformat.parts import same_schema


class Source:
    schema: pa.Schema
    description: str
    row_count: int | None = None
    stored_bytes: int | None = None
    paths: Sequence[Path] = ()
    # Whether its reads may run on other threads, several at once.
    is_parallel = True

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        """All the rows of some columns, given in ascending order."""
        raise NotImplementedError


def open_source(data: Any) -> Source:
    if isinstance(data, str | os.PathLike):
        return FileSource([data])
    if isinstance(data, list | tuple) and all(isinstance(p, str | os.PathLike) for p in data):
        return FileSource(data)
    if isinstance(data, pa.RecordBatch):
        return TableSource(pa.Table.from_batches([data]))
    if isinstance(data, pa.Table):
        return TableSource(data)
    if hasattr(data, "__arrow_c_stream__"):
        return StreamSource(data)
    raise TypeError(f"scan takes paths, or an Arrow table or stream, not {type(data).__name__}")


class FileSource(Source):
    def __init__(self, given: Sequence[str | os.PathLike[str]]) -> None:
        if not given:
            raise InputError("scan was given no files")
        self.paths = find_files(given)
        first = open_file(self.paths[0])
        self.schema = first.schema
        self.row_count = first.row_count + sum(
            self._open(path).row_count for path in self.paths[1:]
        )
        self.stored_bytes = sum(path.stat().st_size for path in self.paths)
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        self.description = repr(self.paths[0].name) + more

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        for path in self.paths:
            yield from self._open(path).reads(columns, batch_bytes)

    def _open(self, path: Path) -> DataFile:
        """Footers are read again when they are needed, since thousands would fill the memory."""
        file = open_file(path)
        if not same_schema(file.schema, self.schema):
            raise InputError(f"{str(path)!r} has other columns than {str(self.paths[0])!r}")
        return file


class TableSource(Source):
    def __init__(self, table: pa.Table) -> None:
        self._table, self.stored_bytes = table, table.get_total_buffer_size()
        self.schema, self.row_count, self.description = table.schema, table.num_rows, "a table"

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        row_bytes = self._table.get_total_buffer_size() // max(self._table.num_rows, 1)
        step = max(4 * batch_bytes // max(row_bytes, 1), 1)
        table = self._table.select(columns)
        for start in range(0, self._table.num_rows, step):
            count = min(step, self._table.num_rows - start)
            yield Read(
                table.slice(start, count).to_batches(),
                0,
                count,
                count * row_bytes,
                "reading a table",
            )


class StreamSource(Source):
    """Read on the plan's own thread, since its producer may be tied to that."""

    is_parallel = False

    def __init__(self, data: Any) -> None:
        is_reader = isinstance(data, pa.RecordBatchReader)
        self._reader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        self.schema, self.description = self._reader.schema, "a stream"

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        yield Read(self._batches(columns), 0, 0, 0, "reading a stream")

    def _batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        reader, self._reader = self._reader, None
        if reader is None:
            raise InputError(
                "this stream has been read already: scan a table or a file to reuse it"
            )
        for batch in reader:
            yield batch.select(columns)

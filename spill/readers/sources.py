"""What `scan` reads: files, a table, or a stream."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from spill.errors import InputError
from spill.readers.base import Context
from spill.readers.dataset import Dataset
from spill.readers.plain import PlainRows
from spill.readers.request import Read, Request, Source


def open_source(data: Any) -> Source:
    if isinstance(data, str | os.PathLike):
        return Dataset([data])
    if isinstance(data, list | tuple) and all(isinstance(p, str | os.PathLike) for p in data):
        return Dataset(data)
    if isinstance(data, pa.RecordBatch):
        return TableSource(pa.Table.from_batches([data]))
    if isinstance(data, pa.Table):
        return TableSource(data)
    if hasattr(data, "__arrow_c_stream__"):
        return StreamSource(data)
    raise TypeError(f"scan takes paths, or an Arrow table or stream, not {type(data).__name__}")


class TableSource(Source):
    def __init__(self, table: pa.Table) -> None:
        self._table, self.stored_bytes = table, table.get_total_buffer_size()
        self.schema, self.row_count, self.description = table.schema, table.num_rows, "a table"

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        row_bytes = self._table.get_total_buffer_size() // max(self._table.num_rows, 1)
        step = max(4 * context.batch_bytes // max(row_bytes, 1), 1)
        for start in range(0, self._table.num_rows, step):
            count = min(step, self._table.num_rows - start)
            batches = _plain(self._table.slice(start, count).to_batches(), request, context)
            yield Read(batches, 0, count, count * row_bytes, "reading a table")


class StreamSource(Source):
    """Read on the plan's own thread, since its producer may be tied to that."""

    is_parallel = False

    def __init__(self, data: Any) -> None:
        is_reader = isinstance(data, pa.RecordBatchReader)
        self._reader = data if is_reader else pa.RecordBatchReader.from_stream(data)
        self.schema, self.description = self._reader.schema, "a stream"

    def reads(self, request: Request, context: Context) -> Iterator[Read]:
        yield Read(_plain(self._batches(), request, context), 0, 0, 0, "reading a stream")

    def _batches(self) -> Iterator[pa.RecordBatch]:
        reader, self._reader = self._reader, None
        if reader is None:
            raise InputError(
                "this stream has been read already: scan a table or a file to reuse it"
            )
        yield from reader


def _plain(
    batches: Iterable[pa.RecordBatch], request: Request, context: Context
) -> Iterator[pa.RecordBatch]:
    plain_rows = PlainRows(request.columns, context, copies=False)
    positions = [column.position for column in request.columns]
    for whole in batches:
        for batch in plain_rows.take(whole.select(positions), range(whole.num_rows)):
            context.job.count("read", batch.num_rows)
            yield batch
        batch = whole = None

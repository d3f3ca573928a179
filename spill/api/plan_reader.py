"""A plan's `pyarrow.RecordBatchReader`. Closing one of pyarrow's own would not stop the job."""

import io
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa

from spill.errors import InputError
from spill_rowformat.errors import UnsupportedTypeError


class PlanReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """Its methods hand on the job's batches as they are. Compiled code that goes round them, to
    the C++ reader underneath, finds the same batches there as an IPC stream."""

    def __init__(self, schema: pa.Schema, batches: Generator[pa.RecordBatch, None, None]) -> None:
        self._schema, self._batches = schema, _Batches(batches)
        try:
            super().__init__(_AsIpcStream(schema, self._batches))
        except (pa.ArrowException, TypeError):  # IPC cannot carry a dictionary of an extension.
            super().__init__(_AsIpcStream(pa.schema([]), iter(_refuse, None)))

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def _has_ended(self) -> bool:
        return self._batches.has_ended

    def read_next_batch(self) -> pa.RecordBatch:
        return next(self._batches)

    def read_all(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, self._schema)

    def close(self) -> None:
        """Stop the job, and free all that it holds."""
        self._batches.close()

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        if self._has_ended:
            raise InputError("this reader has been read already: call to_reader again")
        reader = pa.RecordBatchReader.from_batches(self._schema, self._batches)
        return reader.__arrow_c_stream__(requested_schema)


def _refuse() -> pa.RecordBatch:
    raise UnsupportedTypeError(
        "these types can be read only from Python: use pyarrow.RecordBatchReader.from_stream(plan)"
    )


class _Batches:
    """After a failure or a close, there is an error rather than what would look like the end."""

    def __init__(self, batches: Generator[pa.RecordBatch, None, None]) -> None:
        self._batches = batches
        self._stopped: str | None = None
        self.has_ended = False

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self

    def __next__(self) -> pa.RecordBatch:
        if self._stopped:
            raise ValueError(f"the reader {self._stopped}")
        try:
            return next(self._batches)
        except BaseException as error:
            self.has_ended = True
            self._stopped = None if isinstance(error, StopIteration) else "has failed"
            raise

    def close(self) -> None:
        self._stopped, self.has_ended = "is closed", True
        self._batches.close()


class _AsIpcStream(io.RawIOBase):
    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches, self._pending = batches, io.BytesIO(schema.serialize())
        self._schema, self._schema_bytes = schema, len(self._pending.getvalue())

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if (data := self._pending.read(size)) or not size:
            return data
        if (batch := next(self._batches, None)) is None:
            return b""
        # Each batch as a stream of its own, with its dictionaries but without its schema or end.
        pa.ipc.new_stream(sink := io.BytesIO(), self._schema).write_batch(batch)
        self._pending = io.BytesIO(sink.getvalue()[self._schema_bytes :])
        return self._pending.read(size)

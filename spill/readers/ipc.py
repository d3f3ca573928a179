"""Arrow IPC files and streams. A batch of any size is mapped, and copied out a slice at a time."""

import functools
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spill.readers.base import Context, Cursor, DataFile, Wanted
from spill.readers.files import InputFile, OpenFile
from spill.readers.ipc_layout import Message, list_messages
from spill.readers.plain import WindowCursor
from spill.readers.rows import Rows
from spill_memory import format_size
from spill_memory.window import HUGE_PAGE_BYTES
from spill_rowformat.jit import Int64s
from spill_rowformat.plain.form import running_totals
from spill_rowformat.raw import POOL
from spill_rowformat.validation import validate_slice

_GROUP_BYTES = 16_000_000


class IpcFile(DataFile):
    """A group is some consecutive batches."""

    def __init__(self, file: InputFile, is_stream: bool) -> None:
        self.file, self.is_stream = file, is_stream
        self.format = "Arrow IPC stream" if is_stream else "Arrow IPC file"
        with file.open() as opened:
            messages = list_messages(opened, is_stream)
            opened.native.seek(0)
            self.schema = self.open_reader(opened.native, []).schema
        self.batches = [message for message in messages if not message.is_dictionary]
        self.dictionaries = [message for message in messages if message.is_dictionary]
        # A stream's dictionaries can change as it goes, so no batch of it can be skipped.
        self.is_sequential = is_stream and bool(self.dictionaries)
        self._first_batches = [0, *self._group_ends()]
        rows = np.array([message.rows for message in self.batches], np.int64)
        self.group_starts = running_totals(rows)[self._first_batches]

    @property
    def heaviest_group(self) -> tuple[int, int]:
        size, batch = max((m.decompressed_bytes, i) for i, m in enumerate(self.batches))
        return size, int(np.searchsorted(self._first_batches, batch, "right")) - 1

    def cursor(self, group: int, columns: Sequence[Wanted], context: Context) -> Cursor:
        return _IpcCursor(self, self.batches_of(group), columns, context)

    @functools.cached_property
    def spans_between_batches(self) -> tuple[Int64s, Int64s]:
        starts = np.array([0, *(each.offset + each.stored_bytes for each in self.batches)])
        stops = np.array([*(each.offset for each in self.batches), self.file.size])
        return starts[starts < stops], stops[starts < stops]

    def batches_of(self, group: int) -> range:
        return range(self._first_batches[group], self._first_batches[group + 1])

    def open_reader(self, source: pa.NativeFile, fields: list[int]) -> pa.ipc.RecordBatchFileReader:
        """Of all columns, if no fields are given."""
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        open_reader = pa.ipc.open_stream if self.is_stream else pa.ipc.open_file
        return open_reader(source, options=options, memory_pool=POOL)

    def _group_ends(self) -> Iterator[int]:
        size = 0
        for stop, message in enumerate(self.batches, 1):
            size += message.decoded_bytes
            if (size >= _GROUP_BYTES and not self.is_sequential) or stop == len(self.batches):
                yield stop
                size = 0


class _IpcCursor(WindowCursor):
    def __init__(
        self, file: IpcFile, batches: range, columns: Sequence[Wanted], context: Context
    ) -> None:
        super().__init__(columns, context, copies=True)
        self._file, self._first_batch = file, batches.start
        self._messages = messages = file.batches[batches.start : batches.stop]
        self._starts = list(itertools.accumulate((each.rows for each in messages), initial=0))
        self._mapping: mmap.mmap | None = None
        self._opened: OpenFile | None = None
        self._source: Any = None
        self._reader: Any = None
        self._index, self._batch = -1, None
        self._window_start, self._window_batch = 0, None

        # Asked for some columns, pyarrow copies them out of the mapping. That pays only if it
        # spares decompressing the others.
        is_choosy = len(columns) < len(file.schema) and all(m.decompressed_bytes for m in messages)
        self._decompressed_fields = [column.position for column in columns] if is_choosy else []
        largest_bytes = max(
            _resident_bytes(m) + m.stored_bytes * is_choosy if m.decompressed_bytes else 0
            for m in messages
        )
        mapped_bytes = min(
            max(message.stored_bytes for message in messages),
            2 * context.batch_bytes + 4 * HUGE_PAGE_BYTES,
        )
        self.working_bytes = sum(map(_resident_bytes, file.dictionaries))
        self.working_bytes += largest_bytes + mapped_bytes + context.batch_bytes
        self.decoded_bytes = sum(message.decoded_bytes for message in messages)
        self.purpose = f"reading {str(file.file)!r}"
        if largest_bytes:
            self.purpose += f", which has a compressed batch of {format_size(largest_bytes)},"

    def take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        for batch in super().take(rows):
            assert self._mapping is not None
            self._mapping.madvise(mmap.MADV_DONTNEED)
            if not self._messages[self._index].decompressed_bytes:
                self._context.count(stored_bytes=batch.nbytes, rows=batch.num_rows)
            yield batch
            del batch

    def close(self) -> None:
        self._mapping = self._source = self._reader = self._batch = self._window_batch = None
        if self._opened is not None:
            self._opened.close()

    def _window(self, row: int) -> tuple[int, pa.RecordBatch]:
        if self._window_batch is None or row >= self._window_start + len(self._window_batch):
            self._window_batch = None
            index = int(np.searchsorted(self._starts, row, "right")) - 1
            batch, message = self._whole_batch(index), self._messages[index]
            rows = max(
                int(self._context.batch_bytes / max(message.decoded_bytes / message.rows, 1)), 1
            )
            window = batch.slice(row - self._starts[index], rows)
            for column in window.columns:
                validate_slice(column)
            self._window_start, self._window_batch = row, window
        return self._window_start, self._window_batch

    def _whole_batch(self, index: int) -> pa.RecordBatch:
        if self._mapping is None:
            self._opened = opened = self._context.open(self._file.file)
            # The schema, the dictionaries and the footer are all that is not a batch.
            opened.fetch(*self._file.spans_between_batches)
            self._mapping = opened.map()
            self._source = pa.BufferReader(pa.py_buffer(self._mapping))
            self._reader = self._file.open_reader(self._source, self._decompressed_fields)
        while self._index < index:
            self._batch, self._index = None, self._index + 1 if self._file.is_sequential else index
            self._batch = batch = self._read(message := self._messages[self._index])
            if batch is None or batch.num_rows != message.rows:
                raise ValueError("a batch differs from its header")
            if not self._decompressed_fields:
                self._batch = batch.select([column.position for column in self._columns])
            if message.decompressed_bytes:  # Its columns' share of the stored bytes is not shown.
                share = min(batch.get_total_buffer_size() / message.decompressed_bytes, 1)
                self._context.count(stored_bytes=message.stored_bytes * share, rows=message.rows)
            del batch
        return self._batch

    def _read(self, message: Message) -> pa.RecordBatch | None:
        assert self._opened is not None
        self._opened.fetch(np.array([0]), np.array([message.stored_bytes]), message.offset)
        if not self._file.is_stream:
            return self._reader.get_batch(self._first_batch + self._index)
        if not self._file.is_sequential:
            self._source.seek(message.offset)
        return next(self._reader, None)


def _resident_bytes(message: Message) -> int:
    return message.stored_bytes + message.decompressed_bytes

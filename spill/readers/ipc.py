"""Arrow IPC files and streams. A batch of any size is mapped, and copied out a slice at a time."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from spill.readers.base import DataFile, Read, reading
from spill.readers.ipc_layout import Message, list_messages
from spill_memory import format_size
from spill_rowformat.parts import batch_of
from spill_rowformat.raw import POOL
from spill_rowformat.validation import validate_slice

# Touching one byte of a mapping can make a whole huge page of the file's cache resident.
_HUGE_PAGE_BYTES = 2 << 20
_BATCHES_PER_READ = 4


class IpcFile(DataFile):
    def __init__(self, path: Path, is_stream: bool) -> None:
        self.path, self._is_stream = path, is_stream
        with reading(path), open(path, "rb", buffering=0) as file:
            messages = list_messages(file.fileno(), is_stream)
            with pa.OSFile(str(path)) as source:
                self.schema = self._open(source).schema
        self._batches = [message for message in messages if not message.is_dictionary]
        self._dictionaries = [message for message in messages if message.is_dictionary]
        self.row_count = sum(message.rows for message in self._batches)

    def reads(self, columns: Sequence[int], batch_bytes: int) -> Iterator[Read]:
        dictionary_bytes = sum(map(_resident_bytes, self._dictionaries))
        for indices in self._sections(_BATCHES_PER_READ * batch_bytes):
            messages = self._batches[indices.start : indices.stop]
            largest_bytes = max(_resident_bytes(m) if m.decompressed_bytes else 0 for m in messages)
            mapped_bytes = min(
                max(m.stored_bytes for m in messages), 2 * batch_bytes + 4 * _HUGE_PAGE_BYTES
            )
            purpose = f"reading {str(self.path)!r}"
            if largest_bytes:
                purpose += f", which has a compressed batch of {format_size(largest_bytes)},"
            working_bytes = dictionary_bytes + largest_bytes + mapped_bytes + batch_bytes
            rows = sum(message.rows for message in messages)
            size = sum(message.decompressed_bytes or message.stored_bytes for message in messages)
            yield Read(
                self._read(indices, columns, batch_bytes), working_bytes, rows, size, purpose
            )

    def _sections(self, target_bytes: int) -> Iterator[range]:
        """A stream's dictionaries can change as it goes, so such a stream has to be read in one."""
        start = size = 0
        for stop, message in enumerate(self._batches, 1):
            size += message.decompressed_bytes or message.stored_bytes
            can_cut = size >= target_bytes and not (self._is_stream and self._dictionaries)
            if can_cut or stop == len(self._batches):
                yield range(start, stop)
                start, size = stop, 0

    def _open(self, source: pa.NativeFile | pa.Buffer) -> pa.ipc.RecordBatchFileReader:
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return open_reader(source, options=options, memory_pool=POOL)

    def _whole_batches(self, data: pa.Buffer, indices: range) -> Iterator[pa.RecordBatch]:
        if not self._is_stream:
            return map(self._open(data).get_batch, indices)
        if self._dictionaries:
            return (batch for batch in self._open(data))
        messages = (pa.ipc.read_message(data.slice(self._batches[i].offset)) for i in indices)
        return (pa.ipc.read_record_batch(message, self.schema) for message in messages)

    def _read(
        self, indices: range, columns: Sequence[int], batch_bytes: int
    ) -> Iterator[pa.RecordBatch]:
        with reading(self.path):
            with open(self.path, "rb", buffering=0) as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for index, batch in zip(
                indices, self._whole_batches(pa.py_buffer(mapping), indices), strict=False
            ):
                message = self._batches[index]
                batch = batch.select(columns)
                row_bytes = (message.decompressed_bytes or message.stored_bytes) / max(
                    message.rows, 1
                )
                step = max(int(batch_bytes / row_bytes), 1)
                for start in range(0, batch.num_rows, step):
                    yield _copied(batch.slice(start, step), mapping)
                del batch


def _copied(batch: pa.RecordBatch, mapping: mmap.mmap) -> pa.RecordBatch:
    copies = []
    for column in batch.columns:
        validate_slice(column)
        # Arrow cannot copy every type; converting those to plain ones will.
        with contextlib.suppress(pa.ArrowNotImplementedError):
            column = pa.concat_arrays([column], POOL)
        copies.append(column)
        mapping.madvise(mmap.MADV_DONTNEED)
    return batch_of(batch.schema, copies, batch.num_rows)


def _resident_bytes(message: Message) -> int:
    return message.stored_bytes + message.decompressed_bytes

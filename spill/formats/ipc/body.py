"""The buffers of one Arrow IPC batch, and which of them belong to which array."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.formats.ipc.layout import Batch, FieldIds, Header, Message
from spill.formats.spans import Spans, copy_spans, read_spans
from spill.io.files import OpenFile
from spill_kernels.raw import allocate
from spill_rowformat.parts import child_fields, storage_of

_BITS_PER_COUNT = 1 << 23


class StoredArray(NamedTuple):
    type: pa.DataType
    length: int
    null_count: int
    buffers: range
    children: list["StoredArray"]
    ids: FieldIds


class Body:
    """A compressed buffer is held from its first use. Any other is read where it is needed."""

    def __init__(
        self,
        file: OpenFile,
        message: Message,
        types: Sequence[pa.DataType],
        ids: Sequence[FieldIds],
    ) -> None:
        file.fetch(np.array([0]), np.array([message.stored_bytes]), message.offset)
        self._file, self._batch = file, Batch(Header(file, message.offset))
        self._decompressed: dict[int, pa.Buffer] = {}
        self._counted: set[int] = set()
        self.validated: set[int] = set()
        """The arrays that have been read whole, by the id of their description."""
        self.bytes_read, self.decoded_bytes = 0, message.decoded_bytes

        self._nodes = self._batch.nodes[::-1]
        self._view_buffer_counts, self._buffer_count = self._batch.view_buffer_counts[::-1], 0
        self.columns = list(itertools.starmap(self._next_array, zip(types, ids, strict=True)))
        if (
            self._nodes
            or self._buffer_count != len(self._batch.buffers)
            or any(column.length != message.rows for column in self.columns)
        ):
            raise ValueError("a batch does not match the schema")

    def _next_array(self, data_type: pa.DataType, ids: FieldIds) -> StoredArray:
        types, layout = pa.types, storage_of(data_type)
        (length, null_count), first = self._nodes.pop(), self._buffer_count
        # Arrow counts a validity buffer even for the types that store none.
        self._buffer_count += layout.num_buffers
        if types.is_null(layout) or types.is_run_end_encoded(layout):
            self._buffer_count = first
        elif types.is_union(layout):
            self._buffer_count -= not self._batch.unions_have_validity
            first += self._batch.unions_have_validity
        elif layout.has_variadic_buffers:
            self._buffer_count += self._view_buffer_counts.pop()
        buffers, fields = range(first, self._buffer_count), child_fields(layout)
        if not 0 <= null_count <= length:
            raise ValueError("an array has an impossible number of nulls")
        pairs = zip(fields, ids.children, strict=bool(fields))
        children = [self._next_array(field.type, own) for field, own in pairs]
        return StoredArray(data_type, length, null_count, buffers, children, ids)

    @property
    def is_compressed(self) -> bool:
        return self._batch.codec is not None

    def offset(self, buffer: int) -> int:
        """In the file."""
        return int(self._batch.body + self._batch.buffers[buffer][0])

    def size(self, buffer: int) -> int:
        if self._batch.codec is None:
            return int(self._batch.buffers[buffer][1])
        return int(self._whole(buffer).size)

    def read(self, buffer: int, spans: Spans) -> pa.Buffer:
        if not spans.lie_within(self.size(buffer)):
            raise ValueError("an array is longer than its buffer")
        if self._batch.codec is not None:
            return copy_spans(self._whole(buffer), spans)
        self.bytes_read += spans.total
        return read_spans(self._file, self.offset(buffer), spans)

    def check_null_count(self, array: StoredArray) -> None:
        if (buffer := array.buffers[0]) in self._counted:
            return
        nulls = 0
        for start in range(0, array.length, _BITS_PER_COUNT):
            count = min(_BITS_PER_COUNT, array.length - start)
            bits = self.read(buffer, Spans.of_rows(range(start // 8, (start + count + 7) // 8)))
            nulls += pa.Array.from_buffers(pa.bool_(), count, [bits, bits]).null_count
        if nulls != array.null_count:
            raise ValueError("an array does not have the nulls that its batch says")
        self._counted.add(buffer)

    def _whole(self, buffer: int) -> pa.Buffer:
        if buffer not in self._decompressed:
            self._decompressed[buffer] = self._decompress(buffer)
        return self._decompressed[buffer]

    def _decompress(self, buffer: int) -> pa.Buffer:
        start, stored_bytes = self._batch.buffers[buffer]
        if not stored_bytes:
            return allocate(0)
        size = self._batch.decompressed_size(self._file, buffer)
        stored = read_spans(
            self._file, self._batch.body + start, Spans.of_rows(range(8, stored_bytes))
        )
        self.bytes_read += stored_bytes
        if size == -1:
            return stored
        stream, out = pa.CompressedInputStream(stored, self._batch.codec), allocate(size)
        if stream.readinto(out) != size or stream.read(1):
            raise ValueError("a compressed buffer is not the size that it says")
        return out

"""Arrow IPC files and streams."""

import io
import itertools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from spill.errors import check_choice
from spill.flatbuffers import Table
from spill.formats.ipc.layout import BLOCK, FOOTER_BATCHES, FOOTER_DICTIONARIES
from spill.formats.writing import Encoder, FileWriter, Piece
from spill.io.staging import OutputFile
from spill_kernels.raw import POOL
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import PlainSchema

COMPRESSIONS = "none", "lz4", "zstd"
_FOOTER_BYTES_PER_BATCH, _TRAILER_BYTES = BLOCK.size, 10
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class IpcStreamEncoder(Encoder):
    working_factor, dictionary_copies = 2, 3
    _emits_deltas = False

    def __init__(self, schema: PlainSchema, compression: str | None) -> None:
        super().__init__(schema)
        check_choice("compression", compression or "none", COMPRESSIONS)
        self._check_storable("Arrow IPC", survives_ipc)
        self.options = pa.ipc.IpcWriteOptions(
            compression=None if compression == "none" else compression,
            use_threads=False,
            emit_dictionary_deltas=self._emits_deltas,
        )

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        for batch in batches if not self.schema.dictionaries else ():
            yield from map(self._message, self.schema.from_plain_in_parts(batch))
        # A dictionary depends on those before it in its file, so the file's writer encodes these.
        for batch in batches if self.schema.dictionaries else ():
            # Every buffer is padded and described, and restoring a type can enlarge it.
            size = pa.ipc.get_record_batch_size(batch) * (1 if self.schema.is_plain else 3)
            yield Piece(batch.num_rows, size + _FOOTER_BYTES_PER_BATCH, batch)

    def open(self, file: OutputFile) -> FileWriter:
        if not self.schema.dictionaries:
            return _MessageWriter(pa.ipc.new_stream, file, self)
        return _IpcWriter(pa.ipc.new_stream, file, self.schema, self.options)

    def _message(self, batch: pa.RecordBatch) -> Piece:
        writer = pa.ipc.new_stream(written := _Appender(), batch.schema, options=self.options)
        writer.write_batch(batch)
        message = _after_first_message(written.take())
        return Piece(batch.num_rows, sum(map(len, message)) + _FOOTER_BYTES_PER_BATCH, message)


class IpcFileEncoder(IpcStreamEncoder):
    _emits_deltas = True  # A file cannot replace a dictionary, only add to it.

    def open(self, file: OutputFile) -> FileWriter:
        if not self.schema.dictionaries:
            return _MessageWriter(pa.ipc.new_file, file, self)
        return _IpcWriter(
            pa.ipc.new_file, file, self.schema.with_growing_dictionaries(), self.options
        )


def survives_ipc(field: pa.Field) -> bool:
    """A dictionary of an extension type, for one, does not."""
    return bool(pa.ipc.read_schema(pa.schema([field]).serialize()).field(0).type == field.type)


class _Appender(io.RawIOBase):
    """pyarrow writes each buffer and its padding apart. They go to the file a batch at a time."""

    def __init__(self) -> None:
        self._pending: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pending.append(data)
        return len(data)

    def take(self) -> list[Any]:
        pending, self._pending = self._pending, []
        return pending


def _header_bytes(writes: list[Any]) -> int:
    """Of the message that these start with, whose first two are its mark and its length."""
    return 8 + int.from_bytes(writes[1], "little")


def _after_first_message(writes: list[Any]) -> list[Any]:
    """Which must have no body."""
    ends = itertools.accumulate(map(len, writes))
    return writes[operator.indexOf(ends, _header_bytes(writes)) + 1 :]


class _MessageWriter:
    """For batches that are encoded already. They go between the two ends of an empty file."""

    def __init__(self, new_writer: Any, file: OutputFile, encoder: IpcStreamEncoder) -> None:
        new_writer(written := _Appender(), encoder.schema.original, options=encoder.options).close()
        empty, self._file, self._blocks = b"".join(written.take()), file, encoder.new_tail()
        self._footer, self._count = bytearray(), 0
        if new_writer is pa.ipc.new_file:
            (length,) = struct.unpack_from("<i", empty, len(empty) - _TRAILER_BYTES)
            start = len(empty) - _TRAILER_BYTES - length
            empty, self._footer = empty[:start], bytearray(empty[start : start + length])
        file.append([empty[: -len(_END_OF_STREAM)]])

    @property
    def footer_bytes(self) -> int:
        return len(self._footer) + BLOCK.size * self._count + 32

    @property
    def held_bytes(self) -> int:
        return len(self._footer) + self._blocks.held_bytes

    def add(self, piece: Piece) -> None:
        start, header_bytes = self._file.size, _header_bytes(piece.contents)
        self._file.append(piece.contents)
        if self._footer:
            body_bytes = self._file.size - start - header_bytes
            self._blocks.append(BLOCK.pack(start, header_bytes, body_bytes))
            self._count += 1

    def finish(self) -> None:
        self._file.append([_END_OF_STREAM])
        if footer := self._footer:  # Its list of batches is now one at its end.
            footer += bytes((4 - len(footer)) % 8)
            field = Table(bytes(footer)).position(FOOTER_BATCHES)
            struct.pack_into("<I", footer, field, len(footer) - field)
            footer += struct.pack("<I", self._count)
            trailer = struct.pack("<i6s", len(footer) + BLOCK.size * self._count, b"ARROW1")
            for part in itertools.chain([footer], self._blocks.drained(), [trailer]):
                self._file.append([part])


class _IpcWriter:
    def __init__(
        self, new_writer: Any, file: OutputFile, schema: PlainSchema, options: Any
    ) -> None:
        self._schema, self._file, self._options = schema, file, options
        self._appender, self._latest = _Appender(), None
        self._writer = new_writer(self._appender, schema.original, options=options)
        self._footer_bytes = 2 * len(schema.original.serialize()) + 256
        self._has_footer = new_writer is pa.ipc.new_file

    @property
    def footer_bytes(self) -> int:
        return self._footer_bytes

    @property
    def held_bytes(self) -> int:
        # We keep each dictionary as rows, and pyarrow as an array; adding to it copies both.
        return self._footer_bytes + 4 * self._schema.dictionary_bytes

    def add(self, piece: Piece) -> None:
        for batch in self._schema.from_plain_in_parts(piece.contents):
            try:
                self._writer.write_batch(batch)
            except pa.ArrowInvalid as error:
                raise UnsupportedTypeError(
                    f"an Arrow file cannot hold these dictionaries, "
                    f"but a stream (.arrows) can: {error}"
                ) from None
            self._file.append(self._appender.take())
            if self._has_footer:
                self._latest = batch[:0] if self._schema.dictionaries else None
                self._footer_bytes += _FOOTER_BYTES_PER_BATCH * (1 + len(self._schema.dictionaries))

    def finish(self) -> None:
        has_deltas = self._has_footer and self._writer.stats.num_dictionary_deltas
        self._writer.close()
        ending = self._appender.take()
        self._file.append(self._with_whole_dictionaries(b"".join(ending)) if has_deltas else ending)

    def _with_whole_dictionaries(self, ending: bytes) -> list[Any]:
        """Polars reads no deltas. They stay for those who read the file as a stream."""
        (length,) = struct.unpack_from("<i", ending, len(ending) - _TRAILER_BYTES)
        stream_end = len(ending) - _TRAILER_BYTES - length
        footer, written = bytearray(ending[stream_end:]), [ending[:stream_end]]
        offset, blocks = self._file.size + stream_end, []
        with pa.ipc.new_stream(
            self._appender, self._schema.original, options=self._options
        ) as writer:
            writer.write_batch(self._latest)
        for message in pa.ipc.MessageReader.open_stream(b"".join(self._appender.take())):
            if message.type == "dictionary":
                written.append(whole := message.serialize(memory_pool=POOL))
                blocks.append(BLOCK.pack(offset, whole.size - message.body.size, message.body.size))
                offset += whole.size
        listed = struct.pack("<I", len(blocks)) + b"".join(blocks)
        start = Table(bytes(footer)).vector(FOOTER_DICTIONARIES)[0] - 4
        footer[start : start + len(listed)] = listed
        return [*written, footer]

"""Arrow IPC files and streams."""

import itertools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from spill.errors import check_choice
from spill.flatbuffers import Table
from spill.formats.ipc.layout import (
    BLOCK,
    END_OF_STREAM,
    FILE_MAGIC,
    FOOTER_BATCHES,
    FOOTER_DICTIONARIES,
    Outline,
)
from spill.formats.writing import Encoder, FileOptions, FileWriter, Piece, Writes
from spill.io.staging import OutputFile
from spill.runtime.tail import Tail
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import PlainSchema

COMPRESSIONS = "none", "lz4", "zstd"
_FOOTER_BYTES_PER_BATCH, _TRAILER_BYTES = BLOCK.size, 10


class IpcStreamEncoder(Encoder):
    working_factor, dictionary_copies = 2, 3
    has_footer = False
    has_compression_levels = True

    def __init__(self, schema: PlainSchema, options: FileOptions) -> None:
        super().__init__(schema, options)
        check_choice("compression", compression := options.compression or "none", COMPRESSIONS)
        self._check_storable("Arrow IPC", survives_ipc)
        self.options = pa.ipc.IpcWriteOptions(
            compression=options.codec(compression),
            use_threads=False,
            emit_dictionary_deltas=self.has_footer,  # A file cannot replace a dictionary.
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
        return (_DictionaryWriter if self.schema.dictionaries else _MessageWriter)(file, self)

    def _message(self, batch: pa.RecordBatch) -> Piece:
        writer = pa.ipc.new_stream(written := Writes(), batch.schema, options=self.options)
        writer.write_batch(batch)
        _, (_, message) = _messages(written.take())
        return Piece(batch.num_rows, sum(map(len, message)) + _FOOTER_BYTES_PER_BATCH, message)


class IpcFileEncoder(IpcStreamEncoder):
    has_footer = True


def survives_ipc(field: pa.Field) -> bool:
    """A dictionary of an extension type, for one, does not."""
    return bool(pa.ipc.read_schema(pa.schema([field]).serialize()).field(0).type == field.type)


def _messages(writes: list[Any]) -> Iterator[tuple[Outline, list[Any]]]:
    """pyarrow writes each buffer and its padding apart. Messages are told apart by their sizes."""
    while writes:
        header = b"".join(_leading(writes, _header_bytes(writes)))
        outline = Outline.of(header[8:])
        yield outline, (message := _leading(writes, len(header) + outline.body_bytes))
        del writes[: len(message)]


def _header_bytes(writes: list[Any]) -> int:
    """Of the message that these start with, whose first two are its mark and its length."""
    return 8 + int.from_bytes(writes[1], "little")


def _leading(writes: list[Any], nbytes: int) -> list[Any]:
    return writes[: operator.indexOf(itertools.accumulate(map(len, writes)), nbytes) + 1]


class _MessageWriter:
    """For batches that are encoded already. They go between the two ends of an empty file."""

    def __init__(self, file: OutputFile, encoder: IpcStreamEncoder) -> None:
        new_writer = pa.ipc.new_file if encoder.has_footer else pa.ipc.new_stream
        new_writer(written := Writes(), encoder.schema.original, options=encoder.options).close()
        empty, self._file, self._blocks = b"".join(written.take()), file, Tail(encoder.new_shelf())
        self._footer, self._count = bytearray(), 0
        if encoder.has_footer:
            (length,) = struct.unpack_from("<i", empty, len(empty) - _TRAILER_BYTES)
            start = len(empty) - _TRAILER_BYTES - length
            empty, self._footer = empty[:start], bytearray(empty[start : start + length])
        file.append([empty[: -len(END_OF_STREAM)]])

    @property
    def footer_bytes(self) -> int:
        return len(self._footer) + BLOCK.size * self._count + 48

    @property
    def held_bytes(self) -> int:
        return len(self._footer) + self._blocks.held_bytes

    def add(self, piece: Piece) -> None:
        self._add_batch(piece.contents)

    def finish(self) -> None:
        self._file.append([END_OF_STREAM])
        if self._footer:
            self._finish_footer()

    def _add_batch(self, message: list[Any]) -> None:
        block = self._append(message)
        if self._footer:
            self._blocks.append(block)
            self._count += 1

    def _append(self, message: list[Any]) -> bytes:
        """Returns its entry for the footer."""
        start, header_bytes = self._file.size, _header_bytes(message)
        self._file.append(message)
        return BLOCK.pack(start, header_bytes, self._file.size - start - header_bytes)

    def _begin_list(self, field: int, count: int) -> None:
        """In place of the footer's empty one. Its entries must come next."""
        self._footer += bytes((4 - len(self._footer)) % 8)
        position = Table(bytes(self._footer)).position(field)
        struct.pack_into("<I", self._footer, position, len(self._footer) - position)
        self._footer += struct.pack("<I", count)

    def _finish_footer(self) -> None:
        self._begin_list(FOOTER_BATCHES, self._count)
        trailer = struct.pack("<i6s", len(self._footer) + BLOCK.size * self._count, FILE_MAGIC)
        for part in itertools.chain([self._footer], self._blocks.drained(), [trailer]):
            self._file.append([part])


class _DictionaryWriter(_MessageWriter):
    """Encodes a file's batches as one stream, which says only what changes in a dictionary."""

    def __init__(self, file: OutputFile, encoder: IpcStreamEncoder) -> None:
        super().__init__(file, encoder)
        schema, self._options = encoder.schema, encoder.options
        self._schema = schema.with_growing_dictionaries() if encoder.has_footer else schema
        self._written, self._latest = Writes(), None
        self._stream = pa.ipc.new_stream(self._written, schema.original, options=self._options)
        self._dictionaries: list[bytes] = []  # Entries for the footer, while none has changed.
        self._sent_bytes = 0
        self._filled: set[int | None] = set()

    @property
    def footer_bytes(self) -> int:
        entries_bytes = BLOCK.size * len(self._schema.dictionaries)
        return super().footer_bytes + entries_bytes + self._sent_bytes * (not self._dictionaries)

    @property
    def held_bytes(self) -> int:
        # We keep each dictionary as rows, and pyarrow as an array; adding to it copies both.
        return super().held_bytes + 4 * self._schema.dictionary_bytes

    def add(self, piece: Piece) -> None:
        for batch in self._schema.from_plain_in_parts(piece.contents):
            self._stream.write_batch(batch)
            *others, (_, message) = _messages(self._written.take())
            for outline, dictionary in others:
                if outline.dictionary_id is not None:
                    self._add_dictionary(outline, dictionary)
            self._add_batch(message)
            self._latest = batch[:0] if self._footer else None

    def _add_dictionary(self, outline: Outline, message: list[Any]) -> None:
        block = self._append(message)
        if not self._footer:
            return
        # One that was empty, as its column began with nulls, is replaced without harm.
        if not outline.is_delta and outline.dictionary_id in self._filled:
            raise UnsupportedTypeError(
                "an Arrow file cannot hold these dictionaries, but a stream (.arrows) can: "
                "one of them changes in another way than by growing at its end"
            )
        if outline.rows:
            self._filled.add(outline.dictionary_id)
        if self._latest is None:
            self._dictionaries.append(block)
        else:
            self._dictionaries.clear()
        self._sent_bytes += sum(map(len, message))

    def _finish_footer(self) -> None:
        """Polars reads no deltas, so if there were any, the footer lists whole copies instead."""
        if self._latest is not None and not self._dictionaries:
            whole = pa.ipc.new_stream(self._written, self._schema.original, options=self._options)
            whole.write_batch(self._latest)
            for outline, message in _messages(self._written.take()):
                if outline.dictionary_id is not None:
                    self._dictionaries.append(self._append(message))
        self._begin_list(FOOTER_DICTIONARIES, len(self._dictionaries))
        self._footer += b"".join(self._dictionaries)
        super()._finish_footer()

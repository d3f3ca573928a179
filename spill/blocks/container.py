"""The spill container: raw blocks, with the version, schemas, checksums and index that they lack.

    header     magic, version
    segment…   some rows, as one block for each stream of columns
               each block is padded to 256 bytes, then followed by a checksum for each range of it
    footer     named sections: the streams' schemas, the index, and any attachments
    trailer    the footer's length and checksum, magic

`docs/formats.md` has the bytes.
"""

import array
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from spill.blocks.block import HEADER, framed, read_block
from spill.blocks.body import write_body
from spill.blocks.checksums import GRAIN_BYTES, range_checksums
from spill.errors import DamagedFileError
from spill_compression import NONE, Compressor
from spill_rowformat.plain import PlainSchema

MAGIC = b"\x89SPILL\r\n"
FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sII")  # Magic, version, bytes per checksum.
_TRAILER = struct.Struct("<QQ8s")
_SECTION = struct.Struct("<II")  # The lengths of a name and of its contents.


class Appendable(Protocol):
    size: int

    def append(self, buffers: Sequence[object]) -> None: ...


class BlockEntry(NamedTuple):
    """One row of the index."""

    rows: int
    offset: int
    length: int
    body_bytes: int  # Before compression.
    checksum: int  # Of the checksums that follow the block.

    @property
    def padded_length(self) -> int:
        return self.length + -self.length % GRAIN_BYTES

    @property
    def is_compressed(self) -> bool:
        return self.length != HEADER.size + self.body_bytes


@dataclass
class Segment:
    """Encoded rows, ready to append. Its entries' offsets count from its own start."""

    pieces: list[memoryview]
    entries: list[BlockEntry]
    nbytes: int


class ContainerWriter:
    def __init__(self, schemas: Sequence[pa.Schema], range_bytes: int) -> None:
        """A sparse read checks `range_bytes` at a time; a whole read is faster with large ones."""
        self._schemas = [PlainSchema(schema) for schema in schemas]
        self._range_bytes = range_bytes

    def encode(self, batches: Sequence[pa.RecordBatch], compressor: Compressor) -> Segment:
        """One batch for each stream, all of the same rows. Any thread may call this."""
        segment = Segment([], [], 0)
        for batch, schema in zip(batches, self._schemas, strict=True):
            body = write_body(batch, schema)
            body_bytes, (codec, frame) = sum(map(len, body)), compressor.compress(body)
            if sum(map(len, frame)) >= body_bytes:  # The index tells them apart by their sizes.
                codec, frame = NONE, body
            block = framed(batch.num_columns, codec, frame)
            length = sum(map(len, block))
            block.append(memoryview(bytes(-length % GRAIN_BYTES)))
            checksums = range_checksums(block, self._range_bytes)
            digest = xxhash.xxh3_64_intdigest(checksums)
            segment.entries.append(
                BlockEntry(batch.num_rows, segment.nbytes, length, body_bytes, digest)
            )
            segment.pieces += [*block, memoryview(checksums)]
            segment.nbytes += segment.entries[-1].padded_length + len(checksums)
        return segment

    def start(self, sink: Appendable) -> "OpenContainer":
        sections = {f"schema {i}": s.original.serialize() for i, s in enumerate(self._schemas)}
        return OpenContainer(sink, _HEADER.pack(MAGIC, FORMAT_VERSION, self._range_bytes), sections)


class OpenContainer:
    """A file being written. To abandon it, discard its sink."""

    def __init__(self, sink: Appendable, header: bytes, sections: Mapping[str, pa.Buffer]) -> None:
        self._sink, self._header, self._sections = sink, header, sections
        self._index = array.array("Q")

    def append(self, segment: Segment) -> None:
        """A failure leaves the index as it was."""
        self._write(segment.pieces)
        start = self._sink.size - segment.nbytes
        for entry in segment.entries:
            self._index.extend(entry._replace(offset=start + entry.offset))

    def finish(self, attachments: Mapping[str, bytes]) -> None:
        footer = bytearray()
        for name, contents in {**self._sections, "index": self._index, **attachments}.items():
            data = bytes(contents)
            footer += _SECTION.pack(len(name), len(data)) + name.encode("ascii") + data
        checksum = xxhash.xxh3_64_intdigest(self._header + footer)
        self._write([memoryview(footer), memoryview(_TRAILER.pack(len(footer), checksum, MAGIC))])

    def _write(self, pieces: list[memoryview]) -> None:
        self._sink.append(pieces if self._sink.size else [self._header, *pieces])


class ContainerReader:
    """Trusts nothing that it reads. `read(offset, size)` gives part of the file."""

    def __init__(self, read: Callable[[int, int], memoryview], size: int, name: str) -> None:
        self._read, self._name = read, name
        if size < _HEADER.size + _TRAILER.size:
            raise self.damaged("it is too short")
        header = bytes(read(0, _HEADER.size))
        magic, self.version, range_bytes = _HEADER.unpack(header)
        self.range_bytes: int = range_bytes
        if magic == MAGIC and self.version > FORMAT_VERSION:
            raise DamagedFileError(
                f"{name} has format version {self.version}, and this spill reads only up to "
                f"version {FORMAT_VERSION}: upgrade spill"
            )
        footer_bytes, checksum, end_magic = _TRAILER.unpack(
            read(size - _TRAILER.size, _TRAILER.size)
        )
        self._data_end = size - _TRAILER.size - footer_bytes
        if (magic, end_magic) != (MAGIC, MAGIC) or self._data_end < _HEADER.size:
            raise self.damaged("its start or its end is missing")
        footer = bytes(read(self._data_end, footer_bytes))
        if xxhash.xxh3_64_intdigest(header + footer) != checksum:
            raise self.damaged("its footer fails its checksum")
        if not self.range_bytes or self.range_bytes % GRAIN_BYTES:
            raise self.damaged(f"its checksums cannot cover {self.range_bytes} bytes each")
        try:
            self._parse_footer(footer)
        except (ValueError, KeyError, OSError, struct.error, pa.ArrowException) as error:
            raise self.damaged(f"its footer is unreadable: {error}") from None

    def _parse_footer(self, footer: bytes) -> None:
        self.sections = dict(_sections(footer))
        self.schemas: list[PlainSchema] = []
        while (stored := self.sections.get(f"schema {len(self.schemas)}")) is not None:
            self.schemas.append(PlainSchema(pa.ipc.read_schema(pa.py_buffer(stored))))
        index = np.frombuffer(self.sections.pop("index"), np.uint64)
        self._index = index.reshape(-1, len(self.schemas), len(BlockEntry._fields))
        rows = self._index[:, :, 0]
        if (rows != rows[:, :1]).any() or (rows >> np.uint64(32)).any():
            raise ValueError("the blocks of a segment differ in rows")
        self.segment_rows = rows[:, 0].astype(np.int64)

    def entries(self, segment: int) -> list[BlockEntry]:
        return [BlockEntry(*entry) for entry in self._index[segment].tolist()]

    def stored_bytes(self, entry: BlockEntry) -> int:
        """Of a block with its checksums."""
        size = entry.padded_length + 8 * -(-entry.padded_length // self.range_bytes)
        if entry.offset + size > self._data_end:
            raise self.damaged("its index points outside it")
        return size

    def check_block(
        self, stored: memoryview, entry: BlockEntry, schema: PlainSchema, validate: bool
    ) -> pa.RecordBatch:
        checksums = range_checksums([stored[: entry.padded_length]], self.range_bytes)
        written = stored[entry.padded_length : self.stored_bytes(entry)]
        if checksums != written or xxhash.xxh3_64_intdigest(checksums) != entry.checksum:
            raise self.failed_checksum(entry)
        return self.decode_block(stored[: entry.length], entry, schema, validate)

    def decode_block(
        self, block: memoryview, entry: BlockEntry, schema: PlainSchema, validate: bool
    ) -> pa.RecordBatch:
        try:
            batch = read_block(block, schema, entry.body_bytes, validate)
        except ValueError as error:
            raise self.damaged(str(error)) from None
        if batch.num_rows != entry.rows:
            raise self.damaged("a block's rows differ from the index's")
        return batch

    def failed_checksum(self, entry: BlockEntry) -> DamagedFileError:
        return self.damaged(f"the block at byte {entry.offset} fails its checksum")

    def damaged(self, reason: str) -> DamagedFileError:
        return DamagedFileError(f"{self._name} is damaged: {reason}")


def _sections(footer: bytes) -> Iterator[tuple[str, bytes]]:
    position = 0
    while position < len(footer):
        name_bytes, content_bytes = _SECTION.unpack_from(footer, position)
        start = position + _SECTION.size + name_bytes
        position = start + content_bytes
        if position > len(footer):
            raise ValueError("a section runs past its end")
        yield footer[start - name_bytes : start].decode("ascii"), footer[start:position]

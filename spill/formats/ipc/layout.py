"""Where the batches of an Arrow IPC file or stream lie, and the buffers of each.

Field numbers are those of Arrow's File.fbs, Message.fbs and Schema.fbs. Damage raises ValueError
or struct.error.
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.flatbuffers import Table
from spill.io.files import OpenFile
from spill_kernels.raw import POOL
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import PlainSchema

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
END_OF_STREAM = CONTINUATION + bytes(4)
BLOCK = struct.Struct("<qi4xq")  # A message's offset, and the sizes of its metadata and its body.

_FOOTER_SCHEMA, FOOTER_DICTIONARIES, FOOTER_BATCHES = 1, 2, 3
_VERSION, _KIND, _HEADER, _BODY_LENGTH, _KEYS = range(5)
_DICTIONARY_KIND, _BATCH_KIND = 2, 3
_V4, _V5 = 3, 4
_SCHEMA_ENDIANNESS, _SCHEMA_FIELDS, _FIELD_DICTIONARY, _FIELD_CHILDREN = 0, 1, 4, 5
_DICTIONARY_ID, _DICTIONARY_DATA, _DICTIONARY_IS_DELTA = 0, 1, 2
_ROWS, _NODES, _BUFFERS, _COMPRESSION, _VIEW_BUFFER_COUNTS = range(5)
_CODECS = "lz4", "zstd"
_V4_CODEC_KEY = "ARROW:experimental_compression"
# zstd can store a block of 128 KB in four bytes.
_MAX_RATIO = 1 << 15


class FieldIds(NamedTuple):
    """Messages name dictionaries by ids, which pyarrow's schema does not show."""

    dictionary: int
    children: list["FieldIds"]

    @classmethod
    def of(cls, field: Table) -> "FieldIds":
        encoding = field.table(_FIELD_DICTIONARY) if field.position(_FIELD_DICTIONARY) else None
        own = encoding.number(_DICTIONARY_ID, "<q") if encoding else -1
        return cls(own, list(map(cls.of, field.tables(_FIELD_CHILDREN))))

    def dictionaries(self) -> set[int]:
        return {self.dictionary}.union(*(child.dictionaries() for child in self.children)) - {-1}


class Header:
    """The metadata of a message."""

    def __init__(self, file: OpenFile, offset: int) -> None:
        self.is_marked = file.read(offset, 4) == CONTINUATION  # None was before Arrow 0.15.
        at = offset + 4 * self.is_marked
        (length,) = struct.unpack("<i", file.read(at, 4))
        self.offset, self.body, self.end, self.kind = offset, at + 4 + length, at + 4, None
        if length:  # Or else it ends the stream.
            self.message = message = Table(file.read(at + 4, length))
            self.kind, self.contents = message.number(_KIND, "<B"), message.table(_HEADER)
            self.end = self.body + message.number(_BODY_LENGTH, "<q")
            if not self.body <= self.end <= file.size:
                raise ValueError("it is cut short")


class Batch:
    """The metadata of a batch of rows, or of a dictionary's entries."""

    def __init__(self, header: Header) -> None:
        batch, message = header.contents, header.message
        self.body, self.dictionary_id, self.is_delta = header.body, None, False
        if header.kind == _DICTIONARY_KIND:
            self.dictionary_id = batch.number(_DICTIONARY_ID, "<q")
            self.is_delta = bool(batch.number(_DICTIONARY_IS_DELTA, "<B"))
            batch = batch.table(_DICTIONARY_DATA)
        self.rows, version = batch.number(_ROWS, "<q"), message.number(_VERSION, "<h")
        self.unions_have_validity = version == _V4
        self.nodes = list(batch.structs(_NODES, "<qq"))
        """The length of each array, depth first, and how many nulls it has."""
        self.buffers = list(batch.structs(_BUFFERS, "<qq"))
        """Where each starts in the body, and its length."""
        self.view_buffer_counts = [count for (count,) in batch.structs(_VIEW_BUFFER_COUNTS, "<q")]
        self.codec = {key.text(0): key.text(1) for key in message.tables(_KEYS)}.get(_V4_CODEC_KEY)
        if batch.position(_COMPRESSION):
            self.codec = _CODECS[batch.table(_COMPRESSION).number(0, "<B")]

        spans = [(start, start + size) for start, size in self.buffers if size]
        ends = [0, *itertools.chain(*spans), header.end - header.body]
        if (
            version not in (_V4, _V5)
            or not (batch.position(_NODES) and batch.position(_BUFFERS))
            or self.rows < 0
            or (self.nodes and self.nodes[0][0] != self.rows)
            or any(start % 8 for start, _ in spans)
            or ends != sorted(ends)
        ):
            raise ValueError("the metadata of a batch is damaged")

    def decompressed_size(self, file: OpenFile, buffer: int) -> int:
        """Or -1 if it is stored as it is, behind this number."""
        start, stored_bytes = self.buffers[buffer]
        (size,) = struct.unpack("<q", file.read(self.body + start, min(stored_bytes, 8)))
        if not -1 <= size <= _MAX_RATIO * stored_bytes:
            raise ValueError("a compressed buffer has an impossible size")
        return int(size)


class Outline(NamedTuple):
    """Of a message that pyarrow has just written."""

    body_bytes: int
    dictionary_id: int | None = None
    is_delta: bool = False
    rows: int = 0
    """Of a dictionary."""

    @classmethod
    def of(cls, metadata: bytes) -> "Outline":
        body_bytes = (message := Table(metadata)).number(_BODY_LENGTH, "<q")
        if message.number(_KIND, "<B") != _DICTIONARY_KIND:
            return cls(body_bytes)
        dictionary = message.table(_HEADER)
        return cls(
            body_bytes,
            dictionary.number(_DICTIONARY_ID, "<q"),
            bool(dictionary.number(_DICTIONARY_IS_DELTA, "<B")),
            dictionary.table(_DICTIONARY_DATA).number(_ROWS, "<q"),
        )


class Message(NamedTuple):
    """What is kept of each, of which there may be very many."""

    offset: int
    stored_bytes: int
    rows: int
    dictionary_id: int | None
    is_delta: bool
    decompressed_bytes: int  # 0 unless it is compressed.

    @property
    def decoded_bytes(self) -> int:
        return self.decompressed_bytes or self.stored_bytes


class Layout:
    def __init__(self, file: OpenFile, is_stream: bool) -> None:
        file.native.seek(0)
        open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        self.schema = open_reader(file.native, memory_pool=POOL).schema
        if is_stream:
            schema = (first := Header(file, 0)).contents
            headers = _stream_headers(file, first)
        else:
            footer_end = file.size - len(FILE_MAGIC) - 4
            (length,) = struct.unpack("<i", file.read(footer_end, 4))
            footer = Table(file.read(footer_end - length, length))
            schema = footer.table(_FOOTER_SCHEMA)
            headers = _listed_headers(file, footer, footer_end - length)
        self.is_big_endian = bool(schema.number(_SCHEMA_ENDIANNESS, "<h"))
        self.ids = list(map(FieldIds.of, schema.tables(_SCHEMA_FIELDS)))
        self.messages = [_message(file, header, bool(self.ids)) for header in headers]
        """In the order in which they take effect."""
        known = {None, *FieldIds(-1, self.ids).dictionaries()}
        if any(message.dictionary_id not in known for message in self.messages):
            raise ValueError("it has a dictionary that no column uses")
        if sum(message.rows for message in self.messages) > np.iinfo(np.int64).max:
            raise ValueError("the metadata of a batch is damaged")

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether its arrays are as operators take them."""
        try:
            return not self.is_big_endian and PlainSchema(self.schema).is_plain
        except UnsupportedTypeError:
            return False


def _message(file: OpenFile, header: Header, has_columns: bool) -> Message:
    if header.kind not in (_DICTIONARY_KIND, _BATCH_KIND):
        raise ValueError("a message is neither a batch nor a dictionary")
    if bool((batch := Batch(header)).nodes) != has_columns:
        raise ValueError("a batch does not match the schema")
    sizes = (size for _, size in batch.buffers if batch.codec)
    decompressed_bytes = sum(
        max(batch.decompressed_size(file, buffer), size)
        for buffer, size in enumerate(sizes)
        if size
    )
    place = header.offset, header.end - header.offset
    return Message(*place, batch.rows, batch.dictionary_id, batch.is_delta, decompressed_bytes)


def _stream_headers(file: OpenFile, first: Header) -> Iterator[Header]:
    offset = first.end
    while offset < file.size:
        offset = (header := Header(file, offset)).end
        if header.kind is None:
            if any(file.read(offset, min(file.size - offset, 1 << 12))):
                raise ValueError("it goes on after the end of its stream")
            return
        if first.is_marked and not header.is_marked:
            raise ValueError("a message does not start where the one before it ends")
        yield header


def _listed_headers(file: OpenFile, footer: Table, footer_start: int) -> Iterator[Header]:
    starts, ends = set[int](), set[int]()
    for field, kind in ((FOOTER_DICTIONARIES, _DICTIONARY_KIND), (FOOTER_BATCHES, _BATCH_KIND)):
        for offset, *sizes in footer.structs(field, BLOCK.format):
            header = Header(file, offset)
            is_as_listed = sizes == [header.body - offset, header.end - header.body]
            if header.kind != kind or not is_as_listed or offset in starts:
                raise ValueError("its footer lists a batch that is not there")
            starts.add(offset)
            ends.add(header.end)
            yield header
    if file.read(8, 4) == CONTINUATION:
        ends.add(Header(file, 8).end)
    if (
        starts
        and file.read(footer_start - 8, 8) == END_OF_STREAM
        and (footer_start - max(ends)) % 8
    ):
        raise ValueError("its last batch does not end where its footer says")
    for end in ends - starts:
        if (
            end < footer_start
            and file.read(end, 4) == CONTINUATION
            and Header(file, end).kind == _BATCH_KIND
        ):
            raise ValueError("its footer leaves out a batch")

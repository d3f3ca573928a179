"""Where the batches of an Arrow IPC file or stream lie, and how large they are once decompressed.

pyarrow tells neither without reading a batch, so this reads the few flatbuffer fields that do.
Field numbers are those of Arrow's File.fbs and Message.fbs.
"""

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 1, 2, 3
_DICTIONARY_KIND, _BATCH_KIND = 2, 3
_DICTIONARY_DATA = 1
_BATCH_ROWS, _BATCH_BUFFERS, _BATCH_COMPRESSION = 0, 2, 3


class Message(NamedTuple):
    offset: int
    stored_bytes: int
    rows: int
    is_dictionary: bool
    decompressed_bytes: int  # 0 unless it is compressed.


class _Table:
    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._at = reference + self._unpack("<I", reference)
        self._slots = self._at - self._unpack("<i", self._at)

    def _unpack(self, layout: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(layout, self._data, at)[0])

    def position(self, field: int) -> int:
        """0 if the field is absent."""
        slot = 4 + 2 * field
        is_listed = slot < self._unpack("<H", self._slots)
        offset = self._unpack("<H", self._slots + slot) if is_listed else 0
        return self._at + offset if offset else 0

    def number(self, field: int, layout: str) -> int:
        return self._unpack(layout, at) if (at := self.position(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.position(field))

    def structs(self, field: int, layout: str) -> Iterator[tuple[Any, ...]]:
        if not (at := self.position(field)):
            return iter(())
        at += self._unpack("<I", at)
        size = self._unpack("<I", at) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self._data[at + 4 : at + 4 + size])


def list_messages(descriptor: int, is_stream: bool) -> list[Message]:
    """The dictionaries and batches, in the order they are read. ValueError if they are damaged."""
    size = os.fstat(descriptor).st_size
    try:
        return list((_stream_messages if is_stream else _file_messages)(descriptor, size))
    except struct.error:
        raise ValueError("its Arrow metadata is damaged") from None


def _read(descriptor: int, offset: int, length: int, file_size: int) -> bytes:
    if offset < 0 or length < 0 or offset + length > file_size:
        raise ValueError("it is cut short, or its Arrow metadata is damaged")
    return os.pread(descriptor, length, offset)


def _file_messages(descriptor: int, size: int) -> Iterator[Message]:
    footer_end = size - len(FILE_MAGIC) - 4
    (length,) = struct.unpack("<i", _read(descriptor, footer_end, 4, size))
    footer = _Table(_read(descriptor, footer_end - length, length, size))
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, _, _ in footer.structs(field, "<qi4xq"):
            if (message := _message(descriptor, offset, size)[0]) is None:
                raise ValueError("its footer lists a batch that is not there")
            yield message


def _stream_messages(descriptor: int, size: int) -> Iterator[Message]:
    offset: int | None = 0
    while offset is not None and offset < size:
        message, offset = _message(descriptor, offset, size)
        if message:
            yield message


def _message(descriptor: int, offset: int, size: int) -> tuple[Message | None, int | None]:
    """The message, if it holds data, and the next one's offset, unless it ends the stream."""
    at = offset + 4 * (_read(descriptor, offset, 4, size) == CONTINUATION)
    (length,) = struct.unpack("<i", _read(descriptor, at, 4, size))
    if length == 0:
        return None, None
    message, body = _Table(_read(descriptor, at + 4, length, size)), at + 4 + length
    end = body + message.number(_MESSAGE_BODY_LENGTH, "<q")
    if not body <= end <= size:
        raise ValueError("it is cut short")
    if (kind := message.number(_MESSAGE_KIND, "<B")) not in (_DICTIONARY_KIND, _BATCH_KIND):
        return None, end

    batch = message.table(_MESSAGE_HEADER)
    batch = batch.table(_DICTIONARY_DATA) if kind == _DICTIONARY_KIND else batch
    decompressed_bytes = 0
    for start, length in (
        batch.structs(_BATCH_BUFFERS, "<qq") if batch.position(_BATCH_COMPRESSION) else ()
    ):
        if length:  # Each buffer starts with its own size, or -1 if it is stored as it is.
            (stated,) = struct.unpack("<q", _read(descriptor, body + start, 8, size))
            decompressed_bytes += max(stated, length)
    if (rows := batch.number(_BATCH_ROWS, "<q")) < 0:
        raise ValueError("a batch has a negative number of rows")
    return Message(offset, end - offset, rows, kind == _DICTIONARY_KIND, decompressed_bytes), end

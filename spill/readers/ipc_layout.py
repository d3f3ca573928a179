"""Where the batches of an Arrow IPC file or stream lie, and how large they are once decompressed.

pyarrow tells neither without reading a batch, so this reads the few flatbuffer fields that do.
Field numbers are those of Arrow's File.fbs and Message.fbs.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from spill.flatbuffers import Table
from spill.readers.files import OpenFile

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

    @property
    def decoded_bytes(self) -> int:
        return self.decompressed_bytes or self.stored_bytes


def list_messages(file: OpenFile, is_stream: bool) -> list[Message]:
    """The dictionaries and batches, in the order they are read. ValueError if they are damaged."""
    try:
        return list((_stream_messages if is_stream else _file_messages)(file))
    except struct.error:
        raise ValueError("its Arrow metadata is damaged") from None


def _file_messages(file: OpenFile) -> Iterator[Message]:
    footer_end = file.size - len(FILE_MAGIC) - 4
    (length,) = struct.unpack("<i", file.read(footer_end, 4))
    footer = Table(file.read(footer_end - length, length))
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, _, _ in footer.structs(field, "<qi4xq"):
            if (message := _message(file, offset)[0]) is None:
                raise ValueError("its footer lists a batch that is not there")
            yield message


def _stream_messages(file: OpenFile) -> Iterator[Message]:
    offset: int | None = 0
    while offset is not None and offset < file.size:
        message, offset = _message(file, offset)
        if message:
            yield message


def _message(file: OpenFile, offset: int) -> tuple[Message | None, int | None]:
    """The message, if it holds data, and the next one's offset, unless it ends the stream."""
    at = offset + 4 * (file.read(offset, 4) == CONTINUATION)
    (length,) = struct.unpack("<i", file.read(at, 4))
    if length == 0:
        return None, None
    message, body = Table(file.read(at + 4, length)), at + 4 + length
    end = body + message.number(_MESSAGE_BODY_LENGTH, "<q")
    if not body <= end <= file.size:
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
            (stated,) = struct.unpack("<q", file.read(body + start, 8))
            decompressed_bytes += max(stated, length)
    if (rows := batch.number(_BATCH_ROWS, "<q")) < 0:
        raise ValueError("a batch has a negative number of rows")
    return Message(offset, end - offset, rows, kind == _DICTIONARY_KIND, decompressed_bytes), end

"""The UTF-8 text in a file or a pipe, which may be compressed or in another encoding."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any, Protocol

import pyarrow as pa
import zstandard
from zlib_ng import gzip_ng, zlib_ng

from spill.errors import InputError
from spill.io.files import InputFile, OpenFile

GZIP, ZSTD = "gzip", "zstd"
SUFFIXES = {GZIP: ".gz", ZSTD: ".zst"}
_SNIFFED_BYTES = 18  # The longest header that a zstd frame has.
_ZSTD_MAGIC, _SKIPPABLE_MAGIC = b"\x28\xb5\x2f\xfd", b"\x2a\x4d\x18"
_UNREAD_CODECS = {b"BZh91AY": "bzip2", b"\xfd7zXZ\0": "xz", b"PK\3\4": "zip", b"\4\x22M\x18": "lz4"}
_USUAL_WINDOW_BYTES, _BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 8 << 20, 1 << 17, 2 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Pipe:
    """A stream that gives its bytes once. Those that are sampled are kept, to be read again."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._kept = bytearray()
        self._is_spent = False

    def __str__(self) -> str:
        return self._name

    def open(self, is_sample: bool) -> io.RawIOBase:
        if self._is_spent:
            raise InputError(f"{self._name!r} can be read only once: save it in a file")
        self._is_spent = not is_sample
        return _PipeReader(self._file, self._kept, is_sample)


class _PipeReader(io.RawIOBase):
    def __init__(self, file: IO[bytes], kept: bytearray, keeps: bool) -> None:
        self._file, self._kept, self._keeps, self._position = file, kept, keeps, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = bytes(self._kept[self._position : self._position + len(buffer)])
        if not data:
            data = self._file.read(len(buffer))
            if self._keeps:
                self._kept += data
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _FileReader(io.RawIOBase):
    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := min(len(buffer), self._file.size - self._position):
            buffer[:size] = self._file.read(self._position, size)
            self._position += size
        return size

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._file.close()
        super().close()


Origin = InputFile | Pipe


class Text:
    """An open origin."""

    def __init__(
        self, raw: "io.BufferedReader[io.RawIOBase]", encoding: str | None, buffer_bytes: int
    ) -> None:
        self._raw = raw
        start = raw.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES]
        self.codec = codec_of(start)
        self.held_bytes = 2 * buffer_bytes + (_window_bytes(start) if self.codec == ZSTD else 0)
        stream: Any = raw
        if self.codec == GZIP:
            stream = gzip_ng.GzipFile(fileobj=raw)  # type: ignore[no-untyped-call]
        elif self.codec == ZSTD:
            stream = pa.CompressedInputStream(raw, ZSTD)
        if encoding is not None:
            stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
        self._stream: Readable = stream

    def read(self, size: int) -> bytes:
        """Fewer than `size` only at the end."""
        try:
            return self._stream.read(size)
        except (EOFError, zlib_ng.error) as error:  # type: ignore[misc]
            raise ValueError(f"it is cut short or damaged ({error})") from None

    @property
    def stored_bytes(self) -> int:
        """How much of a file has been read, or 0 for a pipe."""
        raw = self._raw.raw
        return raw.tell() if isinstance(raw, _FileReader) else 0


@contextlib.contextmanager
def open_text(origin: Origin, encoding: str | None, is_sample: bool = False) -> Iterator[Text]:
    if isinstance(origin, Pipe):
        raw, size = origin.open(is_sample), _BUFFER_BYTES
    else:
        raw = _FileReader(origin.open())
        size = _REMOTE_BUFFER_BYTES if origin.is_remote and not is_sample else _BUFFER_BYTES
    with io.BufferedReader(raw, size) as buffered:
        yield Text(buffered, encoding, size)


def codec_of(start: bytes) -> str | None:
    if start.startswith(b"\x1f\x8b"):
        return GZIP
    if start.startswith(_ZSTD_MAGIC) or start[1:].startswith(_SKIPPABLE_MAGIC):
        return ZSTD
    return None


def unread_codec(start: bytes) -> str | None:
    """The compression, if it is one that is known and is not read."""
    start = b"BZh9" + start[4:] if start.startswith(b"BZh") else start  # Whatever its level.
    return next((name for magic, name in _UNREAD_CODECS.items() if start.startswith(magic)), None)


def _window_bytes(start: bytes) -> int:
    """What zstd keeps of the text that it has given."""
    try:
        parameters = zstandard.get_frame_parameters(start)
    except zstandard.ZstdError:
        return _USUAL_WINDOW_BYTES
    return parameters.window_size or _USUAL_WINDOW_BYTES

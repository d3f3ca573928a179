"""The codecs. Each writes a standard frame that states its own uncompressed size."""

import threading
from collections.abc import Sequence
from typing import ClassVar

import lz4.frame
import zstandard

_SMALL_PIECE_BYTES = 1024


class DecompressionError(ValueError):
    """Compressed bytes are damaged."""


class Codec:
    """Stores bytes as they are. Subclasses compress them."""

    name: ClassVar[str] = "none"
    tag: ClassVar[bytes] = b"NONE"
    # No frame of the format expands by more, so a larger stated size is a lie.
    _largest_ratio: ClassVar[int] = 1
    _failures: ClassVar[tuple[type[Exception], ...]] = ()

    def compress(self, pieces: Sequence[memoryview]) -> list[memoryview]:
        """One frame, in pieces, for the concatenation of `pieces`."""
        return list(pieces)

    def stated_size(self, frame: memoryview) -> int:
        """What the frame will decompress to. Check this before calling `decompress`."""
        try:
            size = self._stated_size(frame)
        except self._failures as error:
            raise DecompressionError(f"a {self.name} header is damaged: {error}") from None
        if not 0 <= size <= len(frame) * self._largest_ratio:
            raise DecompressionError(f"{len(frame)} bytes of {self.name} cannot hold {size}")
        return size

    def decompress(self, frame: memoryview) -> memoryview:
        """Allocates no more than the stated size, and fails unless the frame has just that much."""
        size = self.stated_size(frame)
        try:
            data = memoryview(self._decompress(frame, size))
        except self._failures as error:
            raise DecompressionError(f"{self.name} data is damaged: {error}") from None
        if len(data) != size:
            raise DecompressionError(f"{self.name} data states {size} bytes but has {len(data)}")
        return data

    def _stated_size(self, frame: memoryview) -> int:
        return len(frame)

    def _decompress(self, frame: memoryview, size: int) -> bytes | memoryview:
        return frame


class Lz4(Codec):
    name, tag = "lz4", b"LZ4_"
    _largest_ratio, _failures = 255, (RuntimeError,)

    def compress(self, pieces: Sequence[memoryview]) -> list[memoryview]:
        context = lz4.frame.create_compression_context()
        frame = [lz4.frame.compress_begin(context, sum(map(len, pieces)), auto_flush=True)]
        frame += [lz4.frame.compress_chunk(context, piece) for piece in _coalesced(pieces)]
        frame.append(lz4.frame.compress_flush(context))
        return [memoryview(piece) for piece in frame]

    def _stated_size(self, frame: memoryview) -> int:
        return int(lz4.frame.get_frame_info(frame)["content_size"])

    def _decompress(self, frame: memoryview, size: int) -> bytes:
        context = lz4.frame.create_decompression_context()
        data, used, is_complete = lz4.frame.decompress_chunk(context, frame, max_length=size + 1)
        if not is_complete or used != len(frame):
            raise RuntimeError("the frame does not end where it should")
        return bytes(data)


class Zstd(Codec):
    name, tag = "zstd", b"ZSTD"
    _largest_ratio, _failures = 1 << 15, (zstandard.ZstdError,)

    class _Contexts(threading.local):
        """Costly to make, and not safe to share."""

        def __init__(self) -> None:
            self.compressor = zstandard.ZstdCompressor(level=1)
            self.decompressor = zstandard.ZstdDecompressor()

    _contexts = _Contexts()

    def compress(self, pieces: Sequence[memoryview]) -> list[memoryview]:
        stream = self._contexts.compressor.compressobj(size=sum(map(len, pieces)))
        frame = []
        for piece in _coalesced(pieces):
            # Ending a block with each buffer gives each kind of data its own entropy tables.
            frame += [stream.compress(piece), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
        return [memoryview(piece) for piece in (*frame, stream.flush())]

    def _stated_size(self, frame: memoryview) -> int:
        return zstandard.frame_content_size(frame)

    def _decompress(self, frame: memoryview, size: int) -> bytes:
        return self._contexts.decompressor.decompress(frame, allow_extra_data=False)


class Snappy(Codec):
    """cramjam is imported on first use: it is a large library, and no default needs it."""

    name, tag = "snappy", b"SNAP"
    _largest_ratio, _failures = 22, (Exception,)

    def compress(self, pieces: Sequence[memoryview]) -> list[memoryview]:
        import cramjam

        return [memoryview(cramjam.snappy.compress_raw(b"".join(pieces)))]

    def _stated_size(self, frame: memoryview) -> int:
        import cramjam

        return int(cramjam.snappy.decompress_raw_len(frame))

    def _decompress(self, frame: memoryview, size: int) -> memoryview:
        import cramjam

        return memoryview(cramjam.snappy.decompress_raw(frame))


def _coalesced(pieces: Sequence[memoryview]) -> list[memoryview | bytes]:
    """Joins each stretch of small pieces, which would compress poorly one by one."""
    joined: list[memoryview | bytes] = []
    small: list[memoryview] = []
    for piece in pieces:
        if len(piece) < _SMALL_PIECE_BYTES:
            small.append(piece)
        else:
            joined += [b"".join(small), piece]
            small = []
    return [piece for piece in (*joined, b"".join(small)) if len(piece)]


NONE = Codec()
CODECS = {codec.name: codec for codec in (NONE, Lz4(), Zstd(), Snappy())}


def codec_named(name: str) -> Codec:
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}; the codecs are {', '.join(CODECS)}")
    return CODECS[name]

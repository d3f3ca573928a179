"""The uncompressed bytes of a page, without holding them all."""

import functools
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from zlib_ng import zlib_ng

from spill.formats.parquet import snappy
from spill.formats.parquet.pages import Page
from spill.formats.parquet.trailer import Readable
from spill_kernels.raw import POOL

STREAMED_CODECS = "UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI"
_FIRST_PIECE_BYTES, _LAST_PIECE_BYTES = 1 << 12, 1 << 20


def page_pieces(
    file: Readable, page: Page, codec: str, admit: Callable[[int], None]
) -> Iterator[bytes]:
    """Small pieces first. Where a page has to be decompressed whole, `admit` is told its cost.

    It is always called first with 0, to mind the heap: a stream's aligned buffers may leave holes
    that the next one cannot use.
    """
    admit(0)
    raw_bytes = page.stored_bytes if codec == "UNCOMPRESSED" else page.raw_bytes
    yield from stored_pieces(file, page.offset, raw_bytes)
    offset, stored_bytes = page.offset + raw_bytes, page.stored_bytes - raw_bytes
    size, done = page.uncompressed_bytes - raw_bytes, 0
    for piece in _streamed(file, offset, stored_bytes, codec) if size > 0 else ():
        if (done := done + len(piece)) > size:
            raise ValueError("a page is larger than its header says")
        yield piece
    if done < size and codec in ("SNAPPY", "LZ4"):
        admit(stored_bytes + size)
        decoder = pa.Codec("snappy" if codec == "SNAPPY" else "lz4_raw")
        whole = decoder.decompress(file.read(offset, stored_bytes), size, memory_pool=POOL)
        for start in range(done, size, _LAST_PIECE_BYTES):
            yield whole[start : start + _LAST_PIECE_BYTES].to_pybytes()
    elif done != size:
        raise ValueError("a page is not the size that its header says")


def stored_pieces(file: Readable, offset: int, size: int) -> Iterator[bytes]:
    stop, sizes = offset + size, _piece_sizes()
    while offset < stop:
        yield (piece := file.read(offset, min(next(sizes), stop - offset)))
        offset += len(piece)


def verify_checksum(page: Page, stored: Iterable[bytes]) -> None:
    if page.crc is not None and checksum_of(stored) != page.crc % 2**32:
        raise ValueError("a page fails its checksum")


def checksum_of(stored: Iterable[bytes]) -> int:
    return functools.reduce(lambda crc, piece: zlib_ng.crc32(piece, crc), stored, 0)


def _piece_sizes() -> Iterator[int]:
    size = _FIRST_PIECE_BYTES
    while True:
        yield size
        size = min(4 * size, _LAST_PIECE_BYTES)


def _streamed(file: Readable, offset: int, stored_bytes: int, codec: str) -> Iterator[bytes]:
    if codec == "SNAPPY":
        yield from snappy.decode_in_pieces(lambda at, n: file.read(offset + at, n), stored_bytes)
    elif codec in STREAMED_CODECS and stored_bytes:
        stream = pa.CompressedInputStream(file.native.get_stream(offset, stored_bytes), codec)
        sizes = _piece_sizes()
        while piece := stream.read(next(sizes)):
            yield piece


class PageStream:
    """Raises ValueError if the page ends before what is asked of it."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._buffered = pieces, memoryview(b"")
        self.position = 0

    def peek(self, least_bytes: int) -> memoryview:
        """The next bytes: all that are at hand, and at least this many."""
        while len(self._buffered) < least_bytes:
            self._buffered = memoryview(b"".join([self._buffered, self._next_piece()]))
        return self._buffered

    def skip(self, size: int) -> None:
        if size < 0:
            raise ValueError("a page's levels run past their end")
        self.position += size
        while size > len(self._buffered):
            size -= len(self._buffered)
            self._buffered = memoryview(self._next_piece())
        self._buffered = self._buffered[size:]

    def number(self, width: int) -> int:
        number = int.from_bytes(self.peek(width)[:width], "little")
        self.skip(width)
        return number

    def _next_piece(self) -> bytes:
        if (piece := next(self._pieces, None)) is None:
            raise ValueError("a page ends too soon")
        return piece

"""A whole page, as its levels and the bytes of its values."""

from dataclasses import dataclass
from typing import Self

import lz4.block
import pyarrow as pa

from spill.formats.parquet import snappy
from spill.formats.parquet.contents import STREAMED_CODECS, verify_checksum
from spill.formats.parquet.pages import Page
from spill.formats.parquet.trailer import Readable
from spill.formats.varints import read_number
from spill_kernels.raw import POOL

CODECS = *STREAMED_CODECS, "LZ4"
_LENGTH_BYTES, _MAX_SNAPPY_HEAD_BYTES = 4, 10
_NOTHING = pa.py_buffer(b"")


@dataclass
class PageBytes:
    """Those that lie in the file just as they are need not be read until they are wanted."""

    file: Readable | None
    offset: int | None
    """In the file, unless they are compressed there."""
    size: int
    data: pa.Buffer | None = None
    read_bytes: int = 0

    @classmethod
    def of(cls, data: pa.Buffer) -> Self:
        return cls(None, None, data.size, data)

    @classmethod
    def stored(cls, file: Readable, page: Page) -> Self:
        return cls(file, page.offset, page.stored_bytes)

    def cut(self, size: int) -> pa.Buffer:
        """The first bytes, which it then no longer has."""
        if size > self.size:
            raise ValueError("a page's levels run past their end")
        if self.data is None:
            first = self._read(size)
        else:
            first, self.data = self.data[:size], self.data[size:]
        self.offset, self.size = self.offset and self.offset + size, self.size - size
        return first

    def whole(self) -> pa.Buffer:
        if self.data is None:
            self.data = self._read(self.size)
        return self.data

    def _read(self, size: int) -> pa.Buffer:
        assert self.file is not None
        assert self.offset is not None
        self.read_bytes += size
        return pa.py_buffer(self.file.read(self.offset, size)) if size else _NOTHING


def may_be_stored_as_is(page: Page, codec: str) -> bool:
    """Going by its header alone."""
    if codec == "UNCOMPRESSED" or page.raw_bytes == page.stored_bytes:
        return True
    extra_bytes = page.stored_bytes - page.uncompressed_bytes
    return codec == "SNAPPY" and 0 < extra_bytes <= _MAX_SNAPPY_HEAD_BYTES


def open_page(
    rest: PageBytes, page: Page, codec: str, highest_levels: tuple[int, int] = (0, 0)
) -> tuple[list[pa.Buffer], PageBytes]:
    """Its repetitions and definitions, still encoded, and the rest. Damage raises ValueError."""
    if page.crc is not None:
        verify_checksum(page, [rest.whole()])
    levels = list(map(rest.cut, page.level_bytes or ()))
    if codec != "UNCOMPRESSED" and page.raw_bytes != page.stored_bytes:
        if (size := page.uncompressed_bytes - page.raw_bytes) < 0:
            raise ValueError("a page's levels run past their end")
        head = bytes(rest.cut(rest.size - size)) if may_be_stored_as_is(page, codec) else b""
        if not (head and snappy.is_one_literal(head, size)):
            stored = pa.py_buffer(head + rest.whole()) if head else rest.whole()
            rest.offset, rest.size, rest.data = None, size, _decompressed(stored, codec, size)
    if page.level_bytes is None:
        for highest in highest_levels:
            length = int.from_bytes(rest.cut(_LENGTH_BYTES), "little") if highest else 0
            levels.append(rest.cut(length))
    return levels, rest


def _decompressed(stored: pa.Buffer, codec: str, size: int) -> pa.Buffer:
    """Arrow would leave the rest of too large a buffer as it found it."""
    if not size:
        return _NOTHING
    if codec == "LZ4":
        try:
            data = pa.py_buffer(lz4.block.decompress(stored, size))
        except lz4.block.LZ4BlockError:
            raise ValueError("a page's LZ4 data is damaged") from None
    elif codec == "SNAPPY" and read_number(bytes(stored[:5]) + b"\0", 0)[0] != size:
        data = _NOTHING
    else:
        data = pa.Codec(codec).decompress(stored, size, memory_pool=POOL)
    if data.size != size:
        raise ValueError("a page is not the size that its header says")
    return data

"""Pages as they go into a file: compressed, behind a header with their checksum."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from spill.formats.parquet import pages, snappy
from spill.formats.parquet.contents import checksum_of
from spill_kernels.raw import POOL
from spill_rowformat.errors import SizeLimitError

_LENGTH = struct.Struct("<I")
_SAMPLE_SHARE, _LEAST_SAMPLE_BYTES = 16, 4096
# A smaller gain is not worth losing rows that can be read where they lie.
_USEFUL_RATIO = 0.99


class WrittenPage(NamedTuple):
    buffers: list[bytes | pa.Buffer]
    stored_bytes: int
    uncompressed_bytes: int
    """Both with its header."""
    encoding: int


def check_page_size(nbytes: int) -> None:
    if nbytes >= 2**31 - 2**28:
        raise SizeLimitError("one row is too large for a Parquet page: write .arrow instead")


def joined_levels(kinds: Iterable[pa.Buffer]) -> bytes:
    return b"".join(part for each in kinds for part in (_LENGTH.pack(each.size), each))


class PageWriter:
    """For one column chunk."""

    def __init__(self, codec: pa.Codec | None) -> None:
        self._codec, self._is_incompressible = codec, False

    def data_page(self, levels: bytes, count: int, encoding: int, values: pa.Buffer) -> WrittenPage:
        stored = self._stored(levels, values)
        sizes = len(levels) + values.size, sum(map(len, stored))
        header = pages.data_header(count, encoding, sizes, checksum_of(stored))
        return WrittenPage(
            [header, *stored], len(header) + sizes[1], len(header) + sizes[0], encoding
        )

    def dictionary_page(self, entries: pa.Buffer, count: int) -> WrittenPage:
        sizes = entries.size, len(stored := self.compressed(entries))
        header = pages.dictionary_header(count, sizes, checksum_of([stored]))
        return WrittenPage(
            [header, stored], len(header) + sizes[1], len(header) + sizes[0], pages.PLAIN
        )

    def compressed(self, data: bytes | pa.Buffer) -> pa.Buffer:
        return self._codec.compress(data, memory_pool=POOL) if self._codec else data

    def _stored(self, levels: bytes, values: pa.Buffer) -> list[bytes | pa.Buffer]:
        """With Snappy, what does not shrink is one literal: not copied now, nor decoded later."""
        if self._codec is None:
            return [levels, values]
        if self._codec.name != "snappy":
            return [self.compressed(b"".join([levels, values]))]
        start = snappy.block_header(size := len(levels) + values.size)
        if (block := self._compressed_if_worthwhile(values)) is None:
            return [start + snappy.literal_tag(size) + levels, values]
        return [start + snappy.literal_tag(len(levels)) + levels, snappy.elements_of(block)]

    def _compressed_if_worthwhile(self, data: pa.Buffer) -> pa.Buffer | None:
        """After a page that does not shrink, as one of floats seldom does, a sample goes first."""
        sample = data.slice(data.size // 2, data.size // _SAMPLE_SHARE)
        is_telling = self._is_incompressible and sample.size >= _LEAST_SAMPLE_BYTES
        if is_telling and self.compressed(sample).size >= _USEFUL_RATIO * sample.size:
            return None
        self._is_incompressible = (
            stored := self.compressed(data)
        ).size >= _USEFUL_RATIO * data.size
        return None if self._is_incompressible else stored

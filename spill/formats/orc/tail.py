"""The end of an ORC file, for what pyarrow does not tell: each stripe's rows and statistics."""

import collections
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import lz4.block
import pyarrow as pa

from spill.formats.varints import read_number
from spill.io.files import OpenFile

Message: TypeAlias = collections.defaultdict[int, list[Any]]
"""The values of each field: integers for varints, and otherwise bytes."""

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FOOTER_BYTES, _CODEC, _BLOCK_BYTES, _STATISTICS_BYTES = 1, 2, 3, 5
_STRIPES, _TYPES, _ROWS = 3, 4, 6
_INDEX_BYTES, _DATA_BYTES, _STRIPE_ROWS = 2, 3, 5
_CODECS = "none", "zlib", "snappy", "lzo", "lz4", "zstd"
_MAX_BLOCK_BYTES, _DEFAULT_BLOCK_BYTES = 1 << 23, 1 << 18
_MAX_TAIL_BYTES = 1 << 28


class Stripe(NamedTuple):
    rows: int
    stored_bytes: int
    statistics: bytes
    """Empty if the file has none."""


class Footer:
    """Raises ValueError or LookupError at damage."""

    def __init__(self, file: OpenFile) -> None:
        (length,) = file.read(file.size - 1, 1)
        script = parse(file.read(end := file.size - 1 - length, length))
        self.codec = _CODECS[number(script, _CODEC)]
        self.block_bytes = min(
            number(script, _BLOCK_BYTES) or _DEFAULT_BLOCK_BYTES, _MAX_BLOCK_BYTES
        )
        sizes = number(script, _FOOTER_BYTES), number(script, _STATISTICS_BYTES)
        footer = parse(self._inflated(file.read(end - sizes[0], sizes[0])))
        statistics = parse(self._inflated(file.read(end - sum(sizes), sizes[1])))[1]
        stripes = list(map(parse, footer[_STRIPES]))
        if len(statistics) != len(stripes):
            statistics = [b""] * len(stripes)
        self.stripes = [
            Stripe(number(s, _STRIPE_ROWS), number(s, _INDEX_BYTES) + number(s, _DATA_BYTES), own)
            for s, own in zip(stripes, statistics, strict=True)
        ]
        if not sum(stripe.rows for stripe in self.stripes) == number(footer, _ROWS) < 2**62:
            raise ValueError("its footer and its stripes differ on the number of rows")
        self.type_count = len(footer[_TYPES])

    def _inflated(self, data: bytes) -> bytes:
        if self.codec == "none":
            return data
        whole, at = bytearray(), 0
        while at < len(data):
            header = int.from_bytes(data[at : at + 3], "little")
            chunk = data[at + 3 : (at := at + 3 + (header >> 1))]
            whole += chunk if header & 1 else self._decompressed(chunk)
            if len(whole) > _MAX_TAIL_BYTES:
                raise ValueError("its footer is too large")
        return bytes(whole)

    def _decompressed(self, chunk: bytes) -> bytes:
        try:
            match self.codec:
                case "zlib":
                    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(chunk, self.block_bytes)
                case "lz4":
                    return bytes(lz4.block.decompress(chunk, self.block_bytes))
                case "snappy":
                    size = min(read_number(chunk, 0)[0], self.block_bytes)
                    return bytes(pa.Codec("snappy").decompress(chunk, size))
                case "zstd":
                    stream = pa.CompressedInputStream(pa.BufferReader(chunk), "zstd")
                    return bytes(stream.read(self.block_bytes))
        except (zlib.error, lz4.block.LZ4BlockError) as error:
            raise ValueError(f"its footer is damaged: {error}") from None
        raise ValueError(f"its codec, {self.codec.upper()}, is not supported")


def parse(data: bytes) -> Message:
    """One level of a protocol buffer."""
    message: Message = collections.defaultdict(list)
    for field, value in _fields(data):
        message[field].append(value)
    return message


def number(message: Message, field: int) -> int:
    value = message[field][-1] if message[field] else 0
    if not isinstance(value, int):
        raise ValueError("its footer is damaged")
    return value


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    if not isinstance(data, bytes):
        raise ValueError("its footer is damaged")
    at = 0
    while at < len(data):
        key, at = read_number(data, at)
        if key & 7 in (_VARINT, _DELIMITED):
            size, at = read_number(data, at)
        else:
            size = {_FIXED_64: 8, _FIXED_32: 4}[key & 7]
        yield key >> 3, size if key & 7 == _VARINT else data[at : (at := at + size)]
    if at > len(data):
        raise ValueError("its footer is cut short")

"""The raw block: one batch, with its schema out of band. Numbers are little-endian.

u64 length of all that follows | u64 columns | 4-byte codec tag | the body, in that codec
"""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from spill.blocks.body import read_body, write_body
from spill.blocks.plain_reader import plain_reader
from spill.blocks.plain_writer import plain_writer
from spill_compression import CODECS, NONE, Codec, Compressor, DecompressionError
from spill_kernels.raw import POOL
from spill_rowformat.errors import CorruptDataError, SizeLimitError
from spill_rowformat.plain import PlainSchema, plain_schema
from spill_rowformat.rows import default_max_bytes, schema_ordered_like

HEADER = struct.Struct("<QQ4s")
_LENGTH_BYTES, _WORTH_ALIGNING_BYTES = 8, 1 << 17
_CODECS_BY_TAG = {codec.tag: codec for codec in CODECS.values()}


def encode_block(batch: pa.RecordBatch, *, codec: str = "none") -> pa.Buffer:
    """Encode a batch as one raw block, a bytes-like. Blocks may be concatenated into a stream.

    `codec` is "none", "lz4", "zstd" or "snappy", or "auto" to compress only if that saves time.
    A large body that its codec does not shrink is stored as it is.
    """
    if not isinstance(batch, pa.RecordBatch):
        raise TypeError(f"expected a pyarrow RecordBatch, not {type(batch).__name__}")
    columns, schema = batch.num_columns, plain_schema(batch.schema)
    if not schema.is_plain:
        return _joined(framed(columns, *Compressor(codec).compress(write_body(batch, schema))))
    if codec != NONE.name:
        pieces = plain_writer(schema).pieces(batch)
        return _joined(framed(columns, *Compressor(codec).compress(pieces)))
    block, _ = plain_writer(schema).write(batch, HEADER.size)
    HEADER.pack_into(block, 0, len(block) - _LENGTH_BYTES, columns, NONE.tag)
    return pa.py_buffer(block)


def decode_block(
    block: Any,
    schema: pa.Schema,
    *,
    like: pa.RecordBatch | pa.Table | None = None,
    max_bytes: int | None = None,
    validate: bool = True,
) -> pa.RecordBatch:
    """Decode exactly one block from any bytes-like object, with the options of `decode_rows`.

    The batch points into an uncompressed block wherever alignment allows, so leave it unchanged.
    """
    return read_block(_as_bytes(block), schema_ordered_like(schema, like), max_bytes, validate)


def decode_blocks(
    stream: Any,
    schema: pa.Schema,
    *,
    like: pa.RecordBatch | pa.Table | None = None,
    max_bytes: int | None = None,
    validate: bool = True,
) -> Iterator[pa.RecordBatch]:
    """Decode concatenated blocks from any bytes-like object, such as a mapped file."""
    data, plain = _as_bytes(stream), schema_ordered_like(schema, like)
    while len(data):
        size = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        yield read_block(data[:size], plain, max_bytes, validate)
        data = data[size:]


def framed(column_count: int, codec: Codec, body: list[memoryview]) -> list[memoryview]:
    length = HEADER.size - _LENGTH_BYTES + sum(map(len, body))
    return [memoryview(HEADER.pack(length, column_count, codec.tag)), *body]


def read_header(block: memoryview) -> tuple[int, Codec]:
    """The number of columns and the codec of a whole block."""
    if len(block) < HEADER.size:
        raise CorruptDataError(f"a block has {len(block)} bytes, too few for its header")
    length, column_count, tag = HEADER.unpack_from(block)
    if _LENGTH_BYTES + length != len(block):
        raise CorruptDataError(
            f"a block states {_LENGTH_BYTES + length} bytes but has {len(block)}"
        )
    return column_count, codec_tagged(tag)


def codec_tagged(tag: bytes) -> Codec:
    if tag not in _CODECS_BY_TAG:
        raise CorruptDataError(f"a block has the unknown codec tag {tag!r}")
    return _CODECS_BY_TAG[tag]


def read_block(
    block: memoryview, schema: PlainSchema, max_bytes: int | None, validate: bool
) -> pa.RecordBatch:
    column_count, codec = read_header(block)
    if column_count != len(schema.converters):
        raise CorruptDataError(
            f"a block has {column_count} columns, its schema {len(schema.converters)}"
        )
    max_bytes = default_max_bytes(len(block)) if max_bytes is None else max_bytes
    body = block[HEADER.size :]
    try:
        if (size := len(body) if codec is NONE else codec.stated_size(body)) > max_bytes:
            raise SizeLimitError(f"a block holds {size:,} bytes, over the limit of {max_bytes:,}")
        body = body if codec is NONE else codec.decompress(body)
    except DecompressionError as error:
        raise CorruptDataError(f"a block is damaged: {error}") from None
    batch = plain_reader(schema).read(body, validate) if schema.is_plain else None
    return read_body(body, schema, max_bytes, validate) if batch is None else batch


def _joined(pieces: list[memoryview]) -> pa.Buffer:
    """Placed so that the largest piece is aligned, which spares a reader in place its copy."""
    if sum(sizes := list(map(len, pieces))) < _WORTH_ALIGNING_BYTES:
        return pa.py_buffer(b"".join(pieces))
    start = at = -sum(sizes[: sizes.index(max(sizes))]) % 8
    buffer = pa.allocate_buffer(start + sum(sizes), POOL)
    target = memoryview(buffer).cast("B")
    for piece in pieces:
        target[at : at + len(piece)] = piece
        at += len(piece)
    return buffer.slice(start)


def _as_bytes(data: Any) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")

import io
import struct
import weakref

import cramjam
import numpy as np
import pyarrow as pa
import pytest

import spill
from benchmarks import workloads
from spill.blocks.block import framed
from spill.blocks.body import write_body
from spill.blocks.plain_reader import plain_reader
from spill_compression import Compressor
from spill_rowformat.parts import batches_of
from spill_rowformat.plain import plain_schema
from support.guard_page import guarded
from support.public_files import each_public_file, read_public
from support.random_data import seeded_batch
from support.values import assert_same, rows_of, value_type

CODECS = {"none": b"NONE", "lz4": b"LZ4_", "zstd": b"ZSTD", "snappy": b"SNAP"}
each_codec = pytest.mark.parametrize("codec", CODECS)


def read_array(stream, data_type, length):
    """The proposal's recursive body, read with no knowledge of any layout."""

    def number():
        return int.from_bytes(stream.read(4), "little")

    while isinstance(data_type, pa.BaseExtensionType) or pa.types.is_dictionary(data_type):
        data_type = getattr(data_type, "storage_type", None) or data_type.value_type
    null_count, validity = number(), stream.read(number())
    buffers = [pa.py_buffer(stream.read(number())) for _ in range(number())]
    children = [read_array(stream, data_type.field(i).type, number()) for i in range(number())]
    validity = pa.py_buffer(validity) if validity else None
    return pa.Array.from_buffers(
        data_type, length, [validity, *buffers], null_count, children=children
    )


def has_wrappers_inside(data_type):
    inner = [data_type.field(i).type for i in range(data_type.num_fields)]
    return any(value_type(each) != each or has_wrappers_inside(each) for each in inner)


@pytest.mark.parametrize("seed", range(300))
def test_random_schemas(seed):
    batch = seeded_batch(seed)
    block = spill.encode_block(batch, codec=list(CODECS)[seed % 4])
    assert_same(spill.decode_block(guarded(block), batch.schema), batch)


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_the_kernels_make_and_take_the_same_bytes_as_the_general_code(codec):
    tried = 0
    for seed in range(150):
        whole = seeded_batch(seed)
        batch = plain_schema(whole.schema).to_plain(whole)[seed % 11 :]
        schema, block = plain_schema(batch.schema), spill.encode_block(batch, codec=codec)
        pieces = write_body(batch, schema)
        expected = framed(batch.num_columns, *Compressor(codec).compress(pieces))
        assert bytes(block) == b"".join(expected)
        body = memoryview(guarded(b"".join(pieces))).cast("B")
        assert_same(plain_reader(schema).read(body, validate=True), batch)
        tried += len(batch) > 0
    assert tried > 50


def test_a_decoded_batch_keeps_its_block_alive_and_then_lets_it_go():
    batch = pa.record_batch({"x": range(1000)})
    block = np.frombuffer(spill.encode_block(batch), np.uint8).copy()
    alive, column = weakref.ref(block), spill.decode_block(block, batch.schema)["x"]
    del block
    assert (alive() is not None, column.equals(batch["x"])) == (True, True)
    del column
    assert alive() is None


@pytest.mark.parametrize("seed", range(100))
def test_an_independent_reader_agrees(seed):
    batch = seeded_batch(seed)
    batch = batch.select(
        [
            f.name
            for f in batch.schema
            if not any(map(has_wrappers_inside, (f.type, value_type(f.type))))
        ]
    )
    stream = io.BytesIO(block := spill.encode_block(batch))
    assert struct.unpack("<QQ4sI", stream.read(24)) == (
        len(block) - 8,
        batch.num_columns,
        b"NONE",
        len(batch),
    )
    columns = [read_array(stream, data_type, len(batch)) for data_type in batch.schema.types]
    assert stream.read() == b""
    assert not columns or rows_of(pa.record_batch(columns, batch.schema.names)) == rows_of(batch)


@each_codec
def test_bodies_are_standard_frames(codec):
    batch = next(workloads.batches("nested", 0))[:500]
    block, body = spill.encode_block(batch, codec=codec), spill.encode_block(batch)[20:]
    assert block[16:20] == CODECS[codec]
    if codec in ("lz4", "zstd"):
        assert getattr(cramjam, codec).decompress(block[20:]).read() == body
    elif codec == "snappy":
        assert pa.decompress(block[20:], len(body), "snappy").to_pybytes() == body


@each_codec
@each_public_file
def test_public_files(path, codec):
    for batch in batches_of(read_public(path)):
        assert_same(spill.decode_block(spill.encode_block(batch, codec=codec), batch.schema), batch)


def test_blocks_concatenate_into_a_stream():
    batch = next(workloads.batches("nested", 0))
    parts = [batch[10:20], batch[:0], batch[500:900], batch[3:4]]
    stream = b"".join(
        spill.encode_block(part, codec=codec) for part, codec in zip(parts, CODECS, strict=True)
    )
    assert list(spill.decode_blocks(stream, batch.schema)) == parts
    with pytest.raises(spill.CorruptDataError):
        list(spill.decode_blocks(stream[:-1], batch.schema))


def test_a_slice_takes_only_its_own_bytes():
    texts = [f"a string too long for a view {n}" for n in range(1000)]
    views = pa.array([[text] for text in texts], pa.list_view(pa.string_view()))
    batch = pa.record_batch({"list": [[text] for text in texts], "views": views})
    assert len(spill.encode_block(batch[500:501])) < 300


def test_aligned_buffers_are_not_copied_and_others_are_aligned():
    batch = pa.record_batch(
        {"a": np.arange(3), "bytes": np.arange(3, dtype=np.int8), "b": np.arange(3)}
    )
    block = guarded(bytes(spill.encode_block(batch)).ljust(4096))[: len(spill.encode_block(batch))]
    addresses = [
        column.buffers()[1].address for column in spill.decode_block(block, batch.schema).columns
    ]
    assert [0 <= address - block.address < block.size for address in addresses] == [
        True,
        True,
        False,
    ]
    assert addresses[2] % 8 == 0


def test_zero_columns_keep_their_rows():
    batch = pa.record_batch({"x": [1, 2, 3]}).select([])
    assert spill.decode_block(spill.encode_block(batch), batch.schema).num_rows == 3


def test_an_ordered_dictionary_takes_its_order_from_like():
    batch = pa.record_batch(
        {"x": pa.DictionaryArray.from_arrays([2, 0], ["s", "m", "l"], ordered=True)}
    )
    assert spill.decode_block(spill.encode_block(batch), batch.schema, like=batch).equals(batch)


@each_codec
def test_every_truncation_and_extension_is_noticed(codec):
    batch = next(workloads.batches("nested", 0))[:1]
    block = bytes(spill.encode_block(batch, codec=codec))
    for body in [block[8:size] for size in range(8, len(block))] + [block[8:] + b"\0"]:
        with pytest.raises(spill.CorruptDataError):
            spill.decode_block(guarded(struct.pack("<Q", len(body)) + body), batch.schema)


def test_an_empty_array_with_a_negative_offset():
    batch = pa.record_batch({"x": pa.array([], pa.string())})
    block = bytes(spill.encode_block(batch))
    with pytest.raises(spill.CorruptDataError):
        spill.decode_block(block[:40] + b"\xff" * 4 + block[44:], batch.schema)


def test_runs_inside_a_dictionary_count_at_their_full_size():
    runs = pa.RunEndEncodedArray.from_arrays([10**6], ["x" * 10_000])
    schema = pa.schema({"x": pa.dictionary(pa.int32(), runs.type)})
    with pytest.raises(spill.SizeLimitError):
        spill.decode_block(spill.encode_block(pa.record_batch({"x": runs})), schema)


def test_a_wrong_schema_is_noticed():
    block = spill.encode_block(pa.record_batch({"x": pa.array([1, 2], pa.int8())}))
    for fields in [{"x": pa.string()}, {"x": pa.int64()}, {"x": pa.int8(), "y": pa.int8()}]:
        with pytest.raises(spill.CorruptDataError):
            spill.decode_block(block, pa.schema(fields))


def test_a_narrower_type_does_not_misread_a_block():
    block = spill.encode_block(pa.record_batch({"x": [1, 2]}))
    with pytest.raises(spill.CorruptDataError):
        spill.decode_block(block, pa.schema({"x": pa.int32()}))


@pytest.mark.parametrize("codec", ["lz4", "zstd", "snappy"])
def test_a_large_body_is_refused_before_it_is_decompressed(codec):
    batch = pa.record_batch({"zeros": np.zeros(100_000)})
    with pytest.raises(spill.SizeLimitError):
        spill.decode_block(spill.encode_block(batch, codec=codec), batch.schema, max_bytes=500_000)

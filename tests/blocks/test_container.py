import numpy as np
import pyarrow as pa
import pytest
import xxhash

import spill
from spill.blocks.checksums import range_checksums
from spill.blocks.container import ContainerReader, ContainerWriter
from spill_compression import Compressor

EAGER = pa.record_batch({"id": np.arange(20), "name": list("abcdefghij" * 2)})
LAZY = pa.record_batch({"lazy": spill.encode_rows(EAGER)})


class Memory(bytearray):
    size = property(len)

    def append(self, buffers):
        self.extend(b"".join(buffers))


def written(codec="none"):
    writer, file = ContainerWriter([EAGER.schema, LAZY.schema], range_bytes=256), Memory()
    container = writer.start(file)
    for rows in (slice(0, 15), slice(15, 20)):
        container.append(writer.encode([EAGER[rows], LAZY[rows]], Compressor(codec)))
    container.finish({"note": b"attached"})
    return bytes(file)


def segment_of(reader, data, number):
    pairs = zip(reader.entries(number), reader.schemas, strict=True)
    stored = [(memoryview(data)[e.offset :][: reader.stored_bytes(e)], e, s) for e, s in pairs]
    return [reader.check_block(*each, validate=True) for each in stored]


def read_all(data):
    reader = ContainerReader(
        lambda at, size: memoryview(data)[at : at + size], len(data), "the file"
    )
    segments = [segment_of(reader, data, number) for number in range(len(reader.segment_rows))]
    tables = [pa.Table.from_batches(stream) for stream in zip(*segments, strict=True)]
    return tables, reader.sections["note"]


@pytest.mark.parametrize("codec", ["none", "lz4", "zstd", "snappy"])
def test_round_trip(codec):
    assert read_all(written(codec)) == ([pa.table(EAGER), pa.table(LAZY)], b"attached")


def test_a_flipped_bit_anywhere_is_noticed():
    data = written()
    for at in range(len(data)):
        with pytest.raises(spill.CorruptDataError):
            read_all(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])


def test_any_truncation_is_noticed():
    data = written()
    for size in range(len(data)):
        with pytest.raises(spill.CorruptDataError):
            read_all(data[:size])


def test_a_newer_version_is_refused_by_name():
    with pytest.raises(spill.CorruptDataError, match="format version 2"):
        read_all(written().replace(b"\r\n\1", b"\r\n\2", 1))


@pytest.mark.parametrize("range_bytes", [256, 768, 1024, 1280, 2048, 65536])
def test_range_checksums_are_the_librarys(range_bytes):
    data = np.random.default_rng(0).bytes(200_000)
    pieces = [memoryview(data)[a:b] for a, b in [(0, 3), (3, 3), (3, 150_001), (150_001, None)]]
    expected = [
        xxhash.xxh3_64_intdigest(data[at : at + range_bytes])
        for at in range(0, len(data), range_bytes)
    ]
    assert np.frombuffer(range_checksums(pieces, range_bytes), "<u8").tolist() == expected

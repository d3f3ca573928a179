import itertools
import random

import lz4.frame
import pytest
import zstandard

from spill_compression import CODECS, Compressor, DecompressionError

NOISE = memoryview(random.Random(0).randbytes(1 << 20))
TEXT = memoryview(b" ".join(b"%d" % random.Random(n).randrange(50) for n in range(100_000)))
each_real_codec = pytest.mark.parametrize(
    "codec", [CODECS[name] for name in ("lz4", "zstd", "snappy")]
)


def frame_of(codec, pieces):
    return memoryview(b"".join(codec.compress(pieces)))


def compressor_with_speeds(seconds_per_trial, write_seconds_per_byte):
    compressor = Compressor("auto", itertools.count(step=seconds_per_trial).__next__)
    compressor.record_write(10**9, 10**9 * write_seconds_per_byte)
    return compressor


@pytest.mark.parametrize("codec", CODECS.values())
@pytest.mark.parametrize("pieces", [[], [TEXT[:1]], [TEXT[:5], NOISE, TEXT[:0], TEXT, TEXT[:7]]])
def test_pieces_come_back_joined(codec, pieces):
    frame = frame_of(codec, pieces)
    assert codec.stated_size(frame) == sum(map(len, pieces))
    assert codec.decompress(frame) == b"".join(pieces)


@each_real_codec
def test_the_most_compressible_data_is_not_taken_for_a_lie(codec):
    zeros = bytes(1 << 25)
    assert codec.decompress(frame_of(codec, [memoryview(zeros)])) == zeros


@each_real_codec
def test_truncated_and_extended_frames(codec):
    frame = frame_of(codec, [TEXT[:300]])
    for damaged in [*(frame[:size] for size in range(len(frame))), memoryview(bytes(frame) + b"x")]:
        with pytest.raises(DecompressionError):
            codec.decompress(damaged)


@pytest.mark.parametrize("stated", [10, 10**12])
def test_a_frame_that_misstates_its_size(stated):
    def begin(size):
        return lz4.frame.compress_begin(lz4.frame.create_compression_context(), size)

    blocks = frame_of(CODECS["lz4"], [TEXT])[len(begin(len(TEXT))) :]
    with pytest.raises(DecompressionError):
        CODECS["lz4"].decompress(memoryview(begin(stated) + blocks))


def test_frames_that_state_no_size_are_refused():
    with pytest.raises(DecompressionError):
        CODECS["zstd"].decompress(
            memoryview(zstandard.ZstdCompressor(write_content_size=False).compress(TEXT))
        )
    with pytest.raises(DecompressionError):
        CODECS["lz4"].decompress(memoryview(lz4.frame.compress(TEXT, store_size=False)))


@pytest.mark.parametrize("name", ["auto", "lz4", "zstd", "snappy"])
def test_what_does_not_shrink_is_stored_raw(name):
    compressor = Compressor(name)
    compressor.record_write(10**9, 10**4)
    assert compressor.compress([NOISE]) == (CODECS["none"], [NOISE])


def test_auto_weighs_the_codec_against_the_disk():
    assert compressor_with_speeds(1e-3, 1e-10).compress([TEXT])[0].name == "none"
    assert compressor_with_speeds(1e-3, 1e-6).compress([TEXT])[0].name == "zstd"


def test_auto_notices_when_the_data_changes():
    compressor = compressor_with_speeds(1e-3, 1e-6)
    assert compressor.compress([NOISE])[0].name == "none"
    assert [compressor.compress([TEXT])[0].name for _ in range(130)][-1] == "zstd"
    assert compressor.compress([NOISE])[0].name == "none"

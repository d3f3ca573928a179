"""Parquet whose pages, or whose rows, are nothing like a batch in size."""

import random

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet import cursor as parquet
from spill.formats.parquet import snappy
from spill.formats.parquet.metadata import Footer
from spill.formats.parquet.profile import ChunkPages, Profiler
from spill.io.files import InputFile
from support.plans import collect, workload
from support.public_files import each_public_file, read_public
from support.values import assert_same

RNG = np.random.default_rng(0)


@pytest.fixture
def decoded_sizes(monkeypatch):
    """Of the batches that pyarrow decodes, before anything cuts them."""
    sizes, planned = [], parquet.GroupCursor._planned_batches

    def watched(*arguments):
        for batch in planned(*arguments):
            sizes.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(parquet.GroupCursor, "_planned_batches", watched)
    return sizes


def lists_of(lengths, items):
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), items(sum(lengths)))


def jumping_tables():
    short = [f"{i % 50}" if i % 9 else None for i in range(30_000)]
    lengths = [1] * 30_000 + [100_000] * 40 + [0] * 5000
    return {
        "strings": pa.array(short + [f"{i}" + "x" * 200_000 for i in range(60)] + short),
        "repeats": pa.array(short + ["y" * 200_000] * 60 + short),
        "lists": lists_of(lengths, lambda count: np.zeros(count, np.int32)),
        "lists of strings": pa.array([["a", None]] * 20_000 + [["z" * 50_000] * 4] * 60),
    }


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("lists", None),
        ("lists of strings", None),
        ("lists of strings", "PLAIN"),
        ("repeats", None),
        ("repeats", "DELTA_BYTE_ARRAY"),
        ("strings", "PLAIN"),
        ("strings", "DELTA_LENGTH_BYTE_ARRAY"),
    ],
)
def test_rows_whose_width_jumps(name, encoding, version, tmp_path, manager, decoded_sizes):
    table = pa.table({"x": jumping_tables()[name]})
    leaf = "x.list.element" if name.startswith("lists") else "x"
    options = {"use_dictionary": False, "column_encoding": {leaf: encoding}} if encoding else {}
    codec = random.Random(f"{name}{encoding}{version}").choice(["snappy", "zstd", "lz4", "none"])
    path = tmp_path / "t.parquet"
    pq.write_table(table, path, data_page_version=version, compression=codec, **options)
    assert collect(spill.scan(path), manager("64MB")).equals(table)
    assert max(decoded_sizes) < 2.5e6 < 12e6 < sum(decoded_sizes)


def test_null_vectors_take_room_that_the_file_does_not(tmp_path, manager, decoded_sizes):
    table = pa.table({"v": pa.nulls(10_000, pa.list_(pa.float32(), 768))})
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert collect(spill.scan(path), manager("64MB")).equals(table)
    assert max(decoded_sizes) < 2e6


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli", "none"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.sampled(3)
def test_pages_larger_than_the_limit(codec, version, tmp_path, manager):
    vectors = lists_of([500] * 12_000, lambda count: np.arange(count) % 1009)
    table = pa.table({"id": np.arange(12_000), "v": vectors, "w": np.arange(12_000)})
    options = {"data_page_size": 10**9, "use_dictionary": False, "write_page_checksum": True}
    level = {"compression_level": 1} if codec in ("gzip", "brotli") else {}
    path = tmp_path / "t.parquet"
    pq.write_table(table, path, compression=codec, data_page_version=version, **options, **level)
    memory = manager("40MB")
    assert collect(spill.scan(path), memory).equals(table)
    assert memory.report().spilled_bytes > 48e6
    some = pc.field("w").isin([5, 11_000])
    assert collect(spill.scan(path).filter(some), memory).equals(table.filter(some))

    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(spill.InputError, match=r"t\.parquet"):
        collect(spill.scan(path), memory)


@pytest.mark.parametrize("writer", ["duckdb", "duckdb-v2", "polars"])
@pytest.mark.parametrize("name", ["embeddings", "nested"])
@pytest.mark.sampled(2)
def test_other_writers_large_groups(name, writer, tmp_path, manager):
    source, path = workload(name, 48), tmp_path / "t.parquet"
    if writer == "polars":
        polars.from_arrow(source).write_parquet(path, row_group_size=10**6, data_page_size=10**8)
    else:
        version = "V2" if writer.endswith("v2") else "V1"
        duckdb.sql(f"COPY source TO '{path}' (ROW_GROUP_SIZE 1000000, PARQUET_VERSION {version})")
    assert collect(spill.scan(path), manager("60MB")).equals(pq.read_table(path))


def test_many_columns_are_read_a_few_at_a_time(tmp_path, manager):
    table = pa.table({f"c{i}": RNG.random(100_000) for i in range(60)})
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert collect(spill.scan(path), memory := manager("50MB")).equals(table)
    assert 0 < memory.report().spilled_bytes < 1.05 * table.nbytes
    some = pc.field("c7") < 0.001
    assert collect(spill.scan(path).filter(some), memory).equals(table.filter(some))


def test_a_page_that_cannot_fit_is_refused_before_any_work(tmp_path):
    with pq.ParquetWriter(path := tmp_path / "t.parquet", pa.schema({"text": pa.string()})) as file:
        file.write_table(pa.table({"text": ["small"] * 1000}))
        file.write_table(pa.table({"text": [f"{i}" + "x" * 10**6 for i in range(80)]}))
    progress = []
    with pytest.raises(spill.MemoryLimitError, match=r"'text' has a page of 80.*MB would do"):
        collect(spill.scan(path), "100MB", progress=progress.append)
    assert progress == []


@each_public_file
def test_public_files_a_column_at_a_time_and_inflated(path, monkeypatch):
    if path.suffix == ".parquet":
        monkeypatch.setattr(parquet, "column_sets_of", each_column_inflated)
        assert_same(collect(spill.scan(path)), read_public(path))


def each_column_inflated(columns, cap_bytes, joining_bytes):
    can_inflate = all(chunk.codec != "LZ4" for column in columns for chunk in column.chunks)
    return [parquet.ColumnSet([column], 10**6, can_inflate) for column in columns]


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_profile_counts_rows_and_strings_exactly(encoding, version, tmp_path):
    rng = random.Random(0)
    words = [None, *("ab" * rng.randrange(4000) for _ in range(40))]
    rows = [rng.choices(words, k=rng.randrange(1, 6)) for _ in range(3000)]
    options = {"use_dictionary": False, "column_encoding": encoding} if encoding else {}
    path = tmp_path / "t.parquet"
    pq.write_table(
        pa.table({"x": rows}), path, data_page_version=version, max_rows_per_page=700, **options
    )
    with InputFile.at(path).open() as file:
        (chunk,) = ChunkPages.read(file, Footer(file), 0, [0])
        profile = Profiler(file, chunk, 1, (admitted := []).append, False).profile()
    assert admitted == [0] * len(chunk.pages)  # The heap is minded at each, and none is held whole.
    totals = np.cumsum([0, *(sum(8 + len(word or "") for word in row) for row in rows)])
    assert np.array_equal(profile.rows, np.arange(3001))
    assert np.array_equal(profile.decoded_bytes, totals)


@pytest.mark.parametrize("seed", range(20))
def test_snappy_in_pieces_is_snappy(seed):
    rng = random.Random(seed)
    parts = [rng.randbytes(rng.choice([1, 9, 300, 70_000])) for _ in range(12)]
    data = b"".join(rng.choice(parts) * rng.choice([1, 1, 4]) for _ in range(rng.randrange(80)))
    stored = bytearray(pa.compress(data, "snappy", asbytes=True))

    def decoded():
        return b"".join(snappy.decode_in_pieces(lambda at, n: bytes(stored[at:][:n]), len(stored)))

    assert decoded() == data
    for _ in range(5):
        stored[rng.randrange(len(stored))] = rng.randrange(256)
        assert len(decoded()) <= 22 * len(stored)

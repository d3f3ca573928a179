"""What we write to help readers: indexes, checksums, sorting columns and row groups."""

import functools
import random

import duckdb
import fastparquet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet.thrift import read_struct
from support.plans import collect, workload
from support.random_data import random_batch, random_schema
from support.values import rows_of


@functools.cache
def mixed_table(count=120_000):
    rng, ids = np.random.default_rng(1), np.arange(count)
    words = pa.array([f"word {n}" for n in range(count)])
    return pa.table(
        {
            "id": ids - 1000,
            "big": pa.array(ids.astype(np.uint64) * (2**64 // count)),
            "score": pa.array(ids / 7 - 50, mask=ids % 11 == 0),
            "few": words.take(rng.integers(0, 20, count) + ids // 9000),
            "many": words.take(ids // 3),
            "coded": words.take(rng.integers(0, 9, count)).dictionary_encode(),
            "price": pa.array(ids - 5000).cast(pa.decimal128(25, 2)),
            "flag": ids % 3 == 0,
            "sparse": pa.array(ids, mask=ids < count - 500),
            "tokens": pa.ListArray.from_arrays(
                np.arange(count + 1) * 2, rng.integers(0, 300, 2 * count)
            ),
        }
    )


def group_rows(path):
    metadata = pq.read_metadata(path)
    return [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]


@pytest.mark.parametrize("size", [900, 50_000, 10**9])
@pytest.mark.parametrize("compression", ["snappy", "zstd", "lz4", "none"])
@pytest.mark.sampled(11)
def test_groups_of_an_asked_size(compression, size, tmp_path):
    table, path = mixed_table(), tmp_path / "t.parquet"
    options = {"row_group_size": size, "compression": compression, "sync": False}
    stats = spill.scan(table).write(path, memory="32MB", **options)
    whole, rest = divmod(len(table), size)
    assert group_rows(path) == [size] * whole + [rest]
    assert stats.spilled_bytes or size == 900
    plain = table.set_column(5, "coded", table["coded"].cast(pa.string()))
    for found in pq.read_table(path, page_checksum_verification=True), collect(spill.scan(path)):
        assert found.cast(plain.schema).equals(plain)
    assert duckdb.sql(f"FROM '{path}'").to_arrow_table().cast(plain.schema).equals(plain)
    assert pl.read_parquet(path).to_arrow().cast(plain.schema).equals(plain)
    with path.open("rb") as file:
        assert fastparquet.ParquetFile(file).to_pandas(["few"])["few"].tolist() == (
            table["few"].to_pylist()
        )
    last, rows = pq.read_metadata(path).row_group(whole), plain[whole * size :]
    for place, name in enumerate(table.column_names[:-1]):
        statistics = last.column(place).statistics
        assert statistics.null_count == rows[name].null_count
        assert {"min": statistics.min, "max": statistics.max} == pc.min_max(rows[name]).as_py()


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(25)
def test_groups_of_any_type_from_many_pieces(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "t.parquet"
    schema = random_schema(rng, 3, depth=2)
    table = pa.Table.from_batches([random_batch(rng, schema, 200) for _ in range(3)] * 10)
    try:
        spill.scan(table).write(plain := tmp_path / "plain.parquet", sync=False)
        expected = rows_of(pq.read_table(plain))
    except (spill.UnsupportedTypeError, pa.ArrowException, OSError):
        return
    with spill.MemoryManager("2MB") as memory:
        spill.scan(table).write(path, memory=memory, row_group_size=2500, sync=False)
    assert group_rows(path) == [2500, 2500, 1000]
    assert rows_of(pq.read_table(path)) == expected
    with spill.open_reader(path) as reader:
        reader.set_read_schema(selection=(rows := sorted(rng.sample(range(6000), 30))))
        assert rows_of(pa.Table.from_batches(reader)) == [expected[row] for row in rows]


def test_groups_are_counted_within_each_partition(tmp_path):
    plan = spill.scan(pa.table({"id": range(30_000)}))
    stats = plan.write(tmp_path / "out", partition_by="id", partitions=3, row_group_size=4000)
    assert [group_rows(path)[:-1] for path in stats.files] == [[4000, 4000]] * 3
    assert sorted(pq.read_table(tmp_path / "out")["id"].to_pylist()) == list(range(30_000))


def test_a_file_keeps_its_size_rather_than_its_groups_theirs(tmp_path):
    table = mixed_table().drop_columns("coded")
    stats = spill.scan(table).write(tmp_path / "out", max_file_size="600KB", row_group_size=10**6)
    assert max(path.stat().st_size for path in (tmp_path / "out").iterdir()) <= 600_000
    assert pq.read_table(list(stats.files)).equals(table)


@pytest.mark.parametrize("size", [None, 50_000])
@pytest.mark.parametrize(
    "condition",
    [
        "id = 77777",
        "id < -990 OR id > 118990",
        "big > 18446000000000000000",
        "score BETWEEN 9000 AND 9001",
        "many = 'word 12345'",
        "price < -4995",
        "sparse IS NOT NULL",
        "few >= 'word 32' AND few < 'word 33'",
    ],
)
def test_other_readers_filter_by_our_statistics(condition, size, tmp_path_factory):
    table, path = mixed_table(), tmp_path_factory.getbasetemp() / f"filtered-{size}.parquet"
    if not path.exists():
        spill.scan(table).write(path, memory="40MB", row_group_size=size, sync=False)
    query = f"SELECT id FROM {{}} WHERE {condition}"
    expected = duckdb.connect().register("t", table).sql(query.format("t")).fetchnumpy()["id"]
    assert len(expected)
    dataset = duckdb.connect().register("t", pa.dataset.dataset(path))  # pyarrow gets the filter.
    for found in (
        duckdb.sql(query.format(f"'{path}'")).fetchnumpy()["id"],
        dataset.sql(query.format("t")).fetchnumpy()["id"],
        pl.scan_parquet(path).filter(pl.sql_expr(condition)).collect()["id"],
        collect(spill.scan(path).filter(condition))["id"],
    ):
        assert np.array_equal(np.sort(found), expected)


@pytest.mark.parametrize("size", [None, 70_000])
def test_the_page_index_tells_the_truth(size, tmp_path):
    table, path = mixed_table(), tmp_path / "t.parquet"
    spill.scan(table).write(path, memory="100MB", row_group_size=size, sync=False)
    data, start = path.read_bytes(), 0
    footer, _ = read_struct(data[-8 - int.from_bytes(data[-8:-4], "little") :])
    for group in footer[4][1]:
        for name, chunk in zip(table.column_names, group[1][1], strict=True):
            pages = read_struct(data, chunk[4])[0][1][1]
            for page in pages:
                header, end = read_struct(data, page[1])
                assert (end + header[3] - page[1], 4 in header) == (page[2], True)
            if name in ("id", "score"):
                index, dtype = read_struct(data, chunk[6])[0], "<i8" if name == "id" else "<f8"
                firsts = [page[3] for page in pages]
                for place, (a, b) in enumerate(zip(firsts, [*firsts[1:], group[3]], strict=True)):
                    rows = table[name][start + a : start + b]
                    ends = [np.frombuffer(index[n][1][place], dtype)[0] for n in (2, 3)]
                    assert ends == list(pc.min_max(rows).as_py().values())
                    assert index[5][1][place] == rows.null_count
        start += group[3]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda p: p.sort("b", ("a", "descending")), [(3, False), (0, True)]),
        (lambda p: p.sort("b", "a").select("s", "b").limit(9), [(2, False)]),
        (lambda p: p.sort("a", "s", "b"), [(0, False)]),
        (lambda p: p.sort("a").shuffle(seed=1), []),
        (lambda p: p, []),
    ],
)
def test_sorting_columns(step, expected, tmp_path):
    table = pa.table({"a": [2, None, 1], "s": [{"x": 1, "y": 2}] * 3, "b": ["z", "y", None]})
    step(spill.scan(table)).write(path := tmp_path / "t.parquet")
    found = pq.read_metadata(path).row_group(0).sorting_columns
    assert list(found) == [pq.SortingColumn(*each, nulls_first=False) for each in expected]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_a_higher_level_compresses_more(suffix, tmp_path):
    plan, sizes = spill.scan(table := workload("text", 1)), []
    for level in 1, 12:
        path = tmp_path / f"{level}{suffix}"
        sizes.append(plan.write(path, compression="zstd", compression_level=level).output_bytes)
        assert collect(spill.scan(path)).equals(table)
    assert sizes[1] < 0.97 * sizes[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.parquet", {"compression_level": 3}, "'snappy' has no levels"),
        ("t.parquet", {"compression": "gzip", "compression_level": 10}, "go from 1 to 9"),
        (
            "t.spill",
            {"compression": "zstd", "compression_level": 3},
            "only Parquet, Arrow and text",
        ),
        ("t.arrow", {"row_group_size": 3}, "only a Parquet output"),
        ("t.parquet", {"row_group_size": 0}, "at least 1"),
    ],
)
def test_options_that_cannot_be_kept_are_refused(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        spill.scan(pa.table({"a": [1]})).write(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_group_of_many_pieces_and_columns_keeps_their_metadata_on_disk(tmp_path):
    table = pa.table({f"c{n}": np.arange(8000.0) for n in range(20)})
    with spill.MemoryManager("1.5MB") as memory:
        spill.scan(table).write(path := tmp_path / "t.parquet", memory=memory, row_group_size=8000)
    assert group_rows(path) == [8000]
    assert pq.read_table(path).equals(table)

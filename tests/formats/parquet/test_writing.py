import random
import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet.writer import COMPRESSIONS, ParquetEncoder
from support.plans import workload
from support.random_data import random_batch, random_schema
from support.values import assert_same, rows_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.parquet"


def storable_table(rng):
    """A random table that pyarrow can write and read back, with lists at the top of each column."""
    while True:
        types = random_schema(rng, 2, depth=rng.randint(0, 2)).types
        wrap = rng.choice([pa.list_, pa.large_list, lambda t: pa.map_(pa.string(), t), lambda t: t])
        schema = pa.schema({f"c{i}": wrap(t) for i, t in enumerate(types)})
        if ">[0]" in str(schema.types):
            continue
        table = pa.Table.from_batches([random_batch(rng, schema, 25) for _ in range(2)])
        fresh = pa.table(spill.decode_rows(spill.encode_rows(table), schema))
        try:
            pq.write_table(fresh, sink := pa.BufferOutputStream())
            return table, pq.read_table(pa.BufferReader(sink.getvalue()))
        except (pa.ArrowException, OSError):
            continue


@pytest.mark.parametrize("seed", range(200))
def test_random_tables_read_back_as_pyarrows_own_files_do(seed, path):
    table, expected = storable_table(random.Random(seed))
    spill.scan(table).write(path, compression=COMPRESSIONS[seed % 6], memory="256MB")
    assert_same(pq.read_table(path), expected)


@pytest.mark.parametrize("compression", ["snappy", "none", "zstd"])
@pytest.mark.parametrize("name", ["embeddings", "nested", "flat"])
def test_other_engines_read_our_row_groups(name, compression, path, manager):
    table = workload(name, 16)
    spill.scan(table).write(path, memory=manager("64MB"), compression=compression)
    assert pq.read_metadata(path).num_row_groups > 2
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema).equals(table)
    assert pl.read_parquet(path).equals(pl.DataFrame(table))


@pytest.mark.parametrize(
    "data_type", [pa.int8(), pa.uint16(), pa.int32(), pa.float64(), pa.string()]
)
def test_long_lists_across_pages_and_out_of_the_dictionary(data_type, path):
    rng = np.random.default_rng(0)
    numbers = np.concatenate(
        [rng.integers(0, 9, 600_000), rng.integers(0, 10**6, 600_000), [7] * 99_999]
    )
    items = pa.array(numbers, mask=np.arange(len(numbers)) % 100_003 < 30).cast(
        data_type, safe=False
    )
    offsets = np.unique([0, *rng.integers(0, 900_000, 5000), len(items)])
    table = pa.table({"lists": pa.ListArray.from_arrays(offsets, items)})
    spill.scan(table).write(path, memory="1GB")
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema).equals(table)


def test_required_fields(path):
    items = pa.struct(
        [
            pa.field("x", pa.int32(), False),
            pa.field("y", pa.list_(pa.field("element", pa.string(), False))),
        ]
    )
    schema = pa.schema([pa.field("c", pa.list_(pa.field("element", items, False)), False)])
    table = pa.table(
        {"c": [[{"x": 1, "y": ["a"]}, {"x": 2, "y": None}], [], [{"x": 3, "y": []}]]}, schema
    )
    spill.scan(table).write(path)
    assert pq.read_table(path).equals(table)
    with pytest.raises(ValueError, match="has a null"):
        spill.scan(pa.table({"c": [None]}, schema)).write(path, overwrite=True)


def test_flat_columns_have_statistics_and_the_size_is_near_pyarrows(path, tmp_path):
    table = workload("nested", 24)
    stats = spill.scan(table).write(path, memory="2GB")
    pq.write_table(table, tmp_path / "default.parquet")
    assert stats.output_bytes < 1.1 * (tmp_path / "default.parquet").stat().st_size
    statistics = pq.read_metadata(path).row_group(0).column(0).statistics
    assert (statistics.min, statistics.max) == (0, statistics.num_values - 1)


@pytest.mark.parametrize("distinct", [1, 300, 10**9])
@pytest.mark.parametrize(
    "data_type", ["int8", "uint16", "int32", "uint32", "int64", "uint64", "string", "string_view"]
)
def test_statistics_are_pyarrows_across_batches_and_pages(data_type, distinct, path, tmp_path):
    rng, rows = np.random.default_rng(distinct), 300_000
    numbers = rng.integers(0, distinct, rows) * 0x2545F4914F6CDD1D
    numbers[: rows // 2] = numbers[0]  # It leaves its dictionary midway.
    column = pa.array(numbers, mask=rng.random(rows) < 0.1).cast(data_type, safe=False)
    spill.scan(pa.table({"x": column}).to_reader(7001)).write(path, memory="1GB", threads=1)
    file = pq.ParquetFile(path)
    assert file.read()["x"].combine_chunks() == column
    for group in range(file.num_row_groups):
        pq.write_table(file.read_row_group(group), model := tmp_path / "model.parquet")
        expected = pq.read_metadata(model).row_group(0).column(0).statistics
        assert file.metadata.row_group(group).column(0).statistics.to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        ([b"a\0", b"a", b"a\0\0"], (b"a", b"a\0\0")),
        ([b"\xff", b"", b"0123456789"], (b"", b"\xff")),
        ([b"a", b"m" * 5000, b"z"], (b"a", b"z")),
        ([b"a", b"z" * 5000], (None, None)),
        ([None], (None, None)),
    ],
)
def test_the_bounds_of_bytes(values, bounds, path):
    spill.scan(pa.table({"x": pa.array(values, pa.binary())})).write(path)
    statistics = pq.read_metadata(path).row_group(0).column(0).statistics
    assert (statistics.min, statistics.max) == bounds


@pytest.mark.parametrize(
    "data_type",
    [
        pa.decimal32(9, 2),
        pa.decimal64(9, 2),
        pa.decimal64(18, 2),
        pa.decimal128(9, 2),
        pa.decimal128(18, 2),
        pa.decimal256(18, 2),
        pa.decimal128(38, 2),
    ],
)
@pytest.mark.parametrize("has_lists", [False, True])
def test_decimals_keep_their_values_and_bounds(has_lists, data_type, path):
    most = Decimal(f"{'9' * (data_type.precision - 2)}.99")
    values = [Decimal("0.01"), most, None, most.copy_negate(), Decimal("-0.01")]
    table = pa.table({"x": pa.array(values, data_type)})
    if has_lists:
        table = table.append_column("tags", pa.array([values] * 5, pa.list_(data_type)))
    spill.scan(table).write(path)
    assert pq.read_table(path).to_pydict() == table.to_pydict()
    assert pq.read_schema(path).field("x").type == data_type
    assert duckdb.sql(f"SELECT x FROM '{path}' WHERE x < -1").fetchall() == [(values[3],)]
    statistics = pq.read_metadata(path).row_group(0).column(0).statistics
    assert (statistics.min, statistics.max, statistics.null_count) == (values[3], most, 1)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
def test_an_ordered_dictionary_keeps_its_order(suffix, tmp_path, manager):
    indices = np.random.default_rng(0).integers(0, 3, 300_000, np.int8)
    sizes = pa.DictionaryArray.from_arrays(
        indices, ["small", "medium", "large", "unused"], ordered=True
    )
    table, path = pa.table({"size": sizes}), tmp_path / f"out{suffix}"
    with pytest.warns(UserWarning, match="compared by value.*join a table of each value's rank"):
        plan = spill.scan(table).sort("size")
    plan.write(path, memory=manager("4MB"))
    read = {".parquet": pq.read_table, ".arrow": pa.ipc.open_file, ".arrows": pa.ipc.open_stream}[
        suffix
    ](path)
    result = read if suffix == ".parquet" else read.read_all()
    assert all(chunk.dictionary.equals(sizes.dictionary) for chunk in result["size"].chunks)
    assert rows_of(result) == sorted(rows_of(table))


def test_more_values_than_one_narrow_dictionary_holds(path):
    narrow = pa.dictionary(pa.int8(), pa.string())
    chunks = [
        pa.array(map(str, range(n, n + 100))).dictionary_encode().cast(narrow)
        for n in (0, 100, 200)
    ]
    table = pa.table({"word": pa.chunked_array(chunks), "tags": [[n] for n in range(300)]})
    spill.scan(table).sort("tags").write(path)
    assert pq.read_schema(path).field("word").type == narrow
    groups = map(pq.ParquetFile(path).read_row_group, range(pq.read_metadata(path).num_row_groups))
    assert rows_of(pa.concat_tables(groups)) == rows_of(table)


@pytest.mark.parametrize(
    "data_type", [pa.month_day_nano_interval(), pa.binary(0), pa.list_(pa.int8(), 0)]
)
def test_a_type_that_parquet_lacks_is_named(data_type, path):
    with pytest.raises(spill.UnsupportedTypeError, match="'odd'"):
        spill.scan(pa.table({"odd": pa.nulls(1, data_type)})).write(path)


def test_only_columns_that_repeat_keep_their_dictionaries(path, manager):
    unique = np.random.default_rng(0).permutation(400_000)
    table = pa.table({"unique": unique, "repeating": unique % 100})
    spill.scan(table).write(path, memory=manager("6MB"), threads=1)
    metadata = pq.read_metadata(path)
    first, second = metadata.row_group(0), metadata.row_group(1)
    assert 8 * first.num_rows < 400_000  # So few that the dictionary never overflows.
    assert [second.column(n).has_dictionary_page for n in range(2)] == [False, True]
    assert pq.read_table(path).equals(table)


@pytest.mark.parametrize("data_type", ["int32", "int64", "string"])
def test_pyarrows_dictionary_tables_fit_the_memory_set_aside(data_type, path):
    script = f"""
import numpy as np, pyarrow as pa, spill
from spill_kernels.raw import POOL
values = pa.array(np.arange(400_000)).cast({data_type!r}, memory_pool=POOL)
spill.scan(pa.table([values], ["x"])).write({str(path)!r}, memory="1GB", threads=1)
print(pa.default_memory_pool().backend_name, pa.default_memory_pool().max_memory())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    backend, peak_bytes = run.stdout.split()
    if backend == "system":
        pytest.skip("pyarrow's tables share a pool with everything else")
    page_bytes = 3_000_000  # A page as it fills, and compressed.
    assert 0 < int(peak_bytes) < ParquetEncoder.table_bytes + page_bytes


def test_the_enums_of_polars(tmp_path):
    enum = pl.Enum(["z", "a"])
    frame = pl.DataFrame(
        {"e": ["a", None, "z"], "l": [["z"], None, ["a", "z"]]}, {"e": enum, "l": pl.List(enum)}
    )
    spill.scan(frame).write(path := tmp_path / "t.parquet")
    assert pl.read_parquet(path).to_dicts() == pq.read_table(path).to_pylist() == frame.to_dicts()
    assert spill.scan(path).head().to_pylist() == frame.to_dicts()


@pytest.mark.parametrize("rows", [None, 30_000])
def test_long_values_in_a_struct_have_no_dictionary_and_small_pages(rows, tmp_path):
    rng = random.Random(0)
    images = [{"bytes": rng.randbytes(300_000), "path": "a"} for _ in range(40)]
    table = pa.table({"image": [*images, *[{"bytes": b"x", "path": None}] * 50_000]})
    spill.scan(table).write(path := tmp_path / "t.parquet", memory="512MB", row_group_size=rows)
    assert pq.read_table(path) == table
    assert not pq.read_metadata(path).row_group(0).column(0).has_dictionary_page
    found = duckdb.sql(f"SELECT count(*) FROM '{path}' WHERE image.bytes <> 'x'").fetchall()
    assert found == [(40,)]
    assert spill.scan(path).to_reader(memory="45MB").read_all() == table

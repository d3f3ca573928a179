"""What others can read from pyarrow's writer, they can read from ours."""

from decimal import Decimal

import duckdb
import fastparquet
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill

RNG = np.random.default_rng(0)
ROWS = 3000


def lists(items, nulls=0.1):
    offsets = np.sort(RNG.integers(0, len(items), ROWS + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(RNG.random(ROWS) < nulls))


def decimals(digits):
    most = 10 ** min(digits, 18) - 1
    units = [most, -most, *RNG.integers(-most, most, ROWS).tolist()]
    return pa.array([None, *(Decimal(each).scaleb(-2) for each in units)], pa.decimal128(digits, 2))


COLUMNS = {
    "floats": lists(RNG.random(400_000, np.float32), 0),
    "few integers": lists(RNG.integers(0, 9, 30_000)),
    "many integers": lists(RNG.integers(0, 2**20, 400_000, np.int32)),
    **{f"{n}-bit integers": lists(RNG.integers(0, 2**n, 9000)) for n in range(14, 63, 2)},
    "steps": lists(np.arange(9001)),
    "null items": lists(pa.array(RNG.random(9000), mask=RNG.random(9000) < 0.2)),
    "few words": lists(pa.array(RNG.integers(0, 9, 9000)).cast(pa.string())),
    "many words": lists(pa.array(RNG.integers(0, 2**40, 9000)).cast(pa.string())),
    **{f"{digits}-digit decimals": decimals(digits) for digits in (4, 9, 12, 18, 19)},
    "lists of decimals": lists(decimals(12)),
    "lists of times": lists(pa.array(RNG.integers(0, 2**50, 9000), pa.timestamp("us"))),
    "lists of unsigned": lists(RNG.integers(0, 2**64, 9000, np.uint64)),
    "times": pa.array(RNG.integers(0, 2**20, 9000), pa.timestamp("us")),
    "views": pa.array(RNG.integers(0, 2**50, ROWS)).cast(pa.string()).cast(pa.string_view()),
    "no items": pa.array([[], None] * 10, pa.list_(pa.int64())),
    "map": pa.array([[("a", 1), ("b", None)], None, []] * 100, pa.map_(pa.string(), pa.int64())),
}


def with_fastparquet(path):
    with open(path, "rb") as file:
        return fastparquet.ParquetFile(file).to_pandas()["x"].fillna(-1).tolist()


READERS = {
    "fastparquet": with_fastparquet,
    "polars": lambda path: pl.read_parquet(path)["x"].to_list(),
    "duckdb": lambda path: duckdb.read_parquet(str(path)).fetchall(),
    "pandas": lambda path: pd.read_parquet(path).to_json(date_format="iso", date_unit="us"),
}


@pytest.mark.parametrize("compression", ["snappy", "zstd", "none"])
@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.sampled(3)
def test_parquet_columns(name, compression, tmp_path):
    table = pa.table({"x": COLUMNS[name]})
    pq.write_table(table, theirs := tmp_path / "theirs.parquet", compression=compression)
    spill.scan(table).write(ours := tmp_path / "ours.parquet", compression=compression)
    for reader, read in READERS.items():
        try:
            expected = read(theirs)
        except Exception:
            assert reader == "fastparquet"
        else:
            assert read(ours) == expected, reader


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.sampled(2)
def test_polars_reads_a_dictionary_that_grew(compression, tmp_path):
    words = [[f"{batch}-{n % 50}" for n in range(100_000)] for batch in range(3)]
    chunks = [pa.array(each).dictionary_encode() for each in words]
    table, path = (
        pa.table({"a": pa.chunked_array(chunks), "b": pa.chunked_array(chunks[::-1])}),
        tmp_path / "t.arrow",
    )
    spill.scan(table).write(path, compression=compression)
    expected = table.to_pydict()
    assert pl.read_ipc(path).to_dict(as_series=False) == expected
    assert pa.ipc.open_file(path).read_all().to_pydict() == expected
    assert spill.scan(path).to_reader().read_all().to_pydict() == expected
    stream = pa.ipc.open_stream(path.read_bytes()[8:])
    assert (stream.read_all().to_pydict(), stream.stats.num_dictionary_deltas > 0) == (
        expected,
        True,
    )

"""Real Polars, DuckDB, pandas and pyarrow datasets, in both directions."""

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import spill
from support.plans import collect

TABLE = pa.table({"k": [3, 1, 2], "text": ["c", None, "b"], "vector": [[0.5], [], [1.5, 2.5]]})
SORTED = TABLE.sort_by("k").to_pylist()
MAKERS = {
    "polars": lambda: pl.from_arrow(TABLE),
    "duckdb": lambda: duckdb.connect().from_arrow(TABLE),
    "pandas": lambda: TABLE.to_pandas(),
    "dataset": lambda: ds.dataset(TABLE),
    "struct array": lambda: TABLE.to_struct_array().combine_chunks(),
    "plan": lambda: spill.scan(TABLE),
}


@pytest.mark.parametrize("name", MAKERS)
def test_frames_can_be_scanned_again_and_again(name):
    plan = spill.scan(frame := MAKERS[name]()).sort("k")
    assert collect(plan).to_pylist() == collect(plan).to_pylist() == SORTED
    assert len(collect(plan.join(frame, on="k", suffix="_again"))) == 3


def test_other_engines_read_a_plan():
    plan = spill.scan(TABLE).sort("k")
    assert pl.DataFrame(plan).to_dicts() == pa.table(plan).to_pylist() == SORTED
    assert duckdb.sql("FROM plan").to_arrow_table().to_pylist() == SORTED
    assert duckdb.sql("SELECT count(*) FROM plan a JOIN plan b USING (k)").fetchall() == [(3,)]
    assert pa.Table.from_pandas(pd.DataFrame.from_arrow(plan)).to_pylist() == SORTED
    reader = plan.to_reader(memory="64MB")  # noqa: F841
    assert duckdb.sql("SELECT sum(k) FROM reader").fetchall() == [(6,)]
    assert plan.to_reader().read_pandas()["k"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        TABLE.to_reader,
        lambda: duckdb.from_arrow(TABLE).to_arrow_reader(),
        lambda: pl.from_arrow(TABLE).lazy().collect_batches(),
        lambda: spill.scan(TABLE).to_reader(),
    ],
)
def test_a_spent_stream_is_an_error_and_never_an_empty_result(make):
    plan, twin = spill.scan(stream := make()), None
    assert len(collect(plan)) == 3
    for again in (lambda: collect(plan), lambda: collect(spill.scan(stream))):
        with pytest.raises(spill.InputError, match="has been read already"):
            again()
    twin = spill.scan(stream := make())
    with pytest.raises(spill.InputError, match="has been read already"):
        collect(twin.join(stream, on="k", suffix="_again"))


def test_our_own_spent_reader_is_an_error_to_others_too():
    (reader := spill.scan(TABLE).to_reader()).read_all()
    for again in (pl.DataFrame, spill.scan):
        with pytest.raises(spill.InputError, match="has been read already"):
            again(reader)


def test_a_pyarrow_dataset_gives_its_own_rows(tmp_path):
    table = pa.table({"id": range(40), "year": pa.array([2025, 2026] * 20, pa.int16())})
    partitioning = ds.partitioning(table.select(["year"]).schema)
    ds.write_dataset(
        table, tmp_path / "t", format="parquet", partitioning=partitioning, max_rows_per_group=5
    )
    whole = ds.dataset(tmp_path / "t", partitioning=partitioning)
    fragment = next(whole.get_fragments()).subset(row_group_ids=[1])
    pyarrow.csv.write_csv(table, tmp_path / "t.csv")
    pq.write_table(table, tmp_path / "t.parquet")
    others = [
        whole.filter(pc.field("id") > 7),
        ds.FileSystemDataset([fragment], whole.schema, whole.format, whole.filesystem),
        ds.dataset(tmp_path / "t.csv", format="csv"),
        ds.dataset(tmp_path / "t.parquet", pa.schema({"id": pa.float64()})),
    ]
    for dataset in (whole, *others):
        assert collect(plan := spill.scan(dataset)).equals(dataset.to_table())
        assert ("a stream" in plan.explain()) == (dataset is not whole)

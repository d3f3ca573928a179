import datetime as dt
import os
import resource
from pathlib import Path

import duckdb
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from support.plans import collect

ODD = ["../up", "/root", "a=b", "a/b", "50%", "%2F", "é 😀", ".", "..", "a\nb", "*?[", "NULL", "\\"]


def read_by_each(folder):
    pattern = f"{folder}/**/*.parquet"
    return {
        "spill": collect(spill.scan(folder)),
        "pyarrow": pq.read_table(folder, partitioning=pa.dataset.partitioning(flavor="hive")),
        "duckdb": duckdb.read_parquet(pattern, hive_partitioning=True).to_arrow_table(),
        "polars": pl.scan_parquet(pattern, hive_partitioning=True).collect().to_arrow(),
    }


def test_any_value_stays_in_the_folder_and_is_read_back(tmp_path):
    import pyarrow.dataset  # noqa: F401

    keys = [*ODD, None] * 2
    table = pa.table({"id": range(len(keys)), "the key": keys, "n": [1, 2] * (len(keys) // 2)})
    stats = spill.scan(table).write(tmp_path / "out", partition_by=["the key", "n"])
    assert os.listdir(tmp_path) == ["out"]
    assert {len(Path(file).relative_to(tmp_path).parts) for file in stats.files} == {4}
    assert pq.read_schema(stats.files[0]).names == ["id"]
    for engine, found in read_by_each(tmp_path / "out").items():
        values = found.sort_by("id").select([0, 1, 2]).rename_columns(table.schema.names)
        if found.schema.field(1).type == pa.int64():  # DuckDB has the keys in name order.
            values = found.sort_by("id").select([0, 2, 1]).rename_columns(table.schema.names)
        assert values.to_pylist() == table.to_pylist(), engine


@pytest.mark.parametrize(
    ("values", "folders"),
    [
        ([dt.date(2024, 1, 31)], ["k=2024-01-31"]),
        ([True, False], ["k=false", "k=true"]),
        ([0.0, -0.0, 1.5], ["k=0.0", "k=1.5"]),
        (pa.array(["b", "a"]).dictionary_encode(), ["k=a", "k=b"]),
        (["", "__HIVE_DEFAULT_PARTITION__"], ["k=", "k=%5F_HIVE_DEFAULT_PARTITION__"]),
        (pa.array([], pa.int8()), ["k=__HIVE_DEFAULT_PARTITION__"]),
    ],
)
def test_folder_names(values, folders, tmp_path):
    table = pa.table({"k": values, "id": pa.array(range(len(values)), pa.int64())})
    spill.scan(table).write(tmp_path / "out", partition_by="k")
    assert sorted(os.listdir(tmp_path / "out")) == folders
    assert spill.scan(tmp_path / "out").count() == len(table)


@pytest.mark.heavy
def test_many_values_take_few_descriptors_and_rows_keep_their_order(tmp_path, manager):
    rng, count = np.random.default_rng(0), 60_000
    lists = pa.ListArray.from_arrays(
        np.arange(count + 1) * 20, rng.integers(2**40, size=20 * count)
    )
    table = pa.table({"id": np.arange(count), "items": lists, "k": rng.integers(1000, size=count)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        stats = spill.scan(table).write(
            tmp_path / "out", partition_by="k", memory=manager("10MB"), sync=False
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert stats.spilled_bytes > 0
    assert len(stats.files) == 1000
    assert collect(spill.scan(tmp_path / "out")) == table.sort_by("k")


@pytest.mark.parametrize("store", ["local", "pyarrow", "fsspec"])
def test_overwriting_removes_old_partitions_but_no_strangers(store, tmp_path):
    from pyarrow import fs

    filesystem = {
        "local": None,
        "pyarrow": fs.SubTreeFileSystem("/", fs.LocalFileSystem()),
        "fsspec": fsspec.filesystem("dir", path="/", target_protocol="file"),
    }[store]
    out = tmp_path / "out"

    def write(keys):
        table = pa.table({"k": keys, "j": keys, "id": keys})
        path = str(out).lstrip("/") if filesystem else out
        spill.scan(table).write(
            path, filesystem=filesystem, partition_by=["k", "j"], overwrite=True
        )

    write([1, 2])
    write([2, 3])
    assert sorted(os.listdir(out)) == ["k=2", "k=3"]
    (out / "k=2" / "notes.txt").write_text("mine")
    with pytest.raises(spill.OutputError, match=r"notes.txt"):
        write([4])
    assert sorted(os.listdir(out)) == ["k=2", "k=3"]


@pytest.mark.parametrize(
    ("by", "message"),
    [(["k", "list", "long"], "not all"), ("list", "cannot name folders"), ("long", "at most 255")],
)
def test_keys_that_cannot_name_folders(by, message, tmp_path):
    table = pa.table({"k": [1], "list": [[1]], "long": ["é" * 100]})
    with pytest.raises((spill.PlanError, spill.OutputError), match=message):
        spill.scan(table).write(tmp_path / "out", partition_by=by)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("step", ["shuffle", "sort"])
def test_one_sort_serves_both_the_folders_and_the_order_in_them(step, tmp_path, manager):
    rng, count = np.random.default_rng(0), 200_000
    table = pa.table(
        {
            "x": rng.integers(999, size=count),
            "id": np.arange(count),
            "k": rng.integers(3, size=count),
        }
    )
    plan = (
        spill.scan(table).shuffle(seed=1) if step == "shuffle" else spill.scan(table).sort("x", "k")
    )
    stats = plan.write(
        tmp_path / "out", partition_by="k", memory=manager("4MB"), spill_codec="none"
    )
    assert 0.5 < stats.spilled_bytes / table.nbytes < 1.6
    assert collect(spill.scan(tmp_path / "out")) == collect(plan).sort_by("k")

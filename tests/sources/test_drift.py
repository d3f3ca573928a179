"""Shards whose schemas differ, and folders in which files are easily missed or let in."""

import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.files import each_format, write_file
from support.plans import collect

NOON = datetime.datetime(2026, 1, 31, 12)


def shards(folder, *tables, suffix=".parquet"):
    for number, table in enumerate(tables):
        write_file(folder / f"{number}{suffix}", pa.table(table))
    return folder


@pytest.mark.parametrize(
    ("one", "other", "common", "values"),
    [
        (pa.int32(), pa.int64(), pa.int64(), [-1, 2**40]),
        (pa.uint32(), pa.int8(), pa.int64(), [2**32 - 1, -1]),
        (pa.uint64(), pa.int64(), pa.decimal128(20), [2**64 - 1, -1]),
        (pa.float32(), pa.float64(), pa.float64(), [0.5, 0.1]),
        (pa.int32(), pa.float32(), pa.float64(), [2**31 - 1, 0.5]),
        (
            pa.timestamp("ms"),
            pa.timestamp("us"),
            pa.timestamp("us"),
            [NOON, NOON.replace(microsecond=1)],
        ),
        (pa.decimal128(5, 0), pa.decimal128(3, 2), pa.decimal128(7, 2), [99999, Decimal("0.01")]),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int16()), pa.list_(pa.int16()), [[1, 2], [300]]),
        (
            pa.list_(pa.struct({"a": pa.int8(), "b": pa.string()})),
            pa.list_(pa.struct({"b": pa.string(), "a": pa.int64()})),
            pa.list_(pa.struct({"a": pa.int64(), "b": pa.string()})),
            [[{"a": 1, "b": "x"}, None], [{"a": 2**40, "b": None}]],
        ),
        (
            pa.map_(pa.int8(), pa.float32()),
            pa.map_(pa.int32(), pa.float64()),
            pa.map_(pa.int32(), pa.float64()),
            [[(1, 0.5)], [(999, 0.1)]],
        ),
    ],
    ids=str,
)
@each_format
def test_types_that_drift_without_loss(one, other, common, values, suffix, tmp_path):
    columns = [{"x": pa.array([v, None], t)} for v, t in zip(values, (one, other), strict=True)]
    plan = spill.scan(shards(tmp_path, *columns, suffix=suffix))
    expected = pa.chunked_array([[values[0], None, values[1], None]], common)
    assert collect(plan)["x"].equals(expected)
    assert collect(plan.filter(pc.field("x").is_valid()))["x"].equals(expected.drop_null())


def test_a_drift_that_would_lose_something_is_refused(tmp_path):
    plan = spill.scan(shards(tmp_path, {"x": [2**53 + 1]}, {"x": [0.5]}))
    with pytest.raises(spill.InputError, match=r"'x' is double in .*1.parquet', but int64"):
        collect(plan)


def test_a_time_that_the_common_unit_cannot_hold_is_refused(tmp_path):
    far = pa.array([datetime.datetime(9999, 1, 1)], pa.timestamp("us"))
    plan = spill.scan(shards(tmp_path, {"t": far}, {"t": pa.array([1], pa.timestamp("ns"))}))
    with pytest.raises(spill.InputError, match=r"0.parquet.*'t' has a time that does not fit"):
        collect(plan)


def test_a_column_that_is_never_read_has_no_say(tmp_path):
    pd.DataFrame({"id": [1, 2], "v": [1, 2]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"id": [3, 4, 5], "v": list("abc")}, [9, 4, 7]).to_parquet(tmp_path / "1.parquet")
    plan = spill.scan(tmp_path)
    assert collect(plan.select("id").sort("id"))["id"].to_pylist() == [1, 2, 3, 4, 5]
    with pytest.raises(spill.InputError, match=r"__index_level_0__.*union_by_name=True \(--union"):
        collect(plan.drop("v"))


@each_format
def test_union_by_name_fills_gaps_at_any_depth(suffix, tmp_path):
    shards(
        tmp_path, {"a": [1], "s": [[{"x": 1}]]}, {"s": [[{"y": "k"}]], "b": [[2.5]]}, suffix=suffix
    )
    plan = spill.scan(tmp_path, union_by_name=True)
    rows = [
        {"a": 1, "s": [{"x": 1, "y": None}], "b": None},
        {"a": None, "s": [{"x": None, "y": "k"}], "b": [2.5]},
    ]
    assert collect(plan.sort("a")).to_pylist() == rows
    assert collect(plan.filter(pc.field("a").is_null())).to_pylist() == rows[1:]


def test_partition_values_that_look_like_extensions(tmp_path):
    hosts = ["README", "point.md", "x.crc"]
    for host in hosts:
        write_file(tmp_path / f"host={host}/0.parquet", pa.table({"x": [1]}))
    for source in tmp_path, f"{tmp_path}/*", f"{tmp_path}/**/*.parquet":
        assert sorted(collect(spill.scan(source))["host"].to_pylist()) == hosts


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/x", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize(
    "way", ["*", "t/*", "t/**/*.parquet", "t/data", "t/data/y=1/0.parquet", "link"]
)
def test_every_way_into_a_governed_table_is_refused(log, name, way, tmp_path):
    write_file(tmp_path / "t/data/y=1/0.parquet", pa.table({"x": [1]}))
    (log := tmp_path / "t" / log).parent.mkdir()
    log.write_text("{}")
    (tmp_path / "link").symlink_to(tmp_path / "t/data")
    with pytest.raises(spill.InputError, match=f"{name}.*deleted rows"):
        spill.scan(f"{tmp_path}/{way}")

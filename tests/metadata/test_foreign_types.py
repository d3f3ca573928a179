"""Types that mean more to another library than they do to Arrow."""

import json

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import spill


def test_polars_loses_no_value_of_enums_that_differ(tmp_path):
    one, other = (pl.DataFrame({"c": [v[0]]}, {"c": pl.Enum(v)}) for v in (["a", "z"], ["q", "a"]))
    for plan in spill.concat([one, other]), spill.scan(one).join(other, on="c", how="full"):
        plan.write(path := tmp_path / "t.parquet", overwrite=True)
        assert pl.read_parquet(path)["c"].to_list() == ["a", "q"]
    assert pl.DataFrame(spill.concat([one, one])).schema == one.schema


def test_the_items_of_a_list_of_enums_are_enums():
    enum = pl.Enum(["z", "a"])
    plan = spill.scan(pl.DataFrame({"c": [["a"]]}, {"c": pl.List(enum)})).explode("c")
    assert pl.DataFrame(plan).schema == {"c": enum}


def test_class_labels_that_differ_are_warned_of():
    def labelled(names):
        described = {"info": {"features": {"c": {"_type": "ClassLabel", "names": names}}}}
        return pa.table({"c": [0]}, metadata={"huggingface": json.dumps(described)})

    assert spill.concat([labelled(["cat"])] * 2).schema.metadata
    with pytest.warns(UserWarning, match="class labels of column 'c'"):
        assert not spill.concat(
            [labelled(["cat", "dog"]), labelled(["dog", "cat"])]
        ).schema.metadata


def test_a_month_is_not_joined_to_the_day_of_the_same_number():
    months, days = (pd.DataFrame({"c": pd.PeriodIndex.from_ordinals([602], freq=f)}) for f in "MD")
    assert spill.scan(months).join(months, on="c").count() == 1
    with pytest.raises(spill.UnsupportedTypeError, match="cannot join 'c'"):
        spill.scan(months).join(days, on="c")


def test_an_order_of_bytes_that_is_not_that_of_the_values_is_warned_of(tmp_path):
    duckdb.sql(f"COPY (SELECT to_days(256) AS c) TO '{tmp_path}/t.parquet'")
    with pytest.warns(UserWarning, match="'c' has a type that Arrow lacks"):
        spill.scan(tmp_path / "t.parquet").sort("c")


def test_the_bins_of_pandas(tmp_path):
    frame = pd.DataFrame({"n": [2, 1], "c": pd.cut([5, 1], [0, 2, 9])})
    plan = spill.scan(frame).sort("n")
    assert plan.head().to_pylist() == pa.table(frame).sort_by("n").to_pylist()
    with pytest.raises(spill.UnsupportedTypeError, match="cannot store column 'c'"):
        plan.write(tmp_path / "t.arrow")


def test_packed_columns_are_put_together_only_if_they_hold_the_same():
    def packed(**columns):
        return spill.pack(pa.table(columns), list(columns))

    first, wide = packed(x=[1], y=["a"]), packed(x=[2], y=pa.array(["b"], pa.large_string()))
    assert spill.unpack(spill.concat([first, wide]).head())["y"].to_pylist() == ["a", "b"]
    for other in packed(y=["b"], x=[2]), packed(x=pa.array([2], pa.timestamp("s")), y=["b"]):
        with pytest.raises(spill.PlanError, match="'packed' holds other fields"):
            spill.concat([first, other])

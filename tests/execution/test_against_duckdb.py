"""Larger tables under limits that they overflow, once and many times over."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import spill
from support.plans import collect

# No spill, one round of it, and partitions that have to be split again.
each_limit = pytest.mark.parametrize("limit", ["1GB", "8MB", "2500KB"])
each_skew = pytest.mark.parametrize("skew", ["uniform", "zipf"])


def make_table(seed, rows, skew, name):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, rows, rows) if skew == "uniform" else rng.zipf(1.3, rows)
    items = pa.array(rng.integers(0, 1000, 4 * rows))
    return pa.table(
        {
            "key": pa.array(keys, mask=rng.random(rows) < 0.01),
            f"{name}_row": np.arange(rows),
            f"{name}_text": pa.array(rng.integers(0, 50, rows), mask=rng.random(rows) < 0.1).cast(
                pa.string()
            ),
            f"{name}_items": pa.ListArray.from_arrays(np.arange(rows + 1) * 4, items),
        }
    )


def check(plan, query, memory, **tables):
    connection = duckdb.connect()
    for name, table in tables.items():
        connection.register(name, table)
    expected = connection.sql(query).to_arrow_table().cast(plan.schema)
    assert collect(plan, memory).equals(expected)
    report = memory.report()
    assert bool(report.spilled_bytes) == (report.limit_bytes < 10**9)
    assert report.peak_reserved_bytes <= report.limit_bytes


@each_limit
@pytest.mark.parametrize(
    ("how", "left_skew", "right_skew"),
    [
        ("inner", "zipf", "uniform"),
        ("left", "uniform", "zipf"),
        ("right", "zipf", "uniform"),
        ("full", "uniform", "uniform"),
        ("semi", "zipf", "zipf"),
        ("anti", "uniform", "zipf"),
    ],
)
@pytest.mark.sampled(5)
def test_join(how, left_skew, right_skew, limit, manager):
    a, b = make_table(1, 40_000, left_skew, "a"), make_table(2, 50_000, right_skew, "b")
    order = "a_row" if how in ("semi", "anti") else "a_row NULLS LAST, b_row"
    query = f"SELECT * FROM a {how} JOIN b USING (key) ORDER BY {order}"
    if how == "right":  # The merged key is the left one wherever there is a left row.
        query = query.replace("*", "key, a.* EXCLUDE (key), b.* EXCLUDE (key)")
    check(spill.scan(a).join(b, on="key", how=how), query, manager(limit), a=a, b=b)


@each_limit
@each_skew
@pytest.mark.sampled(5)
def test_group(skew, limit, manager):
    a = make_table(3, 60_000, skew, "a")
    a = a.set_column(
        0, "key", pa.array(a["key"].fill_null(0).to_numpy() * 100 + np.arange(len(a)) % 100)
    )
    aggregates = {
        "n": ("count", "count(*)"),
        "texts": (("count", "a_text"), "count(a_text)"),
        "total": (("sum", "a_row"), "sum(a_row)"),
        "average": (("mean", "a_row"), "sum(a_row)::DOUBLE / count(*)"),
        "least": (("min", "a_text"), "min(a_text)"),
        "latest": (("last", "a_items"), "last(a_items ORDER BY a_row)"),
        "history": (("list", "a_items"), "list(a_items ORDER BY a_row)"),
    }
    plan = (
        spill.scan(a)
        .group_by("key")
        .aggregate(**{name: ours for name, (ours, _) in aggregates.items()})
    )
    columns = ", ".join(f"{sql} AS {name}" for name, (_, sql) in aggregates.items())
    check(
        plan, f"SELECT key, {columns} FROM a GROUP BY key ORDER BY min(a_row)", manager(limit), a=a
    )


@pytest.mark.parametrize("limit", ["1GB", "6MB"])
@each_skew
def test_count_distinct(skew, limit, manager):
    a = make_table(4, 100_000, skew, "a")
    plan = spill.scan(a).group_by("a_text").aggregate(keys=("count_distinct", "key"))
    query = "SELECT a_text, count(DISTINCT key) AS keys FROM a GROUP BY a_text ORDER BY min(a_row)"
    check(plan, query, manager(limit), a=a)


@pytest.mark.parametrize("limit", ["1GB", "4MB"])
@each_skew
def test_distinct(skew, limit, manager):
    a = make_table(5, 100_000, skew, "a")
    plan = spill.scan(a).distinct("key", order_by=("a_text", "descending"))
    rank = "row_number() OVER (PARTITION BY key ORDER BY a_text DESC NULLS LAST, a_row)"
    check(plan, f"SELECT * FROM a QUALIFY {rank} = 1 ORDER BY a_row", manager(limit), a=a)


@each_limit
def test_a_join_then_a_sort_with_ties(limit, manager):
    a, b = make_table(6, 40_000, "uniform", "a"), make_table(7, 40_000, "uniform", "b")
    plan = spill.scan(a).join(b, on="key").sort("b_text")
    query = "SELECT * FROM a JOIN b USING (key) ORDER BY b_text NULLS LAST, a_row, b_row"
    check(plan, query, manager(limit), a=a, b=b)


@each_limit
@each_skew
@pytest.mark.sampled(2)
def test_group_head(skew, limit, manager):
    a = make_table(5, 100_000, skew, "a")
    plan = spill.scan(a).group_by("key").head(10_000, order_by=("a_text", "descending"))
    order = "a_text DESC NULLS LAST, a_row"
    window = f"row_number() OVER (PARTITION BY key ORDER BY {order})"
    check(plan, f"FROM a QUALIFY {window} <= 10000 ORDER BY key, {order}", manager(limit), a=a)


@each_limit
@each_skew
@pytest.mark.sampled(2)
def test_ordered_list(skew, limit, manager):
    a = make_table(6, 100_000, skew, "a")
    settings = {"order_by": "a_text", "last": 300}
    plan = spill.scan(a).group_by("key").aggregate(seen=("list", "a_items", settings))
    seen = "list(a_items ORDER BY a_text NULLS LAST, a_row)[-300:]"
    check(
        plan,
        f"SELECT key, {seen} seen FROM a GROUP BY key ORDER BY min(a_row)",
        manager(limit),
        a=a,
    )


@each_limit
@pytest.mark.parametrize(("direction", "sign"), [("backward", ">="), ("forward", "<=")])
@pytest.mark.sampled(2)
def test_asof_join(direction, sign, limit, manager):
    times = np.random.default_rng(7).permutation(60_000)  # DuckDB breaks ties as it likes.
    a = make_table(8, 50_000, "zipf", "a").append_column("t", [times[:50_000]])
    b = make_table(9, 40_000, "zipf", "b").append_column("t", [times[-40_000:]])
    plan = spill.scan(a).join_asof(b, "t", by="key", direction=direction)
    joined = f"a ASOF LEFT JOIN b ON a.key = b.key AND a.t {sign} b.t"
    query = f"SELECT a.*, b_row, b_text, b_items FROM {joined} ORDER BY a_row"
    check(plan, query, manager(limit), a=a, b=b)


def test_a_hot_group_takes_memory_for_just_the_rows_that_are_kept(manager):
    a = make_table(10, 300_000, "uniform", "a").set_column(0, "key", [np.arange(300_000) % 3])
    groups, order = spill.scan(a).group_by("key"), ("a_row", "descending")
    heads = collect(groups.head(2, order_by=order), memory := manager("8MB"))
    assert heads["a_row"].to_pylist() == [299_997, 299_994, 299_998, 299_995, 299_999, 299_996]
    lists = collect(
        groups.aggregate(rows=("list", "a_row", {"order_by": order, "first": 2})), memory
    )
    assert lists["rows"].combine_chunks().flatten() == heads["a_row"].combine_chunks()
    assert memory.report().spilled_bytes == 0

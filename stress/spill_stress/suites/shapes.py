"""Tables of unusual shapes, on which limits have broken and jobs have crawled."""

import shlex

import numpy as np
import pyarrow as pa

from spill_stress.suites.bench import Bench, by_key, check, hard_case

MB = 10**6


def _ordered_dictionary(bench: Bench, entries: int, limit_bytes: int) -> None:
    levels = pa.array(np.char.zfill(bench.rng.permutation(entries).astype(str), 40))
    picks = pa.array(bench.rng.integers(0, entries, 2 * entries, np.int32))
    table = bench.table(
        len(picks), level=pa.DictionaryArray.from_arrays(picks, levels, ordered=True)
    )
    source = bench.save(table, "in.arrows", max_chunksize=100_000)
    bench.expect(bench.spill_or_take_advice(f"copy {source}", "out.parquet", limit_bytes), table)


@hard_case
def ordered_dictionary(bench: Bench) -> None:
    """300,000 ordered levels under 200 MB, and 1.5 million under 300, or under what is advised."""
    _ordered_dictionary(bench, 300_000, 200 * MB)
    _ordered_dictionary(bench, 1_500_000, 300 * MB)


@hard_case
def lists_of_nothing(bench: Bench) -> None:
    """8,000 lists of 5,000 nulls, and as many of booleans, copied and sorted under 200 MB."""
    offsets, count = np.arange(8001) * 5000, 8000 * 5000
    for items in (pa.nulls(count), pa.array(bench.rng.integers(0, 2, count, np.bool_))):
        table = bench.table(8000, items=pa.ListArray.from_arrays(offsets, items))
        source = bench.save(table, "in.arrows")
        bench.expect(bench.spill(f"copy {source}", "out.parquet", 200 * MB), table)
        bench.sorts(table, source, output="out.parquet", limit_bytes=200 * MB)
    output = bench.spill(f"distinct {source} --on items", "out.parquet", 200 * MB)
    bench.expect(output, table)


def _ten_columns(bench: Bench, rows: int) -> pa.Table:
    text = pa.array(bench.rng.integers(0, 10**6, rows).astype(str))
    return bench.table(rows, text=text, **{f"x{i}": bench.rng.random(rows) for i in range(7)})


@hard_case
def tiny_row_groups(bench: Bench) -> None:
    """20,000 row groups of 10 columns, under 200 MB."""
    source = bench.save(table := _ten_columns(bench, 200_000), row_group_size=10)
    bench.sorts(table, source, limit_bytes=200 * MB)


@hard_case
def tiny_files(bench: Bench) -> None:
    """20,000 files of 10 rows, under 200 MB."""
    table = _ten_columns(bench, 200_000)
    for number in range(20_000):
        bench.save(table[10 * number : 10 * number + 10], f"in/{number:05}.parquet")
    bench.sorts(table, shlex.quote(str(bench.folder / "in")), limit_bytes=200 * MB)


@hard_case
def tiny_batches(bench: Bench) -> None:
    """20,000 Arrow batches of one row."""
    source = bench.save(table := _ten_columns(bench, 20_000), "in.arrows", max_chunksize=1)
    bench.sorts(table, source, limit_bytes=200 * MB)


@hard_case
def many_partitions(bench: Bench) -> None:
    """Two million rows into 2,000 files."""
    source = bench.save(_ten_columns(bench, 2_000_000))
    output = bench.spill(f"partition {source} --by key --partitions 2000", "out/", 256 * MB)
    check(len(list(output.iterdir())) == 2000, "there is a file for each partition")
    check(bench.stats["rows"] == 2_000_000, "every row is written")


@hard_case
def five_thousand_columns(bench: Bench) -> None:
    """5,000 int64 columns of 1,000 rows, sorted under 300 MB."""
    table = bench.table(1000, **{f"x{i}": bench.rng.integers(0, 2**40, 1000) for i in range(5000)})
    bench.sorts(table, bench.save(table), output="out.parquet", limit_bytes=300 * MB)


@hard_case
def two_thousand_columns(bench: Bench) -> None:
    """2,000 float32 columns of 100,000 rows, sorted under 384 MB and under 256."""
    columns = {f"x{i}": bench.rng.random(100_000, np.float32) for i in range(2000)}
    source = bench.save(table := bench.table(100_000, **columns))
    for limit_bytes in (384 * MB, 256 * MB):
        bench.sorts(table, source, output="out.parquet", limit_bytes=limit_bytes)


@hard_case
def large_values(bench: Bench) -> None:
    """One group's list of 8 MB under 256 MB and of 22 under 600; rows of 10 and 25 under 256."""
    for megabytes, limit_bytes in ((8, 256 * MB), (22, 600 * MB), (110, 600 * MB)):
        values = bench.rng.random(megabytes * MB // 8)
        source = bench.save(pa.table({"key": np.zeros(len(values), np.int8), "x": values}))
        output = bench.spill(f"group {source} --by key --agg x=list:x", "out.parquet", limit_bytes)
        lists = pa.ListArray.from_arrays([0, len(values)], values)
        bench.expect(output, pa.table({"key": pa.array([0], pa.int8()), "x": lists}))
    table = bench.table(20, blob=[bench.rng.bytes(10 * MB) for _ in range(20)])
    for source in (bench.save(table, row_group_size=1), bench.save(table, "in.arrows")):
        bench.sorts(table, source, output="out.parquet", limit_bytes=256 * MB)
    bench.expect(
        bench.spill_or_take_advice(f"sort {source} --by key", "out.parquet", 165 * MB),
        by_key(table),
    )
    table = bench.table(12, blob=[bench.rng.bytes(25 * MB) for _ in range(12)])
    source = bench.save(table, "in.arrows", max_chunksize=1)
    bench.sorts(table, source, output="out.parquet", limit_bytes=256 * MB)


@hard_case
def wide_row_with_many_matches(bench: Bench) -> None:
    """A row of 2 MB that matches 500 of a side that does not fit."""
    left = pa.table({"key": [7, 8], "blob": [bench.rng.bytes(2 * MB), b""]})
    right = pa.table({"key": np.arange(40_000) % 80, "emb": bench.embeddings(40_000)})
    sources = (
        bench.save(left, "left.arrows"),
        bench.save(right, "right.parquet", row_group_size=2000),
    )
    bench.spill(f"join {' '.join(sources)} --on key", "out.arrows", 200 * MB)
    check(bench.stats["rows"] == 1000, "each match is there")


_MEAN_VECTORS = """
import sys, spill
phases = []
plan = spill.scan(sys.argv[1]).join(spill.scan(sys.argv[2]), on="item")
plan = plan.group_by("user").aggregate(taste=("mean", "vector"))
stats = plan.write(sys.argv[3], memory="384MB", spill_dir=sys.argv[4], progress=phases.append)
print(stats.rows, stats.spilled_bytes, len(phases))
"""


@hard_case
def join_into_aggregate(bench: Bench) -> None:
    """A million events joined to 100,000 vectors, then the mean vector of each of 10,000 users."""
    events = {"user": bench.rng.integers(0, 10**4, MB), "item": bench.rng.integers(0, 10**5, MB)}
    values = bench.rng.standard_normal(384 * 10**5, np.float32)
    vectors = {"item": np.arange(10**5), "vector": pa.FixedSizeListArray.from_arrays(values, 384)}
    bench.save(pa.table(events), "events.parquet")
    bench.save(pa.table(vectors), "vectors.parquet")
    paths = (bench.folder / name for name in ("events.parquet", "vectors.parquet", "out.parquet"))
    rows, spilled_bytes, _ = map(
        int, bench.script(_MEAN_VECTORS, *paths, bench.spill_dir, limit_bytes=600 * MB).split()
    )
    check(rows == 10**4, "each user has a row")
    check(
        spilled_bytes < 1000 * MB,
        f"the joined rows are not spilled, but {spilled_bytes:,} bytes are",
    )

"""Whoever wrote a file, its types and values are those that plain Spark gives."""

import datetime
import decimal
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from support.random_data import random_array, random_type
from support.spark import MARKS, check, fates, packed, pyspark, rows_of

pytestmark = [*MARKS, pytest.mark.slow]
f = pyspark.sql.functions
MOMENT = datetime.datetime(2024, 2, 29, 1, 2, 3, 456000)
LEAVES = {
    "uint8": pa.array([255], pa.uint8()),
    "uint32": pa.array([2**32 - 1], pa.uint32()),
    "uint64": pa.array([2**64 - 1], pa.uint64()),
    "int16": pa.array([-(2**15)], pa.int16()),
    "boolean": pa.array([True]),
    "float": pa.array([float("nan")], pa.float32()),
    "small_decimal": pa.array([decimal.Decimal("-1.25")], pa.decimal128(5, 2)),
    "decimal": pa.array([decimal.Decimal("1.25")], pa.decimal128(15, 2)),
    "large_decimal": pa.array([decimal.Decimal(10**30)], pa.decimal128(38, 2)),
    "large_string": pa.array(["ü\0"], pa.large_string()),
    "view": pa.array(["a string that is not inlined"], pa.string_view()),
    "dictionary": pa.array(["a"]).dictionary_encode(),
    "fixed_binary": pa.array([b"\xff\0"], pa.binary(2)),
    "date": pa.array([datetime.date(1500, 1, 1)]),
    "wall_time": pa.array([MOMENT], pa.timestamp("ms")),
    "instant": pa.array([MOMENT], pa.timestamp("us", "America/Lima")),
    "duration": pa.array([5], pa.duration("s")),
}


def spread(docs):
    return docs.repartition(2)


def with_nested(leaves):
    """Each leaf and a null, bare and in a list."""
    columns = {name: pa.concat_arrays([v, pa.nulls(1, v.type)]) for name, v in leaves.items()}
    lists = {f"{name}s": pa.ListArray.from_arrays([0, 2, 2], v) for name, v in columns.items()}
    return pa.table(columns | lists)


def test_arrows_types(spark, tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), np.float32))
    pq.write_table(with_nested(LEAVES).append_column("tensor", tensors), tmp_path / "in.parquet")
    job = check(spark, spread, tmp_path / "out", docs=tmp_path / "in.parquet")
    assert packed(job).split() == [*(f"{name}s" for name in LEAVES), "tensor"]


def test_sparks_own_types(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    rows = [(1, Vectors.dense(1, 2)), (2, Vectors.sparse(9, {3: 1.0})), (3, None)]
    frame = spark.createDataFrame(rows, ["id", "features"]).withMetadata("features", {"n": 9})
    frame = frame.withColumns(
        {
            "at": f.lit(MOMENT),
            "times": f.array(f.lit(MOMENT)),
            "waits": f.array(f.expr("interval 90 minutes")),
            "name": f.lit("a").cast("varchar(3)"),
        }
    )
    frame.write.parquet(str(tmp_path / "in"))  # With INT96.

    def query(docs):
        return docs.filter(docs.at == MOMENT).repartition(2)

    job = check(spark, query, tmp_path / "out", docs=tmp_path / "in")
    assert packed(job) == "features times waits"
    assert "where at = " in job.explain()
    in_the_sessions_zone = "at between '2024-02-29 06:32:00' and '2024-02-29 06:33:00'"
    check(spark, lambda docs: docs.filter(in_the_sessions_zone), None, docs=tmp_path / "in")


@pytest.mark.parametrize("seed", range(12))
def test_random_types(spark, tmp_path, seed):
    """Where Spark cannot read the file, or cannot read it as spill does, nothing is claimed."""
    rng, columns = random.Random(seed), {}
    while len(columns) < 6:
        values = random_array(rng, pa.list_(random_type(rng, 2)), 30)
        if not any(
            word in str(values.type) for word in ("time", "date", "256", "union", "interval")
        ):
            try:
                spill.scan(pa.table({"a": values})).write(tmp_path / "a.parquet", overwrite=True)
                spark.read.parquet(str(tmp_path / "a.parquet")).collect()
            except Exception:
                continue
            columns[f"c{len(columns)}"] = values
    spill.scan(pa.table(columns)).write(tmp_path / "in.parquet")
    job = check(spark, spread, tmp_path / "out", docs=tmp_path / "in.parquet")
    assert packed(job) or "only Spark reads" in job.explain()


def test_hive_folders(spark, tables, tmp_path):
    spill.scan(tables["docs"]).write(tmp_path / "in", partition_by=["key", "lang"])
    job = check(spark, lambda docs: docs.filter("key = 3"), tmp_path / "out", docs=tmp_path / "in")
    assert (fates(job)[0][0], packed(job)) == (
        "docs: read by spill, where key = 3",
        "tokens meta tags",
    )


def decimal_folders(spark, path):
    spark.range(2).select(f.array("id").alias("v"), (f.col("id") / 4).alias("k")).write.parquet(
        path, partitionBy="k"
    )


def old_calendar(spark, path):
    pq.write_table(pa.table({"v": [[datetime.date(2000, 1, 1)]]}), made(path) / "0.parquet")
    spark.conf.set(setting := "spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    spark.sql("select array(date'1000-01-01') as v").write.parquet(path, "append")
    spark.conf.unset(setting)


def made(path):
    Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def files_in(*folders, **columns):
    def write(spark, path):
        for folder in folders:
            pq.write_table(
                pa.table({"v": [[1]], **columns}), made(f"{path}/{folder}") / "0.parquet"
            )

    return write


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (decimal_folders, "only Spark reads 'k' as double"),
        (old_calendar, "Spark may shift the dates in 'v'"),
        (files_in("", "old"), "Spark finds other files there than spill does"),
        (files_in("k=1", k=[7]), "Spark takes 'k' from the folders' names in its own way"),
        (files_in("k=%C3%A9"), "Spark takes 'k' from the folders' names in its own way"),
    ],
)
def test_files_that_spark_reads_its_own_way_are_left_to_it(spark, tmp_path, write, reason):
    write(spark, str(tmp_path / "in"))
    job = check(spark, spread, tmp_path / "out", docs=tmp_path / "in")
    assert fates(job)[0][1]["v"] == ["eager", f"not packed, as {reason}"]


@pytest.mark.parametrize(
    "value",
    [
        "parse_json('[1]')",
        "interval 3 months",
        "'a' collate unicode",
        "array()",
        "map()",
        "struct(id, id)",
    ],
)
def test_a_result_with_a_type_that_only_spark_has(spark, tables, tmp_path, value):
    def query(docs):
        return docs.select("tokens", f.expr(value).alias("own")).repartition(2)

    job = spill.spark.lazy(spark, query, docs=tables["docs"])
    with pytest.raises(spill.UnsupportedTypeError, match=r"'own' is .* use to_dataframe"):
        job.write(tmp_path / "out")
    frames = query(spark.read.parquet(str(tables["docs"]))), job.to_dataframe()
    assert frames[0].schema == frames[1].schema
    as_text = [each.selectExpr("tokens", "string(own)") for each in frames]
    assert rows_of(as_text[0]) == rows_of(as_text[1])


@pytest.mark.parametrize("name", ["in.arrow", "in.spill", "in.orc", "plan", "table"])
def test_other_inputs(spark, tables, tmp_path, name):
    plan = spill.scan(tables["docs"])
    source = {"plan": plan.sort("id"), "table": plan.head(200)}.get(name, tmp_path / name)
    if "." in name:
        plan.write(source)

    def query(docs, vectors):
        return docs.filter("key > 2").join(vectors, "id").drop("meta")

    plain = {name: spark.read.parquet(str(path)) for name, path in tables.items()}
    job = spill.spark.lazy(spark, query, docs=source, vectors=plain["vectors"])
    assert packed(job) == "tokens tags"
    assert job.to_dataframe().schema == query(**plain).schema
    assert rows_of(job.to_dataframe()) == rows_of(query(**plain))


def test_text_is_read_by_spill_even_to_be_counted(spark, tmp_path):
    (tmp_path / "in.csv").write_text("Title\n\nid;day\n1;31.12.2024\n2;01.02.2025\n")
    job = spill.spark.lazy(spark, lambda rows: rows.groupBy().count(), rows=tmp_path / "in.csv")
    assert job.to_dataframe().first()[0] == 2
    job = spill.spark.lazy(spark, lambda rows: rows.filter("id = 2"), rows=tmp_path / "in.csv")
    assert tuple(job.to_dataframe().first()) == (2, datetime.date(2025, 2, 1))


def test_a_time_is_never_cut_short(spark, tmp_path):
    table = pa.table({"at": pa.array([1000, 2001], pa.timestamp("ns"))})
    spill.scan(table).write(tmp_path / "in.arrow")
    job = spill.spark.lazy(
        spark, lambda rows: rows, rows=spill.scan(tmp_path / "in.arrow").limit(1)
    )
    assert job.to_dataframe().first()[0] == datetime.datetime(1970, 1, 1, 0, 0, 0, 1)
    job = spill.spark.lazy(spark, lambda rows: rows, rows=tmp_path / "in.arrow")
    with pytest.raises(Exception, match="Spark cannot hold a value of the column 'at'"):
        job.to_dataframe().collect()


def test_half_floats_can_be_filtered(spark):
    table = pa.table({"h": pa.array([0.5, 1.5]).cast(pa.float16())})
    job = spill.spark.lazy(spark, lambda rows: rows.filter("h > 1"), rows=table)
    assert rows_of(job.to_dataframe()) == ["(1.5,)"]


def test_a_column_for_which_spark_has_no_type(spark):
    with pytest.raises(
        spill.UnsupportedTypeError, match=r"no type for the column 'n'.*drops or casts"
    ):
        spill.spark.lazy(spark, spread, docs=pa.table({"n": pa.array([1], pa.decimal256(50))}))


def test_a_large_input_is_not_taken_for_a_small_one(spark, tables):
    def query(docs, vectors):
        return docs.join(vectors, "id")

    def is_broadcast(threshold):
        spark.conf.set("spark.sql.autoBroadcastJoinThreshold", threshold)
        try:
            frame = spill.spark.lazy(spark, query, lazy="always", **tables).to_dataframe()
            return "Broadcast" in frame._jdf.queryExecution().executedPlan().toString()
        finally:
            spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")

    assert (is_broadcast("1000"), is_broadcast("1MB")) == (False, True)

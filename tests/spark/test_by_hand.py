import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import spill
from support.spark import MARKS, rows_of

pytestmark = MARKS
GOLDEN = Path(__file__).parents[1] / "golden" / "spark-packed-v1.parquet"


def test_columns_come_back_where_they_were(spark, tables):
    docs = spark.read.parquet(str(tables["docs"]))
    frame = spill.spark.pack(docs, ["meta", "key"])
    assert frame.columns == ["id", "lang", "score", "tokens", "tags", "packed"]
    restored = spill.spark.unpack(frame.repartition(2))
    assert (restored.schema, rows_of(restored)) == (docs.schema, rows_of(docs))


@pytest.mark.slow
def test_an_outer_join_gives_nulls(spark, tables):
    docs, vectors = (spark.read.parquet(str(path)) for path in tables.values())
    left, right = spill.spark.pack(docs, "tokens", into="a"), spill.spark.pack(vectors, "vector")
    joined = left.join(right, "id", "full")
    with pytest.raises(spill.PlanError, match="found 2 packed columns"):
        spill.spark.unpack(joined)
    restored = spill.spark.unpack(spill.spark.unpack(joined, column="a"))
    plain = docs.join(vectors, "id", "full")
    assert rows_of(restored.select(plain.columns)) == rows_of(plain)


@pytest.mark.slow
def test_a_column_that_spill_packed(spark, tables, tmp_path):
    table = pq.read_table(tables["vectors"])
    pq.write_table(spill.pack(table, ["vector"]), tmp_path / "packed.parquet")
    frame = spark.read.parquet(str(tmp_path / "packed.parquet"))
    with pytest.raises(spill.PlanError, match="pass schema="):
        spill.spark.unpack(frame)
    restored = spill.spark.unpack(frame, schema=table.select(["vector"]).schema)
    assert rows_of(restored) == rows_of(spark.read.parquet(str(tables["vectors"])))


def test_a_stored_column_of_version_1(spark):
    restored = spill.spark.unpack(spark.read.parquet(str(GOLDEN)))
    assert restored.schema.simpleString() == "struct<v:array<int>,id:int,m:map<string,double>>"
    assert rows_of(restored) == ["(None, 2, {})", "([1, None, -3], 1, {'a': 0.5})"]


def test_bad_arguments(spark):
    frame = spark.sql("select 1 as id, array(1) as v, x'00' as Packed")
    with pytest.raises(spill.PlanError, match="already a column 'packed'"):
        spill.spark.pack(frame, "v")
    with pytest.raises(spill.PlanError, match="no column 'w'"):
        spill.spark.pack(frame, "w")
    with pytest.raises(spill.PlanError, match="not binary"):
        spill.spark.unpack(frame, column="id", schema=frame.schema)
    newer = frame.withMetadata("Packed", {"spill.packed": '{"version": 2}'})
    with pytest.raises(spill.CorruptDataError, match="version 2; a newer spill"):
        spill.spark.unpack(newer)


CONNECT = """
import spill, pytest
from pyspark.sql import SparkSession

settings = {"spark.ui.enabled": "false", "spark.connect.grpc.binding.address": "127.0.0.1"}
spark = SparkSession.builder.remote("local[2]").config(map=settings).getOrCreate()
frame = spark.range(50).selectExpr("array(id, null) as v", "id")
restored = spill.spark.unpack(spill.spark.pack(frame, "v").orderBy("id"))
assert (restored.schema, restored.collect()) == (frame.schema, frame.collect())
with pytest.raises(spill.PlanError, match="On Spark Connect, use spill.spark.pack"):
    spill.spark.lazy(spark, lambda: frame)
spark.stop()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_on_spark_connect(tmp_path):
    pytest.importorskip("grpc_status", reason="Spark Connect needs pyspark[connect]")
    done = subprocess.run(
        [sys.executable, "-c", CONNECT], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr

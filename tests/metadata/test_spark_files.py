"""Spark reads what we make of its files."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import spill
from support.spark import MARKS, pyspark

pytestmark = [*MARKS, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def spark():
    session = (
        pyspark.sql.SparkSession.builder.master("local[1]")
        .config("spark.ui.enabled", "false")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.sql.session.timeZone", "UTC")
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def through(spark, tmp_path):
    def written_and_read(plan):
        plan.write(path := tmp_path / "out.parquet", overwrite=True)
        return spark.read.parquet(str(path))

    return written_and_read


def test_columns_after_a_join_a_group_and_a_rename(spark, through, tmp_path):
    rows = spark.sql("SELECT id, id % 2 AS part, array(id, 7) AS items FROM range(4)")
    rows.write.partitionBy("part").parquet(folder := str(tmp_path / "in"))
    scan = spill.scan(folder).sort("id")
    plans = [
        scan,
        scan.rename(items="tokens"),
        scan.join(pa.table({"id": [1, 2], "name": ["a", "b"]}), "id", how="left"),
        scan.group_by("part").aggregate(n="count", items=("last", "items")),
    ]
    for plan in plans:
        found = [row.asDict() for row in through(plan).collect()]
        assert found == plan.to_reader().read_all().to_pylist()


def test_int96_instants(spark, through, tmp_path):
    texts = ["1969-12-31 23:59:59.999999", "2026-01-31 12:00:00.000001", "9999-12-31 00:00:00"]
    values = ", ".join(f"(TIMESTAMP '{text}')" for text in texts)
    spark.sql(f"VALUES {values} AS t(at)").write.parquet(folder := str(tmp_path / "in"))
    plan = spill.scan(folder).sort("at")
    instants = plan.to_reader().read_all()["at"].cast(pa.timestamp("us")).to_pylist()
    assert instants == list(map(datetime.datetime.fromisoformat, texts))
    assert [row[0] for row in through(plan).selectExpr("string(at)").collect()] == texts


def test_our_list_pages(through):
    rng, offsets = np.random.default_rng(0), np.arange(0, 300_001, 1000)
    items = {
        "deltas": rng.integers(0, 2**24, 300_000),
        "indices": rng.integers(0, 9, 300_000).astype(str),
        "plain": pa.array(rng.random(300_000), mask=rng.random(300_000) < 0.1),
    }
    table = pa.table({name: pa.ListArray.from_arrays(offsets, v) for name, v in items.items()})
    assert [row.asDict() for row in through(spill.scan(table)).collect()] == table.to_pylist()

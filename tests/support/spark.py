"""A local Spark, and plain Spark's answers to compare with."""

import os
import re
import shutil
import sys

import pytest

import spill

pyspark = pytest.importorskip("pyspark", reason="PySpark is not installed: see `make test-spark`")
needs_java = pytest.mark.skipif(
    not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="Spark needs Java"
)
# One JVM serves them all. PySpark leaves sockets to the collector, and warns of newer libraries.
MARKS = [
    needs_java,
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:::pyspark"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "3",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    # With it, plain Spark loses rows that have NaN or -0.0, and that its own filter would keep.
    "spark.sql.parquet.filterPushdown": "false",
    "spark.sql.session.timeZone": "Asia/Kolkata",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
}


def session(folder):
    """A task may fail once."""
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = SETTINGS | {"spark.sql.warehouse.dir": str(folder)}
    return pyspark.sql.SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate()


def rows_of(frame, is_ordered=False):
    rows = [repr(tuple(row)) for row in frame.collect()]
    return rows if is_ordered else sorted(rows)


def fates(job):
    """For each scan in turn: its heading, and each column's fate and the reason."""
    scans = [block.splitlines() for block in job.explain().split("\n\n")]
    return [
        (heading, {name: rest for name, *rest in (re.split("  +", e.strip()) for e in lines)})
        for heading, *lines in scans
    ]


def packed(job):
    return " | ".join(
        " ".join(name for name, (fate, _) in columns.items() if fate == "lazy")
        for _, columns in fates(job)
    ).strip()


def check(spark, query, output, *, is_ordered=False, lazy="always", **paths):
    """The same rows and schema as plain Spark's, as a frame and, given an output, in files."""
    plain = query(**{name: spark.read.parquet(str(path)) for name, path in paths.items()})
    job, expected = spill.spark.lazy(spark, query, lazy=lazy, **paths), rows_of(plain, is_ordered)
    assert expected, "the query shows nothing"
    frame = job.to_dataframe()
    assert frame.schema == plain.schema
    assert rows_of(frame, is_ordered) == expected
    if output is not None:
        assert job.write(output).rows == len(expected)
        written = spark.read.parquet(str(output))
        assert written.schema == plain.schema.toNullable()
        assert rows_of(written) == sorted(expected)
    return job

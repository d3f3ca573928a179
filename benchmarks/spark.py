"""Queries from Parquet to Parquet on `local[2]`, in plain Spark and with `spill.spark.lazy`.

Both share one session, which a first round warms. Shuffled bytes are Spark's own count. The peak
is that of the largest Python worker, read from the kernel.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from pyspark.sql import SparkSession, functions

import spill
from benchmarks.jobs import table_path
from benchmarks.report import peak_bytes, print_header, print_row, print_setting
from spill.runtime.compiling import load_all_kernels

QUERIES = {
    "repartition and sort `nested`": lambda nested, embeddings: nested.repartition(
        "key"
    ).sortWithinPartitions("key"),
    "join `nested` and `embeddings`": lambda nested, embeddings: nested.join(
        embeddings.select("id", "embedding"), "id"
    ),
    "sort `nested` by the size of `tokens`": lambda nested, embeddings: nested.repartition(
        "key"
    ).sortWithinPartitions(functions.size("tokens")),
    "sort `embeddings` by their first item": lambda nested, embeddings: embeddings.repartition(
        "key"
    ).sortWithinPartitions(embeddings.embedding[0]),
    "count each of the `tokens`": lambda nested, embeddings: (
        nested.select(functions.explode("tokens").alias("token")).groupBy("token").count()
    ),
}


def run_plain(spark, query, inputs, output: str) -> None:
    query(**{name: spark.read.parquet(path) for name, path in inputs.items()}).write.parquet(output)


def run_lazy(spark, query, inputs, output: str) -> None:
    spill.spark.lazy(spark, query, **inputs).write(output)


def shuffled_bytes(spark) -> int:
    context = spark._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    return context.statusStore().executorList(True).head().totalShuffleWrite()


def checksum(spark, output: str) -> tuple:
    """Of every value, as Spark reads it, in any order of rows."""
    frame = spark.read.parquet(output)
    hashes = frame.select(functions.xxhash64(functions.struct("*")).alias("hash"))
    return frame.schema, hashes.agg(functions.count("*"), functions.bit_xor("hash")).first()


def measure(spark, query, inputs, rounds: int, folder: Path) -> list[str]:
    runs, checksums = {run_plain: [], run_lazy: []}, []
    for round_number in range(rounds + 1):
        for run, measured in runs.items():
            os.sync()
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                bytes_before, started = shuffled_bytes(spark), time.perf_counter()
                run(spark, query, inputs, output := f"{scratch}/out")
                seconds, sent = time.perf_counter() - started, shuffled_bytes(spark) - bytes_before
                if round_number:
                    measured.append((seconds, sent))
                else:
                    checksums.append(checksum(spark, output))
    assert checksums[0] == checksums[1], checksums
    (plain, plain_bytes), (lazy, lazy_bytes) = (
        map(statistics.median, zip(*measured, strict=True)) for measured in runs.values()
    )
    return [
        *(f"{plain:.1f} s", f"{lazy:.1f} s", f"{plain / lazy:.2f}×"),
        *(f"{plain_bytes / 1e6:,.0f} MB", f"{lazy_bytes / 1e6:,.0f} MB"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queries", type=int, nargs="+", default=range(len(QUERIES)))
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    options = parser.parse_args()
    tables = "nested", "embeddings"
    inputs = {name: str(table_path(options.data, name, options.gigabytes)) for name in tables}
    load_all_kernels()
    print_setting(["lazyspill", "pyarrow", "pyspark"])

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.driver.memory": "4g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.legacy.allowHashOnMapType": "true",  # For the checksum.
    }
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    print_header(["Query", "Plain Spark", "With spill", "Speed", "Spark shuffles", "With spill"])
    for name, query in (list(QUERIES.items())[number] for number in options.queries):
        print_row(name, *measure(spark, query, inputs, options.rounds, options.data))
    workers = [each for each in psutil.Process().children(True) if "python" in each.name()]
    print(f"\nThe largest Python worker: {max(peak_bytes(w.pid) for w in workers) / 1e6:.0f} MB")
    spark.stop()


if __name__ == "__main__":
    main()

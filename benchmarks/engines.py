"""One job in one engine, as a whole process. Each imports only its own engine.

python -m benchmarks.engines ENGINE SETTING JOB LIMIT_BYTES OUTPUT INPUT...
"""

import os
import sys
from pathlib import Path

from benchmarks.catalog import JOBS, Job

# Each peer is tried with all of its settings, and the best one counts.
SETTINGS = {
    "spill": ["auto"],
    "spill-never": ["never"],
    "duckdb": ["all-threads", "one-thread"],
    "polars": ["streaming"],
    "datafusion": ["all-partitions", "one-partition"],
}
PEERS = "duckdb", "polars", "datafusion"
# With their default of over 100,000 rows, one row group of wide rows is larger than the limit.
_WIDE_ROW_GROUP = 8192

_RIGHT_COLUMNS = "b.key AS key_r, b.score AS score_r, b.source, b.embedding"
_SQL = {
    "sort": "SELECT * FROM a ORDER BY key",
    "pipeline": f"SELECT a.*, {_RIGHT_COLUMNS} FROM a JOIN b ON a.id = b.id ORDER BY a.key",
    "shuffle": "SELECT * FROM a ORDER BY random()",
    "distinct": "SELECT DISTINCT ON (key) * FROM a",
    "group": 'SELECT a."user", count(*) AS n, sum(quantity)::BIGINT AS total FROM a GROUP BY 1',
}
# With `ORDER BY random()`, DataFusion leaves neighbours together once it spills.
_DATAFUSION_SQL = _SQL | {
    "shuffle": "SELECT * EXCLUDE (draw) FROM (SELECT *, random() AS draw FROM a) ORDER BY draw"
}


def run_spill(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    """Under the CLI's limit on the whole process, since no one command joins and then sorts."""
    from spill.cli import configure_process

    configure_process()
    import spill
    from spill.cli.run import run

    plan = spill.scan(inputs[0])
    match job.operation:
        case "sort":
            plan = plan.sort("key")
        case "pipeline":
            plan = plan.join(spill.scan(inputs[1]), on="id", suffix="_r").sort("key")
        case "shuffle":
            plan = plan.shuffle(seed=1)
        case "distinct":
            plan = plan.distinct(on="key")
        case "group":
            plan = plan.group_by("user").aggregate(n="count", total=("sum", "quantity"))
    options = {"lazy": setting, "unordered": job.operation == "group", "spill_dir": output.parent}
    run(plan, output=str(output), memory=limit, stats=f"{output}.json", quiet=True, **options)


def run_duckdb(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    import duckdb

    config = {
        "memory_limit": f"{limit}B",
        "threads": 1 if setting == "one-thread" else os.cpu_count(),
        "preserve_insertion_order": False,
        "temp_directory": str(output.parent / "duckdb"),
    }
    connection = duckdb.connect(config=config)
    for name, path in zip("ab", inputs, strict=False):
        connection.read_parquet(path).create_view(name)
    rows = _WIDE_ROW_GROUP if job.has_wide_rows else None
    connection.sql(_SQL[job.operation]).write_parquet(
        str(output), compression="snappy", row_group_size=rows
    )


def run_polars(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    os.environ["POLARS_OOC_MEMORY_BUDGET_MB"] = str(limit // 10**6)
    os.environ["POLARS_OOC_SPILL_DIR"] = os.environ["POLARS_TEMP_DIR"] = str(
        output.parent / "polars"
    )
    import polars as pl

    frame = pl.scan_parquet(inputs[0])
    match job.operation:
        case "sort":
            frame = frame.sort("key")
        case "pipeline":
            frame = frame.join(pl.scan_parquet(inputs[1]), on="id", suffix="_r").sort("key")
        case "shuffle":
            frame = frame.sort(pl.col("id").hash(1))
        case "distinct":
            frame = frame.unique("key")
        case "group":
            frame = frame.group_by("user").agg(n=pl.len(), total=pl.col("quantity").sum())
    rows = _WIDE_ROW_GROUP if job.has_wide_rows else None
    frame.sink_parquet(output, compression="snappy", row_group_size=rows, engine=setting)


def run_datafusion(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    import datafusion

    runtime = datafusion.RuntimeEnvBuilder().with_fair_spill_pool(limit)
    options = {
        "datafusion.execution.target_partitions": 1
        if setting == "one-partition"
        else os.cpu_count(),
        "datafusion.execution.batch_size": 1024 if job.has_wide_rows else 8192,
        "datafusion.optimizer.prefer_hash_join": "false",
        "datafusion.execution.parquet.allow_single_file_parallelism": "false",
        "datafusion.execution.parquet.compression": "snappy",
    }
    if job.has_wide_rows:
        options["datafusion.execution.parquet.max_row_group_size"] = _WIDE_ROW_GROUP
    config = datafusion.SessionConfig({name: str(value) for name, value in options.items()})
    context = datafusion.SessionContext(config, runtime.with_disk_manager_specified(output.parent))
    for name, path in zip("ab", inputs, strict=False):
        context.register_parquet(name, path)
    quoted = str(output).replace("'", "''")
    query = _DATAFUSION_SQL[job.operation]
    context.sql(f"COPY ({query}) TO '{quoted}' STORED AS PARQUET").collect()


_RUNNERS = {
    "spill": run_spill,
    "spill-never": run_spill,
    "duckdb": run_duckdb,
    "polars": run_polars,
    "datafusion": run_datafusion,
}

if __name__ == "__main__":
    engine, setting, job, limit, output, *inputs = sys.argv[1:]
    _RUNNERS[engine](setting, JOBS[job], int(limit), Path(output), inputs)

"""One job in one engine, as a whole process. Each imports only its own engine.

python -m benchmarks.engines ENGINE SETTING JOB LIMIT_BYTES OUTPUT INPUT...

THREADS, in the environment, sets spill's.
"""

import os
import sys
from pathlib import Path
from typing import Any

from benchmarks import raw_jobs
from benchmarks.catalog import JOBS, Job

# Each peer is tried with all of its settings, and the best one counts.
SETTINGS = {
    "spill": ["auto"],
    "spill-never": ["never"],
    "spill-always": ["always"],
    "duckdb": ["all-threads", "one-thread"],
    "polars": ["streaming"],
    "datafusion": ["all-partitions", "one-partition"],
    "chdb": ["quarter", "half"],
}
PEERS = "duckdb", "polars", "datafusion", "chdb"
WITHOUT_RAW_JOBS = "datafusion", "chdb"
# With their default of over 100,000 rows, one row group of wide rows is larger than the limit.
_WIDE_ROW_GROUP = 8192
_ROOM_FOR_WIDE_BLOCKS_BYTES = 4_000_000_000

_RIGHT_COLUMNS = "b.key AS key_r, b.score AS score_r, b.source, b.embedding"
_SQL = {
    "sort": "SELECT * FROM a ORDER BY {keys}",
    "join": "SELECT a.*, b.* EXCLUDE (o_orderkey) FROM a JOIN b ON l_orderkey = o_orderkey",
    "pipeline": f"SELECT a.*, {_RIGHT_COLUMNS} FROM a JOIN b ON a.id = b.id ORDER BY a.key",
    "shuffle": "SELECT * FROM a ORDER BY random()",
    "distinct": "SELECT DISTINCT ON (key) * FROM a",
    "group": 'SELECT a."user", count(*) AS n, sum(quantity)::BIGINT AS total FROM a GROUP BY 1',
}
# With `ORDER BY random()`, DataFusion leaves neighbours together once it spills.
_DATAFUSION_SQL = _SQL | {
    "shuffle": "SELECT * EXCLUDE (draw) FROM (SELECT *, random() AS draw FROM a) ORDER BY draw"
}
_CHDB_SQL = _SQL | {
    "join": _SQL["join"].replace("EXCLUDE", "EXCEPT"),
    "pipeline": _SQL["pipeline"].replace("b.source, b.embedding", "source, embedding"),
    "shuffle": "SELECT * FROM a ORDER BY rand64()",
    "distinct": "SELECT * FROM a LIMIT 1 BY key",
    "group": "SELECT user, count() AS n, sum(quantity) AS total FROM a GROUP BY user",
}


def _query(queries: dict[str, str], job: Job) -> str:
    return queries[job.operation].format(keys=", ".join(job.sort_keys))


def run_spill(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    """Under the CLI's limit on the whole process, since no one command joins and then sorts."""
    from spill.cli import configure_process

    configure_process()
    import spill
    from spill.cli.run import run

    plan = raw_jobs.in_spill(job.operation, inputs) if job.is_raw else spill.scan(inputs[0])
    match job.operation:
        case "sort":
            plan = plan.sort(*job.sort_keys)
        case "join":
            plan = plan.join(spill.scan(inputs[1]), left_on="l_orderkey", right_on="o_orderkey")
        case "pipeline":
            plan = plan.join(spill.scan(inputs[1]), on="id", suffix="_r").sort("key")
        case "shuffle":
            plan = plan.shuffle(seed=1)
        case "distinct":
            plan = plan.distinct(on="key")
        case "group":
            plan = plan.group_by("user").aggregate(n="count", total=("sum", "quantity"))
    options: dict[str, Any] = {"lazy": setting}
    options["unordered"] = job.operation in ("group", "join", "recommender")
    if key := raw_jobs.FOLDER_KEYS.get(job.operation):
        options["partition_by"] = [key]
    options |= {"spill_dir": output.parent, "threads": int(os.environ.get("THREADS", 0)) or None}
    options |= {"compression": job.compression} if job.suffix == ".parquet" else {}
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
    if job.is_raw:
        query = raw_jobs.in_duckdb(connection, job.operation, inputs)
    else:
        query = _query(_SQL, job)
        for name, path in zip("ab", inputs, strict=False):
            connection.read_parquet(path).create_view(name)
    options = f"FORMAT parquet, COMPRESSION {job.compression}"
    options += ", COMPRESSION_LEVEL 1" * (job.compression == "zstd")
    options += f", ROW_GROUP_SIZE {_WIDE_ROW_GROUP}" * job.has_wide_rows
    if key := raw_jobs.FOLDER_KEYS.get(job.operation):
        options += f", PARTITION_BY {key}"
    connection.execute(f"COPY ({query}) TO ? ({options})", [str(output)])


def run_polars(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    os.environ["POLARS_OOC_MEMORY_BUDGET_MB"] = str(limit // 10**6)
    os.environ["POLARS_OOC_SPILL_DIR"] = os.environ["POLARS_TEMP_DIR"] = str(
        output.parent / "polars"
    )
    import polars as pl

    frame = raw_jobs.in_polars(job.operation, inputs) if job.is_raw else pl.scan_parquet(inputs[0])
    match job.operation:
        case "sort":
            frame = frame.sort(job.sort_keys)
        case "join":
            frame = frame.join(
                pl.scan_parquet(inputs[1]), left_on="l_orderkey", right_on="o_orderkey"
            )
        case "pipeline":
            frame = frame.join(pl.scan_parquet(inputs[1]), on="id", suffix="_r").sort("key")
        case "shuffle":
            frame = frame.sort(pl.col("id").hash(1))
        case "distinct":
            frame = frame.unique("key")
        case "group":
            frame = frame.group_by("user").agg(n=pl.len(), total=pl.col("quantity").sum())
    rows = _WIDE_ROW_GROUP if job.has_wide_rows else None
    level = 1 if job.compression == "zstd" else None  # As spill's, and faster than the default.
    key = raw_jobs.FOLDER_KEYS.get(job.operation)
    frame.sink_parquet(
        pl.PartitionBy(output, key=key, include_key=False) if key else output,
        compression=job.compression,
        compression_level=level,
        row_group_size=rows,
        engine=setting,
    )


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
        "datafusion.execution.parquet.compression": job.compression.replace("zstd", "zstd(1)"),
    }
    if job.has_wide_rows:
        options["datafusion.execution.parquet.max_row_group_size"] = _WIDE_ROW_GROUP
    config = datafusion.SessionConfig({name: str(value) for name, value in options.items()})
    context = datafusion.SessionContext(config, runtime.with_disk_manager_specified(output.parent))
    for name, path in zip("ab", inputs, strict=False):
        context.register_parquet(name, path)
    quoted = str(output).replace("'", "''")
    query = _query(_DATAFUSION_SQL, job)
    context.sql(f"COPY ({query}) TO '{quoted}' STORED AS PARQUET").collect()


def run_chdb(setting: str, job: Job, limit: int, output: Path, inputs: list[str]) -> None:
    """It spills past a share of the limit. A hard limit would only make it fail."""
    from chdb import session

    def file(path: object) -> str:
        return "file('{}', Parquet)".format(str(path).replace("\\", "\\\\").replace("'", "\\'"))

    settings: dict[str, object] = {
        "input_format_parquet_memory_high_watermark": limit // 8,
        "output_format_parquet_compression_method": f"'{job.compression}'",
        "output_format_compression_level": 1,
    }
    for step in ("sort", "group_by", "join"):
        settings[f"max_bytes_before_external_{step}"] = limit // {"quarter": 4, "half": 2}[setting]
        settings[f"max_bytes_ratio_before_external_{step}"] = 0
    if job.has_wide_rows and limit < _ROOM_FOR_WIDE_BLOCKS_BYTES:
        settings |= dict.fromkeys(["max_block_size", "input_format_parquet_max_block_size"], 2048)
        settings["output_format_parquet_row_group_size"] = _WIDE_ROW_GROUP
    with session.Session(str(output.parent / "chdb")) as database:
        for name, value in settings.items():
            database.query(f"SET {name} = {value}")
        for name, path in zip("ab", inputs, strict=False):
            database.query(f"CREATE VIEW {name} AS SELECT * FROM {file(path)}")
        database.query(f"INSERT INTO FUNCTION {file(output)} {_query(_CHDB_SQL, job)}")


_RUNNERS = {
    "spill": run_spill,
    "spill-never": run_spill,
    "spill-always": run_spill,
    "duckdb": run_duckdb,
    "polars": run_polars,
    "datafusion": run_datafusion,
    "chdb": run_chdb,
}

if __name__ == "__main__":
    engine, setting, job, limit, output, *inputs = sys.argv[1:]
    _RUNNERS[engine](setting, JOBS[job], int(limit), Path(output), inputs)

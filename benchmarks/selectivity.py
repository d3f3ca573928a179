"""Filtered scans, from 0.1% of the rows to all of them, with late materialization and without.

Each engine runs in a process of its own, and reads every column of the matching rows as Arrow
batches. A scan of the file has been run before the clock starts, so start-up is left out.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

PEERS = "duckdb", "polars", "datafusion"
SELECTIVITIES = 0.001, 0.01, 0.1, 0.5, 1
_MEMORY_BYTES = 512_000_000

# Takes a column and a bound, and returns the batches of the rows below the bound.
Scan = Callable[[str, float], Iterable[Any]]


def spill_scan(path: str, is_late: bool) -> Scan:
    from spill.cli import configure_process

    configure_process()
    import pyarrow.compute as pc

    import spill
    from spill_memory import system

    system.keep_free_heap()
    return lambda column, bound: (
        spill.scan(path, late_materialization=is_late)
        .filter(pc.field(column) < bound)
        .to_reader(memory=_MEMORY_BYTES)
    )


def duckdb_scan(path: str) -> Scan:
    import duckdb

    connection = duckdb.connect(config={"memory_limit": f"{_MEMORY_BYTES}B"})
    return lambda column, bound: (
        connection.read_parquet(path).filter(f"{column} < {bound}").to_arrow_reader(8192)
    )


def polars_scan(path: str) -> Scan:
    import polars as pl

    return lambda column, bound: (
        pl.scan_parquet(path).filter(pl.col(column) < bound).collect_batches(engine="streaming")
    )


def datafusion_scan(path: str) -> Scan:
    import datafusion

    config = datafusion.SessionConfig({"datafusion.execution.parquet.pushdown_filters": "true"})
    context = datafusion.SessionContext(config)
    return lambda column, bound: (
        batch.to_pyarrow()
        for batch in context.read_parquet(path)
        .filter(datafusion.col(column) < bound)
        .execute_stream()
    )


_SCANS: dict[str, Callable[[str], Scan]] = {
    "late": lambda path: spill_scan(path, True),
    "off": lambda path: spill_scan(path, False),
    "duckdb": duckdb_scan,
    "polars": polars_scan,
    "datafusion": datafusion_scan,
}


def serve(engine: str, path: str) -> None:
    """Time each scan that standard input asks for."""
    scan = _SCANS[engine](path)
    for line in sys.stdin:
        started = time.perf_counter()
        rows = sum(map(len, scan(*json.loads(line))))
        print(json.dumps([time.perf_counter() - started, rows]), flush=True)


class Engine:
    def __init__(self, name: str, path: Path) -> None:
        command = [sys.executable, "-m", "benchmarks.selectivity", "--serve", name, str(path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.run("score", 0.01)

    def run(self, column: str, bound: float) -> tuple[float, int]:
        print(json.dumps([column, bound]), file=self._process.stdin, flush=True)
        return tuple(json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.communicate()


def payload_share(path: Path, column: str, bound: float) -> float:
    """Of the bytes that the other columns take in a Parquet file, those that were read."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    import spill

    metadata = pq.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
    total_bytes = sum(c.total_compressed_size for c in chunks if c.path_in_schema != column)
    with spill.open_reader(path, memory=_MEMORY_BYTES) as reader:
        reader.set_read_schema(predicate=pc.field(column) < bound)
        sum(map(len, reader))
    return reader.metrics.payload_bytes / total_bytes


def sweep(name: str, options: argparse.Namespace) -> None:
    import pyarrow.parquet as pq

    from benchmarks.jobs import table_path
    from benchmarks.report import print_row

    parquet, ours = (
        table_path(options.data, name, options.gigabytes, suffix)
        for suffix in (".parquet", ".spill")
    )
    os.sync()
    table = pq.read_table(parquet, columns=["id", "score"])
    engines = {
        (mode, path): Engine(mode, path) for path in (ours, parquet) for mode in ("late", "off")
    }
    engines |= {(peer, parquet): Engine(peer, parquet) for peer in options.peers}
    for pattern, column in (("scattered", "score"), ("clustered", "id")):
        for share in options.selectivities:
            bound = share if column == "score" else round(share * len(table))
            expected_rows = int((table[column].to_numpy() < bound).sum())
            times: dict[tuple[str, Path], list[float]] = {key: [] for key in engines}
            for _ in range(options.rounds):
                for key, engine in engines.items():
                    seconds, rows = engine.run(column, bound)
                    assert rows == expected_rows, (key, rows, expected_rows)
                    times[key].append(seconds)
            late, off, late_parquet, off_parquet, *peers = map(statistics.median, times.values())
            fastest, peer = min(zip(peers, options.peers, strict=True), default=(0, "none"))
            print_row(
                f"{name}, {pattern}",
                f"{share:.1%}",
                f"{late:.3f} s",
                f"{off / late:.2f}×",
                f"{fastest / late:.1f}× ({peer})",
                f"{late_parquet:.3f} s",
                f"{off_parquet / late_parquet:.2f}×",
                f"{fastest / late_parquet:.1f}×",
                f"{payload_share(parquet, column, bound):.1%}",
            )
    for engine in engines.values():
        engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["nested", "embeddings"])
    parser.add_argument("--selectivities", nargs="+", type=float, default=SELECTIVITIES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)

    from benchmarks.report import print_header, print_setting

    print_setting(["lazyspill", "pyarrow", *options.peers])
    against = ["Against the switch off", "Against the fastest peer's Parquet"]
    print_header(["Table", "Rows", ".spill", *against, "Parquet", *against, "Payload read"])
    for name in options.tables:
        sweep(name, options)
    return None


if __name__ == "__main__":
    main()

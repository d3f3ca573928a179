"""The `nested` sort on a local cluster, in spill and in dask.dataframe, and what a group sends.

Each run has a new cluster. Its workers' peaks, and the bytes that cross the loopback interface, are
read from the kernel.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import distributed
import numpy as np
import pyarrow.parquet as pq

import spill
from benchmarks.jobs import table_path
from benchmarks.report import peak_bytes, print_header, print_row, print_setting
from spill.runtime.compiling import load_all_kernels
from spill.runtime.options import ProcessLimit
from spill_memory import parse_size


@contextmanager
def new_cluster(workers: int) -> Iterator[distributed.Client]:
    """`Client.restart` is no substitute: its workers sometimes never come back."""
    # Dask gets no memory limit, since it would kill a worker that went over.
    settings = {"memory_limit": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(
        workers, threads_per_worker=1, silence_logs=logging.ERROR, **settings
    )
    with cluster, distributed.Client(cluster) as client:
        yield client


def sort_with_spill(client, source: Path, output: Path, limit_bytes: int) -> None:
    spill.scan(source).sort("key").write(
        f"{output}/", client=client, memory=ProcessLimit(limit_bytes)
    )


def sort_with_dask(client, source: Path, output: Path, limit_bytes: int) -> None:
    """Arrow-backed columns spare it Python objects, and a partition for each row group memory.

    Its default shuffle, p2p, fails on these nested columns, whether they are Arrow's or objects.
    """
    import dask.dataframe as dd

    frame = dd.read_parquet(source, dtype_backend="pyarrow", split_row_groups=True)
    options = {"schema": pq.read_schema(source), "write_index": False, "compression": "snappy"}
    frame.sort_values("key", shuffle_method="tasks").to_parquet(
        output, name_function="part-{:05}.parquet".format, **options
    )


ENGINES = {"spill": sort_with_spill, "dask.dataframe": sort_with_dask}


def describe_group(client, source: Path, folder: Path, limit_bytes: int) -> str:
    plan = spill.scan(source).group_by("source").aggregate(n="count", mean=("mean", "score"))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        stats = plan.write(f"{scratch}/out/", client=client, memory=ProcessLimit(limit_bytes))
    return (
        f"Grouping `flat` into {stats.rows} rows read {stats.input_bytes / 1e6:,.0f} MB, "
        f"and exchanged {stats.exchanged_bytes / 1e3:,.0f} KB."
    )


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def check(source: Path, output: Path) -> None:
    """The keys and ids in full, and every column of the first rows."""
    expected = pq.read_table(source, columns=["id", "key"]).sort_by("key")
    assert pq.read_table(output, columns=["id", "key"]).cast(expected.schema).equals(expected)
    first = next(pq.ParquetFile(min(output.iterdir())).iter_batches(2000))
    rows = pq.read_table(source, filters=[("id", "in", np.asarray(first["id"]))]).sort_by("key")
    assert rows.to_pylist() == first.to_pylist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--memory", type=parse_size, default="512MB", help="for each spill worker")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    options = parser.parse_args()
    source = table_path(options.data, "nested", options.gigabytes)
    load_all_kernels()
    print_setting(["lazyspill", "pyarrow", "dask", "pandas"])

    runs: dict[str, list[tuple[float, int, int]]] = {name: [] for name in ENGINES}
    for round_number in range(options.rounds):
        for name, sort in ENGINES.items():
            with (
                new_cluster(options.workers) as client,
                tempfile.TemporaryDirectory(dir=options.data) as scratch,
            ):
                os.sync()
                bytes_before, started = loopback_bytes(), time.perf_counter()
                sort(client, source, output := Path(scratch, "sorted"), options.memory)
                seconds, sent = time.perf_counter() - started, loopback_bytes() - bytes_before
                peak = max(map(peak_bytes, client.run(os.getpid).values()))
                runs[name].append((seconds, peak, sent))
                if not round_number:
                    check(source, output)
    flat = table_path(options.data, "flat", options.gigabytes)
    with new_cluster(options.workers) as client:
        group = describe_group(client, flat, options.data, options.memory)
    print_header(["Engine", "Time", "Largest worker's peak", "Bytes between processes"])
    for name, measured in runs.items():
        seconds, peaks, sent = zip(*measured, strict=True)
        megabytes = (f"{value / 1e6:,.0f} MB" for value in (max(peaks), statistics.median(sent)))
        print_row(name, f"{statistics.median(seconds):.1f} s", *megabytes)
    print(f"\n{group}")


if __name__ == "__main__":
    main()

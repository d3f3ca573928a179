"""The same sort at two sizes: does memory stay put, and do time and disk grow in proportion?

The larger table is written just before it is sorted, and deleted after.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.report import print_header, print_row, print_setting
from spill_stress.measure import measure

_PROBE_BYTES = 4_000_000_000


def disk_speeds(folder: Path) -> tuple[float, float]:
    """Bytes a second, written and then read in order, past the page cache."""
    block = os.urandom(8 << 20)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        started = time.perf_counter()
        for _ in range(_PROBE_BYTES // len(block)):
            file.write(block)
        os.fsync(file.fileno())
        written = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size, _ = file.tell(), file.seek(0)
        while file.read(len(block)):
            pass
        return size / (written - started), size / (time.perf_counter() - written)


def check_sorted(source: Path, output: Path) -> None:
    """Every id is there with its own key, and in order."""

    def digest(path: Path, must_ascend: bool) -> tuple[int, int]:
        rows, total, last = 0, 0, -(2**63)
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                ids, keys = (c.to_numpy() for c in file.read_row_group(group, ["id", "key"]))
                assert not must_ascend or (last <= keys[0] and (keys[1:] >= keys[:-1]).all())
                rows, last = rows + len(ids), keys[-1]
                total += int(((ids + 1) * keys).view(np.uint64).sum())
        return rows, total % 2**64

    assert digest(source, False) == digest(output, True)


def sort(name: str, gigabytes: float, folder: Path, speeds: tuple[float, float]) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, output, stats, timeline = (
            Path(scratch, each) for each in ("in.parquet", "out.parquet", "s.json", "t.json")
        )
        workloads.write(name, gigabytes, str(source))
        os.sync()
        options = (
            "--memory",
            "512MB",
            "--spill-dir",
            scratch,
            "--stats",
            stats,
            "--timeline",
            timeline,
        )
        command = sys.executable, "-m", "spill", "sort", source, "-o", output, "--by", "key"
        run = measure([*command, *options], timeout=7200)
        assert run.exit_code == 0, run.output
        check_sorted(source, output)
        result, samples = json.loads(stats.read_text()), json.loads(timeline.read_text())["samples"]
    read_bytes = result["input_bytes"] + result["spilled_bytes"]
    written_bytes = result["output_bytes"] + result["spilled_bytes"]
    print_row(
        f"{name}, {gigabytes:g} GB",
        f"{run.peak_bytes / 1e6:,.0f} MB",
        f"{run.seconds / gigabytes:.1f}",
        f"{(written_bytes / speeds[0] + read_bytes / speeds[1]) / gigabytes:.1f}",
        f"{max(sample['disk_bytes'] for sample in samples) / (gigabytes * 1e9):.2f}",
        f"{result['runs']}, {result['intermediate_merges']}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["embeddings", "flat"])
    parser.add_argument("--gigabytes", nargs="+", type=float, default=[2, 20])
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    options = parser.parse_args()
    options.data.mkdir(exist_ok=True)
    print_setting(["lazyspill", "pyarrow"])
    speeds = disk_speeds(options.data)
    print("The disk writes {:,.0f} MB/s and reads {:,.0f} MB/s.\n".format(*np.divide(speeds, 1e6)))
    cells = "Peak memory", "Seconds a GB", "The disk's alone", "Peak spill / input", "Runs, merges"
    print_header(["Sort", *cells])
    for name in options.tables:
        for gigabytes in options.gigabytes:
            sort(name, gigabytes, options.data, speeds)


if __name__ == "__main__":
    main()

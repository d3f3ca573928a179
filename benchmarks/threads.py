"""How much of a job is serial. On a machine of few cores, these shares stand in for scaling."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.catalog import JOBS, Job
from benchmarks.jobs import table_path
from benchmarks.report import print_header, print_row, print_setting

_SAMPLES_A_SECOND = 100


def _command(job: Job, limit_bytes: int, output: Path, inputs: list[Path]) -> list[str]:
    arguments = "spill", "auto", job.name, limit_bytes, output, *inputs
    return [sys.executable, "-m", "benchmarks.engines", *map(str, arguments)]


def _thread_seconds(process: subprocess.Popen[bytes]) -> list[float]:
    """The CPU time of each of its threads, watched until it ends."""
    ticks = {}
    while process.poll() is None:
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                fields = (thread / "stat").read_text().rpartition(")")[2].split()
                ticks[thread.name] = int(fields[11]) + int(fields[12])
        time.sleep(0.05)
    assert process.returncode == 0
    return [each / os.sysconf("SC_CLK_TCK") for each in ticks.values()]


def busiest_threads_share(command: list[str]) -> float:
    with subprocess.Popen(command, env=os.environ | {"THREADS": "16"}) as process:
        seconds = _thread_seconds(process)
    return max(seconds) / sum(seconds)


def gils_share(command: list[str], profile: Path) -> float:
    """Sampling overstates it when the thread that holds it is preempted."""
    spy = Path(sys.executable).with_name("py-spy")
    options = f"record --gil --nonblocking --rate {_SAMPLES_A_SECOND} --format raw".split()
    with subprocess.Popen(command, env=os.environ | {"THREADS": "2"}) as process:
        time.sleep(0.1)  # It can attach only once the interpreter has started.
        spying = [spy, *options, "--pid", str(process.pid), "-o", profile]
        with subprocess.Popen(spying, stdout=subprocess.DEVNULL):
            seconds = _thread_seconds(process)
    samples = sum(int(line.rpartition(" ")[2]) for line in profile.read_text().splitlines())
    return samples / _SAMPLES_A_SECOND / sum(seconds)


def main() -> None:
    usual = ["sort-embeddings", "sort-nested", "sort-flat", "group-flat"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=usual)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    options = parser.parse_args()
    print_setting(["lazyspill", "pyarrow", "py-spy"])
    print_header(["Job", "The GIL, on 2 threads at 512 MB", "The busiest of 16 threads, at 2 GB"])
    for job in map(JOBS.__getitem__, options.jobs):
        inputs = [table_path(options.data, name, options.gigabytes) for name in job.tables]
        with tempfile.TemporaryDirectory(dir=options.data) as scratch:
            first, second, profile = (Path(scratch, n) for n in ("1.parquet", "2.parquet", "spy"))
            gil = gils_share(_command(job, 512_000_000, first, inputs), profile)
            busiest = busiest_threads_share(_command(job, 2_000_000_000, second, inputs))
        print_row(job.name, f"{gil:.0%}", f"{busiest:.0%}")


if __name__ == "__main__":
    main()

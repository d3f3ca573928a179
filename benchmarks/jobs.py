"""Whole jobs, from files to files, in spill and in its peers under the same memory limit."""

import argparse
import functools
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import spill
from benchmarks import targets, workloads
from benchmarks.catalog import JOBS, TPC_H, Job
from benchmarks.engines import PEERS, SETTINGS, WITHOUT_RAW_JOBS
from benchmarks.journal import Entry, Journal
from benchmarks.raw_data import RAW_DATA
from benchmarks.raw_jobs import ExpectedOfRawJob
from benchmarks.report import print_header, print_row, print_setting
from benchmarks.verify import Expected, default_parquet_bytes
from spill.runtime.compiling import load_all_kernels
from spill_memory import parse_size
from spill_stress.measure import measure

_BEATEN = "is slower"


def table_path(folder: Path, name: str, gigabytes: float, suffix: str = ".parquet") -> Path:
    write_raw, suffix = RAW_DATA.get(name, (None, suffix))
    path = folder / f"{name}-{gigabytes:g}GB{suffix}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = folder / f"unfinished{suffix}"
        if write_raw:
            shutil.rmtree(unfinished, ignore_errors=True)
            write_raw(unfinished, gigabytes)
        elif suffix == ".spill":
            parquet = table_path(folder, name, gigabytes)
            spill.scan(parquet).write(unfinished, memory="512MB", overwrite=True)
        elif name == "vectors":  # The embeddings with a fixed size, as Polars writes them.
            import polars as pl

            frame = pl.scan_parquet(table_path(folder, "embeddings", gigabytes))
            frame.cast({"embedding": pl.Array(pl.Float32, 768)}).sink_parquet(unfinished)
        elif name in TPC_H:  # Its scale factor is about its size in GB.
            with unfinished.open("wb") as file:
                generator = Path(sys.executable).with_name("tpchgen-cli")
                options = "--scale-factor", f"{gigabytes:g}", "--tables", name, "--stdout"
                subprocess.run([generator, "parquet", *options], stdout=file, check=True)
        else:
            workloads.write(name, gigabytes, str(unfinished))
        unfinished.rename(path)
    return path


def run_once(
    entry: Entry,
    job: Job,
    limit_bytes: int,
    inputs: list[Path],
    expected: Callable[[], Expected | ExpectedOfRawJob],
    options: argparse.Namespace,
    seconds_to_beat: float,
) -> None:
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        output = Path(scratch, f"output{job.suffix}")
        arguments = entry.engine, entry.setting, job.name, limit_bytes, output, *inputs
        os.sync()  # Nobody pays for the writes of the run before, nor for what it pushed out.
        for path in (file for each in inputs for file in [*each.glob("*")] or [each]):
            with path.open("rb") as file:
                while not job.is_cold and file.read(1 << 24):
                    pass
                if job.is_cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        command = sys.executable, "-m", "benchmarks.engines", *arguments
        timeout = math.ceil(min(options.timeout, seconds_to_beat))
        # A peer that is stopped cannot clear its temporary files.
        run = measure(command, {"TMPDIR": scratch}, timeout)
        if run.exit_code:
            late = "times out" if timeout == options.timeout else _BEATEN
            entry.failure = late if run.seconds >= timeout else "fails"
            reason = (run.output.strip().splitlines() or [f"exit code {run.exit_code}"])[-1]
            print(f"{job.name}, {entry.engine}, {entry.setting}: {reason[:200]}", file=sys.stderr)
        elif not entry.runs and (
            problem := expected().problem_with(output, entry.engine != "chdb")
        ):
            entry.failure = f"output {problem}"
        elif (stats := Path(f"{output}.json")).exists():
            entry.stats = json.loads(stats.read_text())
            if not entry.runs and job.has_peers and entry.engine == "spill" and output.is_file():
                entry.size_ratio = output.stat().st_size / default_parquet_bytes(
                    output, job.compression
                )
        entry.runs.append(run)


def fastest(entries: list[Entry]) -> Entry:
    return min(entries, key=lambda entry: (entry.seconds, entry.failure != _BEATEN))


def take_turns(
    contenders: dict[str, list[Entry]], rounds: int, run: Callable[[Entry], None]
) -> dict[str, Entry]:
    """Tries every setting of each engine once, and then repeats each engine's best."""
    for entry in itertools.chain(*contenders.values()):
        if not entry.runs:
            run(entry)
    for runs_due in range(2, rounds + 1):
        for entries in contenders.values():
            # A setting can finish once and fail the next time. The next best then catches up.
            while not (best := fastest(entries)).failure and len(best.runs) < runs_due:
                run(best)
    return {engine: fastest(entries) for engine, entries in contenders.items()}


def compare(job: Job, options: argparse.Namespace) -> dict[str, Entry]:
    return next(compare_under([job.limit_bytes or options.memory], job, options))


def compare_under(
    limits: Iterable[int], job: Job, options: argparse.Namespace
) -> Iterator[dict[str, Entry]]:
    inputs = [table_path(options.data, name, options.gigabytes, job.suffix) for name in job.tables]
    expected = functools.cache(
        lambda: ExpectedOfRawJob(job.operation, inputs) if job.is_raw else Expected(job, inputs)
    )
    for limit_bytes in limits:
        yield _compare(replace(job, limit_bytes=None), limit_bytes, inputs, expected, options)


def _compare(
    job: Job,
    limit_bytes: int,
    inputs: list[Path],
    expected: Callable[[], Expected | ExpectedOfRawJob],
    options: argparse.Namespace,
) -> dict[str, Entry]:
    reused = SETTINGS if options.resume else PEERS if options.saved_peers else ()
    journal = Journal(options.data / "runs.json", reused)
    conditions = f"{job.name}, {options.gigabytes:g} GB in {limit_bytes}"
    ours = ["spill", *["spill-never"] * (job.operation == "pipeline")]
    ours += ["spill-always"] * job.is_cold
    contenders = {
        engine: [journal.entry(conditions, engine, setting) for setting in SETTINGS[engine]]
        for engine in (options.engines if job.has_peers else ours)
        if not (job.is_raw and engine in WITHOUT_RAW_JOBS)
    }

    def run(entry: Entry) -> None:
        engines = PEERS if options.race else [entry.engine]  # A setting races its engine's others.
        rivals = (each for peer in engines for each in contenders.get(peer, ()) if each.runs)
        times = [each.seconds for each in rivals if each is not entry and entry.engine in PEERS]
        run_once(entry, job, limit_bytes, inputs, expected, options, min(times, default=math.inf))
        journal.record(conditions, entry)

    return take_turns(contenders, options.rounds, run)


def parser_of(description: str, jobs: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=jobs)
    parser.add_argument("--engines", nargs="+", choices=SETTINGS, default=["spill", *PEERS])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one run")
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--resume", action="store_true", help="keep every run that was saved")
    parser.add_argument("--saved-peers", action="store_true", help="keep the peers' saved runs")
    return parser


def main() -> None:
    parser = parser_of(__doc__, list(JOBS))
    parser.add_argument("--memory", type=parse_size, default="512MB")
    parser.add_argument("--race", action="store_true", help="stop a peer that another has beaten")
    options = parser.parse_args()

    assert spill.scan  # This declares every kernel, so that no run has to compile.
    load_all_kernels()
    peers = [engine for engine in options.engines if engine in PEERS]
    print_setting(["lazyspill", "pyarrow", *peers])
    engines = list(dict.fromkeys([*options.engines, "spill-never", "spill-always"]))
    print_header(["Job", *engines, "Encoded / decoded values"])
    results = {}
    for name in options.jobs:
        results[name] = entries = compare(JOBS[name], options)
        stats = entries["spill"].stats if "spill" in entries else {}
        counts = stats and f"{stats['values_encoded']:,} / {stats['values_decoded']:,}"
        cells = (
            entries[e].cell(JOBS[name].limit_bytes or options.memory) if e in entries else ""
            for e in engines
        )
        print_row(name, *cells, counts or "")
    print()
    print_header(["Measure", "Result", "Target", ""])
    for row in itertools.chain(
        targets.of_jobs(results),
        targets.of_starting(options.data) if len(results) == len(JOBS) else (),
    ):
        print_row(*row)


if __name__ == "__main__":
    main()

"""The project's speed and size targets, each beside what one run of the jobs measured."""

import math
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.engines import PEERS
from benchmarks.journal import Entry
from spill_stress.measure import measure

Row = tuple[str, str, str, str]

_AGAINST_PEERS = {
    **dict.fromkeys(["convert", "corpus", "recommender"], 1),
    "sort-embeddings": 3,
    "sort-vectors": 2,
    "sort-nested": 2.75,
    "sort-text": 2,
    "sort-lineitem": 1.3,
    "join-lineitem": 1,
    "sort-embeddings@8GB": 1,
    "sort-flat@8GB": 1,
    "pipeline": 3.5,
    "shuffle-embeddings": 3,
    "shuffle-nested": 1.75,
    "distinct-embeddings": 1.75,
    "distinct-nested": 1.75,
    "sort-flat": 2,
    "group-flat": 1.2,
}
_ONE_KERNEL = """
import numba, pyarrow

@numba.njit(cache=True)
def double(number):
    return 2 * number

double(1)
"""
_STARTS = 7


def _row(what: str, value: float, target: float, *, at_most: bool = False, unit: str = "×") -> Row:
    verdict = "met" if (value <= target if at_most else value >= target) else "missed"
    shown = f"{value:.2f}{unit}" if math.isfinite(value) else "the other side fails"
    return what, shown, f"{'at most ' * at_most}{target:g}{unit}", verdict


def of_jobs(results: Mapping[str, Mapping[str, Entry]]) -> Iterator[Row]:
    """Only those whose jobs were run. A peer counts even if it broke the limit."""

    def seconds(job: str, *engines: str) -> float:
        entries = results.get(job, {})
        return min((entries[each].seconds for each in engines if each in entries), default=math.nan)

    ratios = [
        (f"{job}, against the fastest peer", seconds(job, *PEERS) / seconds(job, "spill"), target)
        for job, target in _AGAINST_PEERS.items()
    ]
    ipc, lazy, cold = "pipeline.arrow", "sort-nested.spill", "sort-embeddings-cold"
    ratios += [
        (f"{cold}, against spilling", seconds(cold, "spill-always") / seconds(cold, "spill"), 0.9),
        (f"{ipc}, against never packing", seconds(ipc, "spill-never") / seconds(ipc, "spill"), 2),
        (
            f"{lazy}, against the fastest peer's Parquet",
            seconds("sort-nested", *PEERS) / seconds(lazy, "spill"),
            6,
        ),
    ]
    yield from (_row(*each) for each in ratios if not math.isnan(each[1]))
    floor = seconds("sort-embeddings", "spill") / seconds("copy-embeddings", "spill")
    if not math.isnan(floor):
        yield _row("sort-embeddings' time, against only copying", floor, 1.3, at_most=True)
    ours = (entries["spill"] for entries in results.values() if "spill" in entries)
    if sizes := [entry.size_ratio for entry in ours if entry.size_ratio]:
        yield _row(
            "the largest Parquet output, against pyarrow's default", max(sizes), 1.1, at_most=True
        )


def of_starting(folder: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, script = Path(scratch, "ten.parquet"), Path(scratch, "one_kernel.py")
        pq.write_table(pa.table({"key": range(10, 0, -1)}), source)
        script.write_text(_ONE_KERNEL)
        options = "-o", f"{scratch}/sorted.parquet", "--by", "key", "--overwrite"
        sort, cache = (
            [sys.executable, "-m", "spill", "sort", source, *options],
            {"SPILL_CACHE_DIR": scratch},
        )
        first, _ = measure(sort, cache), measure([sys.executable, script])
        runs = [(measure(sort, cache), measure([sys.executable, script])) for _ in range(_STARTS)]
    assert not any(run.exit_code for pair in runs for run in (first, *pair))
    ours, theirs = (
        statistics.median(run.seconds for run in side) for side in zip(*runs, strict=True)
    )
    yield _row("a ten-row sort, against loading one numba kernel", ours / theirs, 1.5, at_most=True)
    yield _row("the first compile", first.seconds, 60, at_most=True, unit=" s")

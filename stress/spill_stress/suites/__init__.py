"""The hard cases at full size: inputs of the kinds that have broken other engines."""

import tempfile
import time
from pathlib import Path

from spill_stress.suites import processes, shapes, sizes, state, values
from spill_stress.suites.bench import HARD_CASES, Bench, CheckFailedError
from spill_stress.trial import Verdict

__all__ = ["HARD_CASES", "processes", "run_hard_case", "shapes", "sizes", "state", "values"]


def run_hard_case(name: str, folder: str | None = None) -> Verdict:
    verdict, started = Verdict(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="spill-stress-", dir=folder) as scratch:
        bench = Bench(Path(scratch))
        try:
            HARD_CASES[name](bench)
        except CheckFailedError as failure:
            verdict.problems.append(str(failure))
        except ModuleNotFoundError as missing:
            verdict.notes.append(f"{name:<24} skipped: it needs {missing.name}")
            verdict.counts["skipped"] += 1
            return verdict
    verdict.counts.update({"cases": 1, "runs watched from outside": bench.runs})
    seconds, peak = time.monotonic() - started, bench.peak_bytes / 1e6
    verdict.notes.append(f"{name:<24}{seconds:>5.0f} s, with a peak of {peak:,.0f} MB")
    return verdict

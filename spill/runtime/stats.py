"""What a job reports while it runs, and when it has ended."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Rows that come back from spill files are reported once nothing else has moved for this long.
_STANDSTILL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Progress:
    phase: str
    """"read" or "write", which overlap where a plan streams; between them, perhaps "merge"."""
    rows: int
    total_rows: int | None
    """None where it cannot be known in advance."""
    seconds_left: float | None
    """In this phase, at its pace so far."""


class PhaseClock:
    def __init__(self) -> None:
        self._firsts: dict[str, tuple[float, int]] = {}

    def progress(self, phase: str, rows: int, total_rows: int | None) -> Progress:
        started, first_rows = self._firsts.setdefault(phase, (now := time.monotonic(), rows))
        left = None
        if total_rows is not None and rows > first_rows:
            left = max(total_rows - rows, 0) * (now - started) / (rows - first_rows)
        return Progress(phase=phase, rows=rows, total_rows=total_rows, seconds_left=left)


class ProgressReporter:
    """Call it often, on the thread that runs the plan, where the user expects their callback."""

    def __init__(
        self,
        callback: Callable[[Progress], object],
        counters: Mapping[str, int],
        totals: Mapping[str, int | None],
    ) -> None:
        self._callback, self._counters, self._totals = callback, counters, totals
        self._clock, self._told = PhaseClock(), dict.fromkeys(("read", "write", "merge"), 0)
        self._last_told = time.monotonic()

    def __call__(self) -> None:
        for phase, told in self._told.items():
            is_due = phase != "merge" or time.monotonic() > self._last_told + _STANDSTILL_SECONDS
            if (rows := self._counters[phase]) != told and is_due:
                self._told[phase], self._last_told = rows, time.monotonic()
                self._callback(self._clock.progress(phase, rows, self._totals.get(phase)))


@dataclass(frozen=True, kw_only=True)
class Stats:
    rows: int
    """Rows written."""
    input_rows: int
    input_bytes: int
    """What was read of the input files."""
    seconds: float
    memory_limit_bytes: int
    peak_memory_bytes: int
    """Resident memory, counted as the limit is: all of the CLI's, or what a job added."""
    spilled_bytes: int
    exchanged_bytes: int
    """On a cluster, the blocks that passed between tasks."""
    output_bytes: int
    files: tuple[str, ...]
    runs: int
    """Spill files that were made: mostly sorted runs and buckets."""
    intermediate_merges: int
    """Merges of runs into longer runs, needed when there are too many to read at once."""
    values_encoded: int
    """Rows times columns that went into lazy rows."""
    values_decoded: int


_SUMMED = (
    *("rows", "input_rows", "input_bytes", "spilled_bytes", "exchanged_bytes"),
    *("runs", "intermediate_merges", "values_encoded", "values_decoded"),
)
_LARGEST = "memory_limit_bytes", "peak_memory_bytes"


def added_up(tasks: Sequence[Stats]) -> Stats:
    """Of tasks that each have their own memory. Their time and output are not theirs to say."""
    figures = {name: sum(getattr(each, name) for each in tasks) for name in _SUMMED}
    figures |= {name: max((getattr(e, name) for e in tasks), default=0) for name in _LARGEST}
    return Stats(seconds=0, output_bytes=0, files=(), **figures)

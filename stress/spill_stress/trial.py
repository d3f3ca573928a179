"""A case on disk, and the judgement of each attempt at it."""

import collections
import os
import pickle
import re
import shutil
import signal
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spill_memory import format_size, parse_size
from spill_stress.attempt import Attempt, Outcome
from spill_stress.cases import FILE_FORMATS, TEXT_FORMATS, Case
from spill_stress.faults import SIGNALS, Fault
from spill_stress.measure import measure
from spill_stress.operator import load_operator
from spill_stress.steps import Relation
from spill_stress.tables import (
    as_table,
    difference,
    output_path,
    partitioned,
    read_output,
    write_input,
)

# Each fault may end a job with these errors and no others. The rest must not show at all.
_ALLOWED_ERRORS = {
    "no-space": {"DiskSpaceError"},
    "io-error": {"SpillFileError", "InputError", "OutputError"},
    "too-many-files": {"SpillFileError", "InputError", "OutputError"},
    "flipped-bit": {"CorruptDataError", "SpillFileError"},
    "truncation": {"CorruptDataError", "SpillFileError"},
    "source-raises": {"PlantedError"},
    "consumer-leaves": {"PlantedError"},
}
_MEMORY_FAULTS = "limit-shrinks", "reclaim-raises"
_REFUSAL = "MemoryLimitError"
_MAX_DOUBLINGS = 5
# In a budget of a megabyte or two, one page or batch more or less is a large part.
_ADVICE_MARGIN, _LEAST_ADVICE_MARGIN_BYTES = 1.5, 3_000_000
# What a process pages in of libraries' code, which a shared manager does not cover.
_LIBRARY_BYTES = 24_000_000
_CHILD_SECONDS = 120
# A warm process still pages in a little code, and keeps its threads' stacks.
_WARM_BYTES = 4_000_000


@dataclass
class Verdict:
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Advice(NamedTuple):
    limit_bytes: int
    needed_bytes: int
    footer_bytes: int
    """What an output's footer could not grow to."""
    dictionary_bytes: int
    page_bytes: int
    row_bytes: int
    """Of the largest that the job had met."""

    @classmethod
    def of(cls, message: str) -> "_Advice":
        largest = "dictionary of", "a page of", "far takes"
        patterns = "A limit of", "needs", "footer needs.* footer", *largest
        found = (re.search(rf"{words} ([0-9.]+[A-Z]*B)", message) for words in patterns)
        limit, needed, footer, *values = (parse_size(size[1]) if size else 0 for size in found)
        footer += needed * ("footer needs" in message)
        return cls(limit, needed, footer, *values)

    def is_for_more_than(self, other: "_Advice") -> bool:
        """A page counts only if it is larger than two batches of the advised limit."""
        return (
            self.row_bytes > other.row_bytes
            or self.footer_bytes > other.footer_bytes
            or self.dictionary_bytes > 1.25 * other.dictionary_bytes
            or self.page_bytes > max(1.25 * other.page_bytes, other.limit_bytes / 32)
            or self.needed_bytes > 1.25 * other.needed_bytes
        )


class Trial:
    _is_warm = False
    """Whether this process has paged in the code of a large job, which no manager counts."""

    def __init__(self, case: Case, folder: Path, seed: int = 0) -> None:
        self.job, self._folder, self.verdict = case.job, folder, Verdict()
        pairs = zip(case.inputs, case.job.layouts, strict=True)
        tables = [as_table(relation, layout.batch_rows) for relation, layout in pairs]
        self._expected: Relation | pa.Table = case.expected
        if self.job.operator:
            operator = load_operator(self.job.operator)
            if operator.make_input:
                made = operator.make_input(np.random.default_rng(seed), tables[0].nbytes)
                tables = [pa.Table.from_batches(made.to_batches(1000), made.schema)]
            self._expected = operator.expected(tables[0])
        elif partitions := self.job.output_options.get("partitions"):
            self._expected = partitioned(case.expected, partitions)

        self._tables: list[pa.Table | None] = list(tables)
        for number, layout in enumerate(self.job.layouts):
            if layout.kind in (*FILE_FORMATS, *TEXT_FORMATS):
                write_input(tables[number], layout, folder / f"input-{number}")
                self._tables[number] = None
        self._inputs = self._input_states()
        (folder / "spill").mkdir()

    def run_clean(self) -> Outcome:
        """After a refusal, the job has the limit that was advised."""
        if self.job.is_measured and not Trial._is_warm:
            self._run_with(is_measured=False)
            Trial._is_warm = True
        outcome = self.run(None)
        if outcome.error == _REFUSAL:
            outcome = self._after_doubling() if self.job.operator else self._after_advice(outcome)
        self.verdict.counts["cases that spilled"] += outcome.spilled_bytes > 0
        return outcome

    def _after_doubling(self) -> Outcome:
        """A user's operator gives no advice."""
        for _ in range(_MAX_DOUBLINGS):
            self.job = replace(self.job, limit_bytes=2 * self.job.limit_bytes)
            if (outcome := self.run(None)).error != _REFUSAL:
                return outcome
        self.verdict.problems.append(f"no limit was enough: {outcome.message}")
        return outcome

    def _after_advice(self, refused: Outcome) -> Outcome:
        job, problems = self.job, self.verdict.problems
        one_thread = job.options | {"threads": 1}
        if job.options != one_thread and not self._is_refused(options=one_thread):
            problems.append(f"it fits on one thread, but: {refused.message}")
        if not (advice := _Advice.of(refused.message)).limit_bytes:
            problems.append(f"a refusal has no advice: {refused.message}")
            return refused
        less_bytes = int(advice.limit_bytes / _ADVICE_MARGIN)
        less_bytes = min(less_bytes, advice.limit_bytes - _LEAST_ADVICE_MARGIN_BYTES)
        # Several threads may get by on less, through the order that they happen to run in.
        if less_bytes > job.limit_bytes and not any(
            self._is_refused(limit_bytes=less_bytes, options=options)
            for options in (job.options, one_thread)
        ):
            problems.append(f"far less than was advised would do: {refused.message}")
        self.job = replace(job, limit_bytes=advice.limit_bytes)
        if (outcome := self.run(None)).error != _REFUSAL or problems:
            return outcome
        # A job cannot know of a larger value in rows that it has not reached.
        if _Advice.of(outcome.message).is_for_more_than(advice):
            self.verdict.counts["refusals for a larger value"] += 1
            return self._after_advice(outcome)
        problems.append(f"the advice failed: {refused.message}; then {outcome.message}")
        return outcome

    def _is_refused(self, **changes: Any) -> bool:
        return self._run_with(**changes).error == _REFUSAL

    def _run_with(self, **changes: Any) -> Outcome:
        job, self.job = self.job, replace(self.job, **changes)
        outcome = self.run(None)
        self.job = job
        return outcome

    def run(self, fault: Fault | None) -> Outcome:
        shutil.rmtree(self._folder / "output", ignore_errors=True)
        (self._folder / "output").mkdir()
        if self.job.is_child:
            outcome, batches = self._run_in_child(fault), None
        else:
            outcome = (attempt := Attempt(self.job, self._folder, fault)).run(self._tables)
            batches = attempt.batches if self.job.output == "reader" else None

        problems = self._judge_error(outcome, fault) + outcome.problems
        problems += self._judge_files(outcome, batches)
        if outcome.added_bytes > self.job.limit_bytes + _WARM_BYTES:
            added, limit = map(format_size, (outcome.added_bytes, self.job.limit_bytes))
            problems.append(f"the limit was blown: {added} was added, with {limit} allowed")
        under = f" (with {fault.kind} at {fault.at})" if fault else ""
        self.verdict.problems += [problem + under for problem in problems]
        counts = self.verdict.counts
        counts.update({"runs": 1, "spilled bytes": outcome.spilled_bytes})
        counts["runs measured while warm"] += outcome.added_bytes > 0
        counts["refusals for memory"] += outcome.error == _REFUSAL
        if fault and outcome.has_fired:
            counts[f"fault: {fault.kind}"] += 1
        return outcome

    def _run_in_child(self, fault: Fault | None) -> Outcome:
        (self._folder / "request").write_bytes(pickle.dumps((self.job, fault)))
        (result := self._folder / "outcome").unlink(missing_ok=True)
        command = [sys.executable, "-m", "spill_stress.child", self._folder]
        run = measure(command + ["with-pandas"] * bool(self.job.operator), timeout=_CHILD_SECONDS)
        self.verdict.counts["runs watched from outside"] += 1
        if result.exists() and run.exit_code == 0:
            outcome: Outcome = pickle.loads(result.read_bytes())
        else:
            outcome = Outcome(error="a signal", is_typed=True, has_fired=True)
            number = getattr(signal, fault.kind) if fault and fault.kind in SIGNALS else 0
            expected_code = -number if number == signal.SIGKILL else 128 + number
            if run.seconds >= _CHILD_SECONDS:
                outcome.problems.append("it hung")
            elif not number or run.exit_code != expected_code:
                outcome.problems.append(f"it exited with {run.exit_code}: {run.output[-1500:]}")
            if self.job.operator:
                return outcome
        allowed_bytes = self.job.limit_bytes
        allowed_bytes += outcome.baseline_bytes + _LIBRARY_BYTES if self.job.operator else 0
        if run.peak_bytes > allowed_bytes:
            peak, allowed = map(format_size, (run.peak_bytes, allowed_bytes))
            outcome.problems.append(
                f"the limit was blown: a peak of {peak}, with {allowed} allowed"
            )
        return outcome

    def _judge_error(self, outcome: Outcome, fault: Fault | None) -> list[str]:
        # A refusal in a clean run is judged by its advice.
        may_refuse = not fault or self.job.operator or fault.kind in _MEMORY_FAULTS
        allowed = {None, _REFUSAL} if may_refuse else {None}
        if fault and outcome.has_fired:
            allowed |= _ALLOWED_ERRORS.get(fault.kind, set())
            if fault.kind in ("source-raises", "consumer-leaves"):
                allowed.remove(None)
        if outcome.error in allowed or outcome.error == "a signal":
            return []
        if outcome.error is None:
            return ["an error of the caller's was swallowed"]
        return [f"it failed with {outcome.error}: {outcome.message}"]

    def _judge_files(self, outcome: Outcome, batches: list[pa.RecordBatch] | None) -> list[str]:
        output, problems = output_path(self.job, self._folder), []
        names = set(os.listdir(output.parent)) - {output.name}
        # A killed process cannot tidy its hidden staging folder. The next job for that output does.
        if strays := [n for n in names if outcome.error != "a signal" or not n.startswith(".")]:
            problems.append(f"files were left beside the output: {strays}")
        if strays := os.listdir(self._folder / "spill"):
            problems.append(f"files were left in the spill folder: {strays}")
        if self._input_states() != self._inputs:
            problems.append("an input was touched")

        is_published = output.exists() and not self.job.operator
        if is_published and outcome.error not in (None, "a signal"):
            problems.append("it failed, and yet there is an output")
        elif outcome.error is None or is_published:
            if batches is None and not output.exists() and not self.job.operator:
                return [*problems, "it succeeded, and yet there is no output"]
            found: Iterable[pa.RecordBatch] = batches or []
            if batches is None and output.exists():
                found = read_output(output, self._expected)
            if wrong := difference(found, self._expected):
                problems.append(f"wrong rows: {wrong}")
        return problems

    def _input_states(self) -> dict[Path, tuple[int, int]]:
        states = ((path, path.stat()) for path in self._folder.glob("input-*/*"))
        return {path: (state.st_size, state.st_mtime_ns) for path, state in states}

"""Fails each I/O call of a job in turn, with each fault that can strike there."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spill_stress import steps
from spill_stress.cases import Case, Job, Layout, Tables
from spill_stress.faults import FILE_FAULTS, Fault
from spill_stress.steps import Relation, Step
from spill_stress.trial import Trial, Verdict
from spill_stress.values import Column

KINDS = *FILE_FAULTS, "source-raises", "consumer-leaves"
_LIMIT_BYTES = 30_000_000
# With few keys a join or a group has few partitions, and so not thousands of calls.
_KEYS = 8


def _table(prefix: str, nbytes: int) -> Relation:
    rng = np.random.default_rng(len(prefix))
    relation = Tables(rng, nbytes, ["embedding", "events"]).make(prefix, keys=[])
    keys = Column.of_integers(np.arange(_KEYS))  # The sides of a join must share their pool.
    return relation | {"k0": keys.take(rng.integers(0, _KEYS, steps.row_count(relation)))}


def _case(
    step: Step, kinds: list[str], output: str, files: int | None = None, **output_options: Any
) -> Case:
    inputs = [_table("", 900_000), _table("r", 12_000)][: len(kinds)]
    layouts = [Layout(kind, 200, 2) for kind in kinds]
    # One thread and a named codec make the same calls in the same order every time, or nearly.
    options = {"threads": 1, "spill_codec": "none"}
    job = Job(layouts, [step], _LIMIT_BYTES, output, options, output_options, max_open_files=files)
    return Case(replace(job, is_harassed=True), inputs, step.expect(inputs[0], inputs))


JOBS: dict[str, Callable[[], Case]] = {
    "sort": lambda: _case(steps.Sort([("k0", "descending")]), ["parquet"], "parquet"),
    "join": lambda: _case(steps.Join(1, ["k0"], "inner"), ["stream", "arrow"], "reader", files=2),
    "group": lambda: _case(steps.Group(["k0"], ["v0"], ["v1"]), ["stream"], "spill"),
    "distinct": lambda: _case(steps.Distinct(["k0"], "last", []), ["spill"], "arrow"),
    "shuffle": lambda: _case(steps.Shuffle(1), ["arrows"], "parquet", max_file_size="400KB"),
    "partition": lambda: _case(
        steps.Filter("n", 900), ["table"], "arrows", partition_by="id", partitions=3
    ),
}


def sweep(name: str, kind: str, points: slice = slice(None), folder: str | None = None) -> Verdict:
    """It stops at the first problem."""
    with tempfile.TemporaryDirectory(prefix="spill-stress-", dir=folder) as scratch:
        trial = Trial(JOBS[name](), Path(scratch))
        outcome = trial.run_clean()
        if not outcome.spilled_bytes:
            trial.verdict.problems.append("the job did not spill, so the sweep would prove little")
        for at in range(outcome.chances[kind])[points]:
            if trial.verdict.problems:
                break
            trial.run(Fault(kind, at))
    trial.verdict.counts["cases"] += 1
    return trial.verdict

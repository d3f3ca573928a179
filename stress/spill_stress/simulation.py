"""Plays a scenario against a real manager: each job, holder and change of limit on a thread."""

import functools
import json
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import spill
from spill.runtime.compiling import load_all_kernels
from spill.runtime.heap import release_free_memory
from spill_stress.faults import FaultyFileSystem
from spill_stress.scenario import OPERATIONS, HolderSpec, JobSpec, LimitChange, Scenario
from spill_stress.workload import Workload

Record: TypeAlias = dict[str, Any]
_RIGHT, _WRONG = "right rows", "wrong rows"


def play(scenario: Scenario, folder: str | None = None) -> Record:
    """The manager's timeline, with the scenario's name and what became of each job."""
    _warm_up()
    disk = FaultyFileSystem(bytes_per_second=scenario.disk_speed)
    with tempfile.TemporaryDirectory(prefix="spill-stress-", dir=folder) as scratch:
        timeline = Path(scratch, "timeline.json")
        memory = spill.MemoryManager(scenario.limit, spill_dir=scratch)
        with disk.installed(), memory, memory.record(timeline):
            results = _Stage(scenario, memory).play()
        record: Record = json.loads(timeline.read_text())
    return record | {
        "name": scenario.name,
        "description": scenario.description,
        "jobs": results,
        "has_wrong_rows": any(job["result"].startswith(_WRONG) for job in results),
    }


def sweep_limits(scenario: Scenario, limits: Sequence[int], folder: str | None = None) -> Record:
    records = [play(scenario.at_limit(limit), folder) for limit in sorted(limits)]
    points = [
        {
            "limit_bytes": limit,
            "seconds": record["samples"][-1]["seconds"],
            "written_bytes": record["samples"][-1]["written_bytes"],
            "peak_resident_bytes": max(sample["resident_bytes"] for sample in record["samples"])
            - record["outside_bytes"],
            "failures": [
                f"{job['name']}: {job['result']}"
                for job in record["jobs"]
                if job["result"] not in (_RIGHT, "held")
            ],
        }
        for limit, record in zip(sorted(limits), records, strict=True)
    ]
    return {
        "version": records[0]["version"],
        "name": scenario.name,
        "description": scenario.description,
        "sweep": points,
        "has_wrong_rows": any(record["has_wrong_rows"] for record in records),
    }


def _warm_up() -> None:
    """Page in the libraries' code, which is no part of any budget."""
    load_all_kernels()
    for operation in OPERATIONS:
        workload = Workload(JobSpec(name="", operation=operation, size=3_000_000))
        workload.problem_with(workload.plan().to_reader(memory="100MB"))
    release_free_memory()


class _Stage:
    def __init__(self, scenario: Scenario, memory: spill.MemoryManager) -> None:
        self._scenario, self._memory = scenario, memory
        self._results: list[Record] = []
        self._has_ended = threading.Event()

    def play(self) -> list[Record]:
        """Until the last job ends."""
        scenario, bind = self._scenario, functools.partial
        jobs = [self._start(job.name, job.start, bind(self._run, job)) for job in scenario.jobs]
        others = [self._start(h.name, h.start, bind(self._hold, h)) for h in scenario.holders]
        others += [self._start("", c.at, bind(self._change, c)) for c in scenario.limits]
        try:
            for thread in jobs:
                thread.join()
        finally:
            self._has_ended.set()
        for thread in others:
            thread.join()
        return sorted(self._results, key=lambda result: result["start"])

    def _start(self, name: str, delay: float, act: Callable[[], str]) -> threading.Thread:
        def acted() -> None:
            if self._has_ended.wait(delay):
                return
            started = time.monotonic()
            try:
                result = act()
            except (MemoryError, OSError) as error:
                result = f"refused ({error})"
            except Exception as error:
                result = f"{_WRONG} (it raised {error!r})"
            if name:
                seconds = time.monotonic() - started
                self._results.append(
                    {"name": name, "start": delay, "seconds": seconds, "result": result}
                )

        (thread := threading.Thread(target=acted, name=name or None, daemon=True)).start()
        return thread

    def _run(self, spec: JobSpec) -> str:
        workload, codec = Workload(spec), self._scenario.spill_codec
        reader = workload.plan().to_reader(
            memory=self._memory, threads=spec.threads, spill_codec=codec
        )
        problem = workload.problem_with(reader)
        return _RIGHT if problem is None else f"{_WRONG} ({problem})"

    def _hold(self, spec: HolderSpec) -> str:
        with self._memory.reserve(spec.name) as reservation:
            reservation.grow(spec.size)
            ballast = np.ones(spec.size, np.uint8)
            self._has_ended.wait(spec.seconds)
            del ballast
        return "held"

    def _change(self, change: LimitChange) -> str:
        self._memory.set_limit(change.limit)
        return ""

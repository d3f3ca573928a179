"""Runs a job once on the real product, with at most one fault, and notes what it leaves behind."""

import collections
import contextlib
import gc
import os
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import spill
from spill.runtime.heap import release_free_memory
from spill.runtime.options import ProcessLimit
from spill_memory import system
from spill_memory.reservation import Admission
from spill_stress.cases import Job
from spill_stress.faults import Fault, FaultyFileSystem
from spill_stress.operator import load_operator
from spill_stress.tables import output_path

# These strike at a batch, where those of `faults.py` strike at a call.
CALLER_FAULTS = "source-raises", "reclaim-raises", "consumer-leaves", "limit-shrinks"
TYPED_ERRORS = tuple(getattr(spill, name) for name in dir(spill) if name.endswith("Error"))
_CLEAR_REFS = Path("/proc/self/clear_refs")


class PlantedError(Exception):
    """Raised by the harness where a user's code would run. It must come back as it is."""


@dataclass
class Outcome:
    error: str | None = None
    """The name of its type."""
    message: str = ""
    is_typed: bool = False
    has_fired: bool = False
    chances: collections.Counter[str] = field(default_factory=collections.Counter)
    spilled_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    added_bytes: int = 0
    """To the resident size of a warm process, at the peak."""
    baseline_bytes: int = 0
    """What a child process took before its limit began."""


class Attempt:
    def __init__(self, job: Job, folder: Path, fault: Fault | None) -> None:
        self._job, self._folder, self._fault = job, folder, fault
        self._files = FaultyFileSystem(fault)
        self.outcome = Outcome()
        self.batches: list[pa.RecordBatch] = []
        """The output, if it went to a reader."""

    def run(self, tables: Sequence[pa.Table | None]) -> Outcome:
        """Inputs that are None are in files."""
        job, before = self._job, _Resources.now()
        options: dict[str, Any] = {
            "spill_dir": self._folder / "spill",
            "max_open_files": job.max_open_files,
        }
        self._memory = spill.MemoryManager(job.limit_bytes, wait_seconds=10, **options)
        with self._files.installed():
            try:
                with self._neighbour(), self._measured():
                    self._execute(tables)
            except Exception as error:
                self._note(error)
        gc.collect()
        outcome = self.outcome
        outcome.has_fired |= self._files.has_fired
        outcome.chances += self._files.chances
        outcome.spilled_bytes += self._memory.report().spilled_bytes
        outcome.problems += self._leftovers(before)
        if outcome.error and not outcome.problems and not job.is_child:
            outcome.problems += self._check_manager_serves()
        self._memory.close()
        return outcome

    def _execute(self, tables: Sequence[pa.Table | None]) -> None:
        job, output = self._job, output_path(self._job, self._folder)
        sources = [self._source(number, table) for number, table in enumerate(tables)]
        if job.operator:
            stream = sources[0] if tables[0] is not None else self._read_files(sources[0])
            self._consume(load_operator(job.operator).run(stream, self._memory))
            return
        inputs = [
            spill.scan(source, late_materialization=job.is_late, schema=layout.schema)
            for source, layout in zip(sources, job.layouts, strict=True)
        ]
        plan = inputs[0]
        for step in job.steps:
            plan = step.apply(plan, inputs)
        options = {**job.options, "memory": self._memory, "progress": self._progress}
        if job.is_child:
            options |= {
                "memory": ProcessLimit(job.limit_bytes),
                "spill_dir": self._folder / "spill",
            }
        if job.output == "reader":
            self._consume(plan.to_reader(**options))
            return
        name = {"arrows": "arrow-stream"}.get(job.output, job.output)
        stats = plan.write(output, format=name, **options, **job.output_options)
        self.outcome.spilled_bytes += stats.spilled_bytes if job.is_child else 0

    def _source(self, number: int, table: pa.Table | None) -> Any:
        if table is None:
            return self._folder / f"input-{number}"
        if self._job.layouts[number].kind == "table":
            return table
        return pa.RecordBatchReader.from_batches(table.schema, self._produce(table.to_batches()))

    def _read_files(self, folder: Path) -> pa.RecordBatchReader:
        stream = pa.ipc.open_stream(pa.OSFile(str(next(folder.iterdir()))))
        return pa.RecordBatchReader.from_batches(stream.schema, self._produce(stream))

    def _produce(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            if self._strikes("source-raises"):
                raise PlantedError
            self._perhaps_shrink()
            yield batch

    def _consume(self, results: Iterable[pa.RecordBatch | pa.Table]) -> None:
        with contextlib.ExitStack() as cleanup:
            writer = None
            for result in results:
                if self._strikes("consumer-leaves"):
                    raise PlantedError
                if self._job.is_child:
                    path = str(output_path(self._job, self._folder))
                    writer = writer or cleanup.enter_context(pa.ipc.new_stream(path, result.schema))
                    writer.write(result)
                else:
                    self.batches += pa.table(result).to_batches()

    def _progress(self, progress: spill.Progress) -> None:
        self._perhaps_shrink()
        for reservation in self._memory._budget.reservations() if self._job.is_harassed else ():
            if reservation.name != "neighbour":  # As another job would, whom a failure spares.
                reservation._try_reclaim(1, Admission())
        if self._job.output != "reader" and self._strikes("consumer-leaves"):
            raise PlantedError

    def _perhaps_shrink(self) -> None:
        if not self._job.is_child and self._strikes("limit-shrinks"):
            self._memory.set_limit(self._job.limit_bytes * 2 // 3)

    def _strikes(self, kind: str) -> bool:
        strikes = self._fault == Fault(kind, self.outcome.chances[kind])
        self.outcome.chances[kind] += 1
        self.outcome.has_fired |= strikes
        return strikes

    @contextlib.contextmanager
    def _measured(self) -> Iterator[None]:
        """By the system's own record of the peak, which Linux lets a process start afresh."""
        if not (self._job.is_measured and os.access(_CLEAR_REFS, os.W_OK)):
            yield
            return
        release_free_memory()
        _CLEAR_REFS.write_text("5")
        before_bytes = system.resident_bytes()
        yield
        self.outcome.added_bytes = system.peak_resident_bytes() - before_bytes

    @contextlib.contextmanager
    def _neighbour(self) -> Iterator[None]:
        """Another consumer, whose reclaim raises. That is its own failure, and not the job's."""
        self.outcome.chances["reclaim-raises"] += not self._job.is_child
        if self._fault is None or self._fault.kind != "reclaim-raises":
            yield
            return

        def reclaim(wanted_bytes: int) -> None:
            self.outcome.has_fired = True
            held.shrink(held.held_bytes)
            raise PlantedError

        with self._memory.reserve("neighbour", reclaim=reclaim) as held:
            held.grow(self._job.limit_bytes // 2)
            yield
            with contextlib.suppress(PlantedError):
                held.try_grow(0)
                if self.outcome.has_fired:
                    self.outcome.problems.append("a reclaim raised, and its owner was not told")

    def _note(self, error: Exception) -> None:
        outcome = self.outcome
        outcome.is_typed = isinstance(error, (*TYPED_ERRORS, PlantedError))
        outcome.error = next(
            (kind.__name__ for kind in type(error).__mro__ if kind in TYPED_ERRORS),
            type(error).__name__,
        )
        outcome.message = str(error) if outcome.is_typed else traceback.format_exc(limit=-8)

    def _leftovers(self, before: "_Resources") -> list[str]:
        after, report = _Resources.now(), self._memory.report()
        left = {
            "reserved bytes": report.holders,
            "bytes of spill space": report.disk_bytes,
            "mappings": len(self._files.mappings) or _mappings_under(self._folder),
            "descriptors": sorted(after.descriptors - before.descriptors),
            "threads": [thread.name for thread in after.threads - before.threads],
        }
        return [f"{what} were left behind: {found}" for what, found in left.items() if found]

    def _check_manager_serves(self) -> list[str]:
        self._memory.set_limit(max(self._job.limit_bytes, 4_000_000))
        numbers = np.arange(10_000)[::-1]
        plan = spill.scan(pa.table({"x": numbers})).sort("x")
        try:
            found = plan.to_reader(memory=self._memory).read_all()["x"].to_numpy()
        except Exception as error:
            return [f"the manager's next job failed with {error!r}"]
        return [] if np.array_equal(found, numbers[::-1]) else ["the next job gave wrong rows"]


@dataclass(frozen=True)
class _Resources:
    descriptors: set[tuple[str, str]]
    threads: set[threading.Thread]

    @classmethod
    def now(cls) -> "_Resources":
        descriptors = set()
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):  # That of the listing itself has gone.
                os.fstat(int(name))
                descriptors.add((name, os.readlink(f"/dev/fd/{name}")))
        # Arrow's own thread pool opens a pipe on first use, and keeps it.
        return cls(
            {each for each in descriptors if "pipe:" not in each[1]}, set(threading.enumerate())
        )


def _mappings_under(folder: Path) -> int:
    maps = Path("/proc/self/maps")
    return maps.read_text().count(str(folder)) if maps.exists() else 0

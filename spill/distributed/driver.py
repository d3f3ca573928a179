"""Runs a plan's stages on a Dask cluster, and runs again what a lost worker took with it."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import pickle
import time
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle  # A user's function may be a lambda, or live in their script.
import distributed
import numpy as np

from spill.distributed.clients import worker_count
from spill.distributed.tasks import Work, last_stage
from spill.distributed.worker import LostBlocksError, Presence, run_task
from spill.errors import ClusterError
from spill.execution.exchange.stages import Send, Sent, Stage
from spill.execution.output.destination import Destination
from spill.planner.planning import Blueprint
from spill.runtime.options import RunOptions
from spill.runtime.stats import PhaseClock, Stats, added_up
from spill.sources.paths import Listing
from spill_memory import MemoryManager

logger = logging.getLogger("spill.cluster")

_TRIES = 4
_FAILED = "error", "cancelled"
_LOSSES = LostBlocksError, distributed.KilledWorker, distributed.CancelledError


def write(
    client: Any,
    blueprint: Blueprint,
    inputs: Sequence[Listing],
    destination: Destination,
    options: RunOptions,
) -> Stats:
    if isinstance(options.memory, MemoryManager) or options.timeline is not None:
        raise ValueError("on a cluster, memory is a size for each worker, and there is no timeline")
    # Made here first, so that a type or a codec that will not do is refused before any work.
    empty_output = (program := blueprint.program()).encoder_for(destination)
    with destination.staging() as staging:
        work = cloudpickle.dumps(Work(blueprint, destination, staging))
        # It is closed first, so that tasks stop writing before their folder is removed.
        with contextlib.closing(_Driver(client, work, program.stages, options)) as driver:
            staged = [file for files in driver.run(last_stage(program)) for file in files]
        for file in (file for listing in inputs for file in listing.files):
            file.check_unchanged()
        written = destination.publish_chosen(staged, empty_output)
    return dataclasses.replace(
        driver.stats(),
        files=tuple(str(file.path) for file in written),
        output_bytes=sum(file.size for file in written),
    )


class _Driver:
    def __init__(
        self, client: Any, work: bytes, stages: Sequence[Stage], options: RunOptions
    ) -> None:
        self._client, self._stages, self._progress = client, stages, options.progress
        self._started, self._clock = time.perf_counter(), PhaseClock()
        self._sending: dict[Stage, dict[int, Any]] = {}  # Futures, which keep the outputs alive.
        self._first_results: dict[Stage, list[Any]] = {}
        self._futures: list[Any] = []
        self._totals: collections.Counter[str] = collections.Counter()
        self._stats: list[Stats] = []
        self._counted: set[tuple[Stage, int]] = set()
        self._holders: dict[Any, str] = {}  # The worker that has each future's blocks.
        self._numbers = itertools.count()
        client.register_plugin(presence := Presence(dataclasses.replace(options, progress=None)))
        self._name = presence.name
        self._work = self._submit(bytes, work)

    def close(self) -> None:
        """The cluster itself may be what failed."""
        with contextlib.suppress(Exception):
            self._client.cancel(self._futures)
        with contextlib.suppress(Exception):
            self._client.unregister_worker_plugin(self._name)

    def stats(self) -> Stats:
        seconds = time.perf_counter() - self._started
        rows, input_rows = self._totals["rows"], self._totals["input_rows"]
        total = added_up(self._stats)
        return dataclasses.replace(total, seconds=seconds, rows=rows, input_rows=input_rows)

    def run(self, stage: Stage) -> list[Any]:
        """Each task's value. Those of a stage that sends are not run again while they are sound."""
        futures = self._sending.setdefault(stage, {}) if isinstance(stage, Send) else {}
        values: dict[int, Any] = {}
        fruitless_tries = 0
        while waiting := [task for task in range(stage.tasks) if task not in values]:
            unsound = [t for t in waiting if t not in futures or futures[t].status in _FAILED]
            futures |= self._started_anew(stage, unsound)
            # More may have been lost while the stages before were run again.
            running, loss = {t: futures[t] for t in waiting if t in futures}, "a worker has gone"
            for task, future in self._as_completed(running):
                try:
                    values[task], stats = future.result()
                except _LOSSES as error:
                    self._forget_blocks_of(getattr(error, "address", None))
                    loss = str(error)
                    continue
                if task in unsound:
                    self._record(stage, task, stats, len(values))
                if isinstance(sent := values[task], Sent):
                    self._holders[future] = sent.address
                else:  # Or Dask would run it again if its worker were lost.
                    future.release()
            if len(values) < stage.tasks:
                fruitless_tries += values.keys().isdisjoint(waiting)
                if fruitless_tries == _TRIES:
                    raise ClusterError(f"gave up after {_TRIES} tries: {loss}")
                logger.warning("running again what was lost: %s", loss)
        return [values[task] for task in range(stage.tasks)]

    def _started_anew(self, stage: Stage, tasks: Sequence[int]) -> dict[int, Any]:
        if not tasks:
            return {}
        results = {number: self._results(self._stages[number]) for number in stage.needs}
        pickled = self._submit(bytes, pickle.dumps(results))
        # Left to itself, Dask puts them all where `pickled` is, and spreads them slowly.
        homes = itertools.cycle(self._client.nthreads() or [None])
        arguments = self._name, self._work, stage.number
        return {t: self._submit(run_task, *arguments, t, pickled, home=next(homes)) for t in tasks}

    def _forget_blocks_of(self, address: str | None) -> None:
        """Dask saves the results of a worker that retires, but knows nothing of its blocks."""
        present = self._client.nthreads().keys() - {address}
        lost = {future for future, holder in self._holders.items() if holder not in present}
        for futures in self._sending.values():
            for task in [task for task, future in futures.items() if future in lost]:
                del self._holders[future := futures.pop(task)]
                future.release()

    def _submit(self, function: Any, *arguments: Any, home: str | None = None) -> Any:
        key = f"{self._name}-{next(self._numbers)}"
        place = {"workers": [home], "allow_other_workers": True} if home else {}
        self._futures.append(future := self._client.submit(function, *arguments, key=key, **place))
        return future

    def _as_completed(self, futures: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        """Dask itself would wait for ever for a cluster that has lost all its workers."""
        while futures:
            try:
                distributed.wait(list(futures.values()), timeout=1, return_when="FIRST_COMPLETED")
            except TimeoutError:
                worker_count(self._client)
            except distributed.CancelledError:
                pass
            for task in [task for task, future in futures.items() if future.done()]:
                yield task, futures.pop(task)

    def _results(self, stage: Stage) -> list[Any]:
        if not isinstance(stage, Send) and stage in self._first_results:
            return self._first_results[stage]
        results = self.run(stage)
        firsts = self._first_results.setdefault(stage, results)
        pairs = zip(firsts, results, strict=True) if isinstance(stage, Send) else ()
        if not all(np.array_equal(first.rows, latest.rows) for first, latest in pairs):
            raise ClusterError("a lost task gave other rows when it was run again")
        return results

    def _record(self, stage: Stage, task: int, stats: Stats, done: int) -> None:
        self._stats.append(stats)
        is_last = stage.number == len(self._stages)
        if (is_last or isinstance(stage, Send)) and (stage, task) not in self._counted:
            self._counted.add((stage, task))
            self._report("read", "input_rows", stats.input_rows, None)
        if is_last:
            self._report("write", "rows", stats.rows, (done, stage.tasks))

    def _report(self, phase: str, counter: str, rows: int, done: tuple[int, int] | None) -> None:
        self._totals[counter] += rows
        if self._progress is not None:
            # Tasks are about equal, which gives an estimate where nothing gives a count.
            total = None if done is None else self._totals[counter] * done[1] // done[0]
            self._progress(self._clock.progress(phase, self._totals[counter], total))

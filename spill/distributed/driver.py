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

from spill.distributed.tasks import Work, last_stage
from spill.distributed.worker import LostBlocksError, Presence, run_task
from spill.errors import ClusterError
from spill.execution.exchange.stages import Send, Stage
from spill.execution.output.destination import Destination
from spill.planner.planning import Blueprint
from spill.runtime.options import RunOptions
from spill.runtime.stats import PhaseClock, Stats
from spill.sources.paths import Listing
from spill_memory import MemoryManager

logger = logging.getLogger("spill.cluster")

_TRIES = 4
_WAIT_FOR_WORKERS_SECONDS = 60
_SUMMED = (
    *("spilled_bytes", "exchanged_bytes", "runs", "intermediate_merges"),
    *("values_encoded", "values_decoded", "input_bytes"),
)


def worker_count(client: Any) -> int:
    try:
        client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
    except (TimeoutError, distributed.exceptions.WorkerStartTimeoutError):
        raise ClusterError("the cluster has no workers") from None
    return len(client.nthreads())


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
        self._sending: dict[Stage, list[Any]] = {}  # Futures, which keep the outputs alive.
        self._first_results: dict[Stage, list[Any]] = {}
        self._futures: list[Any] = []
        self._totals: collections.Counter[str] = collections.Counter()
        self._peak_bytes = self._limit_bytes = 0
        self._numbers = itertools.count()
        self._presence: Presence | None = Presence(dataclasses.replace(options, progress=None))
        self._name = self._presence.name
        client.register_plugin(self._presence)
        self._work = self._submit(bytes, work)

    def close(self) -> None:
        presence, self._presence = self._presence, None
        if presence is not None:
            with contextlib.suppress(Exception):  # The cluster itself may be what failed.
                self._client.cancel(self._futures)
                self._client.unregister_worker_plugin(presence.name)

    def stats(self) -> Stats:
        return Stats(
            seconds=time.perf_counter() - self._started,
            memory_limit_bytes=self._limit_bytes,
            peak_memory_bytes=self._peak_bytes,
            output_bytes=0,
            files=(),
            **{name: self._totals[name] for name in ("rows", "input_rows", *_SUMMED)},
        )

    def run(self, stage: Stage) -> list[Any]:
        """Each task's value. Those of a stage that sends are not run again while they are sound."""
        futures = self._sending.setdefault(stage, []) if isinstance(stage, Send) else []
        futures += [None] * (stage.tasks - len(futures))
        values: dict[int, Any] = {}
        for _ in range(_TRIES):
            unsound = [
                task
                for task, future in enumerate(futures)
                if task not in values
                and (future is None or future.status in ("error", "cancelled"))
            ]
            if unsound:
                results = {number: self._results(self._stages[number]) for number in stage.needs}
                pickled = self._submit(bytes, pickle.dumps(results))
                # Left to itself, Dask puts them all where `pickled` is, and spreads them slowly.
                homes = itertools.cycle(self._client.nthreads() or [None])
                for task, home in zip(unsound, homes, strict=False):
                    arguments = self._name, self._work, stage.number, task, pickled
                    futures[task] = self._submit(run_task, *arguments, home=home)
            loss: BaseException | None = None
            for task, future in self._as_completed(
                {t: f for t, f in enumerate(futures) if t not in values}
            ):
                try:
                    values[task], stats = future.result()
                except (
                    LostBlocksError,
                    distributed.KilledWorker,
                    distributed.CancelledError,
                ) as error:
                    loss = error
                    continue
                if task in unsound:
                    self._record(stage, stats, len(values))
                if stage not in self._sending:  # Or Dask would rerun it if its worker were lost.
                    future.release()
            if loss is None:
                return [values[task] for task in range(stage.tasks)]
            logger.warning("running again what was lost: %s", loss)
        raise ClusterError(f"gave up after {_TRIES} tries: {loss}")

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

    def _record(self, stage: Stage, stats: Stats, done: int) -> None:
        self._totals.update({name: getattr(stats, name) for name in _SUMMED})
        self._peak_bytes = max(self._peak_bytes, stats.peak_memory_bytes)
        self._limit_bytes = max(self._limit_bytes, stats.memory_limit_bytes)
        is_last = stage.number == len(self._stages)
        receives = any(isinstance(self._stages[number], Send) for number in stage.needs)
        if not receives and (is_last or isinstance(stage, Send)):
            self._report("read", "input_rows", stats.input_rows, None)
        if is_last:
            self._report("write", "rows", stats.rows, (done, stage.tasks))

    def _report(self, phase: str, counter: str, rows: int, done: tuple[int, int] | None) -> None:
        self._totals[counter] += rows
        if self._progress is not None:
            # Tasks are about equal, which gives an estimate where nothing gives a count.
            total = None if done is None else self._totals[counter] * done[1] // done[0]
            self._progress(self._clock.progress(phase, self._totals[counter], total))

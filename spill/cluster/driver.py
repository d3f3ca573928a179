"""Runs a plan's stages on a Dask cluster, and runs again what a lost worker took with it."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import pickle
import time
from collections.abc import Iterator
from typing import Any

import distributed
import numpy as np

from spill.cluster import tasks
from spill.cluster.exchange import MapResult
from spill.cluster.nodes import NumberNode
from spill.cluster.partitioning import ByRange
from spill.cluster.stages import Exchange, Planner, Stage
from spill.cluster.worker import LostBlocksError, Presence, run_task
from spill.errors import ClusterError
from spill.plan import execution
from spill.plan.node import Node
from spill.runtime.options import RunOptions
from spill.runtime.stats import PhaseClock, Stats
from spill.writers.base import Format
from spill.writers.destination import Destination
from spill_memory import MemoryManager

logger = logging.getLogger("spill.cluster")

_TRIES = 4
_WAIT_FOR_WORKERS_SECONDS = 60
_SUMMED = (
    *("spilled_bytes", "exchanged_bytes", "runs", "intermediate_merges"),
    *("values_encoded", "values_decoded", "input_bytes"),
)


def write(
    client: Any,
    root: Node,
    destination: Destination,
    output: tuple[type[Format], str | None],
    lazy: str,
    ordered: bool,
    options: RunOptions,
) -> Stats:
    if isinstance(options.memory, MemoryManager) or options.timeline is not None:
        raise ValueError("on a cluster, memory is a size for each worker, and there is no timeline")
    execution.check_destination(root, destination)
    # Made here first, so that a type or a codec that will not do is refused before any work.
    program = execution.lower_for(root, lazy, ordered, output[0])
    schema = destination.schema_of_each_file(root.schema)
    empty_output = output[0](program.schema_as(schema), output[1])
    pickle.dumps(root)
    with (
        contextlib.closing(_Driver(client, lazy, options)) as driver,
        destination.staging() as staging,
    ):
        planner = Planner(root, driver.workers(), lazy)
        stage = planner.final_stage(root, ordered, is_one_file=not destination.is_folder)
        work = tasks.Write(stage.root, lazy, destination, staging, schema, *output)
        try:
            staged = [file for files in driver.run(stage, work) for file in files]
        except BaseException:
            driver.close()  # So that tasks stop writing before their folder is removed.
            raise
        for listing in execution.listings_of(root):
            for file in listing.files:
                file.check_unchanged()
        written = destination.publish(staging, staged, empty_output)
    return dataclasses.replace(
        driver.stats(),
        files=tuple(str(file.path) for file in written),
        output_bytes=sum(file.size for file in written),
    )


class _Driver:
    def __init__(self, client: Any, lazy: str, options: RunOptions) -> None:
        self._client, self._lazy, self._progress = client, lazy, options.progress
        self._started, self._clock = time.perf_counter(), PhaseClock()
        self._maps: dict[Exchange, list[Any]] = {}  # Futures, which keep the outputs alive.
        self._first_results: dict[Exchange, list[MapResult]] = {}
        self._futures: list[Any] = []
        self._totals: collections.Counter[str] = collections.Counter()
        self._peak_bytes = self._limit_bytes = 0
        self._numbers = itertools.count()
        self._presence: Presence | None = Presence(dataclasses.replace(options, progress=None))
        self._name = self._presence.name
        client.register_plugin(self._presence)

    def workers(self) -> int:
        try:
            self._client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except (TimeoutError, distributed.exceptions.WorkerStartTimeoutError):
            raise ClusterError("the cluster has no workers") from None
        return len(self._client.nthreads())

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

    def run(self, stage: Stage, work: tasks.Work, futures: list[Any] | None = None) -> list[Any]:
        """Each task's value. With `futures`, those that are sound are not run again."""
        self._count_shuffled_rows(stage, work.root)
        keeps_futures = futures is not None
        futures = futures if futures is not None else []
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
                inputs = {each.layout.name: self._mapped(each) for each in stage.inputs}
                pickled = self._submit(bytes, pickle.dumps((work, inputs)))
                # Left to itself, Dask puts them all where `pickled` is, and spreads them slowly.
                homes = itertools.cycle(self._client.nthreads() or [None])
                for task, home in zip(unsound, homes, strict=False):
                    futures[task] = self._submit(run_task, self._name, pickled, task, home=home)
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
                    self._record(stage, work, stats, len(values))
                if not keeps_futures:  # Or Dask would run it again if its worker were lost.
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
                self.workers()
            except distributed.CancelledError:
                pass
            for task in [task for task, future in futures.items() if future.done()]:
                yield task, futures.pop(task)

    def _mapped(self, exchange: Exchange) -> list[MapResult]:
        stage, by, layout = exchange.stage, exchange.partitioning, exchange.layout
        if isinstance(by, ByRange) and by.boundaries is None and exchange.tasks > 1:
            samples = self.run(stage, tasks.Sample(stage.select(by.keys).root, self._lazy, by))
            by.choose_boundaries(samples, exchange.tasks)
        work = tasks.Map(stage.select(layout.columns).root, self._lazy, layout, by, exchange.tasks)
        results = self.run(stage, work, self._maps.setdefault(exchange, []))
        firsts = self._first_results.setdefault(exchange, results)
        if not all(np.array_equal(a.rows, b.rows) for a, b in zip(firsts, results, strict=True)):
            raise ClusterError("a lost task gave other rows when it was run again")
        return results

    def _count_shuffled_rows(self, stage: Stage, root: Node) -> None:
        """A row's place in a shuffle depends on its position among the rows of all tasks."""
        for _, node in root.walk():
            if isinstance(node, NumberNode) and node.seed is not None and node.first_rows is None:
                rows = dataclasses.replace(stage, root=node.inputs[0]).select([])
                counts = self.run(rows, tasks.Count(rows.root, self._lazy))
                node.first_rows = list(itertools.accumulate(counts, initial=0))

    def _record(self, stage: Stage, work: tasks.Work, stats: Stats, done: int) -> None:
        self._totals.update({name: getattr(stats, name) for name in _SUMMED})
        self._peak_bytes = max(self._peak_bytes, stats.peak_memory_bytes)
        self._limit_bytes = max(self._limit_bytes, stats.memory_limit_bytes)
        if not stage.inputs and isinstance(work, tasks.Map | tasks.Write):
            self._report("read", "input_rows", stats.input_rows, None)
        if isinstance(work, tasks.Write):
            self._report("write", "rows", stats.rows, (done, stage.tasks))

    def _report(self, phase: str, counter: str, rows: int, done: tuple[int, int] | None) -> None:
        self._totals[counter] += rows
        if self._progress is not None:
            # Tasks are about equal, which gives an estimate where nothing gives a count.
            total = None if done is None else self._totals[counter] * done[1] // done[0]
            self._progress(self._clock.progress(phase, self._totals[counter], total))

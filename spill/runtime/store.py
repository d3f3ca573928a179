"""The rows that an operator holds: chunks in memory and runs on disk, in the order of the input.

Tasks fill a store side by side, each through a lane whose place is fixed when the task is drawn. A
task that finds no room writes some neighbouring chunks as a run, while the others go on.

    run  run  chunk  chunk  [lane]  chunk  [lane]  [lane]
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import pyarrow as pa

from spill.runtime.job import Job
from spill.runtime.runs import Run
from spill.runtime.tasks import Task, doing

# Arranging a batch takes its keys, their order, and a copy.
_ARRANGING_BATCHES = 3
# Condensing is tried each time that the chunks have grown by this factor. Its result needs
# room too, so once the store has been full, it is tried earlier.
_CONDENSING_GROWTH, _LEAST_CONDENSING_GROWTH, _CONDENSING_FULLNESS = 3, 1.4, 0.65
_LEAST_CONDENSED_CHUNKS, _CONDENSED_SHARE = 2, 0.75
_JOINED_RUNS = 6


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


C = TypeVar("C", bound=Sized)
R = TypeVar("R", bound=Run)
T = TypeVar("T")


class Lane:
    """Marks where a task's next chunk goes, or where some chunks are being worked on."""


class Store(Generic[C, R]):
    """Once finished, it has only chunks or only runs. It can spill until it is closed."""

    def __init__(self, job: Job, name: str, schema: pa.Schema) -> None:
        self.job, self.name, self.format = job, name, job.run_format(schema)
        self.memory = job.reserve_store(name, self._reclaim)
        self._changed = threading.Condition()
        self._entries: list[Any] = []
        self._failure: BaseException | None = None
        self._held_bytes = self._fullest_bytes = self._index_bytes = self._unpaid_bytes = 0
        self._claims = self._readers = self._live_runs = 0
        self._condensing_bytes = job.policy.least_store_bytes
        self._is_evicting = self.is_finished = self.has_spilled = False
        self._condensed_bytes = 0
        self._condenses = False  # Whether the latest try was worth it.
        self.run_count = self.spilled_bytes = self.largest_chunk_bytes = 0

    def _write(self, chunks: list[C]) -> R:
        """It may use a few batches of memory, and must ask for none."""
        raise NotImplementedError

    def _joined(self, runs: list[R]) -> R:
        """One run with the rows of these. It may use a few batches of memory, or make room."""
        raise NotImplementedError

    def _condensed(self, chunks: list[C]) -> Iterable[C] | None:
        """Smaller chunks that can take the place of these, if there are such."""
        return None

    def _before_spilling(self) -> None:
        """Once it is finished: let go of all that refers to the chunks."""

    @property
    def chunks(self) -> list[C]:
        return [each for each in self._entries if not isinstance(each, Run | Lane)]

    @property
    def runs(self) -> list[R]:
        return [each for each in self._entries if isinstance(each, Run)]  # type: ignore[misc]

    @property
    def held_bytes(self) -> int:
        return self._held_bytes

    def filled_by(self, task: Task[T], arrange: Callable[[T], Iterable[C]]) -> Task[None]:
        """On the driver, for each task in turn."""
        lane = self.new_lane()

        def fill(results: Iterator[T]) -> Iterator[None]:
            for chunk in itertools.chain.from_iterable(map(arrange, results)):
                self.add(lane, chunk)
                del chunk
                yield None
            self.close_lane(lane)

        return task.through(fill, _ARRANGING_BATCHES * self.job.batch_bytes)

    def new_lane(self) -> Lane:
        with self._changed:
            self._entries.append(lane := Lane())
        return lane

    def close_lane(self, lane: Lane) -> None:
        with self._changed:
            del self._entries[self._place_of(lane)]

    def add(self, lane: Lane, chunk: C) -> None:
        nbytes, entry = chunk.nbytes, chunk
        self.largest_chunk_bytes = max(self.largest_chunk_bytes, nbytes)
        while not (is_held := self._obtain(nbytes)) and self._spill_some():
            pass
        if not is_held:
            entry = run = self._run_of([chunk])  # type: ignore[assignment]
            self._settle(run.index_bytes, 0)
        with self._changed:
            self._entries.insert(self._place_of(lane), entry)
            self._held_bytes += nbytes * is_held
            unpaid_bytes, self._unpaid_bytes = self._unpaid_bytes, 0
            if is_due := self._held_bytes >= self._condensing_bytes:
                self._condensing_bytes = _CONDENSING_GROWTH * self._held_bytes
        if unpaid_bytes:
            self.job.grow_index(self.memory, unpaid_bytes, f"the index of {self.name}")
        if is_due:
            self._condense()
        if self._live_runs > self.job.policy.most_runs:
            self._join_runs()

    def finish(self) -> None:
        """On the driver, once every lane is closed."""
        while self.has_spilled and self._held_bytes:
            share_bytes = -(-self._held_bytes // self.job.threads)
            spill, threads = functools.partial(self._spill, share_bytes), range(self.job.threads)
            self.job.drain(doing(spill, self.job.policy.spilling_bytes) for _ in threads)
        with self.memory.guard():
            self.is_finished = True
            if self.has_spilled:
                self.evict()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Nothing is spilled meanwhile. So be brief, and ask for no memory."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_evicting)
            if self._failure is not None:
                raise self._failure
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    def evict(self) -> None:
        """Under the guard: spill every chunk."""
        with self._changed:
            self._is_evicting = True
            self._changed.wait_for(lambda: not self._readers)
        try:
            if self.is_finished:
                self._before_spilling()
            while self._spill(self._held_bytes):
                pass
        except BaseException as failure:  # It may be half spilled, and on another job's thread.
            self._failure = failure
            raise
        finally:
            with self._changed:
                self._is_evicting = False
                self._changed.notify_all()

    def replace_runs(self, old: list[R], new: R, mark: Lane | None = None) -> None:
        """`mark` stands for the old ones, if they have been taken out."""
        with self._changed:
            start = self._place_of(mark or old[0])
            self._entries[start : start + (1 if mark else len(old))] = [new]
            self._live_runs -= len(old) - 1
        self._settle(new.index_bytes - sum(run.index_bytes for run in old), 0)
        for run in old:
            run.close()
        self.job.count("intermediate_merges")

    def close(self) -> None:
        self.memory.close()
        for run in self.runs:
            run.close()
        self._entries = []

    def _reclaim(self, wanted_bytes: int) -> None:
        held_bytes = self._held_bytes
        self.evict()
        with self._changed:  # Those who are spilling already ask for nothing, so they will end.
            self._changed.wait_for(lambda: not self._claims or self._held_bytes < held_bytes)

    def _obtain(self, nbytes: int) -> bool:
        """While condensing pays, it leaves room for the result."""
        return self.job.obtain(self.memory, nbytes, 2 * self._condensed_bytes * self._condenses)

    def _place_of(self, lane: Lane | Run) -> int:
        return next(i for i in reversed(range(len(self._entries))) if self._entries[i] is lane)

    def _spill_some(self) -> bool:
        """Leaves chunks for each other running task to spill. Returns whether to try again."""
        share_bytes = self.memory.held_bytes // max(self.job.running_tasks, 1)
        with self._changed:
            self._fullest_bytes = max(self._held_bytes, self._fullest_bytes)
            self._condensing_bytes = int(_CONDENSING_FULLNESS * self._fullest_bytes)
            # A short run would cost more than waiting for those that are being written.
            is_short = self._longest_stretch()[0] < share_bytes // 2
            if self._claims and (is_short or self._condenses):
                claims = self._claims
                self._changed.wait_for(lambda: self._claims < claims, 1)
                return True
        return (self._condenses and self._condense()) or self._spill(share_bytes)

    def _longest_stretch(self) -> tuple[int, int]:
        """Of neighbouring chunks: their bytes, and the place of the first."""
        best, start, nbytes = (0, 0), 0, 0
        for place, entry in enumerate(self._entries):
            if isinstance(entry, Run | Lane):
                start, nbytes = place + 1, 0
            elif (nbytes := nbytes + entry.nbytes) > best[0]:
                best = nbytes, start
        return best

    @contextlib.contextmanager
    def _claimed(self, most_bytes: int) -> Iterator[list[Any]]:
        """The first chunks of the longest stretch. What is left in the list takes their place."""
        with self._changed:
            (total_bytes, start), nbytes = self._longest_stretch(), 0
            stop = start
            while nbytes < min(total_bytes, max(most_bytes, 1)):
                nbytes, stop = nbytes + self._entries[stop].nbytes, stop + 1
            claimed, self._entries[start:stop] = self._entries[start:stop], [mark := Lane()]
            self._claims += 1
        try:
            yield claimed
        finally:
            with self._changed:
                place = self._place_of(mark)
                self._entries[place : place + 1] = claimed
                left_bytes = sum(each.nbytes for each in claimed if not isinstance(each, Run))
                self._held_bytes += left_bytes - nbytes
                self._claims -= 1
                self._changed.notify_all()

    def _spill(self, most_bytes: int) -> bool:
        if not self._held_bytes:
            return False
        with self._claimed(most_bytes) as chunks:
            if nbytes := sum(chunk.nbytes for chunk in chunks):
                with self.job.spilling(self.memory, nbytes):
                    chunks[:] = [run := self._run_of(chunks)]
                self._settle(run.index_bytes, nbytes)
        return bool(nbytes)

    def _run_of(self, chunks: list[C]) -> R:
        self.has_spilled = True
        run = self._write(chunks)
        with self._changed:
            self.run_count, self._live_runs = self.run_count + 1, self._live_runs + 1
            self.spilled_bytes += run.nbytes
        return run

    def _settle(self, index_bytes: int, freed_bytes: int) -> None:
        """What the index has grown by is paid for out of what was freed, as far as that goes."""
        with self._changed:
            counted = self.job.policy.counted_index_bytes
            owed_bytes = counted(self._index_bytes + index_bytes) - counted(self._index_bytes)
            owed_bytes += self._unpaid_bytes - freed_bytes
            self._index_bytes += index_bytes
            self._unpaid_bytes = max(owed_bytes, 0)
        self.memory.shrink(max(-owed_bytes, 0))

    def _condense(self) -> bool:
        """Returns whether that freed anything."""
        with self._claimed(self._held_bytes) as chunks:
            if len(chunks) < _LEAST_CONDENSED_CHUNKS:
                return False
            if (condensed := self._condensed(chunks)) is None:
                self._condenses = False
                return False
            made, old_bytes = [], sum(chunk.nbytes for chunk in chunks)
            new_bytes = grown_bytes = 0
            self._condenses = True
            for chunk in condensed:
                made.append(chunk)
                new_bytes += chunk.nbytes
                # The first batch of them is in the room that there is for spilling.
                more_bytes = max(new_bytes - self.job.batch_bytes - grown_bytes, 0)
                if new_bytes > _CONDENSED_SHARE * old_bytes or not self.memory.try_grow(more_bytes):
                    self.memory.shrink(grown_bytes)
                    self._condenses = False
                    return False
                grown_bytes += more_bytes
            chunks[:], self._condensed_bytes = made, new_bytes
            self.memory.shrink(old_bytes + grown_bytes - new_bytes)
        wanted_bytes = max(_CONDENSING_GROWTH * self._held_bytes, self.job.policy.least_store_bytes)
        latest_bytes = int(_CONDENSING_FULLNESS * self._fullest_bytes)
        is_pressed = _LEAST_CONDENSING_GROWTH * self._held_bytes < latest_bytes < wanted_bytes
        self._condensing_bytes = latest_bytes if is_pressed else wanted_bytes
        return True

    def _join_runs(self) -> None:
        """The smallest few neighbours, so that the index cannot fill the memory."""
        with self._changed:
            sizes = [e.nbytes if isinstance(e, Run) else math.inf for e in self._entries]
            totals = [
                sum(sizes[i : i + _JOINED_RUNS]) for i in range(len(sizes) - _JOINED_RUNS + 1)
            ]
            if min(totals, default=math.inf) == math.inf:
                return
            own = slice(start := totals.index(min(totals)), start + _JOINED_RUNS)
            runs, self._entries[own] = self._entries[own], [mark := Lane()]
        self.replace_runs(runs, self._joined(runs), mark)

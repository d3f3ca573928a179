"""One run of a plan: its share of memory, its threads and its counters."""

import collections
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import pyarrow as pa

from spill.runtime.advice import Advisor, Limit
from spill.runtime.compiling import absent_library_bytes, release_loader
from spill.runtime.heap import HeapWatch, release_free_memory
from spill.runtime.ledger import Ledger
from spill.runtime.options import ProcessLimit, RunOptions, limit_bytes_of
from spill.runtime.policy import LIBRARY_BYTES, START_UP_SLACK_BYTES, Policy, job_share
from spill.runtime.runs import RunFormat
from spill.runtime.scheduler import Scheduler
from spill.runtime.stats import ProgressReporter, Stats
from spill.runtime.tasks import Task, abandon, drained
from spill_memory import (
    MemoryLimitError,
    MemoryManager,
    Reservation,
    SpillFile,
    format_size,
    system,
)
from spill_memory.account import Account
from spill_memory.reservation import Reclaim
from spill_memory.space import SparseFile

T = TypeVar("T")
logger = logging.getLogger("spill.job")

# pyarrow's first array imports pandas, if it is installed. That must not happen inside a limit.
pa.array([])


class Job:
    """Operators state their minimums, and `admit` then grants them together or not at all."""

    def __init__(self, options: RunOptions, holders: int, scans: int = 1, columns: int = 1) -> None:
        """`holders` counts the operators that hold rows, and `columns` those of the widest."""
        self._started, self._options = time.perf_counter(), options
        self._cleanup = contextlib.ExitStack()
        self._counters: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        self.expected_rows: dict[str, int | None] = {"read": None, "write": None}
        self._input_checks: set[Callable[[], None]] = set()
        self._is_admitted = False
        self._minimum_bytes = 0
        self._stores: list[Reservation] = []

        start_up_bytes = 0
        if isinstance(options.memory, ProcessLimit):
            start_up_bytes = system.resident_bytes() + START_UP_SLACK_BYTES
            release_loader()
        self._cleanup.callback(release_free_memory)
        self._resident_bytes = system.resident_bytes() + absent_library_bytes()
        manager, outside_bytes = self._open_manager(start_up_bytes)
        if options.timeline is not None:
            self._cleanup.enter_context(manager._record(options.timeline, outside_bytes))
        self._account = account = Account(manager, "this job", will_end=True)
        self._cleanup.callback(account.close)

        share = options.share or job_share(manager.limit_bytes, account.obtainable_bytes)
        threads = options.threads or system.usable_cores()
        self.policy = policy = Policy(
            lambda: int(share * manager.limit_bytes), threads, holders, scans, columns
        )
        self.batch_bytes, self.threads = policy.batch_bytes, policy.threads
        self.advisor = Advisor(self._limit, policy)
        self.heap = HeapWatch(
            lambda: outside_bytes + manager.limit_bytes, policy.slack_bytes, self.threads, columns
        )
        account.request("spilling", policy.spilling_bytes)
        self._tasks_memory = account.request("tasks", policy.least_task_bytes)
        self._expected_tasks = [(0, "", 0)] * 2
        self._ledger = Ledger(account, self._tasks_memory, policy)
        report = options.progress and ProgressReporter(
            options.progress, self._counters, self.expected_rows
        )
        self._scheduler = Scheduler(self._ledger, account.create_file, self.check, report)
        self.close_at_end = self._cleanup.enter_context(contextlib.ExitStack()).callback
        """Takes what to call once no task is running any more, however the job ends."""
        self._cleanup.callback(self._scheduler.close)

    def _open_manager(self, start_up_bytes: int) -> tuple[MemoryManager, int]:
        """With what the process may hold beside its budget."""
        options, memory = self._options, self._options.memory
        if isinstance(memory, MemoryManager):
            self._limit = Limit(memory.limit_bytes)
            # What its other consumers hold is resident already, and inside the limit.
            outside_bytes = max(self._resident_bytes - memory._budget.reserved_bytes, 0)
            # So is what earlier jobs freed, but the allocator has kept.
            memory._outside_bytes = min(memory._outside_bytes, outside_bytes)
            return memory, memory._outside_bytes

        counted_bytes = self._resident_bytes * isinstance(memory, ProcessLimit)
        limit = Limit(limit_bytes_of(memory), LIBRARY_BYTES + counted_bytes, start_up_bytes)
        manager = MemoryManager(
            limit.budget_bytes, spill_dir=options.spill_dir, max_disk=options.max_disk
        )
        self._limit = limit
        outside_bytes = self._resident_bytes - counted_bytes + limit.nbytes - limit.budget_bytes
        return self._cleanup.enter_context(manager), outside_bytes

    def reserve(self, name: str, minimum_bytes: int, reclaim: Reclaim | None = None) -> Reservation:
        """Once the job runs, there are no more minimums, so it holds these bytes instead."""
        if not self._is_admitted:
            return self._account.request(name, minimum_bytes, reclaim)
        reservation = self._account.request(name, 0, reclaim)
        self._account.admit()
        if minimum_bytes:
            self.grow(reservation, minimum_bytes, name)
        return reservation

    def reserve_store(self, name: str, reclaim: Reclaim) -> Reservation:
        if self._is_admitted:
            return self.reserve(name, 0, reclaim)
        self._stores.append(self.reserve(name, self.policy.least_store_bytes, reclaim))
        return self._stores[-1]

    def expect_task(self, working_bytes: int, purpose: str, feeding_bytes: int = 0) -> None:
        """Before `admit`, so that a limit that is too small for it is refused at once.

        `feeding_bytes` is for the task that feeds it, if what that holds is known.
        """
        self._expected_tasks.append((working_bytes + feeding_bytes, purpose, feeding_bytes))

    def admit(self) -> None:
        *_, (second_bytes, _, _), (nbytes, purpose, feeding_bytes) = sorted(self._expected_tasks)
        least_bytes = self.policy.least_task_bytes
        name = purpose if nbytes > least_bytes else "tasks"
        minimum_bytes = max(least_bytes, nbytes + least_bytes // 2)
        self._account.revise(self._tasks_memory, name, minimum_bytes)
        if minimum_bytes > least_bytes:
            self.advisor.foresee_hardest(nbytes, second_bytes, feeding_bytes)
        # Runs can be joined, but their indexes cannot be spilled, so something must be left over.
        leeway = self.reserve("indexes", self.policy.index_bytes)
        self._minimum_bytes = self._account.requested_bytes + self.policy.slack_bytes
        self._account.admit(self.policy.slack_bytes)
        leeway.close()
        self._is_admitted, self._tasks_memory.name = True, "tasks"
        logger.debug(
            "starting with %s, on %d threads, in batches of %s",
            *(format_size(self.policy.share_bytes), self.threads, format_size(self.batch_bytes)),
        )

    def run(self, tasks: Iterable[Task[T]], feeds_tasks: bool = False) -> Generator[T, None, None]:
        """On the driver: the results of each task in turn. Closing this cancels the tasks."""
        return self._scheduler.run(tasks, feeds_tasks=feeds_tasks)

    def drain(self, tasks: Iterable[Task[None]]) -> None:
        """On the driver: run tasks that leave their rows in a store."""
        collections.deque(self._scheduler.run(tasks, is_filling=True), 0)

    def as_tasks(self, results: Iterable[T], size: Callable[[], int]) -> Iterator[Task[T]]:
        """Makes tasks of what the driver has, so that the steps that follow run on every thread."""
        group: list[T] = []
        sizes: list[int] = []
        rows = most_bytes = 0

        def task() -> Task[T]:
            nbytes, largest_bytes = sum(sizes), max(sizes)
            sizes.clear()
            room_bytes = min(self.policy.row_room_bytes(largest_bytes), largest_bytes)
            made = Task(drained(group), 0, nbytes, rows, room_bytes=room_bytes, input_bytes=nbytes)
            # What a task has been given cannot be spilled, so none may queue behind a huge row.
            return replace(made, is_barrier=self.policy.is_huge(largest_bytes))

        try:
            for result in results:
                if not sizes:
                    group, rows, most_bytes = [], 0, size()
                count = len(result)  # type: ignore[arg-type]
                purpose = "a row on its way" if count == 1 else "a batch on its way"
                nbytes = self._scheduler.hold(result, purpose)
                group.append(result)
                sizes.append(nbytes)
                rows += count
                del result
                if sum(sizes) + nbytes > most_bytes:
                    yield task()
            if sizes:
                yield task()
        finally:
            self._scheduler.release(sum(sizes))
            abandon(results)

    def part_bytes(self, is_regrouped: bool = False) -> int:
        """How much one task should give, in the memory that there is now."""
        return self.policy.part_bytes(self._ledger.room_bytes(is_regrouped))

    def task_bytes(self) -> int:
        """How much one task may hold, in the memory that there is now."""
        return self.policy.task_bytes(self._ledger.room_bytes())

    @property
    def running_tasks(self) -> int:
        return self._scheduler.running_tasks

    def make_room(self, nbytes: int, purpose: str) -> None:
        """The calling task may hold this much more than it said, until it ends."""
        if self._scheduler.make_room(nbytes, purpose):
            release_free_memory()

    def return_room(self, kept_bytes: int) -> None:
        """Before a task hands a large row on, so that the next step can have its room."""
        self._scheduler.return_room(kept_bytes)

    def on_the_driver(self, results: Generator[T, None, None]) -> Iterator[T]:
        """Of work that only the driver can do. Room for a large row lasts until that is made."""
        with contextlib.closing(results):
            while True:
                with self._scheduler.brief_room():
                    made = list(itertools.islice(results, 1))
                if not made:
                    return
                yield made.pop()

    def expect_row(self, row_bytes: int) -> None:
        """Before it is made, so that the freed copies of a large one are not left resident."""
        self.advisor.largest_row_bytes = max(self.advisor.largest_row_bytes, row_bytes)
        if row_bytes > self.policy.slack_bytes:  # The slack cannot take a freed copy of it.
            self.heap.largest_row_bytes = max(self.heap.largest_row_bytes, row_bytes)

    def make_room_for_row(self, row_bytes: int, purpose: str, making_bytes: int = 0) -> None:
        """`making_bytes` is what it takes to make the row, if that may be more than its copies."""
        self.expect_row(row_bytes)
        room_bytes = max(self.policy.row_room_bytes(row_bytes), making_bytes)
        if room_bytes and self._scheduler.hands_rows_over:
            self.advisor.foresee_handover(row_bytes, room_bytes * self._scheduler.is_in_a_task)
        try:
            self.make_room(room_bytes, purpose)
        except MemoryLimitError as error:  # The advice must see the row into the output, too.
            error.missing_bytes += self.policy.dictionary_bytes()
            if self._scheduler.keeps_room_while_feeding:
                error.missing_bytes += self.policy.row_room_bytes(row_bytes)
            raise

    def obtain(self, store: Reservation, nbytes: int, spare_bytes: int = 0) -> bool:
        """Grow a store's reservation if that leaves the tasks their room. It never waits."""
        if store.held_bytes + nbytes <= store.minimum_bytes:
            return store.try_grow(nbytes)
        wanted_bytes = nbytes + spare_bytes + self._ledger.lacking_bytes
        is_starved = store.held_bytes + nbytes <= self.policy.fair_store_bytes
        if is_starved:
            self._account.free_up(store, wanted_bytes)
        return (is_starved or wanted_bytes <= self._account.free_bytes) and store.try_grow(nbytes)

    def grow(self, reservation: Reservation, nbytes: int, purpose: str) -> None:
        """For what cannot be spilled. Tasks that only add speed make way for it."""
        if not reservation.try_grow(nbytes):
            self._scheduler.insist(nbytes, purpose, reservation)

    def grow_index(self, store: Reservation, nbytes: int, purpose: str) -> None:
        try:
            self.grow(store, nbytes, purpose)
        except MemoryLimitError as error:  # The advice must see the rest of the input in, too.
            rows = max(self._counters["read"], 1)
            growth = (self.expected_rows["read"] or rows) / rows
            error.missing_bytes += self.policy.missing_for_index(growth)
            raise

    def spilling(self, store: Reservation, nbytes: int) -> contextlib.AbstractContextManager[None]:
        """Tells the log and the timeline of a spill that a store makes by itself."""
        return self._account.spilling(store, nbytes)

    def scratch_file(self) -> SpillFile:
        return self._account.create_file()

    def sparse_file(self, size: int) -> SparseFile:
        return self._account.create_sparse_file(size)

    def run_format(self, schema: pa.Schema) -> RunFormat:
        return RunFormat(schema, self._account.create_file, self._options.spill_codec)

    def checked(self, batches: Iterable[T]) -> Iterator[T]:
        """Every long loop goes through this, to mind the heap and to stop with the job."""
        for batch in batches:
            self.check()
            yield batch
            del batch

    def check(self) -> None:
        if self._scheduler.is_closed:
            raise InterruptedError("the job has been stopped")
        self._account.check_open()
        self.heap.trim()

    def depend_on(self, check_unchanged: Callable[[], None]) -> None:
        """The job's result stands only if an input is still the same at its end."""
        with self._lock:
            self._input_checks.add(check_unchanged)

    def check_inputs(self) -> None:
        with self._lock:
            checks = list(self._input_checks)
        for check_unchanged in checks:
            check_unchanged()

    def count(self, counter: str, amount: int = 1) -> None:
        with self._lock:
            self._counters[counter] += amount

    def stats(self, files: Sequence[str] = (), output_bytes: int = 0) -> Stats:
        is_whole_process = isinstance(self._options.memory, ProcessLimit)
        peak_bytes = system.peak_resident_bytes() if is_whole_process else self.heap.peak_bytes
        return Stats(
            rows=self._counters["write"],
            input_rows=self._counters["read"] - self._counters["read_again"],
            input_bytes=self._counters["input_bytes"],
            seconds=time.perf_counter() - self._started,
            memory_limit_bytes=self._limit.nbytes,
            peak_memory_bytes=max(peak_bytes - self._resident_bytes * (not is_whole_process), 0),
            spilled_bytes=self._account.spilled_bytes,
            exchanged_bytes=self._counters["exchanged_bytes"],
            output_bytes=output_bytes,
            files=tuple(files),
            runs=self._account.file_count,
            intermediate_merges=self._counters["intermediate_merges"],
            values_encoded=self._counters["values_encoded"],
            values_decoded=self._counters["values_decoded"],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        refusal = None
        with self._cleanup:  # The advice looks at reservations, so it comes before they close.
            if isinstance(error, MemoryLimitError) and error.missing_bytes:
                refusal = self._with_advice(error)
        seconds, spilled = time.perf_counter() - self._started, self._account.spilled_bytes
        logger.debug("ended after %.2f s, having spilled %s", seconds, format_size(spilled))
        if refusal:
            raise refusal from None

    def _with_advice(self, error: MemoryLimitError) -> MemoryLimitError:
        minimum_bytes, stores = self._minimum_bytes, len(self._stores)
        if self._is_admitted:  # Steps that are over by now would be over under any limit.
            stores = sum(bool(store.minimum_bytes) for store in self._stores)
            unreserved_bytes = self.policy.slack_bytes + self.policy.index_bytes
            minimum_bytes = min(self._account.minimum_bytes + unreserved_bytes, minimum_bytes)
        error.missing_bytes = max(error.missing_bytes, self._scheduler.most_missing_bytes)
        tasks_bytes = self._ledger.sized_bytes_at_refusal
        return self.advisor.refusal(error, minimum_bytes, stores, tasks_bytes)

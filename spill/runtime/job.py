"""One run of a plan: its share of memory, its threads and its counters."""

import collections
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import pyarrow as pa

from spill.runtime.allowance import Allowance
from spill.runtime.heap import HeapWatch, release_free_memory
from spill.runtime.options import ProcessLimit, RunOptions
from spill.runtime.parallel import Part, Pipeline
from spill.runtime.runs import RunFormat
from spill.runtime.stats import PhaseClock, Stats
from spill_kernels import load_kernels
from spill_memory import (
    MemoryLimitError,
    MemoryManager,
    Reservation,
    SpillFile,
    format_size,
    parse_size,
    system,
)
from spill_memory.account import Account
from spill_memory.manager import default_limit_bytes
from spill_memory.reservation import Reclaim
from spill_memory.space import SparseFile

T = TypeVar("T")
logger = logging.getLogger("spill.job")

# pyarrow's first array imports pandas, if it is installed. That must not happen inside a limit.
pa.array([])

# Pages of Arrow's code that a job touches for the first time, thread stacks and Python's objects.
LIBRARY_BYTES = 24_000_000
# How far the peak while loading kernels may lie above the size just after.
_START_UP_SLACK_BYTES = 3_000_000
_BATCH_BYTES_RANGE = 16_000, 8_000_000
# A row larger than a batch travels alone, and is copied this many times on its way.
_COPIES_OF_A_LARGE_ROW = 5
_DRAINING_SECONDS = 1


class Job:
    """Operators `reserve` their minimums, and `admit` then grants them together or not at all."""

    def __init__(self, options: RunOptions, holding_operators: int) -> None:
        self._started = time.perf_counter()
        self._options, self.holding_operators = options, holding_operators
        self._cleanup = contextlib.ExitStack()
        self._counters: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        self.threads = options.threads or system.usable_cores()
        self.expected_rows: dict[str, int | None] = {"read": None, "write": None}
        self.scan_count = 1
        self._is_closed, self._clock = False, PhaseClock()
        # There is room for only one large row to be decoded at a time.
        self.large_row_turn = threading.Lock()

        self._allowances: list[Allowance] = []
        self._input_checks: set[Callable[[], None]] = set()
        self._pipelines: weakref.WeakSet[Pipeline[Any]] = weakref.WeakSet()

        load_kernels()
        self._start_up_bytes = 0
        if isinstance(options.memory, ProcessLimit):
            self._start_up_bytes = system.resident_bytes() + _START_UP_SLACK_BYTES
            system.release_library("libllvmlite.so")  # It has done its work, and takes 45 MB.
        self._cleanup.callback(release_free_memory)
        self._manager = manager = self._open_manager()
        outside_bytes = self._baseline_bytes + self.limit_bytes - manager.limit_bytes
        if options.timeline is not None:
            self._cleanup.enter_context(manager._record(options.timeline, outside_bytes))
        self._account = Account(manager, "this job", will_end=True)
        self._cleanup.callback(self._account.close)
        self._cleanup.callback(self._close_pipelines)
        # A job that arrives while others hold most of the budget waits, rather than crawling.
        share_bytes = max(self._account.obtainable_bytes, manager.limit_bytes // 3)
        if options.share is not None:
            share_bytes = int(options.share * manager.limit_bytes)
        self._share = share_bytes / max(manager.limit_bytes, 1)
        smallest, largest = _BATCH_BYTES_RANGE
        batch_bytes = share_bytes // (64 + 32 * holding_operators)
        self.batch_bytes = min(max(batch_bytes, smallest), largest)

        margin_bytes = min(share_bytes // 10, 256_000_000)
        self._account.request("allocator slack", margin_bytes)
        self._large_rows = self._account.request("large rows", 0)
        self.heap = HeapWatch(lambda: outside_bytes + manager.limit_bytes, margin_bytes)

    @property
    def share_bytes(self) -> int:
        """What the job may plan with. It follows the limit."""
        share_bytes = int(self._share * self._manager.limit_bytes)
        return max(share_bytes - self._large_rows.minimum_bytes, 0)

    @property
    def free_bytes(self) -> int:
        return self._account.free_bytes

    def _open_manager(self) -> MemoryManager:
        memory = self._options.memory
        self._owns_manager = not isinstance(memory, MemoryManager)
        self._baseline_bytes = system.resident_bytes()
        if isinstance(memory, MemoryManager):
            self.limit_bytes = self._budget_bytes = memory.limit_bytes
            # What its other consumers hold is resident already, and inside the limit.
            self._baseline_bytes -= min(memory._budget.reserved_bytes, self._baseline_bytes)
            # So is what earlier jobs freed, but the allocator has kept.
            memory._outside_bytes = self._baseline_bytes = min(
                memory._outside_bytes, self._baseline_bytes
            )
            return memory

        outside_bytes = LIBRARY_BYTES
        if isinstance(memory, ProcessLimit):
            outside_bytes += self._baseline_bytes
            memory, self._baseline_bytes = memory.limit, 0
        self.limit_bytes = default_limit_bytes() if memory is None else parse_size(memory)
        self._budget_bytes = self.limit_bytes - outside_bytes
        if self.limit_bytes < self._start_up_bytes:  # The process has been over it already.
            self._budget_bytes = min(self._budget_bytes, self.limit_bytes - self._start_up_bytes)
        disk = self._options.spill_dir, self._options.max_disk
        manager = MemoryManager(max(self._budget_bytes, 0), spill_dir=disk[0], max_disk=disk[1])
        return self._cleanup.enter_context(manager)

    def reserve(self, name: str, minimum_bytes: int, reclaim: Reclaim | None = None) -> Reservation:
        return self._account.request(name, minimum_bytes, reclaim)

    def revise(self, reservation: Reservation, name: str, minimum_bytes: int) -> None:
        """Before `admit`, for a consumer that needed its reservation to find its minimum."""
        self._account.revise(reservation, name, minimum_bytes)

    def admit(self) -> None:
        self._account.admit()
        logger.debug(
            "starting with %s, on %d threads, in batches of %s",
            *(format_size(self.share_bytes), self.threads, format_size(self.batch_bytes)),
        )

    def secure(self, reservation: Reservation, wanted_bytes: int, *, reclaim: bool = False) -> int:
        """Raise a minimum towards `wanted_bytes`, as far as memory allows. Returns it."""
        wanted_bytes = max(wanted_bytes, reservation.minimum_bytes)
        return self._account.secure(reservation, wanted_bytes, reclaim=reclaim)

    def require(self, reservation: Reservation, needed_bytes: int, purpose: str) -> None:
        """Raise a minimum to `needed_bytes`, or fail with an error that names the purpose."""
        if needed_bytes > reservation.minimum_bytes:
            self._account.require(reservation, needed_bytes, purpose)
            release_free_memory()

    def make_room_for_row(self, row_bytes: int, purpose: str) -> None:
        self.make_room(_COPIES_OF_A_LARGE_ROW * row_bytes, purpose)

    def make_room(self, nbytes: int, purpose: str) -> None:
        """For something larger than any operator planned for. The room stays until the job ends."""
        if nbytes <= self._large_rows.minimum_bytes:
            return
        # Pipelines free their spare memory only as the parts that are using it end.
        deadline = time.monotonic() + _DRAINING_SECONDS
        while self.secure(self._large_rows, nbytes, reclaim=True) < nbytes <= self._budget_bytes:
            for allowance in self._allowances:
                allowance.give_back()
            if time.monotonic() > deadline or self._is_closed:
                break
            time.sleep(0.01)
        self.require(self._large_rows, nbytes, purpose)
        release_free_memory()

    def allowance(self, reservation: Reservation, pipeline: Pipeline[T]) -> Allowance:
        self._allowances.append(Allowance(reservation, pipeline, self._account.secure))
        return self._allowances[-1]

    def scratch_file(self) -> SpillFile:
        return self._account.create_file()

    def sparse_file(self, size: int) -> SparseFile:
        return self._account.create_sparse_file(size)

    def run_format(self, schema: pa.Schema) -> RunFormat:
        return RunFormat(schema, self._account, self._options.spill_codec)

    def pipeline(self, queued_parts: int, size_of: Callable[[T], int]) -> Pipeline[T]:
        pipeline = Pipeline(self.threads, queued_parts, size_of, self._stop)
        with self._lock:
            self._pipelines.add(pipeline)
        return pipeline

    def in_background(self, results: Iterator[T], size_of: Callable[[T], int]) -> Iterator[T]:
        """Work a couple of batches ahead on another thread. It must not draw on other operators."""
        if self.threads == 1:
            return results
        pipeline = self.pipeline(0, size_of)
        pipeline.memory_bytes = 2 * self.batch_bytes
        return pipeline.run(iter([Part(results, 0)]))

    def checked(self, batches: Iterable[T]) -> Iterator[T]:
        """Every long loop goes through this, to mind the heap and to stop with the job."""
        for batch in batches:
            if self._is_closed:
                raise InterruptedError("the job has been stopped")
            self._account.check_open()
            self.heap.trim()
            yield batch
            del batch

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

    def report_progress(self, phase: str) -> None:
        """Call this on the thread that runs the plan, where the user expects their callback."""
        if self._options.progress is not None:
            rows, total_rows = self._counters[phase], self.expected_rows[phase]
            self._options.progress(self._clock.progress(phase, rows, total_rows))

    def stats(self, files: Sequence[str] = (), output_bytes: int = 0) -> Stats:
        is_whole_process = isinstance(self._options.memory, ProcessLimit)
        peak_bytes = system.peak_resident_bytes() if is_whole_process else self.heap.peak_bytes
        return Stats(
            rows=self._counters["write"],
            input_rows=self._counters["read"] - self._counters["read_again"],
            input_bytes=self._counters["input_bytes"],
            seconds=time.perf_counter() - self._started,
            memory_limit_bytes=self.limit_bytes,
            peak_memory_bytes=max(peak_bytes - self._baseline_bytes, 0),
            spilled_bytes=self._account.spilled_bytes,
            exchanged_bytes=self._counters["exchanged_bytes"],
            output_bytes=output_bytes,
            files=tuple(files),
            runs=self._account.file_count,
            intermediate_merges=self._counters["intermediate_merges"],
            values_encoded=self._counters["values_encoded"],
            values_decoded=self._counters["values_decoded"],
        )

    def _stop(self) -> None:
        self._is_closed = True

    def _close_pipelines(self) -> None:
        """A thread may start another before it ends."""
        while True:
            with self._lock:
                if not self._pipelines:
                    return
                pipeline = self._pipelines.pop()
            pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop()
        self._cleanup.close()
        seconds, spilled = time.perf_counter() - self._started, self._account.spilled_bytes
        logger.debug("ended after %.2f s, having spilled %s", seconds, format_size(spilled))
        if isinstance(error, MemoryLimitError) and error.missing_bytes and self._owns_manager:
            raise self._with_advice(error) from None

    def _with_advice(self, error: MemoryLimitError) -> MemoryLimitError:
        # Minimums grow with the limit, by up to two thirds of what is added to it.
        missing_bytes = 3 * error.missing_bytes + max(-self._budget_bytes, 0) + 2_000_000
        missing_bytes = max(missing_bytes, self._start_up_bytes - self.limit_bytes)
        enough_megabytes = -(-(self.limit_bytes + missing_bytes) // 10_000_000) * 10
        reason = (
            "the interpreter and libraries leave too little" if self._budget_bytes < 1e6 else error
        )
        return MemoryLimitError(
            f"the memory limit of {format_size(self.limit_bytes)} is too small: {reason}. "
            f"A limit of {enough_megabytes}MB would do for this",
            missing_bytes=missing_bytes,
        )

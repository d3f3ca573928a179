"""The memory that one plan's tasks share on a worker."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from spill.distributed.heap import reusing_pages
from spill.execution.exchange.blocks import REPLY_BYTES, MapOutput
from spill.execution.exchange.stages import Send
from spill.runtime.compiling import absent_library_bytes, load_all_kernels
from spill.runtime.heap import release_free_memory
from spill.runtime.options import ProcessLimit, RunOptions, limit_bytes_of
from spill.runtime.policy import LIBRARY_BYTES
from spill.runtime.stats import Stats
from spill_memory import MemoryLimitError, MemoryManager, format_size, system
from spill_memory.account import Account

REPLIES_AT_ONCE = 2
# A reply is mapped, joined, and copied by Dask on its way out.
_SERVING_BYTES = 4 * REPLIES_AT_ONCE * REPLY_BYTES
_DASK_BYTES = 16_000_000
_LEAST_TASK_MEMORY_BYTES = 150_000_000
# Beyond this share of a worker's own memory limit, Dask starts to spill, and then pauses it.
_SHARE_OF_DASKS_LIMIT = 0.7


class WorkerBudget:
    def __init__(
        self, options: RunOptions, threads: int, dasks_limit: int | None, folder: str
    ) -> None:
        memory = options.memory
        if dasks_limit and memory in (None, ProcessLimit(None)):
            memory = ProcessLimit(int(_SHARE_OF_DASKS_LIMIT * dasks_limit))
        load_all_kernels(memory)
        release_free_memory()
        self._limit_bytes = limit_bytes_of(memory)
        resident_bytes = system.resident_bytes() + absent_library_bytes()
        self._baseline_bytes = resident_bytes if isinstance(memory, ProcessLimit) else 0
        budget_bytes = self._limit_bytes - self._baseline_bytes - LIBRARY_BYTES - _DASK_BYTES
        if budget_bytes < 2 * _SERVING_BYTES:
            needed = format_size(self._limit_bytes - budget_bytes + 4 * _SERVING_BYTES)
            raise MemoryLimitError(f"a worker needs a limit of {needed} or more")

        disk = options.spill_dir or folder, options.max_disk
        self.manager = MemoryManager(budget_bytes, spill_dir=disk[0], max_disk=disk[1])
        self.manager._outside_bytes = resident_bytes + LIBRARY_BYTES
        self.account = Account(self.manager, "serving blocks", will_end=False)
        self.serving = self.account.request("serving blocks", _SERVING_BYTES)
        self.account.admit()
        # With little memory, one task on all the threads does better than several that each crawl.
        threads = options.threads or threads
        turns = min(max(budget_bytes // _LEAST_TASK_MEMORY_BYTES, 1), threads)
        self._turns = threading.Semaphore(turns)
        self._task_options = RunOptions(
            memory=self.manager,
            spill_codec=options.spill_codec,
            threads=threads // turns,
            share=(1 - _SERVING_BYTES / budget_bytes) / turns,
        )

    def new_output(self, stage: Send) -> MapOutput:
        """It outlasts the task that fills it, and so does the memory of its index."""
        index = self.manager.reserve("the index of blocks")
        return MapOutput(self.account.create_file(), index, stage.receivers, len(stage.streams))

    @contextlib.contextmanager
    def turn(self) -> Iterator[RunOptions]:
        with self._turns, reusing_pages():
            try:
                yield self._task_options
            except MemoryLimitError as error:
                limit = format_size(self._limit_bytes)
                raise MemoryLimitError(
                    f"a worker's limit of {limit} is too small: {error}"
                ) from None

    def as_the_workers(self, stats: Stats) -> Stats:
        """A task's own figures are in terms of the shared manager."""
        peak_bytes = stats.peak_memory_bytes + LIBRARY_BYTES + self._baseline_bytes
        return dataclasses.replace(
            stats, memory_limit_bytes=self._limit_bytes, peak_memory_bytes=peak_bytes
        )

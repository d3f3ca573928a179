"""An operator's remaining output, which stays spillable while it is being emitted."""

from collections.abc import Iterator

import pyarrow as pa

from spill.batches.sizing import concat
from spill.runtime.job import Job
from spill.runtime.runs import Run, RunFormat
from spill_memory import Reservation


class PendingOutput:
    """Batches that are computed from state in memory, until a spill writes the rest of them out."""

    def __init__(
        self, job: Job, run_format: RunFormat, memory: Reservation, reading: Reservation
    ) -> None:
        self._job, self._format, self._memory, self._reading = job, run_format, memory, reading
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held_bytes = 0
        self._run: Run | None = None

    def take_over(self, batches: Iterator[pa.RecordBatch], held_bytes: int) -> None:
        """Under the guard. `batches` must be all that keeps `held_bytes` of the memory in use."""
        self._batches, self._held_bytes = batches, held_bytes

    def spill(self) -> None:
        """Under the guard."""
        if self._held_bytes:
            self._run = self._format.write(self._job.checked(self._batches))
            self._let_go(concat([batch]) for batch in self._run.batches(self._reading))

    def batches(self) -> Iterator[pa.RecordBatch]:
        while True:
            with self._memory.guard():
                if (batch := next(self._batches, None)) is None:
                    self._let_go(iter(()))
                    break
            yield batch
            del batch
        if self._run is not None:
            self._run.close()

    def _let_go(self, rest: Iterator[pa.RecordBatch]) -> None:
        self._batches = rest
        self._memory.shrink(self._held_bytes)
        self._held_bytes = 0

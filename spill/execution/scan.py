"""Reads a source ahead on several threads, in order and inside the budget."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import coalesce
from spill.execution.operator import Operator, Step, T, Task, result_bytes
from spill.formats.reading import Context
from spill.runtime.job import Job
from spill.runtime.parallel import Part, Pipeline
from spill.sources.request import Read, Request, Source, ValueRange

# Besides the reader's own memory, a thread holds a batch as it goes through the steps that follow.
_STEP_BATCHES = 3
_SHARES_OF_MEMORY = 0.35, 0.5


class Scan(Operator):
    def __init__(self, source: Source, request: Request, splits: Sequence[range] = ()) -> None:
        super().__init__(request.schema)
        self.source, self.request, self._splits = source, request, splits

    def bind(self, task: Task) -> None:
        if self._splits:
            rows = self.request.rows.clipped(self._splits[task.number])
            self.request = dataclasses.replace(self.request, rows=rows)

    @property
    def row_count(self) -> int | None:
        """How many it will look at."""
        count = self.source.row_count
        rows = None if count is None else self.request.rows.stretch(count)
        return None if rows is None else len(rows)

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._memory = job.reserve("scan", 0)
        context = Context(job, self._memory, self.request.meter)
        # With the hardest read among the minimums, a limit that is too small is refused at once.
        hardest = self.source.hardest_read(self.request, context)
        reads = self.source.reads(self.request, context)
        self._reads = itertools.chain(first := list(itertools.islice(reads, 1)), reads)
        if read := max(filter(None, [*first, hardest]), key=self._needed_bytes, default=None):
            is_notable = read.working_bytes > job.share_bytes // 4
            job.revise(
                self._memory, read.purpose if is_notable else "scan", self._needed_bytes(read)
            )

    def narrow_to(self, wanted: ValueRange) -> None:
        if wanted.column < len(columns := self.request.columns):
            self.request.useful_ranges.append(
                wanted._replace(column=columns[wanted.column].position)
            )

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self.mapped(lambda batch: [batch])

    def mapped(self, step: Step[T]) -> Iterator[T]:
        if self.source.is_parallel:
            pipeline: Pipeline[T] = self.job.pipeline(self.job.threads, result_bytes)
            results = pipeline.run(self._parts(step, pipeline))
        else:
            results = (result for read in self._reads for result in self._results(read, step))
        for result in results:
            self.job.report_progress("read")
            yield result
            del result
        self.job.report_progress("read")
        self._memory.close()

    def _needed_bytes(self, read: Read) -> int:
        return read.working_bytes + (_STEP_BATCHES + 2) * self.job.batch_bytes

    def _wanted_bytes(self, read: Read) -> int:
        """Enough for every other thread to finish a read while the first one's is consumed."""
        threads, share_bytes = self.job.threads, self.job.share_bytes
        total_bytes = read.decoded_bytes * (self.source.row_count or 0) // max(read.rows, 1)
        if share_bytes // 4 < total_bytes < share_bytes * 2 // 3 and self.job.holding_operators:
            return 0  # The memory is better spent on not having to spill.
        return threads * self._needed_bytes(read) + (threads - 1) * read.decoded_bytes

    def _cap_bytes(self, read: Read) -> float:
        """A second thread is worth more than the longer runs that its memory would make."""
        usual_bytes, most_bytes = (share * self.job.share_bytes for share in _SHARES_OF_MEMORY)
        two_reads_bytes = 2 * self._needed_bytes(read)
        if two_reads_bytes > most_bytes:
            return usual_bytes
        return min(max(two_reads_bytes + read.decoded_bytes // 2, usual_bytes), most_bytes)

    def _parts(self, step: Step[T], pipeline: Pipeline[T]) -> Iterator[Part[T]]:
        allowance = self.job.allowance(self._memory, pipeline)
        needed_bytes = self._memory.minimum_bytes
        for read in self._reads:
            needed_bytes = max(needed_bytes, self._needed_bytes(read))
            self.job.require(self._memory, needed_bytes, read.purpose)
            memory_bytes = allowance.obtain(
                needed_bytes, self._wanted_bytes(read), self._cap_bytes(read)
            )
            allowance.divide(memory_bytes, 2 * self.job.batch_bytes)
            yield Part(
                self._results(read, step), read.working_bytes + _STEP_BATCHES * self.job.batch_bytes
            )

    def _results(self, read: Read, step: Step[T]) -> Iterator[T]:
        for batch in self.job.checked(coalesce(read.results, self.job.batch_bytes)):
            yield from step(batch)
            del batch

"""A source's reads, as tasks."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Sequence

import pyarrow as pa

from spill.batches.sizing import coalesce
from spill.execution.operator import Assignment, Operator, Tasks
from spill.formats.reading import Context, converters_of
from spill.runtime.job import Job
from spill.runtime.tasks import Task, drained
from spill.sources.request import Read, Request, Source, ValueRange
from spill_rowformat.type_tree import TypeTree

# A read that has not started holds its file's footer, and plans for its pages.
_MAX_CHAINED_READS = 64
_LARGE_READ_BATCHES = 32


class Scan(Operator):
    is_repeated = False
    """Whether another scan has read its rows before."""

    def __init__(self, source: Source, request: Request, splits: Sequence[range] = ()) -> None:
        super().__init__(request.schema)
        self.source, self.request, self._splits = source, request, splits
        self.counts_rows = not (request.conditions or request.ranks)
        self._tree = TypeTree(self.schema)

    def bind(self, assignment: Assignment) -> None:
        if self._splits:
            rows = self.request.rows.clipped(self._splits[assignment.number])
            self.request = dataclasses.replace(self.request, rows=rows)

    @property
    def row_count(self) -> int | None:
        """How many it will look at."""
        count = self.source.row_count
        rows = None if count is None else self.request.rows.stretch(count)
        return None if rows is None else len(rows)

    @property
    def ordered_dictionary_bytes(self) -> int:
        """As far as it is known beforehand."""
        converters = converters_of(self.request.columns)
        return self.source.dictionary_bytes if converters.ordered_dictionaries else 0

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._footers = job.reserve("the footers of the input", self.source.metadata_bytes)
        self._prepare_reads(job, Context(job, self.request.meter, is_repeated=self.is_repeated))

    def _prepare_reads(self, job: Job, context: Context) -> None:
        hardest = self.source.hardest_read(self.request, context)
        reads = self.source.reads(self.request, context)
        first = list(itertools.islice(reads, 1))
        # A read that is cancelled closes its files once nothing refers to it.
        self._reads = itertools.chain(drained(first), reads)
        if known := list(filter(None, [*first, hardest])):
            job.expect_task(*max((read.working_bytes, read.purpose) for read in known))
        # If there are too few reads to go round, other threads can still take the steps after.
        expected_rows = len(self.request.ranks.places) if self.request.ranks else self.row_count
        self._has_few_reads = any(
            read.nbytes > _LARGE_READ_BATCHES * job.batch_bytes
            and read.rows * job.threads > 1.5 * (expected_rows or read.rows * job.threads)
            for read in first
        )

    def narrow_to(self, wanted: ValueRange) -> None:
        if wanted.column < len(columns := self.request.columns):
            self.request.useful_ranges.append(
                wanted._replace(column=columns[wanted.column].position)
            )

    def tasks(self) -> Tasks:
        if not self.source.is_parallel:
            return self.regrouped(self.job.on_the_driver(self._batches(list(self._reads))))
        if self._has_few_reads:
            return self.regrouped(self.job.run(self._chained(), feeds_tasks=True))
        return self._chained()

    def close(self) -> None:
        self._footers.close()

    def _chained(self) -> Tasks:
        """Small reads share a task, so that their batches can be joined."""
        reads: list[Read] = []
        nbytes = 0
        for read in self._reads:
            if reads and (nbytes + read.nbytes > self.job.batch_bytes):
                yield self._task(reads)
                reads, nbytes = [], 0
            reads.append(read)
            nbytes += max(read.nbytes, self.job.batch_bytes // _MAX_CHAINED_READS)
            if nbytes >= self.job.batch_bytes:
                yield self._task(reads)
                reads, nbytes = [], 0
        if reads:
            yield self._task(reads)

    def _task(self, reads: list[Read]) -> Task[pa.RecordBatch]:
        hardest = max(reads, key=lambda read: read.working_bytes)
        return dataclasses.replace(
            hardest,
            results=self._batches(reads),
            working_bytes=hardest.working_bytes + self.job.batch_bytes,
            nbytes=sum(read.nbytes for read in reads),
            rows=sum(read.rows for read in reads),
        )

    def _batches(self, reads: list[Read]) -> Generator[pa.RecordBatch, None, None]:
        with contextlib.closing(_results_of(reads)) as batches:
            yield from coalesce(self.job.checked(batches), self._tree, self.job.batch_bytes)


def _results_of(reads: list[Read]) -> Generator[pa.RecordBatch, None, None]:
    """Closing this closes the file of the read that is under way."""
    for read in drained(reads):
        yield from read.results

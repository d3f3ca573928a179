"""Text files as tasks: one for each file cuts it, and others parse what that gives."""

import itertools
from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa

from spill.batches.sizing import coalesce
from spill.execution.operator import Tasks
from spill.execution.scan import Scan
from spill.formats.reading import Context
from spill.formats.text.records import Records
from spill.runtime.job import Job
from spill.runtime.tasks import drained
from spill.sources.request import Request
from spill.sources.texts import TextReading, TextSource


class TextScan(Scan):
    source: TextSource

    def __init__(self, source: TextSource, request: Request) -> None:
        super().__init__(source, request)
        self.counts_rows = False

    def _prepare_reads(self, job: Job, context: Context) -> None:
        self._reading = TextReading(self.source, self.request, context)
        self._cuts = list(self._reading.cuts())
        hardest = max(self._cuts, key=lambda cut: cut.working_bytes)
        job.expect_task(hardest.working_bytes + self._reading.parsing_bytes, hardest.purpose)

    def tasks(self) -> Tasks:
        job = self.job
        if self.source.is_parallel:
            chunks: Iterable[Records] = job.run(drained(self._cuts), feeds_tasks=True)
        else:
            chunks = job.on_the_driver(self._from_the_pipe())
        for task in job.as_tasks(chunks, job.policy.handful_bytes):
            yield task.through(self._parsed, self._reading.parsing_bytes + job.batch_bytes)

    def _from_the_pipe(self) -> Generator[Records, None, None]:
        (cut,) = self._cuts
        with self.job.reserve(cut.purpose, cut.working_bytes):
            yield from cut.results

    def _parsed(self, chunks: Iterator[Records]) -> Iterator[pa.RecordBatch]:
        batches = itertools.chain.from_iterable(map(self._reading.parse, chunks))
        return coalesce(self.job.checked(batches), self._tree, self.job.batch_bytes)

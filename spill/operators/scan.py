"""Reads a source on several threads, in order, as batches of plain types."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import coalesce, cut
from spill.operators.base import Operator, Step, T, result_bytes
from spill.readers.base import Read
from spill.readers.sources import Source
from spill.runtime.job import Job
from spill.runtime.parallel import Part, Pipeline
from spill_memory import format_size
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import PlainSchema

# Besides the reader's own memory, a thread holds a batch as it goes through the steps that follow.
_STEP_BATCHES = 3
_SHARE_OF_MEMORY = 0.35


class Scan(Operator):
    def __init__(self, source: Source, columns: Sequence[int], forms: PlainSchema) -> None:
        super().__init__(pa.schema([pa.field(field.name, field.type) for field in forms.plain]))
        self.source, self._columns, self._forms = source, columns, forms

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        reads = self.source.reads(self._columns, job.batch_bytes)
        self._reads = itertools.chain(first := list(itertools.islice(reads, 1)), reads)
        # With the first read among the minimums, a limit that is too small is refused at once.
        name = (
            first[0].purpose if first and first[0].working_bytes > job.share_bytes // 4 else "scan"
        )
        self._memory = job.reserve(name, max(map(self._needed_bytes, first), default=0))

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
        self._memory.close()

    def _needed_bytes(self, read: Read) -> int:
        return read.working_bytes + (_STEP_BATCHES + 2) * self.job.batch_bytes

    def _wanted_bytes(self, read: Read) -> int:
        """Enough for every other thread to finish a read while the first one's is consumed."""
        threads, share_bytes = self.job.threads, self.job.share_bytes
        total_bytes = read.decoded_bytes * (self.source.row_count or 0) // max(read.rows, 1)
        if share_bytes // 4 < total_bytes < share_bytes * 2 // 3:
            return 0  # The memory is better spent on not having to spill.
        wanted_bytes = threads * self._needed_bytes(read) + (threads - 1) * read.decoded_bytes
        return min(wanted_bytes, int(share_bytes * _SHARE_OF_MEMORY))

    def _parts(self, step: Step[T], pipeline: Pipeline[T]) -> Iterator[Part[T]]:
        for read in self._reads:
            self.job.require(self._memory, self._needed_bytes(read), read.purpose)
            secured_bytes = self.job.secure(self._memory, self._wanted_bytes(read))
            pipeline.memory_bytes = secured_bytes - 2 * self.job.batch_bytes
            yield Part(
                self._results(read, step), read.working_bytes + _STEP_BATCHES * self.job.batch_bytes
            )

    def _results(self, read: Read, step: Step[T]) -> Iterator[T]:
        for batch in self.job.checked(coalesce(self._plain_batches(read), self.job.batch_bytes)):
            self.job.count("read", batch.num_rows)
            yield from step(batch)
            del batch

    def _plain_batches(self, read: Read) -> Iterator[pa.RecordBatch]:
        for whole in read.results:
            for batch in cut(whole, self._forms, self.job.batch_bytes):
                if batch.num_rows == 1:
                    self._admit_row(batch)
                yield batch_of(self.schema, self._forms.to_plain(batch).columns, batch.num_rows)
            batch = whole = None

    def _admit_row(self, row: pa.RecordBatch) -> None:
        sizes = [
            int(form.plain_sizes(c)[0])
            for form, c in zip(self._forms.forms, row.columns, strict=True)
        ]
        if sum(sizes) > 1.5 * self.job.batch_bytes:
            column = self.schema.names[sizes.index(max(sizes))]
            self.job.make_room_for_row(
                sum(sizes), f"a row with {format_size(max(sizes))} in column {column!r}"
            )

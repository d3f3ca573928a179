"""The join of two stores, a task for each pair of buckets."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.execution.buckets import BucketStore
from spill.execution.hashing import Hashed
from spill.execution.join.sides import Output, Side
from spill.execution.join.table import ROW_BYTES, JoinTable
from spill.execution.operator import Tasks
from spill.runtime.job import Job
from spill.runtime.sweep import Sweep
from spill.runtime.tasks import BARRIER, Task

# A probing batch's keys and matches, the pairs, and the two halves of the output.
PROBING_BATCHES = 3


class Held(NamedTuple):
    """A side's rows."""

    side: Side
    store: BucketStore

    @classmethod
    def new(cls, job: Job, side: Side, depth: int = 0) -> "Held":
        return cls(side, BucketStore(job, "join", side.schema, side.hasher, depth))

    def table_bytes(self, span: range) -> int:
        nbytes, rows = int(self.store.sizes[span].sum()), int(self.store.rows[span].sum())
        return int((1 + self.store.key_share) * nbytes) + ROW_BYTES * rows

    def hashed(self, span: range) -> Iterator[Hashed]:
        return map(self.store.hash, self.store.job.checked(self.store.batches(span)))


class Pairs:
    def __init__(self, job: Job, output: Output) -> None:
        self._job, self._output, self._sweep = job, output, Sweep()

    def tasks(self, one: Held, other: Held) -> Tasks:
        """Both stores must be finished."""
        sizes = one.store.sizes + other.store.sizes
        for span in one.store.spans(sizes, self._job.policy.handful_bytes()):
            built, probing = sorted((one, other), key=lambda each: each.table_bytes(span))
            nbytes, most_bytes = built.table_bytes(span), self._job.task_bytes()
            if not nbytes:
                if probing.side.has_flag:
                    yield self._task(self._lone_rows(probing, span), 0, span, one, other)
            elif nbytes <= most_bytes or built.store.rows[span].sum() == 1:
                results = self._joined(built, probing, span, None)
                yield self._task(results, nbytes, span, one, other)
            elif one.store.has_one_key or other.store.has_one_key:
                built, probing = (built, probing) if built.store.has_one_key else (probing, built)
                piece_bytes = self._job.policy.table_piece_bytes(most_bytes)
                results = self._joined(built, probing, span, piece_bytes)
                yield self._task(results, piece_bytes + self._job.batch_bytes, span, one, other)
            else:
                yield from self._divided(one, other, span)

    def _divided(self, one: Held, other: Held, span: range) -> Tasks:
        parts = [Held.new(self._job, each.side, each.store.depth + 1) for each in (one, other)]
        for part, whole in zip(parts, (one, other), strict=True):
            part.store.take_from(whole.store, span)
        yield from self.tasks(*parts)
        yield BARRIER
        for part, whole in zip(parts, (one, other), strict=True):
            part.store.close()
            whole.store.discard_through(span)

    def _task(
        self, results: Iterator[pa.RecordBatch], table_bytes: int, span: range, *sides: Held
    ) -> Task[pa.RecordBatch]:
        nbytes = sum(int(each.store.sizes[span].sum()) for each in sides)
        room_bytes = sum(each.store.room_bytes(span) for each in sides)
        working_bytes = table_bytes + (2 + PROBING_BATCHES) * self._job.batch_bytes + room_bytes
        task = Task(results, working_bytes, nbytes, 0, "joining some rows", room_bytes=room_bytes)
        return self._sweep.by(task, [start for each in sides for start in each.store.starts(span)])

    def _joined(
        self, built: Held, probing: Held, span: range, chunk_bytes: int | None
    ) -> Iterator[pa.RecordBatch]:
        """In chunks only if the built side has one key, so that each matches the same rows."""
        batch_bytes = self._job.batch_bytes
        for number, chunk in enumerate(_chunks(built.hashed(span), chunk_bytes)):
            table = JoinTable.of(built.side, chunk)
            for batch in probing.hashed(span):
                yield from table.join(probing.side, batch, self._output, batch_bytes, number == 0)
                del batch
            if built.side.has_flag:
                yield from self._alone(built.side, (each.batch for each in chunk))
            elif not self._output.has_pairs:
                return
            del table
            chunk.clear()

    def _lone_rows(self, held: Held, span: range) -> Iterator[pa.RecordBatch]:
        yield from self._alone(held.side, self._job.checked(held.store.batches(span)))

    def _alone(self, side: Side, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            if len(rows := np.flatnonzero(side.alone(side.flags(batch)))):
                yield from self._output.without_partners(side, batch, rows, self._job.batch_bytes)
            del batch


def _chunks(batches: Iterator[Hashed], chunk_bytes: int | None) -> Iterator[list[Hashed]]:
    chunk, nbytes = [], 0
    for batch in batches:
        chunk.append(batch)
        nbytes += batch.nbytes + ROW_BYTES * batch.keys.count
        del batch
        if chunk_bytes is not None and nbytes > chunk_bytes:
            yield chunk
            chunk, nbytes = [], 0
    if chunk:
        yield chunk

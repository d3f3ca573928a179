"""Grouping: each batch is reduced if that pays, states wait in buckets, and tasks reduce those."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import buffer_bytes, held_bytes
from spill.execution.buckets import BucketChunk, BucketStore, Stretches
from spill.execution.group.choosing import First, with_choices_merged
from spill.execution.group.reduction import Accumulator, Reducer
from spill.execution.hashing import Hashed
from spill.execution.operator import Operator, Tasks
from spill.runtime.job import Job
from spill.runtime.sweep import Sweep
from spill.runtime.tasks import BARRIER, Task, drained
from spill_memory import format_size

# Reducing takes several times the memory of narrow rows, and a state may be twice its input.
_REDUCING_ROW_BYTES, _REDUCING_BATCHES = 64, 4
_WORTHWHILE_RATIO = 0.7
_BATCHES_BETWEEN_TRIALS = 16


class Trial:
    """Whether to reduce each batch by itself first. When that does not pay, it is tried seldom."""

    def __init__(self) -> None:
        self._batches_to_skip = 0

    def is_due(self) -> bool:
        self._batches_to_skip -= 1
        return self._batches_to_skip < 0

    def record(self, work_before: int, work_after: int) -> None:
        has_paid = work_after < _WORTHWHILE_RATIO * work_before
        self._batches_to_skip = 0 if has_paid else _BATCHES_BETWEEN_TRIALS


class _States(BucketStore):
    def __init__(self, job: Job, name: str, reducer: Reducer, depth: int = 0) -> None:
        super().__init__(job, name, reducer.schema, reducer.hasher, depth)
        self._reducer = reducer

    def reduced(self, batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
        return list(self._reducer.reduce(list(map(self.hash, batches)), self.job.batch_bytes))

    def reducing_bytes(self, span: range) -> int:
        nbytes, rows = int(self.sizes[span].sum()), int(self.rows[span].sum())
        return self._reducer.cost(nbytes, int(self.key_share * nbytes), rows)

    def _condensed(self, chunks: list[BucketChunk]) -> Iterable[BucketChunk] | None:
        """Equal keys that no batch had together are neighbours now. The first few tell how many."""
        if not self._reducer.shrinks:
            return None
        batches = Stretches.of(chunks).picked().batches(self.job.batch_bytes // 2)
        first = self.reduced([sample := next(batches)])
        if self._reducer.work(first) > _WORTHWHILE_RATIO * self._reducer.work([sample]):
            return None
        return (self._chunk(self.hash(batch)) for batch in self._in_turn(first, batches))

    def _in_turn(
        self, reduced: list[pa.RecordBatch], batches: Iterator[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """Each is reduced with what is left of those before it, until that is worth handing on."""
        for batch in batches:
            if sum(map(held_bytes, reduced)) > self.job.batch_bytes // 3:
                yield from drained(reduced)
            reduced = self.reduced([*reduced, batch])
        yield from drained(reduced)


class HashAggregate(Operator):
    """Its columns are the keys, then each aggregate's results. Its rows come in no set order."""

    holds_rows = fills_parts = True

    def __init__(
        self,
        source: Operator,
        keys: Sequence[int],
        aggregates: Sequence[Accumulator],
        describe_key: Callable[[pa.RecordBatch], str],
        name: str = "group",
    ) -> None:
        of_keys = First(keys, [source.schema.field(key).type for key in keys])
        self._reducer = Reducer([of_keys, *with_choices_merged(aggregates)], describe_key)
        super().__init__(self._reducer.result_schema, source)
        self._name, self._trial = name, Trial()

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._states, self._sweep = _States(job, self._name, self._reducer), Sweep()

    def tasks(self) -> Tasks:
        states, working_bytes = self._states, _REDUCING_BATCHES * self.job.batch_bytes
        partial = (t.then(self._partial_states, working_bytes) for t in self.inputs[0].tasks())
        self.job.drain(states.filled_by(task, states.arrange) for task in partial)
        self.inputs[0].close()
        states.finish()
        yield from self._reducing_tasks(states)

    def close(self) -> None:
        self._states.close()
        super().close()

    def _partial_states(self, batch: pa.RecordBatch) -> Iterator[Hashed]:
        parts = -(-batch.num_rows * _REDUCING_ROW_BYTES // self.job.batch_bytes)
        step = -(-batch.num_rows // max(parts, 1)) or 1
        for part in (batch.slice(start, step) for start in range(0, batch.num_rows, step)):
            states = [self._reducer.initial(part)]
            if self._trial.is_due():
                work_before = self._reducer.work(states)
                states = self._states.reduced(drained(states))
                self._trial.record(work_before, self._reducer.work(states))
            yield from map(self._states.hash, drained(states))

    def _reducing_tasks(self, states: _States) -> Tasks:
        """Each reduces a few buckets at a time, which stay in the cache, until it has a part."""
        spans: list[range] = []
        nbytes = 0
        pending = collections.deque(states.spans(states.sizes, self.job.batch_bytes // 2))
        while pending:
            span = pending.popleft()
            is_too_large = states.reducing_bytes(span) > self.job.task_bytes()
            size = int(states.sizes[span].sum())
            if spans and (is_too_large or nbytes + size > self.job.part_bytes()):
                yield self._task(states, spans)
                spans, nbytes = [], 0
            if not is_too_large:
                spans.append(span)
                nbytes += size
            elif states.has_one_key:
                yield self._task_of_one_key(states, span)
            else:
                divided = _States(self.job, self._name, self._reducer, states.depth + 1)
                divided.take_from(states, span := states.with_neighbours(span, pending))
                yield from self._reducing_tasks(divided)
                yield BARRIER
                divided.close()
                states.discard_through(span)
        if spans:
            yield self._task(states, spans)

    def _task(self, states: _States, spans: list[range]) -> Task[pa.RecordBatch]:
        def results() -> Iterator[pa.RecordBatch]:
            reduced = [batch for span in spans for batch in states.reduced(states.batches(span))]
            for batch in drained(reduced):
                self.job.make_room_for_row(batch.nbytes // len(batch), f"a row of {self._name}")
                yield self._reducer.finish(batch)
                del batch

        sizes = [int(states.sizes[span].sum()) for span in spans]
        working_bytes = max(map(states.reducing_bytes, spans)) + sum(sizes) - max(sizes)
        working_bytes += self.job.batch_bytes
        room_bytes = self.job.policy.held_row_room_bytes(max(sizes))
        task = Task(results(), working_bytes, sum(sizes), 0, self._name, room_bytes=room_bytes)
        return self._sweep.by(task, states.starts(spans[0]))

    def _task_of_one_key(self, states: _States, span: range) -> Task[pa.RecordBatch]:
        """Dividing its bucket again would not help."""

        def results() -> Iterator[pa.RecordBatch]:
            held: list[pa.RecordBatch] = []
            read_rows = kept_bytes = 0
            for batch in self.job.checked(states.batches(span)):
                read_rows += batch.num_rows
                held.append(self._reducer.of_one_key([batch]))
                kept_bytes += buffer_bytes(held[-1])
                if not self._reducer.shrinks:
                    self._make_room_for(held[-1], min(kept_bytes * rows // read_rows, nbytes))
                elif kept_bytes >= 2 * buffer_bytes(held[0]):  # A state may be long.
                    self._make_room_for(held[-1], kept_bytes)
                    held = [self._reducer.of_one_key(drained(held))]
                    kept_bytes = buffer_bytes(held[0])
                del batch
            yield self._reducer.finish(self._reducer.of_one_key(drained(held)))

        rows, nbytes = int(states.rows[span].sum()), int(states.sizes[span].sum())
        room_bytes = states.room_bytes(span)
        working_bytes = _REDUCING_BATCHES * self.job.batch_bytes + room_bytes
        return Task(results(), working_bytes, 0, 0, self._name, room_bytes)

    def _make_room_for(self, group: pa.RecordBatch, nbytes: int) -> None:
        purpose = f"{self._reducer.describe_row(group, 0)}, which takes {format_size(nbytes)},"
        self.job.make_room_for_row(int(nbytes * self._reducer.weight(group)), purpose)

"""The grouping's strategy: reduce in memory while that helps, and partition when it does not."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import compact
from spill.execution.group.choosing import First
from spill.execution.group.reduction import Accumulator, Reducer
from spill.execution.hash_partitions import MAX_DEPTH, HashPartitions, fan_out, read_partition
from spill.execution.hashing import Hashed
from spill.execution.operator import Operator, result_bytes
from spill.execution.pending_output import PendingOutput
from spill.execution.rows import POSITION, Numbering
from spill.runtime.job import Job
from spill.runtime.parallel import Part, Pipeline
from spill.runtime.runs import Run
from spill_memory import format_size

_MAX_HELD_BATCHES = 256
_THREADS_SHARE_OF_MEMORY = 0.5


class Trial:
    """Whether to reduce each batch by itself first. When that does not pay, it is tried seldom."""

    def __init__(self) -> None:
        self._batches_to_skip = 0

    def is_due(self) -> bool:
        self._batches_to_skip -= 1
        return self._batches_to_skip < 0

    def record(self, rows_before: int, rows_after: int) -> None:
        self._batches_to_skip = 0 if rows_after < 0.7 * rows_before else 16


class HashAggregate(Operator):
    """Its columns are the keys, each aggregate's results and, if `ordered`, a position."""

    holds_rows = True

    def __init__(
        self,
        source: Operator,
        keys: Sequence[int],
        aggregates: Sequence[Accumulator],
        ordered: bool,
        describe_key: Callable[[pa.RecordBatch], str],
        name: str = "group",
    ) -> None:
        every = [First(keys, [source.schema.field(key).type for key in keys]), *aggregates]
        self._local = Reducer(every, describe_key)
        self._reducer = (
            Reducer([*every, First([], [POSITION.type])], describe_key) if ordered else self._local
        )
        super().__init__(self._reducer.result_schema, source)
        self._name, self._numbering = name, Numbering() if ordered else None
        self._shrinks, self._trial = all(each.shrinks for each in aggregates), Trial()
        self.is_in_order = True
        """Whether all the output so far has come in order of first appearance."""

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._memory = job.reserve(self._name, 10 * job.batch_bytes, self._reclaim)
        self._reading = job.reserve(f"{self._name} partitions", 4 * job.batch_bytes)
        self._scratch = job.reserve(f"{self._name} scratch", 4 * job.batch_bytes)
        self._threads_memory = job.reserve(f"{self._name} threads", 0)
        self._format = job.run_format(self._reducer.schema)
        self._pending = PendingOutput(job, self._format, self._memory, self._reading)
        self._partitioned: HashPartitions | None = (
            None  # Of the pass under way, guarded by `_memory`.
        )
        self._depth = 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        partial = map(self._numbered, self.inputs[0].mapped(self._partial_states))
        yield from map(self._reducer.finish, self._reduce_all(partial, None, 0))
        for reservation in (self._memory, self._reading, self._scratch):
            reservation.close()

    def _partial_states(self, batch: pa.RecordBatch) -> Iterator[Hashed]:
        # Reducing takes several times the memory of narrow rows, so they go in smaller batches.
        step = max(self.job.batch_bytes // 64, 1)
        for part in (batch.slice(start, step) for start in range(0, batch.num_rows, step)):
            states = [self._local.hasher.hash(compact(self._local.initial(part)), 0)]
            if self._shrinks and self._trial.is_due():
                states = self._reduced(self._local, states, 0)
                self._trial.record(part.num_rows, sum(each.keys.count for each in states))
            yield from states

    def _numbered(self, states: Hashed) -> Hashed:
        if self._numbering is not None:
            states.batch = self._numbering.number(states.batch)
        return states

    def _reduced(self, reducer: Reducer, batches: list[Hashed], depth: int) -> list[Hashed]:
        reduced = reducer.reduce(batches, self.job.batch_bytes).batches
        return [reducer.hasher.hash(batch, depth) for batch in reduced]

    def _reduce_all(
        self, batches: Iterable[Hashed], expected_bytes: int | None, depth: int
    ) -> Iterator[pa.RecordBatch]:
        assert depth < MAX_DEPTH
        partitioned = HashPartitions(
            self.job, self._format, self._memory, fan_out(self.job, expected_bytes)
        )
        with self._memory.guard():
            self._partitioned, self._depth = partitioned, depth
        total_cost = total_bytes = 0
        for batch in batches:
            total_cost += (cost := self._reducer.cost(batch))
            total_bytes += batch.batch.get_total_buffer_size()
            partitioned.hold(batch, cost)
            with self._memory.guard():
                if len(partitioned.batches) % _MAX_HELD_BATCHES == 0:
                    self._compact(partitioned)
        with self._memory.guard():
            self._partitioned = None
            runs = partitioned.finish() if partitioned.has_spilled else {}
            held, held_bytes = partitioned.hand_over()
            reduced, largest_bytes, oversized = self._reducer.reduce(held, self.job.batch_bytes)
            self._pending.take_over(reduced, held_bytes)
            del held, reduced
        self._admit(largest_bytes, oversized)
        yield from self.job.checked(self._pending.batches())

        if runs:
            self.is_in_order = False
            if depth == 0 and self._shrinks:
                yield from self._reduce_side_by_side(runs, total_cost / max(total_bytes, 1))
            rest = self._reduce_partitions(runs.values(), partitioned.has_one_key, depth + 1)
            yield from rest if depth else self.job.in_background(rest, result_bytes)

    def _reduce_side_by_side(
        self, runs: dict[int, Run], cost_per_byte: float
    ) -> Iterator[pa.RecordBatch]:
        """Takes from `runs` those of which every thread can hold one in the memory that is free."""
        pipeline: Pipeline[pa.RecordBatch] = self.job.pipeline(1, result_bytes)
        allowance = self.job.allowance(self._threads_memory, pipeline)
        threads, outside_bytes = self.job.threads, 2 * self.job.batch_bytes

        def parts() -> Iterator[Part[pa.RecordBatch]]:
            granted_bytes = 0
            for number, run in list(runs.items()):
                cost = int(1.1 * cost_per_byte * run.nbytes) + 3 * run.read_bytes
                wanted_bytes = threads * (cost + run.nbytes) + outside_bytes
                cap_bytes = _THREADS_SHARE_OF_MEMORY * self.job.share_bytes
                memory_bytes = allowance.obtain(granted_bytes, wanted_bytes, cap_bytes)
                if memory_bytes >= threads * cost + outside_bytes:
                    granted_bytes = max(granted_bytes, cost + outside_bytes)
                    allowance.divide(memory_bytes, outside_bytes)
                    yield Part(self._reduce_whole(runs.pop(number)), cost)

        if threads > 1:
            yield from pipeline.run(parts())
        self._threads_memory.close()

    def _reduce_whole(self, run: Run) -> Iterator[pa.RecordBatch]:
        held, held_bytes = [], 0
        for batch in read_partition(self.job, run, self._threads_memory):
            held.append(self._reducer.hasher.hash(batch, 1))
            self._threads_memory.grow(cost := self._reducer.cost(held[-1]))
            held_bytes += cost
        run.close()
        reduced, largest_bytes, oversized = self._reducer.reduce(held, self.job.batch_bytes)
        self._admit(largest_bytes, oversized)
        yield from reduced
        self._threads_memory.shrink(held_bytes)

    def _reduce_partitions(
        self, runs: Iterable[Run], has_one_key: bool, depth: int
    ) -> Iterator[pa.RecordBatch]:
        for run in runs:
            states = read_partition(self.job, run, self._reading)
            hashed = (self._reducer.hasher.hash(batch, depth) for batch in states)
            if has_one_key or run.nbytes <= self.job.batch_bytes // 2:
                yield from self._reduce_without_spilling(hashed, run.nbytes, depth)
            else:
                yield from self._reduce_all(hashed, 2 * run.nbytes + 100 * run.rows, depth)
            run.close()

    def _reduce_without_spilling(
        self, batches: Iterator[Hashed], nbytes: int, depth: int
    ) -> Iterator[pa.RecordBatch]:
        """For a partition that splitting would not help: a tiny one, or one of a single key."""
        held: list[Hashed] = []
        for batch in batches:
            if not self._shrinks and nbytes > self.job.batch_bytes and not held:
                self._admit(nbytes, self._reducer.describe_row(batch.batch, 0))
            self._memory.grow(cost := self._reducer.cost(batch) if self._shrinks else 0)
            held = (
                self._reduced(self._reducer, [*held, batch], depth)
                if self._shrinks
                else [*held, batch]
            )
            self._memory.shrink(cost)
        yield from self._reducer.reduce(held, self.job.batch_bytes).batches

    def _admit(self, nbytes: int, group: str) -> None:
        if nbytes > 2 * self.job.batch_bytes:
            self.job.make_room_for_row(nbytes, f"{group}, which takes {format_size(nbytes)},")

    def _compact(self, partitioned: HashPartitions) -> bool:
        """Reduce what is held, in the memory that was reserved for that. True if much came free."""
        if partitioned.has_spilled or not self._shrinks:
            return False
        batches, held_bytes = partitioned.hand_over()
        bytes_left = held_bytes
        for batch in self._reduced(self._reducer, batches, self._depth):
            partitioned.add(batch, cost := min(self._reducer.cost(batch), bytes_left))
            bytes_left -= cost
        self._memory.shrink(bytes_left)
        return bytes_left > held_bytes // 2

    def _reclaim(self, wanted_bytes: int) -> None:
        self._pending.spill()
        if self._partitioned is not None and not self._compact(self._partitioned):
            self._partitioned.spill()

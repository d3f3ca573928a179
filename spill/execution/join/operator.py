"""The join's strategy: hold one side, stream the other past it, and pair up whatever is left."""

import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from spill.execution.hashing import Hashed
from spill.execution.join.bloom import BloomFilter
from spill.execution.join.pairs import PROBING_BATCHES, Held, Pairs
from spill.execution.join.ranges import KeyRanges
from spill.execution.join.shared import SharedTable
from spill.execution.join.sides import RIGHT_POSITIONS, KeyTypes, Output, Side
from spill.execution.operator import Operator, Tasks
from spill.execution.rows import Stamp
from spill.runtime.job import Job
from spill.runtime.store import Lane
from spill.runtime.tasks import BARRIER, Task


class Join(Operator):
    """For its columns, see `Output`. A left row's matches always come in the right side's order."""

    holds_rows = True

    def __init__(
        self,
        inputs: tuple[Operator, Operator],
        keys: tuple[Sequence[int], Sequence[int]],
        key_types: Sequence[KeyTypes],
        how: str,
        ordered: bool,
        expected_bytes: tuple[int | None, int | None],
    ) -> None:
        compared, merged = zip(*key_types, strict=True)
        self._sides = [
            Side(inputs[i].schema, keys[i], compared, i == 0, how, ordered) for i in (0, 1)
        ]
        self._output = Output(self._sides[0], self._sides[1], how, merged)
        pairs = zip(inputs, self._sides, strict=True)
        super().__init__(
            self._output.schema, *(Stamp(i) if s.has_position else i for i, s in pairs)
        )
        self._key_types, self._expected_bytes = compared, expected_bytes
        self._lock = threading.Lock()
        self.in_order_below = RIGHT_POSITIONS
        """The output so far that has lower positions has come in order, and none is missing."""

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        # Building the right side keeps the left's order, so do that unless only the left may fit.
        left_bytes, right_bytes = self._expected_bytes
        left_fits = left_bytes is not None and job.policy.surely_fits_a_table(left_bytes)
        builds_left = left_fits and (right_bytes or 0) > job.policy.table_bytes
        sides = self._sides if builds_left else self._sides[::-1]
        self._built, self._probing = (Held.new(job, side) for side in sides)
        self._table = SharedTable(self._built.store, sides, self._output)
        self._filter_memory = job.reserve("join filter", job.batch_bytes)

    def tasks(self) -> Tasks:
        built, probing = self._built, self._probing
        self._keys_seen = BloomFilter(self.job.batch_bytes)
        self._build(self.inputs[not built.side.is_left], source := self.inputs[built.side.is_left])
        if built.side.is_left or not self._table.exists:
            self.in_order_below = 0
        if self._table.exists:
            yield from map(self._probing_task, source.tasks())
            yield BARRIER
        else:
            hashed = (t.then(self._hashed, self.job.batch_bytes) for t in source.tasks())
            self.job.drain(probing.store.filled_by(t, probing.store.arrange) for t in hashed)
        source.close()
        self._table.drop()
        del self._keys_seen
        self._filter_memory.close()
        probing.store.finish()
        yield from Pairs(self.job, self._output).tasks(built, probing)

    def close(self) -> None:
        for held in (self._built, self._probing):
            held.store.close()
        self._table.forget()
        self._filter_memory.close()
        super().close()

    def _build(self, source: Operator, other_source: Operator) -> None:
        (side, store), other = self._built, self._probing.side
        ranges = KeyRanges(side.hasher.columns, other.hasher.columns, self._key_types)

        def hashed(batch: pa.RecordBatch) -> Iterator[Hashed]:
            for each in side.hash_input(batch, None):
                with self._lock:
                    self._keys_seen.add(each.hashes)
                ranges.add(each.batch)
                yield each

        tasks = (task.then(hashed, self.job.batch_bytes) for task in source.tasks())
        self.job.drain(store.filled_by(task, store.arrange) for task in tasks)
        source.close()
        store.finish()
        self._table.build()
        for wanted in () if other.keeps_unmatched else ranges.of_other_side():
            other_source.narrow_to(wanted)

    def _hashed(self, batch: pa.RecordBatch) -> list[Hashed]:
        # Against a table in memory, a row that has no match costs next to nothing anyway.
        return self._probing.side.hash_input(batch, None if self._table.exists else self._keys_seen)

    def _probing_task(self, task: Task[pa.RecordBatch]) -> Task[pa.RecordBatch]:
        room_bytes = self.job.policy.held_row_room_bytes(self._built.store.largest_chunk_bytes)
        stage = functools.partial(self._probed, self._probing.store.new_lane())
        task = task.through(stage, PROBING_BATCHES * self.job.batch_bytes + room_bytes)
        return replace(task, room_bytes=task.room_bytes + room_bytes)

    def _probed(self, lane: Lane, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The table may go at any time. The batches after that wait for their buckets' turn."""
        side, store = self._probing
        for hashed in (each for batch in batches for each in self._hashed(batch)):
            if (output := self._table.probe(hashed)) is not None:
                yield from output
                continue
            if side.has_position:
                position = hashed.batch.column(side.column_count)[0].as_py()
                with self._lock:
                    self.in_order_below = min(self.in_order_below, position)
            for chunk in store.arrange(hashed):
                store.add(lane, chunk)
        store.close_lane(lane)

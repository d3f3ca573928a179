"""A column that was left in its files takes the place of its addresses."""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.batches.sizing import SomeColumns, compact, held_bytes, stops_by_size
from spill.execution.operator import Operator, Tasks, Transform
from spill.execution.packing import Select
from spill.execution.rows import Stamp
from spill.execution.sort import Sort
from spill.runtime.job import Job
from spill.runtime.tasks import Task, abandon, drained
from spill.sources.payload import Payload
from spill_kernels import Int64s
from spill_rowformat.parts import schema_at

_ADDRESS = pa.field("address", pa.int64())
# A batch as it is read, and as it is put in order with the rows that had no address.
_FETCHING_BATCHES = 2


class _Part:
    """Addresses that make about a part of the output, once they are fetched."""

    def __init__(self) -> None:
        self.batches, self.sizes = list[pa.RecordBatch](), list[Int64s]()
        self.nbytes = self.address_bytes = 0

    def add(self, batch: pa.RecordBatch, sizes: Int64s) -> None:
        self.batches.append(batch)
        self.sizes.append(sizes.copy())
        self.nbytes += int(sizes.sum())
        self.address_bytes += held_bytes(batch)


class Fetch(Operator):
    """The column goes last.

    If reads turn out slow, the rest of the rows are put in the order of the files, fetched so, and
    sorted back, which spills them as they would have been had they never been left.
    """

    fills_parts = True

    def __init__(
        self, source: Operator, column: int, payload: Payload, may_give_way: bool = True
    ) -> None:
        kept = [index for index in range(len(source.schema)) if index != column]
        super().__init__(schema_at(source.schema, kept).append(payload.field), source)
        self._column, self._payload, self._may_give_way = column, payload, may_give_way
        self._kept = SomeColumns(source.schema, kept)
        self._instead: Operator | None = None

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        job.close_at_end(self._payload.close)

    def tasks(self) -> Tasks:
        batches = self.job.run(self.inputs[0].tasks(), feeds_tasks=True)
        try:
            parts = self._parts(batches)
            for part in parts:
                yield self._task(part)
                if self._may_give_way and self._payload.is_slow:
                    rest = (batch for later in parts for batch in drained(later.batches))
                    self._instead = self._in_file_order(rest)
                    yield from self._instead.tasks()
        finally:
            abandon(batches)

    def close(self) -> None:
        if self._instead is not None:
            self._instead.close()
        super().close()

    def _parts(self, batches: Iterator[pa.RecordBatch]) -> Iterator[_Part]:
        part = _Part()
        for batch in filter(len, batches):
            ends = (sizes := self._sizes(batch)).cumsum()
            while len(batch):
                before, room_bytes = ends[0] - sizes[0], self.job.part_bytes() - part.nbytes
                count = max(int(ends.searchsorted(before + room_bytes, "right")), not part.batches)
                if count:
                    part.add(compact(batch[:count]), sizes[:count])
                    batch, sizes, ends = batch[count:], sizes[count:], ends[count:]
                if len(batch) or part.address_bytes > self.job.batch_bytes:
                    yield part
                    part = _Part()
            del batch
        if part.batches:
            yield part

    def _sizes(self, batch: pa.RecordBatch) -> Int64s:
        other_bytes = (batch.nbytes - batch.column(self._column).nbytes) // len(batch)
        return self._payload.sizes(batch.column(self._column)) + max(other_bytes, MIN_ROW_BYTES)

    def _task(self, part: _Part) -> Task[pa.RecordBatch]:
        (task,) = self.job.as_tasks(drained(part.batches), lambda: sys.maxsize)
        self.job.expect_row(row_bytes := int(max(map(np.max, part.sizes))))
        room_bytes = self.job.policy.held_row_room_bytes(row_bytes)
        working_bytes = part.nbytes + _FETCHING_BATCHES * self.job.batch_bytes + room_bytes
        task = task.through(functools.partial(self._fetched, part.sizes), working_bytes)
        purpose = f"fetching a row of {self._payload.field.name!r}"
        return replace(task, nbytes=part.nbytes, purpose=purpose, room_bytes=room_bytes)

    def _fetched(
        self, sizes: list[Int64s], batches: Iterator[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """They are all read first, so that one look at the files shows that none has changed."""
        fetched = []
        for batch, own in zip(batches, sizes, strict=True):
            kept, addressed = self._kept.of(batch), batch.column(self._column)
            stops = self.job.checked(stops_by_size(own, self.job.batch_bytes))
            for start, stop in itertools.pairwise(itertools.chain([0], stops)):
                values, read_bytes = self._payload.fetch(addressed[start:stop])
                self.job.count("input_bytes", read_bytes)
                fetched.append(compact(kept[start:stop]).append_column(self._payload.field, values))
                del values
        self._payload.check_unchanged()
        yield from drained(fetched)

    def _in_file_order(self, rest: Iterator[pa.RecordBatch]) -> Operator:
        count = len(self.inputs[0].schema)
        keyed = _WithAddress(Stamp(_Given(self.inputs[0].schema, rest)), self._column)
        by_address = Sort(keyed, [(count + 1, False)], name="ordering addresses")
        fetched = Fetch(by_address, self._column, self._payload, may_give_way=False)
        restored = Sort(fetched, [(count - 1, False)], name="fetched rows")
        (last := Select(restored, [*range(count - 1), count + 1])).prepare_all(self.job)
        return last


class _Given(Operator):
    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        super().__init__(schema)
        self._batches = batches

    def tasks(self) -> Tasks:
        return self.regrouped(self._batches)


class _WithAddress(Transform):
    def __init__(self, source: Operator, column: int) -> None:
        super().__init__(source.schema.append(_ADDRESS), source)
        self._column = column

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        yield batch.append_column(_ADDRESS, batch.column(self._column).flatten()[0])

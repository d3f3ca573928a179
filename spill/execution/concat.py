"""The rows of several inputs in turn. Only one at a time has any memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import compact, least_row_bytes
from spill.batches.widening import widened
from spill.execution.operator import Assignment, Operator, Tasks, Transform
from spill.runtime.job import Job
from spill.runtime.tasks import BARRIER
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.parts import batch_of


class Conform(Transform):
    """Each column is one of the input's, perhaps in a wider type, or else null."""

    working_batches = 2

    def __init__(self, source: Operator, schema: pa.Schema, places: Sequence[int | None]) -> None:
        super().__init__(schema, source)
        self._places = places
        own = [pa.null() if place is None else source.schema[place].type for place in places]
        changed = [field for field, before in zip(schema, own, strict=True) if field.type != before]
        self._new_row_bytes = max(least_row_bytes(pa.struct(changed)), 1)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        step = self.job.batch_bytes // self._new_row_bytes + 1  # A null vector takes its room.
        for start in range(0, len(batch), step):
            part = compact(batch.slice(start, step))
            own = (pa.nulls(len(part)) if at is None else part.column(at) for at in self._places)
            try:
                columns = list(map(widened, own, self.schema.types))
            except pa.ArrowInvalid as error:
                raise SizeLimitError(
                    f"a time does not fit in another input's unit: {error}"
                ) from None
            yield batch_of(self.schema, columns, len(part))
            del part, columns


class Concat(Operator):
    def __init__(self, inputs: Sequence[Operator], task_counts: Sequence[int]) -> None:
        """On a cluster, each input is run by this many of its tasks."""
        super().__init__(inputs[0].schema, *inputs)
        self._first_tasks = list(itertools.accumulate(task_counts, initial=0))
        self._prepared: list[Operator] = []
        self.counts_rows = all(each.counts_rows for each in inputs)
        self.fills_parts = all(each.fills_parts for each in inputs)

    def bind(self, assignment: Assignment) -> None:
        own = bisect.bisect(self._first_tasks, assignment.number) - 1
        self.inputs = (self.inputs[own],)
        super().bind(assignment._replace(number=assignment.number - self._first_tasks[own]))

    def most_at_once(self, is_counted: Callable[[Operator], bool]) -> int:
        return max(each.most_at_once(is_counted) for each in self.inputs)

    def prepare_all(self, job: Job) -> None:
        self.prepare(job)
        self._prepare(self.inputs[0])

    def tasks(self) -> Tasks:
        for source in self.inputs:
            if not self._prepared:
                self._prepare(source)
            yield from source.tasks()
            if not source.counts_rows:  # Its tasks may need what closing it frees.
                yield BARRIER
            self.close()

    def close(self) -> None:
        while self._prepared:
            self._prepared.pop().close()

    def _prepare(self, source: Operator) -> None:
        source.prepare_all(self.job)
        self._prepared.append(source)

"""Sort as a step in a plan."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from spill.execution.operator import Operator
from spill.execution.sort.sorter import Sorter
from spill.runtime.job import Job


class Sort(Operator):
    holds_rows = True

    def __init__(
        self,
        source: Operator,
        keys: Sequence[tuple[int, bool]],
        limit: int | None = None,
        name: str = "sort",
    ) -> None:
        super().__init__(source.schema, source)
        self._keys, self._limit, self._name = keys, limit, name

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._sorter = Sorter(job, self._name, self.schema, self._keys, self._limit)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self.inputs[0].mapped(self._sorter.sort_batch):
            self._sorter.add(batch)
            del batch
        yield from self._sorter.sorted()


class RestoreOrder(Sort):
    """Sorts by position, but only from the point where the rows stop arriving in order."""

    def __init__(self, source: Operator, position: int, is_in_order: Callable[[], bool]) -> None:
        super().__init__(source, [(position, False)], name="restoring order")
        self._is_in_order = is_in_order

    def batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self.inputs[0].batches():
            if self._is_in_order():
                yield batch
            else:
                for sorted_batch in self._sorter.sort_batch(batch):
                    self._sorter.add(sorted_batch)
        yield from self._sorter.sorted()

"""Sort as a step in a plan."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.operators.base import Operator
from spill.operators.sort.sorter import Sorter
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

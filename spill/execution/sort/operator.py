"""Sort as a step in a plan."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from spill.execution.operator import Operator, Tasks
from spill.execution.sort.store import SortStore
from spill.runtime.job import Job
from spill.runtime.tasks import Task


class Sort(Operator):
    holds_rows = fills_parts = True

    def __init__(
        self,
        source: Operator,
        keys: Sequence[tuple[int, bool]],
        limit: int | None = None,
        name: str = "sort",
    ) -> None:
        """With a `limit`, any rows that come after that many may be left out."""
        super().__init__(source.schema, source)
        self._keys, self._limit, self._name = keys, limit, name

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._store = self._new_store(job)

    def _new_store(self, job: Job) -> SortStore:
        return SortStore(job, self._name, self.schema, self._keys, self._limit)

    def tasks(self) -> Tasks:
        self._fill(self.inputs[0].tasks())
        yield from self._store.tasks()

    def close(self) -> None:
        self._store.close()
        super().close()

    def _fill(self, tasks: Iterator[Task[pa.RecordBatch]]) -> None:
        self.job.drain(self._store.filled_by(task, self._store.arrange) for task in tasks)
        self.inputs[0].close()


class RestoreOrder(Sort):
    """Sorts by position, but only from the point where the rows stop arriving in order."""

    def __init__(self, source: Operator, position: int, in_order_below: Callable[[], int] | None):
        """`in_order_below` tells a position, which may fall as the source's tasks run."""
        super().__init__(source, [(position, False)], name="restoring order")
        self._position, self._in_order_below = position, in_order_below or (lambda: 0)
        self.fills_parts = in_order_below is None

    def tasks(self) -> Tasks:
        tasks = self.inputs[0].tasks()
        tasks = itertools.chain([*itertools.islice(tasks, 1)], tasks)  # Its source has now chosen.
        if self._in_order_below():
            yield from self.regrouped(self._while_in_order(tasks))
        self._fill(tasks)
        yield from self._store.tasks()

    def _while_in_order(self, tasks: Iterator[Task[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
        """Leaves the tasks after the first that is out of order for others to draw."""
        lane, is_in_order = self._store.new_lane(), True

        def drawn() -> Tasks:
            while is_in_order and (task := next(tasks, None)):
                yield task

        for batch in self.job.run(drawn(), feeds_tasks=True):
            if batch.num_rows and batch.column(self._position)[0].as_py() < self._in_order_below():
                yield batch
            elif batch.num_rows:
                is_in_order = False
                for chunk in self._store.arrange(batch):
                    self._store.add(lane, chunk)
            del batch
        self._store.close_lane(lane)

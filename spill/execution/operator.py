"""What every operator has in common.

    prepare   ask for minimums, before the job is admitted
    tasks     on the driver: hand out the work that makes its rows, for any thread to do
    close     free all that it and those below it hold, once its tasks have ended

An operator that holds rows first has the job drain its input's tasks into a store. It owns no
thread, and leaves cancelling, and cleaning up after a failure, to the job.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from spill.formats.writing import Label
from spill.runtime.job import Job
from spill.runtime.tasks import Task, abandon
from spill.sources.request import ValueRange

Tasks: TypeAlias = Iterator[Task[pa.RecordBatch]]


class Assignment(NamedTuple):
    """One of the runs of a stage on a cluster."""

    number: int
    results: Mapping[int, Sequence[Any]] = {}
    """For each stage that it needs, what each run of that gave."""
    fetch: Callable[..., Any] | None = None


class Operator:
    """A source of batches, each near the job's batch size. It runs once."""

    holds_rows = False
    """Whether it keeps rows in memory, and so needs a share of the budget."""
    counts_rows = False
    """Whether each task states its rows exactly, and needs nothing that `close` frees."""
    fills_parts = False
    """Whether each task gives enough rows for a part of the output."""
    job: Job
    label = ""
    """Its line in `explain`, if it has one."""
    needs: Sequence[int] = ()
    """On a cluster, the stages whose results it is bound to."""

    def __init__(self, schema: pa.Schema, *inputs: "Operator") -> None:
        self.schema, self.inputs = schema, inputs

    def bind(self, assignment: Assignment) -> None:
        """On a cluster, before `prepare`: take on this run's part of the work."""
        for operator in self.inputs:
            operator.bind(assignment)

    def most_at_once(self, is_counted: Callable[["Operator"], bool]) -> int:
        """Of it and those below it."""
        return is_counted(self) + sum(each.most_at_once(is_counted) for each in self.inputs)

    def prepare_all(self, job: Job) -> None:
        self.prepare(job)
        for operator in self.inputs:
            operator.prepare_all(job)

    def prepare(self, job: Job) -> None:
        self.job = job

    def narrow_to(self, wanted: ValueRange) -> None:
        """Before `tasks`: rows outside this range are of no use, and may be left out."""

    def tasks(self) -> Tasks:
        """Its rows are their results, in turn."""
        raise NotImplementedError

    def close(self) -> None:
        for operator in self.inputs:
            operator.close()

    def counted_tasks(
        self, first_row: int = 0
    ) -> Generator[tuple[int, Task[pa.RecordBatch]], None, None]:
        """Tasks that state their rows exactly, each with the number of its first."""
        tasks = self.tasks()
        if not self.counts_rows:
            tasks = self.regrouped(self.job.run(tasks, feeds_tasks=True))
        try:
            for task in tasks:
                yield first_row, task
                first_row += task.rows
        finally:
            abandon(tasks)

    def regrouped(self, batches: Iterable[pa.RecordBatch]) -> Tasks:
        """Of batches that have had to pass through the driver."""
        return self.job.as_tasks(batches, self.job.policy.handful_bytes)

    def by_partition(self, batch: pa.RecordBatch) -> Iterable[tuple[Label, pa.RecordBatch]]:
        """For the last operator of a plan: one of its batches, as rows of the output's parts."""
        return [(0, batch)]

    def walk(self) -> Iterator["Operator"]:
        yield self
        for operator in self.inputs:
            yield from operator.walk()


class Transform(Operator):
    """Works on one batch at a time, so it runs in whichever task made that batch."""

    keeps_rows = True
    working_batches = 1

    def __init__(self, schema: pa.Schema, source: Operator) -> None:
        super().__init__(schema, source)
        self.counts_rows = source.counts_rows and self.keeps_rows
        self.fills_parts = source.fills_parts and self.keeps_rows

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def tasks(self) -> Tasks:
        for task in self.inputs[0].tasks():
            yield task.then(self.apply, self.working_batches * self.job.batch_bytes)

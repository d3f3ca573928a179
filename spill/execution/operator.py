"""What every operator has in common."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from spill.batches.sizing import held_bytes
from spill.runtime.job import Job
from spill.sources.request import ValueRange

T = TypeVar("T")
Step: TypeAlias = Callable[[pa.RecordBatch], Iterable[T]]


class Task(NamedTuple):
    """One of the runs of a stage on a cluster."""

    number: int
    results: Mapping[int, Sequence[Any]]
    """For each stage that it needs, what each task of that gave."""
    fetch: Callable[..., Any]


class Operator:
    """A source of batches, each near the job's batch size. It runs once."""

    # Whether it keeps rows in memory, and so needs a share of the budget.
    holds_rows = False
    job: Job
    label = ""
    """Its line in `explain`, if it has one."""
    needs: Sequence[int] = ()
    """On a cluster, the stages whose results it is bound to."""

    def __init__(self, schema: pa.Schema, *inputs: "Operator") -> None:
        self.schema, self.inputs = schema, inputs

    def bind(self, task: Task) -> None:
        """On a cluster, before `prepare`: take on this task's part of the work."""

    def prepare(self, job: Job) -> None:
        """Ask for minimums. No memory may be used until the job has been admitted."""
        self.job = job

    def narrow_to(self, wanted: ValueRange) -> None:
        """Before `batches`: rows outside this range are of no use, and may be left out."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def mapped(self, step: Step[T]) -> Iterator[T]:
        """The results of `step` on each batch, in order. It may run on several threads at once."""
        for batch in self.batches():
            yield from step(batch)

    def labelled_batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """For the last operator of a plan: each batch with its partition of the output."""
        return zip(itertools.repeat(0), self.batches())

    def walk(self) -> Iterator["Operator"]:
        yield self
        for operator in self.inputs:
            yield from operator.walk()


class Transform(Operator):
    """Works on one batch at a time, so it runs on whichever thread made that batch."""

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self.inputs[0].mapped(self.apply)

    def mapped(self, step: Step[T]) -> Iterator[T]:
        def both(batch: pa.RecordBatch) -> Iterator[T]:
            for result in self.apply(batch):
                yield from step(result)

        return self.inputs[0].mapped(both)


def result_bytes(result: object) -> int:
    """The memory held by a batch, or by anything made of one that states its `nbytes`."""
    return held_bytes(result) if isinstance(result, pa.RecordBatch) else result.nbytes  # type: ignore[attr-defined]

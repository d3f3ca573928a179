"""Batches with the place in the output that their rows go to. No piece mixes two places."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from spill.batches.sizing import compact, held_bytes
from spill.execution.operator import Operator
from spill.formats.writing import Label
from spill.runtime.job import Job
from spill.runtime.tasks import Task


@dataclass
class Labelled:
    partition: Label
    batch: pa.RecordBatch
    group: int = 0
    """Within its partition, if groups have a set number of rows."""

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def nbytes(self) -> int:
        return held_bytes(self.batch)

    @property
    def place(self) -> tuple[Label, int]:
        return self.partition, self.group


def labelled(source: Operator, batch: pa.RecordBatch) -> Iterator[Labelled]:
    return itertools.starmap(Labelled, source.by_partition(batch))


def regrouped(
    job: Job, source: Operator, group_rows: int | None, size: Callable[[], int]
) -> Iterator[Task[Labelled]]:
    """Tasks of this size, of rows that pass through the driver, which alone can count them."""

    def parts() -> Iterator[Labelled]:
        for batch in job.run(source.tasks(), feeds_tasks=True):
            yield from labelled(source, batch)
            del batch

    return job.as_tasks(_in_groups(parts(), group_rows) if group_rows else parts(), size)


def _in_groups(parts: Iterable[Labelled], group_rows: int) -> Iterator[Labelled]:
    partition: Label = 0
    done = 0
    for part in parts:
        partition, done = part.partition, done * (part.partition == partition)
        cuts = range(group_rows - done % group_rows, len(part), group_rows)
        for start, stop in itertools.pairwise([0, *cuts, len(part)]):
            rows = compact(part.batch[start:stop]) if cuts else part.batch
            yield Labelled(partition, rows, (done + start) // group_rows)
        done += len(part)
        del part, rows

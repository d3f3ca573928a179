"""Operators that keep, drop or number rows, and hold none."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.ranks import RANK, ranks_of
from spill.batches.sizing import compact, with_column
from spill.execution.operator import Assignment, Operator, Tasks, Transform
from spill.expressions.predicate import Predicate
from spill.runtime.tasks import Task
from spill.sources.request import ValueRange
from spill_rowformat.type_tree import TypeTree

POSITION = pa.field("position", pa.int64())
TASK_ROW_BITS, _ASSIGNMENT_ROW_BITS = 36, 40


class Filter(Transform):
    keeps_rows = False

    def __init__(self, source: Operator, predicate: Predicate, columns: Sequence[int]) -> None:
        super().__init__(source.schema, source)
        self._predicate, self._columns = predicate, list(columns)
        self._tree = TypeTree(self.schema)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = self._predicate.matches(batch.select(self._columns))
        if len(rows):
            yield keep_rows(self._tree, batch, rows)


class Slice(Operator):
    counts_rows = True

    def __init__(self, source: Operator, rows: range) -> None:
        super().__init__(source.schema, source)
        self._rows, self._tree = rows, TypeTree(self.schema)

    def tasks(self) -> Tasks:
        if self._rows:
            with contextlib.closing(self.inputs[0].counted_tasks()) as counted:
                for start, task in counted:
                    own = _between(self._rows, start, start + task.rows)
                    kept = task.through(functools.partial(self._kept, own), self.job.batch_bytes)
                    if start + task.rows > self._rows[-1]:
                        break
                    yield replace(kept, rows=len(own))
                else:
                    kept, own = Task(()), range(0)
            self.inputs[0].close()
            yield replace(kept, rows=len(own))

    def _kept(self, rows: range, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        while rows:
            batch = next(batches)
            own = _between(rows, 0, batch.num_rows)
            rows = _between(rows, batch.num_rows, rows.stop)
            if own and own.step == 1:
                yield compact(batch[own.start : own.stop])
            elif own:
                yield keep_rows(self._tree, batch, np.arange(own.start, own.stop, own.step))
            del batch


def _between(rows: range, start: int, stop: int) -> range:
    """Those from `start` to `stop`, counted from `start`."""
    first = rows.start - start
    return range(
        first if first >= 0 else first % rows.step, min(rows.stop, stop) - start, rows.step
    )


def numbered(first: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """With a last column that counts up from batch to batch."""
    for batch in batches:
        yield with_column(batch, POSITION, np.arange(first, first := first + batch.num_rows))
        del batch


class Stamp(Operator):
    """Adds a last column that rises from row to row. It has gaps, so no task waits for another."""

    def __init__(self, source: Operator) -> None:
        super().__init__(source.schema.append(POSITION), source)

    def narrow_to(self, wanted: ValueRange) -> None:
        self.inputs[0].narrow_to(wanted)

    def tasks(self) -> Tasks:
        for number, task in enumerate(self.inputs[0].tasks()):
            yield task.through(functools.partial(numbered, number << TASK_ROW_BITS))


class Number(Operator):
    """Adds each row's position as a last column.

    With a seed it adds the row's rank in that shuffle instead.
    """

    counts_rows = True

    def __init__(self, source: Operator, seed: int | None = None) -> None:
        super().__init__(source.schema.append(POSITION if seed is None else RANK), source)
        self._seed, self._first = seed, 0

    def tasks(self) -> Tasks:
        stage = numbered if self._seed is None else self._ranked
        for first, task in self.inputs[0].counted_tasks(self._first):
            yield task.through(functools.partial(stage, first))

    def _ranked(self, first: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            positions = np.arange(first, first := first + batch.num_rows)
            yield with_column(batch, RANK, ranks_of(positions, self._seed or 0))
            del batch


class NumberOnward(Number):
    """On a cluster, its positions come after those of earlier tasks; with a count, just after."""

    def __init__(self, source: Operator, seed: int | None, count_stage: int | None) -> None:
        super().__init__(source, seed)
        self.needs = [] if count_stage is None else [count_stage]

    def bind(self, assignment: Assignment) -> None:
        super().bind(assignment)
        if self.needs:
            self._first = sum(assignment.results[self.needs[0]][: assignment.number])
        else:
            self._first = assignment.number << _ASSIGNMENT_ROW_BITS

"""Operators that keep, drop or number rows, and hold none."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.sizing import compact, with_column
from spill.execution.hashing import mix
from spill.execution.operator import Operator, Task, Transform
from spill.expressions.predicate import Predicate
from spill_kernels import Int64s, kernel
from spill_kernels.intrinsics import wrapping_add
from spill_rowformat.type_tree import TypeTree

POSITION = pa.field("position", pa.int64())
_RANK = pa.field("rank", pa.uint64())
_ROW_BITS = 40


class Numbering:
    """Gives each row a last column that counts up from batch to batch."""

    def __init__(self, first: int = 0) -> None:
        self._next = first

    def next_positions(self, count: int) -> Int64s:
        self._next += count
        return np.arange(self._next - count, self._next)

    def number(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return with_column(batch, POSITION, self.next_positions(batch.num_rows))


class Filter(Transform):
    def __init__(self, source: Operator, predicate: Predicate, columns: Sequence[int]) -> None:
        super().__init__(source.schema, source)
        self._predicate, self._columns = predicate, list(columns)
        self._table = TypeTree(self.schema)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = self._predicate.matches(batch.select(self._columns))
        if len(rows):
            yield keep_rows(self._table, batch, rows)


class Slice(Operator):
    def __init__(self, source: Operator, rows: range) -> None:
        super().__init__(source.schema, source)
        self._rows = rows

    def batches(self) -> Iterator[pa.RecordBatch]:
        left, start, table = self._rows, 0, TypeTree(self.schema)
        for batch in self.inputs[0].batches() if left else ():
            stop = start + batch.num_rows
            own = range(left.start - start, min(left.stop, stop) - start, left.step)
            if own and own.step == 1:
                yield compact(batch[own.start : own.stop])
            elif own:
                yield keep_rows(table, batch, np.arange(own.start, own.stop, own.step))
            if not (left := left[len(own) :]):
                return
            start = stop


class Number(Operator):
    """Adds each row's position as a last column.

    With a seed it adds a rank instead, which looks random and has no ties: sorting by it shuffles.
    """

    def __init__(
        self, source: Operator, seed: int | None = None, count_stage: int | None = None
    ) -> None:
        super().__init__(source.schema.append(POSITION if seed is None else _RANK), source)
        self._seed, self._first = seed and (seed + 2**63) % 2**64 - 2**63, 0
        self.needs = [] if count_stage is None else [count_stage]

    def bind(self, task: Task) -> None:
        if self.needs:
            self._first = sum(task.results[self.needs[0]][: task.number])
        else:
            self._first = task.number << _ROW_BITS

    def batches(self) -> Iterator[pa.RecordBatch]:
        numbering = Numbering(self._first)
        for batch in self.inputs[0].batches():
            if self._seed is None:
                yield numbering.number(batch)
            else:
                _rank(ranks := numbering.next_positions(batch.num_rows), len(ranks), self._seed)
                yield with_column(batch, _RANK, ranks.view(np.uint64))


@kernel
def _rank(positions: Int64s, count: int, seed: int) -> None:
    first = mix(seed)
    second = mix(first)
    for row in range(count):
        positions[row] = mix(wrapping_add(mix(positions[row] ^ first), second))

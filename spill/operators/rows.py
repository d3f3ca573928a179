"""Operators that keep, drop or number rows, and hold none."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.sizing import compact, with_column
from spill.operators.base import Operator, Transform
from spill.operators.hashing import mix
from spill.predicates import Predicate
from spill_rowformat.jit import Int64s, kernel
from spill_rowformat.jit.intrinsics import wrapping_add
from spill_rowformat.nodes import NodeTable

POSITION = pa.field("position", pa.int64())
_RANK = pa.field("rank", pa.uint64())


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
        self._table = NodeTable(self.schema)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = self._predicate.matches(batch.select(self._columns))
        if len(rows):
            yield keep_rows(self._table, batch, rows)


class Slice(Operator):
    def __init__(self, source: Operator, rows: range) -> None:
        super().__init__(source.schema, source)
        self._rows = rows

    def batches(self) -> Iterator[pa.RecordBatch]:
        left, start, table = self._rows, 0, NodeTable(self.schema)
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
    def __init__(self, source: Operator, first: int) -> None:
        super().__init__(source.schema.append(POSITION), source)
        self._first = first

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(Numbering(self._first).number, self.inputs[0].batches())


class ShuffleRanks(Operator):
    """Adds a last column that looks random and has no ties. Sorting by it shuffles the rows."""

    def __init__(self, source: Operator, seed: int, first: int = 0) -> None:
        super().__init__(source.schema.append(_RANK), source)
        self._seed, self._first = (seed + 2**63) % 2**64 - 2**63, first

    def batches(self) -> Iterator[pa.RecordBatch]:
        numbering = Numbering(self._first)
        for batch in self.inputs[0].batches():
            _rank(ranks := numbering.next_positions(batch.num_rows), len(ranks), self._seed)
            yield with_column(batch, _RANK, ranks.view(np.uint64))


@kernel
def _rank(positions: Int64s, count: int, seed: int) -> None:
    first = mix(seed)
    second = mix(first)
    for row in range(count):
        positions[row] = mix(wrapping_add(mix(positions[row] ^ first), second))

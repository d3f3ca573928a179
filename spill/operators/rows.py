"""Operators that keep, drop or number rows, and hold none."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.sizing import with_column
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

    def __init__(self) -> None:
        self._next = 0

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


class Limit(Operator):
    def __init__(self, source: Operator, count: int) -> None:
        super().__init__(source.schema, source)
        self._count = count

    def batches(self) -> Iterator[pa.RecordBatch]:
        rows_left = self._count
        for batch in self.inputs[0].batches() if rows_left else ():
            yield batch.slice(0, min(rows_left, batch.num_rows))
            if (rows_left := rows_left - batch.num_rows) <= 0:
                return


class ShuffleRanks(Operator):
    """Adds a last column that looks random and has no ties. Sorting by it shuffles the rows."""

    def __init__(self, source: Operator, seed: int) -> None:
        super().__init__(source.schema.append(_RANK), source)
        self._seed = (seed + 2**63) % 2**64 - 2**63

    def batches(self) -> Iterator[pa.RecordBatch]:
        numbering = Numbering()
        for batch in self.inputs[0].batches():
            _rank(ranks := numbering.next_positions(batch.num_rows), len(ranks), self._seed)
            yield with_column(batch, _RANK, ranks.view(np.uint64))


@kernel
def _rank(positions: Int64s, count: int, seed: int) -> None:
    first = mix(seed)
    second = mix(first)
    for row in range(count):
        positions[row] = mix(wrapping_add(mix(positions[row] ^ first), second))

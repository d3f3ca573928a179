"""Hash partitioning of a plan's output: a stable sort by each row's partition."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.sizing import with_column
from spill.execution.hashing import Hasher, buckets_of
from spill.execution.operator import Operator, Tasks, Transform
from spill.execution.sort import Sort

_SEED = 0
_PARTITION = pa.field("partition", pa.int32())


def hashed_types(schema: pa.Schema, columns: Sequence[int]) -> list[pa.DataType]:
    """Integers of any width hash alike, so that tables partitioned apart can still be joined."""
    types = (schema.field(column).type for column in columns)
    return [pa.int64() if pa.types.is_integer(t) and t != pa.uint64() else t for t in types]


class _Assign(Transform):
    def __init__(self, source: Operator, columns: Sequence[int], partitions: int) -> None:
        super().__init__(source.schema.append(_PARTITION), source)
        self._hasher = Hasher(source.schema, columns, hashed_types(source.schema, columns))
        self._partitions = partitions

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        numbers = buckets_of(self._hasher.hash(batch, _SEED).hashes, self._partitions)
        yield with_column(batch, _PARTITION, numbers.astype(np.int32))


class Partition(Operator):
    fills_parts = True

    def __init__(self, source: Operator, columns: Sequence[int], partitions: int) -> None:
        assigned, key = _Assign(source, columns, partitions), (len(source.schema), False)
        super().__init__(source.schema, Sort(assigned, [key], name="partition"))

    def tasks(self) -> Tasks:
        """Their batches end with each row's partition."""
        return self.inputs[0].tasks()

    def by_partition(self, batch: pa.RecordBatch) -> Iterator[tuple[int, pa.RecordBatch]]:
        last = batch.num_columns - 1
        numbers, rows = batch.column(last).to_numpy(), batch.select(range(last))
        changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(numbers)]):
            yield int(numbers[start]), rows[start:stop]

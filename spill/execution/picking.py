"""Operators that keep rows by their positions, or by the ranks that a shuffle gives those."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES, keep_rows
from spill.batches.ranks import RankRange
from spill.batches.sizing import with_column
from spill.errors import InputError
from spill.execution.operator import Operator, Tasks, Transform
from spill.execution.packing import Select
from spill.execution.rows import POSITION, Number, Slice
from spill.execution.sort import Sort
from spill.runtime.tasks import Task
from spill_kernels import Address, Int64s, address_of, kernel
from spill_kernels.raw import put_bit
from spill_rowformat.parts import batch_of, int64s
from spill_rowformat.type_tree import TypeTree

_MARK = pa.field("mark", pa.bool_())


class AtPositions(Operator):
    """The rows of its last input whose positions the first gives, in any order."""

    def __init__(
        self, positions: Operator, rows: Operator | None, schema: pa.Schema, name: str, marks: bool
    ) -> None:
        """If it `marks`, every row is kept, with a last column that is true for those."""
        in_order = Sort(Select(positions, [len(positions.schema) - 1]), [(0, False)], name=name)
        super().__init__(schema.append(_MARK) if marks else schema, in_order, *filter(None, [rows]))
        self._tree, self._marks = TypeTree(schema), marks

    def tasks(self) -> Tasks:
        wanted = (
            batch.column(0).to_numpy() for batch in self.job.run(self.inputs[0].tasks(), True)
        )
        pending = next(wanted, np.empty(0, np.int64))  # By now, they have all been worked out.
        for first, task in self._rows():
            bitmap, stop = np.zeros(task.rows // 8 + 1, np.uint8), first + task.rows
            while len(pending):
                count = int(pending.searchsorted(stop))
                _set_bits(pending, count, first, address_of(bitmap))
                if len(pending := pending[count:]):
                    break
                pending = next(wanted, pending)
            if not (self._marks or task.input_bytes or bitmap.any()):
                task = replace(task, results=(), working_bytes=0)
            yield task.through(functools.partial(self._output, bitmap), self.job.batch_bytes)
        self.inputs[0].close()

    def _rows(self) -> Iterator[tuple[int, Task[pa.RecordBatch]]]:
        return self.inputs[1].counted_tasks()

    def _output(
        self, bitmap: np.ndarray, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in batches:
            stop = start + batch.num_rows
            bits = np.unpackbits(bitmap[start // 8 : stop // 8 + 1], bitorder="little")
            marks, start = bits[start % 8 :][: batch.num_rows].view(np.bool_), stop
            if self._marks:
                yield with_column(batch, _MARK, marks)
            elif marks.any():
                yield keep_rows(self._tree, batch, np.flatnonzero(marks))
            del batch


def shuffled_to(source: Operator, seed: int, count: int, places: range) -> Operator:
    """Those of `count` rows that a shuffle puts at these places, with their ranks, unsorted."""
    ranked = Number(_Recounted(source, count), seed)
    if places.step == 1:
        return _WithinRanks(ranked, RankRange(seed, count, places))
    # Every nth place is no range of ranks, so the positions alone are shuffled first.
    shuffled = Sort(Number(_Positions(count), seed), [(1, False)], name="shuffled positions")
    chosen = Select(Slice(shuffled, places), [0])
    return AtPositions(chosen, ranked, ranked.schema, "a shard's positions", marks=False)


class _WithinRanks(Transform):
    keeps_rows = False

    def __init__(self, ranked: Operator, ranks: RankRange) -> None:
        super().__init__(ranked.schema, ranked)
        self._ranks, self._tree = ranks, TypeTree(self.schema)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if len(rows := self._ranks.find(batch.columns[-1].to_numpy())):
            yield keep_rows(self._tree, batch, rows)


class _Recounted(Operator):
    counts_rows = True

    def __init__(self, source: Operator, count: int) -> None:
        super().__init__(source.schema, source)
        self._count = count

    def tasks(self) -> Tasks:
        count = 0
        for _, task in self.inputs[0].counted_tasks():
            count += task.rows
            yield task
        if count != self._count:
            raise InputError(
                f"the plan gave {self._count:,} rows when they were counted, and {count:,} now: "
                "shards need the same rows each time"
            )


class _Positions(Operator):
    counts_rows = True

    def __init__(self, count: int) -> None:
        super().__init__(pa.schema([POSITION]))
        self._count = count

    def tasks(self) -> Tasks:
        starts = range(0, self._count, self.job.batch_bytes // MIN_ROW_BYTES)
        for start, stop in itertools.pairwise(itertools.chain(starts, [self._count])):
            nbytes = 8 * (stop - start)
            yield Task(map(self._batch, [range(start, stop)]), nbytes, nbytes, stop - start)

    def _batch(self, rows: range) -> pa.RecordBatch:
        return batch_of(self.schema, [int64s(np.arange(rows.start, rows.stop))], len(rows))


@kernel
def _set_bits(positions: Int64s, count: int, first: int, bitmap: Address) -> None:
    for index in range(count):
        put_bit(bitmap, positions[index] - first, 1)

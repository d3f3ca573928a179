"""One row for each key, in input order.

Only keys and positions are grouped. The winners are then picked out of a second pass over the rows,
which are read again if they are in files, and otherwise wait in a spool. So payload is written at
most once, however the keys are spread.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.sizing import with_column
from spill.execution.group import HashAggregate
from spill.execution.group.choosing import Earliest, First, Least
from spill.execution.group.operator import Trial
from spill.execution.group.reduction import Accumulator, Reducer
from spill.execution.operator import Operator, Tasks
from spill.execution.packing import Select
from spill.execution.rows import POSITION, TASK_ROW_BITS, Number, numbered
from spill.execution.scan import Scan
from spill.execution.sort import Sort
from spill.runtime.job import Job
from spill.runtime.spool import Spool
from spill.runtime.tasks import Task
from spill_kernels import Address, Int64s, address_of, kernel
from spill_kernels.raw import put_bit
from spill_rowformat.parts import schema_at
from spill_rowformat.type_tree import TypeTree

_MARK = pa.field("mark", pa.bool_())
# Reducing a batch by itself, and the copy that is kept.
_SPOOLING_BATCHES = 4


def _winner(
    contenders: pa.Schema, key_count: int, order: Sequence[tuple[int, bool]], keeps_last: bool
) -> Accumulator:
    """Contenders have keys, ordering columns and a position."""
    if not (order or keeps_last):
        return Earliest(key_count)
    descending = [each != keeps_last for _, each in order] + [keeps_last]
    return Least(range(key_count, len(contenders)), contenders.types[key_count:], descending)


class _Spooling(Operator):
    """Spools whole rows, and passes on some of their columns, with positions."""

    holds_rows = True

    def __init__(self, source: Operator, columns: Sequence[int], local: Reducer | None) -> None:
        """Rows that lose within their own batch, by `local`, are dropped at once."""
        super().__init__(schema_at(source.schema, columns).append(POSITION), source)
        self._columns, self._local, self._trial = list(columns), local, Trial()
        self.table = TypeTree(source.schema)
        self._lanes: list[list[tuple[int, int]]] = []  # The number and rows of each task's batches.

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        memory = job.reserve_store("distinct rows", lambda _: self.spool.spill())
        run_format = job.run_format(self.table.schema)
        self.spool = Spool(run_format, memory, functools.partial(job.obtain, memory))

    def tasks(self) -> Tasks:
        for number, task in enumerate(self.inputs[0].tasks()):
            self._lanes.append([])
            stage = functools.partial(self._spooled, self._lanes[-1])
            task = task.through(stage, _SPOOLING_BATCHES * self.job.batch_bytes)
            yield task.through(functools.partial(numbered, number << TASK_ROW_BITS))

    def again(self) -> Iterator[tuple[int, Task[pa.RecordBatch]]]:
        """A task for each batch, with its first position."""
        for lane_number, lane in enumerate(self._lanes):
            position = lane_number << TASK_ROW_BITS
            for number, rows in lane:
                nbytes = self.spool.reading_bytes(number)
                yield position, Task(map(self.spool.get, [number]), nbytes, nbytes // 2, rows)
                position += rows

    def _spooled(
        self, lane: list[tuple[int, int]], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        for batch in map(self._without_local_losers, filter(len, batches)):
            lane.append((self.spool.add(batch), batch.num_rows))
            yield batch.select(self._columns)
            del batch

    def _without_local_losers(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not (self._local and self._trial.is_due()):
            return batch
        contenders = self._local.initial(next(numbered(0, [batch.select(self._columns)])))
        winners = next(self._local.reduce([self._local.hasher.hash(contenders, 0)], 2**62))
        self._trial.record(batch.num_rows, winners.num_rows)
        return keep_rows(self.table, batch, np.sort(winners.columns[-1].to_numpy()))


class Distinct(Operator):
    def __init__(
        self,
        source: Operator,
        keys: Sequence[int],
        order: Sequence[tuple[int, bool]] = (),
        keeps_last: bool = False,
        marks: bool = False,
        rows: Operator | None = None,
    ) -> None:
        """If it `marks`, every row is kept, with a last column that is true for the winners.

        Given `rows`, which must be the source's own with any columns, the output comes from those.
        """
        columns, key_places = [*keys, *(column for column, _ in order)], range(len(keys))
        schema = schema_at(source.schema, columns).append(POSITION)
        winner = _winner(schema, len(keys), order, keeps_last)
        if rows is None:
            local = Reducer([First(key_places, schema.types[: len(keys)]), winner], str)
            contenders: Operator = _Spooling(source, columns, None if marks else local)
        else:
            contenders = Number(Select(source, columns))
        groups = HashAggregate(contenders, key_places, [winner], lambda _: "a key", "distinct")
        positions = Sort(
            Select(groups, [len(groups.schema) - 1]), [(0, False)], name="distinct order"
        )
        self._table, self._marks = TypeTree((rows or source).schema), marks
        self._contenders, schema = contenders, self._table.schema
        for scan in rows.walk() if rows else ():
            if isinstance(scan, Scan):
                scan.is_repeated = True
        super().__init__(
            schema.append(_MARK) if marks else schema, positions, *filter(None, [rows])
        )

    def tasks(self) -> Tasks:
        winners = (
            batch.column(0).to_numpy() for batch in self.job.run(self.inputs[0].tasks(), True)
        )
        pending = next(winners, np.empty(0, np.int64))  # By now, every row is spooled.
        for first, task in self._second_pass():
            bitmap, stop = np.zeros(task.rows // 8 + 1, np.uint8), first + task.rows
            while len(pending):
                count = int(pending.searchsorted(stop))
                _set_bits(pending, count, first, address_of(bitmap))
                if len(pending := pending[count:]):
                    break
                pending = next(winners, pending)
            if not (self._marks or task.input_bytes or bitmap.any()):
                task = replace(task, results=(), working_bytes=0)
            yield task.through(functools.partial(self._output, bitmap), self.job.batch_bytes)
        self.inputs[0].close()

    def close(self) -> None:
        super().close()
        if isinstance(self._contenders, _Spooling):
            self._contenders.spool.close()

    def _second_pass(self) -> Iterator[tuple[int, Task[pa.RecordBatch]]]:
        if isinstance(self._contenders, _Spooling):
            return self._contenders.again()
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
                yield keep_rows(self._table, batch, np.flatnonzero(marks))
            del batch


@kernel
def _set_bits(positions: Int64s, count: int, first: int, bitmap: Address) -> None:
    for index in range(count):
        put_bit(bitmap, positions[index] - first, 1)

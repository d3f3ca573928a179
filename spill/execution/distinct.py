"""One row for each key, in input order.

Only keys and positions are grouped. The winners are then picked out of a second pass over the rows,
which are read again if they are in files, and otherwise wait in a spool. So payload is written at
most once, however the keys are spread.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.execution.group import HashAggregate
from spill.execution.group.choosing import Earliest, First, Least
from spill.execution.group.operator import Trial
from spill.execution.group.reduction import Accumulator, Reducer
from spill.execution.operator import Operator, Tasks
from spill.execution.packing import Select
from spill.execution.picking import AtPositions
from spill.execution.rows import POSITION, TASK_ROW_BITS, Number, numbered
from spill.execution.scan import Scan
from spill.runtime.job import Job
from spill.runtime.spool import Spool
from spill.runtime.tasks import Task
from spill_rowformat.parts import schema_at
from spill_rowformat.type_tree import TypeTree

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
        self.tree = TypeTree(source.schema)
        self._lanes: list[list[tuple[int, int]]] = []  # The number and rows of each task's batches.

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        memory = job.reserve_store("distinct rows", lambda _: self.spool.spill())
        run_format = job.run_format(self.tree.schema)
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
        return keep_rows(self.tree, batch, np.sort(winners.columns[-1].to_numpy()))


class Distinct(AtPositions):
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
        super().__init__(groups, rows, (rows or source).schema, "distinct order", marks)
        self._contenders = contenders
        for scan in rows.walk() if rows else ():
            if isinstance(scan, Scan):
                scan.is_repeated = True

    def close(self) -> None:
        super().close()
        if isinstance(self._contenders, _Spooling):
            self._contenders.spool.close()

    def _rows(self) -> Iterator[tuple[int, Task[pa.RecordBatch]]]:
        if isinstance(self._contenders, _Spooling):
            return self._contenders.again()
        return super()._rows()

"""One row for each key, in input order.

Only keys and positions are grouped. The winners are then picked out of a second pass over the rows,
which are read again if they are in files, and otherwise wait in a spool. So payload is written at
most once, however the keys are spread.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.batches.sizing import with_column
from spill.execution.group import HashAggregate
from spill.execution.group.choosing import First, Least
from spill.execution.group.operator import Trial
from spill.execution.group.reduction import Reducer
from spill.execution.operator import Operator
from spill.execution.packing import Select
from spill.execution.rows import POSITION, Number, Numbering
from spill.execution.sort import Sort
from spill.runtime.job import Job
from spill.runtime.spool import Spool
from spill_kernels import Int64s
from spill_rowformat.parts import schema_at
from spill_rowformat.type_tree import TypeTree

_MARK = pa.field("mark", pa.bool_())


def _winner(
    contenders: pa.Schema, key_count: int, order: Sequence[tuple[int, bool]], keeps_last: bool
) -> Least:
    """Contenders have keys, ordering columns and a position."""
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

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        memory = job.reserve("distinct rows", 3 * job.batch_bytes, lambda _: self.spool.spill())
        reading = job.reserve("distinct output", 5 * job.batch_bytes)
        self.spool = Spool(job.run_format(self.table.schema), memory, reading)
        self._memory = memory

    def batches(self) -> Iterator[pa.RecordBatch]:
        numbering = Numbering()
        for batch in self.inputs[0].mapped(self._without_local_losers):
            self.spool.append(batch)
            # Once it is going to disk anyway, short writes keep the readers busy.
            if self.spool.has_spilled and self.spool.held_bytes > 4 * self.job.batch_bytes:
                with self._memory.guard():
                    self.spool.spill()
            yield numbering.number(batch.select(self._columns))

    def _without_local_losers(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if self._local and self._trial.is_due() and batch.num_rows:
            contenders = self._local.initial(Numbering().number(batch.select(self._columns)))
            winners = self._local.reduce([self._local.hasher.hash(contenders, 0)], 2**62).batches
            rows = np.sort(next(winners).columns[-1].to_numpy())
            self._trial.record(batch.num_rows, len(rows))
            batch = keep_rows(self.table, batch, rows)
        yield batch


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
        groups = HashAggregate(
            contenders, key_places, [winner], False, lambda _: "a key", "distinct"
        )
        positions = Sort(
            Select(groups, [len(groups.schema) - 1]), [(0, False)], name="distinct order"
        )
        self._table, self._marks = TypeTree((rows or source).schema), marks
        self._contenders, schema = contenders, self._table.schema
        super().__init__(
            schema.append(_MARK) if marks else schema, positions, *filter(None, [rows])
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        winners = (batch.column(0).to_numpy() for batch in self.inputs[0].batches())
        pending, start = next(winners, np.empty(0, np.int64)), 0  # By now, every row is spooled.
        for batch in self.job.checked(self._second_pass()):
            stop = start + batch.num_rows
            while (not len(pending) or pending[-1] < stop - 1) and (
                more := next(winners, None)
            ) is not None:
                pending = np.concatenate([pending, more])
            count = int(np.searchsorted(pending, stop))
            if count or self._marks:
                yield self._output(batch, pending[:count] - start)
            pending, start = pending[count:], stop
        next(winners, None)

    def _second_pass(self) -> Iterator[pa.RecordBatch]:
        if isinstance(self._contenders, _Spooling):
            yield from self._contenders.spool.batches()
            self._contenders.spool.close()
        else:
            for batch in self.inputs[1].batches():
                self.job.count("read_again", batch.num_rows)
                yield batch

    def _output(self, batch: pa.RecordBatch, rows: Int64s) -> pa.RecordBatch:
        if self._marks:
            (marks := np.zeros(batch.num_rows, bool))[rows] = True
            return with_column(batch, _MARK, marks)
        return keep_rows(self._table, batch, rows)

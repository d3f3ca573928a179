"""Operators whose columns come from formulas or from a function, and may be of any size."""

import itertools
import sys
from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import coalesce, compact, cut
from spill.execution.operator import Operator, Transform
from spill.expressions.formula import Formula
from spill.runtime.job import Job
from spill_rowformat.parts import batch_of
from spill_rowformat.plain import PlainSchema

# Nothing tells how large a result will be, so calls start small, and grow by what they gave.
_FIRST_ROWS, _GROWTH = 16, 8


class Maker:
    """Makes rows from a batch. Threads share it."""

    made: PlainSchema
    most_rows = sys.maxsize
    outlasts_close = True

    def prepare(self, job: Job) -> None:
        pass

    def make(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        """From plain types to those of `made.original`."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Formulas(Maker):
    def __init__(self, formulas: Sequence[Formula]) -> None:
        self._formulas, self.made = formulas, PlainSchema(pa.schema(f.field for f in formulas))

    def make(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        columns = [each.evaluate(batch.select(each.columns)) for each in self._formulas]
        return [batch_of(self.made.original, columns, batch.num_rows)]


class _Making(Transform):
    working_batches = 3

    def __init__(self, schema: pa.Schema, source: Operator, maker: Maker) -> None:
        super().__init__(schema, source)
        self._maker, self._step_rows = maker, _FIRST_ROWS
        self.counts_rows &= maker.outlasts_close

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._maker.prepare(job)

    def close(self) -> None:
        self._maker.close()
        super().close()

    def _made(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        parts = itertools.chain.from_iterable(map(self._step, self._steps(batch)))
        return coalesce(parts, self._maker.made.tree, self.job.batch_bytes)

    def _steps(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        while batch.num_rows:
            self.job.check()
            count = min(self._step_rows, self._maker.most_rows)
            yield compact(batch[:count])
            batch = batch[count:]

    def _step(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        job, schema, made = self.job, self._maker.made, self._maker.make(batch)
        plain_bytes = sum(int(schema.plain_sizes(each).sum()) for each in made)
        fitting_rows = job.batch_bytes * len(batch) // (plain_bytes + 1)
        self._step_rows = max(min(fitting_rows, max(_GROWTH * len(batch), self._step_rows)), 1)
        held_bytes = sum(each.nbytes for each in made)
        job.make_room(held_bytes - 2 * job.batch_bytes, f"a result of {self.label}")
        for part in (part for each in made for part in cut(each, schema, job.batch_bytes)):
            if len(part) == 1:
                job.make_room_for_row(int(schema.plain_sizes(part)[0]), f"a row of {self.label}")
            yield compact(schema.to_plain(part))


class AddColumns(_Making):
    """The maker is given some columns, and gives as many rows. Its columns go last."""

    def __init__(self, source: Operator, columns: Sequence[int], maker: Maker) -> None:
        super().__init__(pa.schema([*source.schema, *maker.made.plain]), source, maker)
        self._columns = list(columns)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        done = 0
        for made in self._made(batch.select(self._columns)):
            own = compact(batch[done : (done := done + len(made))])
            yield batch_of(self.schema, [*own.columns, *made.columns], len(made))
            del own, made


class ReplaceBatches(_Making):
    """The maker is given every column, and gives any number of rows."""

    keeps_rows = False

    def __init__(self, source: Operator, maker: Maker) -> None:
        super().__init__(maker.made.plain, source, maker)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        return self._made(batch)

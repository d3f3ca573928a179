"""A row for each item of a list."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.copying import ROW_BITS
from spill.batches.gather import MIN_ROW_BYTES, Picked, cuts
from spill.batches.slabs import Sources
from spill.execution.operator import Operator, Transform
from spill_rowformat.parts import batch_of, schema_at
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import TypeTree

_NULL_PICK = 1 << ROW_BITS


class Explode(Transform):
    """The items take the list's place."""

    keeps_rows, working_batches = False, 3

    def __init__(self, source: Operator, column: int, keeps_empty: bool) -> None:
        item = source.schema[column].type.field(0).with_nullable(True)
        super().__init__(source.schema.set(column, item), source)
        self._column, self._keeps_empty = column, keeps_empty
        self._others = [index for index in range(len(source.schema)) if index != column]
        self._other_tree = TypeTree(schema_at(source.schema, self._others))
        self._item_tree = tree = TypeTree(pa.schema([item]))
        self._null = tree.bind(batch_of(tree.schema, [pa.nulls(1, item.type)], 1))

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        lists, batch_bytes = batch.column(self._column), self.job.batch_bytes
        if pa.types.is_map(lists.type):
            lists = lists.view(pa.list_(lists.type.field(0)))
        lengths, items = pc.list_value_length(lists).fill_null(0).to_numpy(), lists.flatten()
        bound = self._item_tree.bind(batch_of(self._item_tree.schema, [items], len(items)))
        item_sources = Sources.of([bound, self._null])
        other_sources = Sources.of([self._other_tree.bind(batch.select(self._others))])
        starts = running_totals(np.maximum(lengths, int(self._keeps_empty)))
        shifts, step = (running_totals(lengths) - starts)[:-1], batch_bytes // MIN_ROW_BYTES + 1
        for first in range(0, starts[-1], step):  # A list of bits has far more items than bytes.
            rows = np.arange(first, min(first + step, starts[-1]))
            parents = starts.searchsorted(rows, "right") - 1
            own = Picked(
                item_sources, np.where(lengths[parents], rows + shifts[parents], _NULL_PICK)
            )
            others = Picked(other_sources, parents)
            bounds = cuts(own.sizes + others.sizes, batch_bytes).tolist()
            for start, stop in itertools.pairwise(bounds):
                columns = others.batch(start, stop).columns
                columns.insert(self._column, own.batch(start, stop).column(0))
                yield batch_of(self.schema, columns, stop - start)
                del columns

"""A list of each group's values in an order of other columns, perhaps only its first or last."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import take
from spill.execution.group.choosing import Collect, joined_lists, lists_of
from spill.execution.group.reduction import Accumulator, Groups, Reduced
from spill.execution.sort.order import sorted_rows
from spill_rowformat.keys import KeyEncoder
from spill_rowformat.parts import batch_of, int64s, offsets_of
from spill_rowformat.type_tree import TypeTree


class CollectInOrder(Accumulator):
    """Its state is a list of entries, in order: each an item, and the values that place it."""

    copies = 5  # A narrow entry is smaller than its sort key and its place in the sort.

    def __init__(
        self,
        whole: Collect,
        schema: pa.Schema,
        order: Sequence[tuple[int, bool]],
        count: int | None,
        keeps_last: bool,
    ) -> None:
        """`whole` would keep all the items, as they come."""
        order_types = [schema.field(column).type for column, _ in order]
        types = [whole.tree.schema.field(0).type.value_type, *order_types]
        self._entry = pa.struct({str(place): each for place, each in enumerate(types)})
        super().__init__([*whole.inputs, *(c for c, _ in order)], [pa.large_list(self._entry)])
        self.result_types, self.shrinks = whole.result_types, count is not None
        self._whole, self._count, self._keeps_last = whole, count, keeps_last
        self._entries = TypeTree(pa.schema({"entry": self._entry}))
        self._keys = pa.schema([("key", each) for each in (pa.int64(), *order_types)])
        self._encoder = KeyEncoder(self._keys, [False, *(descends for _, descends in order)])

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        (items,) = self._whole.initial(inputs)
        parts = [items.values, *inputs.columns[1:]]
        entries = pa.StructArray.from_arrays(parts, fields=list(self._entry))
        return [lists_of(np.arange(len(entries) + 1), entries)]

    def reduce(self, groups: Groups) -> Reduced:
        build, sizes = joined_lists(self.tree, groups)
        return lambda start, stop: [self._in_order(*build(start, stop))], 2 * sizes

    def _in_order(self, lists: pa.Array) -> pa.Array:
        offsets, entries = offsets_of(lists)[0], lists.values
        lengths = np.diff(offsets)
        keys = [int64s(np.repeat(np.arange(len(lists)), lengths)), *entries.flatten()[1:]]
        picks = sorted_rows(self._encoder.encode(batch_of(self._keys, keys, len(entries))))
        if self._count is not None and lengths.max() > self._count:
            lengths = np.minimum(lengths, self._count)
            starts = offsets[1:] - lengths if self._keeps_last else offsets[:-1]
            offsets = np.concatenate([[0], np.cumsum(lengths)])
            picks = picks[np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)]
        source = self._entries.bind(batch_of(self._entries.schema, [entries], len(entries)))
        return lists_of(offsets, take([source], picks).column(0))

    def sorted_items(self, states: pa.RecordBatch) -> int:
        return offsets_of(states.column(0))[2]

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        (lists,) = states
        return self._whole.finish([lists_of(offsets_of(lists)[0], lists.values.field(0))])

"""Aggregates that choose one row of each group, or keep them all. None looks inside a lazy row."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.buckets import picks_by_bucket
from spill.batches.copying import ROW_BITS, ROW_MASK
from spill.execution.group.reduction import Accumulator, Groups, Reduced
from spill_kernels import Address, Int64s, kernel
from spill_kernels.intrinsics import copy_bytes, record_at, store8
from spill_kernels.raw import allocate
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.keys import KeyEncoder, Keys, compare_keys, key_at
from spill_rowformat.parts import assemble, int64s, offsets_of, values_of
from spill_rowformat.type_tree import MAX_ITEMS, TypeNode, TypeTree, item_range
from spill_rowformat.varint import write_length

_NO_PICK = -1


class _Choice(Accumulator):
    def reduce(self, groups: Groups) -> Reduced:
        self._choose(groups, picks := np.full(groups.count, _NO_PICK))
        picked = groups.picked(self.tree, picks)
        return lambda start, stop: picked.batch(start, stop).columns, picked.sizes

    def _choose(self, groups: Groups, picks: Int64s) -> None:
        raise NotImplementedError


class First(_Choice):
    _replaces = False

    def _choose(self, groups: Groups, picks: Int64s) -> None:
        for source, numbers in enumerate(groups.numbers):
            _choose_by_place(numbers, len(numbers), source << ROW_BITS, self._replaces, picks)


class Last(First):
    _replaces = True


def with_choices_merged(accumulators: Sequence[Accumulator]) -> Iterator[Accumulator]:
    """Neighbours that choose the same row do so once, however many columns they carry."""
    for kind, alike in itertools.groupby(accumulators, type):
        if not issubclass(kind, First):
            yield from alike
            continue
        own = list(alike)
        types = [result for each in own for result in each.result_types]
        yield kind([column for each in own for column in each.inputs], types)


class Least(_Choice):
    """The first row in an order of all its columns. Nulls sort last, so any value beats them."""

    def __init__(
        self, inputs: Sequence[int], types: Sequence[pa.DataType], descending: Sequence[bool]
    ) -> None:
        super().__init__(inputs, types)
        self._encoder = KeyEncoder(self.tree.schema, descending)

    def _choose(self, groups: Groups, picks: Int64s) -> None:
        keys = [self._encoder.encode(batch) for batch in groups.states]
        addresses = np.array([each.address for each in keys], np.int64)
        for source, numbers in enumerate(groups.numbers):
            _choose_by_key(keys[source], addresses, numbers, source << ROW_BITS, picks)


class Earliest(Accumulator):
    """The least of some positions, which are never null."""

    def __init__(self, column: int) -> None:
        super().__init__([column], [pa.int64()])

    def reduce(self, groups: Groups) -> Reduced:
        least = np.full(groups.count, np.iinfo(np.int64).max)
        for states, numbers in zip(groups.states, groups.numbers, strict=True):
            _lower_to(values_of(states.column(0), 1, np.int64), numbers, len(numbers), least)
        return lambda start, stop: [int64s(least[start:stop].copy())], 8


class Collect(Accumulator):
    """A list of each group's values. Lazy rows of one field become one lazy row of such a list."""

    shrinks = False

    def __init__(self, column: int, list_type: pa.DataType, is_lazy: bool) -> None:
        item_type = list_type.value_type
        super().__init__([column], [pa.large_list(pa.large_binary() if is_lazy else item_type)])
        self.result_types, self._is_lazy = [pa.large_binary() if is_lazy else list_type], is_lazy
        null = pa.record_batch([pa.nulls(1, item_type)], ["item"])
        self._lazy_null = RowEncoder(null.schema).encode(null)[0]

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        items = inputs.column(0)
        if self._is_lazy and items.null_count:  # An outer join leaves no row at all.
            items = items.fill_null(self._lazy_null)
        return [lists_of(np.arange(len(items) + 1), items)]

    def reduce(self, groups: Groups) -> Reduced:
        return joined_lists(self.tree, groups)

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        (lists,) = states
        if len(lists.values) > MAX_ITEMS:
            raise SizeLimitError(f"a group's list has more than {MAX_ITEMS} items")
        offsets = offsets_of(lists)[0]
        if not self._is_lazy:
            buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
            return [assemble(self.result_types[0], len(lists), buffers, [lists.values])]
        items = self.tree.bind(pa.record_batch(states, schema=self.tree.schema))
        data, ends = allocate(lists.nbytes + 8 * len(lists)), np.zeros(len(lists) + 1, np.int64)
        _join_lazy_items(items.nodes[1], items.nodes[2], data.address, ends)
        return [
            assemble(pa.large_binary(), len(lists), [None, pa.py_buffer(ends), data[: ends[-1]]])
        ]


def joined_lists(tree: TypeTree, groups: Groups) -> Reduced:
    """Each group's lists, end to end."""
    picks, starts = picks_by_bucket(groups.numbers, groups.count)
    picked = groups.picked(tree, picks)

    def build(start: int, stop: int) -> list[pa.Array]:
        (parts,) = picked.batch(starts[start], starts[stop]).columns
        offsets = offsets_of(parts)[0][starts[start : stop + 1] - starts[start]]
        return [lists_of(offsets, parts.values)]

    return build, np.add.reduceat(picked.sizes, starts[:-1])


def lists_of(offsets: Int64s, items: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets)]
    return assemble(pa.large_list(items.type), len(offsets) - 1, buffers, [items])


@kernel
def _choose_by_place(
    groups: Int64s, rows: int, first_pick: int, replaces: int, picks: Int64s
) -> None:
    for row in range(rows):
        if replaces or picks[groups[row]] == _NO_PICK:
            picks[groups[row]] = first_pick + row


@kernel
def _lower_to(values: Int64s, groups: Int64s, rows: int, least: Int64s) -> None:
    for row in range(rows):
        least[groups[row]] = min(least[groups[row]], values[row])


@kernel
def _choose_by_key(
    keys: Keys, sources: Int64s, groups: Int64s, first_pick: int, picks: Int64s
) -> None:
    for row in range(keys.count):
        best = picks[groups[row]]
        if best != _NO_PICK:
            key, size = key_at(keys, row)
            other, other_size = key_at(record_at(keys, sources[best >> ROW_BITS]), best & ROW_MASK)
            if compare_keys(key, size, other, other_size, 0) >= 0:
                continue
        picks[groups[row]] = first_pick + row


@kernel
def _join_lazy_items(lists: TypeNode, items: TypeNode, out: Address, ends: Int64s) -> None:
    """A PLAIN array is its length, a zero, and its items. No group is empty, and no item null."""
    at = out
    for index in range(lists.length):
        start, stop = item_range(lists, index, index + 1)
        at = write_length(at, stop - start)
        store8(at, 0)
        first, last = item_range(items, start, stop)
        copy_bytes(at + 1, items.data + first, last - first)
        at += 1 + last - first
        ends[index + 1] = at - out

"""Batches of partial states, reduced to one state for each key, in order of first appearance."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from spill.batches.gather import Picked, cuts
from spill.batches.slabs import Sources
from spill.execution.hashing import Hashed, Hasher, KeyTable
from spill_kernels import Int64s
from spill_rowformat.parts import batch_of
from spill_rowformat.type_tree import BoundBatch, TypeTree

# Builds the states of a range of groups. Beside it: the bytes of each state, if they vary.
Reduced: TypeAlias = tuple[Callable[[int, int], list[pa.Array]], Int64s | int]

# A third of what an item's key and its place in a sort take, as a row has room for three copies.
_SORTED_ITEM_BYTES = 24


class Groups:
    """One aggregate's states, with the group of each row."""

    def __init__(
        self,
        states: list[pa.RecordBatch],
        numbers: list[Int64s],
        count: int,
        describe: Callable[[int], str],
    ) -> None:
        self.states, self.numbers, self.count, self.describe = states, numbers, count, describe

    def bind(self, tree: TypeTree) -> list[BoundBatch]:
        return [tree.bind(batch) for batch in self.states]

    def picked(self, tree: TypeTree, picks: Int64s) -> Picked:
        return Picked(Sources.of(self.bind(tree)), picks)


class Accumulator:
    """Reduces rows through a state that can be spilled and reduced again, in the rows' order."""

    # Whether many states take less room as one.
    shrinks = True
    # What reducing takes for each byte of its states, with those themselves.
    copies = 2

    def __init__(self, inputs: Sequence[int], state_types: Sequence[pa.DataType]) -> None:
        self.inputs = list(inputs)
        self.tree = TypeTree(pa.schema([("state", each) for each in state_types]))
        self.result_types = list(state_types)

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        """The state of each row by itself."""
        return list(inputs.columns)

    def reduce(self, groups: Groups) -> Reduced:
        raise NotImplementedError

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        return states

    def sorted_items(self, states: pa.RecordBatch) -> int:
        """How many it has to sort, to reduce these."""
        return 0


class Reducer:
    """The first aggregate carries the keys."""

    def __init__(
        self, aggregates: Sequence[Accumulator], describe_key: Callable[[pa.RecordBatch], str]
    ) -> None:
        self._aggregates, self._describe_key = aggregates, describe_key
        self.schema = pa.schema([field for each in aggregates for field in each.tree.schema])
        self.result_schema = pa.schema(
            [("result", t) for each in aggregates for t in each.result_types]
        )
        self._spans, start = [], 0
        for aggregate in aggregates:
            self._spans.append(range(start, start := start + len(aggregate.tree.schema)))
        self.hasher = Hasher(self.schema, self._spans[0])
        self.shrinks = all(each.shrinks for each in aggregates)
        self.copies = max(each.copies for each in aggregates)

    def cost(self, nbytes: int, key_bytes: int, rows: int) -> int:
        """Some states and their result; their keys, twice; hashes, slots, numbers and picks."""
        return self.copies * nbytes + 2 * key_bytes + (48 + 16 * len(self._aggregates)) * rows

    def weight(self, states: pa.RecordBatch) -> float:
        """What reducing such states takes, against what copying them does."""
        return float(1 + _SORTED_ITEM_BYTES * self._sorted_items(states) / states.nbytes)

    def work(self, batches: Iterable[pa.RecordBatch]) -> int:
        """Of reducing these states. Joining lists leaves fewer rows, but no less to sort."""
        return sum(max(len(states), self._sorted_items(states)) for states in batches)

    def _sorted_items(self, states: pa.RecordBatch) -> int:
        pairs = zip(self._aggregates, self._spans, strict=True)
        return sum(each.sorted_items(states.select(span)) for each, span in pairs)

    def describe_row(self, states: pa.RecordBatch, row: int) -> str:
        return self._describe_key(states.select(self._spans[0]).slice(row, 1))

    def initial(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        states = [
            state for each in self._aggregates for state in each.initial(batch.select(each.inputs))
        ]
        return batch_of(self.schema, states, batch.num_rows)

    def reduce(self, batches: list[Hashed], target_bytes: int) -> Iterator[pa.RecordBatch]:
        if not batches:
            return iter(())
        table = KeyTable(batches)
        return self._reduced(
            [each.batch for each in batches], table.numbers, len(table), target_bytes
        )

    def of_one_key(self, states: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
        batches = list(states)
        numbers = [np.zeros(len(batch), np.int64) for batch in batches]
        return next(self._reduced(batches, numbers, 1, 0))

    def _reduced(
        self, batches: list[pa.RecordBatch], numbers: list[Int64s], count: int, target_bytes: int
    ) -> Iterator[pa.RecordBatch]:
        def describe(group: int) -> str:
            source = next(index for index, own in enumerate(numbers) if group in own)
            return self.describe_row(batches[source], int(np.argmax(numbers[source] == group)))

        builders, sizes = [], np.zeros(count, np.int64)
        for aggregate, span in zip(self._aggregates, self._spans, strict=True):
            states = [batch.select(span) for batch in batches]
            build, own_sizes = aggregate.reduce(Groups(states, numbers, count, describe))
            builders.append(build)
            sizes += own_sizes
        for start, stop in itertools.pairwise(cuts(sizes, target_bytes).tolist()):
            columns = [state for build in builders for state in build(start, stop)]
            yield batch_of(self.schema, columns, stop - start)

    def finish(self, states: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(self._aggregates, self._spans, strict=True)
        results = [
            result for each, span in pairs for result in each.finish(states.select(span).columns)
        ]
        return batch_of(self.result_schema, results, states.num_rows)

"""Batches of partial states, reduced to one state for each key, in order of first appearance."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from spill.batches.gather import MIN_ROW_BYTES
from spill.execution.hashing import Hashed, Hasher, KeyTable
from spill_kernels import Int64s
from spill_rowformat.parts import batch_of
from spill_rowformat.type_tree import BoundBatch, TypeTree

# Builds the states of a range of groups. Beside it: the bytes of each state, if they vary.
Reduced: TypeAlias = tuple[Callable[[int, int], list[pa.Array]], Int64s | int]


class Reduction(NamedTuple):
    batches: Iterator[pa.RecordBatch]
    largest_bytes: int
    oversized_group: str
    """The largest group, if it is too large for a batch."""


class Groups:
    """One aggregate's states, with the group of each row."""

    def __init__(
        self, states: list[pa.RecordBatch], table: KeyTable, describe: Callable[[int], str]
    ) -> None:
        self.states, self.numbers, self.count, self.describe = (
            states,
            table.numbers,
            len(table),
            describe,
        )

    def bind(self, table: TypeTree) -> list[BoundBatch]:
        return [table.bind(batch) for batch in self.states]


class Accumulator:
    """Reduces rows through a state that can be spilled and reduced again, in the rows' order."""

    # Whether many states take less room as one.
    shrinks = True

    def __init__(self, inputs: Sequence[int], state_types: Sequence[pa.DataType]) -> None:
        self.inputs = list(inputs)
        self.table = TypeTree(pa.schema([("state", each) for each in state_types]))
        self.result_types = list(state_types)

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        """The state of each row by itself."""
        return list(inputs.columns)

    def reduce(self, groups: Groups) -> Reduced:
        raise NotImplementedError

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        return states


class Reducer:
    """The first aggregate carries the keys."""

    def __init__(
        self, aggregates: Sequence[Accumulator], describe_key: Callable[[pa.RecordBatch], str]
    ) -> None:
        self._aggregates, self._describe_key = aggregates, describe_key
        self.schema = pa.schema([field for each in aggregates for field in each.table.schema])
        self.result_schema = pa.schema(
            [("result", t) for each in aggregates for t in each.result_types]
        )
        self._spans, start = [], 0
        for aggregate in aggregates:
            self._spans.append(range(start, start := start + len(aggregate.table.schema)))
        self.hasher = Hasher(self.schema, self._spans[0])

    def cost(self, batch: Hashed) -> int:
        """The batch, what reducing it takes, and the result."""
        return 2 * batch.nbytes + batch.table_bytes + 8 * len(self._aggregates) * batch.keys.count

    def describe_row(self, states: pa.RecordBatch, row: int) -> str:
        return self._describe_key(states.select(self._spans[0]).slice(row, 1))

    def initial(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        states = [
            state for each in self._aggregates for state in each.initial(batch.select(each.inputs))
        ]
        return batch_of(self.schema, states, batch.num_rows)

    def reduce(self, batches: list[Hashed], target_bytes: int) -> Reduction:
        if not batches:
            return Reduction(iter(()), 0, "")
        table = KeyTable(batches)

        def describe(group: int) -> str:
            source = next(i for i, numbers in enumerate(table.numbers) if group in numbers)
            return self.describe_row(
                batches[source].batch, int(np.argmax(table.numbers[source] == group))
            )

        builders, fixed_bytes, varying_bytes = [], 0, []
        for aggregate, span in zip(self._aggregates, self._spans, strict=True):
            states = [each.batch.select(span) for each in batches]
            build, sizes = aggregate.reduce(Groups(states, table, describe))
            builders.append(build)
            fixed_bytes += sizes if isinstance(sizes, int) else 0
            varying_bytes += [] if isinstance(sizes, int) else [sizes]
        ranges = list(_ranges(len(table), fixed_bytes, varying_bytes, target_bytes))
        reduced = (
            batch_of(
                self.schema, [s for build in builders for s in build(start, stop)], stop - start
            )
            for start, stop, _ in ranges
        )
        start, _, size = max(ranges, key=lambda each: each[2])
        return Reduction(reduced, size, describe(start) if size > target_bytes else "")

    def finish(self, states: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(self._aggregates, self._spans, strict=True)
        results = [
            result for each, span in pairs for result in each.finish(states.select(span).columns)
        ]
        return batch_of(self.result_schema, results, states.num_rows)


def _ranges(
    count: int, fixed_bytes: int, varying_bytes: list[Int64s], target_bytes: int
) -> Iterator[tuple[int, int, int]]:
    """Ranges of groups that come near the target, with their size. A larger group stands alone."""
    fixed_bytes = max(fixed_bytes, MIN_ROW_BYTES)
    most_groups, start = max(target_bytes // fixed_bytes, 1), 0
    while start < count:
        groups, size = min(most_groups, count - start), 0
        if varying_bytes:
            ends = np.cumsum(
                sum(each[start : start + groups] for each in varying_bytes) + fixed_bytes
            )
            groups = max(int(np.searchsorted(ends, target_bytes, "right")), 1)
            size = int(ends[groups - 1])
        yield start, start + groups, size
        start += groups

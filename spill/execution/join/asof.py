"""The as-of join: both sides are sorted as one, so that each left row follows its match."""

import decimal
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.batches.copying import ROW_BITS
from spill.batches.gather import Picked, keep_rows, take
from spill.batches.sizing import held_bytes
from spill.batches.slabs import Sources
from spill.batches.widening import widened
from spill.execution.concat import Concat, Conform
from spill.execution.key_runs import RunFinder
from spill.execution.operator import Assignment, Operator, Tasks, Transform
from spill.execution.rows import POSITION, Stamp
from spill.execution.sort import Sort
from spill_kernels import Int64s
from spill_rowformat.parts import batch_of, int64s, schema_at, values_of
from spill_rowformat.type_tree import TypeTree

Tolerance = int | float | decimal.Decimal
"""In the unit of the type in which the two sides are compared."""
_MATCHING_BATCHES = 6


class _Tagged(Transform):
    """The keys, a tag, and then a side's own columns.

    A left row's tag is its position. A right row's is negative, and greater if it is to win a tie.
    """

    keeps_rows, working_batches = False, 2

    def __init__(
        self,
        source: Operator,
        keys: Sequence[int],
        types: Sequence[pa.DataType],
        winner: str | None,
    ) -> None:
        """`winner` is "first" or "last" for the right side."""
        fields = [*(pa.field("key", each) for each in types), POSITION, *source.schema]
        super().__init__(pa.schema(fields), Stamp(source))
        self._keys, self._types, self._winner = keys, types, winner
        self._tree = TypeTree(self.schema)

    def apply(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        *own, tags = batch.columns
        keys = [widened(own[key], each) for key, each in zip(self._keys, self._types, strict=True)]
        if self._winner is None:
            yield batch_of(self.schema, [*keys, tags, *own], len(batch))
            return
        stamps = values_of(tags, 1, np.int64)
        tags = int64s(~stamps if self._winner == "first" else stamps + np.iinfo(np.int64).min)
        is_usable = functools.reduce(pc.and_, map(pc.is_valid, keys[:-1]), _is_a_time(keys[-1]))
        if len(rows := np.flatnonzero(is_usable)):
            yield keep_rows(
                self._tree, batch_of(self.schema, [*keys, tags, *own], len(batch)), rows
            )


class _BothSides(Concat):
    def bind(self, assignment: Assignment) -> None:
        """On a cluster, each task has its share of both."""
        Operator.bind(self, assignment)


@dataclass
class _Stretch:
    rows: pa.RecordBatch
    latest: pa.RecordBatch | None
    """The last right row before them."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return held_bytes(self.rows) + (0 if self.latest is None else held_bytes(self.latest))


class AsofJoin(Operator):
    """The left's columns, the left row's position, and the right's columns; in key order."""

    def __init__(
        self,
        inputs: tuple[Operator, Operator],
        keys: tuple[Sequence[int], Sequence[int]],
        types: Sequence[pa.DataType],
        is_forward: bool,
        tolerance: Tolerance | None,
    ) -> None:
        """The last key is the time, and the others must be equal."""
        left, right = inputs
        self._time, self._tag = len(types) - 1, len(types)
        self._is_forward, self._tolerance = is_forward, tolerance
        lefts = _Tagged(left, keys[0], types, None)
        rights = _Tagged(right, keys[1], types, "first" if is_forward else "last")
        both = pa.schema([*lefts.schema, *right.schema])
        shared, split = range(self._tag + 1), len(lefts.schema)
        sides = (
            Conform(lefts, both, [*range(split), *[None] * len(right.schema)]),
            Conform(
                rights,
                both,
                [*shared, *[None] * len(left.schema), *range(len(shared), len(rights.schema))],
            ),
        )
        order = [(column, is_forward and column == self._time) for column in shared]
        left_columns = [*range(len(shared), split), self._tag]
        right_columns = range(split, len(both))
        ordered = Sort(_BothSides(sides, ()), order, name="as-of join")
        super().__init__(schema_at(both, [*left_columns, *right_columns]), ordered)
        self._tree, self._finder = TypeTree(both), RunFinder(both, range(self._time))
        self._left, self._right = left_columns, list(right_columns)
        self._trees = [TypeTree(schema_at(both, each)) for each in (self._left, self._right)]

    def tasks(self) -> Tasks:
        job = self.job
        stretches = self._stretches(job.run(self.inputs[0].tasks(), feeds_tasks=True))
        for task in job.as_tasks(stretches, job.policy.handful_bytes):
            yield task.then(self._matched, _MATCHING_BATCHES * job.batch_bytes)

    def _stretches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[_Stretch]:
        latest = None
        for batch in batches:
            rights = np.flatnonzero(self._is_right(batch))
            if len(rights) < len(batch):
                yield _Stretch(batch, latest)
            if len(rights):
                latest = keep_rows(self._tree, batch, rights[-1:])
            del batch

    def _is_right(self, batch: pa.RecordBatch) -> np.ndarray:
        return values_of(batch.column(self._tag), 1, np.int64) < 0

    def _matched(self, stretch: _Stretch) -> Iterator[pa.RecordBatch]:
        batch, (left_tree, right_tree) = stretch.rows, self._trees
        is_right, (starts, first_key, _) = self._is_right(batch), self._finder.runs(batch)
        lefts, sources = np.flatnonzero(~is_right), [batch]
        before = np.maximum.accumulate(np.where(is_right, np.arange(len(batch)), -1))[lefts]
        # A left row's own right columns are null, so it stands for its lack of a match.
        picks = np.where(before >= starts[lefts], before, lefts)
        if stretch.latest is not None and self._finder.runs(stretch.latest).last_key == first_key:
            picks[(before < 0) & (starts[lefts] == 0)] = 1 << ROW_BITS
            sources.append(stretch.latest)
        picks = np.where(self._is_near(sources, lefts, picks), picks, lefts)

        left = [left_tree.bind(batch.select(self._left))]
        right, done = Sources.of([right_tree.bind(each.select(self._right)) for each in sources]), 0
        for matches in Picked(right, picks).batches(self.job.batch_bytes):
            own = take(left, lefts[done : done + len(matches)])
            done += len(matches)
            yield batch_of(self.schema, [*own.columns, *matches.columns], len(own))
            del own, matches

    def _is_near(self, sources: list[pa.RecordBatch], lefts: Int64s, picks: Int64s) -> np.ndarray:
        times = pa.concat_arrays([each.column(self._time) for each in sources])
        own = times.take(lefts)
        is_near = _is_a_time(own)
        if self._tolerance is not None:
            theirs = times.take(np.minimum(picks, len(sources[0])))
            earlier, later = (own, theirs) if self._is_forward else (theirs, own)
            is_near = pc.and_kleene(is_near, _is_within(earlier, later, self._tolerance))
        return np.asarray(is_near)


def _is_a_time(times: pa.Array) -> pa.Array:
    return pc.invert(pc.is_null(times, nan_is_null=True))


def _is_within(earlier: pa.Array, later: pa.Array, tolerance: Tolerance) -> pa.Array:
    """No difference overflows: that of integers is right once it is read as unsigned."""
    given = later.type
    if pa.types.is_decimal(given):
        wide = pa.decimal256(min(given.precision, 75), given.scale)
        distance = pc.subtract(later.cast(wide), earlier.cast(wide))
        units = min(int(decimal.Decimal(tolerance).scaleb(given.scale)), 10**wide.precision * 2)
        most = pa.scalar(decimal.Decimal(f"{units}e{-given.scale}"), distance.type)
    elif pa.types.is_floating(given):
        earlier, later = earlier.cast(pa.float64()), later.cast(pa.float64())
        distance = pc.if_else(pc.equal(later, earlier), 0, pc.subtract(later, earlier))
        most = pa.scalar(float(tolerance))
    else:
        unsigned = pa.type_for_alias(f"uint{given.bit_width}")
        distance = pc.subtract(later.view(unsigned), earlier.view(unsigned))
        most = pa.scalar(int(min(tolerance, 2**given.bit_width - 1)), unsigned)
    return pc.less_equal(distance, most)

"""The two sides of a join. Either may be the one that is built into a table."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.batches.copying import ROW_BITS
from spill.batches.gather import Picked, cuts, take
from spill.batches.sizing import with_column
from spill.batches.slabs import Sources
from spill.batches.widening import widened
from spill.execution.hashing import Hashed, Hasher
from spill.execution.join.bloom import BloomFilter
from spill.execution.rows import POSITION
from spill_kernels import Int64s
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.parts import batch_of, is_valid
from spill_rowformat.type_tree import TypeTree

JOIN_TYPES = "inner", "left", "right", "full", "semi", "anti"
_MATCHED = pa.field("matched", pa.uint8())  # A byte, so that threads can set it.
# Unmatched right rows come after every left row.
RIGHT_POSITIONS = 1 << 62
_WORTH_A_COPY = 0.9


class KeyTypes(NamedTuple):
    """For a pair of key columns."""

    compared: pa.DataType
    merged: pa.DataType
    """Of the one column that has the values of both, if the output has such."""


class Side:
    """Its batches have the input's columns, then perhaps a position, then perhaps a matched flag.

    The flag remembers matches made before the row was spilled.
    """

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[int],
        key_types: Sequence[pa.DataType],
        is_left: bool,
        how: str,
        ordered: bool,
    ) -> None:
        self.is_left, self.column_count = is_left, len(schema)
        self.keeps_matched = is_left and how == "semi"
        self.keeps_unmatched = how in (("left", "full", "anti") if is_left else ("right", "full"))
        self.has_flag = self.keeps_matched or self.keeps_unmatched
        self.has_position = ordered and (is_left or self.has_flag)
        self.schema = pa.schema(
            [*schema, *[POSITION] * self.has_position, *[_MATCHED] * self.has_flag]
        )
        self.hasher = Hasher(schema, keys, key_types)
        self.tree = TypeTree(self.schema)
        self.null_row = self.tree.bind(
            batch_of(self.schema, [pa.nulls(1, t) for t in self.schema.types], 1)
        )

    def hash_input(self, batch: pa.RecordBatch, partners: BloomFilter | None) -> list[Hashed]:
        """Of a batch that has its positions. It drops rows that can be of no use."""
        if self.has_flag:
            batch = with_column(batch, _MATCHED, np.zeros(len(batch), np.uint8))
        hashed = self.hasher.hash(batch, 0)
        if not self.keeps_unmatched:
            nulls = self.null_keys(batch)
            if partners is not None or nulls is not None:
                rows = partners.candidates(hashed.hashes) if partners else np.arange(len(batch))
                rows = rows if nulls is None else rows[~nulls[rows]]
                if len(rows) < _WORTH_A_COPY * len(batch) or nulls is not None:
                    hashed = self.hasher.hash(take([self.tree.bind(batch)], rows), 0)
        return [hashed] if hashed.keys.count else []

    def null_keys(self, batch: pa.RecordBatch) -> NDArray[np.bool_] | None:
        keys = [key for key in batch.select(self.hasher.columns).columns if key.null_count]
        return np.any([~is_valid(key) for key in keys], axis=0) if keys else None

    def flags(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        return np.asarray(batch.column(batch.num_columns - 1).to_numpy() != 0)

    def alone(self, matched: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which rows go into the output without a partner."""
        return matched if self.keeps_matched else ~matched


class Output:
    """Left and right columns, merged keys if right rows can be alone, and perhaps a position."""

    def __init__(self, left: Side, right: Side, how: str, key_types: Sequence[pa.DataType]) -> None:
        self._left, self._right = left, right
        self.has_pairs = how not in ("semi", "anti")
        merged = pa.schema([("key", each) for each in key_types] if right.keeps_unmatched else [])
        self._merged = TypeTree(merged)
        fields = [*left.schema][: left.column_count] + [*right.schema][
            : right.column_count * self.has_pairs
        ]
        self.schema = pa.schema([*fields, *merged, *[POSITION] * left.has_position])

    def batches(
        self, side: Side, own: tuple[Sources, Int64s], other: tuple[Sources, Int64s], nbytes: int
    ) -> Iterator[pa.RecordBatch]:
        """Of pairs of picks, the first from `side`. A null row stands for no partner."""
        left, right = (Picked(*each) for each in ((own, other) if side.is_left else (other, own)))
        sizes = left.sizes + right.sizes * self.has_pairs
        for start, stop in itertools.pairwise(cuts(sizes, nbytes).tolist()):
            yield self._batch(left.batch(start, stop), right.batch(start, stop))

    def without_partners(
        self, side: Side, batch: pa.RecordBatch, rows: Int64s, nbytes: int
    ) -> Iterator[pa.RecordBatch]:
        nobody = Sources.of([(self._right if side.is_left else self._left).null_row])
        own = Sources.of([side.tree.bind(batch)])
        return self.batches(side, (own, rows), (nobody, np.zeros_like(rows)), nbytes)

    def _batch(self, left: pa.RecordBatch, right: pa.RecordBatch) -> pa.RecordBatch:
        columns = left.columns[: self._left.column_count]
        columns += right.columns[: self._right.column_count * self.has_pairs]
        if self._right.keeps_unmatched:
            columns += self._merged_keys(left, right)
        if self._left.has_position:
            columns.append(self._positions(left, right))
        return batch_of(self.schema, columns, left.num_rows)

    def _merged_keys(self, left: pa.RecordBatch, right: pa.RecordBatch) -> list[pa.Array]:
        schema, sources = self._merged.schema, []
        for side, batch in ((self._left, left), (self._right, right)):
            try:
                keys = list(map(widened, batch.select(side.hasher.columns).columns, schema.types))
            except pa.ArrowInvalid as error:
                raise SizeLimitError(
                    f"a join key does not fit in the finer of its two units of time: {error}"
                ) from None
            sources.append(self._merged.bind(batch_of(schema, keys, len(batch))))
        # A left row whose key has a null has no partner, and its right side is null throughout.
        has_right = is_valid(right.column(right.num_columns - 1))
        nulls = self._left.null_keys(left)
        from_right = (
            np.zeros(len(left), np.int64) if nulls is None else (nulls & has_right).astype(np.int64)
        )
        columns: list[pa.Array] = take(
            sources, from_right << ROW_BITS | np.arange(len(left))
        ).columns
        return columns

    def _positions(self, left: pa.RecordBatch, right: pa.RecordBatch) -> pa.Array:
        positions = left.column(self._left.column_count)
        if not positions.null_count:
            return positions
        return pc.coalesce(
            positions, pc.add(right.column(self._right.column_count), RIGHT_POSITIONS)
        )

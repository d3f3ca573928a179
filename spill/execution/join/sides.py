"""The two sides of a join. Either may be the one that is built into a table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.batches.gather import ROW_BITS, gather, take
from spill.batches.sizing import compact, with_column
from spill.batches.widening import widened
from spill.execution.hashing import Hashed, Hasher
from spill.execution.join.bloom import BloomFilter
from spill.execution.rows import POSITION, Numbering
from spill_kernels import Int64s
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.parts import batch_of, is_valid
from spill_rowformat.type_tree import BoundBatch, TypeTree

JOIN_TYPES = "inner", "left", "right", "full", "semi", "anti"
_MATCHED = pa.field("matched", pa.bool_())
# Unmatched right rows come after every left row.
_RIGHT_POSITIONS = 1 << 62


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
        self.table = TypeTree(self.schema)
        self.null_row = self.table.bind(
            batch_of(self.schema, [pa.nulls(1, t) for t in self.schema.types], 1)
        )
        self._input_table, self._numbering = TypeTree(schema), Numbering()

    def hash_input(self, batch: pa.RecordBatch, partners: BloomFilter | None) -> list[Hashed]:
        """Any thread may take this first step. It drops rows that can be of no use."""
        hashed = self.hasher.hash(compact(batch), 0)
        if not self.keeps_unmatched:
            rows = np.arange(len(batch)) if partners is None else partners.candidates(hashed.hashes)
            is_worth_a_copy = len(rows) < 0.9 * len(batch)
            if (nulls := self.null_keys(batch)) is not None:
                rows = rows[~nulls[rows]]
            if is_worth_a_copy or nulls is not None:
                hashed = self.hasher.hash(take([self._input_table.bind(batch)], rows), 0)
        return [hashed] if hashed.keys.count else []

    def extend(self, hashed: Hashed) -> Hashed:
        """The second step, which takes the batches in order."""
        if self.has_position:
            hashed.batch = self._numbering.number(hashed.batch)
        if self.has_flag:
            hashed.batch = with_column(hashed.batch, _MATCHED, np.zeros(hashed.keys.count, bool))
        return hashed

    def null_keys(self, batch: pa.RecordBatch) -> NDArray[np.bool_] | None:
        keys = [key for key in batch.select(self.hasher.columns).columns if key.null_count]
        return np.any([~is_valid(key) for key in keys], axis=0) if keys else None

    def flags(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        return np.asarray(batch.column(batch.num_columns - 1).to_numpy(False))

    def with_flags(self, batch: pa.RecordBatch, flags: NDArray[np.bool_]) -> pa.RecordBatch:
        return batch.set_column(batch.num_columns - 1, _MATCHED, pa.array(flags))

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

    def batch(
        self,
        side: Side,
        sources: list[BoundBatch],
        picks: Int64s,
        other_sources: list[BoundBatch],
        other_picks: Int64s,
        target_bytes: int,
    ) -> pa.RecordBatch:
        """As many of the picked pairs as come near the target. A null row stands for no partner."""
        one = gather(sources, picks, target_bytes // 2)
        other = gather(other_sources, other_picks[: one.num_rows], target_bytes // 2)
        if other.num_rows < one.num_rows:
            one = take(sources, picks[: other.num_rows])
        left, right = (one, other) if side.is_left else (other, one)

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
            positions, pc.add(right.column(self._right.column_count), _RIGHT_POSITIONS)
        )

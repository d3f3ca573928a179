"""An expression whose columns can move, as the planner rewrites the steps below it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.tree import Column, Expression, Scope, Values

Written: TypeAlias = str | pc.Expression


class Movable:
    """It sees plain types, for which Arrow has the most functions."""

    _origin: tuple[Any, ...]
    """Its constructor's arguments."""
    _places: dict[int, int]
    """For each column that its tree reads, where that is now."""

    @property
    def columns(self) -> list[int]:
        """The positions that it reads, in the order in which it takes them."""
        return list(self._places.values())

    def moved(self, new_positions: Mapping[int, int] | Sequence[int]) -> Self:
        moved = self._copy()
        moved._places = {own: new_positions[place] for own, place in self._places.items()}
        return moved

    def _scope(self, batch: pa.RecordBatch) -> Scope:
        """Of a batch of just its columns."""
        arrays = dict(zip(self._places, batch.columns, strict=True))

        def find(expression: Expression) -> Values | None:
            return arrays[expression.position] if isinstance(expression, Column) else None

        return Scope(batch.num_rows, find)

    def _copy(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

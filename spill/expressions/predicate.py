"""A condition on the columns of a schema, which can be moved about a plan in whole or in part."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import ExpressionError, PlanError
from spill.expressions.from_arrow import described, from_arrow
from spill.expressions.pruning import Bounds, Flags, may_hold
from spill.expressions.sql.binding import bind_conjuncts
from spill.expressions.tree import Column, Expression, Scope, Values, junction
from spill.text import shortened
from spill_kernels import Int64s
from spill_rowformat.plain import plain_schema

Condition: TypeAlias = str | pc.Expression


class Predicate:
    """Terms that must all hold. It sees plain types, for which Arrow has the most functions."""

    def __init__(self, condition: Condition, schema: pa.Schema) -> None:
        self._origin = condition, schema
        self._all_terms = _terms(condition, schema)
        self._chosen: Sequence[int] = range(len(self._all_terms))
        self._places = {position: position for position in self._expression().columns}

    @property
    def columns(self) -> list[int]:
        """The positions that it reads, in the order in which it takes them."""
        return list(self._places.values())

    @property
    def can_fail(self) -> bool:
        return self._expression().can_fail

    def __str__(self) -> str:
        return shortened(" AND ".join(self._all_terms[term][0] for term in self._chosen))

    def moved(self, new_positions: Mapping[int, int] | Sequence[int]) -> Self:
        moved = copy.copy(self)
        moved._places = {own: new_positions[place] for own, place in self._places.items()}
        return moved

    def split(self, is_wanted: Callable[[Self], bool]) -> tuple[Self | None, Self | None]:
        """The terms that are wanted, and the others."""
        verdicts = {term: is_wanted(self._with_terms([term])) for term in self._chosen}
        wanted, others = ([t for t in verdicts if verdicts[t] == side] for side in (True, False))
        return self._with_terms(wanted) if wanted else None, self._with_terms(
            others
        ) if others else None

    def matches(self, batch: pa.RecordBatch) -> Int64s:
        """The rows for which it is true, in a batch of just its columns."""
        arrays = dict(zip(self._places, batch.columns, strict=True))

        def find(expression: Expression) -> Values | None:
            return arrays[expression.position] if isinstance(expression, Column) else None

        try:
            result = self._expression().evaluate_typed(Scope(batch.num_rows, find))
        except pa.ArrowInvalid as error:
            raise ExpressionError(f"the filter {self} fails on a row: {error}") from None
        return np.flatnonzero(result.fill_null(False).to_numpy(zero_copy_only=False))

    def may_match(self, bounds_at: Callable[[int], Bounds | None], groups: int) -> Flags:
        return may_hold(self._expression(), lambda own: bounds_at(self._places[own]), groups)

    def _expression(self) -> Expression:
        return junction(True, [self._all_terms[term][1] for term in self._chosen])

    def _with_terms(self, chosen: Sequence[int]) -> Self:
        part = copy.copy(self)
        part._chosen = chosen
        part._places = {own: self._places[own] for own in part._expression().columns}
        return part

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A tree holds functions, so it is made again."""
        return type(self), self._origin, {"_chosen": self._chosen, "_places": self._places}


def _terms(condition: Condition, schema: pa.Schema) -> list[tuple[str, Expression]]:
    """Each with its text."""
    plain = plain_schema(schema).plain
    if isinstance(condition, str):
        return bind_conjuncts(condition, plain)
    if not isinstance(condition, pc.Expression):
        raise TypeError(f"a filter is SQL text or a pyarrow.compute expression, not {condition!r}")
    text, term = described(condition), from_arrow(condition, plain)
    if not (pa.types.is_boolean(term.type) or pa.types.is_null(term.type)):
        raise PlanError(f"the filter {text} gives {term.type}, not true or false")
    return [(text, term)]

"""A condition on the columns of a schema, which can be moved about a plan in whole or in part."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import ExpressionError, PlanError
from spill.expressions.from_arrow import described, from_arrow
from spill.expressions.movable import Movable, Written
from spill.expressions.pruning import Bounds, Flags, may_hold
from spill.expressions.sql.binding import bind_conjuncts
from spill.expressions.tree import Expression, junction
from spill.text import abridged
from spill_kernels import Int64s
from spill_rowformat.plain import plain_schema


class Predicate(Movable):
    """Terms that must all hold."""

    def __init__(self, condition: Written, schema: pa.Schema) -> None:
        self._origin = condition, schema
        self._all_terms = _terms(condition, schema)
        self._chosen: Sequence[int] = range(len(self._all_terms))
        self._places = {position: position for position in self._expression().columns}

    @property
    def can_fail(self) -> bool:
        return self._expression().can_fail

    def __str__(self) -> str:
        return abridged(" AND ".join(self._all_terms[term][0] for term in self._chosen))

    def split(self, is_wanted: Callable[[Self], bool]) -> tuple[Self | None, Self | None]:
        """The terms that are wanted, and the others."""
        verdicts = {term: is_wanted(self._with_terms([term])) for term in self._chosen}
        wanted, others = ([t for t in verdicts if verdicts[t] == side] for side in (True, False))
        first, second = (self._with_terms(terms) if terms else None for terms in (wanted, others))
        return first, second

    def matches(self, batch: pa.RecordBatch) -> Int64s:
        """The rows for which it is true, in a batch of just its columns."""
        try:
            result = self._expression().evaluate_typed(self._scope(batch))
        except pa.ArrowInvalid as error:
            raise ExpressionError(f"the filter {self} fails on a row: {error}") from None
        return np.flatnonzero(result.fill_null(False).to_numpy(zero_copy_only=False))

    def may_match(self, bounds_at: Callable[[int], Bounds | None], groups: int) -> Flags:
        return may_hold(self._expression(), lambda own: bounds_at(self._places[own]), groups)

    def _expression(self) -> Expression:
        return junction(True, [self._all_terms[term][1] for term in self._chosen])

    def _with_terms(self, chosen: Sequence[int]) -> Self:
        part = self._copy()
        part._chosen = chosen
        part._places = {own: self._places[own] for own in part._expression().columns}
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        """A tree holds functions, so it is made again."""
        return type(self), self._origin, {"_chosen": self._chosen, "_places": self._places}


def _terms(condition: Written, schema: pa.Schema) -> list[tuple[str, Expression]]:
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

"""The nodes of an expression, and their evaluation on a batch.

A node's `type` is the one that its language gives it. Its values may come in any other that holds
them, which is how exact arithmetic goes past an overflow; `evaluate_typed` insists on `type`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Values: TypeAlias = pa.Array | pa.Scalar
BOOLEAN = pa.bool_()
MAX_DEPTH = 100
"""Of nesting, where a run of ANDs, or of ORs, is one level."""


class Scope:
    """Some rows. Columns and shared values are found, or picked out, when first asked for."""

    def __init__(self, count: int, find: Callable[["Expression"], Values | None]) -> None:
        self.count, self._find = count, find
        self._known: dict[Expression, Values | None] = {}

    def known(self, expression: "Expression") -> Values | None:
        if expression not in self._known:
            self._known[expression] = self._find(expression)
        return self._known[expression]

    def remember(self, expression: "Expression", values: Values) -> None:
        self._known[expression] = values

    def where(self, flags: pa.Array) -> "Scope":
        def picked(expression: Expression) -> Values | None:
            values = self.known(expression)
            return values.filter(flags) if isinstance(values, pa.Array) else values

        return self if flags.true_count == self.count else Scope(flags.true_count, picked)


@dataclass(frozen=True, eq=False)
class Expression:
    type: pa.DataType

    @property
    def children(self) -> Sequence["Expression"]:
        return ()

    @functools.cached_property
    def columns(self) -> frozenset[int]:
        return frozenset[int]().union(*(child.columns for child in self.children))

    @functools.cached_property
    def can_fail(self) -> bool:
        """If so, it must not see rows that it would not have seen where it was written."""
        return any(child.can_fail for child in self.children)

    def evaluate(self, scope: Scope) -> Values:
        raise NotImplementedError

    def evaluate_typed(self, scope: Scope) -> pa.Array:
        values = conformed(self.evaluate(scope), self.type)
        if isinstance(values, pa.Array):
            return values
        return pa.repeat(values, scope.count or 1)[: scope.count]  # A list cannot repeat 0 times.


def conformed(values: Values, data_type: pa.DataType) -> Values:
    """Raises ArrowInvalid if one does not fit."""
    if values.type == data_type:
        return values
    if pa.types.is_integer(values.type) and pa.types.is_decimal(data_type):
        values = values.cast(pa.decimal128(20))  # Or Arrow judges by the type, not by the values.
    return values.cast(data_type)


@dataclass(frozen=True, eq=False)
class Column(Expression):
    position: int

    @functools.cached_property
    def columns(self) -> frozenset[int]:
        return frozenset([self.position])

    def evaluate(self, scope: Scope) -> Values:
        return scope.known(self)


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    value: pa.Scalar
    adapts: bool = False
    """Whether it takes the type of what is beside it, as a string or integer that is written."""

    def evaluate(self, scope: Scope) -> Values:
        return self.value


@dataclass(frozen=True, eq=False)
class Shared(Expression):
    """Stands in several places, and is evaluated once."""

    inner: Expression

    @property
    def children(self) -> Sequence[Expression]:
        return (self.inner,)

    def evaluate(self, scope: Scope) -> Values:
        if (values := scope.known(self)) is None:
            scope.remember(self, values := self.inner.evaluate(scope))
        return values


@dataclass(frozen=True, eq=False)
class Call(Expression):
    name: str
    """Pruning knows some, which mean what pyarrow's functions of those names do."""
    compute: Callable[..., Values]
    arguments: Sequence[Expression]
    is_partial: bool = False
    """Whether `compute` refuses some values."""
    takes_any_width: bool = False
    """Whether `compute` takes values as they come. Otherwise it gets arrays of their own types."""

    @property
    def children(self) -> Sequence[Expression]:
        return self.arguments

    @functools.cached_property
    def can_fail(self) -> bool:
        return self.is_partial or any(each.can_fail for each in self.arguments)

    def evaluate(self, scope: Scope) -> Values:
        if self.takes_any_width:
            return self.compute(*[each.evaluate(scope) for each in self.arguments])
        return self.compute(*[each.evaluate_typed(scope) for each in self.arguments])


@dataclass(frozen=True, eq=False)
class Junction(Expression):
    """AND or OR, of any number of terms. One that can fail sees only the rows still undecided."""

    is_and: bool
    terms: Sequence[Expression]

    @property
    def children(self) -> Sequence[Expression]:
        return self.terms

    def evaluate(self, scope: Scope) -> Values:
        result = pa.repeat(self.is_and, scope.count)
        for term in sorted(self.terms, key=lambda each: each.can_fail):
            if term.can_fail:
                is_open = (result if self.is_and else pc.invert(result)).fill_null(True)
                own = term.evaluate_typed(scope.where(is_open))
                values = pc.replace_with_mask(result, is_open, own)
            else:
                values = term.evaluate_typed(scope)
            result = (pc.and_kleene if self.is_and else pc.or_kleene)(result, values)
        return result


@dataclass(frozen=True, eq=False)
class Case(Expression):
    """Each row gets the value after its first true condition, and nothing later sees it."""

    branches: Sequence[tuple[Expression, Expression]]
    otherwise: Expression

    @property
    def children(self) -> Sequence[Expression]:
        return [*(each for branch in self.branches for each in branch), self.otherwise]

    def evaluate(self, scope: Scope) -> Values:
        parts, is_left = [], np.ones(scope.count, np.bool_)
        places, done, rest = np.empty(scope.count, np.int64), 0, scope
        for condition, value in self.branches:
            holds = condition.evaluate_typed(rest).fill_null(False)
            if holds.true_count:
                parts.append(value.evaluate_typed(rest.where(holds)))
                rows = np.flatnonzero(is_left)[holds.to_numpy(zero_copy_only=False)]
                places[rows], is_left[rows] = np.arange(done, done := done + len(rows)), False
                rest = scope.where(pa.array(is_left))
        parts.append(self.otherwise.evaluate_typed(rest))
        places[is_left] = np.arange(done, scope.count)
        return pa.concat_arrays(parts).take(places)


def negation(condition: Expression) -> Expression:
    return Call(BOOLEAN, "invert", pc.invert, [condition])


def junction(is_and: bool, terms: Sequence[Expression]) -> Junction:
    """Terms that are junctions of the same kind are taken apart."""
    flat: list[Expression] = []
    for term in terms:
        flat += term.terms if isinstance(term, Junction) and term.is_and == is_and else [term]
    return Junction(BOOLEAN, is_and, flat)


def list_literal(items: pa.Array) -> Literal:
    value = pa.LargeListArray.from_arrays([0, len(items)], items)[0]
    return Literal(value.type, value)

"""Which groups of rows cannot meet a condition, going by their bounds alone.

Each part of an expression is given two flags for each group: whether it may be true there, and
whether it may be false. A part that is not understood may be either, so a mistake needs a wrong
rule rather than a missing one.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.expressions.exact import MIRRORED, aligned, compare
from spill.expressions.from_arrow import ArrowExpression
from spill.expressions.tree import Call, Column, Expression, Junction, Literal, Shared, conformed

Flags: TypeAlias = NDArray[np.bool_]


class Bounds(NamedTuple):
    """What a column may hold in each group. A null bound is an unknown one."""

    least: pa.Array
    greatest: pa.Array
    has_values: Flags
    """Other than null and NaN."""
    has_nulls: Flags
    has_nans: Flags

    def take(self, places: NDArray[np.int64]) -> "Bounds":
        least, greatest = self.least.take(places), self.greatest.take(places)
        return Bounds(least, greatest, *(flags[places] for flags in self[2:]))

    def may_overlap(self, least: pa.Scalar, greatest: pa.Scalar) -> Flags:
        above = _compared("greater_equal", self, least).true
        return above & _compared("less_equal", self, greatest).true


class _Outcomes(NamedTuple):
    true: Flags
    false: Flags

    def inverted(self) -> "_Outcomes":
        return _Outcomes(self.false, self.true)


def may_hold(
    condition: Expression, bounds_at: Callable[[int], Bounds | None], groups: int
) -> Flags:
    return _Analysis(bounds_at, groups).outcomes(condition).true


class _Analysis:
    def __init__(self, bounds_at: Callable[[int], Bounds | None], groups: int) -> None:
        self._bounds_at, self._all = bounds_at, np.ones(groups, np.bool_)

    def outcomes(self, condition: Expression) -> _Outcomes:
        with contextlib.suppress(pa.ArrowException):
            if outcomes := self._known_outcomes(condition):
                return outcomes
        return _Outcomes(self._all, self._all)

    def _known_outcomes(self, condition: Expression) -> _Outcomes | None:
        match condition:
            case ArrowExpression(outline=Expression() as outline):
                return self.outcomes(outline)
            case Junction(is_and=is_and, terms=terms):
                decides, leaves_open = ~self._all, self._all
                for term in map(self.outcomes, terms):
                    leaves_open = leaves_open & (term.true if is_and else term.false)
                    decides = decides | (term.false if is_and else term.true)
                return (
                    _Outcomes(leaves_open, decides) if is_and else _Outcomes(decides, leaves_open)
                )
            case Call(name="invert", arguments=[inner]):
                return self.outcomes(inner).inverted()
            case Literal(value=value):
                truth = value.as_py()
                return _Outcomes(self._all & (truth is True), self._all & (truth is False))
            case Column() if bounds := self._bounds(condition):
                return _compared("equal", bounds, pa.scalar(True))
            case Call(name=name, arguments=[first, *rest]) if bounds := self._bounds(first):
                return _of_call(name, bounds, rest)
        return None

    def _bounds(self, operand: Expression) -> Bounds | None:
        match operand:
            case Column(position=position):
                return self._bounds_at(position)
            case Shared(inner=inner):
                return self._bounds(inner)
            case Call(name="monotonic cast", arguments=[inner]) if bounds := self._bounds(inner):
                ends = (operand.compute(conformed(end, inner.type)) for end in bounds[:2])
                return Bounds(next(ends), next(ends), *bounds[2:])
        return None


def _of_call(name: str, bounds: Bounds, rest: list[Expression]) -> _Outcomes | None:
    is_present = bounds.has_values | bounds.has_nans
    match name, rest:
        case _, [Literal(value=value)] if name in MIRRORED:
            return _compared(name, bounds, value)
        case "is_null", []:
            return _Outcomes(bounds.has_nulls, is_present)
        case "is_nan", []:
            return _Outcomes(bounds.has_nans, bounds.has_values)
        case "is_in", [Literal(value=options)]:
            # pyarrow's is false for a null, and SQL's is neither.
            found = _has_one_of(bounds, options.values) | bounds.has_nans
            return _Outcomes(found, is_present | bounds.has_nulls)
    return None


def _compared(function: str, bounds: Bounds, value: pa.Scalar) -> _Outcomes:
    """NaN fails every comparison but `not_equal`, and bounds say nothing about it."""

    def test(function: str, end: pa.Array) -> pa.Array:
        return compare(function, end, value)

    least, greatest = bounds[:2]
    if function == "not_equal":
        return _compared("equal", bounds, value).inverted()
    if function == "equal":
        some = pc.and_kleene(test("less_equal", least), test("greater_equal", greatest))
        every = pc.and_kleene(test("equal", least), test("equal", greatest))
    else:
        ends = (least, greatest) if function.startswith("less") else (greatest, least)
        some, every = (test(function, end) for end in ends)
    true, false = (_flags(each.fill_null(True)) for each in (some, pc.invert(every)))
    return _Outcomes(true & bounds.has_values, false & bounds.has_values | bounds.has_nans)


def _has_one_of(bounds: Bounds, options: pa.Array) -> Flags:
    groups = len(bounds.least)
    both = aligned(pa.concat_arrays(bounds[:2]), options)
    ranks = pc.rank(pa.concat_arrays(both), tiebreaker="dense").to_numpy()
    least, greatest, wanted = np.split(ranks, [groups, 2 * groups])
    wanted = np.sort(wanted)
    overlaps = wanted.searchsorted(least) < wanted.searchsorted(greatest, "right")
    is_unknown = _flags(bounds.least.is_null()) | _flags(bounds.greatest.is_null())
    return (overlaps | is_unknown) & bounds.has_values


def _flags(booleans: pa.Array) -> Flags:
    return np.asarray(booleans.to_numpy(zero_copy_only=False))

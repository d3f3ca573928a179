"""Which groups of rows cannot meet a condition, going by their bounds alone.

Each part of an expression is given two flags for each group: whether it may be true there, and
whether it may be false. A part that is not understood may be either, so a mistake needs a wrong
rule rather than a missing one.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spill.expressions import Call, Term, evaluate
from spill.readers.base import Bounds
from spill.readers.request import ValueRange

Flags: TypeAlias = NDArray[np.bool_]
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}


class _Outcomes(NamedTuple):
    true: Flags
    false: Flags

    def inverted(self) -> "_Outcomes":
        return _Outcomes(self.false, self.true)


def may_match(term: Term, bounds_of: Callable[[str], Bounds | None], groups: int) -> Flags:
    return _Analysis(bounds_of, groups).outcomes(term).true


def may_overlap(wanted: ValueRange, bounds: Bounds | None, groups: int) -> Flags:
    ends = ("greater_equal", wanted.least), ("less_equal", wanted.greatest)
    sides: list[Term] = [Call(function, ["column", end], None) for function, end in ends]
    return may_match(Call("and_kleene", sides, None), lambda _: bounds, groups)


class _Analysis:
    def __init__(self, bounds_of: Callable[[str], Bounds | None], groups: int) -> None:
        self._bounds_of = bounds_of
        self._either = _Outcomes(np.ones(groups, np.bool_), np.ones(groups, np.bool_))

    def outcomes(self, term: Term) -> _Outcomes:
        match term:
            case Call("and_kleene", [left, right]):
                one, other = self.outcomes(left), self.outcomes(right)
                return _Outcomes(one.true & other.true, one.false | other.false)
            case Call("or_kleene", [left, right]):
                one, other = self.outcomes(left), self.outcomes(right)
                return _Outcomes(one.true | other.true, one.false & other.false)
            case Call("invert", [inner]):
                return self.outcomes(inner).inverted()
            case Call(function, [pa.Scalar() as value, str(name)]) if function in _MIRRORED:
                return self.outcomes(Call(_MIRRORED[function], [name, value], None))
            case str(name):
                return self.outcomes(Call("equal", [name, pa.scalar(True)], None))
            case Call(function, [str(name), *rest], options) if bounds := self._bounds_of(name):
                with contextlib.suppress(pa.ArrowException):
                    return self._of_column(function, bounds, rest, options)
        return self._either

    def _of_column(self, function: str, bounds: Bounds, rest: list[Any], options: Any) -> _Outcomes:
        is_present = bounds.has_values | bounds.has_nans
        match function, rest:
            case _, [pa.Scalar() as value] if function in _MIRRORED:
                return _compared(function, bounds, value)
            case "is_valid", []:
                return _Outcomes(is_present, bounds.has_nulls)
            case "is_null", []:
                counts_nans = options is not None and options["nan_is_null"].as_py()
                return _Outcomes(bounds.has_nulls | (bounds.has_nans & counts_nans), is_present)
            case "is_nan", []:
                return _Outcomes(bounds.has_nans, bounds.has_values)
            case "is_in", [] if (values := options["value_set"].values) is not None:
                return _Outcomes(_may_hold(bounds, values), self._either.false)
        return self._either


def _compared(function: str, bounds: Bounds, value: pa.Scalar) -> _Outcomes:
    """NaN fails every comparison but `not_equal`, and bounds say nothing about it."""
    if function == "not_equal":
        return _compared("equal", bounds, value).inverted()
    least, greatest, literal = pc.field("least"), pc.field("greatest"), pc.scalar(value)
    if function == "equal":
        some = (least <= literal) & (greatest >= literal)
        every = (least == literal) & (greatest == literal)
    else:
        ends = (least, greatest) if function.startswith("less") else (greatest, least)
        some, every = (getattr(pc, function)(end, literal) for end in ends)
    # As an expression, so that the literal is cast just as it is in the condition.
    table = pa.table({"least": bounds.least, "greatest": bounds.greatest})
    true, false = (c.fill_null(True).to_numpy() for c in evaluate([some, ~every], table).columns)
    return _Outcomes(true & bounds.has_values, false & bounds.has_values | bounds.has_nans)


def _may_hold(bounds: Bounds, values: pa.Array) -> Flags:
    """Whether one of the values lies within each group's bounds."""
    types, column_type = pa.types, bounds.least.type
    if types.is_integer(column_type) and types.is_integer(values.type):
        common = column_type
    elif all(types.is_string(t) or types.is_large_string(t) for t in (column_type, values.type)):
        common = pa.large_binary()  # A shortened bound need not be text.
    else:
        return np.ones(len(bounds.least), np.bool_)
    is_known = (pc.and_(bounds.least.is_valid(), bounds.greatest.is_valid())).to_numpy(False)
    wanted, least, greatest = (
        array.cast(common).to_numpy(zero_copy_only=False)
        for array in (values.drop_null(), *(end.filter(is_known) for end in bounds[:2]))
    )
    wanted = np.sort(wanted)
    overlaps = np.ones(len(is_known), np.bool_)
    overlaps[is_known] = wanted.searchsorted(least) < wanted.searchsorted(greatest, "right")
    return overlaps & bounds.has_values | bounds.has_nulls & bool(values.null_count)

"""SQL's operators: which types each takes, what it gives, and what computes it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions import exact
from spill.expressions.exact import MIRRORED, is_exact, scale_of
from spill.expressions.sql import dates, numbers, strings
from spill.expressions.sql.casts import cast, folded
from spill.expressions.sql.types import (
    BIGINT,
    BLOB,
    DATE,
    DOUBLE,
    DURATION,
    FLOAT,
    HUGEINT,
    INTEGER,
    INTERVAL,
    NULL,
    TEXT,
    UnfitError,
    common_type,
    decimal_type,
    is_instant,
    is_integer,
    is_number,
    is_span,
    is_text_literal,
    name_of,
    whole_digits,
)
from spill.expressions.tree import (
    BOOLEAN,
    Call,
    Case,
    Column,
    Expression,
    Literal,
    Shared,
    Values,
    junction,
    list_literal,
    negation,
)
from spill_rowformat.parts import is_list

COMPARISONS = {
    "=": "equal",
    "==": "equal",
    "<>": "not_equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
ARITHMETIC = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "//": "quotient",
    "%": "remainder",
}
BITWISE = {
    "&": pc.bit_wise_and,
    "|": pc.bit_wise_or,
    "<<": numbers.shifted_left,
    ">>": numbers.shifted_right,
}
TRUE, FALSE, UNKNOWN = (Literal(BOOLEAN, pa.scalar(each, BOOLEAN)) for each in (True, False, None))


def shared(operand: Expression) -> Expression:
    return operand if isinstance(operand, Column | Literal) else Shared(operand.type, operand)


def is_null(operand: Expression) -> Expression:
    return folded(Call(BOOLEAN, "is_null", pc.is_null, [operand], takes_any_width=True))


def is_true(condition: Expression) -> Expression:
    return folded(Call(BOOLEAN, "is_true", lambda each: each.fill_null(False), [condition]))


def unified(operands: Sequence[Expression]) -> list[Expression]:
    common = common_type(operands)
    return [cast(each, DURATION if common == INTERVAL else common) for each in operands]


def comparable(operands: Sequence[Expression]) -> list[Expression]:
    """Exact numbers, and times of one kind, are compared by value, and so need no cast."""
    common = common_type(operands)
    if pa.types.is_nested(common):
        raise UnfitError(f"values of the type {common} cannot be compared")
    common = DURATION if common == INTERVAL else BOOLEAN if common == NULL else common

    def is_ready(own: pa.DataType) -> bool:
        has_same_clock = bool(getattr(own, "tz", None)) == bool(getattr(common, "tz", None))
        is_time = pa.types.is_temporal(own) and own != INTERVAL
        return (is_exact(own) and is_exact(common)) or (is_time and has_same_clock)

    return [each if is_ready(each.type) else cast(each, common) for each in operands]


def comparison(function: str, left: Expression, right: Expression) -> Expression:
    """Of `comparable` operands. NaN equals itself, and is above all else."""
    if isinstance(left, Literal) and not isinstance(right, Literal):
        return comparison(MIRRORED[function], right, left)
    if isinstance(right, Literal) and not right.value.is_valid:
        return UNKNOWN
    if pa.types.is_floating(left.type):
        if not isinstance(right, Literal) or pc.is_nan(right.value).as_py():
            compute = functools.partial(_compare_floats, function)
            return folded(Call(BOOLEAN, f"{function} with NaN", compute, [left, right]))
        if function.startswith("greater"):
            opposite = "less" if function == "greater_equal" else "less_equal"
            return folded(negation(comparison(opposite, left, right)))
    compute = functools.partial(exact.compare, function)
    return folded(Call(BOOLEAN, function, compute, [left, right], takes_any_width=True))


def _compare_floats(function: str, left: pa.Array, right: pa.Array) -> pa.Array:
    nans = [pc.is_nan(each) for each in (left, right)]
    with_nan, without = (pc.call_function(function, pair) for pair in (nans, [left, right]))
    return pc.if_else(pc.or_(*nans), with_nan, without)


def is_distinct(left: Expression, right: Expression) -> Expression:
    left, right = map(shared, comparable([left, right]))
    one_is_null = comparison("not_equal", is_null(left), is_null(right))
    return junction(False, [is_true(comparison("not_equal", left, right)), one_is_null])


def between(operands: Sequence[Expression]) -> Expression:
    value, low, high = comparable(operands)
    value = shared(value)
    return junction(
        True, [comparison("greater_equal", value, low), comparison("less_equal", value, high)]
    )


def membership(operands: Sequence[Expression]) -> Expression:
    """Literals are looked up in a set, for each of their types."""
    value, *options = comparable(operands)
    value, terms, sets = shared(value), [], dict[pa.DataType, list[pa.Scalar]]()
    for option in options:
        if isinstance(option, Literal) and option.value.is_valid:
            sets.setdefault(option.value.type, []).append(option.value)
        else:
            terms.append(comparison("equal", value, option))
    for data_type, scalars in sets.items():
        arguments = [value, list_literal(pa.array(scalars, data_type))]
        terms.append(Call(BOOLEAN, "is_in", _is_in, arguments, takes_any_width=True))
    return junction(False, terms)


def _is_in(values: Values, options: pa.Scalar) -> Values:
    if isinstance(values, pa.Scalar):
        return _is_in(pa.repeat(values, 1), options)[0]
    return exact.is_in(values, options.values)


def case(conditions: Sequence[Expression], values: Sequence[Expression]) -> Expression:
    """The last value is for the rows that meet no condition."""
    otherwise, *own = unified([values[-1], *values[:-1]])
    return Case(otherwise.type, list(zip(conditions, own, strict=True)), otherwise)


def coalesce(operands: Sequence[Expression]) -> Expression:
    *values, last = map(shared, unified(operands))
    return Case(last.type, [(negation(is_null(each)), each) for each in values], last)


def extreme(function: str, operands: Sequence[Expression]) -> Expression:
    """The least or the greatest of those that are not null."""

    def compute(best: pa.Array, *others: pa.Array) -> pa.Array:
        for other in others:
            test = _compare_floats if pa.types.is_floating(best.type) else exact.compare
            best = pc.coalesce(pc.if_else(test(function, other, best), other, best), best, other)
        return best

    operands = comparable(unified(operands))
    return Call(operands[0].type, "extreme", compute, operands)


def concatenation(left: Expression, right: Expression) -> Expression:
    if is_list(left.type) or is_list(right.type):
        raise UnfitError("|| joins text or bytes, and not lists")
    target = BLOB if BLOB in (left.type, right.type) else TEXT
    return Call(target, "||", strings.joined, [cast(left, target), cast(right, target)])


def negative(operand: Expression) -> Expression:
    if pa.types.is_floating(operand.type):
        return Call(operand.type, "negate", pc.negate, [operand])
    if not is_exact(operand.type) and operand.type != NULL:
        raise UnfitError(f"{name_of(operand.type)} has no sign")
    result = INTEGER if operand.type == NULL else operand.type
    return _exact_call("subtract", result, Literal(INTEGER, pa.scalar(0)), cast(operand, result))


def bitwise(symbol: str, left: Expression, right: Expression) -> Expression:
    if not pa.types.is_integer(common := _operand_type(left, right)):
        raise UnfitError(f"{symbol} takes integers of up to 64 bits")

    operands = [cast(left, common), cast(right, common)]
    return Call(common, symbol, BITWISE[symbol], operands, is_partial=symbol == "<<")


def arithmetic(function: str, left: Expression, right: Expression) -> Expression:
    if pa.types.is_temporal(left.type) or pa.types.is_temporal(right.type):
        return _time_arithmetic(function, left, right)
    common = _operand_type(left, right)
    if function == "divide" or (function == "quotient" and not is_integer(common)):
        common = FLOAT if common == FLOAT else DOUBLE
    if pa.types.is_floating(common):
        compute = {"remainder": _float_remainder, "quotient": pc.divide_checked}.get(function)
        operands = [cast(left, common), cast(right, common)]
        is_partial = function == "quotient"
        return Call(common, function, compute or getattr(pc, function), operands, is_partial)
    left, right = (each if is_exact(each.type) else cast(each, common) for each in (left, right))
    digits, scales = zip(
        *((whole_digits(e.type), scale_of(e.type)) for e in (left, right)), strict=True
    )
    if not is_integer(common) and function == "multiply":
        common = decimal_type(sum(digits), sum(scales))
    elif not is_integer(common):
        common = decimal_type(max(digits) + (function != "remainder"), max(scales))
    return _exact_call(function, common, left, right)


def _operand_type(left: Expression, right: Expression) -> pa.DataType:
    if (common := common_type([left, right])) == NULL:
        return INTEGER
    if not is_number(common) or BOOLEAN in (left.type, right.type):
        raise UnfitError(f"{name_of(left.type)} and {name_of(right.type)} are not both numbers")
    is_new_integer = is_integer(common) and common not in (left.type, right.type, HUGEINT)
    return BIGINT if is_new_integer else common


def _exact_call(function: str, result: pa.DataType, left: Expression, right: Expression) -> Call:
    compute = (
        exact.quotient if function == "quotient" else functools.partial(exact.calculate, function)
    )
    return Call(result, function, compute, [left, right], is_partial=True, takes_any_width=True)


def _float_remainder(left: pa.Array, right: pa.Array) -> pa.Array:
    with np.errstate(invalid="ignore"):
        return numbers.from_numpy(
            np.fmod(numbers.to_numpy(left), numbers.to_numpy(right)), left, right
        )


def _time_arithmetic(function: str, left: Expression, right: Expression) -> Expression:
    types, is_sum = pa.types, function == "add"
    if is_sum and is_instant(right.type) and not is_instant(left.type):
        left, right = right, left
    if not is_sum and is_instant(left.type) and is_text_literal(right):
        right = cast(right, left.type)
    unit = "ns" if "ns" in (getattr(each.type, "unit", "") for each in (left, right)) else "us"
    instant, span = pa.timestamp(unit, getattr(left.type, "tz", None)), pa.duration(unit)

    def call(result: pa.DataType, compute: Callable[..., Values], *operands: Expression) -> Call:
        return Call(result, f"{function} times", compute, operands, is_partial=True)

    if function not in ("add", "subtract"):
        pass
    elif is_instant(left.type) and isinstance(right, Literal) and right.type == INTERVAL:
        interval, sign = right.value.as_py(), 1 if is_sum else -1
        return call(instant, lambda values: dates.shifted(values, interval, sign), left)
    elif left.type == DATE and is_integer(right.type):
        return call(DATE, functools.partial(dates.days_later, function), left, right)
    elif left.type == right.type == DATE and not is_sum:
        return call(
            BIGINT, lambda *both: exact.calculate(function, *map(exact.counts, both)), left, right
        )
    elif is_instant(left.type) and types.is_duration(right.type):
        return call(instant, functools.partial(dates.combined, function, instant), left, right)
    elif is_instant(left.type) and is_instant(right.type) and not is_sum:
        micros = pa.timestamp("us", common_type([left, right]).tz)
        difference = functools.partial(dates.combined, function, DURATION)
        return call(DURATION, difference, cast(left, micros), cast(right, micros))
    elif is_span(left.type) and is_span(right.type):
        return call(
            span, functools.partial(dates.combined, function, span), *unified([left, right])
        )
    raise UnfitError(f"cannot {function} {name_of(left.type)} and {name_of(right.type)}")

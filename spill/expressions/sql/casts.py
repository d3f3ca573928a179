"""CAST and TRY_CAST, and the casts that other expressions need."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions.exact import is_exact, scale_of
from spill.expressions.sql import dates, lists, numbers, uuids
from spill.expressions.sql.types import (
    BLOB,
    DOUBLE,
    INTERVAL,
    NULL,
    TEXT,
    TIME,
    UUID,
    UnfitError,
    is_instant,
    is_number,
    is_span,
    name_of,
    range_of,
    sql_type,
)
from spill.expressions.tree import BOOLEAN, Call, Expression, Literal, Scope, conformed
from spill.text import shortened
from spill_rowformat.parts import is_list

# It gives null for a value that it cannot convert.
_Conversion: TypeAlias = Callable[[pa.Array, pa.DataType], pa.Array]
_ESCAPED_BYTES = r"^([^\\]|\\x[0-9a-fA-F]{2})*$"
_TRUTHS = pa.array(["false", "true", "f", "t", "no", "yes", "n", "y", "0", "1"], TEXT)


def folded(expression: Expression) -> Expression:
    """A literal, if it reads no column."""
    if expression.columns or isinstance(expression, Literal):
        return expression
    value = expression.evaluate(Scope(1, lambda _: None))
    return Literal(expression.type, value[0] if isinstance(value, pa.Array) else value)


def cast(operand: Expression, target: pa.DataType, *, gives_nulls: bool = False) -> Expression:
    source = operand.type
    if source == NULL:
        return Literal(target, pa.scalar(None, target))
    if isinstance(operand, Literal) and (source == target or is_span(target)):
        return _literal_as(operand, target)
    if source == target:
        return operand
    compute = _converter(source, target, gives_nulls)
    is_total = gives_nulls or _always_fits(source, target)
    # The bounds of a column then stay bounds.
    keeps_order = (
        _always_fits(source, target)
        and not pa.types.is_decimal(source)
        and target not in (TEXT, BOOLEAN)
    )
    name = "monotonic cast" if keeps_order else "cast"
    return folded(Call(target, name, compute, [operand], is_partial=not is_total))


def _literal_as(literal: Literal, target: pa.DataType) -> Literal:
    value = literal.value
    if not value.is_valid:
        return Literal(target, pa.scalar(None, target))
    if literal.type == TEXT != target:
        value = dates.parse_interval(value.as_py())
    if value.type == INTERVAL != target:
        value = dates.interval_to_duration(value.as_py())
    if is_span(target) and not is_span(value.type):
        raise UnfitError(f"{name_of(literal.type)} cannot be cast to an interval")
    return Literal(target, value)


def _always_fits(source: pa.DataType, target: pa.DataType) -> bool:
    if is_exact(source) and is_exact(target):
        (low, high), (least, greatest) = range_of(source), range_of(target)
        return least <= low and high <= greatest and scale_of(source) <= scale_of(target)
    if is_instant(source) and is_instant(target):
        return pa.types.is_date(target) and not source.tz
    if source == UUID:
        return True
    widens = target == DOUBLE or (is_exact(source) and pa.types.is_floating(target))
    return is_number(source) and (widens or target in (TEXT, BOOLEAN))


def _converter(
    source: pa.DataType, target: pa.DataType, gives_nulls: bool
) -> Callable[[pa.Array], pa.Array]:
    if is_list(source) and is_list(target):
        own = sql_type(source.value_type)
        each = _converter(own, target.value_type, gives_nulls)
        return functools.partial(lists.mapped, lambda items: each(conformed(items, own)))
    convert = _conversion(source, target)

    def compute(values: pa.Array) -> pa.Array:
        result = convert(values, target)
        if not gives_nulls and result.null_count > values.null_count:
            value = values.filter(pc.and_(result.is_null(), values.is_valid()))[0]
            shown = value.cast(TEXT) if pa.types.is_temporal(source) else value
            raise pa.ArrowInvalid(f"{shortened(str(shown), 60)!r} is not a {name_of(target)}")
        return result

    return compute


def _conversion(source: pa.DataType, target: pa.DataType) -> _Conversion:
    is_float = pa.types.is_floating
    if source in (target, NULL) or (is_span(source) and pa.types.is_duration(target)):
        return conformed
    if (source, target) == (UUID, BLOB):
        return conformed
    if source == TEXT and (parse := _parser(target)):
        return parse
    if target == TEXT and (write := _writer(source)):
        return lambda values, _: write(values)
    if source == BOOLEAN and is_number(target):
        return lambda values, _: _conversion(pa.int8(), target)(values.cast(pa.int8()), target)
    if is_number(source) and target == BOOLEAN:
        return lambda values, _: pc.not_equal(pc.sign(values), 0)
    if is_exact(source) and is_number(target):
        return numbers.exact_to_float if is_float(target) else numbers.exact_to_exact
    if is_float(source) and is_number(target):
        return numbers.float_to_float if is_float(target) else numbers.float_to_exact
    if is_instant(source) and is_instant(target):
        return dates.instant_to_instant
    if pa.types.is_timestamp(source) and target == TIME:
        return lambda values, _: dates.time_of_day(values)
    if source == TIME and pa.types.is_time(target):
        return conformed
    raise UnfitError(f"a cast from {name_of(source)} to {name_of(target)} is not supported")


def _parser(target: pa.DataType) -> _Conversion | None:
    if is_number(target):
        return numbers.text_to_exact if is_exact(target) else numbers.text_to_float
    if is_instant(target):
        return dates.text_to_instant
    if pa.types.is_time(target):
        return dates.text_to_time
    if target == BOOLEAN:
        return _text_to_boolean
    if target == UUID:
        return lambda text, _: uuids.from_text(text)
    return _text_to_blob if target == BLOB else None


def _text_to_boolean(text: pa.Array, target: pa.DataType) -> pa.Array:
    """`ascii_lower` gives garbage for an array whose first offset is not 0."""
    return pc.bit_wise_and(pc.index_in(pc.utf8_lower(text), _TRUTHS), 1).cast(target)


def _text_to_blob(text: pa.Array, target: pa.DataType) -> pa.Array:
    """`\\xAA` is a byte. Few values have one, and those are nearly always literals."""
    if not pc.match_substring(text, "\\").true_count:
        return text.cast(target)
    distinct = pc.unique(numbers.only(text, pc.match_substring_regex(text, _ESCAPED_BYTES)))
    decoded = [each and each.encode().decode("unicode_escape") for each in distinct.to_pylist()]
    blobs = pa.array([each and each.encode("latin-1") for each in decoded], target)
    return blobs.take(pc.index_in(text, distinct))


def _writer(source: pa.DataType) -> Callable[[pa.Array], pa.Array] | None:
    if pa.types.is_integer(source) or source == BOOLEAN:
        return lambda values: values.cast(TEXT)
    if is_number(source):
        return numbers.decimal_to_text if is_exact(source) else numbers.float_to_text
    if source == UUID:
        return uuids.to_text
    is_local = is_instant(source) and not getattr(source, "tz", None)
    return dates.to_text if is_local or pa.types.is_time(source) else None

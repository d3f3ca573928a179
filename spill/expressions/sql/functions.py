"""The table of SQL's functions, and the choice among the overloads of one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from spill.expressions import exact
from spill.expressions.exact import is_exact
from spill.expressions.sql import dates, lists, numbers, strings
from spill.expressions.sql.casts import cast
from spill.expressions.sql.types import (
    BIGINT,
    BLOB,
    DOUBLE,
    FLOAT,
    NULL,
    TEXT,
    TIMESTAMP,
    UUID,
    UnfitError,
    decimal_type,
    is_instant,
    is_integer,
    is_number,
    is_text_literal,
    name_of,
    sql_type,
    whole_digits,
)
from spill.expressions.tree import BOOLEAN, Call, Expression, Literal
from spill_rowformat.parts import is_list

# A type to cast to; a test of the type, which is kept; or `str` or `int`, for a literal's value.
_Parameter: TypeAlias = pa.DataType | Callable[[pa.DataType], bool] | type
# A type, or a function of the first operand's type and the literals.
_Result: TypeAlias = pa.DataType | Callable[..., pa.DataType]


class _Overload(NamedTuple):
    names: str
    parameters: Sequence[_Parameter]
    result: _Result
    compute: Callable[..., pa.Array]
    optional: int = 0
    """How many of the last parameters may be left out."""
    is_partial: bool = False


def _same(own: pa.DataType, *literals: object) -> pa.DataType:
    return own


def _item(own: pa.DataType) -> pa.DataType:
    return sql_type(own.value_type)


def _rounded_type(own: pa.DataType, digits: int = 0) -> pa.DataType:
    if is_integer(own) or digits >= own.scale:
        return own
    return decimal_type(whole_digits(own) + 1, max(digits, 0))


def _instant_type(own: pa.DataType, *literals: object) -> pa.DataType:
    return own if pa.types.is_timestamp(own) else TIMESTAMP


def _is_decimal(own: pa.DataType) -> bool:
    return is_exact(own) and not is_integer(own)


def _is_text_list(own: pa.DataType) -> bool:
    return is_list(own) and _item(own) == TEXT


def _exact_abs(values: pa.Array) -> pa.Array:
    is_negative = exact.compare("less", values, pa.scalar(0))
    return exact.calculate("multiply", values, pc.if_else(is_negative, -1, 1))


def _exact_rounding(mode: str) -> Callable[..., pa.Array]:
    return lambda values, digits=0: numbers.rounded(values, max(digits, -39), mode)


def _trimming(trim: Callable[..., pa.Array]) -> Callable[..., pa.Array]:
    return lambda text, characters=strings.SPACES: trim(text, characters)


_is_float, _F = pa.types.is_floating, _Overload
_TABLE = [
    # Numbers
    _F("abs", [is_exact], _same, _exact_abs, is_partial=True),
    _F("abs", [_is_float], _same, pc.abs),
    _F("sign", [is_number], pa.int8(), lambda values: pc.sign(values).cast(pa.int8(), safe=False)),
    _F("round", [is_exact, int], _rounded_type, _exact_rounding("half_towards_infinity"), 1, True),
    _F("round", [_is_float, int], _same, numbers.rounded_floats, 1),
    _F("trunc", [is_exact], _rounded_type, _exact_rounding("towards_zero")),
    _F("trunc", [_is_float], _same, pc.trunc),
    _F("floor", [_is_decimal], _rounded_type, _exact_rounding("down")),
    _F("ceil ceiling", [_is_decimal], _rounded_type, _exact_rounding("up")),
    *(
        _F(name, [each], each, rounding)
        for name, rounding in [("floor", pc.floor), ("ceil ceiling", pc.ceil)]
        for each in (FLOAT, DOUBLE)
    ),
    _F("sqrt", [DOUBLE], DOUBLE, pc.sqrt),
    _F("exp", [DOUBLE], DOUBLE, pc.exp),
    _F("ln", [DOUBLE], DOUBLE, pc.ln),
    _F("log log10", [DOUBLE], DOUBLE, pc.log10),
    _F("log2", [DOUBLE], DOUBLE, pc.log2),
    _F("pow power", [DOUBLE, DOUBLE], DOUBLE, pc.power),
    _F("isnan is_nan", [DOUBLE], BOOLEAN, pc.is_nan),
    _F("isinf", [DOUBLE], BOOLEAN, pc.is_inf),
    _F("isfinite", [DOUBLE], BOOLEAN, pc.is_finite),
    # Strings
    _F("length len char_length", [TEXT], BIGINT, pc.utf8_length),
    _F("strlen", [TEXT], BIGINT, pc.binary_length),
    _F("octet_length", [BLOB], BIGINT, pc.binary_length),
    _F("lower lcase", [TEXT], TEXT, pc.utf8_lower),
    _F("upper ucase", [TEXT], TEXT, pc.utf8_upper),
    _F("trim", [TEXT, str], TEXT, _trimming(pc.utf8_trim), 1),
    _F("ltrim", [TEXT, str], TEXT, _trimming(pc.utf8_ltrim), 1),
    _F("rtrim", [TEXT, str], TEXT, _trimming(pc.utf8_rtrim), 1),
    _F("like", [TEXT, str, str], BOOLEAN, strings.like, 1),
    _F("like", [BLOB, str, str], BOOLEAN, strings.like, 1),
    _F("ilike", [TEXT, str, str], BOOLEAN, strings.ilike, 1),
    _F("contains", [TEXT, str], BOOLEAN, pc.match_substring),
    _F("starts_with prefix", [TEXT, str], BOOLEAN, pc.starts_with),
    _F("ends_with suffix", [TEXT, str], BOOLEAN, pc.ends_with),
    _F("strpos instr", [TEXT, str], BIGINT, strings.position),
    _F("substring substr", [TEXT, int, int], TEXT, strings.substring, 1),
    _F("array_extract", [TEXT, int], TEXT, lambda text, at: strings.substring(text, at, 1)),
    _F("array_slice", [TEXT, int, int], TEXT, strings.sliced),
    _F("left", [TEXT, int], TEXT, strings.left),
    _F("right", [TEXT, int], TEXT, strings.right),
    _F("replace", [TEXT, str, str], TEXT, strings.replace),
    _F("repeat", [TEXT, int], TEXT, strings.repeat),
    _F("lpad", [TEXT, int, str], TEXT, partial(strings.padded, "l")),
    _F("rpad", [TEXT, int, str], TEXT, partial(strings.padded, "r")),
    _F("string_split str_split split", [TEXT, str], pa.list_(TEXT), strings.split),
    _F("split_part", [TEXT, str, int], TEXT, strings.split_part),
    _F("regexp_matches", [TEXT, str, str], BOOLEAN, strings.matches, 1),
    _F("regexp_full_match", [TEXT, str, str], BOOLEAN, strings.matches_fully, 1),
    _F("regexp_replace", [TEXT, str, str, str], TEXT, strings.replace_matches, 1),
    _F("regexp_extract", [TEXT, str, int], TEXT, strings.extract, 1),
    # Dates
    *(_F(name, [is_instant], BIGINT, partial(dates.part, name), 0, True) for name in dates.PARTS),
    _F("date_part datepart", [str, is_instant], BIGINT, dates.part, 0, True),
    _F("date_trunc datetrunc", [str, is_instant], _instant_type, dates.truncated, 0, True),
    _F(
        "date_diff datediff",
        [str, is_instant, is_instant],
        BIGINT,
        dates.boundaries_between,
        0,
        True,
    ),
    _F("epoch", [is_instant], DOUBLE, dates.epoch_seconds),
    _F("epoch_ms", [BIGINT], TIMESTAMP, dates.from_epoch("ms"), 0, True),
    _F("epoch_ms", [is_instant], BIGINT, dates.epoch_milliseconds, 0, True),
    _F("strftime", [is_instant, str], TEXT, dates.formatted, 0, True),
    _F("strptime", [TEXT, str], TIMESTAMP, dates.parsed, 0, True),
    # Lists
    _F("length len array_length", [is_list], BIGINT, pc.list_value_length),
    _F(
        "length cardinality",
        [pa.types.is_map],
        BIGINT,
        lambda maps: pc.list_value_length(lists.entries(maps)),
    ),
    _F("list_extract list_element array_extract", [is_list, BIGINT], _item, lists.element),
    _F(
        "list_slice array_slice",
        [is_list, BIGINT, BIGINT],
        lambda own: pa.list_(own.value_type),
        lists.sliced,
    ),
    _F("array_to_string", [_is_text_list, str], TEXT, lists.to_string),
]
FUNCTIONS: dict[str, list[_Overload]] = {}
for _overload in _TABLE:
    for _name in _overload.names.split():
        FUNCTIONS.setdefault(_name, []).append(_overload)


def call(name: str, operands: Sequence[Expression]) -> Expression:
    if name not in FUNCTIONS:
        raise UnfitError(f"there is no function {name}")
    for overload in FUNCTIONS[name]:
        has_count = 0 <= len(overload.parameters) - len(operands) <= overload.optional
        if has_count and all(map(_takes, overload.parameters, operands)):
            return _bound(overload, operands)
    given = ", ".join(name_of(each.type) for each in operands)
    lacks_a_literal = any(
        parameter in (str, int) and not isinstance(operand, Literal)
        for overload in FUNCTIONS[name]
        for parameter, operand in zip(overload.parameters, operands, strict=False)
    )
    hint = "; its patterns, counts and units must be literals" * lacks_a_literal
    raise UnfitError(f"{name} does not take ({given}){hint}")


def _takes(parameter: _Parameter, operand: Expression) -> bool:
    own = operand.type
    if parameter in (str, int):
        is_right = own == TEXT if parameter is str else pa.types.is_integer(own)
        return isinstance(operand, Literal) and (is_right or own == NULL)
    if not isinstance(parameter, pa.DataType):
        return own == NULL or parameter(own)
    widens = is_number(own) if parameter == DOUBLE else parameter == BIGINT and is_integer(own)
    widens = widens or (own, parameter) == (UUID, BLOB)
    return own in (parameter, NULL) or widens or (is_text_literal(operand) and parameter != FLOAT)


def _bound(overload: _Overload, operands: Sequence[Expression]) -> Expression:
    arguments: list[Expression] = []
    literals: dict[int, Any] = {}
    for place, (parameter, operand) in enumerate(zip(overload.parameters, operands, strict=False)):
        if parameter in (str, int) and isinstance(operand, Literal):
            literals[place] = operand.value.as_py()
        else:
            arguments.append(
                cast(operand, parameter) if isinstance(parameter, pa.DataType) else operand
            )
    result = overload.result
    if None in literals.values() or any(each.type == NULL for each in arguments):
        result = result if isinstance(result, pa.DataType) else NULL
        return Literal(result, pa.scalar(None, result))
    if not isinstance(result, pa.DataType):
        result = result(arguments[0].type, *literals.values())

    def compute(*arrays: pa.Array) -> pa.Array:
        rest = iter(arrays)
        return overload.compute(
            *(literals[at] if at in literals else next(rest) for at in range(len(operands)))
        )

    compute(*(pa.nulls(1, each.type) for each in arguments))  # A bad pattern or unit shows now.
    name = "is_nan" if overload.compute is pc.is_nan else overload.names
    return Call(result, name, compute, arguments, overload.is_partial)

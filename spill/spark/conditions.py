"""The simple parts of Spark's filters, for spill's scan. Spark still applies the whole filter, so
a part may be left out, but must never drop a row that Spark would keep."""

import contextlib
import decimal
import json
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from spill.spark.jvm import Proxy, items
from spill.spark.types import arrow_type
from spill_rowformat.plain import converter_of

_SIGNS = {
    "EqualTo": "=",
    "LessThan": "<",
    "LessThanOrEqual": "<=",
    "GreaterThan": ">",
    "GreaterThanOrEqual": ">=",
}
_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NULL_TESTS = {"IsNull": "IS NULL", "IsNotNull": "IS NOT NULL"}
_COMPARE = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_INTEGERS = "byte", "short", "integer", "long"
_EXACT_WIDENINGS = _INTEGERS, ("float", "double")


class Condition(NamedTuple):
    column: int
    """Its id in Spark's plan."""
    test: str
    values: tuple[pa.Scalar, ...] = ()

    def __str__(self) -> str:
        values = ", ".join(repr(str(v)) if v.type == pa.string() else str(v) for v in self.values)
        return f"IN ({values})" if self.test == "IN" else f"{self.test} {values}".strip()

    def on(self, field: pa.Field) -> pc.Expression | None:
        """For that column as spill reads it, unless the values do not fit its type."""
        column, stored = pc.field(field.name), converter_of(field).plain_type
        if not self.values:
            return column.is_null() if self.test == "IS NULL" else column.is_valid()
        if pa.types.is_floating(stored):
            (value, *others) = self.values
            if others or math.isnan(value.as_py()) or pa.types.is_float16(stored):
                return None
            compared = _COMPARE.get(self.test, operator.eq)(column, value)
            return compared | column.is_nan() if ">" in self.test else compared  # As Spark has it.
        with contextlib.suppress(pa.ArrowException):
            values = pa.array(self.values).cast(stored)
            return (
                _COMPARE[self.test](column, values[0]) if self.test != "IN" else column.isin(values)
            )
        return None


def conditions_in(expression: Proxy) -> Iterator[Condition]:
    """Those that every row meets for which the expression is true."""
    kind, parts = expression.nodeName(), items(expression.children())
    if kind == "And":
        yield from (condition for part in parts for condition in conditions_in(part))
    elif kind == "Between":
        yield from _compared(expression.input(), ">=", expression.lower())
        yield from _compared(expression.input(), "<=", expression.upper())
    elif kind in _SIGNS:
        yield from _compared(parts[0], _SIGNS[kind], parts[1])
        yield from _compared(parts[1], _MIRRORED[_SIGNS[kind]], parts[0])
    elif kind == "In" and parts[1:]:
        yield from _compared(parts[0], "IN", *parts[1:])
    elif kind in _NULL_TESTS:
        yield from _compared(parts[0], _NULL_TESTS[kind])
    elif kind == "AttributeReference":
        yield Condition(expression.exprId().id(), "=", (pa.scalar(True),))


def _compared(column: Proxy, test: str, *constants: Proxy) -> Iterator[Condition]:
    types = {each.dataType().json() for each in (column, *constants)}
    if len(types) > 1 and not types <= {f'"{name}"' for name in _INTEGERS}:
        return  # Those of BETWEEN are yet to be converted, by rules that are Spark's own.
    if column.nodeName() == "Cast":
        before, after = (each.dataType().typeName() for each in (column.child(), column))
        is_exact = (after in kin[kin.index(before) :] for kin in _EXACT_WIDENINGS if before in kin)
        column = column.child() if any(is_exact) else column
    if column.nodeName() == "AttributeReference":
        values = [value for value in map(_constant, constants) if value is not None]
        if len(values) == len(constants):
            yield Condition(column.exprId().id(), test, tuple(values))


def _constant(expression: Proxy) -> pa.Scalar | None:
    """A literal, or a cast of one. A string that is compared by a collation has no Arrow type."""
    literal = expression.child() if expression.nodeName() == "Cast" else expression
    if literal.nodeName() != "Literal":
        return None
    try:
        data_type = arrow_type(json.loads(expression.dataType().json()))
    except KeyError:
        return None
    if pa.types.is_nested(data_type) or (value := expression.eval(None)) is None:
        return None
    if pa.types.is_string(data_type):
        value = value.toString()
    elif pa.types.is_decimal(data_type):
        value = decimal.Decimal(value.toString())
    return pa.scalar(value, data_type)

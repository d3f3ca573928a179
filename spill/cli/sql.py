"""The SQL of `--where`, parsed by sqlglot and turned into a pyarrow expression."""

import functools
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from sqlglot import exp

from spill.errors import PlanError
from spill.plan.node import column_index
from spill_rowformat.plain import plain_schema

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    exp.And: operator.and_,
    exp.Or: operator.or_,
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: lambda left, right: pc.divide(
        *(each.cast(pa.float64(), safe=False) for each in (left, right))
    ),
    exp.Mod: lambda left, right: left - left / right * right,
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    exp.Paren: lambda inner: inner,
    exp.Not: operator.invert,
    exp.Neg: pc.negate_checked,
    exp.Abs: pc.abs_checked,
    exp.Lower: pc.utf8_lower,
    exp.Upper: pc.utf8_upper,
    exp.IsNan: pc.is_nan,
}


def parse_condition(text: str, schema: pa.Schema) -> pc.Expression:
    try:
        tree = sqlglot.parse_one(text, into=exp.Condition)
        return _Translator(plain_schema(schema).plain).translate(tree)
    except sqlglot.errors.SqlglotError:
        raise PlanError(f"--where {text!r} is not a SQL condition") from None
    except pa.ArrowException as error:
        raise PlanError(f"--where {text!r} does not fit the columns: {error}") from None


class _Translator:
    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def translate(self, node: Any) -> pc.Expression:
        kind, inner = type(node), node.this
        if kind in _COMPARISONS:
            return self._compare(_COMPARISONS[kind], inner, node.expression)
        if kind is exp.Mod and any(map(self._is_fractional, node.walk())):
            raise PlanError(f"% in --where takes only integers: {node.sql()}")
        if kind in _BINARY:
            return _BINARY[kind](self.translate(inner), self.translate(node.expression))
        if kind in _UNARY:
            return _UNARY[kind](self.translate(inner))
        result = self._translate_other(node)
        return ~result if node.args.get("negate") else result

    def _translate_other(self, node: Any) -> pc.Expression:
        inner = node.this
        match node:
            case exp.Column():
                return pc.field(*self._path(node))
            case exp.Literal() | exp.Boolean() | exp.Null():
                value = node.to_py()
                return pc.scalar(float(value) if isinstance(value, Decimal) else value)
            case exp.Is(expression=exp.Null()):
                return self.translate(inner).is_null()
            case exp.Is(expression=exp.Boolean()):
                return pc.coalesce(self.translate(inner) == node.expression.this, pc.scalar(False))
            case exp.Between() if not node.args.get("symmetric"):
                low = self._compare(operator.ge, inner, node.args["low"])
                return low & self._compare(operator.le, inner, node.args["high"])
            case exp.In() if node.expressions:
                options = (self._compare(operator.eq, inner, each) for each in node.expressions)
                return functools.reduce(operator.or_, options)
            case exp.Like(expression=exp.Literal()) | exp.ILike(expression=exp.Literal()):
                ignore_case = isinstance(node, exp.ILike)
                return pc.match_like(
                    self.translate(inner), node.expression.name, ignore_case=ignore_case
                )
            case exp.Length():
                is_list = pa.types.is_nested(self._type_of(inner))
                return (pc.list_value_length if is_list else pc.utf8_length)(self.translate(inner))
            case exp.Coalesce():
                return pc.coalesce(*map(self.translate, [inner, *node.expressions]))
        raise PlanError(f"--where does not support {node.sql()}")

    def _compare(self, compare: Callable[[Any, Any], Any], left: Any, right: Any) -> pc.Expression:
        return compare(self._operand(left, right), self._operand(right, left))

    def _operand(self, node: Any, other: Any) -> pc.Expression:
        """A literal takes the type of the column beside it, as dates and decimals need."""
        wanted, types = self._type_of(other), pa.types
        if isinstance(node, exp.Cast) and node.this.is_string and types.is_temporal(wanted):
            node = node.this  # DATE '2026-01-31'
        if node.is_string and types.is_temporal(wanted):
            try:
                return pc.scalar(pa.scalar(node.name).cast(wanted))
            except pa.ArrowInvalid:
                if not getattr(wanted, "tz", None):
                    raise
                local = pa.scalar(node.name).cast(pa.timestamp(wanted.unit))
                return pc.scalar(pc.assume_timezone(local, wanted.tz))
        if node.is_number and types.is_decimal(wanted):
            return pc.scalar(Decimal(node.to_py()))
        if node.is_number and types.is_float32(wanted):  # Or 0.1 would equal no float32.
            return pc.scalar(pa.scalar(float(node.to_py()), wanted))
        return self.translate(node)

    def _path(self, column: exp.Column) -> list[str]:
        path = [part.name for part in column.parts]
        column_index(self._schema, path[0])
        return path

    def _type_of(self, node: Any) -> pa.DataType:
        """Of a column or a field of one; otherwise null."""
        if not isinstance(node, exp.Column):
            return pa.null()
        holder = pa.struct(self._schema)
        for name in self._path(node):
            if not pa.types.is_struct(holder) or holder.get_field_index(name) < 0:
                raise PlanError(f"there is no field {node.sql()}")
            holder = holder.field(name).type
        return holder

    def _is_fractional(self, node: Any) -> bool:
        own_type = self._type_of(node)
        is_fraction = isinstance(node, exp.Div) or (node.is_number and not node.is_int)
        return bool(is_fraction or pa.types.is_floating(own_type) or pa.types.is_decimal(own_type))

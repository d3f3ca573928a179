"""From syntax to typed expressions over a schema's columns."""

import functools
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import PlanError
from spill.expressions.sql import functions, lists, operators, strings, types
from spill.expressions.sql.casts import cast, folded
from spill.expressions.sql.hashing import stable_hash
from spill.expressions.sql.operators import FALSE, TRUE, comparable, comparison, shared
from spill.expressions.sql.syntax import Syntax, parse
from spill.expressions.sql.types import NULL, TEXT, UnfitError, sql_type
from spill.expressions.tree import (
    BOOLEAN,
    Call,
    Column,
    Expression,
    Literal,
    Scope,
    junction,
    negation,
)
from spill.text import no_such_column, shortened
from spill_rowformat.parts import is_list

_NULL = Literal(NULL, pa.scalar(None))


def bind_conjuncts(text: str, schema: pa.Schema) -> list[tuple[str, Expression]]:
    """The terms of a condition that must all hold, each with its text. Types must be plain."""
    whole, binder = parse(text), _Binder(text, schema)
    terms = whole.parts if whole.kind == "and" else [whole]
    return [(text[term.span or slice(None)], binder.bind(term, _condition)) for term in terms]


def bind_value(text: str, schema: pa.Schema) -> Expression:
    return _Binder(text, schema).bind(parse(text))


def _condition(operand: Expression) -> Expression:
    return cast(operand, BOOLEAN)


class _Binder:
    def __init__(self, text: str, schema: pa.Schema) -> None:
        self._text, self._schema = text, schema
        self._column = functools.cache(self._find_column)

    def bind(
        self, syntax: Syntax, finish: Callable[[Expression], Expression] = folded
    ) -> Expression:
        operands = [self.bind(part) for part in syntax.parts]
        try:
            return finish(self._bound(syntax, operands))
        except (UnfitError, pa.ArrowException, OverflowError) as error:
            part = shortened(self._text[syntax.span or slice(None)])
            raise PlanError(f"cannot evaluate {part!r}: {error}") from None

    def _bound(self, syntax: Syntax, operands: list[Expression]) -> Expression:
        match syntax.kind:
            case "name":
                return self._column(syntax.word)
            case "number":
                return types.number_literal(syntax.word)
            case "string":
                return Literal(TEXT, pa.scalar(syntax.word, TEXT), adapts=True)
            case "true" | "false" | "null":
                return {"true": TRUE, "false": FALSE, "null": _NULL}[syntax.kind]
            case "field":
                return _field(operands[0], syntax.word)
            case "cast" | "try_cast":
                target = types.type_named(syntax.word)
                return cast(operands[0], target, gives_nulls=syntax.kind == "try_cast")
            case "call":
                return _call(syntax.word, operands)
        return _operation(syntax.kind, operands)

    def _find_column(self, name: str) -> Column:
        position = _position(self._schema.names, name)
        return Column(sql_type(self._schema[position].type), position)


def _position(names: Sequence[str], name: str) -> int:
    """Letter case counts only between names that differ in nothing else."""
    found = [at for at, each in enumerate(names) if each == name]
    found = found or [at for at, each in enumerate(names) if each.lower() == name.lower()]
    if len(found) > 1:
        raise UnfitError(f"{len(found)} columns are named {name!r}")
    if not found:
        raise UnfitError(no_such_column(names, name))
    return found[0]


def _field(holder: Expression, name: str) -> Expression:
    if not pa.types.is_struct(holder.type):
        raise UnfitError(f"{types.name_of(holder.type)} has no fields")
    place = _position(holder.type.names, name)
    own = sql_type(holder.type[place].type)
    return Call(own, "field", lambda structs: pc.struct_field(structs, [place]), [holder])


def _map_value(holder: Expression, key: Literal) -> Expression:
    own = sql_type(holder.type.key_type)
    written = folded(cast(key, own) if key.adapts else key)
    if not isinstance(written, Literal) or written.type != own:
        raise UnfitError(f"the keys of the map are {types.name_of(own)}")
    wanted = written.value.cast(holder.type.key_type)
    look_up = functools.partial(pc.map_lookup, query_key=wanted, occurrence="first")
    return Call(sql_type(holder.type.item_type), "map value", look_up, [holder])


def _operation(kind: str, operands: list[Expression]) -> Expression:
    match kind, operands:
        case "and" | "or", _:
            return junction(kind == "and", list(map(_condition, operands)))
        case "not", [inner]:
            return negation(_condition(inner))
        case "isnull", [inner]:
            return operators.is_null(inner)
        case "istrue", [inner]:
            return operators.is_true(_condition(inner))
        case "isfalse", [inner]:
            return operators.is_true(negation(_condition(inner)))
        case "distinct", _:
            return operators.is_distinct(*operands)
        case "between", _:
            return operators.between(operands)
        case "in", _:
            return operators.membership(operands)
        case "case", _:
            return operators.case(
                list(map(_condition, operands[:-1:2])), [*operands[1::2], operands[-1]]
            )
        case "case of", [subject, *rest]:
            subject = shared(subject)
            tests = [_operation("=", [subject, each]) for each in rest[:-1:2]]
            return operators.case(tests, [*rest[1::2], rest[-1]])
        case "list", _:
            return _list(operands)
        case "negate", [inner]:
            return operators.negative(inner)
        case "positive", [inner] if types.is_number(inner.type):
            return cast(inner, inner.type)
        case "||", _:
            return operators.concatenation(*operands)
        case "^" | "**", _:
            return functions.call("pow", operands)
        case _, [_, _] if kind in operators.COMPARISONS:
            return comparison(operators.COMPARISONS[kind], *comparable(operands))
        case _, [left, right] if kind in operators.ARITHMETIC:
            return operators.arithmetic(operators.ARITHMETIC[kind], left, right)
        case _, [left, right] if kind in operators.BITWISE:
            return operators.bitwise(kind, left, right)
    raise UnfitError("it is not supported for this type")


def _call(name: str, operands: list[Expression]) -> Expression:
    """Functions whose operands must meet in one type. The others are in the table."""
    match name, operands:
        case "coalesce", [_, *_]:
            return operators.coalesce(operands)
        case "ifnull", [_, _]:
            return operators.coalesce(operands)
        case "if", [_, _, _]:
            return _operation("case", operands)
        case "nullif", [value, other]:
            value = shared(value)
            return _operation("case", [_operation("=", [value, other]), _NULL, value])
        case "least" | "greatest", [_, *_]:
            return operators.extreme("less" if name == "least" else "greater", operands)
        case "concat", [_, *_]:
            return Call(TEXT, name, strings.concat, [cast(each, TEXT) for each in operands])
        case "stable_hash", [_, *_]:
            return Call(pa.uint64(), name, stable_hash, operands)
        case "hash", _:
            raise UnfitError("DuckDB's hash is its own: use stable_hash")
        case "mod", [_, _]:
            return _operation("%", operands)
        case "list_value", _:
            return _list(operands)
        case "array_extract", [holder, Literal() as key] if pa.types.is_map(holder.type):
            return _map_value(holder, key)
        case "array_extract" | "struct_extract", [holder, Literal() as key] if key.type == TEXT:
            return _field(holder, key.value.as_py())
        case "contains" | "list_contains" | "array_contains" | "list_has", [holder, wanted] if (
            is_list(holder.type)
        ):
            return _contains(holder, wanted)
    return functions.call(name, operands)


def _list(items: list[Expression]) -> Expression:
    if not items:
        return Literal(pa.list_(NULL), pa.scalar([], pa.list_(NULL)))
    items = operators.unified(items)
    return Call(pa.list_(items[0].type), "list", lists.of, items)


def _contains(holder: Expression, wanted: Expression) -> Expression:
    item = Column(sql_type(holder.type.value_type), 0)
    wanted = comparable([item, wanted])[1]
    each = Column(wanted.type, 1)
    test = _operation("=", [item, each])

    def is_equal(items: pa.Array, others: pa.Array) -> pa.Array:
        arrays: dict[Expression, pa.Array] = {item: items, each: others}
        return test.evaluate_typed(Scope(len(items), arrays.get))

    return Call(
        BOOLEAN, "list_contains", functools.partial(lists.contains, is_equal), [holder, wanted]
    )

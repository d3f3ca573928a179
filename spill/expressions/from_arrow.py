"""A pyarrow expression as a leaf of our tree. pyarrow evaluates it, so it keeps its meaning.

pyarrow shows an expression's structure only in serialising it. That gives its columns, and an
outline in our own nodes to prune by. One that cannot be serialised is taken to read every column.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spill.errors import PlanError
from spill.expressions import exact
from spill.expressions.tree import (
    BOOLEAN,
    MAX_DEPTH,
    Call,
    Column,
    Expression,
    Literal,
    Scope,
    Values,
    junction,
    list_literal,
    negation,
)
from spill.flatbuffers import Table
from spill.text import no_such_column

_FOOTER_SCHEMA, _SCHEMA_METADATA, _KEY, _VALUE = 1, 2, 0, 1


@dataclass(frozen=True, eq=False)
class ArrowExpression(Expression):
    expression: pc.Expression
    inputs: Sequence[Column]
    names: Sequence[str]
    outline: Expression | None
    """True and false for the same rows, but that it is never evaluated, and may have gaps."""

    @property
    def children(self) -> Sequence[Expression]:
        return self.inputs

    @functools.cached_property
    def can_fail(self) -> bool:
        return self.outline is None or self.outline.can_fail

    def evaluate(self, scope: Scope) -> Values:
        columns = [each.evaluate(scope) for each in self.inputs] or [pa.nulls(scope.count)]
        return _evaluated(self.expression, pa.table(columns, list(self.names) or [""]))


class _Gap(Expression):
    can_fail = True


def from_arrow(expression: pc.Expression, schema: pa.Schema) -> ArrowExpression:
    """For a schema of plain types."""
    try:
        outliner = _Outliner(expression, schema)
        outline, positions = outliner.outline(), sorted(outliner.positions)
    except (pa.ArrowException, LookupError):  # It names a column by its position, or wrongly.
        outline, positions = None, list(range(len(schema)))
    inputs = [Column(schema[position].type, position) for position in positions]
    names = [schema[position].name for position in positions]
    try:
        result = _evaluated(expression, pa.table([pa.nulls(0, c.type) for c in inputs], names))
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        if missing := re.match(r"No match for FieldRef\.Name\((.*?)\) in ", reason):
            reason = no_such_column(schema.names, missing[1])
        raise PlanError(
            f"the expression {described(expression)} does not fit the columns: {reason}"
        ) from None
    return ArrowExpression(result.type, expression, inputs, names, outline)


def described(expression: pc.Expression) -> str:
    try:
        return str(expression)
    except UnicodeDecodeError as error:  # pyarrow cuts a long string in mid-character.
        return error.object.decode(errors="replace")


def _evaluated(expression: pc.Expression, table: pa.Table) -> pa.Array:
    from pyarrow import acero  # It takes time and memory, which other plans save.

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression], ["result"])),
    ]
    result = acero.Declaration.from_sequence(steps).to_table(use_threads=False)
    return result.column(0).combine_chunks()


class _Outliner:
    """The serialised form is an IPC file. Its schema's metadata lists the terms in prefix order,
    and its one row holds the literals and options."""

    def __init__(self, expression: pc.Expression, schema: pa.Schema) -> None:
        (data,) = expression.__reduce__()[1]
        self._row, self._tokens = pa.ipc.open_file(data).get_batch(0), _metadata(data.to_pybytes())
        self._schema, self.positions = schema, set[int]()

    def outline(self) -> Expression | None:
        calls: list[list[Expression]] = [[]]
        deepest = 0
        for kind, text in self._tokens:
            if kind == "call":
                calls.append([])
            elif kind == "end":
                arguments = calls.pop()
                calls[-1].append(_call(text, arguments))
            else:
                calls[-1].append(self._leaf(kind, text))
            deepest = max(deepest, len(calls))
        (whole,) = calls[0]
        return whole if deepest <= MAX_DEPTH or _is_flat(whole) else None

    def _leaf(self, kind: str, text: str) -> Expression:
        if kind in ("literal", "options"):
            value = self._row.column(int(text))[0]
            return Literal(value.type, value)
        if kind == "nested_field_ref":
            path = [next(self._tokens) for _ in range(int(text))]
            self._leaf(*path[0])
            return _Gap(pa.null())
        if kind != "field_ref" or (position := self._schema.get_field_index(text)) < 0:
            raise LookupError(text)
        self.positions.add(position)
        return Column(self._schema[position].type, position)


def _is_flat(outline: Expression) -> bool:
    """Whether it is one long junction of short terms, as a loop over `|` makes."""
    level = [outline]
    for _ in range(MAX_DEPTH):
        level = [child for each in level for child in each.children]
    return not level


def _metadata(file: bytes) -> Iterator[tuple[str, str]]:
    """pyarrow gives metadata as a dict, which would lose the repeated keys."""
    end = len(file) - len(b"ARROW1") - 4
    footer = Table(file[end - int.from_bytes(file[end : end + 4], "little") : end])
    for pair in footer.table(_FOOTER_SCHEMA).tables(_SCHEMA_METADATA):
        yield pair.text(_KEY), pair.text(_VALUE)


def _call(function: str, arguments: list[Expression]) -> Expression:
    """Any options are the last argument."""
    match function, arguments:
        case "and_kleene" | "or_kleene", _:
            return junction(function == "and_kleene", arguments)
        case "invert", [inner]:
            return negation(inner)
        case _, [Literal() as value, Column() as column] if function in exact.MIRRORED:
            return _call(exact.MIRRORED[function], [column, value])
        case _, [Column() as column, Literal() as value] if function in exact.MIRRORED:
            if _compares_by_value(column.type, value.type):
                can_fail = not _is_compared_as_it_is(column.type, value.value)
                return Call(BOOLEAN, function, getattr(pc, function), arguments, can_fail)
        case "is_valid", [Column() as column]:
            return negation(_is_null(column))
        case "is_nan", [Column()]:
            return Call(BOOLEAN, function, pc.is_nan, arguments)
        case "is_null", [Column() as column, Literal(value=options)]:
            nans = [_call("is_nan", [column])] if options["nan_is_null"].as_py() else []
            return junction(False, [_is_null(column), *nans])
        case "is_in", [Column() as column, Literal(value=options)]:
            return _membership(column, options["value_set"].values)
    return _Gap(pa.null())


def _is_null(column: Column) -> Expression:
    return Call(BOOLEAN, "is_null", pc.is_null, [column])


def _membership(column: Column, options: pa.Array) -> Expression:
    is_alike = column.type == options.type or _family(column.type) in ("integer", "bytes")
    if not is_alike or _family(column.type) != _family(options.type):
        return _Gap(pa.null())
    found = Call(BOOLEAN, "is_in", pc.is_in, [column, list_literal(options.drop_null())])
    # With a null among the options, a null may be found or not.
    nulls = [junction(True, [_is_null(column), _Gap(BOOLEAN)])] if options.null_count else []
    return junction(False, [found, *nulls])


def _compares_by_value(column: pa.DataType, value: pa.DataType) -> bool:
    families = {_family(column), _family(value)}
    is_mixed = families in ({"integer", "float"}, {"integer", "decimal"})
    return is_mixed or len(families) == 1


def _is_compared_as_it_is(column: pa.DataType, value: pa.Scalar) -> bool:
    """Otherwise pyarrow casts the column, and fails on a value that would change."""
    if column == value.type or _family(column) in ("float", "bytes"):
        return True
    return bool(pa.types.is_signed_integer(column) and pa.types.is_signed_integer(value.type))


def _family(data_type: pa.DataType) -> str:
    types = pa.types
    if types.is_integer(data_type):
        return "integer"
    if types.is_floating(data_type):
        return "float"
    if types.is_decimal(data_type):
        return "decimal"
    if types.is_date(data_type) or types.is_timestamp(data_type):
        return "instant"
    flavours = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return "bytes" if data_type in flavours else str(data_type.id)

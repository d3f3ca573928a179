"""Sorting, and the keys to sort by."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from spill.errors import PlanError
from spill.operators.sort import Sort
from spill.plan.flow import Flow, Uses
from spill.plan.node import Lowering, Node, column_index
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.nodes import is_compound_interval
from spill_rowformat.plain import form_of

OrderSpec: TypeAlias = str | tuple[str, str]
_IS_DESCENDING = {"ascending": False, "asc": False, "descending": True, "desc": True}


class SortKey(NamedTuple):
    column: int
    descending: bool


def sort_key(schema: pa.Schema, spec: OrderSpec) -> SortKey:
    if not isinstance(spec, str) and not (isinstance(spec, tuple | list) and len(spec) == 2):
        raise TypeError(f"a sort key is a name or a (name, direction) pair, not {spec!r}")
    name, direction = (spec, "ascending") if isinstance(spec, str) else spec
    if direction not in _IS_DESCENDING:
        raise PlanError(
            f"the direction of {name!r} must be ascending or descending, not {direction!r}"
        )
    column = column_index(schema, name)
    check_has_order(schema.field(column))
    return SortKey(column, _IS_DESCENDING[direction])


def check_has_order(field: pa.Field) -> None:
    types = (form.type for form in form_of(field).walk())
    if any(is_compound_interval(each) or pa.types.is_union(each) for each in types):
        raise UnsupportedTypeError(
            f"column {field.name!r} has the type {field.type}, which has no order"
        )


def describe_keys(schema: pa.Schema, keys: Sequence[SortKey]) -> str:
    return ", ".join(
        schema.names[column] + " descending" * descending for column, descending in keys
    )


class SortNode(Node):
    def __init__(self, source: Node, keys: Sequence[SortKey]) -> None:
        if not keys:
            raise PlanError("sort needs at least one key")
        super().__init__(source.schema, source)
        self.keys = keys

    @property
    def row_count(self) -> int | None:
        return self.inputs[0].row_count

    def describe(self) -> str:
        return f"sort by {describe_keys(self.schema, self.keys)}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        read = [key.column for key in self.keys]
        flow = self.inputs[0].lower(lowering, {**uses, **dict.fromkeys(read, self)}, ordered)
        flow.pack_carried(uses, read, lowering.lazy, "sort")
        keys = list(
            zip(flow.read(read, "sort"), (key.descending for key in self.keys), strict=True)
        )
        flow.operator = Sort(flow.operator, keys)
        flow.keep(uses)
        return flow

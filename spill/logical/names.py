"""From the names and keys that users give to the positions of columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from spill.errors import PlanError
from spill.text import no_such_column
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.plain import converter_of
from spill_rowformat.type_tree import is_compound_interval

OrderSpec: TypeAlias = str | tuple[str, str]
_IS_DESCENDING = {"ascending": False, "asc": False, "descending": True, "desc": True}


class SortKey(NamedTuple):
    column: int
    descending: bool


def column_index(schema: pa.Schema, name: str) -> int:
    if not isinstance(name, str):
        raise TypeError(f"a column's name is a string, not {name!r}")
    matches: list[int] = schema.get_all_field_indices(name)
    if len(matches) > 1:
        raise PlanError(f"{len(matches)} columns are named {name!r}")
    if matches:
        return matches[0]
    raise PlanError(no_such_column(schema.names, name))


def column_indices(schema: pa.Schema, names: str | Sequence[str]) -> list[int]:
    indices = [
        column_index(schema, name) for name in ([names] if isinstance(names, str) else names)
    ]
    if len(set(indices)) < len(indices):
        raise PlanError(f"a column is listed twice in {list(names)}")
    return indices


def listed(schema: pa.Schema, indices: Sequence[int]) -> str:
    return ", ".join(schema.names[index] for index in indices)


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


def sort_keys(schema: pa.Schema, specs: OrderSpec | Sequence[OrderSpec] | None) -> list[SortKey]:
    """From one key or several. A pair is one key if it ends with a direction."""
    if specs is None:
        return []
    is_pair = len(specs) == 2 and isinstance(specs[1], str) and specs[1] in _IS_DESCENDING
    several: Sequence[Any] = [specs] if isinstance(specs, str) or is_pair else specs
    return [sort_key(schema, spec) for spec in several]


def check_has_order(field: pa.Field) -> None:
    types = (converter.type for converter in converter_of(field).walk())
    if any(is_compound_interval(each) or pa.types.is_union(each) for each in types):
        raise UnsupportedTypeError(
            f"column {field.name!r} has the type {field.type}, which has no order"
        )


def describe_keys(schema: pa.Schema, keys: Sequence[SortKey]) -> str:
    return ", ".join(
        schema.names[column] + " descending" * descending for column, descending in keys
    )

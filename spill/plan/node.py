"""A step of a plan. Making one checks its names and types; lowering it chooses its operators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from spill.errors import PlanError
from spill.plan.flow import Column, Flow, Uses
from spill.predicates import Predicate
from spill.text import no_such_column
from spill_rowformat.plain import Form, form_of


@dataclass
class Lowering:
    """The settings and findings of one pass over a plan."""

    lazy: str
    columns: list[Column] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def new_column(self, source: pa.Field, form: Form | None = None) -> Column:
        self.columns.append(column := Column(source.name, form or form_of(source)))
        return column


class Node:
    def __init__(self, schema: pa.Schema, *inputs: "Node") -> None:
        self.schema, self.inputs = schema, inputs

    @property
    def row_count(self) -> int | None:
        """Exact, if it is known without running."""
        return None

    @property
    def expected_bytes(self) -> int | None:
        """A rough bound on its rows once they are packed, if there is one."""
        return self.inputs[0].expected_bytes if len(self.inputs) == 1 else None

    @property
    def unique_columns(self) -> set[int] | None:
        """Columns in which no two rows are all equal, if some are known."""
        return None

    def limited(self, count: int) -> "Node | None":
        """This node giving only its first rows, if it can do that by itself."""
        return None

    def sliced(self, rows: range) -> "Node | None":
        """This node giving only these consecutive rows, if it need not make the others."""
        return None

    def filtered(self, predicate: Predicate, columns: Sequence[int]) -> "Node | None":
        """This node giving only the rows that meet a predicate on these columns, if it can."""
        return None

    def describe(self) -> str:
        raise NotImplementedError

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        """Operators for the columns in `uses`. Unless `ordered`, rows may come in any order."""
        raise NotImplementedError

    def lower_in_order(self, lowering: Lowering, uses: Uses, ordered: bool = True) -> Flow:
        """Like `lower`, for a consumer that cannot put the rows in order by itself."""
        (flow := self.lower(lowering, uses, ordered)).restore_order()
        return flow

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Node"]]:
        yield depth, self
        for node in self.inputs:
            yield from node.walk(depth + 1)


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

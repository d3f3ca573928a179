"""Steps that make columns, by formulas or by a user's function."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.execution.functions import Function
from spill.expressions.formula import Formula
from spill.expressions.movable import Written
from spill.logical.names import SortKey, column_index, listed
from spill.logical.node import Distribution, Node, Origin, Places, moved
from spill.logical.rows import Project


@dataclass(frozen=True, eq=False)
class Extension(Node):
    """Every row of its input, with more columns after its own."""

    may_grow = True

    @property
    def added(self) -> Sequence[pa.Field]:
        raise NotImplementedError

    def adding_only(self, kept: Sequence[int]) -> tuple[Self, Sequence[int]]:
        """One that adds at least these of its added columns, and which those are."""
        return self, range(len(self.added))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """Metadata goes by names, so one that is taken is changed, until `in_place` restores it."""
        below = self.input.schema
        fields, taken = list(below), set(below.names)
        for field in self.added:
            while field.name in taken:
                field = field.with_name(f"new {field.name}")
            fields.append(field)
            taken.add(field.name)
        return metadata.described(fields, metadata.Origin.whole(below))

    def in_place(self) -> Node:
        """With each added column in place of any that has its name."""
        below = self.input.schema
        columns, names = list(range(len(below))), below.names
        for column, field in enumerate(self.added, len(below)):
            if field.name in below.names:
                columns[column_index(below, field.name)] = column
            else:
                columns.append(column)
                names.append(field.name)
        return self if names == self.schema.names else Project((self,), columns, names)

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [*(Origin(0, c) for c in range(len(self.input.schema))), *[None] * len(self.added)]

    @property
    def order(self) -> Sequence[SortKey]:
        return self.input.order

    @property
    def unique_columns(self) -> set[int] | None:
        return self.input.unique_columns

    @property
    def row_count(self) -> int | None:
        return self.input.row_count


@dataclass(frozen=True, eq=False)
class Compute(Extension):
    formulas: Sequence[Formula]

    @classmethod
    def of(cls, node: Node, written: Mapping[str, Written]) -> Self:
        return cls((node,), [Formula(*each, node.schema) for each in written.items()])

    @property
    def added(self) -> Sequence[pa.Field]:
        return [each.field for each in self.formulas]

    def adding_only(self, kept: Sequence[int]) -> tuple[Self, Sequence[int]]:
        return replace(self, formulas=[self.formulas[index] for index in kept]), kept

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [sorted({column for each in self.formulas for column in each.columns})]

    def describe(self) -> str:
        return f"compute {', '.join(map(str, self.formulas))}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, formulas=[each.moved(places[0]) for each in self.formulas])


@dataclass(frozen=True, eq=False)
class MapColumns(Extension):
    function: Function
    columns: Sequence[int]

    @property
    def added(self) -> Sequence[pa.Field]:
        return list(self.function.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [self.columns]

    def describe(self) -> str:
        return f"map {listed(self.input.schema, self.columns)} through {self.function}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, columns=moved(self.columns, places[0]))


@dataclass(frozen=True, eq=False)
class MapBatches(Node):
    function: Function

    may_grow = True

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.function.schema)

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [None] * len(self.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [range(len(self.input.schema))]

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.input.distribution.tasks)

    def describe(self) -> str:
        return f"map batches through {self.function}"

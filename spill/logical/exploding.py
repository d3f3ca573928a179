"""A row for each item of a list."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.logical.node import Distribution, Node, Origin, Places
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.parts import is_list


@dataclass(frozen=True, eq=False)
class Explode(Node):
    column: int
    keeps_empty: bool

    may_grow = True

    @functools.cached_property
    def schema(self) -> pa.Schema:
        below = self.input.schema
        lists = below[self.column]
        if not (pa.types.is_map(lists.type) or is_list(lists.type)):
            raise UnsupportedTypeError(f"column {lists.name!r} is {lists.type}, not a list or map")
        items = lists.type.field(0).with_name(lists.name).with_nullable(True)
        fields = list(below.set(self.column, items))
        origin = metadata.Origin(below, [each and each.column for each in self.origins])
        return metadata.of_some_rows(metadata.described(fields, origin))

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [None if c == self.column else Origin(0, c) for c in range(len(self.input.schema))]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [[self.column]]

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.input.distribution.tasks)

    def describe(self) -> str:
        return (
            f"explode {self.schema.names[self.column]}" + ", keeping empty rows" * self.keeps_empty
        )

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, column=places[0][self.column])

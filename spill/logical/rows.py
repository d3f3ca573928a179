"""Steps that choose columns or rows, and hold nothing."""

import functools
import itertools
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.expressions.predicate import Predicate
from spill.logical.names import SortKey, column_index
from spill.logical.node import Distribution, Node, Origin, Places, moved_keys


@dataclass(frozen=True, eq=False)
class Project(Node):
    columns: Sequence[int]
    names: Sequence[str]

    @classmethod
    def of(cls, node: Node, columns: Sequence[int]) -> Self:
        names = node.schema.names
        return cls((node,), columns, [names[column] for column in columns])

    @classmethod
    def renaming(cls, node: Node, new_names: Mapping[str, str]) -> Self:
        names = node.schema.names
        for old, new in new_names.items():
            names[column_index(node.schema, old)] = new
        if taken := [name for name in new_names.values() if names.count(name) > 1]:
            raise PlanError(f"two columns would be named {taken[0]!r}")
        return cls((node,), range(len(names)), names)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        below = self.input.schema
        fields = [
            below[c].with_name(name) for c, name in zip(self.columns, self.names, strict=True)
        ]
        return metadata.described(fields, metadata.Origin(below, self.columns))

    @functools.cached_property
    def _places(self) -> Places:
        return {column: place for place, column in enumerate(self.columns)}

    def _all_moved(self, columns: Collection[int] | None) -> set[int] | None:
        has_all = columns and all(column in self._places for column in columns)
        return {self._places[column] for column in columns or ()} if has_all else None

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [Origin(0, column) for column in self.columns]

    @property
    def order(self) -> Sequence[SortKey]:
        kept = itertools.takewhile(lambda key: key.column in self._places, self.input.order)
        return moved_keys(list(kept), self._places)

    @property
    def distribution(self) -> Distribution:
        tasks, keys = self.input.distribution
        return Distribution(tasks, frozenset(self._all_moved(keys) or ()) or None)

    @property
    def unique_columns(self) -> set[int] | None:
        return self._all_moved(self.input.unique_columns)

    @property
    def row_count(self) -> int | None:
        return self.input.row_count

    def describe(self) -> str:
        below = self.input.schema.names
        pairs = zip((below[column] for column in self.columns), self.names, strict=True)
        return "select " + ", ".join(old if old == new else f"{old} as {new}" for old, new in pairs)


@dataclass(frozen=True, eq=False)
class Filter(Node):
    predicate: Predicate

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.input.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [self.predicate.columns]

    @property
    def order(self) -> Sequence[SortKey]:
        return self.input.order

    @property
    def unique_columns(self) -> set[int] | None:
        return self.input.unique_columns

    def describe(self) -> str:
        return f"filter {self.predicate}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, predicate=self.predicate.moved(places[0]))


@dataclass(frozen=True, eq=False)
class Slice(Node):
    """Rows chosen by their position: a limit, a shard, or what is left after resuming."""

    rows: range

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.input.schema)

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    @property
    def order(self) -> Sequence[SortKey]:
        return self.input.order

    @property
    def row_count(self) -> int | None:
        count, rows = self.input.row_count, self.rows
        return None if count is None else len(range(rows.start, min(rows.stop, count), rows.step))

    def describe(self) -> str:
        start, stop, step = self.rows.start, self.rows.stop, self.rows.step
        if (start, step) == (0, 1):
            return f"limit {stop:,}"
        return f"rows from {start:,}{f' to {stop:,}' * (stop < sys.maxsize)}, in steps of {step:,}"

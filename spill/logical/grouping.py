"""Steps that give one row, or a few, for each key."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError, check_choice
from spill.logical.aggregates import Aggregation
from spill.logical.names import SortKey, describe_keys, listed
from spill.logical.node import Distribution, Node, Origin, Places, moved, moved_keys
from spill_rowformat.parts import schema_at
from spill_rowformat.plain import converter_of


@dataclass(frozen=True, eq=False)
class Distinct(Node):
    keys: Sequence[int]
    order_by: Sequence[SortKey]
    keep: str

    holds_rows = True

    def __post_init__(self) -> None:
        if not self.keys:
            raise PlanError("distinct needs at least one column")
        check_choice("keep", self.keep, ("first", "last"))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.input.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [[*self.keys, *(key.column for key in self.order_by)]]

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    @property
    def unique_columns(self) -> set[int]:
        return set(self.keys)

    def describe(self) -> str:
        order = f" by {describe_keys(self.schema, self.order_by)}" if self.order_by else ""
        return f"distinct on {listed(self.schema, self.keys)}, keeping the {self.keep}{order}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        keys, order_by = moved(self.keys, places[0]), moved_keys(self.order_by, places[0])
        return replace(self, keys=keys, order_by=order_by)


@dataclass(frozen=True, eq=False)
class GroupHead(Node):
    """The first rows of each group, with the groups in key order."""

    keys: Sequence[int]
    order_by: Sequence[SortKey]
    count: int

    holds_rows = True

    def __post_init__(self) -> None:
        if not self.keys:
            raise PlanError("group_by needs at least one key")
        if self.count < 0:
            raise PlanError(f"head cannot keep a negative number of rows: {self.count}")

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.input.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [[key.column for key in self.order]]

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    @property
    def order(self) -> Sequence[SortKey]:
        return [*(SortKey(key, False) for key in self.keys), *self.order_by]

    def describe(self) -> str:
        order = f" by {describe_keys(self.schema, self.order_by)}" if self.order_by else ""
        return f"group by {listed(self.schema, self.keys)}, keeping the first {self.count:,}{order}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        keys, order_by = moved(self.keys, places[0]), moved_keys(self.order_by, places[0])
        return replace(self, keys=keys, order_by=order_by)


@dataclass(frozen=True, eq=False)
class Aggregate(Node):
    """The keys, then a column for each aggregation."""

    keys: Sequence[int]
    aggregations: Sequence[Aggregation]

    holds_rows, takes_addresses = True, False

    @classmethod
    def of(cls, node: Node, keys: Sequence[int], specs: Mapping[str, object]) -> Self:
        if not keys:
            raise PlanError("group_by needs at least one key")
        if taken := set(schema_at(node.schema, keys).names) & set(specs):
            raise PlanError(f"the aggregate {min(taken)!r} has the name of a key")
        return cls((node,), keys, [Aggregation.parse(node.schema, *each) for each in specs.items()])

    @functools.cached_property
    def schema(self) -> pa.Schema:
        below = self.input.schema
        picked = [each.column if each.picks_a_value else None for each in self.aggregations]
        schema = metadata.described(
            [*schema_at(below, self.keys), *(each.result for each in self.aggregations)],
            metadata.Origin(below, self.keys),
            metadata.Origin(below, [*[None] * len(self.keys), *picked]),
        )
        return metadata.of_some_rows(schema)

    def columns_of(self, is_wanted: Callable[[Aggregation], bool]) -> list[int]:
        return [
            each.column for each in self.aggregations if is_wanted(each) and each.column is not None
        ]

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [*(Origin(0, key) for key in self.keys), *[None] * len(self.aggregations)]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        read = self.columns_of(lambda each: not each.only_carries)
        return [[*self.keys, *read, *self.order_columns]]

    @property
    def order_columns(self) -> list[int]:
        return [key.column for each in self.aggregations for key in each.order_by]

    @property
    def shows_order(self) -> Sequence[bool]:
        """Besides first, last and list: which of two equal zeros or NaNs stands for both."""
        chosen = [*self.keys, *self.columns_of(lambda each: each.picks_a_value)]
        carries = any(each.only_carries for each in self.aggregations)
        return [self.is_order_seen or carries or has_floats(self.input.schema, chosen)]

    @property
    def distribution(self) -> Distribution:
        return Distribution(self.input.distribution.tasks, frozenset(self.unique_columns))

    @property
    def unique_columns(self) -> set[int]:
        return set(range(len(self.keys)))

    def describe(self) -> str:
        below = self.input.schema
        calls = (each.describe(below) for each in self.aggregations)
        return f"group by {listed(below, self.keys)}: {', '.join(calls)}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        aggregations = [each.renumbered(places[0]) for each in self.aggregations]
        return replace(self, keys=moved(self.keys, places[0]), aggregations=aggregations)


def has_floats(schema: pa.Schema, columns: Iterable[int]) -> bool:
    """If so, keys that are equal may still be told apart."""
    parts = (part for column in columns for part in converter_of(schema[column]).walk())
    return any(pa.types.is_floating(part.type) for part in parts)

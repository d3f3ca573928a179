"""What every node says of itself. The planner needs to know no more of most of them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self, TypeAlias

import pyarrow as pa

from spill.logical.names import SortKey

Places: TypeAlias = Mapping[int, int]
"""From the old positions of columns to their new ones."""


class Origin(NamedTuple):
    input: int
    column: int


class Distribution(NamedTuple):
    tasks: int = 1
    keys: frozenset[int] | None = None
    """If set, rows that are equal in these columns are in one task."""


@dataclass(frozen=True, eq=False)
class Node:
    """Unless it says otherwise, it gives some of the rows of its one input, with their columns."""

    inputs: tuple["Node", ...]
    is_order_seen: bool = field(default=True, kw_only=True)
    """If not, its rows may come in any order, but for that of sort keys."""

    holds_rows: ClassVar[bool] = False
    """Whether it may have to keep its input's rows, and spill them."""
    may_grow: ClassVar[bool] = False
    """Whether its rows may take far more room than its inputs' do."""
    takes_addresses: ClassVar[bool] = True
    """Whether the columns that it carries may still be in their files."""

    @property
    def input(self) -> "Node":
        (only,) = self.inputs
        return only

    @functools.cached_property
    def schema(self) -> pa.Schema:
        raise NotImplementedError

    @property
    def origins(self) -> Sequence[Origin | None]:
        """For each column, the one of an input whose values it carries unchanged, if any."""
        return [Origin(0, column) for column in range(len(self.schema))]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        """For each input, the columns whose values it looks at."""
        return [()] * len(self.inputs)

    @property
    def shows_order(self) -> Sequence[bool]:
        """For each input, whether another order of its rows could be noticed."""
        return [self.is_order_seen] * len(self.inputs)

    @property
    def order(self) -> Sequence[SortKey]:
        """Keys by which its rows are sure to be sorted."""
        return ()

    @property
    def distribution(self) -> Distribution:
        return self.input.distribution

    @property
    def unique_columns(self) -> set[int] | None:
        """Columns in which no two rows are all equal, if some are known."""
        return None

    @property
    def row_count(self) -> int | None:
        """Exact, if it is known without running."""
        return None

    @property
    def expected_bytes(self) -> int | None:
        """A rough bound on its rows once they are packed, if there is one."""
        return (
            self.inputs[0].expected_bytes if len(self.inputs) == 1 and not self.may_grow else None
        )

    def describe(self) -> str:
        raise NotImplementedError

    def renumbered(self, places: Sequence[Places]) -> Self:
        """For inputs whose columns have moved. `reads` must all have a place."""
        return self

    def over(self, *inputs: "Node") -> Self:
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def walk(self) -> Iterator["Node"]:
        yield self
        for node in self.inputs:
            yield from node.walk()


def moved(columns: Sequence[int], places: Places) -> list[int]:
    return [places[column] for column in columns]


def moved_keys(keys: Sequence[SortKey], places: Places) -> list[SortKey]:
    return [key._replace(column=places[key.column]) for key in keys]

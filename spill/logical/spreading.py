"""Steps that spread rows over the files of an output, or over the tasks of a cluster."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.execution.exchange.routing import Broadcast, ByHash, Routing
from spill.formats.text.rendering import has_text
from spill.logical.names import SortKey, listed
from spill.logical.node import Distribution, Node, Origin, Places, moved
from spill.logical.rows import Project
from spill_rowformat.parts import schema_at

_MAX_PARTITIONS = 1_000_000


@dataclass(frozen=True, eq=False)
class Partition(Node):
    """The last step of a plan whose output is split by hash."""

    keys: Sequence[int]
    partitions: int

    holds_rows, takes_addresses = True, False

    @classmethod
    def of(cls, node: Node, keys: Sequence[int], partitions: int) -> Self:
        if not keys:
            raise PlanError("partitions needs partition_by")
        if not 1 <= partitions <= _MAX_PARTITIONS:
            raise PlanError(f"partitions must be from 1 to {_MAX_PARTITIONS:,}, not {partitions}")
        return cls((node,), keys, partitions)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(self.input.schema)

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [self.keys]

    @property
    def row_count(self) -> int | None:
        return self.input.row_count

    @property
    def order(self) -> Sequence[SortKey]:
        """Within each partition."""
        return self.input.order

    def describe(self) -> str:
        return f"partition by {listed(self.schema, self.keys)} into {self.partitions:,}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, keys=moved(self.keys, places[0]))


@dataclass(frozen=True, eq=False)
class PartitionByValue(Node):
    """The last step of a plan whose output has a folder for each key. The files lack the keys."""

    keys: Sequence[int]

    holds_rows, takes_addresses = True, False

    @classmethod
    def of(cls, node: Node, keys: Sequence[int]) -> Self:
        if not 0 < len(set(keys)) == len(keys) < len(node.schema):
            raise PlanError("partition_by must name some of the columns, once each, and not all")
        for field in map(node.schema.field, keys):
            if not field.name or not has_text(field.type, may_nest=False):
                raise PlanError(
                    f"the column {field.name!r}, of type {field.type}, cannot name folders: "
                    "give partitions= to split by its hash"
                )
        return cls((node,), keys)

    @functools.cached_property
    def columns(self) -> Sequence[int]:
        return [column for column in range(len(self.input.schema)) if column not in self.keys]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_some_rows(Project.of(self.input, self.columns).schema)

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [Origin(0, column) for column in self.columns]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [self.keys]

    @property
    def row_count(self) -> int | None:
        return self.input.row_count

    @property
    def order(self) -> Sequence[SortKey]:
        """Within each partition."""
        kept = (key for key in self.input.order if key.column not in self.keys)
        return [key._replace(column=self.columns.index(key.column)) for key in kept]

    @property
    def is_grouped_already(self) -> bool:
        return {key.column for key in self.input.order[: len(self.keys)]} == set(self.keys)

    def describe(self) -> str:
        return f"partition by the values of {listed(self.input.schema, self.keys)}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, keys=moved(self.keys, places[0]))


@dataclass(frozen=True, eq=False)
class Exchange(Node):
    """Each task gets its rows from every task before in turn, so they keep their order there."""

    keys: Sequence[int]
    routing: Routing
    tasks: int
    received: Sequence[int] | None = None
    """Once what is sent has been settled: the columns that this reader of it takes."""

    @property
    def columns(self) -> Sequence[int]:
        return range(len(self.input.schema)) if self.received is None else self.received

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return schema_at(self.input.schema, self.columns)

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [Origin(0, column) for column in self.columns]

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [self.keys]

    @property
    def shows_order(self) -> Sequence[bool]:
        """Rows that a task before may give in any order have been numbered if that matters."""
        return [False]

    @property
    def distribution(self) -> Distribution:
        is_hashed = isinstance(self.routing, ByHash) and self.received is None
        return Distribution(self.tasks, frozenset(self.keys) if is_hashed else None)

    def describe(self) -> str:
        if isinstance(self.routing, Broadcast):
            return f"broadcast, from {self.input.distribution.tasks} tasks to {self.tasks}"
        keys = f" by {self.routing.name} of {listed(self.input.schema, self.keys)}" * bool(
            self.keys
        )
        return f"exchange{keys}, from {self.input.distribution.tasks} tasks to {self.tasks}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, keys=moved(self.keys, places[0]))


@dataclass(frozen=True, eq=False)
class InOrder(Node):
    """Its input, which must keep its order, since its rows are not numbered."""

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.input.schema

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    def describe(self) -> str:
        return "keep the order"


@dataclass(frozen=True, eq=False)
class Numbering(Node):
    """Its input's columns, and a last one that follows from each row's position."""

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [*(Origin(0, column) for column in range(len(self.input.schema))), None]

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]


@dataclass(frozen=True, eq=False)
class Number(Numbering):
    """Adds a last column that ascends through each task's rows, and from each task to the next."""

    seed: int | None = None
    """With one, the column is instead each row's rank in that shuffle."""

    @functools.cached_property
    def schema(self) -> pa.Schema:
        name, data_type = ("position", pa.int64()) if self.seed is None else ("rank", pa.uint64())
        return self.input.schema.append(pa.field(name, data_type))

    def describe(self) -> str:
        return "number the rows" if self.seed is None else f"rank the rows with seed {self.seed}"

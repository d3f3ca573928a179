"""Steps that spread rows over the files of an output, or over the tasks of a cluster."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.execution.exchange.routing import ByHash, Routing
from spill.logical.names import SortKey, listed
from spill.logical.node import Distribution, Node, Origin, Places, moved
from spill_rowformat.parts import schema_at

_MAX_PARTITIONS = 1_000_000


@dataclass(frozen=True, eq=False)
class Partition(Node):
    """The last step of a plan whose output is split by hash."""

    keys: Sequence[int]
    partitions: int

    holds_rows, takes_addresses = True, False

    @classmethod
    def of(cls, node: Node, keys: Sequence[int], partitions: int | None) -> Self:
        if not keys or partitions is None:
            raise PlanError("partition_by and partitions go together")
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
        keys = f" by {self.routing.name} of {listed(self.input.schema, self.keys)}" * bool(
            self.keys
        )
        return f"exchange{keys}, from {self.input.distribution.tasks} tasks to {self.tasks}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, keys=moved(self.keys, places[0]))


@dataclass(frozen=True, eq=False)
class Number(Node):
    """Adds a last column that ascends through each task's rows, and from each task to the next."""

    seed: int | None = None
    """With one, the column is instead each row's rank in that shuffle."""

    @functools.cached_property
    def schema(self) -> pa.Schema:
        name, data_type = ("position", pa.int64()) if self.seed is None else ("rank", pa.uint64())
        return self.input.schema.append(pa.field(name, data_type))

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [*(Origin(0, column) for column in range(len(self.input.schema))), None]

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    def describe(self) -> str:
        return "number the rows" if self.seed is None else f"rank the rows with seed {self.seed}"

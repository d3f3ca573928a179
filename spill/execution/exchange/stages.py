"""The pieces into which exchanges cut a program. Each is run by many tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from spill.execution.exchange.routing import ByRange, Routing
from spill.execution.operator import Operator
from spill_kernels import Int64s
from spill_rowformat.plain import Converter
from spill_rowformat.plain.repeats import OrderedDictionaryConverter


@dataclass(eq=False)
class Stage:
    number: int
    root: Operator
    tasks: int

    @property
    def needs(self) -> list[int]:
        return [number for operator in self.root.walk() for number in operator.needs]


class Count(Stage):
    """Each task gives its number of rows."""


@dataclass(eq=False)
class Sample(Stage):
    """Each task gives some of its keys."""

    routing: ByRange


@dataclass(eq=False)
class Send(Stage):
    """Each task keeps its rows for the tasks of the next stage, and gives a `Sent`."""

    keys: Sequence[int]
    routing: Routing
    receivers: int
    lazy_columns: Sequence[int]
    converters: Sequence[Converter]
    sample: Sample | None

    @property
    def needs(self) -> list[int]:
        return [*super().needs, *([self.sample.number] if self.sample else [])]

    @property
    def streams(self) -> list[list[int]]:
        """Eager columns share one, and each lazy column has its own, to be fetched or not."""
        eager = [c for c in range(len(self.root.schema)) if c not in self.lazy_columns]
        return [eager, *([column] for column in self.lazy_columns)]

    @property
    def ordered_dictionaries(self) -> list[OrderedDictionaryConverter]:
        parts = (part for converter in self.converters for part in converter.walk())
        return [part for part in parts if isinstance(part, OrderedDictionaryConverter)]


class Sent(NamedTuple):
    """Where a task's rows are, and how many it holds for each task of the next stage."""

    address: str
    name: str
    rows: Int64s
    body_bytes: Int64s
    largest_chunk_bytes: int
    orders: list[pa.Array]
    """What it has learnt of each ordered dictionary."""

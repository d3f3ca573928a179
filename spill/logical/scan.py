"""The leaves of a plan."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from spill.batches.ranks import RANK, RankRange
from spill.batches.row_sets import EVERY_ROW, RowChoice
from spill.expressions.predicate import Predicate
from spill.formats.reading import Meter
from spill.logical.node import Distribution, Node, Origin
from spill.logical.sharing import describe_places
from spill.sources.request import ROW_NUMBER, Source
from spill_rowformat.parts import schema_at


@dataclass(frozen=True, eq=False)
class Scan(Node):
    source: Source
    columns: Sequence[int]
    """Of the source. One past its last is each row's number there."""
    is_late: bool = True
    rows: RowChoice = EVERY_ROW
    conditions: Sequence[Predicate] = ()
    """On the source's columns, whether or not it gives them."""
    splits: Sequence[range] = ()
    """On a cluster, the rows of each task."""
    meter: Meter | None = None
    left: frozenset[int] = frozenset()
    """Of the source's columns, those that stay in its files until they are needed."""
    ranks: RankRange | None = None
    """With these, it gives only their rows, and numbers each by its rank."""

    @classmethod
    def of(cls, source: Source, is_late: bool) -> Self:
        return cls((), source, range(len(source.schema)), is_late)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        if list(self.columns) == list(range(len(self.source.schema))):
            return self.source.schema
        return schema_at(self.source.schema.append(self.number_field), self.columns)

    @property
    def number_field(self) -> pa.Field:
        return RANK if self.ranks else ROW_NUMBER

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [None] * len(self.columns)

    @property
    def distribution(self) -> Distribution:
        return Distribution(max(len(self.splits), 1))

    @property
    def stretch(self) -> range | None:
        """The rows of the source that it looks at, if they are known and consecutive."""
        count = self.source.row_count
        return None if count is None else self.rows.stretch(count)

    @property
    def row_count(self) -> int | None:
        if self.conditions or self.stretch is None:
            return None
        return len(self.ranks.places if self.ranks else self.stretch)

    @property
    def decoded_bytes(self) -> int | None:
        nbytes = self.source.decoded_bytes
        return int(nbytes * self.ranks.fraction) if nbytes and self.ranks else nbytes

    @property
    def expected_bytes(self) -> int | None:
        return self.source.stored_bytes

    def describe(self) -> str:
        count, own = self.source.row_count, self.stretch
        rows = "" if count is None else f" ({count:,} rows)"
        if self.rows is not EVERY_ROW and own is not None:
            rows = f" (rows {own.start:,} to {own.stop:,} of {count:,})"
        conditions = "".join(f", where {each}" for each in self.conditions)
        if self.ranks:
            conditions += f", for {describe_places(self.ranks.seed, self.ranks.places)}"
        tasks = f", in {len(self.splits)} tasks" * bool(self.splits)
        return f"scan {self.source.description}{rows}{conditions}{tasks}"

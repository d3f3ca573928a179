"""What lets one shard of a shuffle do without the other shards' rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from spill.batches.ranks import RANK
from spill.logical.names import SortKey
from spill.logical.node import Node
from spill.logical.spreading import Numbering


@dataclass(frozen=True, eq=False)
class Counted(Node):
    """Its input, whose rows an earlier run has counted."""

    count: int

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.input.schema

    @property
    def order(self) -> Sequence[SortKey]:
        return self.input.order

    @property
    def row_count(self) -> int | None:
        return self.count

    def describe(self) -> str:
        return f"{self.count:,} rows"


@dataclass(frozen=True, eq=False)
class Share(Numbering):
    """The rows that a shuffle would put at some places, as they come, with their ranks last."""

    seed: int
    places: range

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.input.schema.append(RANK)

    @property
    def row_count(self) -> int | None:
        return len(self.places)

    def describe(self) -> str:
        return f"keep the rows for {describe_places(self.seed, self.places)}"


def describe_places(seed: int, places: range) -> str:
    steps = f", in steps of {places.step:,}," * (places.step > 1)
    return f"places {places.start:,} to {places.stop:,}{steps} of a shuffle with seed {seed}"

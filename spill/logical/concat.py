"""The rows of several plans in turn."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.batches.widening import matching_names
from spill.errors import PlanError
from spill.logical.node import Distribution, Node, Origin
from spill.sources.unify import Part, Unifier


@dataclass(frozen=True, eq=False)
class Concat(Node):
    common: pa.Schema
    places: Sequence[Sequence[int | None]]
    """For each input, where it has each column, if it does."""
    is_spread: bool = False
    """Whether it is on a cluster, where each input has tasks of its own."""

    @classmethod
    def of(cls, nodes: Sequence[Node], union_by_name: bool) -> Self:
        if not nodes:
            raise PlanError("concat needs at least one input")
        first, *others = (Part(f"input {n}", node.schema) for n, node in enumerate(nodes, 1))
        unifier = Unifier(first, union_by_name)
        for part in others:
            unifier.add(part)
        for message in unifier.conflicts.values():
            raise PlanError(message)
        places = [matching_names(unifier.schema.names, node.schema.names) for node in nodes]
        return cls(tuple(nodes), metadata.of_some_rows(unifier.schema), places)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.common

    def unchanged(self, side: int) -> dict[int, int]:
        """For the columns that an input has in just their type, where it has them."""
        own, pairs = self.inputs[side].schema, enumerate(self.places[side])
        return {c: at for c, at in pairs if at is not None and own[at].type == self.common[c].type}

    @property
    def origins(self) -> Sequence[Origin | None]:
        return [None] * len(self.schema)

    @property
    def distribution(self) -> Distribution:
        tasks = sum(node.distribution.tasks for node in self.inputs)
        return Distribution(tasks if self.is_spread else 1)

    @property
    def row_count(self) -> int | None:
        return _total([node.row_count for node in self.inputs])

    @property
    def expected_bytes(self) -> int | None:
        return _total([node.expected_bytes for node in self.inputs])

    def describe(self) -> str:
        return f"concat {len(self.inputs):,} inputs"


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))

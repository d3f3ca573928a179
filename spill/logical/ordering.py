"""Sorting and shuffling."""

import functools
import operator
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.logical.names import SortKey, describe_keys
from spill.logical.node import Node, Places, moved_keys


@dataclass(frozen=True, eq=False)
class _Reordering(Node):
    limit: int | None = field(default=None, kw_only=True)
    """With one, it keeps no more rows than it may yet give."""

    holds_rows = True

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return metadata.of_reordered_rows(self.input.schema)

    @property
    def row_count(self) -> int | None:
        count = self.input.row_count
        return count if count is None or self.limit is None else min(count, self.limit)

    def _describe_limit(self) -> str:
        return "" if self.limit is None else f", keeping the first {self.limit:,}"


@dataclass(frozen=True, eq=False)
class Sort(_Reordering):
    keys: Sequence[SortKey]

    def __post_init__(self) -> None:
        if not self.keys:
            raise PlanError("sort needs at least one key")

    @property
    def reads(self) -> Sequence[Sequence[int]]:
        return [[key.column for key in self.keys]]

    @property
    def shows_order(self) -> Sequence[bool]:
        """Only in ties."""
        has_ties = not (unique := self.input.unique_columns) or not unique <= {*self.reads[0]}
        return [has_ties and (self.is_order_seen or self.limit is not None)]

    @property
    def order(self) -> Sequence[SortKey]:
        return self.keys

    def describe(self) -> str:
        return f"sort by {describe_keys(self.schema, self.keys)}{self._describe_limit()}"

    def renumbered(self, places: Sequence[Places]) -> Self:
        return replace(self, keys=moved_keys(self.keys, places[0]))


@dataclass(frozen=True, eq=False)
class Shuffle(_Reordering):
    seed: int
    is_seed_drawn: bool = False

    @classmethod
    def of(cls, node: Node, seed: int | None) -> Self:
        own = secrets.randbits(63) if seed is None else operator.index(seed)
        return cls((node,), own, is_seed_drawn=seed is None)

    @property
    def shows_order(self) -> Sequence[bool]:
        return [True]

    def describe(self) -> str:
        return f"shuffle with seed {self.seed}{self._describe_limit()}"

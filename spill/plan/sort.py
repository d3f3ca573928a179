"""Sorting and shuffling, and the keys to sort by."""

import copy
import operator
import secrets
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from spill import metadata
from spill.errors import PlanError
from spill.operators.rows import ShuffleRanks
from spill.operators.sort import Sort
from spill.plan.flow import Flow, Uses, helper_column
from spill.plan.node import Lowering, Node, column_index
from spill_rowformat.errors import UnsupportedTypeError
from spill_rowformat.nodes import is_compound_interval
from spill_rowformat.plain import form_of
from spill_rowformat.plain.repeats import OrderedDictionaryForm

OrderSpec: TypeAlias = str | tuple[str, str]
_IS_DESCENDING = {"ascending": False, "asc": False, "descending": True, "desc": True}


class SortKey(NamedTuple):
    column: int
    descending: bool


def sort_key(schema: pa.Schema, spec: OrderSpec) -> SortKey:
    if not isinstance(spec, str) and not (isinstance(spec, tuple | list) and len(spec) == 2):
        raise TypeError(f"a sort key is a name or a (name, direction) pair, not {spec!r}")
    name, direction = (spec, "ascending") if isinstance(spec, str) else spec
    if direction not in _IS_DESCENDING:
        raise PlanError(
            f"the direction of {name!r} must be ascending or descending, not {direction!r}"
        )
    column = column_index(schema, name)
    check_has_order(schema.field(column))
    return SortKey(column, _IS_DESCENDING[direction])


def sort_keys(schema: pa.Schema, specs: OrderSpec | Sequence[OrderSpec] | None) -> list[SortKey]:
    """From one key or several. A pair is one key if it ends with a direction."""
    if specs is None:
        return []
    is_pair = len(specs) == 2 and isinstance(specs[1], str) and specs[1] in _IS_DESCENDING
    several: Sequence[Any] = [specs] if isinstance(specs, str) or is_pair else specs
    return [sort_key(schema, spec) for spec in several]


def check_has_order(field: pa.Field) -> None:
    types = (form.type for form in form_of(field).walk())
    if any(is_compound_interval(each) or pa.types.is_union(each) for each in types):
        raise UnsupportedTypeError(
            f"column {field.name!r} has the type {field.type}, which has no order"
        )


def warn_of_dictionary_order(schema: pa.Schema, compared: Iterable[int]) -> None:
    """On behalf of the caller of a plan's method."""
    for field in (schema.field(column) for column in compared):
        if any(isinstance(form, OrderedDictionaryForm) for form in form_of(field).walk()):
            warnings.warn(
                f"column {field.name!r} is an ordered dictionary, but is compared by value. For "
                "the dictionary's own order, join a table of each value's rank, and use the rank",
                stacklevel=3,
            )


def describe_keys(schema: pa.Schema, keys: Sequence[SortKey]) -> str:
    return ", ".join(
        schema.names[column] + " descending" * descending for column, descending in keys
    )


class _Reordering(Node):
    """With a limit, it keeps no more rows than it may yet give."""

    def __init__(self, source: Node) -> None:
        super().__init__(metadata.of_reordered_rows(source.schema), source)
        self.limit: int | None = None

    @property
    def row_count(self) -> int | None:
        count = self.inputs[0].row_count
        return count if count is None or self.limit is None else min(count, self.limit)

    def limited(self, count: int) -> Node:
        node = copy.copy(self)
        node.schema = metadata.of_some_rows(self.schema)
        node.limit = count if self.limit is None else min(count, self.limit)
        return node

    def _describe_limit(self) -> str:
        return "" if self.limit is None else f", keeping the first {self.limit:,}"


class SortNode(_Reordering):
    def __init__(self, source: Node, keys: Sequence[SortKey]) -> None:
        if not keys:
            raise PlanError("sort needs at least one key")
        super().__init__(source)
        self.keys = keys

    def describe(self) -> str:
        return f"sort by {describe_keys(self.schema, self.keys)}{self._describe_limit()}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        read, unique = [key.column for key in self.keys], self.inputs[0].unique_columns
        # The input's order shows only in ties.
        shows_ties = (ordered or self.limit is not None) and not (unique and unique <= set(read))
        flow = self.inputs[0].lower(lowering, {**uses, **dict.fromkeys(read, self)}, shows_ties)
        flow.pack_carried(uses, read, lowering.lazy, "sort")
        keys = list(
            zip(flow.read(read, "sort"), (key.descending for key in self.keys), strict=True)
        )
        if flow.position is not None:  # Breaking ties by it saves a sort of its own.
            keys.append((flow.index(flow.position), False))
        flow.operator, flow.position = Sort(flow.operator, keys, self.limit), None
        flow.keep(uses)
        return flow


class ShuffleNode(_Reordering):
    def __init__(self, source: Node, seed: int | None) -> None:
        super().__init__(source)
        self.has_own_seed = seed is not None
        self.seed = secrets.randbits(63) if seed is None else operator.index(seed)

    def describe(self) -> str:
        return f"shuffle with seed {self.seed}{self._describe_limit()}"

    def lower(self, lowering: Lowering, uses: Uses, ordered: bool) -> Flow:
        flow = self.inputs[0].lower_in_order(lowering, uses)
        flow.pack_carried(uses, [], lowering.lazy, "shuffle")
        ranked = ShuffleRanks(flow.operator, self.seed)
        flow.operator = Sort(ranked, [(len(flow.slots), False)], self.limit, "shuffle")
        flow.slots.append(helper_column(ranked.schema[-1]))
        flow.keep(uses)
        return flow

"""The steps of a plan as data: what each asks of spill, and what the documentation says it gives.

The oracle is numpy on row numbers and key ranks. It shares no code with the product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import spill
from spill_stress.values import NULL, Column, Ints

Relation: TypeAlias = dict[str, Column]
Order: TypeAlias = Sequence[tuple[str, str]]


def row_count(relation: Relation) -> int:
    return len(next(iter(relation.values())).picks)


def _take(relation: Relation, rows: Ints) -> Relation:
    return {name: column.take(rows) for name, column in relation.items()}


def _sorted_rows(relation: Relation, order: Order, is_reversed: bool = False) -> Ints:
    """Stable, and nulls last. Reversing turns round the keys and the ties, but not the nulls."""
    sign = -1 if is_reversed else 1
    keys = [sign * np.arange(row_count(relation))]
    for name, direction in reversed(order):
        ranks = relation[name].ranks
        signed = ranks * (-sign if direction == "descending" else sign)
        keys.append(np.where(ranks == NULL, 2**62, signed))
    return np.lexsort(keys)


def _codes(relation: Relation, names: Sequence[str]) -> Ints:
    """Equal just where all these keys are. Pools are small enough for two to fit in a word."""
    codes = np.zeros(row_count(relation), np.int64)
    for name in names:
        codes = codes << 31 | relation[name].ranks + 1
    return codes


class Step:
    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        raise NotImplementedError

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        raise NotImplementedError


@dataclass
class Sort(Step):
    order: Order

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.sort(*self.order)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        return _take(relation, _sorted_rows(relation, self.order))


@dataclass
class Shuffle(Step):
    seed: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.shuffle(seed=self.seed)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        return _take(relation, np.argsort(_shuffle_ranks(self.seed, row_count(relation))))


def _shuffle_ranks(seed: int, count: int) -> Any:
    second = mix(first := mix(np.array([seed], np.uint64)))
    return mix(mix(np.arange(count, dtype=np.uint64) ^ first) + second)


def mix(words: Any) -> Any:
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


@dataclass
class Filter(Step):
    column: str
    below: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.filter(pc.field(self.column) < self.below)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        column = relation[self.column]
        is_kept = (column.integers < self.below) & (column.picks != NULL)
        return _take(relation, np.flatnonzero(is_kept))


@dataclass
class Limit(Step):
    count: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.limit(self.count)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        return _take(relation, np.arange(min(self.count, row_count(relation))))


@dataclass
class Select(Step):
    names: Sequence[str]

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.select(self.names)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        return {name: relation[name] for name in self.names}


@dataclass
class Distinct(Step):
    on: Sequence[str]
    keep: Any
    order: Order

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.distinct(self.on, keep=self.keep, order_by=self.order)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        best_first = _sorted_rows(relation, self.order, is_reversed=self.keep == "last")
        _, places = np.unique(_codes(relation, self.on)[best_first], return_index=True)
        return _take(relation, np.sort(best_first[places]))


@dataclass
class Group(Step):
    """`id` becomes each group's first, `n` its sum, and `carried` columns their last or a list."""

    by: Sequence[str]
    carried: Sequence[str]
    listed: Sequence[str] = ()
    list_order: Order = ()
    list_end: tuple[str, int] | None = None

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        aggregates: dict[str, Any] = {"id": ("first", "id"), "n": ("sum", "n"), "rows": "count"}
        aggregates |= {name: ("last", name) for name in self.carried}
        settings = dict([("order_by", self.list_order), *filter(None, [self.list_end])])
        aggregates |= {name: ("list", name, settings) for name in self.listed}
        return plan.group_by(self.by).aggregate(**aggregates)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        _, firsts, groups = np.unique(_codes(relation, self.by), True, True)
        rows = np.argsort(first_of_row := firsts[groups], kind="stable")
        counts = np.bincount(groups, minlength=len(firsts))[np.argsort(firsts)]
        offsets, firsts = np.append(0, np.cumsum(counts)), np.sort(firsts)

        def totals(values: Any) -> Ints:
            return np.asarray(np.diff(np.append(0, np.cumsum(values[rows]))[offsets]), np.int64)

        result = {name: relation[name].take(firsts) for name in (*self.by, "id")}
        numbers = relation["n"]
        result["n"] = Column.of_integers(
            totals(numbers.integers), totals(numbers.picks != NULL) == 0
        )
        result["rows"] = Column.of_integers(counts)
        result |= {name: relation[name].take(rows[offsets[1:] - 1]) for name in self.carried}
        rows = _sorted_rows(relation, self.list_order)
        rows = rows[np.argsort(first_of_row[rows], kind="stable")]
        if self.list_end:
            end, most = self.list_end
            places = np.arange(len(rows)) - np.repeat(offsets[:-1], counts)
            rows = rows[
                (places if end == "first" else np.repeat(counts - 1, counts) - places) < most
            ]
            offsets = np.append(0, np.cumsum(np.minimum(counts, most)))
        for name in self.listed:
            lists = pa.ListArray.from_arrays(offsets, relation[name].take(rows).values())
            result[name] = Column(lists, np.arange(len(lists)))
        return result


@dataclass
class GroupHead(Step):
    by: Sequence[str]
    order: Order
    count: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.group_by(self.by).head(self.count, order_by=self.order)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        rows = _sorted_rows(relation, [*((name, "ascending") for name in self.by), *self.order])
        _, firsts, groups = np.unique(_codes(relation, self.by)[rows], True, True)
        return _take(relation, rows[np.arange(len(rows)) - firsts[groups] < self.count])


@dataclass
class AsofJoin(Step):
    """On `n`."""

    input: int
    by: Sequence[str]
    direction: Any
    tolerance: int | None

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        settings = {"direction": self.direction, "tolerance": self.tolerance}
        return plan.join_asof(inputs[self.input], "n", by=self.by, **settings)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        right, names = inputs[self.input], (*self.by, "n")
        usable = [np.all([side[n].picks != NULL for n in names], 0) for side in (relation, right)]
        both = np.concatenate([_codes(relation, self.by), _codes(right, self.by)])
        groups = np.split(np.unique(both, return_inverse=True)[1] << 40, [row_count(relation)])
        own, theirs = groups[0] + relation["n"].integers, groups[1] + right["n"].integers
        rows = np.flatnonzero(usable[1])
        rows = rows[np.argsort(theirs[rows], kind="stable")]
        is_forward = self.direction == "forward"
        places = theirs[rows].searchsorted(own, "left" if is_forward else "right") - 1 + is_forward
        found = np.append(rows, NULL)[places]
        most = 2**39 if self.tolerance is None else self.tolerance
        is_near = usable[0] & (np.abs(np.append(theirs, 0)[found] - own) <= most)
        others = _take(right, np.where(is_near, found, NULL))
        return relation | {name: each for name, each in others.items() if name not in names}


@dataclass
class Remainder(Step):
    """Of a column of integers that are not negative."""

    name: str
    source: str
    divisor: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.with_columns({self.name: f"{self.source} % {self.divisor}"})

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        column = relation[self.source]
        made = Column.of_integers(column.integers % self.divisor, column.picks == NULL)
        return relation | {self.name: made}


@dataclass
class Map(Step):
    """A function that gives back what it is given: a column under a new name, or whole batches."""

    column: str | None
    batch_rows: int | None

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        if self.column is None:
            return plan.map_batches(lambda batch: batch, batch_rows=self.batch_rows)
        name = f"{self.column} again"
        return plan.map_batches(
            lambda batch: {name: batch[0]},
            columns=self.column,
            schema=pa.schema({name: plan.schema.field(self.column).type}),
            batch_rows=self.batch_rows,
        )

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        return relation | ({f"{self.column} again": relation[self.column]} if self.column else {})


@dataclass
class Explode(Step):
    column: str
    keeps_empty: bool

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.explode(self.column, keep_empty=self.keeps_empty)

    def lengths(self, relation: Relation) -> Ints:
        column = relation[self.column]
        return np.asarray(np.append(column.pool.value_lengths().fill_null(0), 0)[column.picks])

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        column, lengths = relation[self.column], self.lengths(relation)
        repeats = np.maximum(lengths, self.keeps_empty)
        rows = np.repeat(np.arange(len(lengths)), repeats)
        places = np.arange(len(rows)) - (np.cumsum(repeats) - repeats)[rows]
        items = np.asarray(column.pool.offsets)[column.picks[rows]] + places
        exploded = Column(column.pool.values, np.where(lengths[rows] > 0, items, NULL))
        return _take(relation, rows) | {self.column: exploded}


@dataclass
class Concat(Step):
    """The other has `id`, `n` and the keys, and otherwise names of its own."""

    input: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return spill.concat([plan, inputs[self.input]], union_by_name=True)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        sides, result = (relation, inputs[self.input]), {}
        for name, column in (sides[0] | sides[1]).items():
            picks = np.concatenate(
                [s[name].picks if name in s else np.full(row_count(s), NULL) for s in sides]
            )
            result[name] = replace(column, picks=picks)
            if name in ("id", "n"):
                values = np.concatenate([side[name].integers for side in sides])
                result[name] = Column.of_integers(values, picks == NULL)
        return result


@dataclass
class Sample(Step):
    """Of three rows in four."""

    seed: int

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.sample(0.75, seed=self.seed)

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        ranks = _shuffle_ranks(2 * self.seed, row_count(relation))
        return _take(relation, np.flatnonzero(ranks < np.uint64(3 * 2**62)))


@dataclass
class Join(Step):
    """The right side has the keys, and otherwise names of its own."""

    input: int
    on: Sequence[str]
    how: Any

    def apply(self, plan: spill.Plan, inputs: Sequence[Any]) -> spill.Plan:
        return plan.join(inputs[self.input], self.on, how=self.how)

    def match_counts(self, left: Relation, right: Relation) -> tuple[Ints, Ints, Ints]:
        """The right rows in key order; and for each left row, its first place there and count."""
        codes, wanted = _codes(right, self.on), _codes(left, self.on)
        by_key = np.argsort(codes, kind="stable")
        starts = codes[by_key].searchsorted(wanted)
        counts = codes[by_key].searchsorted(wanted, "right") - starts
        for name in self.on:
            counts[left[name].picks == NULL] = 0
        return by_key, starts, counts

    def expect(self, relation: Relation, inputs: Sequence[Relation]) -> Relation:
        left, right = relation, inputs[self.input]
        by_key, starts, counts = self.match_counts(left, right)
        if self.how in ("semi", "anti"):
            return _take(left, np.flatnonzero((counts > 0) == (self.how == "semi")))
        repeats = np.maximum(counts, self.how in ("left", "full"))
        lefts = np.repeat(np.arange(len(counts)), repeats)
        places = starts[lefts] + np.arange(len(lefts)) - (np.cumsum(repeats) - repeats)[lefts]
        rights = np.append(by_key, NULL)[np.where(counts[lefts] > 0, places, NULL)]
        if self.how in ("right", "full"):
            lone = np.setdiff1d(np.arange(len(by_key)), rights)
            lefts, rights = np.append(lefts, np.full(len(lone), NULL)), np.append(rights, lone)
        result, others = _take(left, lefts), _take(right, rights)
        for name in self.on:
            result[name].picks[lefts == NULL] = others.pop(name).picks[lefts == NULL]
        return result | others

"""Seeded random plans over random schemas, with the rows that a plain reference gives."""

import itertools
import math
import random

import pyarrow as pa
import pyarrow.compute as pc

import spill
from spill.execution.join import JOIN_TYPES
from support import reference_plans as reference
from support.random_data import random_array, random_type
from support.reference_order import sorted_rows
from support.values import rows_of


class Case:
    """A plan, and the rows that it must give. Keys are named k0 and k1; `n` is a small number."""

    def __init__(self, seed, scan=spill.scan, most_steps=3):
        self.rng = rng = random.Random(seed)
        self.scan = scan
        self.key_pools = [
            random_array(rng, random_type(rng, rng.choice([0, 0, 2]), has_order=True), 12)
            for _ in range(2)
        ]
        self.names = (f"v{number}" for number in itertools.count())
        self.plan, self.rows = self.source()
        for _ in range(rng.randint(1, most_steps)):
            rng.choice(
                [
                    self.join,
                    self.join,
                    self.group,
                    self.distinct,
                    self.sort,
                    self.shuffle,
                    self.filter,
                    self.filter_nulls,
                    self.limit,
                    self.drop,
                    self.compute,
                    self.map,
                    self.explode,
                    self.concat,
                    self.sample,
                    self.group_head,
                    self.join_asof,
                ]
            )()

    def source(self, has_number=True):
        rng, count = self.rng, self.rng.choice([0, 3, 60, 60, 60])
        weights = rng.choice([[1] * 12, [30] + [1] * 11, [0] * 6 + [1] * 6])
        columns = {
            f"k{i}": pa.chunked_array(
                [pool.slice(j, 1) for j in rng.choices(range(12), weights, k=count)], pool.type
            )
            for i, pool in enumerate(self.key_pools)
        }
        if has_number:
            columns["n"] = pa.array(
                [rng.choice([None, *range(-3, 9)]) for _ in range(count)], pa.int64()
            )
        for _ in range(
            rng.randint(1, 2)
        ):  # A null union, as an outer join would make, has no one form.
            columns[next(self.names)] = random_array(
                rng, random_type(rng, 2, has_order=True), count
            )
        table = pa.table(columns)
        return self.scan(table), rows_of(table)

    def some(self, names, least=1):
        return self.rng.sample(names, self.rng.randint(least, min(2, len(names))))

    def order(self, least):
        return [
            (name, self.rng.choice(["ascending", "descending"]))
            for name in self.some(self.plan.schema.names, least)
        ]

    def join(self):
        other, rows = self.source(has_number=False)
        on, how = self.some(["k0", "k1"]), self.rng.choice(JOIN_TYPES)
        self.rows = reference.joined(self.plan.schema, self.rows, other.schema, rows, on, how)
        self.plan = self.plan.join(other, on=on, how=how, suffix=f"_{next(self.names)}")
        if len(self.rows) > 1500:
            self.plan, self.rows = self.plan.limit(1500), self.rows[:1500]

    def group(self):
        by, names = self.some(["k0", "k1"]), self.plan.schema.names
        functions = "count", "count_distinct", "min", "max", "first", "last", "list"
        aggregates = {name: ("last", name) for name in ("k0", "k1") if name not in by}
        aggregates["n"] = self.rng.choice(["count", ("sum", "n")])
        aggregates |= {
            next(self.names): (self.rng.choice(functions), self.rng.choice(names)) for _ in range(3)
        }
        end = self.rng.choice([{}, {"first": 2}, {"last": 1}, {"last": 3}])
        settings = {"order_by": self.order(0), **end}
        aggregates[next(self.names)] = "list", self.rng.choice(names), settings
        self.rows = reference.grouped(self.plan.schema, self.rows, by, aggregates)
        self.plan = self.plan.group_by(*by).aggregate(**aggregates)

    def group_head(self):
        by, order, count = self.some(["k0", "k1"]), self.order(0), self.rng.choice([0, 1, 2, 5, 99])
        self.rows = reference.group_heads(self.plan.schema, self.rows, by, order, count)
        self.plan = self.plan.group_by(by).head(count, order_by=order)

    def join_asof(self):
        other, rows = self.source()
        settings = {
            "on": "n",
            "by": self.some(["k0", "k1"], 0),
            "direction": self.rng.choice(["backward", "forward"]),
            "tolerance": self.rng.choice([None, None, 0, 2]),
        }
        self.rows = reference.joined_asof(
            self.plan.schema, self.rows, other.schema, rows, **settings
        )
        self.plan = self.plan.join_asof(other, **settings, suffix=f"_{next(self.names)}")

    def distinct(self):
        on, keep, order = (
            self.some(self.plan.schema.names),
            self.rng.choice(["first", "last"]),
            self.order(0),
        )
        self.rows = reference.distinct(self.plan.schema, self.rows, on, keep, order)
        self.plan = self.plan.distinct(on, keep=keep, order_by=order)

    def sort(self):
        order = self.order(1)
        self.plan, self.rows = (
            self.plan.sort(*order),
            sorted_rows(self.plan.schema, self.rows, order),
        )

    def shuffle(self):
        seed = self.rng.randint(-(2**63), 2**64)
        self.plan, self.rows = self.plan.shuffle(seed=seed), reference.shuffled(self.rows, seed)

    def filter(self):
        index = self.plan.schema.get_field_index("n")
        self.rows = [row for row in self.rows if row[index] is not None and row[index] > 1]
        self.plan = self.plan.filter(pc.field("n") > 1)

    def filter_nulls(self):
        names = self.some(self.plan.schema.names, 2)
        tests = [(self.plan.schema.get_field_index(n), self.rng.random() < 0.2) for n in names]
        is_all = self.rng.random() < 0.7
        terms = [
            f"{name} IS {'' if null else 'NOT'} NULL"
            for name, (_, null) in zip(names, tests, strict=True)
        ]
        self.plan = self.plan.filter((" AND " if is_all else " OR ").join(terms))
        self.rows = [
            row
            for row in self.rows
            if (all if is_all else any)((row[index] is None) == null for index, null in tests)
        ]

    def limit(self):
        count = self.rng.choice([0, 1, 20, 10**6])
        self.plan, self.rows = self.plan.limit(count), self.rows[:count]

    def drop(self):
        names = [
            name
            for name in self.plan.schema.names
            if name in ("k0", "k1", "n") or self.rng.random() < 0.5
        ]
        self.rng.shuffle(names)
        indices = [self.plan.schema.get_field_index(name) for name in names]
        self.plan, self.rows = (
            self.plan.select(*names),
            [tuple(row[i] for i in indices) for row in self.rows],
        )

    def compute(self):
        index = self.plan.schema.get_field_index("n")
        self.plan = self.plan.with_columns({"n": "n % 5 - 1", next(self.names): "n IS NULL"})
        self.rows = [
            (
                *row[:index],
                n if n is None else int(math.fmod(n, 5)) - 1,
                *row[index + 1 :],
                n is None,
            )
            for row in self.rows
            for n in [row[index]]
        ]

    def map(self):
        if self.rng.random() < 0.5:
            self.plan = self.plan.map_batches(lambda batch: batch, batch_rows=7)
            return
        index, name = self.rng.randrange(len(self.plan.schema)), next(self.names)
        field = self.plan.schema[index]
        self.plan = self.plan.map_batches(
            lambda batch: {name: batch[0]}, columns=field.name, schema=pa.schema({name: field.type})
        )
        self.rows = [(*row, row[index]) for row in self.rows]

    def explode(self):
        index, name = self.plan.schema.get_field_index("n"), next(self.names)
        lists = "CASE WHEN n > 4 THEN [n, NULL, 7] WHEN n > 0 THEN [n][2:] END"
        keep_empty = self.rng.random() < 0.5
        self.plan = self.plan.with_columns({name: lists}).explode(name, keep_empty=keep_empty)
        self.rows = [
            (*row, item)
            for row in self.rows
            for item in ([row[index], None, 7] if (row[index] or 0) > 4 else [None] * keep_empty)
        ]

    def concat(self):
        other, rows = self.source()
        self.rng.choice([self.sort, self.filter])()
        if self.rng.random() < 0.5:
            other, rows = self.plan.shuffle(seed=1), reference.shuffled(self.rows, 1)
        sides = (self.plan.schema.names, self.rows), (other.schema.names, rows)
        self.plan = spill.concat([self.plan, other], union_by_name=True)
        self.rows = [
            tuple(map(dict(zip(names, row, strict=True)).get, self.plan.schema.names))
            for names, rows in sides
            for row in rows
        ]

    def sample(self):
        seed = self.rng.randint(-(2**63), 2**64)
        ranks = reference.ranks(len(self.rows), 2 * seed)
        self.plan = self.plan.sample(0.75, seed=seed)
        self.rows = [row for row, rank in zip(self.rows, ranks, strict=True) if rank < 3 * 2**62]

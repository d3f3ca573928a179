"""From one seed to a whole case: schema, data, skew, plan, limit, options and output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spill_stress import steps
from spill_stress.steps import Relation, Step, row_count
from spill_stress.values import (
    KEY_KINDS,
    NULL,
    PAYLOAD_KINDS,
    POOL_VARIANTS,
    SKEWS,
    Column,
    Rng,
    key_pool,
    mean_bytes,
    payload_pool,
    skewed_picks,
)

T = TypeVar("T")
KEYS = "k0", "k1"
FILE_FORMATS = "parquet", "arrow", "arrows", "spill"
TEXT_FORMATS = "jsonl", "csv"
FOLDER_KEY = "part"
_JOINS = "inner", "inner", "left", "right", "full", "semi", "anti"
_STEP_KINDS = (
    *("sort", "sort", "join", "join", "group", "group", "distinct", "shuffle", "filter", "cut"),
    *("head", "asof", "concat", "reshape", "reshape"),
)
_NUMBERS = 1000  # `n` is below this.
# A tiny case takes a tenth of a second, a measured one a second or two, and a child ten.
_SIZES = {"tiny": 0.983, "measured": 0.015, "child": 0.002}
_OPERATOR_SIZES = {"tiny": 0.94, "child": 0.06}
# A tiny case's table against its limit. The largest take most of the time, so they are few.
_TINY_SCALES = {0: 0.05, 0.01: 0.15, 0.03: 0.2, 0.1: 0.25, 0.3: 0.2, 0.6: 0.1, 1.2: 0.05}
_MAX_GROWTH = 3
_STEP_BYTES = 200_000
_HOLDERS = {steps.Sort: 1, steps.Shuffle: 1, steps.Group: 2, steps.Join: 3, steps.Distinct: 3}
_HOLDERS |= {steps.GroupHead: 2, steps.AsofJoin: 3}
_WRITERS = "pyarrow", "pyarrow", "pyarrow", "pyarrow 1", "duckdb", "polars"


@dataclass(frozen=True)
class Layout:
    """How an input is handed to the plan."""

    kind: str
    """"table", "stream", or one of the file formats."""
    batch_rows: int
    files: int = 1
    compression: str | None = None
    writer: str = "pyarrow"
    """Of Parquet."""
    page_bytes: int = 1 << 20
    schema: pa.Schema | None = field(default=None, repr=False)
    """Of text, which does not state its types."""


@dataclass(frozen=True)
class Job:
    """All that it takes to run a case, once its inputs exist."""

    layouts: Sequence[Layout]
    steps: Sequence[Step]
    limit_bytes: int
    output: str
    """"reader", or one of the file formats."""
    options: dict[str, Any] = field(default_factory=dict)
    output_options: dict[str, Any] = field(default_factory=dict)
    is_late: bool = True
    max_open_files: int | None = None
    is_harassed: bool = False
    """Whether everything is made to spill at each batch, so that a small job takes every path."""
    is_measured: bool = False
    """Whether what it adds to the resident size of a warm process is held against the limit."""
    is_child: bool = False
    """Whether it runs in a process of its own, all of which the limit then covers."""
    operator: str | None = None
    """A user's, which takes the place of the steps."""


@dataclass(frozen=True)
class Case:
    job: Job
    inputs: Sequence[Relation]
    expected: Relation


def choose(rng: Rng, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]


def some(rng: Rng, choices: Sequence[T], least: int, most: int) -> list[T]:
    count = rng.integers(min(least, len(choices)), min(most, len(choices)) + 1)
    return [choices[index] for index in rng.permutation(len(choices))[:count]]


class Tables:
    """Makes relations that share their keys."""

    def __init__(self, rng: Rng, nbytes: int, payload_kinds: Sequence[str] | None = None) -> None:
        self._rng, self._nbytes, self._payload_kinds = rng, nbytes, payload_kinds
        self._keys: dict[str, Column] = {}

    def make(self, prefix: str = "", share: float = 1, keys: Sequence[str] = KEYS) -> Relation:
        rng = self._rng
        kinds = self._payload_kinds or some(rng, list(PAYLOAD_KINDS), 0, 4)
        if self._payload_kinds is None and rng.random() < 0.06:
            width = choose(rng, [20] * 7 + [150])
            kinds = [choose(rng, ["float", "date", "bool"]) for _ in range(width)]
        pools = [payload_pool(kind, int(rng.integers(POOL_VARIANTS))) for kind in kinds]
        count = int(share * self._nbytes / (100 + sum(mean_bytes(pool) for pool, _ in pools)))
        for name in () if self._keys else KEYS:
            distinct = choose(rng, [1, 40, count // 10 + 1, count + 1, count + 1])
            self._keys[name] = key_pool(rng, choose(rng, list(KEY_KINDS)), distinct)

        numbers = rng.integers(0, _NUMBERS, count)
        relation = {
            f"{prefix}id": Column.of_integers(np.arange(count)),
            f"{prefix}n": Column.of_integers(numbers, rng.random(count) < 0.05),
        }
        for name in keys:
            picks = skewed_picks(rng, choose(rng, SKEWS), len(self._keys[name].pool), count)
            relation[name] = replace(self._keys[name], picks=picks)
        for number, (pool, dress) in enumerate(pools):
            picks = np.where(rng.random(count) < 0.05, NULL, rng.integers(0, len(pool), count))
            relation[f"{prefix}v{number}"] = Column(pool, picks, None, dress)
        return relation


def size_of_case(seed: int, operator: str | None = None) -> str:
    sizes = _OPERATOR_SIZES if operator else _SIZES
    return str(np.random.default_rng([seed, 2]).choice(list(sizes), p=list(sizes.values())))


def make_case(seed: int, operator: str | None = None) -> Case:
    rng, size = np.random.default_rng(seed), size_of_case(seed, operator)
    is_child, is_tiny = size == "child", size == "tiny"
    if is_tiny:
        limit_bytes = int(2e6 * 2 ** rng.uniform(0.5, 4) if operator else 8e5 * 1.5 ** rng.random())
        scale = float(rng.choice(list(_TINY_SCALES), p=list(_TINY_SCALES.values())))
    else:
        limit_bytes = int(rng.uniform(200e6, 300e6) if is_child else rng.uniform(24e6, 40e6))
        scale = rng.uniform(0.3, 1.2)
    tables = Tables(rng, int(limit_bytes * scale * rng.uniform(0.7, 1.3)))

    inputs, plan = [relation := tables.make()], []
    for _ in range(0 if operator else choose(rng, [0, 1, 1, 1, 2, 2, 3])):
        plan.append(step := _random_step(rng, relation, tables, inputs))
        relation = step.expect(relation, inputs)
        if (nbytes := _bytes_of(relation)) > _MAX_GROWTH * limit_bytes:  # A join repeats wide rows.
            plan.append(step := steps.Limit(row_count(relation) * limit_bytes // nbytes))
            relation = step.expect(relation, inputs)

    if is_tiny and not operator:  # Each step has minimums, and most cases should be admitted.
        limit_bytes += _STEP_BYTES * sum(_HOLDERS.get(type(step), 0) for step in plan)
    layouts = [_random_layout(rng, each, size) for each in inputs]
    output = choose(rng, [*FILE_FORMATS, *_text_formats(relation), *["reader", "reader"] * is_tiny])
    options = {
        "spill_codec": choose(rng, ["auto", "auto", "none", "lz4", "zstd", "snappy"]),
        "lazy": choose(rng, ["auto", "auto", "always", "never"]),
        "threads": choose(rng, [1, 2, 2, 3, 4, 8, 16]),
    }
    output_options: dict[str, Any] = {
        "compression": choose(rng, [None, None, "zstd", _other_codec(output)])
    }
    if rng.random() < 0.25:
        output_options["max_file_size"] = limit_bytes // choose(rng, [2, 10])
    if rng.random() < 0.2 and "id" in relation:
        output_options |= {"partition_by": "id", "partitions": choose(rng, [1, 3, 3, 3, 40])}
    elif rng.random() < 0.1 and output != "reader" and not operator:
        plan.append(step := steps.Remainder(FOLDER_KEY, "id", choose(rng, [1, 3, 3, 3, 40])))
        relation = steps.Sort([(FOLDER_KEY, "ascending")]).expect(step.expect(relation, inputs), [])
        output_options["partition_by"] = FOLDER_KEY
    job = Job(
        layouts,
        plan,
        limit_bytes,
        output,
        options,
        {} if output == "reader" else output_options,
        is_late=rng.random() < 0.85,
        max_open_files=choose(rng, [None, None, 1, 5]),
        is_harassed=is_tiny and rng.random() < 0.3,
        is_measured=size == "measured",
        is_child=is_child,
    )
    if output == "parquet" and rng.random() < 0.2:
        output_options["row_group_size"] = row_count(relation) // choose(rng, [1, 2, 9]) + 1
    if operator:
        stream = Layout("arrows" if is_child else "stream", choose(rng, [50, 200]))
        job = Job([stream], [], limit_bytes // 2 if is_child else 4 * limit_bytes, "reader")
        job = replace(job, is_child=is_child, operator=operator)
    return Case(job, inputs, relation)


def _bytes_of(relation: Relation) -> int:
    texts = (column for column in relation.values() if pa.types.is_string(column.pool.type))
    return 8 * len(relation) * row_count(relation) + sum(
        int(np.append(pc.binary_length(c.pool).fill_null(0), 0)[c.picks].sum()) for c in texts
    )


def _schema_of(relation: Relation) -> pa.Schema:
    return pa.schema({name: each.dress(each.values(0, 0)).type for name, each in relation.items()})


def _text_formats(relation: Relation) -> Sequence[str]:
    """Those that keep every bit of it, which a NaN's or a dictionary's order would not survive."""
    types = _schema_of(relation).types
    if not row_count(relation) or re.search("float|double|ordered=1", str(types)):
        return ()
    return TEXT_FORMATS[:1] * 2 if any(map(pa.types.is_nested, types)) else TEXT_FORMATS


def _other_codec(kind: str) -> str:
    return "gzip" if kind in TEXT_FORMATS else "lz4"


def _random_layout(rng: Rng, relation: Relation, size: str) -> Layout:
    in_memory = ["table", "table", "stream"] * (size != "child")
    kind = choose(rng, [*FILE_FORMATS, "parquet", *_text_formats(relation), *in_memory])
    rows = row_count(relation) // choose(rng, [1, 1, 3, 3, 7, 7, 60]) + 1
    # A compressed batch of Arrow's has to fit in memory, which is not what is being tested.
    can_compress = kind in ("parquet", "spill", *TEXT_FORMATS) or rows * 50 < row_count(relation)
    compression = choose(rng, [None, "zstd", _other_codec(kind)]) if can_compress else None
    page_bytes = choose(rng, [2000, 20_000] if size == "tiny" else [20_000, 1 << 20])
    files = choose(rng, [1] * 8 + [3, 3, 3, 20])
    schema = _schema_of(relation) if kind in TEXT_FORMATS else None
    return Layout(kind, rows, files, compression, choose(rng, _WRITERS), page_bytes, schema)


def _random_step(rng: Rng, relation: Relation, tables: Tables, inputs: list[Relation]) -> Step:
    """Every step leaves `id`, `n` and the keys for the next."""
    keys, count = some(rng, KEYS, 1, 2), row_count(relation)
    payload = [name for name in relation if name not in ("id", "n", "rows", *KEYS)]

    def order(least: int) -> steps.Order:
        names = some(rng, [*KEYS, "n", "id"], least, 3)
        return [(name, choose(rng, ["ascending", "descending"])) for name in names]

    match choose(rng, _STEP_KINDS):
        case "sort":
            return steps.Sort(order(1))
        case "shuffle":
            return steps.Shuffle(int(rng.integers(2**63)))
        case "distinct":
            return steps.Distinct(keys, choose(rng, ["first", "last"]), order(0))
        case "group":
            end = choose(rng, [None, ("first", 1), ("last", 3), ("last", 50)])
            listed = some(rng, payload, 0, 1) if end or _largest_group(relation, keys) < 300 else []
            carried = [name for name in (*KEYS, *payload) if name not in (*keys, *listed)]
            return steps.Group(keys, carried, listed, order(0), end)
        case "head":
            return steps.GroupHead(keys, order(0), choose(rng, [1, 3, 100]))
        case "asof":
            by, prefix = some(rng, KEYS, 0, 2), f"r{len(inputs)}"
            right = tables.make(prefix, choose(rng, [0.001, 0.5, 1]), by)
            inputs.append({"n": right.pop(f"{prefix}n"), **right})
            direction = choose(rng, ["backward", "forward"])
            return steps.AsofJoin(len(inputs) - 1, by, direction, choose(rng, [None, 0, 50]))
        case "concat":
            other = tables.make(prefix := f"r{len(inputs)}", choose(rng, [0.001, 0.5]))
            inputs.append({"id": other.pop(f"{prefix}id"), "n": other.pop(f"{prefix}n"), **other})
            return steps.Concat(len(inputs) - 1)
        case "reshape":
            return _reshaping_step(rng, relation, payload)
        case "filter" if rng.random() < 0.5:
            return steps.Filter("id", int(rng.integers(count + 1)))
        case "filter":
            return steps.Filter("n", choose(rng, [0, 10, 500, _NUMBERS]))
        case "cut" if rng.random() < 0.5:
            return steps.Limit(choose(rng, [0, 10, count // 2]))
        case "cut":
            return steps.Select(some(rng, ["id", "n", *KEYS, *some(rng, payload, 0, 2)], 6, 6))
    right = tables.make(f"r{len(inputs)}", choose(rng, [0.001, 0.5, 1]), keys)
    join = steps.Join(len(inputs), keys, choose(rng, _JOINS))
    inputs.append(right)
    if join.match_counts(relation, right)[2].sum() > 2 * count + row_count(right):
        # Skewed keys on both sides multiply, so keep just a row or two of each on the right.
        ends = (steps.Distinct(keys, keep, []).expect(right, []) for keep in ("first", "last"))
        rows = np.unique(np.concatenate([end[f"r{join.input}id"].integers for end in ends]))
        inputs[-1] = {name: column.take(rows) for name, column in right.items()}
    return join


def _reshaping_step(rng: Rng, relation: Relation, payload: Sequence[str]) -> Step:
    lists = [name for name in payload if pa.types.is_list(relation[name].pool.type)]
    if lists and rng.random() < 0.7:
        explode = steps.Explode(choose(rng, lists), rng.random() < 0.5)
        if explode.lengths(relation).sum() <= 10 * row_count(relation):
            return explode
    choices = [
        steps.Remainder("n", "id", _NUMBERS),
        steps.Sample(int(rng.integers(2**62))),
        steps.Map(choose(rng, [None, *payload]), choose(rng, [None, 100])),
    ]
    return choose(rng, choices)


def _largest_group(relation: Relation, keys: Sequence[str]) -> int:
    return int(steps.Group(keys, []).expect(relation, [])["rows"].integers.max(initial=0))

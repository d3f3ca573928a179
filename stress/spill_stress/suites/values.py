"""Types that get refused or changed, rows that go silently wrong, and weak shuffles."""

import importlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spill_stress import steps
from spill_stress.suites.bench import Bench, check, hard_case
from spill_stress.tables import as_table, difference, read_output
from spill_stress.values import KEY_KINDS, NULL, PAYLOAD_KINDS, Column, key_pool


def _carrying(bench: Bench, rows: int, kinds: list[str], prefix: str = "") -> steps.Relation:
    relation = {}
    for kind in kinds:
        pool, dress = PAYLOAD_KINDS[kind](bench.rng)
        picks = bench.rng.integers(NULL, len(pool), rows)
        relation[prefix + kind] = Column(pool, picks, None, dress)
    return relation


def _gives(bench: Bench, words: str, expected: steps.Relation, output: str = "out.arrows") -> None:
    wrong = difference(read_output(bench.spill(words, output)), expected)
    check(wrong is None, f"the rows are right, but {wrong}")


@hard_case
def full_join_of_rare_types(bench: Bench) -> None:
    """A full join that spills tensors, maps, lists of structs and nulls."""
    rows, kinds = 700_000, ["tensor", "map", "events", "null"]
    keys = Column.of_integers(np.arange(2 * rows))
    sides = [
        {
            "key": keys.take(bench.rng.permutation(2 * rows)[:rows]),
            **_carrying(bench, rows, kinds, p),
        }
        for p in ("", "other_")
    ]
    left, right = (as_table(side, 5000) for side in sides)
    words = (
        f"join {bench.save(left, 'a.arrows')} {bench.save(right, 'b.arrows')} --on key --how full"
    )
    _gives(bench, words, steps.Join(1, ["key"], "full").expect(sides[0], sides))
    types = next(read_output(bench.outputs / "out.arrows")).schema.types
    check(types == left.schema.types + right.schema.types[1:], "the types are unchanged")
    check(bench.stats["spilled_bytes"], "it spilled")


@hard_case
def four_kinds_of_nothing(bench: Bench) -> None:
    """A null list, an empty one, a list of nulls and a null struct stay apart, in DuckDB too."""
    duckdb = importlib.import_module("duckdb")
    kinds = pa.array([{"v": None}, {"v": []}, {"v": [None, None]}, None, {"v": [1.5, 2.5]}])
    rows = 300_000
    table = bench.table(rows, x=kinds.take(np.arange(rows) % 5), emb=bench.embeddings(rows))
    bench.sorts(table, bench.save(table), output="out.parquet")
    found = duckdb.read_parquet(str(bench.outputs / "out.parquet")).select("id % 5 AS kind, x")
    seen = [value for _, value in found.distinct().order("kind").fetchall()]
    check(seen == kinds.to_pylist(), f"DuckDB sees the five values, not {seen}")


@hard_case
def changing_dictionaries(bench: Bench) -> None:
    """Batches that each have their own dictionary, and views inside lists."""
    rows, keys = 3_000_000, key_pool(bench.rng, "dictionary", 2000)
    words = PAYLOAD_KINDS["text"](bench.rng)[0]
    lists = pa.ListArray.from_arrays(np.arange(len(words) + 1), words)
    relation = {
        "key": Column(keys.pool, bench.rng.integers(0, 2000, rows), keys.pool_ranks, keys.dress),
        "id": (ids := Column.of_integers(np.arange(rows))),
        "n": ids,
        "views": Column(lists, bench.rng.integers(0, len(lists), rows), None, _with_views),
    }
    source = bench.save(as_table(relation, 10_000), "in.arrows")
    _gives(bench, f"sort {source} --by key", steps.Sort([("key", "")]).expect(relation, []))
    check(bench.stats["spilled_bytes"], "it spilled")
    aggregates = "--agg id=first:id --agg n=sum:n --agg rows=count --agg views=last:views"
    expected = steps.Group(["key"], ["views"]).expect(relation, [])
    _gives(bench, f"group {source} --by key {aggregates}", expected)


def _with_views(lists: pa.Array) -> pa.Array:
    return lists.cast(pa.list_(pa.string_view()))


_SLICED = """
import sys, pyarrow as pa, spill
batches = pa.ipc.open_stream(pa.OSFile(sys.argv[1]))
slices = pa.RecordBatchReader.from_batches(batches.schema, (each.slice(3, 50) for each in batches))
print(spill.scan(slices).sort("key").write(sys.argv[2], memory="30MB", lazy=sys.argv[3]).runs)
"""


@hard_case
def slices(bench: Bench) -> None:
    """Nullable bools, lists, structs and tensors, in batches sliced at 3 for 50."""
    rows = 60 * 2000
    relation = {"key": Column.of_integers(bench.rng.permutation(rows))}
    relation |= _carrying(bench, rows, ["bool", "tokens", "events", "tensor"])
    bench.save(as_table(relation, 60), "in.arrows")
    kept = np.flatnonzero((np.arange(rows) - 3) % 60 < 50)
    expected = steps.Sort([("key", "")]).expect({n: c.take(kept) for n, c in relation.items()}, [])
    for lazy in ("always", "never"):
        output = bench.outputs / f"{lazy}.arrows"
        check(int(bench.script(_SLICED, bench.folder / "in.arrows", output, lazy)), "it spilled")
        wrong = difference(read_output(output), expected)
        check(wrong is None, f"the rows are right, but {wrong}")


@hard_case
def awkward_keys(bench: Bench) -> None:
    """Long shared prefixes, empty strings and zero bytes, NaNs and -0.0, the integer extremes."""
    rows = 700_000
    for kind in KEY_KINDS.keys() & {"string", "float", "int"}:
        keys = key_pool(bench.rng, kind, 50_000)
        ends = np.r_[NULL:6, len(keys.pool) - 3 : len(keys.pool)]
        zeros = (
            np.flatnonzero(np.diff(np.asarray(keys.pool_ranks)) == 0)[0] if kind == "float" else 0
        )
        special = bench.rng.choice(np.r_[ends, zeros, zeros + 1], rows)
        picks = np.where(np.arange(rows) % 2, special, bench.rng.integers(0, len(keys.pool), rows))
        relation = {"key": Column(keys.pool, picks, keys.pool_ranks)}
        relation |= {
            "id": Column.of_integers(np.arange(rows)),
            **_carrying(bench, rows, ["embedding"]),
        }
        source = bench.save(as_table(relation, 5000), "in.arrows")
        for way in ("ascending", "descending"):
            expected = steps.Sort([("key", way)]).expect(relation, [])
            _gives(bench, f"sort {source} --by key:{way}", expected)


@hard_case
def shuffle_across_files(bench: Bench) -> None:
    """A million ids in 100 files: the first 10,000 rows have about 100 from each."""
    for number in range(100):
        ids = np.arange(10_000) + 10_000 * number
        bench.save(pa.table({"id": ids}), f"in/{number}.parquet")
    output = bench.spill(f"shuffle {bench.folder}/in --seed 1", "out.parquet")
    ids = pq.read_table(output)["id"].to_numpy()
    check(np.array_equal(np.sort(ids), np.arange(10**6)), "every id is there once")
    counts = np.bincount(ids[:10_000] // 10_000, minlength=100)
    # Chi-squared with 99 degrees of freedom, between its one-in-a-million points.
    check(46 < ((counts - 100) ** 2 / 100).sum() < 181, f"{counts} are about 100 each")

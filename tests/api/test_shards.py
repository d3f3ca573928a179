"""A shard of a shuffle has the rows that it would have had, for its own share of the work."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from spill.api.epochs import Steps
from spill.batches.ranks import RankRange, ranks_of
from spill.formats.reading import Meter
from support.files import each_format, write_file
from support.plans import collect, workload

TABLE = workload("nested", 3)
DOUBLED = pa.schema({"doubled": pa.int64()})


def doubled(batch):
    return {"doubled": pc.multiply(batch["id"], 2)}


STRETCHED = {
    "scan": lambda plan: plan,
    "part of a scan": lambda plan: plan.limit(2000).rename(id="rank").drop("key"),
    "computed": lambda plan: plan.with_columns(rank="id + 1", id="-id"),
    "function": lambda plan: plan.map_batches(doubled, columns="id", schema=DOUBLED),
    "concat": lambda plan: spill.concat([plan.limit(99), plan]),
    "shuffled": lambda plan: plan.shuffle(seed=9).limit(1500),
}
STRIDED = {
    "filter": lambda plan: plan.filter("score < 0.7"),
    "sample": lambda plan: plan.sample(0.6, seed=1).with_columns(n="len(tokens)"),
    "join": lambda plan: plan.join(plan.select("id").filter("id % 3 > 0"), on="id"),
    "distinct": lambda plan: plan.with_columns(key="key % 1000").distinct("key"),
}


@pytest.mark.parametrize("name", STRETCHED | STRIDED)
@each_format
@pytest.mark.sampled(7)
def test_shards_are_parts_of_the_whole_shuffle(name, suffix, tmp_path, manager):
    source = spill.scan(write_file(tmp_path / f"t{suffix}", TABLE, 500))
    plan = (STRETCHED | STRIDED)[name](source).shuffle(seed=-4).drop("score")
    count, memory = len(whole := collect(plan)), manager("12MB")
    for rank, skipped in (0, 0), (1, 0), (2, 301), (2, count):
        rows = range(count * rank // 3, count * (rank + 1) // 3)
        rows = (range(rank, count, 3) if name in STRIDED else rows)[skipped:]
        shard = collect(plan, memory, shard=(rank, 3), skip_rows=skipped)
        assert shard.equals(whole.take(np.array(rows, np.int64)))
    assert collect(plan, memory, skip_rows=700).equals(whole[700:])
    assert collect(plan.limit(70), memory).equals(whole[:70])


@pytest.mark.parametrize("count", [1, 2, 4097, 100_000])
def test_a_range_of_ranks_has_exactly_its_places(count):
    rng, order = np.random.default_rng(count), ranks_of(np.arange(count), 5).argsort()
    for start, last in [(0, count - 1), *np.sort(rng.integers(count, size=(5, 2)))]:
        ranks = RankRange(5, count, range(start, last + 1))
        assert np.array_equal(
            ranks.find(ranks.ranks(range(count))), np.sort(order[start : last + 1])
        )


@pytest.mark.parametrize("name", ["scan", "filter"])
@pytest.mark.heavy
def test_a_shard_spills_only_its_share(name, tmp_path, manager):
    def spilled_bytes(**options):
        with plan.to_reader(memory=(memory := manager("8MB")), lazy="always", **options) as reader:
            reader.read_next_batch()
            return memory.report().peak_disk_bytes

    source = spill.scan(write_file(tmp_path / "t.spill", workload("embeddings", 48), 200))
    plan = (STRETCHED | STRIDED)[name](source).shuffle(seed=1)
    whole_bytes = spilled_bytes()
    assert 0 < spilled_bytes(shard=(3, 4)) < 0.32 * whole_bytes
    assert 0 < spilled_bytes(skip_rows=plan.count() * 3 // 4) < 0.32 * whole_bytes


def test_the_other_shards_rows_are_neither_read_nor_given_to_a_function(tmp_path, monkeypatch):
    read, given, add = [], [], Meter.add
    monkeypatch.setattr(
        Meter, "add", lambda m, name, n: read.append(n * name.endswith("rows")) or add(m, name, n)
    )
    plan = spill.scan(write_file(tmp_path / "t.parquet", TABLE[:2400], 400)).map_batches(
        lambda batch: given.append(len(batch)) or doubled(batch), columns="id", schema=DOUBLED
    )
    shard = collect(plan.shuffle(seed=2), shard=(5, 8), skip_rows=100)
    assert len(shard) == sum(read) == sum(given) == 200


@pytest.mark.parametrize("name", ["scan", "filter", "join", "distinct"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_drop_last_gives_every_shard_as_many_full_batches(name, is_shuffled):
    plan = (STRETCHED | STRIDED)[name](spill.scan(TABLE[:100].select(["id", "key", "score"])))
    plan = plan.shuffle(seed=1) if is_shuffled else plan
    count = plan.count()
    # With the second, some shards have just enough rows for a batch that the others lack.
    for world, rows, skipped in (3, 4, 0), (7, count // 7 + 1, 0), (2, 4, 6), (1, 9, 0), (1, 9, 2):
        for rank in range(world):
            options = {"shard": (rank, world), "skip_rows": skipped}
            batches = list(plan.to_reader(batch_rows=rows, drop_last=True, **options))
            assert list(map(len, batches)) == [rows] * ((count // world - skipped) // rows)
            expected = collect(plan, **options)[: rows * len(batches)]
            assert pa.Table.from_batches(batches, plan.schema).equals(expected)


def test_drop_last_says_what_it_needs():
    with pytest.raises(spill.PlanError, match="needs batch_rows"):
        spill.scan(TABLE).to_reader(drop_last=True)
    once = spill.scan(TABLE.to_reader())
    with pytest.raises(spill.PlanError, match="read only once"):
        collect(once, batch_rows=1000, drop_last=True, shard=(0, 2))
    assert len(collect(once, batch_rows=1000, drop_last=True)) == len(TABLE) // 1000 * 1000


def test_a_plan_that_gives_other_rows_than_were_counted_is_an_error():
    runs = iter(range(1, 99))
    plan = spill.scan(TABLE[:9]).map_batches(lambda batch: batch[next(runs) :]).shuffle(seed=1)
    with pytest.raises(spill.InputError, match=r"8 rows when they were counted, and \d now"):
        collect(plan, batch_rows=2, drop_last=True, shard=(0, 2))


@pytest.mark.parametrize("batch_rows", [1, 2, 4])
def test_even_steps_leave_a_row_out_only_if_a_batch_would_be_empty(batch_rows):
    for total, world in np.ndindex(30, 4):
        ranks = [Steps.of(total, r, world + 1, batch_rows, True, False) for r in range(world + 1)]
        assert len({each.count for each in ranks}) == 1
        assert all(each.count <= len(each.rows) <= each.count * batch_rows for each in ranks)
        rows = [row for each in ranks for row in each.rows]
        if batch_rows > 1 and total > world:
            assert rows == list(range(total))
        assert len(set(rows)) == len(rows) >= total - world

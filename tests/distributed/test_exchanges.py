"""What crosses between tasks, and how evenly."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.execution.exchange.blocks import BlockWriter, MapOutput, Routed
from spill.execution.exchange.skew import parcels_of
from spill.runtime.job import Job
from spill.runtime.options import RunOptions
from support.files import write_file
from support.plans import collect

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
    pytest.mark.xdist_group("cluster"),
]
ROWS, RNG = 40_000, np.random.default_rng(0)
USERS = np.where(RNG.random(ROWS) < 0.9, 7, RNG.integers(0, 40, ROWS))


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """Nine rows in ten are one user's."""
    vectors = pa.FixedSizeListArray.from_arrays(RNG.integers(0, 2**20, 4 * ROWS), 4)
    table = pa.table({"id": RNG.permutation(ROWS), "user": USERS, "vector": vectors})
    return spill.scan(write_file(tmp_path_factory.mktemp("events") / "in.parquet", table, 1000))


@pytest.fixture
def users():
    return spill.scan(pa.table({"user": range(3, 50), "since": range(47)}))


def run(plan, client, folder, **options):
    """Its figures, and the largest share of its rows that one task wrote."""
    stats = plan.write(f"{folder}/out/", client=client, **options)
    found, expected = (each.sort(*each.schema.names) for each in (spill.scan(folder / "out"), plan))
    assert collect(found).to_pylist() == collect(expected).to_pylist()
    return stats, max(pq.read_metadata(file).num_rows for file in stats.files) / stats.rows


@pytest.mark.parametrize(
    "reduce",
    [
        lambda plan: plan.group_by("user").aggregate(n="count", mean=("mean", "vector")),
        lambda plan: plan.distinct("user", keep="last"),
        lambda plan: plan.group_by("user").aggregate(
            ids=("list", "id", {"order_by": "id", "last": 3})
        ),
    ],
)
@pytest.mark.sampled(3)
def test_few_keys_are_reduced_before_they_are_exchanged(reduce, client, events, tmp_path):
    stats, _ = run(reduce(events), client, tmp_path)
    assert 0 < stats.exchanged_bytes < 0.06 * stats.input_bytes


@pytest.mark.slow
def test_only_a_final_sum_can_overflow(client, events, tmp_path):
    plan = events.with_columns(all="0", n="9000000000000000000 * (id % 2 * 2 - 1)").sort("n")
    plan.group_by("all").aggregate(n=("sum", "n")).write(tmp_path / "out.arrow", client=client)
    assert collect(spill.scan(tmp_path / "out.arrow")).to_pylist() == [{"all": 0, "n": 0}]


@pytest.mark.usefixtures("broadcasting")
def test_the_large_side_stays_where_it_is(client, events, users, tmp_path):
    plan = events.join(users, on="user", how="left")
    assert plan.explain(client=client).count("exchange by") == 0
    stats = run(plan, client, tmp_path)[0]
    assert 0 < stats.exchanged_bytes < 2000
    assert stats.input_rows == events.count() + users.count()


@pytest.mark.parametrize(
    "join",
    [
        lambda events, users: events.join(users, on="user"),
        lambda events, users: users.join(events, on="user"),
        lambda events, users: users.join(events, on="user", how="right"),
        lambda events, users: events.join(users, on="user", how="left"),
        lambda events, users: events.join(users, on="user", how="semi"),
        lambda events, users: events.join(users.filter("user > 7"), on="user", how="anti"),
        lambda events, users: events.join_asof(users.rename(since="id"), "id", by="user"),
    ],
)
@pytest.mark.sampled(7)
def test_a_hot_key_is_joined_by_many_tasks(join, client, events, users, tmp_path):
    plan = join(events, users)
    assert "exchange by hash" in plan.explain(client=client, ordered=False)
    assert run(plan, client, tmp_path, ordered=False)[1] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("how", ["inner", "left", "right", "full"])
def test_a_divided_join_keeps_its_order_and_its_groups(how, client, events, users, tmp_path):
    joined = events.join(users, on="user", how=how)
    for plan in joined, joined.group_by("user").aggregate(ids=("list", "id")):
        plan.write(tmp_path / "out.arrow", client=client, overwrite=True)
        assert collect(spill.scan(tmp_path / "out.arrow")).equals(collect(plan))


def test_a_hot_key_is_sorted_by_many_tasks_and_stays_in_order(client, events, tmp_path):
    assert run(events.sort("user"), client, tmp_path)[1] < 0.5
    assert pq.read_table(tmp_path / "out")["id"].equals(collect(events.sort("user"))["id"])


@pytest.mark.slow
def test_a_hot_values_folder_is_written_by_many_tasks(client, events, tmp_path):
    events.write(tmp_path / "out", client=client, partition_by="user")
    files = sorted((tmp_path / "out" / "user=7").iterdir())
    assert len(files) > 2
    assert pq.read_table(files)["id"].equals(collect(events.filter("user = 7"))["id"])


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_of_parcels_of_a_partition_meets_exactly_once(seed):
    rng = np.random.default_rng(seed)
    tasks = int(rng.integers(2, 9))
    rows = [rng.integers(0, 3, (rng.integers(1, 7), tasks)) for _ in range(2)]
    for side in rows:
        side[:, rng.integers(tasks)] *= 100
    dealt = [parcels_of(task, rows, (0, 1)) for task in range(tasks)]
    pairs = sum(
        rows[0][one] * rows[1][other]
        for left, right in dealt
        for one in left
        for other in right
        if one.partition == other.partition
    )
    assert pairs == rows[0].sum(axis=0) @ rows[1].sum(axis=0)
    left_only = (parcel for task in range(tasks) for parcel in parcels_of(task, rows, (0,))[0])
    assert sum(rows[0][parcel] for parcel in left_only) == rows[0].sum()


def test_the_index_of_blocks_is_counted(manager):
    memory, batch = manager("20MB"), pa.record_batch({"n": range(3000)})
    with Job(RunOptions(memory=memory), 0, 0, 1) as job:
        output = MapOutput(job.scratch_file(), memory.reserve("index"), len(batch), 1)
        writer = BlockWriter(job, batch.schema, [[0]], "none", output)
        job.admit()
        writer.add(Routed(batch, np.arange(len(batch))))
        empty_bytes = memory.report().holders["index"]
        writer.finish()
        assert 32 <= (memory.report().holders["index"] - empty_bytes) / len(batch) <= 64
        output.close()

"""A real cluster of two worker processes, on loopback."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spill
from spill.distributed import driver
from spill.distributed.heap import reusing_pages
from spill_memory import system
from spill_stress.cases import make_case
from spill_stress.tables import as_table, difference, read_output
from support.files import write_file
from support.plans import collect, workload

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*is an ordered dictionary"),
    pytest.mark.xdist_group("cluster"),
]
TABLE = workload("nested", 8)
USERS = np.random.default_rng(0).integers(0, 900, len(TABLE))
TABLE = TABLE.append_column("user", pa.array(USERS, mask=USERS % 97 == 0)).append_column(
    "size", pa.DictionaryArray.from_arrays(USERS % 3, list("SML"), ordered=True)
)
OTHER = pa.table(
    {"user": np.arange(600, 1200, dtype=np.int32).repeat(2), "tags": [["a"], []] * 600}
)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tables = {"left.parquet": TABLE, "right.spill": OTHER}
    return [spill.scan(write_file(folder / name, table, 300)) for name, table in tables.items()]


PLANS = {
    "copy": lambda a, b: a.filter(pc.field("score") > 0.5).drop("key"),
    "sort": lambda a, b: a.sort("size", ("user", "descending")),
    "top": lambda a, b: a.sort("user").limit(700),
    "limit": lambda a, b: a.filter(pc.field("score") > 0.5).limit(2000),
    "shuffle": lambda a, b: a.filter(pc.field("score") > 0.5).shuffle(seed=5),
    "distinct": lambda a, b: a.distinct("user", keep="last", order_by="size"),
    "group": lambda a, b: a.group_by("user").aggregate(
        n="count", all=("list", "tokens"), s=("max", "size")
    ),
    "sums": lambda a, b: (
        a.with_columns(whole="floor(score * 8)")
        .group_by("size")
        .aggregate(
            n=("count", "user"),
            sum=("sum", "id"),
            mean=("mean", "whole"),
            first=("first", "events"),
            last=("last", "tokens"),
            least=("min", "score"),
            sizes=("list", "size", {"first": 3}),
        )
    ),
    "distinct counts": lambda a, b: a.group_by("size").aggregate(
        users=("count_distinct", "user"), keys=("count_distinct", "key"), first=("first", "id")
    ),
    "group after a join": lambda a, b: (
        a.join(b, on="user", how="right").group_by("size").aggregate(n="count", t=("first", "tags"))
    ),
    "last after a join": lambda a, b: (
        a.join(b, on="user", how="full").group_by("size").aggregate(t=("last", "id"))
    ),
    "last distinct after a join": lambda a, b: a.join(b, on="user", how="full").distinct(
        "tags", keep="last"
    ),
    "nested key": lambda a, b: (
        a.group_by("sparse").aggregate(n=("count_distinct", "user")).sort("sparse")
    ),
    "prepare": lambda a, b: (
        spill.concat([a.distinct("user"), b, a.sample(0.5, seed=1)], union_by_name=True)
        .join(b.select("user"), on="user", how="left")
        .with_columns(half="user // 2")
        .explode("tags", keep_empty=True)
        .map_batches(lambda batch: {"n": batch[0]}, columns="id", schema=pa.schema({"n": "int64"}))
        .split([0.5, 0.5], seed=2, by="half")[1]
    ),
    "heads": lambda a, b: a.distinct("id").group_by("user").head(2, order_by="key"),
    "lists": lambda a, b: a.group_by("user").aggregate(
        s=("list", "tokens", {"order_by": "key", "last": 2})
    ),
    "as of": lambda a, b: a.join_asof(
        a.shuffle(seed=1).select("user", "score", "id"), "score", by="user", suffix="_2"
    ),
    "as of, for all": lambda a, b: a.join_asof(b, "user", direction="forward").sort("key"),
    "nothing": lambda a, b: a.filter(pc.field("score") > 5).sort("key"),
    "table": lambda a, b: a.join(OTHER, on="user").select("tags"),
    "chain": lambda a, b: (
        a.join(b, on="user", how="full")
        .distinct("user")
        .join(b, on="user", suffix="_2")
        .sort("size")
    ),
    **{
        f"{how} join": lambda a, b, how=how: a.join(b, on="user", how=how)
        for how in ("inner", "left", "right", "full", "semi", "anti")
    },
}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sampled(5)
def test_the_rows_and_their_order_are_the_local_runs(name, client, inputs, tmp_path):
    plan = PLANS[name](*inputs)
    stats = plan.write(f"{tmp_path}/out/", format="arrow-stream", client=client, memory="200MB")
    found, expected = collect(spill.scan(tmp_path / "out")), collect(plan)
    assert found.equals(expected)
    assert (stats.rows, os.listdir(tmp_path)) == (len(expected), ["out"])
    assert len(stats.files) > 1 or name in ("top", "limit", "nothing")
    if "size" in found.column_names and len(found):
        assert found["size"].chunk(0).dictionary.to_pylist() == list("SML")


JOINS = [name for name in PLANS if "join" in name or "as of" in name or name == "chain"]


@pytest.mark.parametrize(
    ("name", "step"), [*((name, 1) for name in JOINS), ("inner join", -1), ("right join", -1)]
)
@pytest.mark.sampled(9)
@pytest.mark.usefixtures("broadcasting")
def test_the_same_when_a_side_is_broadcast(name, step, client, inputs, tmp_path):
    plan = PLANS[name](*inputs[::step])
    plan.write(f"{tmp_path}/out/", format="arrow-stream", client=client, memory="200MB")
    assert collect(spill.scan(tmp_path / "out")).equals(collect(plan))


@pytest.mark.parametrize("seed", [1, 2, 5, 8, 13, 21])
@pytest.mark.sampled(3)
def test_the_stress_harnesss_plans(seed, client, tmp_path):
    case = next(
        c
        for c in map(make_case, itertools.count(1000 * seed))
        if len(c.job.steps) > 1 and c.job.limit_bytes < 5e6
    )
    tables = (as_table(relation, 200) for relation in case.inputs)
    scans = [spill.scan(write_file(tmp_path / f"{i}.spill", t, 200)) for i, t in enumerate(tables)]
    plan = scans[0]
    for step in case.job.steps:
        plan = step.apply(plan, scans)
    plan.write(output := tmp_path / "out.arrows", client=client, memory="200MB", **case.job.options)
    assert difference(read_output(output), case.expected) is None


def test_partitions_are_the_local_runs_file_for_file(client, inputs, tmp_path):
    plan, options = inputs[0].join(inputs[1], on="user"), {"partition_by": "user", "partitions": 7}
    local = plan.write(tmp_path / "local", **options)
    remote = plan.write(tmp_path / "remote", client=client, **options)
    assert [Path(file).name for file in remote.files] == [Path(file).name for file in local.files]
    for one, other in zip(remote.files, local.files, strict=True):
        assert pq.read_table(one).equals(pq.read_table(other))


def test_text_in_and_hive_folders_out(client, inputs, tmp_path):
    rows = inputs[0].select("id", "user", "tokens").with_columns(part="id % 5")
    rows.write(tmp_path / "text", format="jsonl", compression="zstd", max_file_size="20KB")
    text = spill.scan(tmp_path / "text").distinct("user")
    assert "from 1 tasks" not in text.explain(client=client)
    text.write(tmp_path / "out", client=client, partition_by="part")
    assert (
        collect(spill.scan(tmp_path / "out")).to_pylist() == collect(text.sort("part")).to_pylist()
    )


def test_payload_is_packed_once_and_stays_lazy(client, inputs, tmp_path):
    plan, progress = inputs[0].join(inputs[0].select("id"), on="id").sort("key"), []
    stats = plan.write(f"{tmp_path}/a/", client=client, progress=progress.append)
    assert (stats.values_encoded, stats.values_decoded) == (4 * len(TABLE),) * 2
    assert 0 < stats.exchanged_bytes < 2 * TABLE.nbytes / 2
    assert (progress[-1].phase, progress[-1].rows) == ("write", len(TABLE))
    unordered = (
        inputs[0]
        .distinct("id")
        .write(f"{tmp_path}/b/", format="spill", client=client, ordered=False)
    )
    assert (unordered.values_decoded, unordered.exchanged_bytes < TABLE.nbytes / 2) == (0, True)
    assert collect(spill.scan(tmp_path / "b").sort("id").drop("size")).equals(
        TABLE.drop_columns("size")
    )


def leftovers(dask_worker):
    links = (os.path.realpath(f"/dev/fd/{name}") for name in os.listdir("/dev/fd"))
    names = [*dask_worker.plugins, *dask_worker.handlers]
    return [link for link in links if link.startswith(f"{dask_worker.local_directory}/")] + [
        n for n in names if "spill" in n
    ]


def assert_workers_are_clean(client):
    deadline = time.monotonic() + 20
    while any(left := client.run(leftovers).values()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(left := client.run(leftovers).values()), left


def test_errors_keep_their_types_and_leave_nothing(client, inputs, tmp_path):
    with pytest.raises(spill.DiskSpaceError):
        inputs[0].sort("key").write(f"{tmp_path}/out/", client=client, max_disk="100KB")
    with pytest.raises(spill.MemoryLimitError, match="a worker needs a limit of"):
        inputs[0].write(f"{tmp_path}/out/", client=client, memory="20MB")
    with pytest.raises(TypeError, match="reads a stream"):
        spill.scan(TABLE.to_reader()).write(f"{tmp_path}/out/", client=client)
    assert os.listdir(tmp_path) == []
    assert_workers_are_clean(client)


@pytest.mark.slow
def test_the_command_keeps_each_worker_inside_its_limit(client, tmp_path):
    def peak_bytes(process):
        status = Path(f"/proc/{process}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    table = workload("embeddings", 600)
    pq.write_table(table, source := tmp_path / "in.parquet", 5000, use_dictionary=False)
    client.restart()
    options = "--by", "key", "--memory", "400MB", "--scheduler", client.scheduler.address
    command = [sys.executable, "-m", "spill", "sort", source, "-o", f"{tmp_path}/out/", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Exchanged" in result.stderr, result.stderr
    assert max(map(peak_bytes, client.run(os.getpid).values())) <= 400e6
    assert pq.read_table(tmp_path / "out").equals(table.sort_by("key"))


@pytest.mark.parametrize("tries", [4, 1])
@pytest.mark.sampled(2)
def test_a_worker_killed_in_mid_exchange(tries, client, inputs, tmp_path, monkeypatch):
    """It dies holding blocks, once all have been mapped and before the others have fetched them."""
    client.wait_for_workers(2, timeout=60)
    processes, mapped = client.run(os.getpid), driver._Driver._results

    def mapped_then_killed(*arguments):
        results = mapped(*arguments)
        if process := processes.pop(getattr(results[0], "address", None), None):
            processes.clear()
            os.kill(process, signal.SIGKILL)
        return results

    monkeypatch.setattr(driver._Driver, "_results", mapped_then_killed)
    monkeypatch.setattr(driver, "_TRIES", tries)
    plan = inputs[0].drop("size").sort("key")
    if tries == 1:
        with pytest.raises(spill.ClusterError, match=r"gave up.*worker"):
            plan.write(f"{tmp_path}/out/", client=client)
        assert os.listdir(tmp_path) == []
    else:
        stats = plan.write(f"{tmp_path}/out/", client=client)
        assert sorted(os.listdir(tmp_path / "out")) == [Path(file).name for file in stats.files]
        assert pq.read_table(tmp_path / "out").equals(collect(plan))
    assert not processes
    client.wait_for_workers(2, timeout=60)
    assert_workers_are_clean(client)


def test_a_worker_that_retires_in_mid_exchange(client, inputs, tmp_path, monkeypatch):
    """Dask moves its tasks' results to the other, but its blocks go with it."""
    client.wait_for_workers(2, timeout=60)
    retired, mapped = [], driver._Driver._results

    def mapped_then_retired(*arguments):
        results = mapped(*arguments)
        if hasattr(results[0], "address") and not retired:
            retired.extend(client.retire_workers([results[0].address]))
        return results

    monkeypatch.setattr(driver._Driver, "_results", mapped_then_retired)
    plan = inputs[0].drop("size").sort("key")
    try:
        plan.write(f"{tmp_path}/out/", client=client)
        assert (len(retired), len(client.nthreads())) == (1, 1)
    finally:
        client.cluster.scale(len(client.cluster.worker_spec) + 1)
        client.wait_for_workers(2, timeout=60)
    assert pq.read_table(tmp_path / "out").equals(collect(plan))


def test_an_address_or_a_cluster_is_as_good_as_a_client(client, inputs, tmp_path):
    plan = inputs[1].sort(("user", "descending"))
    for number, way in enumerate([client.scheduler.address, client.cluster]):
        assert "exchange by range" in plan.explain(client=way)
        assert plan.write(output := tmp_path / f"{number}.arrow", client=way).exchanged_bytes
        assert collect(spill.scan(output)).equals(collect(plan))
    with pytest.raises(spill.ClusterError, match="cannot reach the scheduler 'nonsense://a'"):
        plan.explain(client="nonsense://a")
    with pytest.raises(TypeError, match="or an address, not 8786"):
        plan.explain(client=8786)


def test_dasks_profiler_is_stopped_only_where_it_can_deadlock(client, inputs, tmp_path):
    inputs[1].write(f"{tmp_path}/out/", client=client)
    is_on = client.run(lambda dask_worker: "profile" in dask_worker.periodic_callbacks)
    assert set(is_on.values()) == {sys.version_info >= (3, 11, 12)}


def test_dasks_heap_setting_is_put_back_when_the_last_task_ends(monkeypatch):
    settings = []
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setattr(
        system, "set_heap_thresholds", lambda trim_bytes, mmap_bytes: settings.append(trim_bytes)
    )
    with reusing_pages():
        with reusing_pages():
            pass
        assert min(settings) > 65536
    assert settings[-1] == 65536

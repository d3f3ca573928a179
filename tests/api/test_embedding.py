"""Several plans, buffers and threads on one budget."""

import gc
import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import spill
from examples.top_k import TopK
from support.files import open_files
from support.plans import collect, force_spills, workload
from support.random_data import random_batch, random_schema
from support.values import assert_same

TABLE = workload("embeddings", 16)


def sorts_correctly(memory):
    return collect(spill.scan(TABLE).sort("key"), memory).equals(TABLE.sort_by("key"))


@pytest.mark.parametrize("seed", range(30))
def test_a_buffer_gives_back_any_type(seed, manager):
    rng, memory = random.Random(seed), manager("4MB")
    schema = random_schema(rng)
    batches = [random_batch(rng, schema, 20) for _ in range(4)]
    with spill.SpillBuffer(schema, memory=memory) as buffer:
        for batch in batches:
            buffer.append(batch)
            if rng.random() < 0.5:
                force_spills(memory)
        assert_same(pa.Table.from_batches(buffer, schema), pa.Table.from_batches(batches))


def test_a_buffer_spills_only_when_it_must_and_its_batches_outlive_it(manager):
    memory = manager("8MB")
    with spill.SpillBuffer(TABLE.schema, memory=memory) as buffer:
        buffer.append(TABLE[:1000])
        reading = iter(buffer)
        early = [next(reading)]
        assert memory.report().spilled_bytes == 0
        buffer.append(TABLE[1000:])
        assert memory.report().spilled_bytes > 0
        early += reading
        passes = [list(buffer), list(buffer)]
        assert buffer.num_rows == len(TABLE)
    assert pa.Table.from_batches(early).equals(TABLE[:1000])
    assert all(pa.Table.from_batches(batches).equals(TABLE) for batches in passes)
    with pytest.raises(ValueError, match="closed"):
        list(buffer)


def test_a_buffer_refuses_other_columns_and_frees_itself_when_dropped(manager):
    buffer = spill.SpillBuffer(TABLE.schema, memory=manager("2MB"))
    buffer.append(TABLE)
    with pytest.raises(TypeError, match="the buffer holds"):
        buffer.append(TABLE.drop_columns("id"))
    del buffer
    gc.collect()


@pytest.mark.heavy
def test_plans_and_buffers_on_many_threads(manager):
    memory = manager("24MB")

    def buffer_everything():
        with spill.SpillBuffer(TABLE.schema, memory=memory) as buffer:
            buffer.append(TABLE)
            return pa.Table.from_batches(buffer).equals(TABLE)

    def join_with_itself():
        plan = spill.scan(TABLE.select(["id"])[::-1]).join(TABLE.to_reader(), on="id")
        return collect(plan, memory).equals(TABLE[::-1])

    with ThreadPoolExecutor(8) as pool:
        tasks = [buffer_everything, join_with_itself, lambda: sorts_correctly(memory)] * 3
        assert all(future.result(timeout=120) for future in [pool.submit(task) for task in tasks])
    assert (
        0
        < memory.report().peak_reserved_bytes
        <= memory.limit_bytes
        < memory.report().spilled_bytes
    )


def test_a_paused_reader_feeds_another_plan(manager):
    memory = manager("16MB")
    first = spill.scan(TABLE).shuffle(seed=1).to_reader(memory=memory)
    head = first.read_next_batch()
    assert "shuffle" in memory.report().holders
    rest = collect(spill.scan(first).sort("id"), memory)
    assert pa.concat_tables([pa.table(head), rest]).sort_by("id").equals(TABLE)


def test_a_join_that_is_emitting_gives_its_memory_to_a_newcomer(manager):
    memory = manager("64MB")
    ids = pa.table({"id": np.tile(TABLE["id"], 3)})
    reader = spill.scan(ids.to_reader()).join(TABLE, on="id").to_reader(memory=memory)
    head = reader.read_next_batch()
    assert memory.report().spilled_bytes == 0
    with memory.reserve(
        "newcomer", minimum=memory.limit_bytes - memory.report().reserved_bytes + 10**6
    ):
        assert memory.report().spilled_bytes > 0.9 * TABLE.nbytes
    assert pa.Table.from_batches([head, *reader]).equals(TABLE.take(ids["id"]))


@pytest.mark.heavy
def test_jobs_whose_readers_are_dropped_leave_nothing(manager):
    def resources():
        return threading.active_count(), open_files()

    memory = manager("8MB")
    before = resources()
    for number in range(8):
        reader = spill.scan(TABLE).sort("key").to_reader(memory=memory)
        reader.read_all() if number % 2 else reader.read_next_batch()
        del reader
        assert (resources(), memory.report().reserved_bytes) == (before, 0)


def test_a_failing_source_keeps_its_error_and_the_manager_serves_on(manager):
    def batches():
        yield from TABLE.to_batches()
        raise KeyError("the source broke")

    memory = manager("8MB")
    with pytest.raises(KeyError, match="the source broke"):
        collect(
            spill.scan(pa.RecordBatchReader.from_batches(TABLE.schema, batches())).sort("key"),
            memory,
        )
    assert sorts_correctly(memory)


def test_a_reader_cannot_outlive_its_manager(manager):
    with manager("8MB") as memory:
        reader = spill.scan(TABLE).sort("key").to_reader(memory=memory)
        reader.read_next_batch()
    with pytest.raises(ValueError, match="closed"):
        reader.read_all()


def test_a_stream_is_read_only_once():
    plan = spill.scan(TABLE.to_reader())
    collect(plan)
    with pytest.raises(spill.InputError, match="read already"):
        collect(plan)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_parent_and_then_in_forked_children():
    def check():
        assert sorts_correctly("40MB")

    check()
    children = [
        multiprocessing.get_context("fork").Process(target=check, daemon=True) for _ in range(2)
    ]
    for child in children:
        child.start()
    assert [child.join(120) or child.exitcode for child in children] == [0, 0]


def test_the_top_k_example(manager):
    rng, memory = np.random.default_rng(0), manager("6MB")
    table = pa.table({"user": rng.integers(0, 40_000, 400_000), "score": rng.random(400_000)})
    top = TopK(table.schema, "user", "score", 3, memory)
    for batch in table.to_batches(10_000):
        top.add(batch)
    rank = "row_number() OVER (PARTITION BY user ORDER BY score DESC)"
    query = f"SELECT * FROM t QUALIFY {rank} <= 3 ORDER BY 1, 2 DESC"
    expected = duckdb.connect().register("t", table).sql(query).to_arrow_table()
    assert pa.concat_tables(top.results()).equals(expected)
    assert memory.report().spilled_bytes

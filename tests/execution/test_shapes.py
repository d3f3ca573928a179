"""Unusual shapes, scaled down. `spill-stress suite hard-cases` has them at full size."""

import re
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.formats.parquet import cursor
from spill.runtime import stats
from spill_memory import parse_size
from spill_stress.measure import measure
from spill_stress.tables import difference
from support.files import write_file
from support.plans import collect, workload

MB = 10**6
RNG = np.random.default_rng(0)
SPILL = sys.executable, "-m", "spill"


def keyed(rows, **columns):
    return pa.table({"key": np.random.default_rng(rows).permutation(rows), **columns})


def lists_of(items, length):
    return pa.ListArray.from_arrays(np.arange(0, len(items) + 1, length), items)


def ordered_levels(count):
    levels = pa.array(np.char.zfill(RNG.permutation(count).astype(str), 40))
    picks = pa.array(RNG.integers(0, count, 4 * count, np.int32))
    return pa.DictionaryArray.from_arrays(picks, levels, ordered=True)


SHAPES = {
    "ordered dictionary": lambda: keyed(160_000, level=ordered_levels(40_000)),
    "lists of nulls": lambda: keyed(4000, items=lists_of(pa.nulls(20 * MB), 5000)),
    "lists of booleans": lambda: keyed(4000, items=lists_of(np.ones(20 * MB, bool), 5000)),
    "many columns": lambda: keyed(2000, **{f"x{n}": RNG.random(2000) for n in range(800)}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_limit_holds(shape, tmp_path):
    source, output = write_file(tmp_path / "in.arrows", table := SHAPES[shape]()), tmp_path / "o.pq"
    run = measure([*SPILL, "sort", source, "--by", "key", "-o", output, "--memory", "200MB"])
    assert (run.exit_code, run.peak_bytes <= 200 * MB) == (0, True), run
    found, expected = pq.read_table(output), table.take(np.argsort(table["key"]))
    assert difference(found.to_batches(), expected) is None


def test_batches_share_an_ordered_dictionary():
    table = keyed(40_000, level=ordered_levels(10_000))
    chunks = collect(spill.scan(table).sort("key"), "40MB")["level"].chunks
    assert len(chunks) > 1
    assert len({chunk.dictionary.buffers()[2].address for chunk in chunks}) == 1


@pytest.mark.parametrize("pieces", ["groups", "files", "batches"])
def test_tiny_pieces_are_read_together(pieces, tmp_path, monkeypatch):
    table = keyed(
        600, text=RNG.integers(0, 99, 600).astype(str), items=lists_of(np.arange(1200), 2)
    )
    monkeypatch.delattr(cursor.GroupCursor, "_weigh")
    monkeypatch.delattr("spill.formats.ipc.reader._IpcCursor.take")
    for start in range(0, 600, 20) if pieces == "files" else ():
        write_file(tmp_path / f"{start:03}.parquet", table[start : start + 20])
    if pieces != "files":
        write_file(tmp_path / ("t.parquet" if pieces == "groups" else "t.arrows"), table, 2)
    result = collect(spill.scan(tmp_path))
    assert (result.cast(table.schema).equals(table), len(result.to_batches())) == (True, 1)


def test_a_tiny_group_that_decodes_to_much_is_still_cut_by_bytes(tmp_path, manager):
    table = pa.table({"text": ["x" * 3000] * 20_000})
    plan = spill.scan(write_file(tmp_path / "t.parquet", table, 1000))
    batches = collect(plan, manager("20MB")).to_batches()
    assert sum(map(len, batches)) == 20_000
    assert max(batch.nbytes for batch in batches) < MB


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("kind", ["list", "rows"])
def test_a_value_of_a_quarter_of_the_budget_fits(kind, threads, manager, tmp_path):
    if kind == "list":
        values = RNG.random(5 * MB // 8)
        plan = spill.scan(pa.table({"key": np.zeros(len(values), np.int8), "x": values}))
        plan = plan.group_by("key").aggregate(x=("list", "x")).select("x")
        expected = pa.table({"x": lists_of(values, len(values))})
    else:
        table = keyed(6, blob=[RNG.bytes(5 * MB) for _ in range(6)])
        plan, expected = spill.scan(table).sort("key"), table.sort_by("key")
    plan.write(tmp_path / "out.parquet", memory=manager("20MB"), threads=threads)
    assert pq.read_table(tmp_path / "out.parquet").cast(expected.schema).equals(expected)


@pytest.mark.parametrize("limit", ["3MB", "8MB"])
def test_an_advised_limit_works_and_two_thirds_of_it_does_not(limit, manager):
    plan = spill.scan(keyed(5, blob=[RNG.bytes(4 * MB) for _ in range(5)])).sort("key")
    with pytest.raises(spill.MemoryLimitError) as refusal:
        collect(plan, manager(limit))
    advised_bytes = parse_size(re.search(r"A limit of (\S+) would", str(refusal.value))[1])
    assert len(collect(plan, manager(advised_bytes))) == 5
    with pytest.raises(spill.MemoryLimitError):
        collect(plan, manager(advised_bytes * 2 // 3))


@pytest.mark.parametrize("threads", [1, 4])
def test_the_first_advice_covers_the_whole_of_a_long_line(threads, manager, tmp_path):
    long = "x" * 6 * MB
    (tmp_path / "in.csv").write_text("n,text\n" + "1,a\n" * 5000 + f"2,{long}\n3,b\n")
    plan, output = spill.scan(tmp_path / "in.csv").sort("n"), tmp_path / "out.parquet"
    with pytest.raises(spill.MemoryLimitError, match="so far takes 6MB") as refusal:
        plan.write(output, memory=manager("4MB"), threads=threads)
    advised = re.search(r"A limit of (\S+) would", str(refusal.value))[1]
    plan.write(output, memory=manager(advised), threads=threads)
    assert pq.read_table(output)["text"][-2:].to_pylist() == [long, "b"]


def test_keys_that_are_far_larger_than_their_column(manager, tmp_path):
    flags = pa.array(RNG.integers(0, 2, 8000 * 5000, np.bool_))
    table = keyed(8000, flags=pa.ListArray.from_arrays(np.arange(8001) * 5000, flags))
    with pa.ipc.new_stream(source := tmp_path / "in.arrows", table.schema) as stream:
        stream.write_table(table)
    plan, output = spill.scan(source).distinct("flags"), tmp_path / "out.parquet"
    plan.write(output, memory=manager("60MB"), threads=2)
    assert pq.read_table(output).cast(table.schema).equals(table)


def test_a_wide_row_with_very_many_matches(manager):
    left = pa.table({"key": [7, 8], "blob": [bytes(300_000), b""]})
    right = workload("embeddings", 12).select(["embedding"])
    right = right.append_column("key", [np.arange(len(right)) % 20])
    plan = spill.scan(left.to_reader()).join(right.to_reader(), on="key")
    result = collect(plan, memory := manager("6MB"))
    expected = pa.concat_tables([right[7::20], right[8::20]])
    assert result["embedding"].equals(expected["embedding"])
    assert memory.report().spilled_bytes


@pytest.mark.parametrize("below", ["sort", "join"])
def test_what_lies_below_a_limit_is_freed_when_it_is_reached(below, manager):
    table, memory = workload("embeddings", 16), manager("64MB")
    plan = spill.scan(table.to_reader())
    plan = plan.sort("key") if below == "sort" else plan.join(table, on="id", suffix="_r")
    with plan.limit(5).to_reader(memory=memory) as reader:
        assert len(reader.read_next_batch()) == 5
        assert below not in memory.report().holders


def test_five_plans_chained_through_streams_on_one_manager(manager):
    memory, source = manager("64MB"), keyed(1000)
    for _ in range(5):
        source = spill.scan(source).sort("key").to_reader(memory=memory)
    assert source.read_all()["key"].to_pylist() == list(range(1000))


def test_a_jobs_peak_is_what_it_added(manager, tmp_path):
    memory = manager("400MB")
    with memory.reserve("unused", minimum="150MB"):
        added = spill.scan(keyed(10)).write(tmp_path / "out.arrow", memory=memory)
    assert added.peak_memory_bytes < 30 * MB


@pytest.mark.parametrize("step", [lambda p: p.drop("score"), lambda p: p.filter("score < 0.9")])
def test_distinct_reads_a_file_again_through_a_drop_or_a_filter(step, manager, tmp_path):
    table = workload("embeddings", 24)
    table = table.append_column("half", [np.arange(len(table)) // 2])
    source, memory = write_file(tmp_path / "in.arrow", table, 500), manager("16MB")
    found = collect(step(spill.scan(source)).distinct("half"), memory)
    assert found["id"].equals(collect(step(spill.scan(table)).distinct("half"))["id"])
    assert memory.report().spilled_bytes == 0


def test_a_join_streams_into_an_aggregate(manager):
    events = pa.table({"user": RNG.integers(0, 200, 60_000), "item": RNG.integers(0, 5000, 60_000)})
    values = RNG.integers(0, 9, (5000, 64)).astype(np.float32)
    vectors = pa.table({"item": np.arange(5000), "vector": lists_of(values.ravel(), 64)})
    plan = spill.scan(events).join(vectors, on="item").group_by("user")
    result = collect(plan.aggregate(total=("sum", "vector")), memory := manager("16MB"))
    users, items = (column.to_numpy() for column in events.columns)
    assert result["user"].to_pylist() == list(dict.fromkeys(users))
    assert result["total"][0].as_py() == values[items[users == users[0]]].sum(axis=0).tolist()
    assert memory.report().spilled_bytes == 0


def test_progress_moves_while_rows_come_back_from_disk(manager, monkeypatch):
    monkeypatch.setattr(stats, "_STANDSTILL_SECONDS", 0)
    plan, seen = spill.scan(workload("flat", 8)).group_by("user").aggregate(n="count"), []
    collect(plan, manager("4MB"), progress=seen.append)
    merged = [each.rows for each in seen if each.phase == "merge"]
    assert len(merged) > 5
    assert merged == sorted(merged)


def test_a_usage_error_is_escaped_and_blames_the_direction(tmp_path):
    source = write_file(tmp_path / "in.parquet", keyed(3))
    for words, message in [
        (["sort", source, "-o", "x.pq", "--by", "key:dsc"], "the direction 'dsc'"),
        (["inspect", source, "\x1b[2J"], "\\x1b[2J"),
        (["--\x1b[2J"], "\\x1b[2J"),
    ]:
        said = subprocess.run([*SPILL, *words], capture_output=True, text=True).stderr
        assert (message in said, "\x1b" in said) == (True, False), said


def test_ctrl_c_during_start_up_is_quiet():
    interrupt = "lambda **_: os.kill(os.getpid(), signal.SIGINT) or time.sleep(5)"
    code = (
        "import os, signal, time; from spill import cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"cli.configure_process = {interrupt}; cli.main()"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (-signal.SIGINT, "")


def test_the_bytes_of_tiny_row_groups_are_counted(tmp_path):
    pq.write_table(pa.table({"n": range(4000)}), source := tmp_path / "in.parquet", 100)
    groups = pq.read_metadata(source).to_dict()["row_groups"]
    stored_bytes = sum(group["columns"][0]["total_compressed_size"] for group in groups)
    assert spill.scan(source).write(tmp_path / "out.arrow").input_bytes == stored_bytes

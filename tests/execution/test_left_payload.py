"""Wide columns that stay in their files, against the same plans with nothing left there."""

import functools
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill_memory import filesystem
from support.files import write_file
from support.plans import collect

ROWS, LIMIT_BYTES = 4000, 8_000_000


@functools.cache
def wide_table(kind):
    rng = np.random.default_rng(1)
    lengths = np.full(ROWS, 400) if kind in ("fixed", "tensor") else rng.integers(0, 900, ROWS)
    lengths[::50] *= kind in ("fixed", "tensor")
    offsets, nulls = np.append(0, lengths.cumsum()), pa.array(np.arange(ROWS) % 37 == 5)
    numbers = rng.integers(-(2**31), 2**31, offsets[-1], np.int32)
    if kind in ("binary", "text"):
        data = numbers.view(np.uint8) if kind == "binary" else numbers.view(np.uint8) % 90 + 32
        buffers = [None, pa.py_buffer(4 * offsets), pa.py_buffer(data)]
        wide = pa.Array.from_buffers(pa.large_binary(), ROWS, buffers)
        wide = pa.compute.if_else(nulls, None, wide.cast(pa.string()) if kind == "text" else wide)
    elif kind == "tensor":
        wide = pa.FixedShapeTensorArray.from_numpy_ndarray(numbers.reshape(ROWS, 20, 20))
    elif kind == "fixed":
        wide = pa.FixedSizeListArray.from_arrays(numbers, 400)
    else:
        holes = np.arange(len(numbers)) == len(numbers) - 9
        wide = pa.ListArray.from_arrays(offsets, pa.array(numbers, mask=holes), mask=nulls)
    return pa.table({"id": np.arange(ROWS), "wide": wide, "key": rng.integers(0, ROWS, ROWS)})


def write_input(folder, kind, layout):
    table, path = wide_table(kind), folder / f"in.{layout.split()[0]}"
    if layout == "parquet ours":
        spill.scan(table).write(path, compression="none" if kind == "text" else None, sync=False)
    elif layout.startswith("parquet"):
        pq.write_table(
            table,
            path,
            compression="none",
            data_page_version=layout[-3:],
            row_group_size=1500,
            data_page_size=50_000,
            dictionary_pagesize_limit=50_000,
            write_batch_size=16,
            write_page_index=layout.endswith("2.0"),
        )
    else:
        write_file(path, table, 700)
    return path


def is_left(plan):
    return "fetch wide from the input" in plan.explain(memory=spill.MemoryManager(LIMIT_BYTES))


def others():
    ids = np.arange(-5, ROWS, 3).repeat(2)
    return spill.scan(pa.table({"id": ids, "n": np.arange(len(ids))}))


STEPS = {
    "sort": lambda plan: plan.sort("key"),
    "shuffle": lambda plan: plan.filter("key % 5 > 0").shuffle(seed=3),
    "top": lambda plan: plan.sort("key").limit(7),
    "left join": lambda plan: others().join(plan, "id", how="left"),
    "full join, sort": lambda plan: plan.join(others(), "id", how="full").sort("key"),
    "sort, distinct": lambda plan: plan.sort("id").distinct("key"),
    "join, filter": lambda p: p.join(others(), "id").filter("wide IS NULL OR key < n"),
    "sort, group": lambda p: p.sort("id").group_by("key").aggregate(wide=("last", "wide")),
}


@pytest.mark.parametrize("layout", ["parquet 1.0", "parquet 2.0", "parquet ours", "arrow", "spill"])
@pytest.mark.parametrize("kind", ["list", "fixed", "tensor", "binary", "text"])
@pytest.mark.sampled(2)
def test_a_sort_moves_only_addresses(kind, layout, tmp_path, manager):
    plan = spill.scan(write_input(tmp_path, kind, layout)).sort("key")
    assert is_left(plan)
    stats = plan.write(path := tmp_path / "out.arrow", memory=manager(2 * LIMIT_BYTES), sync=False)
    found, expected = pa.ipc.open_file(path).read_all(), wide_table(kind).sort_by("key")
    assert found.cast(expected.schema).equals(expected)
    assert stats.spilled_bytes < expected.nbytes / 4


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("layout", ["parquet 2.0", "spill"])
@pytest.mark.sampled(3)
def test_plans_give_the_same_rows_either_way(layout, step, tmp_path, manager):
    plan = step(spill.scan(write_input(tmp_path, "list", layout)))
    assert is_left(plan)
    assert collect(plan, manager(LIMIT_BYTES)).equals(collect(plan, lazy="never"))


def test_files_of_other_kinds_among_them(tmp_path, manager):
    table = wide_table("list")
    narrower = table.set_column(1, "wide", table["wide"].cast(pa.list_(pa.int16()), safe=False))
    paths = [
        write_file(tmp_path / "a.arrow", pa.concat_tables([table] * 2).combine_chunks()),
        write_file(tmp_path / "b.parquet", table, compression="zstd"),
        write_file(tmp_path / "c.arrow", narrower),
        write_file(tmp_path / "d.arrow", table.drop_columns("wide")),
        write_file(tmp_path / "e.arrow", table, 500),
    ]
    plan = spill.scan(paths, union_by_name=True).shuffle(seed=1)
    assert is_left(plan)
    assert collect(plan, manager(2 * LIMIT_BYTES)).equals(collect(plan, lazy="never"))


def test_what_is_not_left(tmp_path):
    plan = spill.scan(write_input(tmp_path, "text", "arrow"))
    packed = spill.scan(write_file(tmp_path / "z.arrow", wide_table("text"), compression="lz4"))
    for each in plan, plan.sort("wide"), plan.distinct("key"), packed.sort("key"):
        assert not is_left(each)
    assert "fetch" not in plan.sort("key").explain(memory="1GB")
    assert "fetch" not in plan.sort("key").explain(lazy="always")


class SlowDisk(filesystem.FileSystem):
    """After the scan, nothing stays in the cache, and every seek takes a while."""

    def __init__(self, path):
        self._inode, self.seeks = path.stat().st_ino, 0

    def is_cached(self, descriptor, offset):
        return os.fstat(descriptor).st_ino != self._inode

    def will_need(self, descriptor, offset, size):
        self.seeks += 1
        time.sleep(0.002)


@pytest.mark.parametrize("threads", [3, 1])
@pytest.mark.sampled(2)
def test_slow_reads_give_way_to_spilling(threads, tmp_path, manager, monkeypatch):
    table = pa.concat_tables([wide_table("fixed")] * 6)
    plan = spill.scan(path := write_file(tmp_path / "t.arrow", table, 2000)).shuffle(seed=1)
    expected, memory = collect(plan, lazy="never"), manager(LIMIT_BYTES)
    monkeypatch.setattr(filesystem, "current", disk := SlowDisk(path))
    assert collect(plan, memory, threads=threads).equals(expected)
    assert memory.report().spilled_bytes > table.nbytes / 2
    assert disk.seeks < len(table) / 4


@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
def test_an_input_that_changes_before_it_is_fetched(change, tmp_path, manager):
    path = write_input(tmp_path, "fixed", "parquet 2.0")
    reader = spill.scan(path).sort("key").to_reader(memory=manager(LIMIT_BYTES), threads=1)
    batches, expected = [reader.read_next_batch()], wide_table("fixed").sort_by("key")
    if change == "removed":
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size // (1 + (change == "cut"))))
    with pytest.raises(spill.InputError, match=r"in\.parquet' (has changed|does not exist)"):
        batches.extend(reader)
    found = pa.Table.from_batches(batches).cast(expected.schema)
    assert found.equals(expected[: len(found)])


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        ("text", "arrow", "UTF8"),
        ("binary", "spill", "checksum"),
        ("list", "parquet ours", "checksum"),
    ],
)
def test_damage_to_a_value_that_is_left(kind, layout, message, tmp_path, manager):
    data = bytearray((path := write_input(tmp_path, kind, layout)).read_bytes())
    value = wide_table(kind)["wide"][2001]
    stored = value.values.to_numpy().tobytes() if kind == "list" else bytes(value.as_buffer())
    data[data.index(stored)] ^= 0x80
    path.write_bytes(data)
    with pytest.raises((spill.InputError, spill.CorruptDataError), match=f"{path.name}.*{message}"):
        collect(spill.scan(path).sort("key"), manager(LIMIT_BYTES))

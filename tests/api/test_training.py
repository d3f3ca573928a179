import pickle
import threading

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

import spill
from spill.execution.packing import Unpack
from spill.formats.reading import Meter
from support.files import each_format, open_files, write_file
from support.plans import collect, workload

TABLE = workload("nested", 4)
TABLE = TABLE.append_column(
    "word", pc.dictionary_encode(pc.bit_wise_and(TABLE["id"], 7).cast("string"))
)
PLANS = {
    "scan": lambda plan: plan.drop("key"),
    "filter": lambda plan: plan.filter(pc.field("score") < 0.7),
    "shuffle": lambda plan: plan.shuffle(seed=3),
    "sort and limit": lambda plan: plan.sort("key").limit(1001),
    "join": lambda plan: plan.join(plan.select("id"), on="id"),
    "group": lambda plan: plan.group_by("word").aggregate(n="count"),
}


@each_format
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.sampled(5)
@pytest.mark.heavy
def test_shards_batches_and_resumption(name, suffix, tmp_path, manager):
    plan = PLANS[name](spill.scan(write_file(tmp_path / f"t{suffix}", TABLE.combine_chunks(), 500)))
    whole, memory = collect(plan).to_pylist(), manager("12MB")
    shards = []
    for rank in range(3):
        options = {"memory": memory, "shard": (rank, 3), "ordered": False}
        batches = list(pickle.loads(pickle.dumps(plan)).to_reader(batch_rows=100, **options))
        assert {len(batch) for batch in batches[:-1]} <= {100}
        assert 0 < len(batches[-1]) <= 100
        shards.append(rows := pa.Table.from_batches(batches).to_pylist())
        for skipped in (2, 10**6):
            assert collect(plan, skip_rows=skipped, **options).to_pylist() == rows[skipped:]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    is_counted = name in ("scan", "shuffle", "sort and limit")
    assert sum(shards, []) == whole if is_counted else shards == [whole[r::3] for r in range(3)]  # noqa: RUF017
    assert collect(plan, skip_rows=5).to_pylist() == whole[5:]


@pytest.mark.parametrize("name", ["scan", "filter", "shuffle", "join"])
def test_rows_that_are_left_out_are_not_decoded(name, tmp_path, monkeypatch):
    decoded, apply = [], Unpack.apply
    monkeypatch.setattr(Unpack, "apply", lambda step, b: decoded.append(len(b)) or apply(step, b))
    plan = PLANS[name](spill.scan(write_file(tmp_path / "t.spill", TABLE, 500)))
    rows = len(collect(plan, shard=(1, 4), skip_rows=100))
    assert 0 < sum(decoded) == rows < len(TABLE) / 4


def test_a_shard_of_parquet_reads_only_its_own_row_groups(tmp_path, monkeypatch):
    rows, add = [], Meter.add
    monkeypatch.setattr(
        Meter, "add", lambda m, name, n: rows.append(n * name.endswith("rows")) or add(m, name, n)
    )
    plan = spill.scan(write_file(tmp_path / "t.parquet", TABLE[:3200], 400))
    assert len(collect(plan, shard=(2, 4), skip_rows=400)) == sum(rows) == 400


def test_mistakes_are_refused_at_once():
    plan = spill.scan(TABLE)
    for options in ({"shard": (2, 2)}, {"shard": (0, 0)}, {"skip_rows": -1}, {"batch_rows": 0}):
        with pytest.raises(spill.PlanError):
            plan.to_reader(**options)
    with pytest.raises(spill.PlanError, match="give it a seed"):
        plan.shuffle().to_reader(shard=(0, 2))
    with pytest.raises(spill.MemoryLimitError, match="a batch of 1,000,000 rows"):
        collect(spill.scan(workload("embeddings", 40)), "50MB", batch_rows=10**6)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(spill.scan(TABLE.to_reader()))


def test_closing_a_reader_frees_everything_at_once(manager, tmp_path):
    plan = spill.scan(write_file(tmp_path / "t.parquet", workload("embeddings", 30), 500))
    memory, before = manager("12MB"), (threading.active_count(), open_files())
    with plan.shuffle(seed=1).to_reader(memory=memory) as reader:
        batch = reader.read_next_batch()
        assert memory.report().disk_bytes > 0
    assert (memory.report().reserved_bytes, memory.report().disk_bytes) == (0, 0)
    assert (threading.active_count(), open_files()) == before
    batch.validate(full=True)
    with pytest.raises(ValueError, match="closed"):
        reader.read_all()


@pytest.mark.heavy
def test_the_reader_serves_pyarrows_compiled_code_too(tmp_path):
    plan = spill.scan(TABLE).sort("key")
    expected = collect(plan).to_pylist()
    assert isinstance(plan.to_reader(), pa.RecordBatchReader)
    assert plan.to_reader(batch_rows=999).cast(TABLE.schema).read_all().to_pylist() == expected
    ds.write_dataset(plan.to_reader(), tmp_path / "out", format="parquet", preserve_order=True)
    assert ds.dataset(tmp_path / "out").to_table().to_pylist() == expected


def test_a_reader_of_types_that_ipc_cannot_carry():
    values = pa.array(['"a"', "[]"], pa.json_())
    table = pa.table({"column": pa.DictionaryArray.from_arrays([1, 0, 1], values)})
    assert spill.scan(table).to_reader().read_all().to_pylist() == table.to_pylist()
    with pytest.raises(TypeError, match="only from Python"):
        pa.RecordBatchReader.read_all(spill.scan(table).to_reader())

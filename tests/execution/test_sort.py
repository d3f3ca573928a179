import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.execution.sort.order import sorted_rows as order_of
from spill_rowformat.decoder import RowDecoder
from spill_rowformat.encoder import RowEncoder
from spill_rowformat.keys import KeyEncoder
from support.plans import collect, spilling_after_each_batch, workload
from support.random_data import random_array, random_type
from support.reference_order import sorted_rows
from support.values import rows_of


def random_table(rng, rows):
    types = {f"k{i}": random_type(rng, 2, has_order=True) for i in range(3)}
    types |= {f"v{i}": random_type(rng) for i in range(2)}
    chunks = [
        pa.record_batch({name: random_array(rng, t, rows // 3) for name, t in types.items()})
        for _ in range(3)
    ]
    table = pa.Table.from_batches(chunks)
    return table.append_column("id", [np.arange(len(table))]).replace_schema_metadata({"a": "b"})


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sampled(4)
def test_random_keys_and_payloads_match_the_reference(seed, manager):
    rng = random.Random(seed)
    table = random_table(rng, rng.choice([0, 30, 300]))
    keys = [
        (name, rng.choice(["ascending", "descending"]))
        for name in rng.sample(["k0", "k1", "k2"], rng.randint(1, 3))
    ]
    memory = manager("4MB")
    if must_spill := seed % 2 and len(table):  # Ballast makes a few rows overflow the memory.
        table = table.append_column(
            "ballast", pa.repeat(bytes(6_000_000 // len(table) // 2), len(table))
        )
        table = pa.concat_tables([table, table])
    options = {"lazy": rng.choice(["auto", "always", "never"]), "threads": rng.randint(1, 3)}
    result = collect(spill.scan(table).sort(*keys), memory, **options)
    assert result.schema.equals(table.schema, check_metadata=True)
    assert rows_of(result) == sorted_rows(table.schema, rows_of(table), keys)
    assert bool(memory.report().spilled_bytes) == bool(must_spill)


@pytest.mark.parametrize(
    "ascending",
    [
        pa.array(["", "\0", "\0\0", "\1", "a", "a\0", "a\0b", "a\1", "ab", "é", None]),
        pa.array([-math.inf, -1.5, -5e-324, 0.0, 5e-324, math.inf, math.nan, None]),
        pa.array([-(2**63), -1, 0, 2**63 - 1, None]),
        pa.array([0, 2**63, 2**64 - 1, None], pa.uint64()),
        pa.array([[], [1], [1, 2], [1, None], [2], [None], None]),
    ],
)
def test_the_documented_order(ascending):
    table, count = pa.table({"key": ascending, "rank": range(len(ascending))}), len(ascending)
    plan = spill.scan(table.take(np.random.default_rng(0).permutation(count)))
    assert collect(plan.sort("key"))["rank"].to_pylist() == list(range(count))
    descending = collect(plan.sort(("key", "descending")))["rank"].to_pylist()
    assert descending == [*reversed(range(count - 1)), count - 1]


def test_zeros_and_nans_tie_but_keep_their_bits():
    bits = np.array([0xFFF8 << 48, 1 << 63, 0x7FF8 << 48 | 5, 0, 1 << 63], np.uint64)
    result = collect(spill.scan(pa.table({"key": bits.view(np.float64)})).sort("key"))
    assert result["key"].to_numpy().view(np.uint64).tolist() == bits[[1, 3, 4, 0, 2]].tolist()


@pytest.mark.parametrize("count", [2, 255, 257, 70_000])
@pytest.mark.parametrize("alphabet", ["ab", "abcdefgh"])
def test_one_batch_of_keys_with_long_shared_prefixes(count, alphabet):
    rng = random.Random(count)
    texts = [
        "".join(rng.choice(alphabet) * rng.choice([1, 9]) for _ in range(rng.randrange(6)))
        for _ in range(count)
    ]
    batch = pa.record_batch({"key": texts})
    assert order_of(KeyEncoder(batch.schema).encode(batch)).tolist() == sorted(
        range(count), key=texts.__getitem__
    )


@pytest.mark.parametrize("codec", ["auto", "none", "lz4", "zstd", "snappy"])
@pytest.mark.parametrize("name", ["embeddings", "nested", "flat"])
@pytest.mark.sampled(4)
def test_the_workloads_match_pyarrow(name, codec, manager):
    table, memory = workload(name, 16), manager("6MB")
    keys = (
        [("source", "descending"), ("key", "ascending")]
        if name != "nested"
        else [("score", "ascending")]
    )
    assert collect(spill.scan(table).sort(*keys), memory, spill_codec=codec).equals(
        table.sort_by(keys)
    )
    assert memory.report().spilled_bytes
    assert memory.report().peak_reserved_bytes <= memory.limit_bytes


def test_nothing_touches_the_disk_when_the_data_fits(tmp_path):
    plan = spill.scan(workload("embeddings", 40)).sort("key")
    assert plan.write(tmp_path / "out.parquet", memory="128MB", max_disk=0).spilled_bytes == 0


@pytest.mark.parametrize("tenths", range(5, 41))
@pytest.mark.sampled(11)
def test_every_size_around_the_limit(tenths, manager):
    keys = np.random.default_rng(tenths).integers(0, 1000, tenths * 200_000 // 16)
    table = pa.table({"key": keys, "id": np.arange(len(keys))})
    assert collect(spill.scan(table).sort("key"), manager("2MB")).equals(table.sort_by("key"))


@pytest.mark.heavy
def test_hundreds_of_runs(manager, tmp_path):
    keys = np.random.default_rng(0).integers(0, 5000, 400_000)
    table, memory = pa.table({"key": keys, "id": np.arange(len(keys))}), manager("2MB")

    stream = spilling_after_each_batch(table, 200, memory)
    plan = spill.scan(stream).sort("key")
    stats = plan.write(tmp_path / "out.parquet", memory=memory, threads=1)
    assert pq.read_table(tmp_path / "out.parquet").equals(table.sort_by("key"))
    assert stats.runs >= 250
    assert stats.intermediate_merges > 10
    assert memory.report().peak_disk_bytes < 20 * table.nbytes


def test_each_payload_value_is_encoded_once_and_decoded_once(manager, monkeypatch, tmp_path):
    encoded_ids, decoded_ids = [], []
    encode, fill = RowEncoder.encode, RowDecoder._fill

    def spy_encode(self, batch):
        encoded_ids.extend(batch["payload"].field("id").to_pylist())
        return encode(self, batch)

    def spy_fill(self, *args):
        batch = fill(self, *args)
        decoded_ids.extend(batch["payload"].field("id").to_pylist())
        return batch

    monkeypatch.setattr(RowEncoder, "encode", spy_encode)
    monkeypatch.setattr(RowDecoder, "_fill", spy_fill)
    source = workload("embeddings", 3)
    table = pa.table(
        {"key": source["key"], "payload": source.select(["id", "embedding"]).to_struct_array()}
    )
    memory = manager("1MB")
    plan = spill.scan(spilling_after_each_batch(table, 4, memory)).sort("key")
    stats = plan.write(tmp_path / "out.arrow", memory=memory)

    assert stats.intermediate_merges >= 2
    assert sorted(encoded_ids) == sorted(decoded_ids) == list(range(len(table)))
    assert stats.values_encoded == stats.values_decoded == len(table)
    assert pa.ipc.open_file(tmp_path / "out.arrow").read_all().equals(table.sort_by("key"))


def test_a_sort_can_be_made_to_spill_while_it_emits(manager):
    table, memory = workload("embeddings", 8), manager("24MB")
    reader = spill.scan(table).sort("key").to_reader(memory=memory)
    first = reader.read_next_batch()
    assert memory.report().spilled_bytes == 0
    with memory.reserve("rival") as rival:
        rival.grow(memory.limit_bytes - memory.report().reserved_bytes + 1)
        assert memory.report().spilled_bytes > 0
        assert pa.Table.from_batches([first, *reader]).equals(table.sort_by("key"))


def test_dictionaries_that_differ_sort_by_value(manager):
    chunks = [pa.array(values).dictionary_encode() for values in (["z", "a"], ["m", None, "z"])]
    result = collect(spill.scan(pa.table({"key": pa.chunked_array(chunks)})).sort("key"))
    assert result["key"].to_pylist() == ["a", "m", "z", "z", None]


def test_rows_far_larger_than_a_batch(manager):
    table = pa.table(
        {"key": np.arange(30)[::-1], "blob": [[bytes([n]) * 500_000] for n in range(30)]}
    )
    memory = manager("10MB")
    assert collect(spill.scan(table).sort("key"), memory).equals(table.sort_by("key"))
    assert memory.report().spilled_bytes
    with pytest.raises(spill.MemoryLimitError, match="a row with 500KB in column 'blob'"):
        collect(spill.scan(table).sort("key"), manager("1.2MB"))


def test_mistakes_are_raised_when_the_plan_is_built():
    plan = spill.scan(pa.table({"score": [1], "span": pa.nulls(1, pa.month_day_nano_interval())}))
    with pytest.raises(spill.PlanError, match="Did you mean 'score'"):
        plan.sort("Scores")
    with pytest.raises(spill.PlanError, match="ascending or descending"):
        plan.sort(("score", "up"))
    with pytest.raises(spill.UnsupportedTypeError, match="'span'"):
        plan.sort("span")
    with pytest.raises(spill.PlanError, match="at least one key"):
        plan.sort()


def test_an_ordered_dictionary_sorts_by_value_with_a_warning():
    levels = pa.DictionaryArray.from_arrays([0, 1, 2], ["low", "mid", "high"], ordered=True)
    with pytest.warns(UserWarning, match="'level'.*rank") as warned:
        plan = spill.scan(pa.table({"level": levels})).sort("level")
    assert warned[0].filename == __file__
    assert collect(plan)["level"].to_pylist() == ["high", "low", "mid"]

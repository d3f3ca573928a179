import collections
import resource
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from support.plans import collect, workload
from support.reference_plans import mix, shuffled


def test_the_permutation_never_changes():
    ids = collect(spill.scan(pa.table({"id": range(10)})).shuffle(seed=42))["id"].to_pylist()
    assert ids == [7, 0, 1, 4, 9, 8, 6, 5, 3, 2]


def test_every_permutation_is_equally_likely():
    """Of the formula, which the random plans show the operator to follow."""
    counts = collections.Counter(tuple(shuffled(range(4), seed)) for seed in range(12_000))
    chi_squared = sum((count - 500) ** 2 / 500 for count in counts.values())
    assert (len(counts), chi_squared < 49.7) == (24, True)  # p = 0.001 with 23 degrees of freedom


def test_the_first_rows_come_from_every_file_alike(tmp_path, manager):
    for number, ids in enumerate(np.arange(1_000_000).reshape(100, -1)):
        pq.write_table(pa.table({"id": ids}), tmp_path / f"part-{number}.parquet")
    memory = manager("12MB")
    ids = collect(spill.scan(tmp_path / "*.parquet").shuffle(seed=1), memory)["id"].to_numpy()
    per_file = np.bincount(ids[:10_000] // 10_000, minlength=100)
    assert 60 < per_file.min() <= per_file.max() < 140
    assert np.array_equal(np.sort(ids), np.arange(1_000_000))
    assert memory.report().spilled_bytes


def test_without_a_seed_each_plan_draws_its_own():
    source = spill.scan(pa.table({"id": range(100)}))
    one, other = source.shuffle(), source.shuffle()
    assert collect(one).equals(collect(one))
    assert not collect(one).equals(collect(other))


def documented_partition(number, partitions):
    key, state = b"\1" + (number + 2**63).to_bytes(8, "big") + bytes(7), 0
    for (word,) in struct.iter_unpack("<Q", key):
        state = mix(state ^ word)
    return (state % 2**32) * partitions >> 32


@pytest.mark.parametrize("partitions", [1, 127, 128, 255, 256, 257])
@pytest.mark.parametrize("key_type", [pa.int64(), pa.uint16()])
def test_rows_go_in_order_to_the_documented_partition(partitions, key_type, tmp_path, manager):
    keys = np.tile(np.arange(1000), 3)
    table = pa.table({"key": pa.array(keys, key_type), "row": [[n] for n in range(len(keys))]})
    options = {
        "partition_by": "key",
        "partitions": partitions,
        "format": "arrow",
        "memory": manager("4MB"),
    }
    stats = spill.scan(table).write(tmp_path / "out", **options)
    numbers = np.array([documented_partition(int(key), partitions) for key in keys])
    assert len(stats.files) == partitions
    for number, path in enumerate(stats.files):
        assert path.endswith(f"part-{number:05}.arrow")
        assert pa.ipc.open_file(path).read_all().equals(table.filter(numbers == number))


def test_partitions_split_by_size_too(tmp_path, manager):
    table, memory = workload("embeddings", 16), manager("8MB")
    stats = spill.scan(table).write(
        tmp_path / "out", partition_by="source", partitions=2, max_file_size="3MB", memory=memory
    )
    halves = [collect(spill.scan(tmp_path / "out" / f"part-0000{n}-*")) for n in (0, 1)]
    assert len(stats.files) >= 6
    assert not set(halves[0]["source"].to_pylist()) & set(halves[1]["source"].to_pylist())
    assert pa.concat_tables(halves).sort_by("id").equals(table)
    assert stats.values_encoded == stats.values_decoded == len(table)


@pytest.mark.slow
def test_thousands_of_partitions_and_input_files_with_128_descriptors(tmp_path):
    table, limits = pa.table({"id": np.arange(50_000)}), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        spill.scan(table).write(tmp_path / "out", partition_by="id", partitions=2000, memory="64MB")
        assert collect(spill.scan(tmp_path / "out").sort("id")).equals(table)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

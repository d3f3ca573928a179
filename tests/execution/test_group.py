from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill.execution.hashing import Hasher, KeyTable
from support.plans import collect, spilling_after_each_batch, workload


def aggregated(function, values, keys=None, memory="256MB"):
    table = pa.table({"key": keys or [0] * len(values), "value": values})
    return collect(spill.scan(table).group_by("key").aggregate(result=(function, "value")), memory)[
        "result"
    ]


@pytest.mark.parametrize(
    ("values", "total", "result_type"),
    [
        (pa.array([127, 127, None], pa.int8()), 254, pa.int64()),
        (pa.array([2**63 - 1, 2**63 - 1, -(2**63), -5]), 2**63 - 7, pa.int64()),
        (pa.array([2**63, 2**63 - 1], pa.uint64()), 2**64 - 1, pa.uint64()),
        (
            pa.array([Decimal("-9.5"), Decimal("-0.7")], pa.decimal32(2, 1)),
            Decimal("-10.2"),
            pa.decimal128(38, 1),
        ),
        (
            pa.array([Decimal(10**37), Decimal(-1)], pa.decimal128(38)),
            10**37 - 1,
            pa.decimal128(38),
        ),
        (pa.array([Decimal(-(10**60))] * 2, pa.decimal256(70)), -2 * 10**60, pa.decimal256(76)),
        (pa.array([0.5, None, 0.25], pa.float16()), 0.75, pa.float64()),
        (pa.array([None], pa.int32()), None, pa.int64()),
    ],
)
def test_sums_are_exact_and_widened(values, total, result_type):
    result = aggregated("sum", values)
    assert (result.to_pylist(), result.type) == ([total], result_type)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([2**63 - 1, 1]),
        pa.array([-(2**63), -1]),
        pa.array([2**64 - 1, 1], pa.uint64()),
        pa.array([Decimal(9 * 10**37), Decimal(10**37)], pa.decimal128(38)),
        pa.array([Decimal(9 * 10**37)] * 4, pa.decimal128(38)),
    ],
)
def test_overflow_is_an_error(values):
    with pytest.raises(spill.SumOverflowError, match="'value'"):
        aggregated("sum", values)


@pytest.mark.parametrize(
    "vector", [pa.list_(pa.float32()), pa.list_(pa.int8(), 2), pa.large_list_view(pa.uint8())]
)
def test_vectors_add_element_by_element(vector):
    values, keys = pa.array([[1, 2], None, [3, 6], None, [5, 5]], vector), [0, 0, 0, 1, 2]
    assert aggregated("sum", values, keys).to_pylist() == [[4, 8], None, [5, 5]]
    assert aggregated("mean", values, keys).to_pylist() == [[2, 4], None, [5, 5]]


def test_the_mean_of_tensors_is_a_tensor():
    tensors = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    mean = aggregated("mean", pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)).chunk(0)
    assert mean.to_numpy_ndarray().tolist() == [tensors.mean(axis=0).tolist()]


def test_ragged_vectors_and_null_elements_are_refused():
    with pytest.raises(spill.AggregateError, match="different lengths in the group key=5"):
        aggregated("sum", [[1.0], [1.0], [1.0, 2.0]], [4, 5, 5])
    with pytest.raises(spill.AggregateError, match="null in it"):
        aggregated("mean", [[1.0, None]])


def test_centroids_through_spills(manager):
    table, memory = workload("embeddings", 8), manager("8MB")
    result = collect(
        spill.scan(table).group_by("source").aggregate(centre=("mean", "embedding")), memory
    )
    vectors, sources = np.stack(table["embedding"].to_numpy()), table["source"].to_numpy()
    expected = [
        vectors[sources == source].mean(axis=0, dtype=np.float64)
        for source in result["source"].to_pylist()
    ]
    np.testing.assert_allclose(np.stack(result["centre"].to_numpy()), expected, atol=1e-12)
    assert memory.report().spilled_bytes


def test_one_user_with_half_the_rows_gets_a_list_or_is_named(manager):
    table = workload("embeddings", 16)
    users = np.where(np.arange(len(table)) % 2, 7, np.arange(len(table)) + 100)
    table = table.append_column("user", [users])

    def histories(memory):
        source = spill.scan(spilling_after_each_batch(table, 1000, memory))
        return collect(source.group_by("user").aggregate(all=("list", "embedding")), memory)

    memory = manager("100MB")
    result = histories(memory)
    assert result["all"][1].values.equals(table["embedding"].combine_chunks()[1::2])
    assert (len(result), memory.report().spilled_bytes > 0) == (len(set(users)), True)
    with pytest.raises(spill.MemoryLimitError, match="the group user=7"):
        histories(manager("12MB"))


def test_many_carried_columns_are_packed_in_the_room_of_one(manager, tmp_path):
    values = {f"v{n}": [[n], [n + 1], None] for n in range(300)}
    plan = spill.scan(pa.table({"key": [1, 2, 1], **values}))
    firsts = plan.group_by("key").aggregate(**{name: ("first", name) for name in values})
    assert collect(firsts, manager("24MB")) == plan.head(2)
    plan.sort("key").write(tmp_path / "sorted.spill", memory=manager("24MB"))
    assert spill.scan(tmp_path / "sorted.spill").head()["v299"].to_pylist() == [[299], None, [300]]


def test_few_groups_need_no_disk_however_many_rows(manager):
    table, memory = workload("flat", 64), manager("24MB")
    plan = spill.scan(table).group_by("quantity").aggregate(n="count")
    expected = table.group_by("quantity", use_threads=False).aggregate([([], "count_all")])
    assert (
        collect(plan, memory)
        .sort_by("quantity")["n"]
        .equals(expected.sort_by("quantity")["count_all"])
    )
    assert len(collect(spill.scan(table).distinct("quantity"), memory)) == 49
    assert memory.report().spilled_bytes == 0


def test_a_null_never_counts_as_the_newest():
    plan = spill.scan(pa.table({"url": list("aaab"), "fetched": [None, 5, 2, None]}))
    for options in [
        {"order_by": ("fetched", "descending")},
        {"order_by": "fetched", "keep": "last"},
    ]:
        assert collect(plan.distinct("url", **options))["fetched"].to_pylist() == [5, None]


def test_mistakes_are_raised_when_the_plan_is_built():
    groups = spill.scan(pa.table({"key": [1], "text": ["a"]})).group_by("key")
    with pytest.raises(spill.UnsupportedTypeError, match="sum of column 'text'"):
        groups.aggregate(x=("sum", "text"))
    with pytest.raises(spill.PlanError, match="must be count, or one of"):
        groups.aggregate(x=("median", "text"))
    with pytest.raises(spill.PlanError, match="name of a key"):
        groups.aggregate(key="count")


def test_distinct_reads_a_file_again_where_it_would_spool_a_stream(tmp_path, manager):
    table = workload("embeddings", 40)
    table = table.append_column("half", pa.array(np.arange(len(table)) // 2))
    pq.write_table(table, path := tmp_path / "in.parquet", row_group_size=1000)
    for source, spills in ((path, False), (table.to_reader(100), True)):
        plan = spill.scan(source).distinct("half")
        stats = plan.write(out := tmp_path / "out.arrow", memory=manager("24MB"), overwrite=True)
        assert (stats.input_rows, stats.spilled_bytes > 0) == (len(table), spills)
        assert pa.ipc.open_file(out).read_all().equals(table[::2])


@pytest.mark.parametrize("keys", [[-(2**63), None, 0, 1 - 2**63], ["", None, "a" * 9, "a" * 10]])
def test_keys_whose_hashes_collide_stay_apart(keys):
    batch = pa.record_batch({"key": keys * 2})
    hashed = Hasher(batch.schema, [0]).hash(batch, 0)
    hashed.hashes[:] = 0
    assert KeyTable([hashed]).numbers[0].tolist() == [0, 1, 2, 3] * 2


def test_booleans_are_counted_and_shared():
    table = pa.table({"k": [1, 1, 1, 1, 1, 2], "hit": [True, False, None, True, True, None]})
    plan = spill.scan(table).group_by("k").aggregate(n=("sum", "hit"), share=("mean", "hit"))
    assert collect(plan).to_pydict() == {"k": [1, 2], "n": [3, None], "share": [0.75, None]}

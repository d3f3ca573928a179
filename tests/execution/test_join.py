from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import spill
from spill.execution.join import pairs
from spill.runtime.job import Job
from spill.runtime.policy import Policy
from support.plans import collect, workload
from support.values import rows_of


@pytest.mark.parametrize("swapped", [False, True])
def test_a_hot_key_on_either_side(swapped, manager):
    many = workload("embeddings", 12).select(["id", "embedding"])
    many = many.append_column("key", pa.repeat(7, len(many)))
    few = pa.table({"key": [7, 7, 7], "tag": [0, 1, 2]})
    memory = manager("8MB")
    # As streams, so that their sizes are not known beforehand.
    left, right = (few, many) if swapped else (many, few)
    result = collect(spill.scan(left.to_reader()).join(right.to_reader(), on="key"), memory)
    rows = np.tile(many["id"], 3) if swapped else np.repeat(many["id"], 3)
    assert result.select(["id", "embedding"]).equals(many.take(rows).drop_columns("key"))
    assert bool(memory.report().spilled_bytes) == swapped


@pytest.mark.parametrize("how", ["inner", "full", "semi", "anti"])
@pytest.mark.sampled(3)
def test_a_key_too_hot_for_memory_on_both_sides_goes_in_chunks(how, manager, monkeypatch):
    chunk_counts, chunks = [], pairs._chunks

    def counted_chunks(*args):
        for count, chunk in enumerate(chunks(*args), 1):
            chunk_counts.append(count)
            yield chunk

    monkeypatch.setattr(pairs, "_chunks", counted_chunks)
    monkeypatch.setattr(Policy, "task_bytes", lambda *arguments: 100_000)  # No side ever fits.

    def side(name, keys):
        return pa.table(
            {
                "key": keys,
                name: np.arange(len(keys)),
                f"{name}_ballast": [bytes(20_000)] * len(keys),
            }
        )

    left, right = side("a", [1] + [7] * 30 + [None] * 30), side("b", [7] * 20 + [2] + [None] * 30)
    memory = manager("4MB")
    plan = spill.scan(left).join(right, on="key", how=how)
    expected = collect(plan)
    monkeypatch.setattr(Job, "obtain", lambda *arguments: False)
    result = collect(plan, memory)
    assert result.equals(expected)
    assert len(result) == {"inner": 600, "full": 662, "semi": 30, "anti": 31}[how]
    assert how not in ("inner", "full") or max(chunk_counts) > 1
    assert memory.report().spilled_bytes


def test_a_small_left_side_is_built_instead_of_spilling_the_right(manager):
    right, memory = workload("embeddings", 24), manager("12MB")
    result = collect(spill.scan(pa.table({"id": [500, 3, 4000]})).join(right, on="id"), memory)
    assert result.equals(right.take([500, 3, 4000]))
    assert memory.report().spilled_bytes == 0


def test_rows_that_cannot_match_are_not_spilled(manager, monkeypatch):
    monkeypatch.setattr(Job, "obtain", lambda *arguments: False)
    left, right, memory = (
        workload("embeddings", 16),
        pa.table({"id": np.arange(0, 5000, 10)}),
        manager("12MB"),
    )
    plan = spill.scan(left.to_reader()).join(right, on="id")
    assert collect(plan, memory).equals(left.take(right["id"]))
    assert 0 < memory.report().spilled_bytes < left.nbytes / 3


def test_one_rows_matches_are_cut_by_bytes(manager):
    right = workload("embeddings", 8).select(["embedding"])
    right = right.append_column("key", pa.repeat(1, len(right)))
    result = collect(spill.scan(pa.table({"key": [1]})).join(right, on="key"), manager("64MB"))
    assert len(result) == len(right)
    assert max(batch.nbytes for batch in result.to_batches()) < 1_000_000


def test_a_full_join_keeps_every_type_and_nulls_the_missing_side():
    carried = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), np.float32)),
        "map": pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8())),
        "structs": pa.array([[{"x": 1}]]),
        "nothing": pa.nulls(1),
    }
    left = pa.table({"id": [1], **carried})
    left = left.cast(
        left.schema.set(1, left.schema.field(1).with_nullable(False).with_metadata({"a": "b"}))
    )
    result = collect(
        spill.scan(left).join(pa.table({"id": [2], **carried}), on="id", how="full", suffix="_r")
    )
    assert result.schema.types == [pa.int64(), *left.schema.types[1:] * 2]
    assert (result.schema.field(1).nullable, result.schema.field(1).metadata) == (
        True,
        {b"a": b"b"},
    )
    values, nulls = rows_of(left)[0][1:], (None,) * 4
    assert rows_of(result) == [(1, *values, *nulls), (2, *nulls, *values)]


@pytest.mark.parametrize(
    ("left", "right", "merged_type", "matches"),
    [
        (pa.array([-1, 5], pa.int8()), pa.array([5, 255], pa.uint8()), pa.int16(), 1),
        (pa.array([-1, 5]), pa.array([5, 2**64 - 1], pa.uint64()), pa.decimal128(20), 1),
        (pa.array(["a", "b"]), pa.array(["b", "c"], pa.string_view()), pa.large_string(), 1),
        (pa.array(["a", "b"]).dictionary_encode(), pa.array(["b", "a"]), pa.string(), 2),
        (
            pa.array([[1], [2]], pa.list_(pa.int8())),
            pa.array([[2], []]),
            pa.large_list(pa.int64()),
            1,
        ),
        (pa.array([0.0, np.nan]), pa.array([-np.nan, -0.0]), pa.float64(), 2),
    ],
)
def test_keys_are_compared_by_value(left, right, merged_type, matches):
    result = collect(
        spill.scan(pa.table({"a": left})).join(
            pa.table({"b": right}), left_on="a", right_on="b", how="full"
        )
    )
    assert (result.schema.names, result.schema.types, len(result)) == (
        ["a"],
        [merged_type],
        4 - matches,
    )


def test_merged_ordered_dictionaries_keep_one_order():
    left, right = (
        pa.DictionaryArray.from_arrays([1], names, ordered=True)
        for names in (["s", "l"], ["s", "m", "l"])
    )
    result = collect(
        spill.scan(pa.table({"size": left})).join(pa.table({"size": right}), on="size", how="full")
    )
    assert result["size"].to_pylist() == ["l", "m"]
    assert result["size"].chunk(0).dictionary.to_pylist() == ["s", "m", "l"]


def test_mistakes_are_raised_when_the_plan_is_built():
    plan = spill.scan(pa.table({"id": [1], "x": [1.0], "x_r": ["a"]}))
    for options, error, message in [
        ({"on": "id"}, spill.PlanError, "both sides have a column 'x'"),
        ({"on": "id", "suffix": "_r"}, spill.PlanError, "already a column 'x_r'"),
        (
            {"left_on": "id", "right_on": "x"},
            spill.UnsupportedTypeError,
            r"'id' \(int64\) to 'x' \(double\)",
        ),
        ({"left_on": "id"}, spill.PlanError, "right_on"),
        ({"on": "id", "how": "cross"}, spill.PlanError, "how must be"),
    ]:
        with pytest.raises(error, match=message):
            plan.join(plan, **options)


def decimals(precision, scale, *values):
    return pa.array(map(Decimal, values), pa.decimal128(precision, scale))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.array([1001, 2000], pa.timestamp("ns")), pa.array([1, 2], pa.timestamp("us"))),
        # In nanoseconds, the right's first would wrap around to the left's first.
        (pa.array([0, 2000], pa.timestamp("ns")), pa.array([2**61, 2], pa.timestamp("us"))),
        (
            pa.array([9, 2], pa.timestamp("s", "Asia/Tokyo")),
            pa.array([9001, 2000], pa.timestamp("ms", "UTC")),
        ),
        (pa.array([1, 2], pa.duration("s")), pa.array([1, 2000], pa.duration("ms"))),
        (pa.array([1, 2], pa.date32()), pa.array([0, 2 * 86_400_000], pa.date64())),
        (decimals(10, 2, "1.10", "2.50"), decimals(12, 2, "1.11", "2.50")),
        (decimals(38, 0, "9" * 38, "2"), decimals(38, 30, "1.5", "2")),
        (pa.array([1, 2]), decimals(5, 1, "1.1", "2.0")),
        (pa.array([0.1, 0.5], pa.float32()), pa.array([0.1, 0.5])),
    ],
)
def test_keys_of_different_units_zones_and_scales_are_compared_exactly(left, right):
    sides = pa.table({"key": left, "l": [0, 1]}), pa.table({"key": right, "r": [0, 1]})
    joined = collect(spill.scan(sides[0]).join(sides[1], on="key"))
    assert joined.equals(sides[0][1:].append_column("r", [[1]]))


def test_a_local_time_is_not_compared_with_an_instant():
    local, instant = (pa.table({"at": pa.array([0], pa.timestamp("s", z))}) for z in (None, "UTC"))
    with pytest.raises(spill.UnsupportedTypeError, match="'at'"):
        spill.scan(local).join(instant, on="at")

import numpy as np
import pyarrow as pa
import pytest

import spill
from spill.batches.sizing import held_bytes
from support.plans import collect


def test_columns_are_matched_by_name_and_widened():
    one = pa.table({"a": pa.array([1], pa.int8()), "b": ["x"]})
    other = pa.table({"c": [[1.5]], "a": [2**40]})
    plan = spill.concat([one, other], union_by_name=True)
    expected = pa.concat_tables([one, other], promote_options="permissive")
    assert collect(plan).equals(expected)
    assert collect(plan.filter("a > 5 AND b IS NULL").select("c")).equals(other.select(["c"]))
    with pytest.raises(spill.PlanError, match="input 2 lacks the column 'b', which input 1 has"):
        spill.concat([one, other])


def test_a_column_that_an_input_lacks_is_counted_at_its_size(manager):
    """Arrow's own figure for `pa.nulls` is that of its bitmap."""
    vectors = pa.table({"x": [0], "vector": pa.array([[0.0] * 300], pa.list_(pa.float32(), 300))})
    plan = spill.concat([pa.table({"x": np.arange(200)}), vectors], union_by_name=True)
    first = plan.to_reader(memory=manager("100MB")).read_next_batch()
    assert first["vector"].null_count == 200
    assert 200 * 300 * 4 < held_bytes(first) < 1.1 * 200 * 300 * 4


def test_many_sorts_need_no_more_memory_than_one(manager):
    table, memory = pa.table({"x": np.arange(40_000)[::-1]}), manager("1MB")
    found = collect(spill.concat([spill.scan(table).sort("x")] * 20), memory)
    assert np.array_equal(found["x"], np.tile(np.arange(40_000), 20))
    assert memory.report().spilled_bytes


def test_ordered_dictionaries_merge_their_orders():
    def part(*levels):
        return pa.table({"x": pa.DictionaryArray.from_arrays([0], levels, ordered=True)})

    halves = [part("z", "y"), part("y", "x")], [part("x", "w"), part("w", "v")]
    found = collect(spill.concat(map(spill.concat, halves)).shuffle(seed=1))["x"]
    assert found.chunk(0).dictionary.to_pylist() == list("zyxwv")

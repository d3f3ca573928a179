import numpy as np
import pyarrow as pa
import pytest

import spill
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

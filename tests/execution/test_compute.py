"""Computed columns, exploded lists, samples and counts."""

import datetime
import pickle
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.files import write_file
from support.plans import collect, workload
from support.reference_plans import mix

TABLE = pa.table(
    {
        "id": [1, 2, None, 4],
        "text": pa.array([" Ab c", None, "", "x1 y22"]).dictionary_encode(),
        "tokens": [[1, 2, 3], [], None, [None, 5]],
    }
)


@pytest.mark.parametrize(
    "formula",
    [
        "lower(trim(text))",
        "length(tokens) + id",
        "tokens[-2:]",
        "string_split(text, ' ')",
        r"regexp_replace(text, '\d+', '#', 'g')",
        "CASE WHEN id > 1 THEN id / 4 END",
        "id::HUGEINT * 10",
        "DATE '2026-01-31'",
        "coalesce(tokens, [])",
        "coalesce(tokens[:1], [7], [8])",
        "epoch_ms(TIMESTAMP '1969-12-31 23:59:58.0006' + INTERVAL 1 SECOND)",
        "epoch_ms(TIMESTAMP '2026-01-31 00:00:00.0006') + epoch_ms(DATE '2026-01-31')",
    ],
)
def test_a_column_has_duckdbs_values_and_type(formula):
    expected = duckdb.from_arrow(TABLE).select(f"{formula} AS x").to_arrow_table()["x"]
    plan = pickle.loads(pickle.dumps(spill.scan(TABLE).with_columns(x=formula).select("x")))
    assert collect(plan)["x"].equals(expected)


def test_formulas_see_the_columns_as_they_were_and_replace_them_in_place():
    plan = spill.scan(TABLE).with_columns(id="text", text=pc.field("id") * 2, more="id")
    assert plan.schema.names == ["id", "text", "tokens", "more"]
    assert collect(plan).drop("tokens")[:1].to_pylist() == [{"id": " Ab c", "text": 2, "more": 1}]


def test_a_formula_fails_only_where_it_is_needed():
    plan = spill.scan(TABLE).with_columns(bad="4 // (id - 2)", good="id")
    with pytest.raises(spill.ExpressionError, match=r"bad = 4 // \(id - 2\) fails on a row"):
        collect(plan)
    assert collect(plan.drop("bad"))["good"].equals(TABLE["id"])


def test_columns_far_larger_than_their_inputs_come_in_small_batches():
    plan = spill.scan(pa.table({"x": ["a"] * 4000})).with_columns(x="repeat(x, 10000)")
    sizes = [batch.nbytes for batch in plan.to_reader(memory="32MB")]
    assert max(sizes) < 1e6 < 40e6 < sum(sizes)


def test_untouched_columns_stay_lazy(tmp_path):
    path = write_file(tmp_path / "in.spill", workload("nested", 1), 300)
    plan = spill.scan(path).with_columns(pair="[id, key]").explode("pair").sample(0.5, seed=1)
    stats = spill.concat([plan, plan]).write(tmp_path / "out.spill")
    assert stats.rows
    assert (stats.values_decoded, stats.values_encoded) == (0, 0)


def stable_hashes(values, data_type=None):
    table = pa.table({"x": pa.array(values, data_type)})
    return collect(spill.scan(table).with_columns(x="stable_hash(x)"))["x"].to_pylist()


def test_the_stable_hash_of_an_integer_is_the_documented_one():
    key = b"\1" + (7 + 2**63).to_bytes(8, "big")
    assert stable_hashes([7]) == [mix(mix(int.from_bytes(key[:8], "little")) ^ key[8])]


@pytest.mark.parametrize(
    ("values", "types"),
    [
        ([0, 7, None], [pa.int8(), pa.uint64(), pa.dictionary(pa.int8(), pa.int64())]),
        ([0.0, 1.5, None], [pa.float32(), pa.float64()]),
        (["", "a", None], [pa.string(), pa.string_view()]),
        ([Decimal("1.5"), Decimal(0), None], [pa.decimal32(4, 1), pa.decimal128(30, 9)]),
        ([datetime.datetime(2026, 1, 1), None], [pa.timestamp("s"), pa.timestamp("ns", "UTC")]),
        ([[1, 2], [2, 1], None], [pa.list_(pa.int8(), 2), pa.large_list(pa.int64())]),
        ([{"a": 1}, {"a": None}, None], [pa.struct({"a": t}) for t in ("int8", "uint32")]),
    ],
)
def test_equal_values_hash_alike_in_any_type_of_their_kind(values, types):
    first, *others = (stable_hashes(values, each) for each in types)
    assert len(set(first)) == len(values)
    assert others == [first] * len(others)


@pytest.mark.parametrize("by", [None, "user"])
def test_a_split_gives_each_row_to_one_side_in_about_its_share(by):
    ids = np.arange(40_000)
    plan = spill.scan(pa.table({"id": ids, "user": ids // 4})).sample(0.5, seed=1, by=by)
    sides = [collect(side) for side in plan.split([0.7, 0, 0.2, 0.1], seed=1, by=by)]
    assert pa.concat_tables(sides).sort_by("id").equals(collect(plan))
    assert [len(side) for side in sides] == pytest.approx([14_000, 0, 4000, 2000], rel=0.12)
    users = [set(side["user"].to_pylist()) for side in sides]
    assert users[0].isdisjoint(users[2]) == bool(by)


def test_a_key_has_the_same_side_in_every_table():
    tables = (
        pa.table({"user": np.arange(500, dtype=np.uint16)}),
        pa.table({'a "name"': np.arange(500)[::-1].repeat(2)}),
    )
    one, other = (
        set(collect(spill.scan(t).sample(0.3, seed=-5, by=t.column_names))[0].to_pylist())
        for t in tables
    )
    assert one == other
    assert 100 < len(one) < 200


@pytest.mark.parametrize("column", ["tokens", "events", "sparse"])
def test_explode_is_duckdbs_unnest(column):
    table = workload("nested", 1).select(["id", column])[3:]
    expected = duckdb.from_arrow(table).select(f"id, unnest({column}) AS {column}").to_arrow_table()
    found = collect(spill.scan(table).explode(column), "26MB")
    assert found.equals(expected.cast(found.schema))


def test_explode_takes_maps_and_ordered_dictionaries_and_a_lone_column():
    sizes = pa.DictionaryArray.from_arrays([2, 0], ["S", "M", "L"], ordered=True)
    maps = pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8()))
    plan = spill.scan(pa.table({"m": maps, "s": pa.FixedSizeListArray.from_arrays(sizes, 1)}))
    found = collect(plan.explode("m", keep_empty=True))
    assert found["m"].to_pylist() == [{"key": "a", "value": 1}, None]
    assert collect(plan.select("s").explode("s"))["s"].chunk(0).equals(sizes)


def test_count_and_head(tmp_path):
    plan = spill.scan(path := write_file(tmp_path / "t.parquet", TABLE, 2))
    exploded = plan.explode("tokens").sort("id")
    assert (plan.filter("id > 1").count(), exploded.count(), exploded.limit(2).count()) == (2, 5, 2)
    assert plan.sort(("id", "descending")).head(2)["id"].to_pylist() == [4, 2]
    assert "4 rows of id: int64, text: dictionary" in repr(plan)
    path.unlink()
    assert spill.concat([plan, plan.with_columns(id="id + 1")]).shuffle().count() == 8


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda plan: plan.with_columns(x="txet"), spill.PlanError, "Did you mean 'text'"),
        (lambda plan: plan.with_columns(x="hash(id)"), spill.PlanError, "use stable_hash"),
        (lambda plan: plan.with_columns(x=1), TypeError, "SQL text"),
        (lambda plan: plan.explode("id"), spill.UnsupportedTypeError, "not a list"),
        (lambda plan: plan.sample(10, seed=1), spill.PlanError, "from 0 to 1"),
        (lambda plan: plan.split([0.5, 0.4], seed=1), spill.PlanError, "add up to 1"),
    ],
)
def test_wrong_steps_are_refused_as_the_plan_is_built(step, error, message):
    with pytest.raises(error, match=message):
        step(spill.scan(TABLE))

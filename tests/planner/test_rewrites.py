"""Rewrites change how a plan runs, and never its rows."""

import itertools

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from spill.planner.planning import make_blueprint
from spill.runtime.options import RunOptions
from support.files import write_file
from support.plans import collect
from support.random_plans import Case
from support.values import rows_of


@pytest.mark.filterwarnings("ignore:.*is an ordered dictionary")
@pytest.mark.parametrize("seed", range(600))
@pytest.mark.sampled(21)
def test_the_same_rows_in_the_same_order_with_rewrites_and_without(seed, tmp_path):
    paths = (tmp_path / f"{number}.spill" for number in itertools.count())

    def scan(table):
        try:
            return spill.scan(write_file(next(paths), table, 7) if len(table) else table)
        except spill.UnsupportedTypeError:
            return spill.scan(table)

    case = Case(seed, scan, most_steps=6)
    as_written = make_blueprint(case.plan._node, rewrites=()).program().stream(RunOptions())
    assert rows_of(pa.Table.from_batches(as_written, case.plan.schema)) == case.rows
    assert rows_of(collect(case.plan)) == case.rows


@pytest.fixture
def sides(tmp_path):
    left = pa.table({"k": [1, 2, 3], "a": [5, 0, 7], "x": [0.0, -0.0, 1.0]})
    right = pa.table({"k": [1, 3, 4], "b": [1, 2, 3], "unused": [0] * 3})
    return [
        spill.scan(write_file(tmp_path / f"{n}.arrow", t))
        for n, t in {"l": left, "r": right}.items()
    ]


def steps(plan, **options):
    return [line.strip() for line in plan.explain(**options).partition("\n\n")[0].splitlines()]


def test_a_filter_goes_through_a_sort_a_rename_and_a_join_to_both_scans(sides):
    left, right = sides
    plan = left.join(right, "k").rename(b="c").sort("a").filter("a > 0 AND c < 2 AND a > c")
    assert steps(plan.select("k")) == [
        "select k",
        "sort by a",
        "select k, a",
        "filter a > c",
        "inner join on k",
        "scan 'l.arrow' (3 rows), where a > 0",
        "scan 'r.arrow' (3 rows), where c < 2",
    ]
    assert collect(plan)["k"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("build", "condition", "rows"),
    [
        (lambda left, right: left.join(right, "k", how="left"), "b IS NULL", 1),
        (lambda left, right: left.join(right, "k", how="full"), "k = 4", 1),
        (lambda left, right: left.join(right, "k"), "35 // a > 5", 1),
        (lambda left, right: left.join(right, "k"), pc.scalar(35) / pc.field("a") > 5, 1),
        (lambda left, right: left.sort("a").limit(1), "a > 0", 0),
        (lambda left, right: left.shuffle(seed=1), "a > 0", 2),
        (lambda left, right: left.distinct("x"), "1 / x < 0", 0),
        (lambda left, right: left.group_by("x").aggregate(n="count"), "1 / x < 0", 0),
    ],
)
def test_a_filter_stays_where_moving_it_could_change_the_rows_or_fail(
    build, condition, rows, sides
):
    plan = build(*sides).filter(condition)
    assert not any("where" in step for step in steps(plan))
    assert len(collect(plan)) == rows


def test_limits_sorts_columns_and_order_that_are_not_needed_go(sides):
    left, right = sides
    assert steps(left.sort("a", "k").sort("a").limit(2))[0] == "sort by a, k, keeping the first 2"
    assert steps(left.limit(2).filter("a > 0")) == [
        "scan 'l.arrow' (rows 0 to 2 of 3), where a > 0"
    ]
    joined = left.join(right, "k")
    assert "unused  dropped" in joined.drop("unused").explain()
    assert steps(joined)[0].startswith("restore the order")
    assert not any("restore" in step for step in steps(joined, ordered=False))
    assert not any(
        "restore" in step for step in steps(joined.group_by("a").aggregate(n="count").sort("a"))
    )

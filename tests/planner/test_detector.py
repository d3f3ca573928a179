import re
import unittest.mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.plans import collect, workload

TABLE = workload("nested", 1)
NESTED = ["tokens", "events", "features", "sparse"]


def fates(plan, **options):
    lines = plan.explain(**options).split("\n\n")[1].splitlines()
    return {
        name: (fate, why)
        for name, fate, why in (re.split(" +", line, maxsplit=2) for line in lines)
    }


def counts(plan, tmp_path, **options):
    """As for rows that do not fit in memory."""
    with unittest.mock.patch("spill.planner.planning.fits_unpacked", return_value=False):
        stats = plan.write(tmp_path / "out.arrow", overwrite=True, **options)
    return stats.values_encoded / len(TABLE), stats.values_decoded / len(TABLE)


def test_each_columns_fate_has_a_reason():
    plan = (
        spill.scan(TABLE)
        .shuffle(seed=1)
        .filter(pc.list_value_length(pc.field("tokens")) > 3)
        .drop("sparse")
    )
    assert fates(plan) == {
        "id": ("eager", "not packed, as a few scalars move faster than they encode"),
        "key": ("eager", "not packed, as a few scalars move faster than they encode"),
        "score": ("eager", "not packed, as a few scalars move faster than they encode"),
        "tokens": ("lazy", "packed before shuffle; decoded for filter"),
        "events": ("lazy", "packed before shuffle; decoded for the output"),
        "features": ("lazy", "packed before shuffle; decoded for the output"),
        "sparse": ("dropped", "not needed, so never read"),
    }


@pytest.mark.parametrize(("lazy", "packed"), [("auto", 4), ("always", 6), ("never", 0)])
def test_the_switch(lazy, packed, tmp_path):
    assert counts(spill.scan(TABLE).sort("key"), tmp_path, lazy=lazy) == (packed, packed)


def test_nothing_is_packed_where_no_operator_holds_rows(tmp_path):
    assert counts(spill.scan(TABLE).filter(pc.field("score") > 0.5).limit(99), tmp_path) == (0, 0)


def test_many_scalars_are_packed():
    wide = pa.table({f"c{n}": [n] for n in range(30)})
    assert [fate for fate, _ in fates(spill.scan(wide).sort("c0")).values()] == ["eager"] + [
        "lazy"
    ] * 29


def test_a_long_plan_encodes_and_decodes_each_value_once(tmp_path, manager):
    right = spill.scan(TABLE).select("id", "events").rename(events="again")
    plan = spill.scan(TABLE).shuffle(seed=1).join(right, on="id").distinct("id").sort("key")
    memory = manager("5MB")
    assert counts(plan, tmp_path, memory=memory) == (5, 5)


def test_only_the_rows_that_survive_are_decoded(tmp_path):
    plan = spill.scan(TABLE).shuffle(seed=1).filter(pc.field("id") < 10)
    assert counts(plan, tmp_path) == (4, 4 * 10 / len(TABLE))


def test_first_last_and_list_carry_lazy_rows(tmp_path):
    plan = spill.scan(TABLE).group_by("id").aggregate(a=("first", "events"), b=("list", "events"))
    assert counts(plan, tmp_path) == (1, 2)
    assert fates(plan)["b"] == ("lazy", "made by group; decoded for the output")


def test_a_limit_after_a_sort_holds_only_the_top_rows(manager):
    table, memory = workload("embeddings", 24), manager("6MB")
    plan = spill.scan(table).sort("key").drop("score").limit(20)
    assert "keeping the first 20" in plan.explain()
    assert collect(plan, memory).equals(table.sort_by("key").drop_columns("score")[:20])
    assert memory.report().spilled_bytes == 0


def test_order_is_restored_only_where_it_can_be_seen():
    def restorations(plan, ordered=True):
        return plan.explain(ordered=ordered).count("restore the order")

    joined = spill.scan(TABLE).join(TABLE.select(["id"]), on="id")
    assert (restorations(joined), restorations(joined, ordered=False)) == (1, 0)
    assert restorations(joined.sort("key")) == 0
    assert restorations(joined.group_by("id").aggregate(n="count")) == 1
    assert restorations(joined.group_by("id").aggregate(n=("last", "key"))) == 2
    assert restorations(joined.group_by("id").aggregate(n="count").sort("id")) == 0
    assert restorations(joined.group_by("id").aggregate(n=("last", "key")).sort("id")) == 1


def test_filters_are_bound_when_the_plan_is_built():
    plan = spill.scan(TABLE)
    for condition in (pc.field("nope") > 1, pc.field("tokens") > 1, pc.field("score") + 1):
        with pytest.raises(spill.PlanError, match=r"the (filter|expression)"):
            plan.filter(condition)
    by_position = plan.filter(pc.field(2) > 0.5).select("id")
    assert collect(by_position).equals(TABLE.filter(pc.field("score") > 0.5).select(["id"]))


def test_a_plan_without_columns_still_has_rows():
    assert collect(spill.scan(TABLE).sort("key").select()).num_rows == len(TABLE)


def test_names_cannot_drive_the_terminal():
    assert "\x1b" not in spill.scan(pa.table({"\x1b[2J": [1]})).sort("\x1b[2J").explain()


def test_rows_that_fit_in_memory_are_not_packed(tmp_path):
    plan = spill.scan(TABLE).sort("key")
    assert fates(plan, memory="1GB")["events"] == ("eager", "not packed, as the rows fit in memory")
    assert fates(plan, memory="26MB")["events"][0] == "lazy"
    stats = plan.write(tmp_path / "out.arrow", memory="1GB")
    assert (stats.values_encoded, stats.spilled_bytes) == (0, 0)

import datetime as dt
import math
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import spill
from support.plans import collect


def matches(left, right, **options):
    rows = pa.table({"t": right, "row": range(len(right))})
    return collect(spill.scan(pa.table({"t": left})).join_asof(rows, "t", **options))[
        "row"
    ].to_pylist()


def test_ties_nulls_and_nans():
    left, right = [2.0, None, math.nan, 0.5, 9.0], [2.0, 1.0, None, 2.0, math.nan]
    assert matches(left, right) == [3, None, None, None, 3]
    assert matches(left, right, direction="forward") == [0, None, None, 1, None]


def times(values, unit):
    return pa.array(values, pa.timestamp(unit, "UTC"))


@pytest.mark.parametrize(
    ("left", "right", "tolerance"),
    [
        ([15, 16], pa.array([10], pa.int8()), 5.5),
        ([2**63 - 2, 2**63 - 1], [-(2**63)], 2**64 - 2),
        ([1.5, 1.75], [1.0], 0.5),
        ([Decimal("1.10"), Decimal("1.11")], [Decimal("1.0")], 0.1),
        ([dt.date(2024, 1, 3), dt.date(2024, 1, 4)], [dt.date(2024, 1, 1)], dt.timedelta(hours=60)),
        (times([1500, 1501], "ns"), times([0], "ns"), pd.Timedelta(1500, "ns")),
        (times([61, 62], "s"), times([1], "s"), dt.timedelta(minutes=1)),
        (times([61_000, 61_001], "ms"), times([1], "s"), dt.timedelta(minutes=1)),
    ],
)
def test_a_match_may_be_just_as_far_as_the_tolerance(left, right, tolerance):
    assert matches(left, right, tolerance=tolerance) == [0, None]


def test_text_and_no_right_rows():
    assert matches(["2024-02", "2023"], ["2024-01"]) == [0, None]
    assert matches([1], pa.array([], pa.int64())) == [None]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1], {"direction": "up"}, "backward, forward"),
        ([1], {"tolerance": dt.timedelta(1)}, "must be a number"),
        ([1], {"tolerance": -1}, "at least 0"),
        (times([1], "s"), {"tolerance": 5}, "must be a span of time"),
        ([[1]], {}, "on times, numbers or text"),
    ],
)
def test_what_makes_no_sense_is_refused(values, options, message):
    with pytest.raises((ValueError, spill.UnsupportedTypeError), match=message):
        matches(values, values, **options)


def test_carried_columns_stay_lazy():
    left = pa.table({"user": [1], "t": [1], "tokens": [[1]]})
    right = pa.table({"user": [1], "t": [1], "vector": [[0.5]]})
    text = spill.scan(left).join_asof(right, "t", by="user").explain()
    assert "as-of join on t, backward, by user" in text
    assert "tokens  lazy" in text
    assert "vector  lazy" in text

"""Statistics skip groups, but never one that holds a match."""

import datetime
import operator
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spill
from support.files import write_file

NAN, X = float("nan"), pc.field("x")
DAY = datetime.datetime(2026, 1, 1)
with_statistics = pytest.mark.parametrize("suffix", [".parquet", ".spill"])
POOLS = {
    pa.float64(): [-np.inf, -1.5, -0.0, 0.0, 0.1, 2.0, np.inf, NAN],
    pa.float32(): [-1.5, -0.0, 0.0, 0.5, NAN],
    pa.int8(): [-128, -1, 0, 5, 127],
    pa.uint32(): [0, 5, 2**31, 2**32 - 1],
    pa.uint64(): [0, 5, 2**63, 2**64 - 1],
    pa.bool_(): [False, True],
    pa.string(): ["", "a", "a" * 64 + "b", "a" * 63 + "é" * 9, "z" * 5000, "é"],
    pa.binary(): [b"", b"\x7f", b"\x80", b"\xff" * 70, b"\xff" * 70 + b"\x00"],
    pa.decimal128(5, 2): [Decimal("-1.25"), Decimal("0.00"), Decimal("300.10")],
    pa.date32(): [datetime.date(1960, 1, 1), datetime.date(2026, 1, 1)],
    pa.timestamp("s"): [DAY, DAY + datetime.timedelta(seconds=1), datetime.datetime(1900, 1, 1)],
    pa.timestamp("ns", "Asia/Tokyo"): [0, 1, 2, 10**18],
    pa.duration("ms"): [-1, 0, 1],
}


def read(path, predicate):
    with spill.open_reader(path, threads=1) as reader:
        reader.set_read_schema(["id"], predicate=predicate)
        return [i for batch in reader for i in batch["id"].to_pylist()], reader.metrics


def random_predicate(rng, data_type, depth=2):
    if depth and rng.random() < 0.5:
        one, other = (random_predicate(rng, data_type, depth - 1) for _ in range(2))
        return rng.choice([one & other, one | other, ~one])
    values = [rng.choice([None, *POOLS[data_type] * 3]) for _ in range(2)]
    value = pc.scalar(pa.scalar(values[0], data_type))
    compare = rng.choice([getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")])
    choices = [compare(X, value), compare(value, X)] * 3
    choices += [X.is_valid(), X.is_null(), X.is_null(True), X.isin(pa.array(values, data_type))]
    if pa.types.is_floating(data_type):
        choices += [X.is_nan(), compare(X, 0.1)]
    return rng.choice(choices + [X] * pa.types.is_boolean(data_type))


@with_statistics
@pytest.mark.parametrize("data_type", POOLS, ids=str)
@pytest.mark.sampled(11)
def test_random_predicates_lose_no_row(data_type, suffix, tmp_path):
    rng, values = random.Random(str(data_type)), []
    for _ in range(40):
        values += rng.choices(rng.sample([None, *POOLS[data_type]], rng.randint(1, 2)), k=3)
    table = pa.table({"id": np.arange(120), "x": pa.array(values, data_type)})
    path, skipped = write_file(tmp_path / f"t{suffix}", table, 3), 0
    for _ in range(25):
        predicate = random_predicate(rng, data_type)
        ids, metrics = read(path, predicate)
        assert ids == table.filter(predicate)["id"].to_pylist(), predicate
        skipped += metrics.skipped_rows
    assert skipped > (0 if pa.types.is_duration(data_type) else 300)


@with_statistics
@pytest.mark.parametrize(
    ("predicate", "groups"),
    [
        (X < 150, 2),
        (X >= 2.5e2, 8),
        (~(X > 99), 1),
        ((X == 5) | (X == 905), 2),
        (X.isin([5, 6, 777, 5000]), 2),
        ((X > 250) & (pc.field("id") * 2 < 5), 8),
        (X.is_null(), 0),
        (pc.field("word") == "0420", 1),
        (pc.field("word").isin(["0001", "0999"]), 2),
        (X + 1 < 5, 10),
    ],
    ids=str,
)
def test_just_the_groups_that_may_match_are_probed(predicate, groups, suffix, tmp_path):
    ids = np.arange(1000)
    table = pa.table({"x": ids, "word": [f"{i:04}" for i in ids], "id": ids})
    found, metrics = read(write_file(tmp_path / f"t{suffix}", table, 100), predicate)
    assert found == table.filter(predicate)["id"].to_pylist()
    assert metrics.skipped_rows == 1000 - 100 * groups


@with_statistics
def test_a_nan_is_not_within_any_bounds(suffix, tmp_path):
    table = pa.table({"id": [0, 1, 2, 3], "x": [1.0, NAN, 1.0, None]})
    path = write_file(tmp_path / f"t{suffix}", table, 2)
    assert [read(path, p)[0] for p in (X != 1, ~(X <= 1), X.is_nan(), X > 1)] == [[1], [1], [1], []]

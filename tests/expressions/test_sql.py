"""SQL conditions mean what they do in DuckDB."""

import collections
import datetime
import pickle
import random
import uuid
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spill
from support import random_conditions
from support.files import write_file
from support.plans import collect


def ids(source, condition):
    return collect(spill.scan(source).filter(condition).select("id"), threads=1)["id"].to_pylist()


def duckdb_with(table, zone="UTC"):
    connection = duckdb.connect(config={"threads": 1}).register("given", table)
    return connection.execute(f"SET TimeZone = '{zone}'; CREATE TABLE t AS FROM given")


def duckdb_ids(connection, condition):
    return [
        n
        for (n,) in connection.execute(f"SELECT id FROM t WHERE {condition} ORDER BY id").fetchall()
    ]


ROWS = pa.table(
    {
        "id": range(5),
        "n": [1, -7, None, 4, 0],
        "score": pa.array([0.1, 0.5, 0.9, None, 0.0], pa.float32()),
        "lang": pa.array(["en", "DE", None, "it's", "en_GB"]).dictionary_encode(),
        "ok": [True, False, None, True, False],
        "price": [Decimal(text) for text in ("0.10", "0.20", "0.30", "1.00", "9.99")],
        "day": [datetime.date(2026, 1, day) for day in range(1, 6)],
        "at": [datetime.datetime(2026, 1, 1, hour) for hour in range(5)],
        "my point": [{"x": x} for x in range(5)],
        "tags": [[], [1], [1, 2], None, [3]],
    }
)


@pytest.mark.parametrize(
    "condition",
    [
        "score < 0.5 OR n IS NULL",
        "score = 0.1",
        "NOT (n > 0 AND ok)",
        "n IS NOT NULL AND ok IS NOT TRUE",
        "n IN (1, 4)",
        "n NOT IN (1, NULL)",
        "n NOT BETWEEN -7 AND 0",
        "n / 2 = 0.5",
        "n % 3 = -1",
        "-n * 2 + 1 > abs(id - 9)",
        "lang = 'it''s' OR lower(lang) = 'de'",
        "lang LIKE 'en%' AND lang NOT ILIKE '%gb'",
        "length(lang) = 2 AND length(tags) < 1",
        "coalesce(n, 9) <> 9",
        "price >= 0.3",
        "day > '2026-01-03' OR day = DATE '2026-01-01'",
        "\"at\" < '2026-01-01 02:00:00'",
        '"my point".x >= 3',
        "ok",
        "ok = ok IS NULL",
        "n > 0 IS TRUE",
        "n > 0 IS NOT TRUE AND NOT ok = false IS NULL",
        "-2 ^ 2 = 4 AND 1 + 2 || 3 = '33' -- a comment",
        "N > 0 AND LANG IN ['en', 'fr']",
        "\"at\" >= '2026-01-01 02:00:00'::DATE",
        "CASE WHEN n <> 0 THEN 8 // n ELSE 0 END > 1",
        "8 % n = 0 AND n <> 0",
        "tags[-1] = 2 OR list_contains(tags, 3) OR \"my point\"['x'] = 0",
        "score::VARCHAR = '0.1' OR (price / 3)::VARCHAR LIKE '3.33%'",
        "strptime(strftime(day, '%d.%m.%Y'), '%d.%m.%Y') = day + INTERVAL 0 DAYS",
        "\"at\"::TIME > '02:30' AND \"at\"::VARCHAR <> '2026-01-01 04:00:00'",
        "(tags::DOUBLE[])[1] = 1",
        "TRY_CAST(lang AS DATE) IS NULL AND epoch_ms(id * 1000) > '1970-01-01 00:00:02'",
    ],
)
def test_everyday_conditions(condition):
    assert ids(ROWS, condition) == duckdb_ids(duckdb_with(ROWS), condition)


EDGES = pa.table(
    {
        "id": range(4),
        "views": [20_000_001, 1, 2, None],
        "age": pa.array([100, -100, 0, None], pa.int8()),
        "price": [Decimal(text) for text in ("19.99", "0.30", "-19.99", "0.01")],
        "hash": pa.array([2**63 + 5, 2**64 - 5, 1, 0], pa.uint64()),
        "f": pa.array([19.99, 0.3, np.nan, 1.0], pa.float32()),
        "path": ["a\\b", "a%", "\\", "東京" * 20],
    }
)


@pytest.mark.parametrize("suffix", [".arrow", ".parquet", ".spill"])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("views > 1.5", [0, 2]),
        ("age * 2 > 0", [0]),
        ("price * 100 > 5", [0, 1]),
        ("hash > 1", [0, 1]),
        ("hash % 10 = 1", [1, 2]),
        ("hash = 9223372036854775813", [0]),
        ("abs(price) = 19.99", [0, 2]),
        ("price - 0.1 >= 0.2", [0, 1]),
        ("abs(f) = 19.99", [0]),
        ("f - 0.1 >= 0.2", [0, 1, 2, 3]),
        ("f > 1", [0, 2]),
        ("path LIKE '%\\%'", [0, 2]),
        (pc.field("path").isin(["東京" * 20]), [3]),
        pytest.param(f"views IN ({', '.join(map(str, range(2, 10_002)))})", [2], id="long IN"),
        pytest.param(" OR ".join(f"views = {n}" for n in range(2, 1202)), [2], id="many ORs"),
        pytest.param("views" + " % 1000" * 14 + " = 1", [0, 1], id="chained remainders"),
        pytest.param("nullif(" * 30 + "views" + ", 2)" * 30 + " = 1", [1], id="shared operands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conditions_at_the_edges_of_types_and_sizes(condition, expected, suffix, tmp_path):
    plan = spill.scan(write_file(tmp_path / f"t{suffix}", EDGES, 1)).filter(condition)
    assert collect(pickle.loads(pickle.dumps(plan)))["id"].to_pylist() == expected
    assert "where" in plan.explain()


@pytest.mark.parametrize(
    "condition",
    [
        "t >= '2026-03-08 03:00:00'",
        "t = '2026-03-08 02:30:00'",
        "t < '2026-03-08 07:00:00+00' OR t::DATE = '2026-11-01'",
        "hour(t + INTERVAL 1 DAY) = hour(t)",
        "date_trunc('day', t) = DATE '2026-03-08'",
        "date_trunc('hour', t) > '2026-11-01 05:00:00Z'",
    ],
)
def test_a_columns_own_zone_stands_for_the_setting(condition):
    zone, starts = "America/New_York", ["2026-03-07T00", "2026-11-01T00"]
    times = np.add.outer(
        np.array(starts, "M8[us]"), np.arange(96) * np.timedelta64(30, "m")
    ).ravel()
    table = pa.table({"id": range(192), "t": pa.array(times, pa.timestamp("us", zone))})
    assert 0 < len(found := ids(table, condition)) < 192
    assert found == duckdb_ids(duckdb_with(table, zone), condition)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 1", "Did you mean 'score'"),
        ("n >", "ends too soon"),
        ("n IN (SELECT 1)", "'SELECT 1\\)' is not supported"),
        ("n = 1; DROP TABLE t", "'; DROP TABLE t' is not supported"),
        ("n > 0 AND day > 'soon'", "day > 'soon'.*'soon' is not a DATE"),
        ("lang > 5", "VARCHAR and INTEGER"),
        ("soundex(lang) = 'E5'", "no function soundex"),
        ("lang LIKE lang", "must be literals"),
        ("regexp_matches(lang, '(')", "regexp_matches.*missing"),
        pytest.param("(" * 5000 + "ok" + ")" * 5000, "more than 100 deep", id="brackets"),
        pytest.param("n" + " + 1" * 5000 + " > 0", "more than 100 deep", id="a long sum"),
    ],
)
def test_a_refusal_names_the_part(condition, message):
    with pytest.raises(spill.PlanError, match=message):
        spill.scan(ROWS).filter(condition)


def test_a_failure_on_a_row_blames_the_filter_and_not_the_file(tmp_path):
    with pytest.raises(
        spill.ExpressionError, match=r"8 // n > 0 fails on a row: [dD]ivide by zero"
    ):
        ids(write_file(tmp_path / "t.parquet", ROWS), "8 // n > 0")


def test_the_reader_takes_sql(tmp_path):
    with spill.open_reader(write_file(tmp_path / "t.parquet", ROWS, 1)) as reader:
        reader.set_read_schema(["id"], predicate="day > '2026-01-03' AND price < 2")
        assert pa.Table.from_batches(reader)["id"].to_pylist() == [3]
        assert reader.metrics.skipped_rows == 4


@pytest.mark.parametrize("first_seed", range(0, 6000, 250))
@pytest.mark.sampled(24)
@pytest.mark.heavy
def test_random_conditions_with_statistics_and_without(first_seed, tmp_path, record_property):
    table = random_conditions.table(random.Random(first_seed), 12, 4)
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=4)
    connection, outcomes = duckdb_with(table), collections.Counter()
    # DuckDB reads Parquet's coarser units so. Its rewriting of `date_trunc` loses rows.
    for name in "at_s", "at_ms":
        connection.execute(f"ALTER TABLE t ALTER {name} TYPE TIMESTAMP")
    connection.execute("SET disabled_optimizers = 'expression_rewriter'")
    sources = [table, path, write_file(tmp_path / "t.spill", table, 4)]
    whole, *with_statistics = map(spill.scan, sources)
    for seed in range(first_seed, first_seed + 250):
        condition = random_conditions.condition(random.Random(seed))
        try:
            expected = duckdb_ids(connection, condition)
            for source in whole, with_statistics[seed % 2]:
                assert ids(source, condition) == expected, condition
            outcomes["equal"] += 1
        except (duckdb.Error, spill.PlanError, spill.ExpressionError) as error:
            outcomes["invalid" if isinstance(error, duckdb.Error) else type(error).__name__] += 1
    record_property("outcomes", dict(outcomes))
    assert outcomes["equal"] > 210
    assert outcomes["PlanError"] + outcomes["ExpressionError"] < 5


@pytest.mark.parametrize(
    "formula",
    [
        "regexp_matches(s, 'A', 'ic')",
        "regexp_matches(s, 'A', 'ci')",
        "n % 7",
        "n % -1",
        "d % 0.007",
        "1000.5 % d",
        "n::HUGEINT * n % 1000000007",
        *(f"{name}(s)" for name in ("lcase", "ucase", "char_length", "len")),
        "instr(s, 'c') + array_length(str_split(s, 'b')) + len(split(s, 'c'))",
        "list_element(list_value(n, 2), 2) + array_extract([1], 1)",
        "array_contains([n], 5) AND list_has([n], 5)",
        "datepart('day', datetrunc('month', t)) + datediff('day', t, DATE '2027-01-01')",
    ],
)
def test_values_are_duckdbs(formula):
    decimals = pa.array([Decimal("-12.345"), Decimal("9" * 30 + ".001")], pa.decimal128(33, 3))
    days = [datetime.date(2026, 3, 4)] * 2
    table = pa.table({"s": ["abc", "Ab"], "n": [5, -(2**62) - 1], "d": decimals, "t": days})
    found = collect(spill.scan(table).with_columns(x=formula))["x"].to_pylist()
    assert found == [x for (x,) in duckdb_with(table).sql(f"SELECT {formula} FROM t").fetchall()]


def test_a_group_that_cannot_be_put_in_is_refused():
    with pytest.raises(spill.PlanError, match="from 0 to 7"):
        spill.scan(pa.table({"s": ["a"]})).with_columns(
            x=rf"regexp_replace(s, '{'(a)' * 8}', '\8')"
        )


@pytest.mark.parametrize(
    "condition",
    [
        "u = '550e8400-e29b-41d4-a716-446655440000'",
        "u NOT IN ('550E8400E29B41D4A716446655440000', '{00000000-0000-0000-0000-000000000001}')",
        "u > '80000000-0000-0000-0000-000000000000'::UUID",
        "s.u = '550e8400-e29b-41d4-a716-446655440000'",
        "u::VARCHAR LIKE '550e8400-e29b-%'",
        "u = TRY_CAST(t AS UUID)",
        "m['a'] = 1 OR n[2] = 'x'",
    ],
)
def test_uuids_and_maps(condition, tmp_path):
    known = uuid.UUID("550e8400-e29b-41d4-a716-446655440000")
    uuids = pa.array([known.bytes, None, b"\xff" * 16, bytes(16)], pa.uuid())
    table = pa.table(
        {
            "id": range(4),
            "u": uuids,
            "s": pa.StructArray.from_arrays([uuids], ["u"]),
            "t": [str(known), None, "no", "0" * 32],
            "m": pa.array([{"a": 1}, None, {}, {"a": 2}], pa.map_(pa.string(), pa.int8())),
            "n": pa.array([{}, {2: "x"}, None, {1: "x"}], pa.map_(pa.int16(), pa.string())),
        }
    )
    expected = duckdb_ids(duckdb_with(table), condition)
    assert ids(write_file(tmp_path / "t.parquet", table, 1), condition) == expected != []


def test_hours_between_a_time_with_a_zone_and_one_without():
    at = pa.array([datetime.datetime(2024, 10, 26, 22)], pa.timestamp("us", "Europe/Paris"))
    table = pa.table({"id": [0], "a": at})
    condition = (
        "date_diff('hour', a, TIMESTAMP '2024-10-27 12:00:00') = 13 "
        "AND date_diff('hour', DATE '2024-10-28', a) = -25"
    )
    assert ids(table, condition) == duckdb_ids(duckdb_with(table, "Europe/Paris"), condition) == [0]


@pytest.mark.parametrize("seed", range(3))
def test_like_with_backslashes_and_escapes(seed):
    rng = random.Random(seed)

    def text(letters):
        return "".join(rng.choices(letters, k=rng.randint(1, 4)))

    table = pa.table({"id": range(300), "s": [text("a\\%.é\n") for _ in range(300)]})
    connection = duckdb_with(table)
    for _ in range(15):
        pattern, escape = (
            text(["a", "\\", "%", "%", "_", ".", "é", "!%"]),
            rng.choice(["", " ESCAPE '!'"]),
        )
        condition = f"s LIKE '{pattern}'{escape} OR s ILIKE '%A\\'"
        assert ids(table, condition) == duckdb_ids(connection, condition)


def test_text_becomes_a_boolean_in_any_slice():
    """pyarrow's `ascii_lower` gives garbage for an array whose first offset is not 0."""
    table = pa.table({"id": range(34), "s": ["TRUE", "f"] * 17})
    assert ids(table[16:], "s::BOOLEAN") == list(range(16, 34, 2))

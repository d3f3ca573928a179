"""Seeded SQL conditions over a table that has every scalar type, with nulls and extreme values."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa

_FLOATS = [0.0, -0.0, 0.1, 0.5, 1.0, -1.5, 2.5, 19.99, 16777217.0, np.inf, -np.inf, np.nan]
_DAYS = ["0001-01-01", "1969-12-31", "1970-01-01", "2024-02-29", "2026-01-31", "9999-12-31"]
_INSTANTS = ["1969-12-31 23:59:59", "2024-02-29 00:00:00", "2026-01-31 12:00:00"]
_TEXTS = ["", "a", "A", "ab", "a_b", "a%", "a\\b", " a ", "é", "東京", "it's", "1", "a\nb", "a,b,c"]


def _integers(name):
    limits = np.iinfo(name)
    middle = [n for n in (-7, -1, 0, 1, 2, 10, 100, 20_000_001) if limits.min <= n <= limits.max]
    return pa.array([limits.min, limits.max, limits.max - 1, *middle], name)


def _decimals(precision, scale):
    greatest = Decimal(f"{'9' * precision}e-{scale}")
    middle = map(Decimal, ["0", "0.1", "0.3", "-1.5", "2.5", "19.99", "-19.99", "100"])
    return pa.array([greatest, greatest.copy_negate(), *middle], pa.decimal128(precision, scale))


def _instants(unit, zone=None):
    ends = {"ns": ["1678-01-01 00:00:00.000000001", "2261-12-31 23:59:59.999999999"]}
    texts = [*_INSTANTS, *ends.get(unit, ["0001-01-01 00:00:00", "9999-12-31 23:59:59"])]
    return pa.array(texts).cast(pa.timestamp(unit)).cast(pa.timestamp(unit, zone))


POOLS = {
    "integer": {
        name: _integers(name) for name in (f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))
    },
    "decimal": {f"decimal{p}": _decimals(p, s) for p, s in [(5, 2), (18, 4), (38, 10)]},
    "float": {
        "float32": pa.array([*_FLOATS, 3.4e38, 1e-45], pa.float32()),
        "float64": pa.array([*_FLOATS, 1.7e308, 5e-324, 2.0**63]),
    },
    "text": {"word": pa.array(_TEXTS), "long_word": pa.array(_TEXTS, pa.large_string())},
    "blob": {"bytes": pa.array([b"", b"a", b"\x00", b"\x7f", b"\x80", b"\xff" * 70])},
    "boolean": {"flag": pa.array([True, False]), "other_flag": pa.array([True, False])},
    "date": {"on_day": pa.array(_DAYS).cast(pa.date32())},
    "instant": {
        **{f"at_{unit}": _instants(unit) for unit in ("s", "ms", "us", "ns")},
        "at_utc": _instants("us", "UTC"),
    },
    "time": {"clock": pa.array([datetime.time.min, datetime.time(12), datetime.time.max])},
    "span": {"took": pa.array([0, 1, -1, 86_400_000, 10**12], pa.duration("ms"))},
    "list": {"items": pa.array([[], [1], [1, None, 3], [2, 2, 2, 100]], pa.list_(pa.int32()))},
}
_LITERALS = {
    "integer": [
        0,
        1,
        2,
        -1,
        3,
        10,
        100,
        127,
        128,
        255,
        -128,
        65536,
        20_000_001,
        2**31,
        2**63 - 1,
        -(2**63),
        2**63 + 5,
        2**64 - 1,
    ],
    "decimal": [
        "0.1",
        "0.2",
        "0.30",
        "1.5",
        "-1.5",
        "2.5",
        "19.99",
        "999.99",
        "0.005",
        "16777217.0",
    ],
    "float": [
        "1e0",
        "1e-1",
        "2.5e0",
        "1e10",
        "-0e0",
        "'nan'::DOUBLE",
        "'-inf'::FLOAT",
        "0.1::FLOAT",
    ],
    "text": ["'" + text.replace("'", "''") + "'" for text in _TEXTS],
    "blob": ["'a'::BLOB", "''::BLOB", "'\\x80'::BLOB"],
    "boolean": ["TRUE", "false"],
    "date": [f"DATE '{day}'" for day in _DAYS],
    "instant": [f"TIMESTAMP '{each}'" for each in [*_INSTANTS, "2026-01-31 12:00:00.5"]],
    "time": ["TIME '12:00:00'", "TIME '00:00'", "TIME '23:59:59.999999'"],
    "span": ["INTERVAL 1 DAY", "INTERVAL '1 millisecond'", "INTERVAL '-2 hours'"],
    "list": ["[1, 2]", "[100]"],
}
_AS_STRINGS = {
    "date": _DAYS,
    "instant": [*_INSTANTS, "2026-01-31"],
    "time": ["12:00"],
    "integer": ["1"],
}
_CHOICES = {
    "count": ["0", "1", "2", "-1", "-2", "5"],
    "pattern": ["'a%'", "'%b'", "'_'", "'a_b'", "'%\\%'", "'%'", "'A%'", "'%京'", "''", "'a\\_b'"],
    "piece": ["'a'", "'b'", "','", "'京'", "' '", "'.'"],
    "regex": ["'a'", "'^a.'", "'(a)(.)'", "'\\w+$'", "'[^a]*'", "'a|é'"],
    "op": ["+", "-", "*", "%"],
    "sign": ["+", "-"],
    "unit": ["'year'", "'quarter'", "'month'", "'day'", "'hour'", "'minute'"],
    "part": ["year", "month", "day", "hour", "second", "week", "dayofweek", "isodow", "dayofyear"],
    "interval": ["INTERVAL 1 MONTH", "INTERVAL 2 DAYS", "INTERVAL '1 year 90 minutes'"],
    "integer_type": ["TINYINT", "INTEGER", "BIGINT", "UBIGINT", "USMALLINT", "HUGEINT"],
    "decimal_type": ["DECIMAL(10,1)", "DECIMAL", "DECIMAL(38,2)"],
    "float_type": ["FLOAT", "DOUBLE"],
}
_FORMS = {
    "integer": [
        *["({integer} {op} {integer})"] * 4,
        "({integer} // {integer})",
        "abs({integer})",
        "(- {integer})",
        "({integer} & {integer})",
        "({integer} >> {count})",
        "round({integer}, {count})",
        "sign({number})",
        "length({text})",
        "strlen({text})",
        "strpos({text}, {piece})",
        "{part}({moment})",
        "extract({part} FROM {moment})",
        "date_diff({unit}, {date}, {date})",
        "date_diff({unit}, {instant}, {instant})",
        "({date} - {date})",
        "len({list})",
        "({list})[{count}]",
        "CAST({number} AS {integer_type})",
        "TRY_CAST({number} AS {integer_type})",
        "TRY_CAST({text} AS INT)",
        "({boolean})::INT",
    ],
    "decimal": [
        *["({decimal} {op} {exact})", "({exact} {op} {decimal})"] * 2,
        "abs({decimal})",
        "(- {decimal})",
        "round({decimal}, {count})",
        "floor({decimal})",
        "ceil({decimal})",
        "trunc({decimal})",
        "TRY_CAST({number} AS {decimal_type})",
    ],
    "float": [
        *["({float} {op} {number})", "({number} {op} {float})", "({number} / {number})"] * 2,
        "abs({float})",
        "(- {float})",
        "round({float})",
        "round({float}, {count})",
        "floor({number})",
        "ceil({float})",
        "sqrt({number})",
        "ln({number})",
        "({number} ^ 2)",
        "TRY_CAST({number} AS {float_type})",
        "epoch({date})",
    ],
    "text": [
        "lower({text})",
        "upper({text})",
        "trim({text})",
        "ltrim({text}, {piece})",
        "({text} || {text})",
        "concat({text}, {integer})",
        "substr({text}, {count}, {count})",
        "substring({text}, {count})",
        "left({text}, {count})",
        "right({text}, {count})",
        "({text})[{count}:{count}]",
        "({text})[{count}]",
        "replace({text}, {piece}, {piece})",
        "repeat({text}, {count})",
        "lpad({text}, {count}, {piece})",
        "split_part({text}, {piece}, {count})",
        "regexp_replace({text}, {regex}, '<\\0>')",
        "regexp_replace({text}, {regex}, {piece}, 'g')",
        "regexp_extract({text}, {regex})",
        "array_to_string(string_split({text}, {piece}), '-')",
        "({exact})::VARCHAR",
        "({date})::TEXT",
        "strftime({moment}, '%m/%d %H:%M')",
    ],
    "date": ["({date} {sign} {count})", "({instant})::DATE"],
    "instant": [
        "({moment} {sign} {interval})",
        "date_trunc({unit}, {moment})",
        "({date})::TIMESTAMP",
        "({instant} {sign} took)",
    ],
    "span": ["({instant} - {instant})"],
    "list": ["({list})[{count}:{count}]", "[{integer}, {integer}]"],
}
_ANY_KIND = [
    "coalesce({same}, {same})",
    "nullif({same}, {same})",
    "least({same}, {same})",
    "greatest({same}, {same})",
    "CASE WHEN {boolean} THEN {same} ELSE {same} END",
    "CASE {integer} WHEN 1 THEN {same} WHEN {integer} THEN {same} END",
]
_TESTS = [
    *[f"{{same}} {each} {{other}}" for each in ("=", "<>", "<", "<=", ">", ">=")] * 3,
    "{same} IS NULL",
    "{same} IS NOT NULL",
    "{same} IS DISTINCT FROM {other}",
    "{same} BETWEEN {other} AND {other}",
    "{same} NOT BETWEEN {other} AND {other}",
    "{same} IN ({other}, {other}, {other})",
    "{same} NOT IN ({other}, {other})",
]
_OTHER_TESTS = [
    "{text} LIKE {pattern}",
    "{text} NOT ILIKE {pattern}",
    "{text} LIKE {pattern} ESCAPE '\\'",
    "contains({text}, {piece})",
    "starts_with({text}, {piece})",
    "regexp_matches({text}, {regex})",
    "regexp_full_match({text}, {regex})",
    "isnan({float})",
    "isfinite({float})",
    "list_contains({list}, {integer})",
]
# Without brackets, so that precedence decides.
_LOGIC = [
    "{test} AND {test}",
    "{test} OR {test}",
    "NOT {test}",
    "({test})",
    "{test} IS TRUE",
    "{test} IS NOT FALSE",
    "{test} IS NULL",
]
_FAMILIES = {
    "number": ["integer", "decimal", "float"],
    "exact": ["integer", "decimal"],
    "moment": ["date", "instant"],
}
_COMPARED = [
    *["number"] * 6,
    "integer",
    "exact",
    "text",
    "text",
    "moment",
    "moment",
    "blob",
    "boolean",
    "time",
    "span",
]


def table(rng, groups, group_rows):
    """Each group has few values of each column, so that its statistics say something."""
    columns = {"id": np.arange(groups * group_rows)}
    for pools in POOLS.values():
        for name, pool in pools.items():
            places = [None, *range(len(pool))]
            picks = [rng.choices(rng.sample(places, 2), k=group_rows) for _ in range(groups)]
            columns[name] = pool.take(pa.array([n for each in picks for n in each], pa.int64()))
    return pa.table(columns)


def condition(rng, depth=3):
    if depth and rng.random() < 0.35:
        return _filled(rng, rng.choice(_LOGIC), depth, None)
    form = rng.choice(_OTHER_TESTS if rng.random() < 0.12 else _TESTS)
    return _filled(rng, form, min(depth, rng.choice([1, 2, 3])), rng.choice(_COMPARED))


def _filled(rng, form, depth, same):
    class Slots(dict):
        def __missing__(self, slot):
            if slot in _CHOICES:
                return rng.choice(_CHOICES[slot])
            if slot == "test":
                return condition(rng, depth - 1)
            kind = same if slot in ("same", "other") else slot
            kind = rng.choice(_FAMILIES.get(kind, [kind]))
            if slot == "other" and rng.random() < 0.6:
                is_string = kind == same in _AS_STRINGS or (same == "moment" and rng.random() < 0.3)
                return f"'{rng.choice(_AS_STRINGS[kind])}'" if is_string else _literal(rng, kind)
            return value(rng, kind, depth - 1)

    return form.format_map(Slots())


def _literal(rng, kind):
    literal = "NULL" if rng.random() < 0.02 else str(rng.choice(_LITERALS[kind]))
    return f"({literal})" if literal.startswith("-") else literal


def value(rng, kind, depth):
    if depth <= 0 or rng.random() < 0.2:
        return _literal(rng, kind) if rng.random() < 0.25 else rng.choice(list(POOLS[kind]))
    if kind == "boolean":
        return f"({condition(rng, depth)})"
    is_general = kind not in _FORMS or (kind != "list" and rng.random() < 0.15)
    return _filled(rng, rng.choice(_ANY_KIND if is_general else _FORMS[kind]), depth, kind)

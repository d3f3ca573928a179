import datetime as dt
import decimal
import gzip
import io
import json
import math
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill


@pytest.fixture
def read(tmp_path):
    def read(*lines, **options):
        text = b"\n".join(each if isinstance(each, bytes) else each.encode() for each in lines)
        (path := tmp_path / "in.jsonl").write_bytes(text)
        return spill.scan(path, **options).to_reader(memory="64MB").read_all()

    return read


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("spill.formats.text.survey._SAMPLE_BYTES", 0)


@pytest.mark.parametrize(
    ("texts", "data_type", "values"),
    [
        (["1", "-2", "null"], pa.int64(), [1, -2, None]),
        (["1", "2.5e1"], pa.float64(), [1, 25]),
        (["-Infinity", "1"], pa.float64(), [-math.inf, 1]),
        ([str(2**63 - 1), str(-(2**63))], pa.int64(), [2**63 - 1, -(2**63)]),
        ([str(2**64 - 1), "1"], pa.uint64(), [2**64 - 1, 1]),
        ([str(2**64), "1"], pa.string(), [str(2**64), "1"]),
        ([str(2**53 + 1), "NaN"], pa.string(), [str(2**53 + 1), "NaN"]),
        ([str(2**53 + 2), str(10**20), "0", "0.5"], pa.float64(), [2**53 + 2, 1e20, 0, 0.5]),
        ([str(2**63), "-1"], pa.string(), [str(2**63), "-1"]),
        (['"007"', '"2024-01-31"'], pa.string(), ["007", "2024-01-31"]),
        (['"x"', "1", '{"b": ["\\""]}', "true"], pa.string(), ["x", "1", '{"b": ["\\""]}', "true"]),
        (["[]", "[1, null]"], pa.list_(pa.int64()), [[], [1, None]]),
        (['[1, "x"]'], pa.list_(pa.string()), [["1", "x"]]),
        (["{}", "null"], pa.string(), ["{}", None]),
        (["null"], pa.null(), [None]),
        (
            ['{"b": 1}', '{"\\u0062": 2.5, "c": true}'],
            pa.struct({"b": pa.float64(), "c": pa.bool_()}),
            [{"b": 1, "c": None}, {"b": 2.5, "c": True}],
        ),
    ],
)
def test_types_hold_every_value(read, texts, data_type, values):
    column = read(*(f'{{"a": {text}}}' for text in texts))["a"]
    assert (column.type, column.to_pylist()) == (data_type, values)


def test_keys_that_are_data_are_kept_as_text_or_read_as_a_map(read):
    counts = [{f"word {n}": n, "the": 1} for n in range(3000)] + [{}, None]
    lines = [json.dumps({"a": each}) for each in counts]
    assert [json.loads(each or "null") for each in read(*lines)["a"].to_pylist()] == counts
    as_map = read(*lines, schema={"a": pa.map_(pa.string(), pa.int16())})["a"]
    assert as_map.to_pylist(maps_as_pydicts="strict") == counts


def test_given_types(read):
    given = {
        "day": ('"2024-01-31"', pa.date32(), dt.date(2024, 1, 31)),
        "at": ("86400", pa.timestamp("s"), dt.datetime(1970, 1, 2)),
        "price": ("1.10", pa.decimal128(5, 2), decimal.Decimal("1.10")),
        "n": ('"12"', pa.int8(), 12),
        "vector": ("[1, 0.5]", pa.list_(pa.float16(), 2), [1, 0.5]),
        "part": ('{"a": 1, "b": 2}', pa.struct({"a": pa.large_string()}), {"a": "1"}),
        "days": ('["2024-01-31"]', pa.large_list(pa.date32()), [dt.date(2024, 1, 31)]),
    }
    line = "{" + ", ".join(f'"{name}": {text}' for name, (text, _, _) in given.items()) + "}"
    schema = pa.schema({name: each[1] for name, each in given.items()} | {"absent": pa.int8()})
    table = read(line, "{}", schema=schema)
    assert table.schema == schema
    first = {name: each[2] for name, each in given.items()} | {"absent": None}
    assert table.to_pylist() == [first, dict.fromkeys(first)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1,}', "is not valid JSON from byte 9"),
        ('{"a": tru}', "is not valid JSON from byte 7"),
        ('{"a": 1} {"a": 2}', "is not valid JSON from byte 10"),
        ('{"a": "cut', "is not valid JSON from byte 7"),
        ("{", "ends before its object does.*jq"),
        ('[{"a": 1}]', "is not an object.*jq"),
        ('{"a": 1, "a": 2}', "cannot be read as JSON.*twice"),
        (b'{"s": "caf\xe9"}', "is not UTF-8"),
        ('{"a": ' + "[" * 100_000, "is nested more than 60 deep"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(spill.InputError, match=f"in.jsonl': line 3 {message}"):
        read('{"a": 1}', "", line, '{"a": 1}')


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize(
    ("late", "message", "value"),
    [
        ('{"n": 1.5}', "has '1.5' in 'n', which is not int64", {"n": 1.5}),
        ('{"n": "007"}', "has a string in 'n'", {"n": "007"}),
        (f'{{"x": [{2**53 + 1}]}}', "has a whole number of too many", {"x": [str(2**53 + 1)]}),
        ('{"new": 1}', "has the key 'new'", {"new": 1}),
        ('{"o": [{"b": 1}]}', r"has the key 'o\[\].b'", {"o": [{"a": None, "b": 1}]}),
        ('{"none": 1}', "has a number in 'none', which is not null", {"none": 1}),
    ],
)
def test_what_the_sample_missed_gives_its_line_and_the_way_out(read, late, message, value):
    lines = ['{"n": 1, "x": [0.5], "o": [{"a": 1}], "none": null}'] * 5000 + [late]
    with pytest.raises(spill.InputError, match=f"line 5,001 {message}.*schema=.*infer_all"):
        read(*lines)
    assert read(*lines, infer_all=True).select(list(value))[-1:].to_pylist() == [value]


@pytest.mark.usefixtures("small_sample")
def test_late_values_that_fit_are_read_and_unread_columns_do_not_matter(read, tmp_path):
    lines = ['{"n": 1, "x": 0.5, "s": "text"}'] * 5000
    last = read(*lines, '{"n": 2.0, "x": NaN, "s": [1]}')[-1:].to_pylist()[0]
    assert (last["n"], math.isnan(last["x"]), last["s"]) == (2, True, "[1]")
    with pytest.raises(spill.InputError):
        read(*lines, '{"n": "x", "x": 3}')
    assert spill.scan(tmp_path / "in.jsonl").select("x").head(9999)["x"][-1].as_py() == 3


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("spill.formats.text.records.MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(spill.InputError, match="line 2 is longer than 1 MiB"):
        read("{}", json.dumps({"a": "x" * (1 << 20)}))


def test_text_and_other_formats_are_not_mixed(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}')
    (tmp_path / "b.csv").write_text("a\n1")
    pq.write_table(pa.table({"a": [1]}), tmp_path / "c.parquet")
    a, b, c = sorted(tmp_path.iterdir())
    for pair in [(a, b), (a, c), (c, a)]:
        with pytest.raises(spill.InputError, match="cannot be scanned together"):
            spill.scan(pair)
    assert spill.concat([a, b, c]).head()["a"].to_pylist() == [1, 1, 1]


@pytest.mark.usefixtures("small_sample")
def test_an_open_file_is_read_once():
    text = "".join(f'{{"n": {n}}}\n' for n in range(50_000)).encode()
    plan = spill.scan(io.BytesIO(gzip.compress(text)))
    assert plan.to_reader().read_all()["n"].to_pylist() == list(range(50_000))
    with pytest.raises(spill.InputError, match="only once"):
        plan.count()
    with pytest.raises(TypeError, match="pipe"):
        pickle.dumps(plan)
    assert spill.scan(io.BytesIO(text), infer_all=True).count() == 50_000
    pq.write_table(pa.table({"a": [1, 2]}), file := io.BytesIO())
    assert spill.scan(io.BytesIO(file.getvalue())).head()["a"].to_pylist() == [1, 2]


def _maker(rng, depth):
    """Of random values of one random type, with every key present."""
    if depth and rng.random() < 0.5:
        if rng.random() < 0.5:
            item = _maker(rng, depth - 1)
            return lambda: [item() for _ in range(rng.randrange(4))]
        fields = {f'k"é{n}': _maker(rng, depth - 1) for n in range(rng.randint(1, 3))}
        return lambda: {key: make() for key, make in fields.items()}
    make = rng.choice(
        [
            lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
            lambda: rng.choice([math.inf, *[rng.random() * 10 ** rng.randint(-300, 300)] * 999]),
            lambda: "".join(rng.choices('a"\\\n\0é😀{[, ', k=rng.randrange(20))),
            lambda: rng.random() < 0.5,
        ]
    )
    return lambda: None if rng.random() < 0.1 else make()


@pytest.mark.parametrize("seed", range(5))
def test_any_values_are_read_as_the_json_module_wrote_them(tmp_path, seed):
    rng = random.Random(seed)
    makers = {name: _maker(rng, 3) for name in "abcde"}
    rows = [{name: make() for name, make in makers.items()} for _ in range(1500)]
    for part in range(3):
        lines = (json.dumps(row, ensure_ascii=part == 1) for row in rows[500 * part :][:500])
        text = ("\r\n" if part else "\n").join(lines).encode()
        (tmp_path / f"{part}.jsonl").write_bytes(gzip.compress(text) if part == 2 else text)
    assert spill.scan(tmp_path).to_reader(memory="32MB").read_all().to_pylist() == rows


def test_a_damaged_line_is_read_as_the_json_module_reads_it_or_is_refused(tmp_path):
    rng, read_count = random.Random(0), 0
    line = b'{"a": [1.5e3, -20, {"b": "x\\"y"}], "c": {"d": null, "e": true}}'
    for _ in range(300):
        damaged = bytearray(line)
        damaged[rng.randrange(len(line))] = rng.choice(b'{}[]",:\\ 0-e.x')
        (path := tmp_path / "in.jsonl").write_bytes(damaged)
        try:
            keys = spill.scan(path).schema.names
        except spill.InputError:
            with pytest.raises(ValueError):  # noqa: PT011
                json.loads(damaged)
        else:
            read_count += 1
            assert b"\\" in damaged.replace(b'\\"', b"") or keys == list(json.loads(damaged))
    assert 0 < read_count < 300


def test_lines_of_more_than_a_megabyte(tmp_path):
    short = {"text": "a", "numbers": [0.5], "big": 1, "items": [{"on": True, "n": 1}]}
    long = {
        "text": "é\n😀" * 300_000,
        "numbers": [0.1, 10**19 + 10, None, float("inf")] * 20_000,
        "big": -(2**63),
        "items": [{"on": None, "n": 2}, {"on": False, "n": None}, None],
    }
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [short, long, short, long])))
    long["numbers"] = [number and float(number) for number in long["numbers"]]
    assert spill.scan(tmp_path / "in.jsonl").head().to_pylist() == [short, long, short, long]

    (tmp_path / "in.jsonl").write_text(json.dumps(short) + "\n" + json.dumps(long | {"big": "x"}))
    with pytest.raises(spill.InputError, match=r"line 2 has .* in 'big'"):
        spill.scan(tmp_path / "in.jsonl", schema={"big": pa.int64()}).head()


def test_lists_of_only_nulls(read):
    assert read('{"a": [null, null]}', '{"a": [null]}')["a"].to_pylist() == [[None, None], [None]]

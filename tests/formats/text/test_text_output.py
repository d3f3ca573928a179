import csv
import datetime as dt
import decimal
import gzip
import io
import json
import math
import random
import uuid

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import spill
from support.plans import collect

TEXTS = ["", " padded ", None, "a,b;c|d\te", 'say "hi"', "two\r\nlines", "é😀\\", "\x1b[0m", "NA"]
COUNT = len(TEXTS)
FLAT = pa.table(
    {
        "n": [*range(-4, 4), None],
        "text, quoted": TEXTS,
        "whole": [float(10**n) for n in range(0, 3 * COUNT, 3)],
        "real": [0.1, -1e-300, None, math.inf, 1 / 3, 5e-324, 2.5, -0.0, 7.0],
        "flag": [True, False, None] * 3,
        "day": [dt.date(1999, 12, 31), None, dt.date(2024, 2, 29)] * 3,
        "at": pa.array([0, 1_700_000_000_123_456, None] * 3, pa.timestamp("us", "UTC")),
    }
)
NESTED = pa.table(
    {
        'a "key"': pa.array([[{"x": 1, "y": [None, "s"]}, None], None, []]),
        "vector": pa.array([[0.5, 1], None, [None, 3]], pa.list_(pa.float32(), 2)),
        "counts": pa.array([{"a": 1, "b": None}, {}, None], pa.map_(pa.string(), pa.int8())),
        "coded": pa.array(["x", None, "x"]).dictionary_encode(),
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("-0.25")],
    }
)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.CSV.zst"])
def test_csv_is_read_back_whole_by_spill_and_by_others(name, tmp_path):
    spill.scan(FLAT).write(path := tmp_path / name)
    assert collect(spill.scan(path)) == FLAT
    assert (
        duckdb.read_csv(str(path), allow_quoted_nulls=False).to_arrow_table().cast(FLAT.schema)
        == FLAT
    )
    with pa.input_stream(str(path)) as stream:
        text = io.StringIO(stream.read().decode(), newline="")
    rows = list(csv.reader(text, delimiter="\t" if "tsv" in name else ","))
    assert [row[1] for row in rows] == ["text, quoted", *(each or "" for each in TEXTS)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz", "a.json.zst"])
def test_json_lines_are_read_back_whole_by_spill_and_by_others(name, tmp_path):
    for table in (FLAT, NESTED):
        spill.scan(table).write(path := tmp_path / name, overwrite=True)
        assert collect(spill.scan(path, schema=table.schema)).to_pylist() == table.to_pylist()
    with pa.input_stream(str(path)) as stream:
        found = [
            json.loads(line, parse_float=decimal.Decimal) for line in stream.read().splitlines()
        ]
    assert found == NESTED.to_pylist(maps_as_pydicts="strict")
    assert pl.read_ndjson(path)["vector"].to_list() == NESTED["vector"].to_pylist()


@pytest.mark.parametrize("data_type", [np.float16, np.float32, np.float64])
def test_floats_keep_every_bit(data_type, tmp_path):
    values = np.frombuffer(random.Random(0).randbytes(40_000), data_type)
    table = pa.table({"x": values[~np.isnan(values)]})
    for name in ("a.csv", "a.jsonl"):
        spill.scan(table).write(tmp_path / name)
        found = collect(spill.scan(tmp_path / name, schema=table.schema))
        assert found["x"].to_numpy().tobytes() == table["x"].to_numpy().tobytes()


def test_a_map_is_an_object_whatever_its_keys(tmp_path):
    table = pa.table({"m": pa.array([[(1, 2)], []], pa.map_(pa.int32(), pa.int64()))})
    spill.scan(table).write(path := tmp_path / "a.jsonl")
    assert path.read_text() == '{"m":{"1":2}}\n{"m":{}}\n'
    assert collect(spill.scan(path, schema=table.schema)) == table


def test_only_text_is_compressed_as_a_whole(tmp_path):
    with pytest.raises(spill.OutputError, match=r"'a.parquet.gz' cannot end with .gz"):
        spill.scan(FLAT).write(tmp_path / "a.parquet.gz")


def test_a_row_of_nulls_is_not_an_empty_line(tmp_path):
    for table in (pa.table({"a": [1, None]}), pa.table({"s": ["x", None], "a": [1, None]})):
        spill.scan(table).write(path := tmp_path / "a.csv", overwrite=True)
        assert collect(spill.scan(path)) == table
        assert pa.csv.read_csv(path)["a"] == table["a"]


def test_each_file_of_a_folder_has_a_header_and_the_codecs_name(tmp_path):
    table = pa.table(
        {"n": np.random.default_rng(0).integers(10**9, size=20_000), "s": ["x"] * 20_000}
    )
    options = {"format": "csv", "compression": "gzip", "delimiter": ";", "overwrite": True}
    for _ in range(2):
        files = spill.scan(table).write(tmp_path / "out", max_file_size="30KB", **options).files
    assert len(files) > 2
    for number, file in enumerate(sorted((tmp_path / "out").iterdir())):
        assert file.name == f"part-{number:05}.csv.gz"
        assert file.stat().st_size <= 30_000
        assert gzip.decompress(file.read_bytes()).startswith(b"n;s\n")
    assert collect(spill.scan(tmp_path / "out")) == table


def test_no_rows(tmp_path):
    plan = spill.scan(FLAT).limit(0)
    plan.write(tmp_path / "a.csv")
    plan.write(tmp_path / "a.jsonl.gz")
    assert spill.scan(tmp_path / "a.csv").schema.names == FLAT.schema.names
    assert gzip.decompress((tmp_path / "a.jsonl.gz").read_bytes()) == b""
    assert collect(spill.scan(tmp_path / "a.jsonl.gz", schema=FLAT.schema)) == FLAT[:0]


def test_formulas_can_be_made_text():
    table = pa.table({"=a": ["=1+1", "-x", "@y", "z"], "n": [-1] * 4})
    spill.scan(table).write(out := io.BytesIO(), format="csv", guard_formulas=True)
    assert out.getvalue() == b"'=a,n\n'=1+1,-1\n'-x,-1\n'@y,-1\nz,-1\n"


def test_text_that_is_far_larger_than_its_values_comes_in_small_pieces(manager):
    class Largest(io.RawIOBase):
        sizes = []  # noqa: RUF012

        def write(self, data):
            self.sizes.append(len(data))
            return len(data)

    table = pa.table({"a long name " * 10: np.zeros(200_000, bool)})
    spill.scan(table).write(Largest(), format="jsonl", memory=manager("16MB"))
    assert sum(Largest.sizes) == 200_000 * 131
    assert max(Largest.sizes) < 1_000_000


def test_a_terminal_gets_only_text_and_no_control_characters():
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    plan = spill.scan(pa.table({"a": ["\x1b[2J\x9b"]}))
    plan.write(terminal := Terminal(), format="csv")
    assert terminal.getvalue() == b"a\n\\u001b[2J\\u009b\n"
    with pytest.raises(spill.OutputError, match="terminal"):
        plan.write(terminal, format="parquet")


@pytest.mark.parametrize(
    ("table", "name", "options", "message"),
    [
        (NESTED, "a.csv", {}, "CSV cannot store column 'a \"key\"'"),
        (pa.table({"b": [[b"x"]]}), "a.jsonl", {}, "JSON Lines cannot store column 'b'"),
        (FLAT, "a.csv", {"compression": "snappy"}, "none, gzip, zstd"),
        (FLAT, "a.csv.gz", {"compression": "zstd"}, "is of gzip"),
        (FLAT, "a.csv", {"delimiter": "."}, "values hold"),
        (FLAT, "a.parquet", {"delimiter": ";"}, "only a CSV output"),
        (pa.table({"t": pa.array([2**60], "timestamp[s]")}), "a.csv", {}, "out of range"),
    ],
)
def test_what_text_cannot_hold_is_refused(table, name, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError, spill.OutputError), match=message):
        spill.scan(table).write(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_uuids(name, tmp_path):
    value = uuid.UUID(int=2**127 + 10)
    table = pa.table({"n": [1, 2], "u": pa.array([value.bytes, None], pa.uuid())})
    spill.scan(table).write(path := tmp_path / name)
    assert str(value) in path.read_text()
    assert collect(spill.scan(path, schema={"u": "uuid"})) == table

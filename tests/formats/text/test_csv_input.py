import csv
import datetime as dt
import gzip
import io
import logging
import random

import pyarrow as pa
import pytest
import zstandard

import spill

CLEAN = """id,name,score,day,ok
1,Ann,1.5,2024-01-31,true
2,"Bo, Jr.",-2.25,2024-02-01,false
3,,,,
4,"two
lines ""here""\",1000.0,2023-12-25,true
"""
ROWS = [
    [1, "Ann", 1.5, dt.date(2024, 1, 31), True],
    [2, "Bo, Jr.", -2.25, dt.date(2024, 2, 1), False],
    [3, None, None, None, None],
    [4, 'two\nlines "here"', 1000.0, dt.date(2023, 12, 25), True],
]
NAMES = ["id", "name", "score", "day", "ok"]
EXPECTED = pa.table(list(map(list, zip(*ROWS, strict=True))), NAMES)


@pytest.fixture
def read(tmp_path):
    def read(text, name="in.csv", **options):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return spill.scan(path, **options).to_reader(memory="64MB").read_all()

    return read


def saved(number=str, date=str, **dialect):
    spellings = {float: number, dt.date: date, type(None): lambda _: ""}
    rows = [[spellings.get(type(cell), str)(cell) for cell in row] for row in ROWS]
    csv.writer(text := io.StringIO(), **dialect).writerows([NAMES, *rows])
    return text.getvalue()


def dated(layout):
    return saved(date=lambda day: day.strftime(layout))


SAVED = {
    "clean": CLEAN,
    "crlf": saved(),
    "cr": saved(lineterminator="\r"),
    "no last line ending": CLEAN.rstrip(),
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "decimal commas": saved(lambda number: str(number).replace(".", ","), delimiter=";"),
    "thousands": saved("{:,}".format),
    "spaced thousands": saved(lambda n: f"{n:_}".translate({95: "\xa0", 46: ","}), delimiter=";"),
    "minus signs": CLEAN.replace("-2.25", "\N{MINUS SIGN}2.25"),
    "semicolons": saved(delimiter=";"),
    "stated delimiter": "sep=;\n" + saved(delimiter=";"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "title": "Scores, 2024\n\n" + CLEAN,
    "padded title": "Scores,,,,\nExported,today,,,\n" + CLEAN,
    "comments": "# made by a script\n" + CLEAN,
    "comments with commas": "# a, b, c, d, e\n# made by a script\n" + CLEAN,
    "quoted title": '"Scores" of 2024\n' + CLEAN,
    "backslashes before quotes": CLEAN.replace('""here""', r"\"here\""),
    "empty rows": CLEAN.replace("true\n", "true\n\n,,,,\n  \n"),
    "closing delimiters": saved(lineterminator=",\r\n"),
    "spaces": CLEAN.replace(",", ", ").replace("Bo,  ", "Bo, "),
    "spaces, but for quotes": CLEAN.replace(",", ", ")
    .replace("Bo,  ", "Bo, ")
    .replace(', "', ',"'),
    "null words": CLEAN.replace("3,,,,", "3,,NA,N/A,null"),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%Y"),
    "points": dated("%d.%m.%Y"),
    "year first": dated("%Y/%m/%d"),
    "month names": dated("%d-%b-%Y"),
    "long month names": dated("%B %d, %Y"),
    "gzip members": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "zstd frames": zstandard.compress(CLEAN[:30].encode())
    + zstandard.compress(CLEAN[30:].encode()),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", ["in.csv", "in"])
@pytest.mark.sampled(2)
def test_a_file_reads_the_same_however_it_was_saved(read, way, name):
    assert read(SAVED[way], name) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_and_then_read(read, encoding):
    text = "a,b\n1,café\n".encode(encoding)
    with pytest.raises(spill.InputError, match=r"is not UTF-8.*encoding="):
        read(text)
    assert read(text, encoding=encoding)["b"].to_pylist() == ["café"]


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["+4412345", "3"],
        ["0x1F", "1"],
        ["12345678901234567890123", "1"],
        ["1234567890123456789", "0.5"],
        ["NA", "NA"],
        ["yes", "no"],
        ["2024-02-30", "2024-01-01"],
    ],
)
def test_what_only_looks_like_a_value_stays_text(read, cells):
    text = "n,code\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
    assert read(text)["code"].to_pylist() == cells


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("2024-01-31 10:20:30", dt.datetime(2024, 1, 31, 10, 20, 30)),
        ("2024-01-31T10:20:30.25+01:00", dt.datetime(2024, 1, 31, 9, 20, 30, 250000, dt.UTC)),
        ("2024-01-31 10:20:30 UTC", dt.datetime(2024, 1, 31, 10, 20, 30, 0, dt.UTC)),
        ("1/31/2024 12:05 AM", dt.datetime(2024, 1, 31, 0, 5)),
        ("31/1/2024 1:05:09 pm", dt.datetime(2024, 1, 31, 13, 5, 9)),
    ],
)
def test_times(read, cell, value):
    assert read(f"a,t\n1,{cell}\n")["t"].to_pylist() == [value]


def test_dates_that_could_be_either_way_round_are_not_guessed(read, tmp_path):
    text = "a,day\n1,01/02/2024\n"
    with pytest.raises(spill.InputError, match=r"'day'.*day_first=True"):
        read(text)
    assert spill.scan(tmp_path / "in.csv").select("a").head().num_rows == 1
    assert read(text, day_first=True)["day"][0].as_py() == dt.date(2024, 2, 1)
    assert read(text, day_first=False)["day"][0].as_py() == dt.date(2024, 1, 2)
    assert read("a,day\n31/01/2024,01/02/2024\n")["day"][0].as_py() == dt.date(2024, 2, 1)


def test_marks_between_digits_are_read_only_where_a_value_proves_what_they_are(read):
    assert read('a,b\n"1,200","1,234.5"\n').to_pylist() == [{"a": 1200, "b": 1234.5}]
    for text in ('a,b\n"1,200",x\n', "a;b\n1.200;x\n"):
        with pytest.warns(UserWarning, match="'a' is read as text"):
            assert read(text)["a"].type == pa.string()
    assert read("a;b\n1.200;x\n", decimal_mark=".")["a"].to_pylist() == [1.2]


@pytest.mark.parametrize(
    ("text", "mark", "expected"),
    [
        ("a;b\n52.520;13.405\n", ".", 52.52),
        ("a;b\n52.520;13.405\n", ",", 52520),
        ("a;b;c\n1.125;0,5;0.5\n", ".", 1.125),
        ("a\tb\n1,125\t0,5\n", ",", 1.125),
        ("a\tb\n2,25\tx\n", ",", 2.25),
        ("a\tb\n1.234,5\tx\n", ",", 1234.5),
        ("a;b\n1,799;8.30\n", ",", 1.799),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read as text")
def test_a_given_type_does_not_settle_what_a_mark_means(read, text, mark, expected):
    with pytest.raises(spill.InputError, match=r"line 2 .* 'a'.*decimal_mark="):
        read(text, schema={"a": "double"})
    assert read(text, schema={"a": "double"}, decimal_mark=mark)["a"].to_pylist() == [expected]


@pytest.mark.filterwarnings("ignore:.*is read as text")
def test_one_note_does_not_change_the_mark_of_a_file(read):
    assert read('a,b\n1.250,"1.000,50 €"\n')["a"].to_pylist() == [1.25]


def test_what_only_looks_like_a_comment_or_a_title(read):
    assert read("#id,name\nx,a,\ny,b,\n").to_pydict() == {"#id": ["x", "y"], "name": ["a", "b"]}
    assert read("# c,,\n1,2,3\n", header=False)[0].to_pylist() == [1]
    assert read("a,n\r\r\nx,?\r\r\ny,1\r\r\nz,2\r\r\n").num_rows == 3
    titled = '"Sales" report\nn\ttext\n' + "1\tx\n" * 200 + '2\t"a ""b"""\n'
    assert read(titled)["text"][-1].as_py() == 'a "b"'


def test_tab_separated_text_may_have_quotes_that_mean_nothing(read):
    texts = ['"Hello she said', "foo", 'the "best" one', '"a" and "b"']
    rows = "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read("n\ttext\n" + rows)["text"].to_pylist() == texts
    late = "n\ttext\n" + "0\tplain\n" * 200 + rows
    with pytest.raises(spill.InputError, match=r"line 202 has text after a closing quote"):
        read(late)
    assert read(late, quote="")["text"][200:].to_pylist() == texts


@pytest.mark.parametrize("seed", range(3))
def test_quotes_that_are_escaped_as_spark_does(read, seed):
    def field(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(text) & set('",\n') else text

    rng = random.Random(seed)
    texts = ["t" + "".join(rng.choices('"\\,\nx', k=rng.randrange(7))) for _ in range(3000)]
    rows = "".join(f"{n},{field(text)}\n" for n, text in enumerate(texts))
    assert read("n,text\n" + rows, escape="\\")["text"].to_pylist() == texts


def test_the_value_that_makes_numbers_text_is_named(read):
    with pytest.warns(UserWarning, match="but for values such as '#DIV/0!'"):
        assert read("a\n1\n2\n3\n#DIV/0!\n")["a"].type == pa.string()


def test_decorated_numbers_are_text_until_their_type_is_given(read):
    text = 'a,b\n1,"$1,234.50"\n2,(7)\n'
    with pytest.warns(UserWarning, match="'b' is read as text"):
        assert read(text)["b"].to_pylist() == ["$1,234.50", "(7)"]
    assert read(text, schema={"b": "double"})["b"].to_pylist() == [1234.5, -7]
    german = "a;b\n1;1.234\n2;1.000,5 €\n"
    assert read(german, schema={"b": "double"})["b"].to_pylist() == [1234, 1000.5]


def test_given_types(read):
    types = {
        "a": pa.int8(),
        "b": pa.decimal128(5, 2),
        "c": pa.time32("s"),
        "d": pa.dictionary(pa.int32(), pa.string()),
        "e": pa.bool_(),
        "f": pa.large_string(),
    }
    table = read("a,b,c,d,e,f\n007,1.50,9:30,x,Yes,1\n", schema=pa.schema(types))
    assert table.schema == pa.schema(types)
    assert list(map(str, table.to_pylist()[0].values())) == [
        "7",
        "1.50",
        "09:30:00",
        "x",
        "True",
        "1",
    ]
    with pytest.raises(spill.PlanError, match="Did you mean 'name'"):
        read(CLEAN, schema={"nane": "string"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2.5\n3,4.5\n", "line 1 looks like a row.*header=False"),
        ("a,b\nkg,m\n1,2\n3,4\n", "line 2 looks like a second header"),
        ("a,b\n1,2\n3\n4,5\n", "line 3 has 1 field, and the header has 2"),
        ('a,b\n"x\ny",2\n3,4,5\n6,7\n', "line 4 has 3 fields"),
        ('a,b\n1,2\n3,"four\n5,6\n', "line 3 opens a quote that is never closed"),
        ('a,b\n1,"x,y"\n2,"say "hi" now"\n', "line 3 has text after a closing quote.*quote=''"),
        ("Acme, Inc.\n\nname,n\na,1\nb,2\n", "line 3 looks like a second header.*skip_lines=2"),
        ("a;b,c\n1;2,3\n", "delimiter may be ',' or ';'"),
        ("genres\na|b\nc|d\n", "line 2 has 2 fields.*skip_lines"),
        ("\n\n", "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (zstandard.compress(CLEAN.encode())[:-5], "(?i)truncated"),
        (b"\xfd7zXZ\0\0", "compressed with xz"),
    ],
)
def test_what_is_ambiguous_or_broken_names_its_cause(read, text, message):
    with pytest.raises(spill.InputError, match=message):
        read(text)


def test_headers(read):
    assert read("1,2\n", header=False).to_pylist() == [{"column_1": 1, "column_2": 2}]
    named = read("1,2\n", header=False, schema={"a": "int8", "b": "string"})
    assert named.to_pylist() == [{"a": 1, "b": "2"}]
    assert read("land,2020,2021\nNO,1,2\n").column_names == ["land", "2020", "2021"]
    assert read(",a, a \n0,1,2\n").column_names == ["column_1", "a", "a_1"]
    assert read("a,b\n").num_rows == 0
    assert read("a,,\nb,,\nc,x,y\nd,z,w\n", header=False)[0].to_pylist() == list("abcd")
    assert read("# a comment\nc,x,y\nd,z,w\n", header=False)[0].to_pylist() == list("cd")
    assert read("x\ny\na,b\nc,d\n", skip_lines=2).to_pylist() == [{"a": "c", "b": "d"}]


def test_empty_strings_nulls_and_empty_rows(read, caplog):
    text = 'a,b\n1,""\n\n2,\n'
    with caplog.at_level(logging.INFO, "spill"):
        assert read(text)["b"].to_pylist() == ["", None]
    assert "line 3" in caplog.text
    assert read(text, keep_empty_rows=True)["a"].to_pylist() == [1, None, 2]


def test_a_row_of_totals_is_read_and_warned_of(read):
    with pytest.warns(UserWarning, match=r"line 3 .* totals"):
        assert read("name,n\nAnn,1\nTotal,1\n").num_rows == 2


@pytest.mark.parametrize("late", ["1.5", "007"])
def test_a_late_value_of_another_type_gives_its_line_and_the_way_out(read, monkeypatch, late):
    monkeypatch.setattr("spill.formats.text.survey._SAMPLE_BYTES", 0)
    text = "a,b\n" + "1,some text\n" * 20_000 + f"{late},x\n"
    with pytest.raises(spill.InputError, match=f"in.csv.*line 20,002 has '{late}'.*'a'.*infer_all"):
        read(text)
    assert str(read(text, infer_all=True)["a"][-1]) == late


def test_files_are_matched_by_name_whatever_their_dialect(tmp_path):
    for name, text in {"day=1/a.csv": "id,V\n1,2\n", "day=2/b.csv": "v;ID;w\n2,5;3;x\n"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    with pytest.raises(spill.InputError, match=r"a.csv' lacks the column 'w'"):
        spill.scan(tmp_path).head()
    assert spill.scan(tmp_path, union_by_name=True).head().to_pydict() == {
        "id": [1, 3],
        "V": [2, 2.5],
        "w": [None, "x"],
        "day": [1, 2],
    }


@pytest.mark.parametrize("seed", range(4))
def test_any_text_is_read_as_the_csv_module_wrote_it(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ['"', ",", "\n", "\r\n", " ", ";", "é", "word", "x" * 300]
    rows = [
        [n, *("t" + "".join(rng.choices(pieces, k=rng.randrange(9))) for _ in "ab")]
        for n in range(5000)
    ]
    rows[rng.randrange(5000)][1] = '"\n' * 100_000
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=",;\t|"[seed]).writerows([["n", "a", "b"], *rows])
    table = spill.scan(tmp_path / "in.csv").to_reader(memory="32MB").read_all()
    assert [list(row.values()) for row in table.to_pylist()] == rows


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1'234.567;x\n2'000.125;y\n", {}, [1234.567, 2000.125]),
        ("a\tb\n1\xa0234,567\tx\n2\xa0000,125\ty\n", {"decimal_mark": ","}, [1234.567, 2000.125]),
        ("a,b\n10 marbles 25,1\n3 decks 52,2\n", {}, ["10 marbles 25", "3 decks 52"]),
        ("a,b\n1 Sept 2026,1\n2 March 2026,2\n", {}, [dt.date(2026, 9, 1), dt.date(2026, 3, 2)]),
        ("a,b\n01.02.2020,1\n", {"day_first": False}, [dt.date(2020, 1, 2)]),
        ("a,b\n01.02.2020,1\n", {}, [dt.date(2020, 2, 1)]),
        ("PAR1,PAR2\n1,2\n", {}, [1]),
        ("a\tb\n1,5,6\t2\n", {"format": "tsv"}, ["1,5,6"]),
    ],
)
def test_values_that_look_like_something_else(read, text, options, expected):
    assert read(text, **options)[0].to_pylist() == expected


def test_a_table_may_be_named_as_a_side_file_is(tmp_path):
    for name in ("a.csv", "license.csv", "LICENSE.txt"):
        (tmp_path / name).write_text("x,y\n1,2\n")
    assert spill.scan(tmp_path).count() == 2


def test_a_folders_key_that_does_not_fit_its_type_is_named(tmp_path):
    (tmp_path / "k=x").mkdir()
    (tmp_path / "k=x" / "a.csv").write_text("x,y\n1,2\n")
    with pytest.raises(spill.InputError, match="folders named k=… do not hold int32"):
        spill.scan(tmp_path, schema={"k": "int32"})


def test_a_folders_key_that_only_some_files_hold_is_refused(tmp_path):
    for name, text in {"y=1/a.csv": "id,y\n1,1\n", "y=2/a.csv": "id\n2\n"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    with pytest.raises(spill.InputError, match="'y' is a column in only some files"):
        spill.scan(tmp_path, union_by_name=True).head()


def test_the_columns_of_a_file_with_no_rows_go_with_any_type(tmp_path):
    (path := tmp_path / "in.csv").write_text("id,w\n")
    empty, rows = spill.scan(path), spill.scan(pa.table({"id": [1]}))
    assert rows.join(empty, on="id", how="left").head().to_pylist() == [{"id": 1, "w": None}]
    assert spill.concat([empty.select("id"), rows]).head().to_pylist() == [{"id": 1}]
    assert empty.filter("id > 1 AND lower(w) = 'x'").sort("w").distinct("id").count() == 0
    totals = {name: (name, "w") for name in ("count", "min", "list")}
    assert empty.group_by("id").aggregate(**totals).count() == 0
    for suffix in "parquet", "arrow", "spill", "csv":
        empty.write(out := tmp_path / f"out.{suffix}")
        assert spill.scan(out).schema.names == ["id", "w"]

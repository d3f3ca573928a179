import re
import shlex
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import spill
from spill.cli import commands
from spill_memory import system
from support.plans import collect

ORDERS = pa.table({"user": [2, 1, 2, 3], "quantity": [5, 6, 7, None], "day": [1, 1, 2, 3]})
USERS = pa.table({"user": [1, 2, 9], "day": [10, 20, 90]})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """In this process, which keeps its own signals and heap."""
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(system, "keep_free_heap", lambda: None)
    monkeypatch.chdir(tmp_path)
    pq.write_table(ORDERS, "orders.parquet")
    pq.write_table(USERS, "users.parquet")

    def run(command, output="out.parquet"):
        result = CliRunner().invoke(commands.spill, f"{command} -o {output} --overwrite")
        assert result.exit_code == 0, result.output
        return collect(spill.scan(output)).to_pydict()

    return run


def test_join(run):
    joined = run(
        "join orders.parquet users.parquet --on user --how full --suffix _r --columns user,day_r"
    )
    assert joined == {"user": [2, 1, 2, 3, 9], "day_r": [20, 10, 20, None, 90]}
    assert run("join users.parquet orders.parquet --left-on user --right-on day --how anti")[
        "user"
    ] == [9]


def test_group(run):
    grouped = run(
        "group orders.parquet --by user --agg n=count --agg total=sum:quantity "
        "--agg list:day --where 'day < 3'"
    )
    assert grouped == {"user": [2, 1], "n": [2, 1], "total": [12, 6], "list_day": [[1, 2], [1]]}


def test_distinct(run):
    assert run("distinct orders.parquet orders.parquet") == ORDERS.to_pydict()
    assert run("distinct orders.parquet --on user --order-by day:desc")["quantity"] == [6, 7, None]


def test_shuffle_partition_and_copy(run):
    assert (
        run("shuffle orders.parquet --seed 3")
        == collect(spill.scan(ORDERS).shuffle(seed=3)).to_pydict()
    )
    assert sorted(run("partition orders.parquet --by user --partitions 4", "parts")["user"]) == [
        1,
        2,
        2,
        3,
    ]
    assert run("copy orders.parquet --columns day --where 'quantity > 5'", "out.arrow") == {
        "day": [1, 2]
    }


@pytest.mark.parametrize("name", commands.spill.commands)
def test_each_command_shows_an_example(name):
    shown = CliRunner().invoke(commands.spill, [name, "--help"]).output
    assert re.search(f"Examples?:\n +spill {name} ", shown)


@pytest.mark.usefixtures("run")
def test_copy_to_spill_and_inspect():
    def output(command, exit_code=0):
        result = CliRunner().invoke(commands.spill, shlex.split(command))
        assert result.exit_code == exit_code, result.output
        return result.output

    pq.write_table(ORDERS.append_column("a\x1b[2J", [[[1]] * 4]), "lists.parquet")
    copy = "copy lists.parquet -o t.spill --where 'day < 3' --compression zstd --overwrite"
    assert "packed for the output" in output(f"{copy} --explain")
    for switch in ("", "--no-late-materialization"):
        output(f"{copy} {switch}")
        assert collect(spill.scan("t.spill"))["quantity"].to_pylist() == [5, 6, 7]

    shown = output("inspect t.spill --blocks --verify")
    assert re.match(r"t.spill: spill version 1, \S+, 3 rows in 1 groups", shown)
    assert re.search(r"a\\x1b\[2J +1 +(zstd|none) .* list<element: int64>, as lazy rows", shown)
    assert re.search(r"\n0 +0 +quantity +(zstd|none)", shown)
    assert shown.endswith("every checksum holds, and all 3 rows decode.\n")
    assert re.search(r"Parquet.*\nuser +1 +snappy", output("inspect orders.parquet"), re.DOTALL)
    output("copy orders.parquet -o t.arrow")
    assert "all 4 rows decode" in output("inspect t.arrow --verify --blocks")

    data = bytearray(Path("t.spill").read_bytes())
    data[200] ^= 1  # Padding, which no scan of a large block would touch.
    Path("t.spill").write_bytes(data)
    output("inspect t.spill")
    assert "fails its checksum" in output("inspect t.spill --verify", exit_code=1)


def test_repeated_flags_add_up(run):
    assert run("distinct orders.parquet --on day --on user")["quantity"] == [5, 6, 7, None]
    assert run("sort orders.parquet --by user --by day:desc")["quantity"] == [6, 7, 5, None]
    assert run("group orders.parquet --by user --by day --agg n=count")["n"] == [1] * 4
    assert run("join orders.parquet orders.parquet --on user --on day --how semi")["day"]
    wanted = "--columns day --columns user --where 'user = 2 OR user = 3' --where 'day < 3'"
    assert run(f"copy orders.parquet {wanted}") == {"day": [1, 2], "user": [2, 2]}


@pytest.mark.parametrize("flags", ["--memory 1GB --memory 2GB", "-o b.arrow", "--sync --no-sync"])
def test_other_flags_cannot_be_repeated(flags):
    result = CliRunner().invoke(commands.spill, f"copy in.parquet -o a.arrow {flags}")
    assert (result.exit_code, "only once" in result.output) == (2, True)


def test_union_by_name(run):
    united = run("copy orders.parquet users.parquet --union-by-name")
    assert united["quantity"] == [5, 6, 7, None, None, None, None]


def test_with_limit_and_count(run):
    computed = "--with 'big=quantity >= 6' --with 'day=-day' --where big --columns day"
    assert run(f"sort orders.parquet --by day {computed} --limit 1") == {"day": [-2]}
    counted = CliRunner().invoke(commands.spill, "count orders.parquet --where 'user = 2'")
    assert counted.output == "2\n"


def printed(command, given=None, exit_code=0):
    result = CliRunner().invoke(commands.spill, command, input=given)
    assert result.exit_code == exit_code, result.output
    return result.stdout if exit_code == 0 else result.stderr


def test_the_first_rows_and_ordered_lists_of_groups(run):
    heads = run("group orders.parquet --by user --head 1 --order-by day:desc")
    assert heads["quantity"] == [6, 7, None]
    lists = run(
        "group orders.parquet --by user --agg q=list:quantity --order-by day:desc --first 9"
    )
    assert lists["q"] == [[7, 5], [6], [None]]
    assert "need an aggregate list" in printed(
        "group orders.parquet --by user --last 1 -o a/", "", 2
    )


def test_asof_join(run):
    pq.write_table(pa.table({"user": [2, 2], "day": [0, 9], "price": [1, 2]}), "prices.parquet")
    command = "join orders.parquet prices.parquet --on user --asof day"
    assert run(f"{command} --tolerance 1")["price"] == [1, None, None, None]
    assert run(f"{command} --direction forward")["price"] == [2, None, 2, None]


def test_hive_folders_and_inspecting_them(run):
    assert run("partition orders.parquet --by day", "a")["day"] == [1, 1, 2, 3]
    assert run("sort orders.parquet --by user --partition-by day", "b")["user"] == [1, 2, 2, 3]
    lines = printed("inspect b --verify").splitlines()
    assert re.fullmatch(r"b: 3 files, .*, 4 rows", lines[0])
    assert re.fullmatch(r"day +int64 +from folders, 3 values", lines[5])
    assert lines[-1].endswith("all 4 rows decode.")


@pytest.mark.usefixtures("run")
def test_pipes():
    text = "zip;tags\n007;a b\n010;c\n"
    command = 'copy - -o - --format jsonl -q --with "n=len(tags)" --limit 1'
    assert printed(command, text) == '{"zip":"007","tags":"a b","n":3}\n'
    assert (
        printed("copy - -o - --format tsv -q --schema zip=int8", text)
        == "zip\ttags\n7\ta b\n10\tc\n"
    )
    assert printed("count - --explode a", '{"a": [1, 2, 3]}') == "3\n"
    assert printed("count -", Path("orders.parquet").read_bytes()) == "4\n"
    assert "needs --format" in printed("copy - -o -", text, 1)
    assert "only once" in printed("join - - --on zip -o a/", text, 2)


def test_a_sample_by_key_keeps_or_drops_each_key_whole(run):
    pq.write_table(pa.table({"k": list(range(100)) * 2}), "twice.parquet")
    kept = run("copy twice.parquet --sample 0.5 --sample-by k --sample-seed 3")["k"]
    assert 50 < len(kept) < 150
    assert kept == sorted(set(kept)) * 2


@pytest.mark.usefixtures("run")
def test_head_cuts_values_short_and_escapes_them(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    rows = {
        "id": [1, None, 3],
        "s": ["\x1b" + "x" * 999, "", "z"],
        "v": [[{"a": 1.5}] * 99, [], None],
    }
    pq.write_table(pa.table(rows), "wide.parquet")
    assert printed("head wide.parquet -n 2").splitlines() == [
        "id     s                         v",
        "int64  string                    list<element: struct<a:…",
        "1      \\x1bxxxxxxxxxxxxxxxxxxx…  [{a: 1.5}, {a: 1.5}, {a…",
        "null                             []",
    ]


def test_each_side_of_a_join_has_the_text_options_that_suit_it(run):
    Path("a.csv").write_text("user;x\n1;1.500\n")
    Path("b.jsonl").write_text('{"user": 1, "y": 5}')
    options = "--on user --delimiter ; --decimal-mark . --schema x=float"
    assert run(f"join a.csv users.parquet {options}") == {"user": [1], "x": [1.5], "day": [10]}
    assert run(f"join b.jsonl a.csv {options} --schema y=string") == {
        "user": [1],
        "y": ["5"],
        "x": [1.5],
    }
    refused = CliRunner().invoke(commands.spill, f"join b.jsonl users.parquet {options} -o x.csv")
    assert "no input has a column 'x'" in refused.output


def test_an_order_that_first_would_not_follow_is_refused(run):
    command = (
        "group orders.parquet --by user --agg list:day --agg first:day --order-by day -o x.csv"
    )
    assert "not by --order-by" in CliRunner().invoke(commands.spill, command).output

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
    assert (
        f"spill {name} "
        in CliRunner().invoke(commands.spill, [name, "--help"]).output.split("Example:")[1]
    )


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

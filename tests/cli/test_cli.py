import contextlib
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import workloads
from spill.cli import demo
from spill_stress.measure import measure
from support.files import write_file
from support.plans import workload

SPILL = [sys.executable, "-m", "spill"]


def cli(*arguments, **options):
    return subprocess.run([*SPILL, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "large.parquet"
    # In pages of this version, its vectors cannot be left in the file, and so are spilled.
    pq.write_table(workload("embeddings", 300), path, 20_000, data_page_version="1.0")
    return path


@pytest.fixture
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "small.parquet"
    pq.write_table(
        pa.table({"lang": ["b", "a", "a"], "score": [1, 2, 3], "tags": [[1], [], None]}), path
    )
    return path


def test_sort_with_a_summary_and_stats(small, tmp_path):
    result = cli(
        "sort", small, "-o", tmp_path / "out.parquet", "--by", "lang,score:desc", "--stats", "-"
    )
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == [3, 2, 1]
    assert re.fullmatch(r"Rows +3 .*\nTime .*\nPeak memory .*\nSpilled +nothing\n", result.stderr)
    assert json.loads(result.stdout).items() >= {"rows": 3, "spilled_bytes": 0}.items()


def test_quiet_says_nothing_and_explain_writes_nothing(small, tmp_path):
    explained = cli("sort", small, "-o", tmp_path / "out.arrow", "--by", "lang", "--explain")
    assert re.search(r"tags +lazy", explained.stdout)
    assert os.listdir(tmp_path) == []
    quiet = cli("sort", small, "-o", tmp_path / "out.arrow", "--by", "lang", "--quiet")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")


def test_a_terminal_gets_progress_bars(small, tmp_path):
    ours, theirs = pty.openpty()
    command = [*SPILL, "sort", small, "-o", tmp_path / "out.parquet", "--by", "lang"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert all(word in shown for word in (b"Reading", b"Writing", b"100%", b"Peak memory"))


def test_help_imports_nothing_heavy():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *SPILL[1:], "sort", "--help"],
        capture_output=True,
        text=True,
    )
    assert "Example" in imports.stdout
    assert not re.search("numba|pyarrow|numpy", imports.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.parquet -o out.parquet --by lang", "'missing.parquet' does not exist"),
        (f"{__file__} -o out.parquet --by lang", "is not a Parquet"),
        ("SMALL -o out.parquet --by scor", "Did you mean 'score'"),
        ("SMALL -o out.parquet --by \x1b[2J", r"no column '\x1b[2J'"),
        ("SMALL -o out.txt --by lang", "does not tell the format"),
        ("SMALL -o nowhere/out.parquet --by lang", "does not exist"),
        ("SMALL -o SMALL --by lang --overwrite", "would replace the input"),
        ("SMALL -o out.parquet --by lang --stats SMALL", "not replacing"),
        ("SMALL -o out.parquet --by lang --spill-dir nowhere", "'nowhere' is not a folder"),
        ("SMALL -o out.arrow --by lang --compression gzip", "compression must be one of"),
    ],
)
@pytest.mark.heavy
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, small, tmp_path):
    result = cli("sort", *arguments.replace("SMALL", str(small)).split(), cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), os.listdir(tmp_path)) == (1, 1, [])
    assert message in result.stderr


@pytest.mark.heavy
def test_the_limit_that_an_error_suggests_works_and_holds(large, tmp_path):
    command = ["sort", large, "-o", tmp_path / "out.parquet", "--by", "key", "--memory"]
    suggested = int(re.search(r"A limit of (\d+)MB would do", cli(*command, "20MB").stderr)[1])
    run = measure([*SPILL, *command, f"{suggested}MB"])
    assert run.exit_code == 0, run.output
    assert run.peak_bytes <= suggested * 10**6 < 250 * 10**6


def test_a_limit_that_starting_up_has_passed_is_refused(small, tmp_path):
    command = ["copy", small, "-o", tmp_path / "out.parquet", "--memory"]
    start_up_bytes = measure([*SPILL, *command, "20MB"]).peak_bytes
    assert "leave too little" in cli(*command, start_up_bytes - 3_000_000).stderr


@pytest.mark.slow
def test_two_scans_of_many_large_pages_fit_the_suggested_limit(tmp_path):
    pq.write_table(table := workload("nested", 60), source := tmp_path / "in.parquet")
    output = tmp_path / "out.parquet"
    command = ["join", source, source, "-o", output, "--on", "id", "--suffix", "_r", "--memory"]
    suggested = int(re.search(r"A limit of (\d+)MB would do", cli(*command, "20MB").stderr)[1])
    run = measure([*SPILL, *command, f"{suggested}MB"])
    assert run.exit_code == 0, run.output
    assert run.peak_bytes <= suggested * 10**6 < 300 * 10**6
    assert pq.read_table(output, columns=table.column_names).equals(table)


@pytest.mark.parametrize("name", workloads.WORKLOADS)
@pytest.mark.sampled(5)
def test_the_limit_holds_as_seen_from_outside(name, tmp_path):
    pq.write_table(table := workload(name, 300), tmp_path / "in.parquet", data_page_version="2.0")
    output, stats = tmp_path / "out.parquet", tmp_path / "stats.json"
    run = measure(
        [
            *SPILL,
            "sort",
            tmp_path / "in.parquet",
            "-o",
            output,
            "--by",
            "key",
            "--memory",
            "256MB",
            "--stats",
            stats,
        ]
    )
    reported = json.loads(stats.read_text())
    assert run.peak_bytes <= 256_000_000
    assert reported["peak_memory_bytes"] == pytest.approx(run.peak_bytes, rel=0.02)
    assert (reported["spilled_bytes"] > 0) == (name != "embeddings")  # They stay in the file.
    assert pq.read_table(output).equals(table.sort_by("key"))


@pytest.mark.slow
def test_the_limit_holds_on_many_threads(large, tmp_path):
    options = ["--by", "key", "--memory", "256MB", "--threads", 64]
    run = measure([*SPILL, "sort", large, "-o", tmp_path / "out.parquet", *options])
    assert (run.exit_code, run.peak_bytes <= 256_000_000) == (0, True), run


@pytest.mark.parametrize("columns", ["a", "a,b"])
@pytest.mark.heavy
def test_one_huge_arrow_batch_is_never_resident(columns, tmp_path):
    table = pa.table({name: np.zeros(20_000_000) for name in "ab"})
    source = write_file(tmp_path / "in.arrow", table)
    options = "--columns", columns, "--memory", "250MB"
    run = measure([*SPILL, "copy", source, "-o", tmp_path / "out.spill", *options])
    assert (run.exit_code, run.peak_bytes <= 250e6) == (0, True), run


@pytest.mark.heavy
def test_a_job_in_python_adds_no_more_than_its_limit(large, tmp_path):
    script = (
        "import sys, spill; from spill_kernels import load_kernels\n"
        "plan = spill.scan(sys.argv[1]).sort('key'); load_kernels()\n"
        "if sys.argv[2:]: assert plan.write(sys.argv[2], memory='128MB').spilled_bytes"
    )
    idle = measure([sys.executable, "-c", script, large])
    busy = measure([sys.executable, "-c", script, large, tmp_path / "out.parquet"])
    assert busy.exit_code == 0, busy.output
    assert busy.peak_bytes - idle.peak_bytes <= 128_000_000


@pytest.mark.heavy
def test_a_spill_quota_and_a_full_disk(large, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    command = ["sort", large, "-o", "out.parquet", "--by", "key", "--spill-dir", tmp_path]
    over_quota = cli(*command, "--memory", "256MB", "--max-disk", "64MB", cwd=tmp_path)
    assert f"{tmp_path}' need more than the 64MB" in over_quota.stderr
    for memory, place in [("256MB", "in the spill folder"), ("2GB", "for the output")]:
        full = cli(*command, "--memory", memory, cwd=tmp_path, preexec_fn=limit_file_size)
        assert (full.returncode, os.listdir(tmp_path)) == (1, [])
        assert f"no space left {place}" in full.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.heavy
def test_a_signal_in_mid_spill_leaves_nothing(number, large, tmp_path, spill_dir):
    def is_spilling(process):
        with contextlib.suppress(OSError):
            return any(
                str(spill_dir) in os.readlink(fd)
                for fd in Path(f"/proc/{process.pid}/fd").iterdir()
            )

    command = [
        *SPILL,
        "sort",
        large,
        "-o",
        tmp_path / "out.parquet",
        "--by",
        "key",
        "--memory",
        "256MB",
        "--spill-dir",
        spill_dir,
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not is_spilling(process):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode in (128 + number, -signal.SIGKILL)
    assert list(tmp_path.rglob("*")) == [spill_dir]


@pytest.mark.heavy
def test_the_demo(tmp_path):
    result = cli("demo", "--size", "150MB", "--dir", tmp_path)
    assert "Verified" in result.stdout
    assert re.search(r"Spilled +\d", result.stderr)
    assert os.listdir(tmp_path) == []


def test_the_demos_check_can_fail(tmp_path):
    table = pa.Table.from_batches(demo._table(50)).sort_by("key")
    cases = {
        None: table,
        "a row is missing or repeated": table[1:],
        "the rows are out of order": table.sort_by("id"),
        "a row has changed": table.set_column(3, "tokens", table.sort_by("id")["tokens"]),
    }
    for problem, rows in cases.items():
        pq.write_table(rows, tmp_path / "rows.parquet")
        assert demo.find_problem(tmp_path / "rows.parquet", 50) == problem

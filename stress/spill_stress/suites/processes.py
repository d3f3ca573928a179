"""Processes and their surroundings: kernel caches, forks, signals, and places to spill."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pyarrow as pa

from spill_memory import system
from spill_stress.measure import measure
from spill_stress.suites.bench import LIMIT_BYTES, Bench, by_key, check, hard_case


def _gigabyte(bench: Bench) -> tuple[pa.Table, str]:
    table = bench.table(330_000, emb=bench.embeddings(330_000))
    return table, bench.save(table, row_group_size=20_000, use_dictionary=False)


_MANY_JOBS = """
import gc, os, sys, threading, spill
from spill_memory import system

def job(is_dropped):
    reader = spill.scan(sys.argv[1]).sort("key").to_reader(memory="300MB", spill_dir=sys.argv[2])
    rows = 0
    for batch in reader:
        if (rows := rows + len(batch)) > 165_000 and is_dropped:
            return
    assert rows == 330_000

def state():
    gc.collect()
    return threading.active_count(), len(os.listdir("/dev/fd")), system.resident_bytes()

job(False)
*before, baseline = state()
for number in range(20):
    job(number % 2)
*after, resident = state()
assert after == before and resident < baseline + 25e6, (before, after, baseline, resident)
"""


@hard_case
def twenty_jobs(bench: Bench) -> None:
    """Twenty jobs in one process, with every other reader dropped half-way."""
    _gigabyte(bench)
    bench.script(_MANY_JOBS, bench.folder / "in.parquet", bench.spill_dir)


_HELPER = "from spill_kernels import inline\n@inline\ndef answer() -> int:\n    return {}\n"
_KERNEL = """
from spill_kernels import kernel
from helper import answer
@kernel
def ask() -> int:
    return answer()
"""
_ASK = "import sys; sys.path[:0] = sys.argv[1:]; import mine; print(mine.ask())"


@hard_case
def kernel_cache(bench: Bench) -> None:
    """No writable home, four cold starts at once, truncated entries, and an edited helper."""
    table = bench.table(1000, emb=bench.embeddings(1000))
    source = bench.save(table)
    (temporary := bench.folder / "tmp").mkdir()
    # Under a file no folder can be made, whoever we are.
    nowhere = str(bench.folder / "in.parquet" / "home")
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "SPILL_CACHE_DIR"], nowhere)
    environment |= {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    commands = [bench.command(f"sort {source} --by key", f"{n}.arrows") for n in range(4)]
    writes: set[tuple[str, int]] = set()
    with ThreadPoolExecutor(4) as starts:
        runs = [starts.submit(bench.watch, each, environment=environment) for each in commands]
        while wait(runs, timeout=0.05).not_done:
            states = ((each.name, each.stat()) for each in temporary.glob("spill-kernels-*/*"))
            writes |= {(name, state.st_mtime_ns) for name, state in states if state.st_size}
    check(any("Compiling" in run.result().output for run in runs), "one of them compiles")
    check(0 < len(writes) == len(dict(writes)), "no kernel is compiled twice")
    for number in range(4):
        bench.expect(bench.outputs / f"{number}.arrows", by_key(table))

    for entry in sorted(temporary.glob("spill-kernels-*/*"))[::5]:
        os.truncate(entry, entry.stat().st_size // 2)
    bench.sorts(table, source, environment=environment)

    (bench.folder / "mine.py").write_text(_KERNEL)
    for answer in (1, 2):
        (bench.folder / "helper.py").write_text(_HELPER.format(answer))
        command = [commands[0][0], "-c", _ASK, str(bench.folder)]
        run = bench.watch(command, environment=environment)
        check(run.output.endswith(f"\n{answer}\n"), f"the code is not stale, but: {run.output}")


_FORKS = """
import os, sys, spill
from concurrent.futures import ThreadPoolExecutor

def job(name):
    output = f"{sys.argv[2]}/{name}.arrows"
    spill.scan(sys.argv[1]).sort("key").write(output, memory="150MB", spill_dir=sys.argv[3])

def forked(name):
    if (child := os.fork()) == 0:
        job(name)
        os._exit(0)
    return child

job(0)
assert [os.waitpid(child, 0)[1] for child in [forked(1), forked(2)]] == [0, 0]
with ThreadPoolExecutor(2) as threads:
    list(threads.map(job, [3, 4]))
"""


@hard_case
def forks_and_threads(bench: Bench) -> None:
    """A job in a parent, then in two forked children, then on two threads."""
    expected = by_key(_gigabyte(bench)[0])
    bench.script(_FORKS, bench.folder / "in.parquet", bench.outputs, bench.spill_dir)
    for number in range(5):
        bench.expect(bench.outputs / f"{number}.arrows", expected)


@hard_case
def small_quota(bench: Bench) -> None:
    """A gigabyte to sort, and 64 MB of spill space."""
    run = bench.watch(
        bench.command(f"sort {_gigabyte(bench)[1]} --by key --max-disk 64MB", "out.arrow")
    )
    check(run.exit_code == 1 and str(bench.spill_dir) in run.output, f"{run} names the folder")
    check(not os.listdir(bench.outputs), "there is no output")


@hard_case
def signals(bench: Bench) -> None:
    """INT, TERM and KILL in mid-spill."""
    command = bench.command(f"sort {_gigabyte(bench)[1]} --by key", "out.parquet")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not _is_spilling(process.pid, bench.spill_dir):
                check(process.poll() is None, "the job gets as far as spilling")
                time.sleep(0.01)
            process.send_signal(number)
        check(process.returncode in (128 + number, -signal.SIGKILL), "the signal ends it")
        check(not os.listdir(bench.outputs) + os.listdir(bench.spill_dir), "nothing is left")


def _is_spilling(process: int, folder: Path) -> bool:
    try:
        links = list(Path(f"/proc/{process}/fd").iterdir())
        return any(e.readlink().parent == folder and e.stat().st_size > 10**7 for e in links)
    except OSError:
        return False


@hard_case
def shared_spill_folders(bench: Bench) -> None:
    """Two jobs at once in one spill folder, and a folder in RAM."""
    table, source = _gigabyte(bench)
    commands = [bench.command(f"sort {source} --by key", f"{n}.arrows") for n in range(2)]
    with ThreadPoolExecutor(2) as jobs:
        list(jobs.map(bench.watch, commands))
    for number in range(2):
        bench.expect(bench.outputs / f"{number}.arrows", by_key(table))
    check(system.is_in_memory(Path("/dev/shm")), "/dev/shm is in RAM, as this case assumes")
    words = f"sort {source} --by key --where 'id < 60000' --spill-dir /dev/shm"
    run = measure(bench.command(words, "ram.arrows", LIMIT_BYTES // 2))
    check(run.exit_code == 0 and "is in RAM" in run.output, f"there is a warning in: {run.output}")
    bench.expect(bench.outputs / "ram.arrows", by_key(table[:60_000]))

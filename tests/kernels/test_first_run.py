"""A job on a machine that has compiled nothing yet."""

import mmap
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spill.runtime import compiling
from spill_kernels import cache
from spill_kernels.loader import Kernel
from spill_memory import system
from spill_stress import sweep
from spill_stress.cases import make_case
from spill_stress.trial import Trial

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def run(tmp_path):
    rows = {"key": [3, 1, 2], "tokens": [[1], [], [2, 3]]}
    pq.write_table(pa.table(rows), tmp_path / "in.parquet")

    def run(words):
        """Its exit code, what it said, and the most that it and its children took together."""
        command = [sys.executable, "-m", "spill", *words.split()]
        settings = os.environ | {"SPILL_CACHE_DIR": str(tmp_path / "cache")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process, peak_bytes = psutil.Popen(command, cwd=tmp_path, env=settings, **pipes), 0
        while process.poll() is None:
            try:
                family = [process, *process.children()]
                # Until it has loaded its own program, a child shows its parent's pages.
                programs = {tuple(each.cmdline()): each.memory_info().rss for each in family}
                peak_bytes = max(peak_bytes, sum(programs.values()))
            except psutil.Error:
                continue
            time.sleep(0.02)
        return process.returncode, process.communicate()[0], peak_bytes

    return run


SORT = "sort in.parquet -o out.parquet --by key --lazy always --memory"


def copy_cache(tmp_path, *without):
    shutil.copytree(cache.folder(), tmp_path / "cache", ignore=shutil.ignore_patterns(*without))


@pytest.mark.parametrize("lacking", ["fill_rows-*", pytest.param("*", marks=pytest.mark.slow)])
def test_the_limit_covers_the_compiler(run, tmp_path, lacking):
    copy_cache(tmp_path, lacking, "walk_records-*")
    code, said, peak_bytes = run(f"{SORT} 256MB")
    assert (code, "Compiling" in said) == (0, True), said
    assert 150e6 < peak_bytes <= 256e6
    assert pq.read_table(tmp_path / "out.parquet")["tokens"].to_pylist() == [[], [2, 3], [1]]
    assert not list((tmp_path / "cache").glob("walk_records-*")), "it reads no JSON"


def test_a_limit_too_small_for_the_compiler_is_refused_with_the_way_out(run, tmp_path):
    code, said, peak_bytes = run(f"{SORT} 180MB")
    assert (code, "Run `spill compile` first" in said) == (1, True), said
    assert peak_bytes <= 180e6
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize("cpu", ["native", pytest.param("generic", marks=pytest.mark.slow)])
def test_after_compile_no_job_compiles(run, tmp_path, cpu):
    copy_cache(tmp_path, "_list_picks-*" if cpu == "native" else "*")
    code, said, _ = run(f"compile --cpu {cpu}")
    assert (code, str(tmp_path / "cache") in said) == (0, True), said
    code, said, _ = run(f"{SORT} 180MB")
    assert (code, "Compiling" in said) == (0, False), said


def test_compile_fails_where_it_cannot_store(run, tmp_path):
    (tmp_path / "cache").write_text("a file")
    code, said, _ = run("compile")
    assert (code, "SPILL_CACHE_DIR" in said) == (1, True), said


@pytest.mark.parametrize("case", [*sweep.JOBS, *range(100, 160)])
@pytest.mark.sampled(4)
def test_a_job_calls_only_kernels_that_it_loaded_before_it_began(case, tmp_path, monkeypatch):
    loaded, called, call = set(), set(), Kernel.__call__

    def recording(kernel, *args):
        if loaded:
            called.add(kernel.function.__module__)
        return call(kernel, *args)

    case = sweep.JOBS[case]() if case in sweep.JOBS else make_case(case)
    job = replace(case.job, is_child=False, is_measured=False)
    trial = Trial(replace(case, job=job), tmp_path)
    monkeypatch.setattr(compiling, "load_kernels", lambda modules, room: loaded.update(modules))
    monkeypatch.setattr(Kernel, "__call__", recording)
    monkeypatch.setattr(Trial, "_judge_files", lambda *args: [])  # That runs jobs of its own.
    has_spilled = trial.run(None).spilled_bytes > 0
    assert called or not has_spilled
    assert called <= loaded


def test_a_library_that_is_mapped_in_huge_pieces_is_dropped_from_the_cache(tmp_path, monkeypatch):
    (path := tmp_path / "libhuge.so").write_bytes(bytes(1 << 20))
    dropped = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments[-1]))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for most_bytes in (2 << 20, 1 << 19):
            monkeypatch.setattr(system, "_BLOATED_LIBRARY_BYTES", most_bytes)
            assert not any(mapped[::4096])
            system.release_libraries("libhuge.so")
    assert dropped == [os.POSIX_FADV_DONTNEED]

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import spill
from spill.api.epochs import fingerprint
from spill.api.plan import node_of
from spill.cli import commands
from spill.io.locate import locate
from spill.runtime.job import Job
from spill.runtime.options import RunOptions
from spill.runtime.tasks import Task
from spill_memory import filesystem, system
from spill_stress import cli
from support.files import write_file
from support.plans import collect, workload


@pytest.mark.parametrize("package", ["spill", "spill_stress"])
@pytest.mark.parametrize("argument", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(package, argument):
    command = [sys.executable, "-X", "importtime", "-m", package, argument]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numba", "llvmlite", "pyarrow", "numpy"}


@pytest.mark.parametrize("group", [commands.spill, cli.stress])
def test_each_command_has_an_example(group):
    for name, command in group.commands.items():
        assert f" {name} " in command.help.partition("Example")[2]


def test_did_you_mean():
    plan = spill.scan(workload("flat", 1))
    for mistake in (lambda: plan.sort("Scor"), lambda: plan.filter(pc.field("scoer") > 1)):
        with pytest.raises(spill.PlanError, match="Did you mean 'score'"):
            mistake()


def test_progress_has_an_estimate_and_the_log_has_the_spills(manager, caplog):
    seen, table = [], workload("embeddings", 20)
    with caplog.at_level(logging.DEBUG, "spill"):
        collect(spill.scan(table).sort("key"), manager("8MB"), progress=seen.append)
    for phase in ("read", "write"):
        own = [each for each in seen if each.phase == phase]
        assert (own[0].seconds_left, own[-1].seconds_left) == (None, 0)
        assert own[-1].rows == own[-1].total_rows == len(table)
        assert any(each.seconds_left for each in own)
    assert {"spill.job", "spill.memory"} <= {record.name for record in caplog.records}
    assert "spill: 'sort'" in caplog.text


def test_an_interrupt_stops_a_thread_that_has_found_nothing_to_hand_on():
    def endless():
        for _ in job.checked(iter(int, 1)):
            time.sleep(0.001)
        yield

    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT may be being ignored.
    with Job(RunOptions(memory="64MB", threads=2), 0) as job:
        job.admit()
        with pytest.raises(KeyboardInterrupt):
            job.drain([Task(endless())])


def test_without_linuxs_special_calls(monkeypatch, tmp_path, manager):
    for name in ("O_TMPFILE", "posix_fadvise", "RWF_NOWAIT", "pwritev", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(system, "PROC", tmp_path / "no-proc")
    monkeypatch.setattr(system, "libc", object())
    monkeypatch.setattr(filesystem.FileSystem, "discard", lambda *arguments: False)
    table, some = workload("embeddings", 20), pc.field("score") < 0.9
    plan = spill.scan(write_file(tmp_path / "t.spill", table, 500)).filter(some).sort("key")
    assert plan.write(f"{tmp_path}/out/", memory=manager("10MB")).spilled_bytes
    assert collect(spill.scan(tmp_path / "out"), memory=None).equals(
        table.filter(some).sort_by("key")
    )


def test_any_binary_file_object_is_an_input_or_an_output():
    with tempfile.NamedTemporaryFile() as file:
        spill.scan(table := pa.table({"x": [1, 2]})).write(file, format="parquet")
        file.seek(0)
        assert spill.scan(file).head(2).equals(table)


def test_options_that_would_do_nothing_are_refused():
    table = pa.table({"x": [[1], [2]]})
    with pytest.raises(spill.PlanError, match="delimiter= is for text"):
        spill.scan(spill.scan(table), delimiter=";")
    with pytest.raises(TypeError, match="a list of plans"):
        spill.concat(table)
    with pytest.raises(spill.PlanError, match="pad_to cannot be -1"):
        spill.to_numpy(table.to_batches()[0], pad=0, pad_to=-1)


def test_a_cache_of_another_file_system_is_not_the_local_disk(tmp_path):
    options = {"target_protocol": "memory", "cache_storage": str(tmp_path)}
    assert locate("/a.csv", fsspec.filesystem("filecache", **options)).volume.is_remote


def test_a_saved_state_knows_its_plan_in_this_release_and_the_next():
    rows, long = spill.scan(pa.table({"x": [[1]], "n": [1]})), "n > 0 AND " * 30
    plans = [rows.filter(f"{long} n < {bound}") for bound in (5, 6)]
    plans += [rows.explode("x", keep_empty=keeps) for keeps in (False, True)]
    found = [fingerprint(node_of(plan)) for plan in plans]
    assert len(set(found)) == 4
    assert found[2] == "a5b54f5abadaa1d0"


def test_sort_takes_a_list_of_keys_as_select_does():
    plan = spill.scan(pa.table({"a": [1, 1, 0], "b": [2, 3, 4]}))
    assert plan.sort(["a", ("b", "descending")]).head()["b"].to_pylist() == [4, 3, 2]
    assert plan.sort(["a", "b"]).head()["b"].to_pylist() == [4, 2, 3]
    assert plan.sort(["b", "descending"]).head()["b"].to_pylist() == [4, 3, 2]


def test_an_input_is_not_replaced_however_it_was_opened(tmp_path):
    pq.write_table(pa.table({"n": range(9)}), path := tmp_path / "in.parquet")
    with path.open("rb") as file:
        for source in file, ds.dataset(path).filter(ds.field("n") < 3):
            with pytest.raises(spill.OutputError, match="would replace the input"):
                spill.scan(source).limit(1).write(path, overwrite=True)
    assert pq.read_metadata(path).num_rows == 9

"""The benchmark's own checks, at a size where its times mean nothing."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks import jobs
from benchmarks.catalog import JOBS
from benchmarks.raw_jobs import ExpectedOfRawJob
from benchmarks.verify import Expected
from spill_stress.measure import Measurement


def test_a_job_is_run_and_verified_beside_a_peer(tmp_path):
    options = argparse.Namespace(
        data=tmp_path, gigabytes=0.01, engines=["spill", "polars"], rounds=1, timeout=120
    )
    options.memory, options.resume, options.saved_peers = 512_000_000, False, False
    options.race = False
    entries = jobs.compare(JOBS["pipeline"], options)
    assert {name: entry.failure for name, entry in entries.items()} == dict.fromkeys(
        options.engines
    )
    assert entries["spill"].stats["values_encoded"] > 0

    options.saved_peers = True
    again = jobs.compare(JOBS["pipeline"], options)
    assert (again["polars"], again["spill"] == entries["spill"]) == (entries["polars"], False)
    options.resume = True
    assert jobs.compare(JOBS["pipeline"], options) == again


def test_a_peer_that_has_been_beaten_is_stopped(tmp_path, monkeypatch):
    def measure(command, environment, timeout):
        timeouts.append(timeout)
        return Measurement(-9, timeout, 0, "")

    monkeypatch.setattr(jobs, "measure", measure)
    options, timeouts = argparse.Namespace(data=tmp_path, memory=1, timeout=100), []
    jobs.run_once(entry := jobs.Entry("duckdb", ""), JOBS["sort-flat"], 0, [], None, options, 7.2)
    assert (timeouts, entry.failure) == ([8], "is slower")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda table: table[1:],
        lambda table: table[::-1],
        lambda table: table.set_column(4, "embedding", table["embedding"][::-1]),
    ],
    ids=["a row dropped", "out of order", "payload on other rows"],
)
def test_a_wrong_output_is_noticed(spoil, tmp_path):
    source, output = jobs.table_path(tmp_path, "embeddings", 0.01), tmp_path / "out.parquet"
    expected, table = Expected(JOBS["sort-embeddings"], [source]), pq.read_table(source)
    pq.write_table(table.sort_by("key"), output)
    assert not expected.problem_with(output)
    pq.write_table(spoil(table.sort_by("key")), output)
    assert expected.problem_with(output)


def test_a_shuffle_that_keeps_neighbours_together_is_noticed(tmp_path):
    source, output = jobs.table_path(tmp_path, "flat", 0.005), tmp_path / "out.parquet"
    expected, table = Expected(JOBS["shuffle-nested"], [source]), pq.read_table(source)
    draws = np.random.default_rng(0).random(len(table))
    pq.write_table(table.take(np.argsort(draws)), output)
    assert not expected.problem_with(output)
    by_fours = draws[np.arange(len(table)) // 4]
    pq.write_table(table.take(np.argsort(by_fours)), output)
    assert expected.problem_with(output) == "is not shuffled"


@pytest.mark.parametrize(
    ("steady_fails", "failure", "runs"), [(False, None, 3), (True, "fails", 1)], ids=["one", "both"]
)
def test_a_peer_fails_only_when_every_setting_has(steady_fails, failure, runs):
    steady, flaky = jobs.Entry("peer", "steady"), jobs.Entry("peer", "flaky")

    def run(entry):
        fails = len(entry.runs) == 2 if entry is flaky else steady_fails
        entry.failure = "fails" if fails else None
        entry.runs.append(Measurement(int(fails), 1.0 if entry is flaky else 2.0, 0, ""))

    best = jobs.take_turns({"peer": [steady, flaky]}, 3, run)["peer"]
    assert flaky.failure
    assert (best.failure, len(steady.runs)) == (failure, runs)


@pytest.mark.parametrize("name", ["corpus", "recommender"])
def test_an_example_gives_what_duckdb_does(name, tmp_path):
    inputs = [jobs.table_path(tmp_path, table, 0.004) for table in JOBS[name].tables]
    script = {"corpus": "text_corpus", "recommender": "recommender"}[name]
    command = [sys.executable, "-m", f"examples.{script}", *inputs, output := tmp_path / "out"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    expected = ExpectedOfRawJob(name, inputs)
    assert expected.problem_with(output) is None
    file = next(output.glob("*/*.parquet"))
    pq.write_table(pq.ParquetFile(file).read()[1:], file)
    assert expected.problem_with(output) == "has wrong rows"

"""A slice of the stress run, and faults planted to show that the harness notices them."""

import dataclasses
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from spill.execution.sort.order import KeySources
from spill.io.staging import StagedFile
from spill_memory.account import Account
from spill_memory.space import SpillSpace
from spill_stress import sweep
from spill_stress.cases import Case, Job, Layout, Tables, make_case, size_of_case
from spill_stress.faults import Fault
from spill_stress.seeded import run_seed
from spill_stress.steps import Shuffle
from spill_stress.suites import HARD_CASES, run_hard_case
from spill_stress.trial import Trial
from support.public_files import PYARROW

EXAMPLE = f"{Path(__file__).parents[2]}/examples/top_k_under_stress.py:TOP_THREE"
CHILD_SEED = next(seed for seed in range(99) if size_of_case(seed, "any") == "child")


def stress(*arguments):
    command = [sys.executable, "-m", "spill_stress", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


pytestmark = pytest.mark.skipif(PYARROW < 26, reason="it cannot read null vectors from Parquet")


def trial_of(name, folder, **changes):
    case = sweep.JOBS[name]()
    return Trial(dataclasses.replace(case, job=dataclasses.replace(case.job, **changes)), folder)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(3)
def test_seeded_cases(seed):
    verdict = run_seed(seed)
    assert (verdict.problems, verdict.counts["runs"] > 0) == ([], True)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(31271, id="a large ordered dictionary in tiny row groups"),
        pytest.param(2614200, id="a long line of JSON on its way to Parquet"),
        pytest.param(3114443, id="a large row through a function and a concat"),
        pytest.param(3114863, id="long lines in several files"),
        pytest.param(3116107, id="a large row from a stream, and an ordered dictionary"),
        pytest.param(3116081, id="a long line that two threads pass on in less"),
        pytest.param(3200175, id="a long line that is refused before its end"),
        pytest.param(3200644, id="a long line after a refusal at the start"),
        pytest.param(5004648, id="a large row from a table, beside a stream that has none"),
        pytest.param(6203256, id="a large page, and nothing as hard beside it"),
        pytest.param(3205550, id="two threads that write large rows as text"),
        pytest.param(7003273, id="a long line that is cut, parsed and passed on at once"),
        pytest.param(8100612, id="an ordered dictionary after a merge that feeds other tasks"),
        pytest.param(3300093, id="an ordered dictionary that is read and written at once"),
        pytest.param(12001282, id="a read in several passes, which grows with the limit"),
        pytest.param(12004496, id="an ordered dictionary whose reader is counted already"),
        pytest.param(13002152, id="a read that soon needs only one pass"),
        pytest.param(13002417, id="large blocks, which do not grow with the limit"),
        pytest.param(10001531, id="a large page in the second input of a concat"),
    ],
)
def test_advice_is_enough_and_not_far_more(seed):
    verdict = run_seed(seed)
    assert (verdict.problems, verdict.counts["refusals for memory"] > 0) == ([], True)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3204321, id="more runs to join"),
        pytest.param(3205530, id="a large row that passes through the driver"),
        pytest.param(8106840, id="a footer that grows with each small part"),
        pytest.param(3206925, id="a long list beside a longer index"),
        pytest.param(10003820, id="a footer that grows while the tasks are idle"),
    ],
)
@pytest.mark.slow
def test_threads_fit_where_one_does(seed):
    verdict = run_seed(seed)
    assert (verdict.problems, verdict.counts["runs"] > 0) == ([], True)


def test_many_threads_keep_the_limit_with_arrows_own_allocator(tmp_path):
    rows = Tables(np.random.default_rng(0), 20_000_000, ["text", "text"]).make(keys=())
    shuffle, options = Shuffle(seed=1), {"threads": 16}
    job = Job([Layout("table", 2000)], [shuffle], 30_000_000, "jsonl", options, is_measured=True)
    trial = Trial(Case(job, [rows], shuffle.expect(rows, [])), tmp_path)
    assert [trial.run_clean().error for _ in range(3)] == [None] * 3
    assert trial.verdict.problems == []


def test_a_seed_decides_the_whole_case():
    one, other = make_case(7), make_case(7)
    assert one.job == other.job != make_case(8).job
    assert one.inputs[0]["k0"].values().equals(other.inputs[0]["k0"].values())


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        ("sort", "io-error"),
        ("join", "flipped-bit"),
        ("group", "no-space"),
        ("distinct", "io-error"),
        ("sort", "truncation"),
        ("shuffle", "too-many-files"),
        ("partition", "short-writes"),
    ],
)
@pytest.mark.sampled(3)
def test_a_slice_of_the_sweep(job, kind):
    verdict = sweep.sweep(job, kind, slice(1, 60, 7))
    assert (verdict.problems, verdict.counts[f"fault: {kind}"] > 0) == ([], True)


@pytest.mark.parametrize("kind", ["SIGTERM", "SIGKILL"])
def test_a_signal_in_a_child(kind, tmp_path):
    trial = trial_of("shuffle", tmp_path, is_child=True, limit_bytes=250_000_000)
    assert trial.run(Fault(kind, 2)).error == "a signal"
    assert trial.verdict.problems == []


def test_it_reports_a_dropped_row(tmp_path, monkeypatch):
    merged = KeySources.merged
    monkeypatch.setattr(KeySources, "merged", lambda *own: (picks[1:] for picks in merged(*own)))
    (trial := trial_of("sort", tmp_path)).run_clean()
    assert trial.verdict.problems[0].startswith("wrong rows: ")


@pytest.mark.parametrize(
    ("owner", "method", "left"),
    [
        (Account, "close", "reserved bytes"),
        (SpillSpace, "_release", "bytes of spill space"),
        (StagedFile, "abandon", "descriptors"),
    ],
)
def test_it_reports_a_leak(owner, method, left, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    (trial := trial_of("sort", tmp_path)).run_clean()
    assert any(problem.startswith(f"{left} were left") for problem in trial.verdict.problems)


def test_it_reports_an_error_of_the_wrong_type(tmp_path, monkeypatch):
    monkeypatch.setattr(KeySources, "merged", lambda *arguments: {}["oops"])
    (trial := trial_of("sort", tmp_path)).run_clean()
    assert trial.verdict.problems[0].startswith("it failed with KeyError")


BAD_OPERATORS = """
import os, numpy as np
from spill_stress import Operator

def hoard(batches, memory):
    hoarded = np.ones(2 * memory.limit_bytes, np.uint8)
    yield from batches

def tiny(rng, nbytes):
    import pyarrow as pa
    return pa.table({"x": [1, 2, 3]})

HOARDS = Operator(run=hoard, expected=lambda table: table, make_input=tiny)
CRASHES = Operator(run=lambda *_: os.abort(), expected=lambda table: table, make_input=tiny)
"""


def test_it_reports_a_blown_limit_and_a_crash_with_commands_that_replay_them(tmp_path):
    (path := tmp_path / "bad operators.py").write_text(BAD_OPERATORS)
    assert make_case(CHILD_SEED, "any").job.is_child
    for name, seed, finding in [
        ("HOARDS", CHILD_SEED, "limit was blown"),
        ("CRASHES", 0, "crashed"),
    ]:
        arguments = ["run", "--seed", str(seed), "--cases", "1", "--operator", f"{path}:{name}"]
        result = stress(*arguments)
        assert (result.returncode, finding in result.stdout) == (1, True), result
        replay = result.stdout.partition("Replay it with: ")[2].splitlines()[0]
        assert shlex.split(replay) == ["spill-stress", *arguments]


def test_the_example_operator_passes():
    result = stress("run", "--seed", 1, "--cases", 2, "--operator", EXAMPLE)
    assert result.returncode == 0, result
    assert "fault: " in result.stdout


def test_a_hard_case_from_the_suite():
    assert len(HARD_CASES) > 20
    verdict = run_hard_case("shuffle-across-files")
    assert (verdict.problems, verdict.counts["runs watched from outside"]) == ([], 1)

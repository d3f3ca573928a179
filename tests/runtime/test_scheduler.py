"""The scheduler's promises, with tasks that do nothing but hold memory."""

import collections
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import spill
from spill.runtime.job import Job
from spill.runtime.options import RunOptions
from spill.runtime.tasks import BARRIER, Task
from spill_memory import system

MB = 10**6


@pytest.fixture
def job_on(manager):
    def make(threads, limit="100MB"):
        job = Job(RunOptions(memory=manager(limit), threads=threads), 0)
        job.admit()
        return job

    return make


def batch(number, nbytes=8):
    return pa.record_batch({"n": np.full(nbytes // 8, number)})


def numbers(batches):
    return [each["n"][0].as_py() for each in batches]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_come_in_the_order_of_their_tasks(threads, job_on):
    def results(task):
        for step in range(3):
            time.sleep((task * 7 + step) % 4 / 2000)
            yield batch(3 * task + step)

    with job_on(threads) as job:
        assert numbers(job.run(Task(results(task)) for task in range(30))) == list(range(90))


def test_only_as_many_tasks_run_as_memory_is_granted_for(job_on):
    running, counts = set(), []

    def results(task):
        running.add(task)
        time.sleep(0.02)
        counts.append(len(running))
        running.remove(task)
        yield batch(task)

    with job_on(8) as job:
        list(job.run(Task(results(task), 25 * MB) for task in range(12)))
    assert max(counts) == 3


def test_nothing_is_drawn_past_a_barrier_until_all_before_it_has_ended(job_on):
    ended = []

    def slow(task):
        time.sleep(0.01 * task)
        yield batch(task)
        ended.append(task)

    def tasks():
        yield from (Task(slow(task)) for task in range(4))
        yield BARRIER
        yield Task([batch(len(ended))])

    with job_on(4) as job:
        assert numbers(job.run(tasks())) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_failure_waits_its_turn(threads, job_on):
    def failing():
        yield batch(1)
        raise KeyError

    with job_on(threads) as job:
        results = job.run([Task(map(batch, [0])), Task(failing()), Task(map(batch, [2]))])
        assert numbers([next(results), next(results)]) == [0, 1]
        with pytest.raises(KeyError):
            next(results)


def test_tasks_that_ran_ahead_make_way_for_one_that_needs_more(job_on):
    have_started = threading.Barrier(3, timeout=10)

    def first():
        have_started.wait()
        time.sleep(0.1)
        job.make_room(70 * MB, "a large row")
        yield batch(0)

    def later(task):
        have_started.wait()
        yield from (batch(task, 5 * MB) for _ in range(8))

    with job_on(3) as job:
        tasks = [Task(first(), MB), Task(later(1), 20 * MB), Task(later(2), 20 * MB)]
        assert numbers(job.run(tasks)) == [0, *[1] * 8, *[2] * 8]
        assert job.stats().spilled_bytes > 0


def test_tasks_that_wait_for_each_others_memory_borrow_it_and_pay_it_back(job_on):
    have_started = threading.Barrier(2, timeout=10)

    def results(task):
        have_started.wait()
        job.make_room(82 * MB, "a large row")
        yield batch(task)

    with job_on(2) as job:
        free_bytes = job._account.free_bytes
        assert numbers(job.run(Task(results(task), 7 * MB) for task in range(2))) == [0, 1]
        assert job._account.free_bytes == free_bytes
        with pytest.raises(spill.MemoryLimitError, match="a larger row"):
            job.drain([Task((), 99 * MB, purpose="a larger row")])


def test_closing_the_manager_fails_the_job_and_no_thread(manager):
    memory, may_end = manager("100MB"), threading.Event()

    def results(task):
        if task:
            may_end.wait()
        yield batch(task)

    with Job(RunOptions(memory=memory, threads=2), 0) as job:
        job.admit()
        batches = job.run(Task(results(task), MB) for task in range(9))
        next(batches)
        while not job.running_tasks:
            time.sleep(0.001)
        memory.close()
        may_end.set()
        with pytest.raises(ValueError, match="manager is closed"):
            list(batches)


def test_a_loan_is_made_while_the_tasks_are_within_their_minimum(job_on):
    with job_on(2) as job:
        footer = job.reserve("footer", 0)
        job.grow(footer, job._account.free_bytes + MB, "a footer")
        assert numbers(job.run([Task([batch(7)], job.policy.least_task_bytes)])) == [7]
        with pytest.raises(spill.MemoryLimitError, match="a footer"):
            collections.deque(job.grow(footer, MB, "a footer") for _ in range(9))


def test_a_refusal_names_the_task_that_feeds_it(job_on):
    reading = Task([batch(0), batch(1)], 60 * MB, purpose="reading")
    writing = Task((), 50 * MB, purpose="writing")
    refusal = r"writing needs 50MB.*, as reading takes 60MB\. A limit"
    with pytest.raises(spill.MemoryLimitError, match=refusal), job_on(1) as job:
        job.drain(writing for _ in job.run([reading], feeds_tasks=True))


def test_a_profiler_can_sample_while_a_finished_job_is_collected():
    """Before 3.11.12, Python collects garbage while it holds the lock on its list of threads."""
    program = """
import faulthandler, gc, sys, pyarrow, spill
plan = spill.scan(pyarrow.table({"a": [3, 1, 2]})).limit(2)
plan.to_reader().read_all()
gc.collect()
gc.disable()
plan.to_reader().read_all()
enough_to_start_a_collection = [[] for _ in range(2000)]
len([{} for _ in range(10)])  # Freed dicts are reused, so that the frame is what starts it.
faulthandler.dump_traceback_later(20, exit=True)
def sample():
    gc.enable()
    sys._current_frames()
sample()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_threads_failure_between_tasks_is_the_jobs(job_on):
    class Unmeasurable:
        @property
        def nbytes(self):
            raise MemoryError

    with job_on(2) as job, pytest.raises(MemoryError):
        list(job.run(Task([Unmeasurable()]) for _ in range(9)))


def test_a_task_that_cannot_fit_is_refused_by_its_purpose(job_on):
    refusal = r"a huge page needs 95MB.*A limit of 1[2-4]0MB"
    with pytest.raises(spill.MemoryLimitError, match=refusal), job_on(4) as job:
        job.drain([Task((), 95 * MB, purpose="a huge page")])


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        (
            "3:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(groups, files, cores, tmp_path, monkeypatch):
    for name, text in {"self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "PROC", tmp_path)
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    assert system.usable_cores() == cores

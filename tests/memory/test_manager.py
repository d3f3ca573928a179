import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import spill
from spill_memory import format_size, parse_size, system
from spill_memory.account import Account


class Cache:
    """A consumer that spills everything when asked."""

    def __init__(self, memory, name, minimum=0):
        self.held = memory.reserve(name, minimum=minimum, reclaim=self.spill)
        self.stored, self.spilled_on = 0, []

    def add(self, nbytes):
        self.held.grow(nbytes)
        with self.held.guard():
            self.stored += nbytes

    def spill(self, wanted):
        self.spilled_on.append(threading.current_thread())
        self.held.shrink(self.stored)
        self.stored = 0


@pytest.fixture
def memory():
    with spill.MemoryManager(1000, wait_seconds=5) as manager:
        yield manager


@pytest.mark.parametrize(
    ("text", "expected"),
    [("512MB", 512_000_000), ("1.5 gib", 3 << 29), ("64k", 64_000), ("7", 7), ("7B", 7), (9, 9)],
)
def test_sizes(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize("bad", ["", "MB", "-1MB", "1,5GB", "12 parsecs", -1, 1.5, True])
def test_bad_sizes(bad):
    with pytest.raises((ValueError, TypeError), match="size"):
        parse_size(bad)


def test_sizes_are_shown_in_three_digits():
    assert list(map(format_size, [0, 999, 999_600, 1_234_567_890])) == [
        "0B",
        "999B",
        "1MB",
        "1.23GB",
    ]


def test_a_minimum_is_set_aside_and_always_available(memory):
    small, greedy = memory.reserve("small", minimum=300), memory.reserve("greedy")
    greedy.grow(700)
    assert not greedy.try_grow(1)
    small.grow(300)
    assert memory.report().holders == {"greedy": 700, "small": 300}


def test_a_refusal_changes_nothing_and_names_the_holders(memory):
    memory.reserve("hog").grow(900)
    held = memory.reserve("late")
    with pytest.raises(spill.MemoryLimitError, match=r"late needs 200B.*100B of the 1KB.*hog 900B"):
        held.grow(200)
    assert (held.held_bytes, memory.report().reserved_bytes) == (0, 900)


def test_the_largest_consumer_spills_on_the_requesters_thread(memory):
    small, large = Cache(memory, "small"), Cache(memory, "large")
    small.add(300)
    large.add(600)
    thread = threading.Thread(target=memory.reserve("new").grow, args=[200])
    thread.start()
    thread.join()
    assert (small.spilled_on, large.spilled_on) == ([], [thread])
    assert memory.report().peak_reserved_bytes == 900


def test_try_grow_spills_nobody(memory):
    (cache := Cache(memory, "cache")).add(1000)
    assert not memory.reserve("new").try_grow(1)
    assert not cache.spilled_on


def test_an_impossible_request_spills_nobody(memory):
    (cache := Cache(memory, "cache")).add(1000)
    with pytest.raises(spill.MemoryLimitError):
        memory.reserve("new").grow(1001)
    assert not cache.spilled_on


def test_a_consumer_spills_itself_but_never_inside_its_guard(memory):
    cache = Cache(memory, "cache")
    cache.add(800)
    with cache.held.guard(), pytest.raises(spill.MemoryLimitError):
        cache.held.grow(300)
    cache.add(300)
    assert (cache.stored, len(cache.spilled_on)) == (300, 1)


def test_a_requester_waits_for_a_guard_on_another_thread(memory):
    (cache := Cache(memory, "cache")).add(1000)
    with ThreadPoolExecutor() as pool:
        with cache.held.guard():
            request = pool.submit(memory.reserve("new").grow, 500)
            time.sleep(0.1)
            assert not request.done()
        request.result()


def test_no_wait_outlasts_its_deadline():
    with spill.MemoryManager(1000, wait_seconds=0.1) as memory, ThreadPoolExecutor() as pool:
        (cache := Cache(memory, "cache")).add(1000)
        with cache.held.guard(), pytest.raises(spill.MemoryLimitError):
            pool.submit(memory.reserve("new").grow, 500).result()


def test_two_guards_that_want_each_other_do_not_hang():
    with spill.MemoryManager(1000, wait_seconds=3600) as memory, ThreadPoolExecutor() as pool:
        both_guarded = threading.Barrier(2)

        def grow_inside_guard(cache):
            cache.add(500)
            with cache.held.guard():
                both_guarded.wait()
                cache.held.grow(100)

        requests = [pool.submit(grow_inside_guard, Cache(memory, name)) for name in "ab"]
        failures = [request.exception(timeout=30) for request in requests]
        assert {type(failure) for failure in failures} == {spill.MemoryLimitError, type(None)}


def test_a_failing_reclaim_is_its_owners_failure(memory):
    def fail(wanted):
        raise OSError("its disk broke")

    broken, healthy = memory.reserve("broken", reclaim=fail), Cache(memory, "healthy")
    broken.grow(600)
    healthy.add(400)
    memory.reserve("new").grow(300)
    with pytest.raises(OSError, match="its disk broke"):
        broken.grow(1)


def test_minimums_are_admitted_together_or_not_at_all(memory):
    account = Account(memory, "plan", will_end=True)
    account.request("a", 600)
    account.request("b", 600)
    with pytest.raises(spill.MemoryLimitError, match=r"plan needs 1\.2KB"):
        account.admit()
    assert memory.report().holders == {}


def test_misuse_is_an_error(memory):
    with memory.reserve("held") as held, pytest.raises(ValueError, match="cannot give back"):
        held.shrink(1)
    with pytest.raises(ValueError, match="closed"):
        held.grow(1)
    memory.close()
    with pytest.raises(ValueError, match="closed"):
        memory.reserve("late")


def test_many_threads_never_exceed_the_limit(memory):
    def work(seed):
        rng, cache = random.Random(seed), Cache(memory, str(seed), minimum=100)
        with cache.held:
            for _ in range(2000):
                cache.add(rng.randint(1, 100))
                with cache.held.guard():
                    assert cache.stored == cache.held.held_bytes
        return len(cache.spilled_on)

    with ThreadPoolExecutor(8) as pool:
        assert min(pool.map(work, range(8))) > 0
    assert memory.report().peak_reserved_bytes <= 1000
    assert memory.report().reserved_bytes == 0


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job", {"job/memory.max": "1000000000"}),
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "1000000000"}),
        ("0::/outside/view", {"memory.high": "1000000000"}),
        ("3:cpu:/\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "1000000000"}),
        (
            "0::/",
            {
                "memory.max": "3000000000",
                "memory.current": "2500000000",
                "memory.stat": "inactive_file 500000000",
            },
        ),
    ],
)
def test_the_default_limit_is_half_of_what_the_cgroup_has_free(
    tmp_path, monkeypatch, membership, files
):
    contents = {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 64000000 kB"}
    for name, text in (contents | {f"cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "PROC", tmp_path / "proc")
    monkeypatch.setattr(system, "CGROUPS", tmp_path / "cgroup")
    assert spill.MemoryManager().limit_bytes == 500_000_000


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux's /proc")
def test_a_released_library_takes_less_memory_and_still_works():
    script = """
from llvmlite import binding
from spill_memory import system
before = system.resident_bytes()
system.release_libraries("libllvmlite.so")
print(before - system.resident_bytes(), binding.parse_assembly("@a = global i8 1").verify())
"""
    freed, verdict = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (int(freed) > 5_000_000, verdict) == (True, "None")

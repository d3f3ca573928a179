import collections
import gc
import itertools
import os
import threading
from pathlib import Path

import pytest

import spill
from spill.runtime.compiling import load_all_kernels
from spill_kernels import varint_path

# These need the heavy extras, or take long. `--part quick` does not even import them.
HEAVY = [
    Path(__file__).parent / name
    for name in [
        "distributed",
        "execution/test_left_payload.py",
        "execution/test_shapes.py",
        "formats/orc",
        "formats/parquet/test_awkward_files.py",
        "formats/parquet/test_good_to_read.py",
        "formats/test_damage.py",
        "formats/test_other_readers.py",
        "io/test_file_systems.py",
        "kernels",
        "memory/test_changing_limit.py",
        "metadata",
        "sources/test_engines.py",
        "spark",
        "stress",
        "test_benchmarks.py",
        "test_fuzz.py",
        "test_torch.py",
    ]
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests, and every case")
    parser.addoption("--part", choices=["quick", "heavy", "both"], default="both")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--part") == "quick" and collection_path in HEAVY) or None


def pytest_collection_modifyitems(config, items):
    if (part := config.getoption("--part")) != "both":
        items[:] = [item for item in items if _is_heavy(item) == (part == "heavy")]
    if not config.getoption("--all"):
        counters = collections.defaultdict(itertools.count)
        items[:] = [
            item
            for item in items
            if not item.get_closest_marker("slow")
            if not (mark := item.get_closest_marker("sampled"))
            or next(counters[item.function]) % mark.args[0] == 0
        ]


def _is_heavy(item):
    return bool(item.get_closest_marker("heavy")) or any(map(item.path.is_relative_to, HEAVY))


@pytest.fixture(params=["pdep", "portable"])
def each_varint_path(request):
    with varint_path(request.param):
        yield


@pytest.fixture
def spill_dir(tmp_path):
    (folder := tmp_path / "spill").mkdir()
    return folder


@pytest.fixture
def manager(spill_dir):
    """Makes managers, and checks at the end that nothing is left of the work done in them."""
    made, threads_before = [], set(threading.enumerate())

    def make(limit, **options):
        made.append(spill.MemoryManager(limit, spill_dir=spill_dir, **options))
        return made[-1]

    yield make
    for memory in made:
        report = memory.report()
        assert (report.reserved_bytes, report.disk_bytes) == (0, 0), report
    assert set(threading.enumerate()) <= threads_before
    assert not os.listdir(spill_dir)
    if (maps := Path("/proc/self/maps")).exists() and str(spill_dir) in maps.read_text():
        gc.collect()  # An exception's traceback may still hold a batch.
        assert str(spill_dir) not in maps.read_text()


@pytest.fixture(scope="session", autouse=True)
def _compiled_kernels():
    """So that no test pays for compiling, or measures it by accident."""
    assert spill.scan
    load_all_kernels()
    gc.freeze()  # Collections need not visit all the libraries that the tests import.

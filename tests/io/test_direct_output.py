"""Writes that bypass the page cache give the same bytes, whatever the file system does."""

import contextlib
import errno
import itertools
import random

import pytest

from spill.io import direct
from spill.io.staging import StagedFile
from spill_memory import DiskSpaceError, filesystem

SECTOR = 4096


class Disk(filesystem.FileSystem):
    """As strict about alignment as a real one, even where the tests' folder is not."""

    def __init__(self, mood):
        self.mood, self.is_bypassing, self.direct_bytes, self.tries = mood, False, 0, 0

    @contextlib.contextmanager
    def bypassing_cache(self, descriptor):
        self.tries += 1
        if self.mood == "refuses":
            raise OSError(errno.EINVAL, "Invalid argument")
        self.is_bypassing = True
        try:
            yield
        finally:
            self.is_bypassing = False

    def write(self, descriptor, buffers, offset):
        if self.is_bypassing:
            if self.mood == "fills":
                raise OSError(errno.ENOSPC, "No space left on device")
            if offset % SECTOR or any(len(buffer) % SECTOR for buffer in buffers):
                raise OSError(errno.EINVAL, "Invalid argument")
            buffers = [buffers[0][: 1001 if self.mood == "stops short" else None]]
            self.direct_bytes += len(buffers[0])
        return super().write(descriptor, buffers, offset)


@pytest.fixture
def write_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "_CACHED_START_BYTES", 1000)
    monkeypatch.setattr(direct, "_SPELL_SECONDS", float("inf"))

    def write(disk):
        monkeypatch.setattr(filesystem, "current", disk)
        rng, file = random.Random(1), StagedFile(path := tmp_path / "out")
        sizes = [[2_000_001], [0, 7, 3_000_000, 1, 2_500_000], [5], [65_536] * 20, [1_200_000]]
        appends = [list(map(rng.randbytes, each)) for each in sizes]
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(file.abandon)
            for buffers in appends:
                file.append(buffers)
            file.publish(overwrite=False)
        assert path.read_bytes() == b"".join(itertools.chain(*appends))

    return write


def test_on_the_real_file_system(write_pieces):
    write_pieces(filesystem.FileSystem())


def test_most_of_a_large_output_bypasses_the_cache(write_pieces):
    write_pieces(disk := Disk("willing"))
    assert 7_500_000 < disk.direct_bytes < 8_020_000


@pytest.mark.parametrize("mood", ["refuses", "stops short"])
def test_a_disk_that_cannot_is_not_asked_again(mood, write_pieces):
    write_pieces(disk := Disk(mood))
    assert disk.tries == 1


def test_a_full_disk_leaves_nothing(write_pieces, tmp_path):
    with pytest.raises(DiskSpaceError):
        write_pieces(Disk("fills"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("working_seconds", "rests"), [(0.001, True), (0.05, False)])
def test_only_a_disk_that_holds_the_job_up_is_left_alone(working_seconds, rests):
    waits = []
    pace = direct.Pace(clock=lambda: sum(waits))
    for _ in range(10):
        pace.time(lambda: waits.append(0.05))
        waits.append(working_seconds)
    assert pace.is_resting == rests
    waits.append(60)
    assert not pace.is_resting

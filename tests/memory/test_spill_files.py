import errno
import gc
import mmap
import os
import random

import pytest

import spill
from spill_memory import filesystem, system
from spill_memory.account import Account

PAGE = mmap.PAGESIZE


@pytest.fixture
def setting(manager):
    accounts = []

    def make(**options):
        memory = manager("1MB", **options)
        accounts.append(account := Account(memory, "test", will_end=True))
        held = account.request("windows", 0)
        account.admit()
        return memory, account, held

    yield make
    for account in accounts:
        account.close()


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_a_window_is_reserved_until_its_last_view_goes(setting):
    _, account, held = setting()
    (file := account.create_file()).append([b"a" * PAGE, b"b" * PAGE])
    part = file.map(PAGE - 2, 4, held)[1:3]
    assert (bytes(part), held.held_bytes) == (b"ab", 2 * PAGE)
    del part
    assert held.held_bytes == 0


def test_a_window_beyond_the_budget_is_refused(setting):
    _, account, held = setting()
    (file := account.create_file()).append([bytes(2_000_000)])
    with pytest.raises(spill.MemoryLimitError):
        file.map(0, 2_000_000, held)


def test_many_files_and_windows_share_a_few_descriptors(setting, spill_dir):
    _, account, held = setting(max_open_files=3)
    gc.collect()  # Or an earlier test's files may be closed in the middle of this one.
    rng, before = random.Random(0), open_descriptors()
    files = {account.create_file(): [rng.randbytes(100) for _ in range(2)] for _ in range(100)}
    for turn in range(2):
        for file, parts in files.items():
            file.append([parts[turn]])
    windows = [file.map(100, 100, held) for file in files]
    assert [bytes(window) for window in windows] == [parts[1] for parts in files.values()]
    assert (open_descriptors() - before, os.listdir(spill_dir)) == (3, [])


def test_closing_a_file_frees_its_part_of_the_quota(setting, spill_dir):
    memory, account, held = setting(max_disk=4 * PAGE, max_open_files=1)
    first, second = account.create_file(), account.create_file()
    first.append([bytes(3 * PAGE)])
    second.append([b"kept"])
    with pytest.raises(spill.DiskSpaceError, match=str(spill_dir)):
        second.append([b"too much"])
    first.close()
    second.append([b"fits"])
    assert [bytes(second.map(at, 4, held)) for at in (0, 4)] == [b"kept", b"fits"]
    assert memory.report().peak_disk_bytes == 4 * PAGE


def test_short_writes_are_resumed(setting, monkeypatch):
    write = filesystem.current.write
    monkeypatch.setattr(
        filesystem.current, "write", lambda fd, views, at: write(fd, [views[0][:3]], at)
    )
    _, account, held = setting()
    (file := account.create_file()).append([b"abcdefg", b"", b"hij"])
    assert bytes(file.map(0, 10, held)) == b"abcdefghij"


@pytest.mark.parametrize(
    ("code", "error"), [(errno.ENOSPC, spill.DiskSpaceError), (errno.EIO, spill.SpillFileError)]
)
def test_a_failed_write_leaves_the_file_as_it_was(setting, monkeypatch, spill_dir, code, error):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    memory, account, _ = setting()
    file = account.create_file()
    monkeypatch.setattr(filesystem.current, "write", fail)
    with pytest.raises(error, match=str(spill_dir)):
        file.append([b"data"])
    assert (file.size, memory.report().disk_bytes) == (0, 0)


def test_a_truncated_file_is_an_error_and_not_a_signal(setting):
    _, account, held = setting()
    (file := account.create_file()).append([bytes(3 * PAGE)])
    os.ftruncate(file._real.descriptor, PAGE)
    with pytest.raises(spill.SpillFileError, match="shorter"):
        file.map(0, 3 * PAGE, held)


def test_files_have_no_name_even_where_the_system_has_no_unnamed_files(
    setting, monkeypatch, spill_dir
):
    monkeypatch.setattr(filesystem.current, "create_unnamed", lambda *args: None)
    _, account, held = setting()
    (file := account.create_file()).append([b"data"])
    assert (bytes(file.map(0, 4, held)), os.listdir(spill_dir)) == (b"data", [])


def test_a_folder_in_ram_gets_a_warning(setting, monkeypatch, tmp_path, spill_dir):
    device = spill_dir.stat().st_dev
    (tmp_path / "self").mkdir()
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / /x rw - tmpfs tmpfs rw"
    (tmp_path / "self/mountinfo").write_text(mount)
    monkeypatch.setattr(system, "PROC", tmp_path)
    with pytest.warns(RuntimeWarning, match="in RAM"):
        setting()[1].create_file()


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(spill.SpillFileError, match="nowhere"):
        spill.MemoryManager("1MB", spill_dir=tmp_path / "nowhere")


def test_a_file_closed_during_a_write_keeps_its_descriptor_to_itself(
    setting, monkeypatch, tmp_path
):
    file, write, others = setting()[1].create_file(), filesystem.current.write, []

    def interrupted(*arguments):
        file.close()
        others.append((tmp_path / "other").open("wb"))  # It gets the lowest free descriptor.
        return write(*arguments)

    monkeypatch.setattr(filesystem.current, "write", interrupted)
    with pytest.raises(ValueError, match="closed"):
        file.append([b"data"])
    others[0].close()
    assert (tmp_path / "other").read_bytes() == b""

import errno
import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from spill_memory import filesystem
from support.plans import collect, workload

TABLE = pa.table({"key": np.arange(1000)[::-1]})


@pytest.fixture(params=["unnamed files", "named files"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "named files":
        monkeypatch.setattr(filesystem.current, "create_unnamed", lambda *args: None)
    (folder := tmp_path / "out").mkdir()
    return folder


def test_the_output_appears_only_when_it_is_whole(folder):
    seen = []
    stats = spill.scan(TABLE).write(
        folder / "a.parquet", progress=lambda _: seen.extend(folder.glob("[!.]*"))
    )
    assert (seen, os.listdir(folder)) == ([], ["a.parquet"])
    assert (stats.rows, stats.files) == (1000, (str(folder / "a.parquet"),))
    assert stats.output_bytes == (folder / "a.parquet").stat().st_size


def test_an_existing_output_stays_unless_overwritten(folder):
    (path := folder / "a.parquet").write_text("precious")
    with pytest.raises(spill.OutputExistsError):
        spill.scan(TABLE).write(path)
    assert path.read_text() == "precious"
    spill.scan(TABLE).write(path, overwrite=True)
    assert (pq.read_table(path), os.listdir(folder)) == (TABLE, ["a.parquet"])


def test_an_output_that_appears_meanwhile_stays(folder):
    with pytest.raises(spill.OutputExistsError):
        spill.scan(TABLE).write(
            path := folder / "a.parquet", progress=lambda _: path.write_text("precious")
        )
    assert (path.read_text(), os.listdir(folder)) == ("precious", ["a.parquet"])


def test_an_input_is_never_replaced(tmp_path):
    pq.write_table(TABLE, source := tmp_path / "part-0.parquet")
    (link := tmp_path / "link.parquet").symlink_to(source)
    for output in (source, link, f"{tmp_path}/"):
        with pytest.raises(spill.OutputError, match="input"):
            spill.scan(source).write(output, overwrite=True)


@pytest.mark.parametrize("output", ["a.parquet", "a.arrow", "shards/"])
@pytest.mark.parametrize("call", ["write", "map", "create_unnamed", "give_name", "rename"])
@pytest.mark.sampled(7)
def test_each_failing_call_leaves_nothing(output, call, tmp_path, monkeypatch, manager):
    table, real = workload("embeddings", 3), getattr(filesystem.current, call)
    (folder := tmp_path / "out").mkdir()
    memory = manager("4MB")
    for failing in (0, 1, 2, 5, 30, 60, 100, 10**9):
        calls = itertools.count()

        def flaky(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        monkeypatch.setattr(filesystem.current, call, flaky)
        try:
            spill.scan(table).sort("key").write(f"{folder}/{output}", memory=memory, overwrite=True)
        except spill.DiskSpaceError:
            assert os.listdir(folder) == []
        else:
            assert next(calls) <= failing
            break
    assert memory.report().spilled_bytes
    assert collect(spill.scan(folder / output)).equals(table.sort_by("key"))


@pytest.mark.parametrize("file_format", ["parquet", "arrow", "arrow-stream"])
def test_shards_are_in_row_order_and_under_their_size(folder, file_format):
    table = workload("nested", 16)
    stats = (
        spill.scan(table)
        .sort("key")
        .write(folder / "shards", max_file_size="1MB", format=file_format)
    )
    assert list(stats.files) == sorted(map(str, (folder / "shards").iterdir()))
    sizes = [os.path.getsize(path) for path in stats.files]
    assert max(sizes) <= 1_000_000 < 2 * min(sizes[:-1])
    assert collect(spill.scan(folder / "shards")).equals(table.sort_by("key"))


def test_no_rows_still_give_a_file_with_the_schema(folder):
    stats = spill.scan(TABLE[:0]).sort("key").write(f"{folder}/")
    assert [pq.read_table(path) for path in stats.files] == [TABLE[:0]]


def test_only_a_folder_of_our_own_files_is_replaced(folder):
    spill.scan(TABLE).write(shards := folder / "shards", max_file_size=2000)
    with pytest.raises(spill.OutputExistsError):
        spill.scan(TABLE).write(f"{shards}/")
    spill.scan(TABLE).write(f"{shards}/", overwrite=True)
    assert (os.listdir(folder), os.listdir(shards)) == (["shards"], ["part-00000.parquet"])
    (shards / "thesis.tex").touch()
    with pytest.raises(spill.OutputError, match=r"thesis\.tex"):
        spill.scan(TABLE).write(f"{shards}/", overwrite=True)


def test_what_a_killed_job_left_is_removed_by_the_next(folder):
    (abandoned := folder / ".shards.spill-0123456789abcdef").mkdir()
    (abandoned / "0-0").touch()
    spill.scan(TABLE).write(f"{folder}/shards/")
    assert os.listdir(folder) == ["shards"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.heavy
def test_a_footer_waits_on_disk(suffix, tmp_path, manager):
    table = pa.table(
        {
            f"x{n}": np.arange(2_000_000 if suffix == "arrow" else 50_000)
            for n in range(1 if suffix == "arrow" else 20)
        }
    )
    stats = spill.scan(table).write(path := tmp_path / f"a.{suffix}", memory=manager("1MB"))
    assert stats.spilled_bytes > 0
    assert (
        pq.read_table(path) if suffix == "parquet" else pa.ipc.open_file(path).read_all()
    ) == table


@pytest.mark.parametrize("name", ["part-2.mp4", "part-1.bak/notes.txt", "part-00001.parquet/x"])
def test_files_that_only_look_like_ours_are_kept(name, tmp_path):
    (stranger := tmp_path / "shards" / name).parent.mkdir(parents=True)
    stranger.write_text("precious")
    with pytest.raises(spill.OutputError, match="not ours"):
        spill.scan(TABLE).write(f"{tmp_path}/shards/", overwrite=True)
    assert stranger.read_text() == "precious"


@pytest.mark.parametrize("output", ["a.parquet", "shards/"])
def test_a_missing_parent_is_refused_before_the_work(output, tmp_path):
    seen = []
    with pytest.raises(spill.OutputError, match=r"folder of the output .* does not exist"):
        spill.scan(TABLE).write(f"{tmp_path}/nowhere/{output}", progress=seen.append)
    assert seen == []


@pytest.mark.parametrize("output", ["a.parquet", "shards/"])
def test_an_output_is_on_the_disk_before_it_appears(output, folder, monkeypatch):
    path, synced = folder / output, []

    def sync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))

    monkeypatch.setattr(filesystem.current, "sync", sync)
    spill.scan(TABLE).write(f"{folder}/{output}")
    before = {(each.stat().st_ino, False) for each in [path, *path.glob("*")]}
    assert (set(synced[:-1]), synced[-1]) == (before, (folder.stat().st_ino, True))

    synced.clear()
    spill.scan(TABLE).write(f"{folder}/{output}", overwrite=True, sync=False)
    assert synced == []


@pytest.mark.parametrize("output", ["a.parquet", "shards/"])
def test_a_failed_sync_leaves_the_old_output(output, folder, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    spill.scan(TABLE).write(f"{folder}/{output}")
    monkeypatch.setattr(filesystem.current, "sync", fail)
    with pytest.raises(spill.OutputError, match="Input/output"):
        spill.scan(TABLE[:1]).write(f"{folder}/{output}", overwrite=True)
    assert (pq.read_table(folder / output), len(os.listdir(folder))) == (TABLE, 1)

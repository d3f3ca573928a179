"""Outputs in a store, which can replace one file in one step, but not a folder."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from spill.errors import OutputError
from spill.io.places import Staged
from spill.io.staging import OutputFile, already_exists, hidden_sibling, is_staging, writing
from spill.io.stores import Store, Upload
from spill.io.volume import UNFINISHED_MARK
from spill_memory import filesystem, format_size


class RemotePlace:
    buffer_bytes = Upload.buffer_bytes

    def __init__(self, store: Store) -> None:
        self._store = store
        self._holds_only_copies = False

    def check(self, path: Path, is_folder: bool) -> None:
        if not is_folder:
            self._rehearse(hidden_sibling(path))

    def new_file(self, path: Path, shown_as: Path) -> OutputFile:
        return _RemoteFile(self._store, path, shown_as)

    @contextlib.contextmanager
    def staging_for(self, path: Path, is_folder: bool) -> Iterator[Path]:
        """It is inside a folder, which may be a whole bucket, or all that we may write to."""
        staging = hidden_sibling(path / "output" if is_folder else path)
        is_new = False
        try:
            with writing(path):
                is_new = is_folder and len(path.parts) > 1 and not self._store.has_folder(path)
                try:
                    self._rehearse(staging / "rehearsal")
                except FileNotFoundError:  # Only some stores have folders that must be made.
                    self._store.make_folder(staging)
                    self._rehearse(staging / "rehearsal")
            yield staging
        finally:
            with contextlib.suppress(OSError):
                if not self._holds_only_copies:
                    self._store.delete_folder(staging)
                if is_new and not self._store.has_folder(path):
                    self._store.delete_folder(path)

    def _rehearse(self, path: Path) -> None:
        """Whatever publishing will not be allowed to do is better found out before the work."""
        self._store.upload(path).finish()
        try:
            self._store.move(path, moved := hidden_sibling(path), 0)
            path = moved
        finally:
            self._store.delete(path)

    def sync(self, staged: Sequence[Path]) -> None:
        """A store keeps what it has acknowledged."""

    def publish_file(self, staged: Staged, path: Path) -> None:
        self._store.move(staged.path, path, staged.size)

    def publish_folder(self, staging: Path, path: Path, files: dict[str, Staged]) -> None:
        """Old files are copied aside first, so that a failure at any step can be undone."""
        entries = self._store.entries_in_partitions(path)
        old = {
            str(entry.path.relative_to(path)): Staged(
                staging / f"old-{number}-{entry.path.name}", entry.size
            )
            for number, entry in enumerate(entries)
            if not is_staging(entry.path.name)
        }
        was_unfinished = old.pop(UNFINISHED_MARK, None) is not None
        touched: list[str] = []
        standing = old
        try:
            self._store.upload(path / UNFINISHED_MARK).finish()
            for name, aside in old.items():
                try:
                    self._store.copy(path / name, aside.path, aside.size)
                except NotImplementedError:
                    self._store.move(path / name, aside.path, aside.size)
                    touched.append(name)
            for name in sorted(old.keys() - files.keys() - set(touched)):
                touched.append(name)
                self._store.delete(path / name)
            for name, file in files.items():
                touched.append(name)
                self._publish_in_folder(file, path / name)
            self._store.delete(path / UNFINISHED_MARK)
            standing = files
        except BaseException as failure:
            self._undo(staging, path, {name: old.get(name) for name in touched}, failure)
            if not was_unfinished:
                with contextlib.suppress(OSError):
                    self._store.delete(path / UNFINISHED_MARK)
            raise
        finally:
            self._remove_empty_folders(path, set(touched) - standing.keys())

    def _publish_in_folder(self, staged: Staged, path: Path) -> None:
        try:
            self.publish_file(staged, path)
        except FileNotFoundError:  # Only some stores have folders that must be made.
            self._store.make_folder(path.parent)
            self.publish_file(staged, path)

    def _remove_empty_folders(self, path: Path, names: Iterable[str]) -> None:
        folders = {path / each for name in names for each in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                if not self._store.has_folder(folder):
                    self._store.delete_folder(folder)

    def _undo(
        self, staging: Path, path: Path, old: dict[str, Staged | None], failure: BaseException
    ) -> None:
        self._holds_only_copies = any(old.values())
        try:
            for name, aside in old.items():
                if aside is not None:
                    self._put_back(aside, path / name)
                elif self._store.entry(path / name):
                    self._store.delete(path / name)
        except OSError as error:
            kept = f" The old files are in {str(staging)!r}." * self._holds_only_copies
            raise OutputError(
                f"cannot write {str(path)!r}: {failure}. Nor could that be undone, "
                f"so it is marked with {UNFINISHED_MARK!r}.{kept}"
            ) from error
        self._holds_only_copies = False

    def _put_back(self, aside: Staged, path: Path) -> None:
        try:
            self._store.copy(aside.path, path, aside.size)
        except NotImplementedError:
            self._store.move(aside.path, path, aside.size)
        except OSError:  # It may be just copying that has stopped working.
            self._store.copy_through_here(aside.path, path)


def too_large(path: Path, max_bytes: int) -> OutputError:
    return OutputError(
        f"the output {str(path)!r} cannot be one file, since an upload to its store ends at "
        f"{format_size(max_bytes)}: split it with --max-file-size (max_file_size=)"
    )


class _RemoteFile:
    """An upload cannot be given up, so it goes to a hidden name first."""

    def __init__(self, store: Store, path: Path, shown_as: Path) -> None:
        self._store, self._path, self._shown_as = store, path, shown_as
        self._target = hidden_sibling(path) if path == shown_as else path
        self.size = 0
        with writing(shown_as):
            self._upload: Upload | None = store.upload(self._target)

    def append(self, buffers: Sequence[object]) -> None:
        assert self._upload is not None
        views = filesystem.as_bytes(buffers)
        self.size += sum(map(len, views))
        if (max_bytes := self._store.max_file_bytes) and self.size > max_bytes:
            raise too_large(self._shown_as, max_bytes)
        with writing(self._shown_as):
            for view in views:
                self._upload.write(view)

    def publish(self, overwrite: bool) -> None:
        assert self._upload is not None
        with writing(self._shown_as):
            self._upload.finish()
            if self._target != self._path:
                if not overwrite and self._store.entry(self._path):
                    raise already_exists(self._path)
                self._store.move(self._target, self._path, self.size)
        self._upload = None

    def abandon(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None:
            with contextlib.suppress(OSError, ValueError):
                upload.finish()
            with contextlib.suppress(OSError):
                self._store.delete(self._target)

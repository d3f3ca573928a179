"""How files and folders are staged and then published, on this machine and on others."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from spill.errors import OutputError
from spill.locations import Volume
from spill.writers.staging import OutputFile, StagedFile, already_exists, hidden_sibling, writing
from spill_memory import filesystem

_FLUSH_BYTES = 16_000_000
_MAX_S3_MOVE_BYTES = 5 << 30


class Place(Protocol):
    buffer_bytes: int
    """What an open file holds in memory."""

    def new_file(self, path: Path, shown_as: Path) -> OutputFile: ...

    def staging_for(self, path: Path) -> contextlib.AbstractContextManager[Path]:
        """A hidden folder, which is gone afterwards."""

    def publish_file(self, source: Path, path: Path) -> None: ...

    def publish_folder(self, staging: Path, path: Path, names: Mapping[str, str]) -> None:
        """Make `path` hold just these files of `staging`, under their new names."""


def place_of(volume: Volume) -> Place:
    return _Local() if volume.remote is None else _Remote(volume)


class _Local:
    buffer_bytes = 0

    def new_file(self, path: Path, shown_as: Path) -> OutputFile:
        return StagedFile(path, shown_as)

    @contextlib.contextmanager
    def staging_for(self, path: Path) -> Iterator[Path]:
        with writing(path):
            _remove_abandoned(staging := hidden_sibling(path))
            descriptor = filesystem.current.create_folder(staging)
        try:
            filesystem.current.try_lock(descriptor)  # Without locks, nobody removes anything.
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            os.close(descriptor)

    def publish_file(self, source: Path, path: Path) -> None:
        filesystem.current.rename(source, path)

    def publish_folder(self, staging: Path, path: Path, names: Mapping[str, str]) -> None:
        files = filesystem.current
        for stray in set(os.listdir(staging)) - names.keys():
            os.unlink(staging / stray)
        for old_name, name in names.items():
            files.rename(staging / old_name, staging / name)
        if not path.exists() or not os.listdir(path):
            files.rename(staging, path)
            return
        # Not a staging name: if we are killed between the renames, nobody may tidy this away.
        files.rename(path, old := staging.with_name(f"{staging.name}.replaced"))
        try:
            files.rename(staging, path)
        except BaseException:
            os.rename(old, path)
            raise
        shutil.rmtree(old, ignore_errors=True)


def _remove_abandoned(staging: Path) -> None:
    """Delete what killed jobs left for the same output. A live job holds a lock on its folder."""
    same_output = re.compile(re.escape(staging.name[:-16]) + "[0-9a-f]{16}")
    for name in filter(same_output.fullmatch, os.listdir(staging.parent)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            descriptor = os.open(staging.parent / name, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            # An empty one may be just about to be locked.
            if os.listdir(descriptor) and filesystem.current.try_lock(descriptor):
                shutil.rmtree(staging.parent / name)


class _Remote:
    """An object store cannot rename a folder, so its files are moved one by one, or moved back."""

    buffer_bytes = 3 * _FLUSH_BYTES

    def __init__(self, volume: Volume) -> None:
        self._volume, self._files = volume, volume.remote

    def new_file(self, path: Path, shown_as: Path) -> OutputFile:
        return _Upload(self._volume, path, shown_as)

    @contextlib.contextmanager
    def staging_for(self, path: Path) -> Iterator[Path]:
        with writing(path):
            self._files.create_dir(str(staging := hidden_sibling(path)))
        try:
            yield staging
        finally:
            with contextlib.suppress(OSError):
                self._files.delete_dir(str(staging))

    def publish_file(self, source: Path, path: Path) -> None:
        self._files.move(str(source), str(path))

    def publish_folder(self, staging: Path, path: Path, names: Mapping[str, str]) -> None:
        old = (
            [entry.path for entry in self._volume.entries(path)] if self._volume.entry(path) else []
        )
        moves = [(each, staging / f"replaced-{each.name}") for each in old]
        moves += [(staging / old_name, path / name) for old_name, name in names.items()]
        self._files.create_dir(str(path))
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                self.publish_file(source, target)
                undo.callback(self.publish_file, target, source)
            undo.pop_all()


class _Upload:
    """pyarrow cannot abandon an upload, only finish it. So it goes to a hidden name first."""

    def __init__(self, volume: Volume, path: Path, shown_as: Path) -> None:
        self._volume, self._path, self._shown_as = volume, path, shown_as
        self._target = hidden_sibling(path) if path == shown_as else path
        self.size = self._flushed_bytes = 0
        with writing(shown_as):
            self._stream: Any = volume.remote.open_output_stream(
                str(self._target), compression=None
            )

    def append(self, buffers: Sequence[object]) -> None:
        with writing(self._shown_as):
            for view in filesystem.as_bytes(buffers):
                self.size += self._stream.write(view)
                if self.size > self._flushed_bytes + _FLUSH_BYTES:
                    self._stream.flush()  # Or parts would queue in memory behind a slow network.
                    self._flushed_bytes = self.size
        if self.size > _MAX_S3_MOVE_BYTES and self._volume.remote.type_name == "s3":
            raise OutputError(
                "pyarrow cannot move a file of over 5 GiB into place on S3: "
                "split the output with --max-file-size (max_file_size=)"
            )

    def publish(self, overwrite: bool) -> None:
        with writing(self._shown_as):
            self._stream.close()
            if self._target != self._path:
                if not overwrite and self._volume.entry(self._path):
                    raise already_exists(self._path)
                self._volume.remote.move(str(self._target), str(self._path))
        self._stream = None

    def abandon(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                stream.close()
            with contextlib.suppress(OSError):
                self._volume.remote.delete_file(str(self._target))

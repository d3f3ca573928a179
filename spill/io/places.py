"""How files and folders are staged and then published, and how that is done on this machine."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from spill.errors import OutputError
from spill.io.staging import OutputFile, StagedFile, hidden_sibling, sync, writing
from spill_memory import filesystem


class Staged(NamedTuple):
    path: Path
    size: int


class Place(Protocol):
    buffer_bytes: int
    """What an open file holds in memory."""

    def check(self, path: Path, is_folder: bool) -> None:
        """Refuse an output that could be written here, but not published."""

    def new_file(self, path: Path, shown_as: Path) -> OutputFile: ...

    def staging_for(self, path: Path, is_folder: bool) -> contextlib.AbstractContextManager[Path]:
        """A hidden folder, which is gone afterwards."""

    def sync(self, staged: Sequence[Path]) -> None: ...

    def publish_file(self, staged: Staged, path: Path) -> None: ...

    def publish_folder(self, staging: Path, path: Path, files: dict[str, Staged]) -> None:
        """Make `path` hold just these files of `staging`, under these relative paths."""


class LocalPlace:
    buffer_bytes = 0

    def __init__(self, syncs: bool) -> None:
        self._syncs = syncs

    def check(self, path: Path, is_folder: bool) -> None:
        if not path.parent.is_dir():
            raise OutputError(f"the folder of the output {str(path)!r} does not exist")
        if os.path.ismount(path):
            raise OutputError(
                f"the output {str(path)!r} is a mount point, and so cannot appear in one step: "
                "name a folder inside it"
            )

    def new_file(self, path: Path, shown_as: Path) -> OutputFile:
        return StagedFile(path, shown_as, syncs=self._syncs)

    @contextlib.contextmanager
    def staging_for(self, path: Path, is_folder: bool) -> Iterator[Path]:
        with writing(path):
            _remove_abandoned(staging := hidden_sibling(path))
            descriptor = filesystem.current.create_folder(staging)
        try:
            filesystem.current.try_lock(descriptor)  # Without locks, nobody removes anything.
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            os.close(descriptor)

    def sync(self, staged: Sequence[Path]) -> None:
        for path in staged if self._syncs else ():
            sync(path)

    def publish_file(self, staged: Staged, path: Path) -> None:
        filesystem.current.rename(staged.path, path)
        self.sync([path.parent])

    def publish_folder(self, staging: Path, path: Path, files: dict[str, Staged]) -> None:
        for stray in set(staging.iterdir()) - {file.path for file in files.values()}:
            stray.unlink()
        folders = sorted({staging / each for name in files for each in Path(name).parents})
        for folder in folders[1:]:
            try:
                folder.mkdir()
            except FileExistsError:
                raise OutputError(
                    f"the partition {folder.name!r} differs from another only in letter case, "
                    f"which the file system of {str(path)!r} ignores"
                ) from None
        for name, file in files.items():
            filesystem.current.rename(file.path, staging / name)
        self.sync(folders)
        if not path.exists() or not os.listdir(path):
            filesystem.current.rename(staging, path)
        elif not filesystem.current.exchange(staging, path):
            self._exchange_in_steps(staging, path)
        self.sync([path.parent])

    def _exchange_in_steps(self, staging: Path, path: Path) -> None:
        # Not a staging name: if we are killed between the renames, nobody may tidy this away.
        filesystem.current.rename(path, old := staging.with_name(f"{staging.name}.replaced"))
        try:
            filesystem.current.rename(staging, path)
        except BaseException:
            os.rename(old, path)
            raise
        with contextlib.suppress(OSError):
            os.rename(old, staging)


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

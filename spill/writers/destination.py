"""Where the output goes: one file, or a folder of them. Either appears whole or not at all."""

import collections
import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from spill.errors import OutputError
from spill.readers.paths import Listing
from spill.writers.base import Format, Piece
from spill.writers.staging import StagedFile, already_exists, hidden_sibling, writing
from spill_memory import filesystem

_OUR_FILE = re.compile(r"part-\d+(-\d+)?\.\w+")
_NAME_DIGITS = 5


@dataclass(frozen=True)
class Destination:
    path: Path
    is_folder: bool
    overwrite: bool
    max_file_bytes: int | None
    partitions: int | None

    def check(self, inputs: Sequence[Listing]) -> None:
        """Refuse before the work starts what would be refused after it."""
        path = self.path
        with writing(path):
            if not path.parent.is_dir():
                raise OutputError(f"the folder of the output {str(path)!r} does not exist")
            self._check_apart_from(inputs)
            if not path.exists():
                return
            if not (path.is_dir() if self.is_folder else path.is_file()):
                kind = "a folder" if self.is_folder else "a regular file"
                raise OutputError(f"the output {str(path)!r} exists, and is not {kind}")
            names = os.listdir(path) if self.is_folder else []
        if (names or not self.is_folder) and not self.overwrite:
            raise already_exists(path)
        if stranger := next((name for name in names if not _OUR_FILE.fullmatch(name)), None):
            raise OutputError(
                f"not replacing {str(path)!r}: it holds {stranger!r}, which is not ours"
            )

    def _check_apart_from(self, inputs: Sequence[Listing]) -> None:
        output = repr(str(self.path))
        for listing in inputs:
            for file in listing.files if self.path.exists() else ():
                if _is_within(file.path, self.path):
                    raise OutputError(f"the output {output} would replace the input {str(file)!r}")
            if given := listing.would_include(self.path, self.is_folder):
                raise OutputError(
                    f"the output {output} is inside the input {given!r}, "
                    "and would be read as part of it the next time: choose another place"
                )

    def write(
        self, pieces: Iterable[Piece], output: Format, hold: Callable[[int], None]
    ) -> list[Path]:
        """`hold` is told how much metadata is kept in memory, as that grows."""
        if not self.is_folder:
            with contextlib.closing(_OpenFile(StagedFile(self.path), output)) as file:
                _write_behind(pieces, file.add, hold)
                file.publish(self.overwrite)
            return [self.path]
        with contextlib.closing(_Folder(self, output)) as folder:
            _write_behind(pieces, folder.add, hold)
            return folder.publish()


def _write_behind(
    pieces: Iterable[Piece], add: Callable[[Piece], int], hold: Callable[[int], None]
) -> None:
    """Add each piece on another thread, while this one runs the plan for the next."""
    with ThreadPoolExecutor(1, "spill-writer") as writer:
        latest = writer.submit(int)
        for piece in pieces:
            hold(latest.result())
            latest = writer.submit(add, piece)
            del piece
        latest.result()


def _is_within(path: Path, other: Path) -> bool:
    return path.exists() and (path.samefile(other) or other.resolve() in path.resolve().parents)


class _OpenFile:
    def __init__(self, staged: StagedFile, output: Format) -> None:
        self._staged, self._is_empty = staged, True
        try:
            self._writer = output.open(staged)
        except BaseException:
            staged.abandon()
            raise

    def has_room(self, piece: Piece, max_bytes: int) -> bool:
        return (
            self._is_empty
            or self._staged.size + self._writer.held_bytes + piece.nbytes <= max_bytes
        )

    def add(self, piece: Piece) -> int:
        """Returns the metadata that the file now keeps in memory."""
        self._writer.add(piece)
        self._is_empty = False
        return self._writer.held_bytes

    def publish(self, overwrite: bool) -> None:
        self._writer.finish()
        self._staged.publish(overwrite)

    def close(self) -> None:
        self._staged.abandon()


class _Folder:
    """Files gather in a hidden folder, which is renamed once they are all there."""

    def __init__(self, destination: Destination, output: Format) -> None:
        self._destination, self._format = destination, output
        self._staging = hidden_sibling(destination.path)
        self._file_counts: collections.Counter[int] = collections.Counter()
        self._file: _OpenFile | None = None
        self._partition = -1
        with writing(destination.path):
            _remove_abandoned(self._staging)
            self._lock = filesystem.current.create_folder(self._staging)
        with contextlib.suppress(OSError):  # Without locks, nobody removes anything.
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def add(self, piece: Piece) -> int:
        max_bytes = self._destination.max_file_bytes
        file = self._file if piece.partition == self._partition else None
        if file is None or (max_bytes and not file.has_room(piece, max_bytes)):
            file = self._start_file(piece.partition)
        return file.add(piece)

    def publish(self) -> list[Path]:
        path = self._destination.path
        for partition in range(self._destination.partitions or 1):
            if not self._file_counts[partition]:  # Readers need the schema, and a file per number.
                self._start_file(partition)
        self._finish_file()
        with writing(path):
            names = self._give_final_names()
            self._destination.check([])
            if not path.exists() or not os.listdir(path):
                filesystem.current.rename(self._staging, path)
            else:
                self._replace(path)
        return [path / name for name in names]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        shutil.rmtree(self._staging, ignore_errors=True)
        os.close(self._lock)

    def _start_file(self, partition: int) -> _OpenFile:
        self._finish_file()
        path = self._staging / f"{partition}-{self._file_counts[partition]}"
        self._file = _OpenFile(StagedFile(path, self._destination.path), self._format)
        self._file_counts[partition] += 1
        self._partition = partition
        return self._file

    def _finish_file(self) -> None:
        if self._file is not None:
            self._file.publish(overwrite=False)
            self._file = None

    def _give_final_names(self) -> list[str]:
        """All numbers get one width, so that name order is row order however many there are."""
        destination, counts = self._destination, self._file_counts
        digits = max(len(str(max(len(counts), *counts.values()) - 1)), _NAME_DIGITS)
        names = []
        for partition, count in sorted(counts.items()):
            for shard in range(count):
                numbers = [partition] if destination.partitions else []
                numbers += [shard] if destination.max_file_bytes or not numbers else []
                names.append(
                    f"part{''.join(f'-{n:0{digits}}' for n in numbers)}{self._format.extension}"
                )
                filesystem.current.rename(
                    self._staging / f"{partition}-{shard}", self._staging / names[-1]
                )
        return names

    def _replace(self, path: Path) -> None:
        # Not a staging name: if we are killed between the renames, nobody may tidy this away.
        old = self._staging.with_name(f"{self._staging.name}.replaced")
        filesystem.current.rename(path, old)
        try:
            filesystem.current.rename(self._staging, path)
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
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.listdir(descriptor):  # An empty one may be just about to be locked.
                shutil.rmtree(staging.parent / name)

"""Where the output goes: one file, or a folder of them. Either appears whole or not at all."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from spill import metadata
from spill.errors import OutputError
from spill.formats.format import Format
from spill.formats.registry import FORMATS
from spill.formats.text.streams import SUFFIXES
from spill.formats.writing import Encoder, FileOptions, Label, Piece
from spill.io.files import InputFile
from spill.io.pipe import PipeFile
from spill.io.places import LocalPlace, Place, Staged
from spill.io.remote import RemotePlace, too_large
from spill.io.staging import OutputFile, already_exists, is_staging, writing
from spill.io.stores import MAX_S3_COPY_BYTES, Store
from spill.io.volume import UNFINISHED_MARK, Entry, Volume
from spill.sources.partitions import folder_name
from spill.sources.paths import Listing

_OUR_FILE = re.compile(r"part-[0-9]{5,}(?:-[0-9]{5,})?(\.[^.]*)(.*)")
_NAME_DIGITS = 5
# What is kept of a file, under its several names, until it has been published.
_LISTED_BYTES = 2000


class Written(NamedTuple):
    path: Path
    partition: Label
    size: int


@dataclass(frozen=True)
class Destination:
    volume: Volume
    path: Path
    is_folder: bool
    overwrite: bool
    max_file_bytes: int | None
    partitions: int | None
    syncs: bool
    format: Format
    options: FileOptions
    folder_keys: Sequence[str] = ()
    """The columns whose values name folders."""
    pipe: IO[bytes] | None = None
    """If there is one, `path` only names it."""

    @functools.cached_property
    def place(self) -> Place:
        return (
            RemotePlace(self.volume) if isinstance(self.volume, Store) else LocalPlace(self.syncs)
        )

    @property
    def _store_limit_bytes(self) -> int | None:
        return self.volume.max_file_bytes if isinstance(self.volume, Store) else None

    @property
    def max_shard_bytes(self) -> int | None:
        """Left to us, the files of a folder on S3 are small enough to be moved there cheaply."""
        is_left_to_us = self.is_folder and not (self.max_file_bytes or self.partitions)
        if is_left_to_us and self._store_limit_bytes:
            return MAX_S3_COPY_BYTES
        return self.max_file_bytes

    def schema_of_each_file(self, schema: pa.Schema) -> pa.Schema:
        return metadata.of_some_rows(schema) if self.is_folder else schema

    def check(self, inputs: Sequence[Listing]) -> None:
        """Refuse before the work starts what would be refused after it."""
        if self.pipe is not None:
            return
        with writing(self.path):
            for listing in inputs:
                self._check_apart_from(listing)
            self._check_may_replace()
            self.place.check(self.path, self.is_folder)

    def check_size(self, expected_bytes: int) -> None:
        file_bytes = expected_bytes // (self.partitions or 1)
        file_bytes = min(file_bytes, self.max_shard_bytes or file_bytes)
        if (limit_bytes := self._store_limit_bytes) and file_bytes > limit_bytes:
            raise too_large(self.path, limit_bytes)

    def _check_may_replace(self) -> None:
        path = self.path
        with writing(path):
            if (kind := self._kind()) not in (None, "folder" if self.is_folder else "file"):
                wanted = "a folder" if self.is_folder else "a regular file"
                raise OutputError(f"the output {str(path)!r} exists, and is not {wanted}")
            entries = self.volume.entries_in_partitions(path) if self.is_folder else []
        if self.volume.is_remote:
            entries = [entry for entry in entries if not is_staging(entry.path.name)]
        if (entries or kind == "file") and not self.overwrite:
            raise already_exists(path)
        if stranger := next((entry for entry in entries if not _is_ours(entry)), None):
            raise OutputError(
                f"not replacing {str(path)!r}: it holds {stranger.path.name!r}, which is not ours"
            )

    def _kind(self) -> str | None:
        try:
            return self.volume.kind(self.path)
        except OSError:  # Credentials for all under a prefix do not cover the prefix itself.
            if self.volume.is_remote and self.is_folder:
                return None
            raise

    def staging(self) -> contextlib.AbstractContextManager[Path]:
        return self.place.staging_for(self.path, self.is_folder)

    def write(
        self, pieces: Iterable[Piece], output: Encoder, hold: Callable[[int], None]
    ) -> list[Written]:
        """`hold` is told how much metadata is kept in memory, as that grows."""
        if self.is_folder:
            with self.staging() as staging:
                return self.publish(staging, self.stage(staging, "", pieces, output, hold), output)
        target = PipeFile(self.pipe) if self.pipe else self.place.new_file(self.path, self.path)
        with contextlib.closing(_OpenFile(target, output)) as file:
            collections.deque(map(hold, map(file.add, pieces)), 0)
            return [Written(self.path, 0, file.publish(self.overwrite))]

    def stage(
        self,
        staging: Path,
        prefix: str,
        pieces: Iterable[Piece],
        output: Encoder,
        hold: Callable[[int], None],
    ) -> list[Written]:
        """Write files into a staging folder, which writers with other prefixes may share."""
        with contextlib.closing(_Shards(self, staging / f".{prefix}-", output)) as shards:
            collections.deque(map(hold, map(shards.add, pieces)), 0)
            return self._synced(shards.finish())

    def _synced(self, staged: list[Written]) -> list[Written]:
        with writing(self.path):
            self.place.sync([file.path for file in staged])
        return staged

    def publish_chosen(self, staged: Sequence[Written], output: Encoder) -> list[Written]:
        """From a staging folder in which tasks that were given up on may still be writing."""
        with self.staging() as own:
            return self.publish(own, staged, output)

    def publish(self, staging: Path, staged: Sequence[Written], output: Encoder) -> list[Written]:
        """The staged files, in row order within each partition, become the output."""
        with contextlib.closing(_Shards(self, staging / ".empty-", output)) as empty:
            # Readers need the schema, and a file for each number.
            for partition in self._lacking(staged):
                empty.start_file(partition)
            staged = [*staged, *self._synced(empty.finish())]
        staged.sort(key=lambda each: each.partition)
        self._check_may_replace()
        with writing(self.path):
            if not self.is_folder:
                self.place.publish_file(Staged(staged[0].path, staged[0].size), self.path)
                return [staged[0]._replace(path=self.path)]
            names = self._final_names(staged, self.format.extensions[0] + output.suffix)
            files = {names[each.path.name]: Staged(each.path, each.size) for each in staged}
            self.place.publish_folder(staging, self.path, files)
        return [each._replace(path=self.path / names[each.path.name]) for each in staged]

    def _lacking(self, staged: Sequence[Written]) -> set[Label]:
        if self.folder_keys:
            return set() if staged else {"/".join(folder_name(k, None) for k in self.folder_keys)}
        return {*range(self.partitions or 1)} - {each.partition for each in staged}

    def _final_names(self, staged: Sequence[Written], extension: str) -> dict[str, str]:
        """All numbers get one width, so that name order is row order however many there are."""
        counts: collections.Counter[Label] = collections.Counter()
        digits, names = max(len(str(len(staged) - 1)), _NAME_DIGITS), {}
        for each in staged:
            numbers = [each.partition] if self.partitions else []
            numbers += [counts[each.partition]] if self.max_file_bytes or not numbers else []
            name = f"part{''.join(f'-{n:0{digits}}' for n in numbers)}{extension}"
            names[each.path.name] = f"{each.partition}/{name}" if self.folder_keys else name
            counts[each.partition] += 1
        return names

    def _check_apart_from(self, listing: Listing) -> None:
        output = repr(str(self.path))
        exists = self.volume.is_remote or self.path.exists()
        if clash := next(filter(self._would_replace, listing.files if exists else ()), None):
            raise OutputError(f"the output {output} would replace the input {str(clash)!r}")
        if given := listing.would_include(self.volume, self.path, self.is_folder):
            raise OutputError(
                f"the output {output} is inside the input {given!r}, "
                "and would be read as part of it the next time: choose another place"
            )

    def _would_replace(self, file: InputFile) -> bool:
        if file.is_remote or self.volume.is_remote:
            # Two objects may stand for one store, so the paths alone decide.
            is_alike = file.is_remote == self.volume.is_remote
            return is_alike and file.path.is_relative_to(self.path) and self._kind() is not None
        return file.path.exists() and (
            file.path.samefile(self.path) or self.path in file.path.resolve().parents
        )


def _is_ours(entry: Entry) -> bool:
    match = _OUR_FILE.fullmatch(entry.path.name)
    is_part = match and any(match[1] == each.extensions[0] for each in FORMATS.values())
    is_part = is_part and match and match[2] in ("", *SUFFIXES.values())
    return entry.kind == "file" and (bool(is_part) or entry.path.name == UNFINISHED_MARK)


class _OpenFile:
    def __init__(self, staged: OutputFile, output: Encoder) -> None:
        self._staged, self._is_empty = staged, True
        try:
            self._writer = output.open(staged)
        except BaseException:
            staged.abandon()
            raise

    def has_room(self, piece: Piece, max_bytes: int) -> bool:
        size = self._staged.size + self._writer.footer_bytes + piece.nbytes
        return self._is_empty or size <= max_bytes

    def add(self, piece: Piece) -> int:
        """Returns the metadata that the file now keeps in memory."""
        self._writer.add(piece)
        self._is_empty = False
        return self._writer.held_bytes

    def publish(self, overwrite: bool) -> int:
        """Returns its size."""
        self._writer.finish()
        self._staged.publish(overwrite)
        return self._staged.size

    def close(self) -> None:
        self._staged.abandon()


class _Shards:
    """A new file for each partition, and whenever one is full."""

    def __init__(self, destination: Destination, stem: Path, output: Encoder) -> None:
        self._destination, self._stem, self._encoder = destination, stem, output
        self._written: list[Written] = []
        self._file: _OpenFile | None = None
        self._partition: Label = -1
        self._listed_bytes = 0

    def add(self, piece: Piece) -> int:
        max_bytes = self._destination.max_shard_bytes
        file = self._file if piece.partition == self._partition else None
        if file is None or (max_bytes and not file.has_room(piece, max_bytes)):
            file = self.start_file(piece.partition)
        return file.add(piece) + self._listed_bytes

    def start_file(self, partition: Label) -> _OpenFile:
        self.finish()
        staged = self._destination.place.new_file(self._next_path(), self._destination.path)
        self._file, self._partition = _OpenFile(staged, self._encoder), partition
        return self._file

    def finish(self) -> list[Written]:
        if self._file is not None:
            size = self._file.publish(overwrite=False)
            self._written.append(Written(self._next_path(), self._partition, size))
            self._listed_bytes += _LISTED_BYTES + 4 * len(str(self._partition))
            self._file = None
        return self._written

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _next_path(self) -> Path:
        return self._stem.with_name(f"{self._stem.name}{len(self._written)}")

"""Where files are found: what every volume offers, and this machine's."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

Kind: TypeAlias = Literal["file", "folder", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}

UNFINISHED_MARK = "_spill_incomplete"
"""Lies in a store's folder while the files of an output are being moved into it."""


class Stamp(NamedTuple):
    """What tells one state of a local file from another."""

    size: int
    modified_ns: int
    changed_ns: int
    attributes: tuple[object, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        attributes = os.uname().nodename, status.st_mode, status.st_nlink, status.st_uid
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_size, *times, (*attributes, status.st_gid))

    def has_contents_of(self, other: "Stamp") -> bool:
        """A writer can put the modification time back, but not the time of the last change.

        That also moves with the attributes, and another machine's copy has its own.
        """
        if (self.size, self.modified_ns) != (other.size, other.modified_ns):
            return False
        return self.changed_ns == other.changed_ns or self.attributes != other.attributes


class Entry(NamedTuple):
    path: Path
    kind: Kind
    size: int = 0
    stamp: Stamp | None = None
    key: str = ""
    """Its exact name in a store, which may have what a path cannot, such as `//`."""
    files_below: tuple["Entry", ...] = ()
    """For a folder that a store cannot list by itself."""


class Volume:
    is_remote = False

    def entry(self, path: Path) -> Entry | None:
        raise NotImplementedError

    def entries(self, folder: Entry) -> list[Entry]:
        """In a store, a file and a folder may have the same name."""
        raise NotImplementedError

    def entries_at(self, path: Path) -> list[Entry]:
        """Empty, unless there is a folder."""
        raise NotImplementedError

    def entries_in_partitions(self, path: Path) -> list[Entry]:
        """The same, with what each folder named key=value holds in its place."""
        return [
            each
            for entry in self.entries_at(path)
            for each in (
                self.entries_in_partitions(entry.path)
                if entry.kind == "folder" and "=" in entry.path.name
                else [entry]
            )
        ]

    def has_folder(self, path: Path) -> bool:
        raise NotImplementedError

    def kind(self, path: Path) -> Kind | None:
        return entry.kind if (entry := self.entry(path)) else None

    def real(self, path: Path) -> Path:
        """The same path by whichever links it is reached."""
        return path


@dataclass(frozen=True)
class _Local(Volume):
    def entry(self, path: Path) -> Entry | None:
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
        return Entry(path, kind, status.st_size, Stamp.of(status))

    def entries(self, folder: Entry) -> list[Entry]:
        # A link to nothing is listed all the same, so that it is missed.
        return [self.entry(path) or Entry(path, "other") for path in folder.path.iterdir()]

    def entries_at(self, path: Path) -> list[Entry]:
        return self.entries(Entry(path, "folder")) if self.has_folder(path) else []

    def has_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def real(self, path: Path) -> Path:
        return Path(os.path.realpath(path))


LOCAL: Volume = _Local()

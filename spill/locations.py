"""Where a path is: on this machine, or on a pyarrow or fsspec file system."""

import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
# The least that S3 takes for a part of an upload is 5 MiB.
_UPLOAD_BLOCK_BYTES = 8 << 20


class Entry(NamedTuple):
    path: Path
    kind: str  # "file", "folder" or "other".
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Volume:
    """This machine's files, or those of a pyarrow file system."""

    remote: Any = None

    def entry(self, path: Path) -> Entry | None:
        if self.remote is not None:
            return _remote_entry(self.remote.get_file_info(str(path)))
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        kind = {stat.S_IFREG: "file", stat.S_IFDIR: "folder"}.get(
            stat.S_IFMT(status.st_mode), "other"
        )
        return Entry(path, kind, status.st_size, status.st_mtime_ns)

    def entries(self, folder: Path) -> list[Entry]:
        if self.remote is None:
            # A link to nothing is listed all the same, so that it is missed.
            paths = [folder / name for name in os.listdir(folder)]
            return [self.entry(path) or Entry(path, "other", 0, 0) for path in paths]
        from pyarrow import fs

        found = map(_remote_entry, self.remote.get_file_info(fs.FileSelector(str(folder))))
        return [entry for entry in found if entry and entry.path != folder]

    def kind(self, path: Path) -> str | None:
        return entry.kind if (entry := self.entry(path)) else None

    def real(self, path: Path) -> Path:
        """The same path by whichever links it is reached."""
        return Path(os.path.realpath(path)) if self.remote is None else path


LOCAL = Volume()


def locate(given: str | os.PathLike[str], filesystem: Any = None) -> tuple[Volume, Path]:
    """A local path is made absolute. A URI brings its own file system."""
    text = os.fspath(given)
    if filesystem is None and not _URI.match(text):
        return LOCAL, Path(os.path.abspath(os.path.expanduser(text)))
    from pyarrow import fs

    if filesystem is None:
        filesystem, text = _from_uri(text)
    elif not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "_strip_protocol"):
            raise TypeError(f"a filesystem is one of pyarrow's or fsspec's, not {filesystem!r}")
        text = filesystem._strip_protocol(text)
    elif scheme := _URI.match(text):
        text = text[scheme.end() :]

    if isinstance(filesystem, fs.LocalFileSystem) or "file" in getattr(filesystem, "protocol", ()):
        return locate(text)
    if not isinstance(filesystem, fs.FileSystem):
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(_Unbuffered(filesystem)))
    return Volume(filesystem), Path(text)


def _from_uri(uri: str) -> tuple[Any, str]:
    from pyarrow import ArrowException, fs

    scheme = uri.partition(":")[0]  # The rest may hold a password.
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (ArrowException, OSError) as error:
        try:
            import fsspec

            filesystem, path = fsspec.url_to_fs(uri) if "Unrecognized" in str(error) else ((), ())
        except (ImportError, ValueError):
            filesystem = None
        if not filesystem:
            reason = str(error).replace(uri, f"{scheme}://…")
            raise ValueError(f"cannot use a {scheme}:// path: {reason}") from None
    return filesystem, path


def _remote_entry(info: Any) -> Entry | None:
    kind = {"File": "file", "Directory": "folder", "Unknown": "other"}.get(info.type.name)
    return (kind and Entry(Path(info.path), kind, info.size or 0, 0)) or None


@dataclass(frozen=True)
class _Unbuffered:
    """An fsspec file system whose files do not each hold some 50 MB, nor its listings go stale."""

    inner: Any

    def open(self, path: str, mode: str) -> Any:
        if mode == "rb":
            return self.inner.open(path, mode, cache_type="none")
        return self.inner.open(path, mode, block_size=_UPLOAD_BLOCK_BYTES)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # While it is being unpickled.
            raise AttributeError(name)
        if name in ("info", "find", "isdir"):
            self.inner.invalidate_cache()
        return getattr(self.inner, name)

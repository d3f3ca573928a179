"""From a path or a URI, as a user gives it, to a place on a volume."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from spill.io.stores import ArrowStore, FsspecStore, Store, protocols_of
from spill.io.volume import LOCAL, Entry, Volume

_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


class Location(NamedTuple):
    volume: Volume
    path: Path
    spelling: str = ""

    def entry(self) -> Entry | None:
        """A doubled slash is taken for a slip, unless only a key that has one exists."""
        found, key = self.volume.entry(self.path), self.spelling.rstrip("/")
        if found is None and isinstance(self.volume, Store) and key != str(self.path):
            return self.volume.entry_with_key(key)
        return found


def locate(given: str | os.PathLike[str], filesystem: Any = None) -> Location:
    """A local path is made absolute. A URI brings its own file system."""
    text = os.fspath(given)
    if filesystem is None and not _URI.match(text):
        return Location(LOCAL, Path(os.path.abspath(os.path.expanduser(text))))
    from pyarrow import fs

    if filesystem is None:
        filesystem, text = _from_uri(text)
    if isinstance(filesystem, fs.PyFileSystem) and isinstance(filesystem.handler, fs.FSSpecHandler):
        filesystem = filesystem.handler.fs

    if isinstance(filesystem, fs.FileSystem):
        text = text[scheme.end() :] if (scheme := _URI.match(text)) else text
        is_local, store = isinstance(filesystem, fs.LocalFileSystem), ArrowStore(filesystem)
        return locate(text) if is_local else Location(store, Path(text), text)
    if not hasattr(filesystem, "_strip_protocol"):
        raise TypeError(f"a filesystem is one of pyarrow's or fsspec's, not {filesystem!r}")
    text = filesystem._strip_protocol(text)
    is_local = "file" in protocols_of(filesystem)
    return locate(text) if is_local else Location(FsspecStore(filesystem), Path(text), text)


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

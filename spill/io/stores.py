"""Volumes elsewhere, reached through a pyarrow or an fsspec file system."""

import collections
import contextlib
import ctypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from spill.io.volume import Entry, Kind, Volume

# An empty, `.` or `..` step, which a key may have but a path may not.
_ODD_STEP = re.compile(r"[^/]/\.{0,2}/")
# S3's limits, on the parts of one upload and on what one request can copy.
_MAX_PARTS, MAX_S3_COPY_BYTES = 10_000, 5 << 30
_ARROW_PART_BYTES, _FSSPEC_PART_BYTES = 10 << 20, 8 << 20
_FLUSH_BYTES = 16_000_000
# The names under which stores give something that changes whenever a file is written.
_VERSION_TAGS = ("ETag", "etag", "generation")
_VERSION_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")


class _Readable(Protocol):
    def seek(self, offset: int, /) -> int: ...

    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Download(NamedTuple):
    file: _Readable
    size: int
    version: object


class Upload:
    """A file being written. There is no way to give it up, only to finish it."""

    buffer_bytes = 3 * _FLUSH_BYTES

    def __init__(self, stream: Any) -> None:
        self._stream, self.size, self._flushed_bytes = stream, 0, 0

    def write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self.size += len(data)
        if self.size > self._flushed_bytes + _FLUSH_BYTES:
            self._stream.flush()  # Or parts would queue in memory behind a slow network.
            self._flushed_bytes = self.size

    def finish(self) -> None:
        self._stream.close()

    def leave_unfinished(self) -> None:
        """Even collecting a stream would publish what it has been given so far."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._stream))


@dataclass(frozen=True)
class Store(Volume):
    filesystem: Any
    is_remote = True

    @property
    def max_file_bytes(self) -> int | None:
        return None

    def entry(self, path: Path) -> Entry | None:
        return self.entry_with_key(str(path))

    def entry_with_key(self, key: str) -> Entry | None:
        folder = Entry(Path(key), "folder", key=key)
        try:
            found = self._describe(key)
        except OSError:  # Credentials for all under a prefix do not cover the prefix itself.
            with contextlib.suppress(OSError):
                if self.entries(folder):
                    return folder
            raise
        # Some tools mark a folder with an empty object of the same name.
        is_mark = found is not None and found.kind == "file" and not found.size
        return folder if is_mark and self.entries(folder) else found

    def entries(self, folder: Entry) -> list[Entry]:
        found = list(folder.files_below) or self._list(folder.key, recursive=False)
        if not folder.files_below:
            names = (e.key[len(folder.key) + 1 :] for e in found if e.kind == "folder")
            if not {"", ".", ".."} & {name.rstrip("/") for name in names}:
                return [entry for entry in found if entry.path != folder.path]
            found = self._list(folder.key, recursive=True)
        return _grouped(folder.path, found)

    def entries_at(self, path: Path) -> list[Entry]:
        return self.entries(Entry(path, "folder", key=str(path)))

    def has_folder(self, path: Path) -> bool:
        return bool(self.entries_at(path))

    def move(self, source: Path, target: Path, size: int) -> None:
        """The target is replaced in one step."""
        raise NotImplementedError

    def copy(self, source: Path, target: Path, size: int) -> None:
        """Raises NotImplementedError in a store that can only move."""
        raise NotImplementedError

    def copy_through_here(self, source: Path, target: Path) -> None:
        download = self.download(str(source))
        with contextlib.closing(download.file):
            upload = self.upload(target)
            try:
                while data := download.file.read(_FSSPEC_PART_BYTES):
                    upload.write(data)
            except BaseException:
                upload.leave_unfinished()
                raise
            upload.finish()

    def download(self, key: str) -> Download:
        raise NotImplementedError

    def upload(self, path: Path) -> Upload:
        raise NotImplementedError

    def delete(self, path: Path) -> None:
        raise NotImplementedError

    def make_folder(self, path: Path) -> None:
        raise NotImplementedError

    def delete_folder(self, path: Path) -> None:
        """With the files in it."""
        raise NotImplementedError

    def _describe(self, key: str) -> Entry | None:
        raise NotImplementedError

    def _list(self, key: str, recursive: bool) -> list[Entry]:
        raise NotImplementedError


def _grouped(folder: Path, below: list[Entry]) -> list[Entry]:
    """A folder's entries, from all that is under it."""
    files = [each for each in below if each.kind != "folder" and not each.key.endswith("/")]
    deeper = collections.defaultdict(list)
    for file in files:
        if len(steps := file.path.relative_to(folder).parts) > 1:
            deeper[folder / steps[0]].append(file)
    folders = [Entry(path, "folder", files_below=tuple(own)) for path, own in deeper.items()]
    return [file for file in files if file.path.parent == folder] + folders


class ArrowStore(Store):
    @property
    def _is_s3(self) -> bool:
        return bool(getattr(self.filesystem, "base_fs", self.filesystem).type_name == "s3")

    @property
    def max_file_bytes(self) -> int | None:
        return _MAX_PARTS * _ARROW_PART_BYTES if self._is_s3 else None

    def move(self, source: Path, target: Path, size: int) -> None:
        if self._is_s3:  # Once the copy is there, the move has not failed.
            self.copy(source, target, size)
            with contextlib.suppress(OSError):
                self.delete(source)
        else:
            self.filesystem.move(str(source), str(target))

    def copy(self, source: Path, target: Path, size: int) -> None:
        if self._is_s3 and size > MAX_S3_COPY_BYTES:  # pyarrow does not copy in parts.
            self.copy_through_here(source, target)
        else:
            self.filesystem.copy_file(str(source), str(target))

    def download(self, key: str) -> Download:
        if self._is_beyond_pyarrow(key):
            return self._through_s3fs(key).download(key)
        file = self.filesystem.open_input_file(key)
        tags = (tag for name, tag in file.metadata().items() if name in _VERSION_TAGS)
        return Download(
            file, file.size(), next(tags, None) or self.filesystem.get_file_info(key).mtime_ns
        )

    def upload(self, path: Path) -> Upload:
        return Upload(self.filesystem.open_output_stream(str(path), compression=None))

    def delete(self, path: Path) -> None:
        self.filesystem.delete_file(str(path))

    def make_folder(self, path: Path) -> None:
        self.filesystem.create_dir(str(path))

    def delete_folder(self, path: Path) -> None:
        self.filesystem.delete_dir(str(path))

    def _describe(self, key: str) -> Entry | None:
        if self._is_beyond_pyarrow(key):
            return self._through_s3fs(key)._describe(key)
        return self._entry_of(self.filesystem.get_file_info(key))

    def _list(self, key: str, recursive: bool) -> list[Entry]:
        from pyarrow import fs

        if self._is_beyond_pyarrow(f"{key}/"):
            return self._through_s3fs(key)._list(key, recursive)
        selector = fs.FileSelector(key, allow_not_found=True, recursive=recursive)
        try:
            return list(filter(None, map(self._entry_of, self.filesystem.get_file_info(selector))))
        except NotADirectoryError:
            return []

    @staticmethod
    def _entry_of(info: Any) -> Entry | None:
        kinds: dict[str, Kind] = {"File": "file", "Directory": "folder", "Unknown": "other"}
        kind = kinds.get(info.type.name)
        return kind and Entry(Path(info.path), kind, info.size or 0, key=info.path)

    def _is_beyond_pyarrow(self, key: str) -> bool:
        return self.filesystem.type_name == "s3" and bool(_ODD_STEP.search(key))

    def _through_s3fs(self, key: str) -> "FsspecStore":
        try:
            import s3fs
        except ImportError:
            raise OSError(f"pyarrow cannot open a key such as {key!r}: install s3fs") from None
        (options,) = self.filesystem.__reduce__()[1]
        if (endpoint := options["endpoint_override"]) and "://" not in endpoint:
            endpoint = f"{options['scheme']}://{endpoint}"
        return FsspecStore(
            s3fs.S3FileSystem(
                anon=options["anonymous"],
                key=options["access_key"],
                secret=options["secret_key"],
                token=options["session_token"] or None,
                endpoint_url=endpoint or None,
                client_kwargs={"region_name": options["region"] or None},
            )
        )


def protocols_of(filesystem: Any) -> tuple[str, ...]:
    """One of fsspec's has a name, or several."""
    return (names,) if isinstance(names := filesystem.protocol, str) else tuple(names)


class FsspecStore(Store):
    """Uses only the calls for one file, since the others take `[` and `*` for patterns."""

    @property
    def max_file_bytes(self) -> int | None:
        return _MAX_PARTS * _FSSPEC_PART_BYTES if "s3" in protocols_of(self.filesystem) else None

    @property
    def _fresh(self) -> Any:
        self.filesystem.invalidate_cache()
        return self.filesystem

    def move(self, source: Path, target: Path, size: int) -> None:
        try:
            self.copy(source, target, size)
        except NotImplementedError:
            self.filesystem.mv(str(source), str(target))
        else:
            with contextlib.suppress(OSError):
                self.delete(source)

    def copy(self, source: Path, target: Path, size: int) -> None:
        self._fresh.cp_file(str(source), str(target))

    def download(self, key: str) -> Download:
        info = self._fresh.info(key)
        versions = (info[name] for name in _VERSION_TAGS + _VERSION_TIMES if info.get(name))
        # With a cache, each open file would hold some 50 MB.
        file = self.filesystem.open(key, "rb", cache_type="none")
        return Download(file, info["size"], next(versions, None))

    def upload(self, path: Path) -> Upload:
        return Upload(self.filesystem.open(str(path), "wb", block_size=_FSSPEC_PART_BYTES))

    def delete(self, path: Path) -> None:
        self._fresh.rm_file(str(path))

    def make_folder(self, path: Path) -> None:
        self.filesystem.makedirs(str(path), exist_ok=True)

    def delete_folder(self, path: Path) -> None:
        for entry in self.entries_at(path):
            self.delete(entry.path)
        if self._fresh.isdir(str(path)):
            self.filesystem.rmdir(str(path))

    def _describe(self, key: str) -> Entry | None:
        try:
            return self._entry_of(self._fresh.info(key) | {"name": key})
        except FileNotFoundError:
            return None

    def _list(self, key: str, recursive: bool) -> list[Entry]:
        files = self._fresh
        try:
            found = files.find(key, detail=True).values() if recursive else files.ls(key, True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return list(map(self._entry_of, found))

    @staticmethod
    def _entry_of(info: dict[str, Any]) -> Entry:
        kinds: dict[str, Kind] = {"file": "file", "directory": "folder"}
        kind = kinds.get(info["type"], "other")
        return Entry(Path(info["name"]), kind, info.get("size") or 0, key=info["name"])

"""Input files as bytes. A remote one is read through a local copy of just the parts in use."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spill.errors import DamagedFileError, ExpressionError, InputError, InputNotFoundError
from spill.io.stores import Download, Store
from spill.io.volume import LOCAL, Entry, Stamp, Volume
from spill_kernels import Int64s
from spill_kernels.raw import POOL
from spill_memory import DiskSpaceError, MemoryLimitError, SpillFileError, filesystem
from spill_memory.space import SparseFile

_SMALL_GAP_BYTES, _CACHED_PIECE_BYTES = 1 << 16, 1 << 19
# Remote bytes are fetched in whole blocks, up to a request's worth at once.
_BLOCK_BYTES, _BLOCKS_PER_REQUEST = 1 << 15, 256
# A gap of this many takes less time to download than another request takes to begin.
_BRIDGED_BLOCKS = 4
REQUEST_BYTES = _BLOCK_BYTES * _BLOCKS_PER_REQUEST
_NOT_THE_FILES_FAULT = (
    *(InputError, ExpressionError, MemoryLimitError),
    *(DiskSpaceError, SpillFileError, InterruptedError),
)
# A number from a file may be any number, and so miss a table or overflow a C integer.
_SIGNS_OF_A_BAD_FILE = (
    *(OSError, ValueError, pa.ArrowException),
    *(LookupError, ArithmeticError, struct.error),
)


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Gives errors the name of the file."""
    try:
        yield
    except _NOT_THE_FILES_FAULT:
        raise
    except _SIGNS_OF_A_BAD_FILE as error:
        if isinstance(name, InputFile):  # One that is being rewritten looks damaged.
            with contextlib.suppress(_UnreachableError):
                name.check_unchanged()
        if isinstance(error, DamagedFileError):
            raise
        if isinstance(error, FileNotFoundError):
            raise InputNotFoundError(f"the input {str(name)!r} does not exist") from None
        reason = getattr(error, "strerror", None) or str(error).strip()
        if not isinstance(error, OSError | ValueError | pa.ArrowException):
            reason = f"it is damaged ({type(error).__name__}: {error})"
        raise InputError(f"cannot read {str(name)!r}: {reason}") from error


class _UnreachableError(InputError):
    """It is not known whether a file has changed."""


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was found. It holds no descriptor."""

    entry: Entry
    volume: Volume = LOCAL
    facts: dict[str, Any] = field(default_factory=dict, compare=False)
    """What was learnt when it was first opened, and need not be learnt again."""

    @classmethod
    def at(cls, path: Path, volume: Volume = LOCAL) -> Self:
        with reading(path):
            if (entry := volume.entry(path)) is None:
                raise FileNotFoundError
        if entry.kind != "file":
            raise InputError(f"{str(path)!r} is not a regular file")
        return cls(entry, volume)

    def __str__(self) -> str:
        return self.entry.key or str(self.path)

    @property
    def path(self) -> Path:
        return self.entry.path

    @property
    def size(self) -> int:
        return self.entry.size

    @property
    def is_remote(self) -> bool:
        return self.volume.is_remote

    def open(self, scratch: Callable[[int], SparseFile] | None = None) -> "OpenFile":
        """Without `scratch` to copy it into, a remote file serves only to read its metadata."""
        with reading(str(self)), contextlib.ExitStack() as undo:
            file: OpenFile
            if isinstance(self.volume, Store):
                file = undo.enter_context(_RemoteFile(download := self.volume.download(str(self))))
                self._check_version(download)
                if scratch is not None:
                    file = _MirroredFile(file, scratch(self.size), self.check_unchanged)
            else:
                native = pa.OSFile(filesystem.current.open(self.path), memory_pool=POOL)
                file = undo.enter_context(OpenFile(native, self.size))
                self._check_stamp(os.fstat(file.descriptor))
            undo.pop_all()
            return file

    def check_unchanged(self) -> None:
        try:
            if isinstance(self.volume, Store):
                (download := self.volume.download(str(self))).file.close()
                self._check_version(download)
            else:
                self._check_stamp(os.stat(self.path))
        except InputError:
            raise
        except FileNotFoundError:
            raise InputNotFoundError(f"the input {str(self)!r} does not exist any more") from None
        except OSError as error:
            raise _UnreachableError(f"cannot read {str(self)!r}: {error}") from error

    def _check_stamp(self, status: os.stat_result) -> None:
        if self.entry.stamp is None or not Stamp.of(status).has_contents_of(self.entry.stamp):
            raise self._changed()

    def _check_version(self, download: Download) -> None:
        """Listings do not give versions, so the one that is first read is the one that counts."""
        first = self.facts.setdefault("version", download.version)
        if (download.size, download.version) != (self.size, first):
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{str(self)!r} has changed since it was scanned: scan it again")


class OpenFile:
    """For one thread at a time. It is never mapped, since truncating it would then kill us."""

    is_in_place = True
    """Whether any of it can be read through `descriptor`, with no `fetch`."""

    def __init__(self, native: pa.NativeFile, size: int) -> None:
        self.native, self.size = native, size

    @property
    def descriptor(self) -> int:
        return int(self.native.fileno())

    def read(self, offset: int, size: int) -> bytes:
        """Raises ValueError unless the file has all these bytes."""
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError("it is cut short, or its metadata is damaged")
        data = self._read_some(offset, size)
        while len(data) < size:
            if not (more := self._read_some(offset + len(data), size - len(data))):
                raise ValueError("it is cut short")
            data += more
        return data

    def fetch(self, starts: Int64s, stops: Int64s, base: int = 0, margin: int = 0) -> None:
        """Call this before reading these spans through `native` or `descriptor`."""

    def will_need(self, starts: Int64s, stops: Int64s, base: int = 0) -> None:
        """Have the system fetch these spans together, unless they seem to be in its cache."""
        if not filesystem.current.is_cached(self.descriptor, base + int(starts[len(starts) // 2])):
            self.ask_for(base + starts, base + stops)

    def ask_for(self, starts: Int64s, stops: Int64s) -> None:
        """The same, whether they seem to be or not."""
        is_apart = (starts[1:] > stops[:-1] + _SMALL_GAP_BYTES) | (starts[1:] < starts[:-1])
        starts, stops = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
        for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
            filesystem.current.will_need(self.descriptor, start, size)

    def cache(self, start: int, stop: int) -> None:
        """Have all this in the system's cache, by reading it in order, as disks do best."""
        files = filesystem.current
        for offset in range(start, stop, _CACHED_PIECE_BYTES):
            size = min(_CACHED_PIECE_BYTES, stop - offset)
            if not files.is_cached(self.descriptor, offset + size // 2):
                self.read(offset, size)

    def close(self) -> None:
        self.native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_some(self, offset: int, size: int) -> bytes:
        return filesystem.current.read(self.descriptor, size, offset)


class _RemoteFile(OpenFile):
    """Small reads of metadata come in runs, so it keeps the bytes after the latest."""

    is_in_place = False

    def __init__(self, download: Download) -> None:
        super().__init__(download.file, download.size)
        self._kept_offset, self._kept = 0, b""

    def _read_some(self, offset: int, size: int) -> bytes:
        if size > _SMALL_GAP_BYTES:
            return self._download(offset, size)
        if not 0 <= offset - self._kept_offset <= len(self._kept) - size:
            self._kept = self._download(offset, min(_SMALL_GAP_BYTES, self.size - offset))
            self._kept_offset = offset
        return self._kept[offset - self._kept_offset :][:size]

    def _download(self, offset: int, size: int) -> bytes:
        self.native.seek(offset)
        return bytes(self.native.read(size))


class _MirroredFile(OpenFile):
    is_in_place = False

    def __init__(
        self, remote: OpenFile, mirror: SparseFile, check_unchanged: Callable[[], None]
    ) -> None:
        super().__init__(pa.OSFile(os.dup(mirror.descriptor), memory_pool=POOL), remote.size)
        self._remote, self._mirror, self._check_unchanged = remote, mirror, check_unchanged
        self._has_block = np.zeros(remote.size // _BLOCK_BYTES + 1, np.bool_)

    def fetch(self, starts: Int64s, stops: Int64s, base: int = 0, margin: int = 0) -> None:
        if not 0 <= base + starts.min() <= base + stops.max() <= self.size:
            raise ValueError("it is cut short, or its metadata is damaged")
        first = np.maximum(base + starts - margin, 0) // _BLOCK_BYTES
        last = -(-np.minimum(base + stops + margin, self.size) // _BLOCK_BYTES)
        low, count = int(first.min()), int(last.max() - first.min()) + 1
        opened, closed = (np.bincount(ends - low, minlength=count) for ends in (first, last))
        wanted = low + np.flatnonzero(np.cumsum(opened - closed))
        missing = wanted[~self._has_block[wanted]]
        held_before = np.cumsum(self._has_block[low : low + count])[missing - low]
        is_apart = (np.diff(missing) > 1 + _BRIDGED_BLOCKS) | (np.diff(held_before) > 0)
        for run in filter(len, np.split(missing, np.flatnonzero(is_apart) + 1)):
            for block in range(run[0], run[-1] + 1, _BLOCKS_PER_REQUEST):
                stop = min(block + _BLOCKS_PER_REQUEST, int(run[-1]) + 1)
                offset, end = block * _BLOCK_BYTES, min(stop * _BLOCK_BYTES, self.size)
                self._mirror.write(offset, self._remote.read(offset, end - offset))
                self._has_block[block:stop] = True
        if len(missing):
            self._check_unchanged()

    def will_need(self, starts: Int64s, stops: Int64s, base: int = 0) -> None:
        """What has been fetched has just been written, and so is in the cache."""

    def close(self) -> None:
        super().close()
        self._remote.close()
        self._mirror.close()

    def _read_some(self, offset: int, size: int) -> bytes:
        self.fetch(np.array([offset]), np.array([offset + size]))
        return super()._read_some(offset, size)

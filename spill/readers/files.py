"""Input files as bytes. A remote one is read through a local copy of just the parts in use."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from spill.errors import DamagedFileError, InputError, InputNotFoundError
from spill.locations import LOCAL, Volume
from spill_memory import DiskSpaceError, MemoryLimitError, SpillFileError, filesystem
from spill_memory.space import SparseFile
from spill_rowformat.jit import Int64s
from spill_rowformat.raw import POOL

_SMALL_GAP_BYTES = 1 << 16
# Remote bytes are fetched in whole blocks, up to a request's worth at once.
_BLOCK_BYTES, _BLOCKS_PER_REQUEST = 1 << 18, 32
REQUEST_BYTES = _BLOCK_BYTES * _BLOCKS_PER_REQUEST


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Gives errors the name of the file."""
    try:
        yield
    except (InputError, DamagedFileError, MemoryLimitError, DiskSpaceError, SpillFileError):
        raise
    except InterruptedError:
        raise
    except FileNotFoundError:
        raise InputNotFoundError(f"the input {str(name)!r} does not exist") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"cannot read {str(name)!r}: {reason}") from error


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was found. It holds no descriptor."""

    path: Path
    size: int
    modified_ns: int
    volume: Volume = LOCAL

    @classmethod
    def at(cls, path: Path, volume: Volume = LOCAL) -> Self:
        with reading(path):
            if (entry := volume.entry(path)) is None:
                raise FileNotFoundError
        if entry.kind != "file":
            raise InputError(f"{str(path)!r} is not a regular file")
        return cls(path, entry.size, entry.modified_ns, volume)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_remote(self) -> bool:
        return self.volume.remote is not None

    def open(self, scratch: Callable[[int], SparseFile] | None = None) -> "OpenFile":
        """Without `scratch` to copy it into, a remote file serves only to read its metadata."""
        file: OpenFile
        with reading(self):
            if self.is_remote:
                file = _RemoteFile(self.volume.remote.open_input_file(str(self)), self.size)
                found = file.native.size(), self.modified_ns
            else:
                native = pa.OSFile(filesystem.current.open(self.path), memory_pool=POOL)
                file, status = OpenFile(native, self.size), os.fstat(native.fileno())
                found = status.st_size, status.st_mtime_ns
        if found != (self.size, self.modified_ns):
            file.close()
            raise InputError(f"{str(self)!r} has changed since it was scanned: scan it again")
        return _MirroredFile(file, scratch(self.size)) if self.is_remote and scratch else file


class OpenFile:
    """For one thread at a time."""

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
        """Call this before reading these spans through `native`, `descriptor` or `map`."""

    def will_need(self, starts: Int64s, stops: Int64s, base: int = 0) -> None:
        """Have the system fetch these spans together, unless they seem to be in its cache."""
        files = filesystem.current
        if not files.is_cached(self.descriptor, base + int(starts[len(starts) // 2])):
            is_apart = (starts[1:] > stops[:-1] + _SMALL_GAP_BYTES) | (starts[1:] < starts[:-1])
            starts, stops = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
            for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
                files.will_need(self.descriptor, base + start, size)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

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

    _kept_offset, _kept = 0, b""

    def _read_some(self, offset: int, size: int) -> bytes:
        if size > _SMALL_GAP_BYTES:
            return bytes(self.native.read_at(size, offset))
        if not 0 <= offset - self._kept_offset <= len(self._kept) - size:
            self._kept = self.native.read_at(min(_SMALL_GAP_BYTES, self.size - offset), offset)
            self._kept_offset = offset
        return self._kept[offset - self._kept_offset :][:size]


class _MirroredFile(OpenFile):
    def __init__(self, remote: OpenFile, mirror: SparseFile) -> None:
        super().__init__(pa.OSFile(os.dup(mirror.descriptor), memory_pool=POOL), remote.size)
        self._remote, self._mirror = remote, mirror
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
        for run in np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1):
            for block in run[::_BLOCKS_PER_REQUEST].tolist():
                stop = min(block + _BLOCKS_PER_REQUEST, int(run[-1]) + 1)
                offset, end = block * _BLOCK_BYTES, min(stop * _BLOCK_BYTES, self.size)
                self._mirror.write(offset, self._remote.read(offset, end - offset))
                self._has_block[block:stop] = True

    def will_need(self, starts: Int64s, stops: Int64s, base: int = 0) -> None:
        """What has been fetched has just been written, and so is in the cache."""

    def close(self) -> None:
        super().close()
        self._remote.close()
        self._mirror.close()

    def _read_some(self, offset: int, size: int) -> bytes:
        self.fetch(np.array([offset]), np.array([offset + size]))
        return super()._read_some(offset, size)

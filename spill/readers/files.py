"""Input files as bytes: ranges of them, and hints of what will be wanted."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from spill.errors import DamagedFileError, InputError, InputNotFoundError
from spill_memory import DiskSpaceError, MemoryLimitError, SpillFileError, filesystem
from spill_rowformat.jit import Int64s
from spill_rowformat.raw import POOL

_SMALL_GAP_BYTES = 1 << 16


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Gives errors the name of the file."""
    try:
        yield
    except (InputError, MemoryLimitError, DiskSpaceError, SpillFileError, InterruptedError):
        raise
    except FileNotFoundError:
        raise InputNotFoundError(f"the input {str(name)!r} does not exist") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, DamagedFileError):
            raise
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise InputError(f"cannot read {str(name)!r}: {reason}") from error


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was found. It holds no descriptor."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        with reading(path):
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> "OpenFile":
        with reading(self):
            file = OpenFile(
                pa.OSFile(filesystem.current.open(self.path), memory_pool=POOL), self.size
            )
            status = os.fstat(file.descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            file.close()
            raise InputError(f"{str(self)!r} has changed since it was scanned: scan it again")
        return file


class OpenFile:
    """For one thread at a time."""

    def __init__(self, native: pa.NativeFile, size: int) -> None:
        self.native, self.size = native, size
        self.descriptor: int = native.fileno()

    def read(self, offset: int, size: int) -> bytes:
        """Raises ValueError unless the file has all these bytes."""
        self._check_within(offset, offset + size)
        data = filesystem.current.read(self.descriptor, size, offset)
        while len(data) < size:
            if not (
                more := filesystem.current.read(
                    self.descriptor, size - len(data), offset + len(data)
                )
            ):
                raise ValueError("it is cut short")
            data += more
        return data

    def will_need(self, starts: Int64s, stops: Int64s, base: int = 0) -> None:
        """Have the system fetch these spans together, unless they seem to be in its cache."""
        if not hasattr(os, "posix_fadvise") or self._is_cached(
            base + int(starts[len(starts) // 2])
        ):
            return
        is_apart = (starts[1:] > stops[:-1] + _SMALL_GAP_BYTES) | (starts[1:] < starts[:-1])
        starts, stops = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
        with contextlib.suppress(OSError):
            for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
                os.posix_fadvise(self.descriptor, base + start, size or 1, os.POSIX_FADV_WILLNEED)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        self.native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_within(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.size:
            raise ValueError("it is cut short, or its metadata is damaged")

    def _is_cached(self, offset: int) -> bool:
        try:
            return bool(os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT))
        except (OSError, AttributeError, NotImplementedError):
            return False

"""The one seam for calls that open, read, write or map a file. Fault tests replace `current`."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from spill_memory.system import libc

_MAX_BUFFERS_PER_WRITE = 1024
_PUNCH_HOLE_KEEP_SIZE = 0x03
_START_WRITING_BACK = 0x02
_WORKING_FOLDER, _RENAME_EXCHANGE = -100, 0x02
_MAP_FAILED = ctypes.c_void_p(-1).value

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FileSystem:
    def create_unnamed(self, folder: Path, mode: int) -> int | None:
        """A file that vanishes with its descriptor, or None if the system cannot make one."""
        if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
            return None
        try:
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                return None
            raise

    def create(self, path: Path, mode: int) -> int:
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def create_folder(self, path: Path) -> int:
        """Returns a descriptor of it."""
        path.mkdir()
        try:
            return os.open(path, os.O_RDONLY)
        except OSError:
            path.rmdir()
            raise

    def open(self, path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def read(self, descriptor: int, size: int, offset: int) -> bytes:
        """May read less than it is asked for."""
        return os.pread(descriptor, size, offset)

    def is_cached(self, descriptor: int, offset: int) -> bool:
        """False if the system cannot tell."""
        try:
            return bool(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT))
        except (OSError, AttributeError, NotImplementedError):
            return False

    def will_need(self, descriptor: int, offset: int, size: int) -> None:
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(descriptor, offset, size or 1, os.POSIX_FADV_WILLNEED)

    def try_lock(self, descriptor: int) -> bool:
        """The lock lasts until the descriptor is closed."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def give_name(self, descriptor: int, path: Path) -> None:
        """Link an unnamed file into its folder. Fails if the name is taken."""
        # Any folder descriptor makes Python call linkat, which alone follows this link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def exchange(self, one: Path, other: Path) -> bool:
        """Swap two names in one step. False if the system cannot."""
        if not hasattr(libc, "renameat2"):
            return False
        names = _WORKING_FOLDER, bytes(one), _WORKING_FOLDER, bytes(other)
        if libc.renameat2(*names, _RENAME_EXCHANGE) == 0:
            return True
        if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise OSError(code, os.strerror(code))

    def start_sync(self, descriptor: int, offset: int, size: int) -> None:
        """Have the system start to put these bytes on the disk. `sync` reports any failure."""
        if hasattr(libc, "sync_file_range"):
            span = ctypes.c_int64(offset), ctypes.c_int64(size)
            libc.sync_file_range(descriptor, *span, _START_WRITING_BACK)

    def sync(self, descriptor: int) -> None:
        """Wait until a file, or a folder's names, would outlast a power cut."""
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # It has no such notion.
                raise

    def write(self, descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
        """May write less than it is given."""
        if not hasattr(os, "pwritev"):
            return os.pwrite(descriptor, buffers[0], offset)
        return os.pwritev(descriptor, buffers, offset)

    @contextlib.contextmanager
    def bypassing_cache(self, descriptor: int) -> Iterator[None]:
        """Meanwhile, writes must be aligned. They, or this, may fail with EINVAL."""
        if not hasattr(os, "O_DIRECT"):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        try:
            yield
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)

    def size(self, descriptor: int) -> int:
        return os.fstat(descriptor).st_size

    def map(self, descriptor: int, offset: int, size: int, on_demand: bool) -> int:
        """Map pages for reading. Unlike Python's `mmap`, this holds no descriptor of its own."""
        flags = mmap.MAP_SHARED | (0 if on_demand else getattr(mmap, "MAP_POPULATE", 0))
        address: int = libc.mmap(None, size, mmap.PROT_READ, flags, descriptor, offset)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return address

    def unmap(self, address: int, size: int) -> None:
        libc.munmap(address, size)

    def discard(self, descriptor: int, offset: int, size: int) -> bool:
        """Free the disk under part of a file. False if the system cannot."""
        if not hasattr(libc, "fallocate"):
            return False
        span = ctypes.c_int64(offset), ctypes.c_int64(size)
        return bool(libc.fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, *span) == 0)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)


current = FileSystem()


def as_bytes(buffers: Sequence[object]) -> list[memoryview]:
    """Flat views of anything with the buffer protocol, without the empty ones."""
    views = (memoryview(buffer) for buffer in buffers)  # type: ignore[arg-type]
    return [view.cast("B") for view in views if view.nbytes]


def write_all(descriptor: int, buffers: Sequence[memoryview], offset: int) -> None:
    pending, first = list(buffers), 0
    while first < len(pending):
        written = current.write(descriptor, pending[first : first + _MAX_BUFFERS_PER_WRITE], offset)
        if written <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        offset += written
        while first < len(pending) and written >= len(pending[first]):
            written -= len(pending[first])
            first += 1
        if written:
            pending[first] = pending[first][written:]


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

"""Disk for spilled data, with a quota and a bound on descriptors.

Spill files never have a name, so they vanish with the process however it ends. Beyond the bound
they share real files, each taking page-aligned extents at the end of one.
"""

import array
import bisect
import contextlib
import errno
import os
import secrets
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from spill_memory import filesystem, system
from spill_memory.errors import DiskSpaceError, SpillFileError
from spill_memory.reservation import Reservation
from spill_memory.units import format_size
from spill_memory.window import HUGE_PAGE_BYTES, PagedWindow, map_window, whole_pages


@dataclass(eq=False)
class _RealFile:
    descriptor: int
    users: int = 0
    end: int = 0
    used_bytes: int = 0


class SpillSpace:
    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        quota_bytes: int | None,
        max_open_files: int | None,
    ) -> None:
        if max_open_files is None:  # Closing a file frees its space far faster than a hole does.
            max_open_files = system.descriptor_share(4, 256)
        if max_open_files < 1:
            raise ValueError(f"max_open_files must be at least 1, not {max_open_files}")
        if folder is not None and not os.path.isdir(folder):
            raise SpillFileError(f"the spill folder {os.fspath(folder)!r} is not a folder")
        self._folder = None if folder is None else Path(folder).absolute()
        self._quota_bytes, self._max_open_files = quota_bytes, max_open_files
        self._lock = threading.RLock()
        self._real_files: list[_RealFile] = []
        self._files: set[SpillFile] = set()
        self.used_bytes = self.peak_bytes = self.written_bytes = 0
        self._is_closed = False

    @property
    def folder(self) -> Path:
        if self._folder is None:
            self._folder = _default_folder()
        return self._folder

    def create(self) -> "SpillFile":
        with self._lock, self._explained():
            self._warn_if_in_memory()
            if len(self._real_files) < self._max_open_files:
                self._real_files.append(_RealFile(self._open()))
            real = min(self._real_files, key=lambda each: each.users)
            real.users += 1
            self._files.add(file := SpillFile(self, real))
            return file

    def create_sparse(self, size: int) -> "SparseFile":
        with self._lock, self._explained():
            self._warn_if_in_memory()
            file = SparseFile(self, _RealFile(self._open()))
            try:
                os.ftruncate(file.descriptor, size)
            except OSError:
                file.close()
                raise
            return file

    def _warn_if_in_memory(self) -> None:
        if not self.peak_bytes and not self._files and system.is_in_memory(self.folder):
            message = f"the spill folder {str(self.folder)!r} is in RAM: choose one on a disk"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for file in list(self._files):
                file.close()

    def _open(self) -> int:
        if self._is_closed:  # Nothing would ever close the new file.
            raise ValueError("the memory manager is closed")
        if (descriptor := filesystem.current.create_unnamed(self.folder, 0o600)) is None:
            path = self.folder / f".spill-{secrets.token_hex(8)}"
            descriptor = filesystem.current.create(path, 0o600)
            path.unlink()
        return descriptor

    def _claim(self, real: _RealFile, size: int) -> int:
        with self._lock:
            if self._quota_bytes is not None and self.used_bytes + size > self._quota_bytes:
                raise DiskSpaceError(
                    f"spill files in {str(self.folder)!r} need more than the "
                    f"{format_size(self._quota_bytes)} of disk allowed"
                )
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            real.used_bytes += size
            real.end += size
            return real.end - size

    def _discard(self, real: _RealFile, offset: int, size: int) -> None:
        """Space that the system cannot free stays counted until the real file closes."""
        if filesystem.current.discard(real.descriptor, offset, size):
            with self._lock:
                real.used_bytes -= size
                self.used_bytes -= size

    def _release(
        self, file: "SpillFile", real: _RealFile, extents: Iterable[tuple[int, int]]
    ) -> None:
        with self._lock:
            self._files.remove(file)
            real.users -= 1
            if real.users:
                for offset, size in _joined(extents):
                    self._discard(real, offset, size)
                return
            self._real_files.remove(real)
            self.used_bytes -= real.used_bytes
        with contextlib.suppress(OSError):  # Its contents no longer matter.
            filesystem.current.close(real.descriptor)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DiskSpaceError, SpillFileError):
            raise
        except OSError as error:
            where = f"the spill folder {str(self.folder)!r}"
            if filesystem.is_full(error):
                raise DiskSpaceError(f"there is no space left in {where}") from error
            raise SpillFileError(f"cannot use {where}: {error.strerror or error}") from error


class _TemporaryFile:
    """Any thread may close it. Its descriptor lasts until the calls under way have ended."""

    def __init__(self, space: SpillSpace, real: _RealFile) -> None:
        self._space, self._real = space, real
        self._holders = 1  # Its owner, and each call under way.
        self.closed = False

    def close(self) -> None:
        with self._space._lock:
            was_closed, self.closed = self.closed, True
        if not was_closed:
            self._let_go()

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        """Or the system could give the descriptor to another file in the middle of a call."""
        with self._space._lock:
            self._check_open()
            self._holders += 1
        try:
            yield
            self._check_open()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        with self._space._lock:
            self._holders -= 1
            is_last = not self._holders
        if is_last:
            self._release()

    def _release(self) -> None:
        raise NotImplementedError

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the spill file is closed")


class SpillFile(_TemporaryFile):
    """An append-only temporary file. One thread may append while others map what is there."""

    def __init__(self, space: SpillSpace, real: _RealFile) -> None:
        super().__init__(space, real)
        # Of each append: where it starts in this file, where in the real one, and its size.
        self._starts, self._offsets, self._sizes = (array.array("q") for _ in range(3))
        self.size = self._discarded = 0

    def append(self, buffers: Sequence[object]) -> None:
        """Write buffers end to end. A failure leaves the file as it was."""
        views = filesystem.as_bytes(buffers)
        with self._held():
            self._append(sum(map(len, views)), [views])

    def fill(self, size: int, pieces: Iterable[bytes]) -> PagedWindow:
        """Append `size` bytes as they come, and map them. They are checked once, as they lie."""
        written, found = xxhash.xxh3_64(), xxhash.xxh3_64()

        def hashed() -> Iterator[list[memoryview]]:
            for piece in pieces:
                written.update(piece)
                yield filesystem.as_bytes([piece])

        with self._held():
            self._append(size, hashed())
            with self._space._explained():
                window = PagedWindow(self._real.descriptor, self._offsets[-1], size)
                for start in range(0, size, HUGE_PAGE_BYTES):
                    found.update(window.data[start : start + HUGE_PAGE_BYTES])
                    window.drop_pages()
                if found.digest() != written.digest():
                    raise OSError(errno.EIO, "a spill file is damaged")
        return window

    def _append(self, size: int, writes: Iterable[list[memoryview]]) -> None:
        if not size:
            return
        offset = at = self._space._claim(self._real, whole_pages(size))
        try:
            for views in writes:
                if (stop := at + sum(map(len, views))) > offset + size:
                    raise ValueError(f"more than the {size} bytes promised were written")
                with self._space._explained():
                    filesystem.write_all(self._real.descriptor, views, at)
                at = stop
        except BaseException:
            self._space._discard(self._real, offset, whole_pages(size))
            raise
        with self._space._lock:
            self._space.written_bytes += size
        self._offsets.append(offset)
        self._sizes.append(size)
        self._starts.append(self.size)
        self.size += size

    def discard_before(self, offset: int) -> None:
        """Give back the disk under the appends that end by `offset`. Windows on them are void."""
        with self._held():
            count = bisect.bisect_right(self._starts, offset) - (offset < self.size)
            with self._space._lock:
                first, self._discarded = self._discarded, max(self._discarded, count)
            for start, size in _joined(self._extents(first, count)):
                self._space._discard(self._real, start, size)

    def map(self, offset: int, size: int, reservation: Reservation | None = None) -> memoryview:
        """A window on bytes that one `append` wrote. They are void once the file is closed.

        With no reservation, the caller has counted its pages already.
        """
        with self._held(), self._space._explained():
            real_offset = self._real_offset(offset, size)
            return map_window(self._real.descriptor, real_offset, size, reservation)

    def will_need(self, offset: int, size: int) -> None:
        """Have the system start to read what `map` will be asked for."""
        with self._held():
            files, start = filesystem.current, self._real_offset(offset, size)
            if not files.is_cached(self._real.descriptor, start + size - 1):
                files.will_need(self._real.descriptor, start, size)

    def _release(self) -> None:
        self._space._release(self, self._real, self._extents(self._discarded, len(self._sizes)))
        del self._starts[:], self._offsets[:], self._sizes[:]

    def _extents(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        return zip(self._offsets[first:stop], self._sizes[first:stop], strict=True)

    def _real_offset(self, offset: int, size: int) -> int:
        index = bisect.bisect_right(self._starts, offset) - 1
        if index < self._discarded or offset + size > self._starts[index] + self._sizes[index]:
            raise ValueError(f"bytes {offset} to {offset + size} were not written together")
        return self._offsets[index] + offset - self._starts[index]


class SparseFile(_TemporaryFile):
    """A temporary file with a descriptor of its own, written anywhere, each part at most once."""

    @property
    def descriptor(self) -> int:
        return self._real.descriptor

    def write(self, offset: int, data: bytes) -> None:
        with self._held(), self._space._explained():
            self._space._claim(self._real, whole_pages(len(data)))
            filesystem.write_all(self.descriptor, filesystem.as_bytes([data]), offset)

    def _release(self) -> None:
        with self._space._lock:
            self._space.used_bytes -= self._real.used_bytes
        with contextlib.suppress(OSError):
            filesystem.current.close(self.descriptor)


def _joined(extents: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The extents in whole pages, with neighbours merged."""
    joined: list[tuple[int, int]] = []
    for offset, size in extents:
        start = joined.pop()[0] if joined and sum(joined[-1]) == offset else offset
        joined.append((start, offset + whole_pages(size) - start))
    return joined


def _default_folder() -> Path:
    """The temporary folder, unless it is in RAM by the system's choice rather than the user's."""
    folder, on_disk = Path(tempfile.gettempdir()), Path("/var/tmp")
    if "TMPDIR" in os.environ or not system.is_in_memory(folder):
        return folder
    return on_disk if os.access(on_disk, os.W_OK) else folder

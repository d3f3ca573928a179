"""A file system that counts its calls, fails on cue, and knows what has been left open."""

import collections
import errno
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from spill_memory import filesystem

_CREATES = "create", "create_folder"
_WRITES = "write output", "write spill"
# For each kind of fault, the calls at which it can strike.
FILE_FAULTS = {
    "no-space": (*_CREATES, *_WRITES, "give_name", "rename"),
    "io-error": (
        *_CREATES,
        *_WRITES,
        "give_name",
        "rename",
        "open",
        "read",
        "size",
        "map",
        "close",
    ),
    "short-writes": _WRITES,
    "too-many-files": (*_CREATES, "open"),
    "flipped-bit": ("write spill",),
    "truncation": ("size",),
    "no-holes": ("discard",),
}
SIGNALS = dict.fromkeys(["SIGINT", "SIGTERM", "SIGKILL"], (*_WRITES, "map", "give_name", "rename"))
_CALLS = FILE_FAULTS | SIGNALS
_ERRORS = {"no-space": errno.ENOSPC, "io-error": errno.EIO, "too-many-files": errno.EMFILE}
_SPILL_FILE_MODE = 0o600


@dataclass(frozen=True)
class Fault:
    kind: str
    at: int
    """How many of its chances it lets pass first."""


class FaultyFileSystem(filesystem.FileSystem):
    def __init__(self, fault: Fault | None = None, bytes_per_second: int | None = None) -> None:
        self._fault, self._bytes_per_second = fault, bytes_per_second
        self._lock = threading.RLock()
        self._spill_files: set[int] = set()
        self._disk_free_at = 0.0
        self.chances: collections.Counter[str] = collections.Counter()
        self.mappings: dict[int, int] = {}  # The descriptor behind each address.
        self._measured: dict[int, int] = {}  # By thread, the file that it is about to map.
        self.has_fired = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        real, filesystem.current = filesystem.current, self
        try:
            yield
        finally:
            filesystem.current = real

    def create_unnamed(self, folder: Path, mode: int) -> int | None:
        self._strike("create")
        return self._noted(super().create_unnamed(folder, mode), mode)

    def create(self, path: Path, mode: int) -> int:
        self._strike("create")
        self._noted(descriptor := super().create(path, mode), mode)
        return descriptor

    def create_folder(self, path: Path) -> int:
        self._strike("create_folder")
        return super().create_folder(path)

    def open(self, path: Path) -> int:
        self._strike("open")
        return super().open(path)

    def read(self, descriptor: int, size: int, offset: int) -> bytes:
        self._strike("read")
        return super().read(descriptor, size, offset)

    def give_name(self, descriptor: int, path: Path) -> None:
        self._strike("give_name")
        super().give_name(descriptor, path)

    def rename(self, source: Path, target: Path) -> None:
        self._strike("rename")
        super().rename(source, target)

    def write(self, descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
        kind = self._strike("write spill" if descriptor in self._spill_files else "write output")
        if kind == "flipped-bit":
            data = bytearray(b"".join(buffers))
            data[(offset * 7 + self.chances[kind] * 7919) % len(data)] ^= 1 << offset % 7
            buffers = [memoryview(data)]
        elif self.has_fired and self._fault and self._fault.kind == "short-writes":
            data = bytearray(b"".join(buffers))
            buffers = [memoryview(data)[: 2 * len(data) // 3 + 1]]
        written = super().write(descriptor, buffers, offset)
        self._take_time(written)
        return written

    def size(self, descriptor: int) -> int:
        # Cutting a file under a live mapping is a SIGBUS in any program, so this waits for a gap.
        with self._lock:
            self._measured.pop(thread := threading.get_ident(), None)
            is_mapped = descriptor in (*self.mappings.values(), *self._measured.values())
            self._measured[thread] = descriptor
            if self._strike("size", but_for="truncation" if is_mapped else None) == "truncation":
                os.ftruncate(descriptor, super().size(descriptor) // 2)
            return super().size(descriptor)

    def map(self, descriptor: int, offset: int, size: int, on_demand: bool) -> int:
        self._strike("map")
        with self._lock:
            self._measured.pop(threading.get_ident(), None)
            self.mappings[address := super().map(descriptor, offset, size, on_demand)] = descriptor
        return address

    def unmap(self, address: int, size: int) -> None:
        with self._lock:
            del self.mappings[address]
            super().unmap(address, size)

    def discard(self, descriptor: int, offset: int, size: int) -> bool:
        self._strike("discard")
        has_holes = not (self.has_fired and self._fault and self._fault.kind == "no-holes")
        return has_holes and super().discard(descriptor, offset, size)

    def close(self, descriptor: int) -> None:
        self._spill_files.discard(descriptor)
        super().close(descriptor)  # As in the system's own, the descriptor is gone either way.
        self._strike("close")

    def _noted(self, descriptor: int | None, mode: int) -> int | None:
        if descriptor is not None and mode == _SPILL_FILE_MODE:
            self._spill_files.add(descriptor)
        return descriptor

    def _strike(self, call: str, but_for: str | None = None) -> str | None:
        """Raises or signals if this is the call to fail. Other faults are left to the caller."""
        kinds = [kind for kind, calls in _CALLS.items() if call in calls and kind != but_for]
        with self._lock:
            self.chances.update(kinds)
            fault = self._fault
            if fault is None or fault.kind not in kinds or self.chances[fault.kind] != fault.at + 1:
                return None
            self.has_fired = True
        if fault.kind in _ERRORS:
            raise OSError(_ERRORS[fault.kind], os.strerror(_ERRORS[fault.kind]))
        if fault.kind in SIGNALS:
            os.kill(os.getpid(), getattr(signal, fault.kind))
        return fault.kind

    def _take_time(self, nbytes: int) -> None:
        if self._bytes_per_second:
            with self._lock:
                now = time.monotonic()
                self._disk_free_at = max(self._disk_free_at, now) + nbytes / self._bytes_per_second
                seconds = self._disk_free_at - now
            time.sleep(seconds)

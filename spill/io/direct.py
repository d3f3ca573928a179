"""Large outputs go straight to the disk, for as long as it keeps up with the job.

Filling the page cache takes more of a core than encoding wide rows does, and it pushes out the
spill files that the job has yet to read.
"""

import collections
import errno
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spill_memory import filesystem

# Small outputs stay in the cache, for whatever reads them next.
_CACHED_START_BYTES = 64 << 20
_ALIGNMENT = 1 << 16
_LEAST_WRITE_BYTES, _MOST_WRITE_BYTES = 1 << 20, 4 << 20
_SPELL_SECONDS, _SATURATED_SHARE = 0.25, 0.9
_REST_PER_SPELL = 20


class Pace:
    """Notices when the job is waiting for the disk, and then leaves the disk alone for a while."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._spell_start: float | None = None
        self._busy_seconds = self._rest_end = 0.0

    @property
    def is_resting(self) -> bool:
        return self._clock() < self._rest_end

    def stop(self) -> None:
        self._rest_end = float("inf")

    def time(self, write: Callable[[], None]) -> None:
        started = self._clock()
        write()
        now = self._clock()
        self._spell_start = started if self._spell_start is None else self._spell_start
        self._busy_seconds += now - started
        if (seconds := now - self._spell_start) >= _SPELL_SECONDS:
            if self._busy_seconds > _SATURATED_SHARE * seconds:
                # In proportion, so that trying costs little however slow the disk is.
                self._rest_end = now + _REST_PER_SPELL * seconds
            self._spell_start, self._busy_seconds = None, 0


class DirectWriter:
    """Holds nothing back: the unaligned ends of each write go through the cache."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._pace = descriptor, Pace()

    def write(self, views: Sequence[memoryview], offset: int) -> None:
        pending, end = collections.deque(views), offset + sum(map(len, views))
        start, stop = offset + -offset % _ALIGNMENT, end - end % _ALIGNMENT
        if offset >= _CACHED_START_BYTES and stop - start >= _LEAST_WRITE_BYTES:
            filesystem.write_all(self._descriptor, _take(pending, start - offset), offset)
            offset = start
            while offset < stop and not self._pace.is_resting:
                size = min(stop - offset, _MOST_WRITE_BYTES)
                self._pace.time(partial(self._write_aligned, _take(pending, size), offset))
                offset += size
        filesystem.write_all(self._descriptor, pending, offset)

    def _write_aligned(self, views: list[memoryview], offset: int) -> None:
        block = [_aligned_copy(views)]
        try:
            with filesystem.current.bypassing_cache(self._descriptor):
                filesystem.write_all(self._descriptor, block, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # How a file system says that it cannot.
                raise
            self._pace.stop()
            filesystem.write_all(self._descriptor, block, offset)


def _take(pending: collections.deque[memoryview], size: int) -> list[memoryview]:
    taken = []
    while size:
        if len(view := pending.popleft()) > size:
            pending.appendleft(view[size:])
        taken.append(view[:size])
        size -= len(taken[-1])
    return taken


def _aligned_copy(views: list[memoryview]) -> memoryview:
    size = sum(map(len, views))
    room = np.empty(size + _ALIGNMENT, np.uint8)
    block = room[-room.ctypes.data % _ALIGNMENT :][:size]
    np.concatenate([np.frombuffer(view, np.uint8) for view in views], out=block)
    return block.data

"""The public face of a budget and its spill space."""

import collections
import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from spill_memory import system
from spill_memory.budget import Budget
from spill_memory.reservation import Admission, Reclaim, Reservation
from spill_memory.slack import Slack
from spill_memory.space import SpillSpace
from spill_memory.timeline import Timeline, check_json_output
from spill_memory.units import Size, parse_size


def default_limit_bytes() -> int:
    """Half of what is free, which leaves the rest to the page cache and to other programs."""
    return system.available_bytes() // 2


@dataclass(frozen=True, kw_only=True)
class MemoryReport:
    limit_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    holders: dict[str, int]
    """Reserved bytes by reservation name, largest first."""
    spilled_bytes: int
    """All that has been written to spill files."""
    disk_bytes: int
    peak_disk_bytes: int


class MemoryManager:
    """One budget for any number of plans, buffers and threads.

    Args:
        limit: The most that its consumers may hold together. By default, half of the free memory.
        spill_dir: Where spill files go. By default, the temporary folder.
        max_disk: The most that spill files may take at once.
        max_open_files: The most descriptors that spill files may take, however many there are.
            By default, a quarter of what the process may have, up to 256.
        wait_seconds: How long a request may wait for memory that another thread is about to free.
    """

    def __init__(
        self,
        limit: Size | None = None,
        *,
        spill_dir: str | os.PathLike[str] | None = None,
        max_disk: Size | None = None,
        max_open_files: int | None = None,
        wait_seconds: float = 60,
    ) -> None:
        limit_bytes = default_limit_bytes() if limit is None else parse_size(limit)
        quota_bytes = None if max_disk is None else parse_size(max_disk)
        # spill's own operators use the private parts; they are not of the public interface.
        self._budget = Budget(limit_bytes, wait_seconds)
        self._space = SpillSpace(spill_dir, quota_bytes, max_open_files)
        self._slack, self._closed = Slack(self._budget), False
        # The least that was resident outside the budget when any job began.
        self._outside_bytes = sys.maxsize

    @property
    def limit_bytes(self) -> int:
        return self._budget.limit_bytes

    def set_limit(self, limit: Size) -> int:
        """Change the limit while consumers run. Returns the bytes by which they are still over it.

        What can spill does so now, on this thread. Plans give back their buffers as they go on, and
        minimums stay granted.
        """
        self._check_open()
        excess_bytes = self._budget.set_limit(parse_size(limit))
        system.release_free_heap()
        return excess_bytes

    def record(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write a timeline of all that happens inside this `with` block to a JSON file."""
        return self._record(path, system.resident_bytes() - self._budget.reserved_bytes)

    @contextlib.contextmanager
    def _record(self, path: str | os.PathLike[str], outside_bytes: int) -> Iterator[None]:
        check_json_output(path, "timeline")
        timeline = Timeline(self._budget, self._space, outside_bytes)
        try:
            with timeline:
                yield
        finally:  # The timeline of a job that failed is the one most wanted.
            with open(path, "w") as file:
                timeline.save(file)

    def reserve(
        self, name: str, *, minimum: Size = 0, reclaim: Reclaim | None = None
    ) -> Reservation:
        """Admit a consumer, or raise MemoryLimitError if its minimum cannot be set aside.

        `reclaim(wanted_bytes)` should spill state and `shrink` the reservation by what it freed. It
        is called on the thread that needs the memory, never while the reservation's guard is held.
        """
        self._check_open()
        reservation = Reservation(self._budget, name, Admission(), reclaim)
        self._budget.admit({reservation: parse_size(minimum)}, name)
        return reservation

    def report(self) -> MemoryReport:
        holders: collections.Counter[str] = collections.Counter()
        for reservation in self._budget.reservations():
            holders[reservation.name] += reservation._charged_bytes
        return MemoryReport(
            limit_bytes=self.limit_bytes,
            reserved_bytes=holders.total(),
            peak_reserved_bytes=self._budget.peak_bytes,
            holders=dict(holders.most_common()),
            spilled_bytes=self._space.written_bytes,
            disk_bytes=self._space.used_bytes,
            peak_disk_bytes=self._space.peak_bytes,
        )

    def close(self) -> None:
        """Close every reservation and delete every spill file."""
        self._closed = True
        for reservation in self._budget.reservations():
            reservation.close()
        self._space.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the memory manager is closed")

"""What one job holds of a manager: reservations admitted together, and spill files."""

import contextlib
import threading
import time
from collections.abc import Iterator

from spill_memory.manager import MemoryManager
from spill_memory.reservation import Admission, Reclaim, Reservation
from spill_memory.space import SparseFile, SpillFile


class Account:
    """Closing it returns everything, so a job that fails need not unwind in order."""

    def __init__(self, manager: MemoryManager, name: str, *, will_end: bool) -> None:
        self.check_open = manager._check_open
        self.check_open()
        self._budget, self._space, self._name = manager._budget, manager._space, name
        self._admission, self._slack = Admission(will_end), manager._slack
        self._requested: dict[Reservation, int] = {}
        self._admitted: list[Reservation] = []
        self._files: list[SpillFile] = []
        self._sparse_files: list[SparseFile] = []
        self._lock = threading.Lock()

    @property
    def obtainable_bytes(self) -> int:
        return self._budget.obtainable_bytes + self._slack.nbytes

    @property
    def free_bytes(self) -> int:
        return max(self._budget.limit_bytes - self._budget.reserved_bytes, 0)

    @property
    def requested_bytes(self) -> int:
        return sum(self._requested.values())

    @property
    def minimum_bytes(self) -> int:
        """Of the reservations that have been admitted, and are still open."""
        return sum(reservation.minimum_bytes for reservation in self._admitted)

    @property
    def file_count(self) -> int:
        return len(self._files)

    @property
    def spilled_bytes(self) -> int:
        return sum(file.size for file in self._files)

    def request(self, name: str, minimum_bytes: int, reclaim: Reclaim | None = None) -> Reservation:
        """A reservation that becomes usable at the next `admit`."""
        reservation = Reservation(self._budget, name, self._admission, reclaim)
        self._requested[reservation] = minimum_bytes
        return reservation

    def revise(self, reservation: Reservation, name: str, minimum_bytes: int) -> None:
        reservation.name, self._requested[reservation] = name, minimum_bytes

    def lower_minimum(self, reservation: Reservation, minimum_bytes: int) -> None:
        self._budget.set_minimum(reservation, min(minimum_bytes, reservation.minimum_bytes))

    def admit(self, slack_bytes: int = 0) -> None:
        """Set aside every minimum requested, or raise MemoryLimitError having set aside none.

        Slack is for the process's allocator, so accounts share it: the most that any has asked for.
        """
        with self._slack.lock:
            self._slack.accounts |= {self} if slack_bytes else set()
            more_bytes = slack_bytes - self._slack.nbytes
        more = self.request("allocator slack", more_bytes) if more_bytes > 0 else None
        largest = max(self._requested, key=self._requested.__getitem__)
        is_to_blame = 2 * self._requested[largest] > sum(self._requested.values())
        self._budget.admit(self._requested, largest.name if is_to_blame else self._name)
        self._admitted += self._requested
        self._requested = {}
        if more is not None:
            self._slack.take_over(more, slack_bytes)

    def grow(self, reservation: Reservation, nbytes: int, purpose: str) -> None:
        """As `Reservation.grow`, with a refusal that names the purpose."""
        reservation._check_usable()
        self._budget.grow(reservation, nbytes, purpose)

    def try_grow(self, reservation: Reservation, nbytes: int) -> bool:
        """As `Reservation.try_grow`, but never raises: the manager may be closed at any moment."""
        return self._budget.try_grow(reservation, nbytes)

    def free_up(self, reservation: Reservation, nbytes: int) -> None:
        """Have larger consumers spill until this much is free, as far as they can at once."""
        self._budget.free_up(reservation, nbytes)

    @contextlib.contextmanager
    def spilling(self, reservation: Reservation, nbytes: int) -> Iterator[None]:
        """Tells the budget's listeners of a spill. They hear of a `reclaim` anyway."""
        started = time.monotonic()
        yield
        if reservation._guarded_by != threading.get_ident():
            self._budget._tell("spill", reservation._label, started, nbytes)

    def create_file(self) -> SpillFile:
        with self._lock:
            self._files.append(self._space.create())
            return self._files[-1]

    def create_sparse_file(self, size: int) -> SparseFile:
        with self._lock:
            self._sparse_files = [file for file in self._sparse_files if not file.closed]
            self._sparse_files.append(self._space.create_sparse(size))
            return self._sparse_files[-1]

    def close(self) -> None:
        for reservation in self._admitted:
            reservation.close()
        self._slack.leave(self)
        for file in self._files:
            file.close()
        for sparse_file in self._sparse_files:
            sparse_file.close()

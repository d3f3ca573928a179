"""What one job holds of a manager: reservations admitted together, and spill files."""

import threading

from spill_memory.manager import MemoryManager
from spill_memory.reservation import Admission, Reclaim, Reservation
from spill_memory.space import SparseFile, SpillFile


class Account:
    """Closing it returns everything, so a job that fails need not unwind in order."""

    def __init__(self, manager: MemoryManager, name: str, *, will_end: bool) -> None:
        self.check_open = manager._check_open
        self.check_open()
        self._budget, self._space, self._name = manager._budget, manager._space, name
        self._admission = Admission(will_end)
        self._requested: dict[Reservation, int] = {}
        self._admitted: list[Reservation] = []
        self._files: list[SpillFile] = []
        self._sparse_files: list[SparseFile] = []
        self._lock = threading.Lock()

    @property
    def obtainable_bytes(self) -> int:
        return self._budget.obtainable_bytes

    @property
    def free_bytes(self) -> int:
        return max(self._budget.limit_bytes - self._budget.reserved_bytes, 0)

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

    def admit(self) -> None:
        """Set aside every minimum requested, or raise MemoryLimitError having set aside none."""
        largest = max(self._requested, key=self._requested.__getitem__)
        is_to_blame = 2 * self._requested[largest] > sum(self._requested.values())
        self._budget.admit(self._requested, largest.name if is_to_blame else self._name)
        self._admitted += self._requested
        self._requested = {}

    def secure(self, reservation: Reservation, wanted_bytes: int, *, reclaim: bool = False) -> int:
        """Raise or lower a minimum to `wanted_bytes`, or as near as memory allows. Returns it."""
        return self._budget.secure(reservation, wanted_bytes, reclaim=reclaim)

    def require(self, reservation: Reservation, needed_bytes: int, purpose: str) -> None:
        """Raise a minimum to `needed_bytes`, spilling and waiting as `grow` does."""
        self._budget.require(reservation, needed_bytes, purpose)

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
        for file in self._files:
            file.close()
        for sparse_file in self._sparse_files:
            sparse_file.close()

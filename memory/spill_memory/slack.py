"""The part of a budget that is left for freed memory. A process has one heap, so jobs share it."""

import threading

from spill_memory.budget import Budget
from spill_memory.reservation import Admission, Reservation


class Slack:
    def __init__(self, budget: Budget) -> None:
        self._budget, self.lock = budget, threading.RLock()
        self._reservation: Reservation | None = None
        self.accounts: set[object] = set()

    @property
    def nbytes(self) -> int:
        return own.minimum_bytes if (own := self._reservation) else 0

    def take_over(self, granted: Reservation, nbytes: int) -> None:
        """Grow towards `nbytes` by what an account has been granted for it."""
        with self.lock, self._budget._lock:
            nbytes = max(min(nbytes, self.nbytes + granted.minimum_bytes), self.nbytes)
            self._budget.remove(granted)
            if self._reservation is None:
                self._reservation = Reservation(self._budget, granted.name, Admission(), None)
                self._budget.admit({self._reservation: 0}, granted.name)
            self._budget.set_minimum(self._reservation, nbytes)

    def leave(self, account: object) -> None:
        with self.lock:
            self.accounts.discard(account)
            if not self.accounts and self._reservation is not None:
                self._reservation.close()
                self._reservation = None

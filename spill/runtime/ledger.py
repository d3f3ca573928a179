"""What a job's tasks hold, and whether they may have more."""

import threading
from dataclasses import dataclass

from spill.runtime.policy import Policy
from spill_memory import MemoryLimitError, Reservation
from spill_memory.account import Account


@dataclass(eq=False)
class Tab:
    """Of one stream of tasks."""

    is_filling: bool
    """Whether its tasks put their rows in a store, rather than hand them on."""
    feeds_tasks: bool
    """Whether its results become the tasks of another stream, which then needs room too."""
    is_busy: bool = False
    used_bytes: int = 0
    largest_task_bytes: int = 0
    wanted_bytes: int = 0
    """Enough for every thread."""


class Ledger:
    """The scheduler's lock guards it, but for `insist`."""

    def __init__(self, account: Account, memory: Reservation, policy: Policy) -> None:
        self._account, self._memory, self.policy = account, memory, policy
        self._borrowed_bytes, self._lending = 0, threading.RLock()
        self._forgone_bytes = 0
        """Of the tasks' minimum, which others have been given."""
        self.tabs: list[Tab] = []
        self.largest_room_bytes = 0
        """Where one task has needed more than it said, the next may too."""
        self.sized_bytes_at_refusal = 0
        """What tasks held then, but for large rows: under a higher limit they would hold more."""

    @property
    def lacking_bytes(self) -> int:
        """What stores should leave free."""
        tabs = list(self.tabs)
        most_bytes = self.policy.filling_bytes(sum(tab.largest_task_bytes for tab in tabs))
        return max(min(sum(tab.wanted_bytes for tab in tabs), most_bytes) - self._charged_bytes, 0)

    def room_bytes(self, is_regrouped: bool = False) -> int:
        """What one stream may plan with."""
        busy, room_bytes = self._busy_tabs_and_room()
        # A stream that feeds another is not yet busy while its first task is being sized.
        is_shared = is_regrouped or any(tab.feeds_tasks for tab in self.tabs)
        streams = max(len(busy), 1 + is_shared)
        # A task that feeds it may need more than an equal part.
        feeding_bytes = sum(tab.largest_task_bytes for tab in busy if tab.feeds_tasks)
        return min(room_bytes // streams, max(room_bytes - feeding_bytes * is_regrouped, 0))

    def try_charge(self, tab: Tab, nbytes: int) -> bool:
        """For work that only makes the job faster."""
        fits = tab.used_bytes + nbytes <= self._share_of(tab) and self.try_take(nbytes)
        tab.used_bytes += nbytes * fits
        return fits

    def _share_of(self, tab: Tab) -> int:
        """Each stream may run as many tasks as any other. Only the rest is for working ahead."""
        busy, room_bytes = self._busy_tabs_and_room()
        if len(busy) < 2:
            return self.room_bytes()
        round_bytes = sum(each.largest_task_bytes for each in busy) + 1
        tasks = min(room_bytes / round_bytes, self.policy.threads)
        return int(tasks * tab.largest_task_bytes + (room_bytes - tasks * round_bytes) / len(busy))

    def _busy_tabs_and_room(self) -> tuple[list[Tab], int]:
        busy = [tab for tab in self.tabs if tab.is_busy]
        room_bytes = self._charged_bytes + self._account.free_bytes
        if any(tab.is_filling for tab in self.tabs):
            task_bytes = sum(tab.largest_task_bytes for tab in busy)
            room_bytes = min(room_bytes, self.policy.filling_bytes(task_bytes))
        return busy, max(room_bytes - self.largest_room_bytes, 0)

    def try_take(self, nbytes: int) -> bool:
        return self._account.try_grow(self._memory, nbytes)

    def insist(
        self, nbytes: int, purpose: str, reservation: Reservation | None, loan_bytes: int = 0
    ) -> None:
        """For what the job cannot do without, by default for a task. Stores spill for it.

        Failing that, up to `loan_bytes` of what tasks hold go uncounted, until they free as much.
        """
        try:
            self._account.grow(reservation or self._memory, nbytes, purpose)
            return
        except MemoryLimitError as error:
            loan_bytes -= max(self._borrowed_bytes, self._forgone_bytes * (reservation is not None))
            if not 0 < (missing_bytes := error.missing_bytes) <= loan_bytes:
                held_bytes = self._memory.held_bytes
                self.sized_bytes_at_refusal = max(held_bytes - self.largest_room_bytes, 0)
                raise
        if reservation is None:
            self.insist(max(nbytes - missing_bytes, 0), purpose, None)
            with self._lending:
                self._borrowed_bytes += min(missing_bytes, nbytes)
        else:
            self._lend(missing_bytes)
            self.insist(nbytes, purpose, reservation)

    def _lend(self, nbytes: int) -> None:
        """Within the tasks' minimum, holding less would free nothing, so that falls too."""
        with self._lending:
            memory, left_bytes = self._memory, max(self._charged_bytes - nbytes, 0)
            memory.shrink(lent_bytes := max(memory.held_bytes - left_bytes, 0))
            self._borrowed_bytes += lent_bytes
            self._forgone_bytes += max(memory.minimum_bytes - left_bytes, 0)
            self._account.lower_minimum(memory, left_bytes)

    def release(self, tab: Tab, nbytes: int) -> None:
        tab.used_bytes -= nbytes
        with self._lending:
            repaid_bytes = min(nbytes, self._borrowed_bytes)
            self._borrowed_bytes -= repaid_bytes
            self._memory.shrink(nbytes - repaid_bytes)

    def claim_fair_share(self) -> None:
        """Or a store that filled the budget first would keep the job on one thread."""
        wanted_bytes = sum(tab.wanted_bytes for tab in list(self.tabs))
        fair_bytes = min(wanted_bytes, self.policy.fair_task_bytes)
        self._account.free_up(self._memory, fair_bytes - self._charged_bytes)

    @property
    def _charged_bytes(self) -> int:
        return max(self._memory.held_bytes, self._memory.minimum_bytes)

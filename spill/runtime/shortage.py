"""What a job does when memory that it cannot do without is not free.

Stores spill first. Then the tasks that ran ahead are run to their ends, with their results parked
on disk. What is still missing may be borrowed, if it is only missing because there are threads.
"""

import threading
from collections.abc import Callable, Iterable

from spill.runtime.ledger import Ledger
from spill.runtime.parking import Parked
from spill.runtime.streams import Attempt
from spill.runtime.tasks import Task, result_bytes
from spill_memory import MemoryLimitError, Reservation, SpillFile, format_size

_RECHECK_SECONDS = 0.1


class Shortage:
    def __init__(
        self,
        ledger: Ledger,
        changed: threading.Condition,
        attempts: Callable[[], Iterable[Attempt]],
        step: Callable[[Attempt], object],
        new_file: Callable[[], SpillFile],
    ) -> None:
        """`changed` has the scheduler's lock, and `step` runs a claimed task to its next result."""
        self._ledger, self._changed, self._attempts = ledger, changed, attempts
        self._step, self._new_file = step, new_file
        self._asking = threading.Lock()
        self.waiters = 0
        """While there are any, nothing is granted that only adds speed."""
        self.most_missing_bytes = 0
        """Of several tasks that are refused, the one that ends the job may lack the least."""

    def insist(
        self, caller: Attempt, nbytes: int, purpose: str, reservation: Reservation | None = None
    ) -> None:
        """Ask until it is granted, or no other task could free any by going on."""
        with self._changed:
            caller.lacks_memory = True
            self.waiters += 1
        try:
            while not self._ask(caller, nbytes, purpose, reservation):
                self._clear_the_way()
        finally:
            with self._changed:
                caller.lacks_memory = False
                self.waiters -= 1

    def _ask(
        self, caller: Attempt, nbytes: int, purpose: str, reservation: Reservation | None
    ) -> bool:
        with self._asking:
            with self._changed:
                is_hopeful = bool(self._holders()) and not caller.stream.is_closed
                others = (each for each in self._attempts() if each is not caller)
                waiting_bytes = sum(each.charged_bytes for each in others if each.lacks_memory)
            loan_bytes = 0 if is_hopeful else self._ledger.policy.loan_bytes(waiting_bytes)
            try:
                self._ledger.insist(nbytes, purpose, reservation, loan_bytes)
            except MemoryLimitError as error:
                if is_hopeful:
                    return False
                self.most_missing_bytes = max(self.most_missing_bytes, error.missing_bytes)
                raise self._naming_the_other_step(error, caller) from None
            caller.lacks_memory = False  # Before the next to ask looks for holders.
            return True

    def _naming_the_other_step(self, error: MemoryLimitError, caller: Attempt) -> MemoryLimitError:
        """A task that feeds the caller may be what is large, and the budget knows only "tasks"."""
        with self._changed:
            for each in self._attempts():
                is_named = each.stream is not caller.stream and each.task.purpose != Task.purpose
                if is_named and each.charged_bytes >= error.missing_bytes:
                    takes = f"{each.task.purpose} takes {format_size(each.charged_bytes)}"
                    return MemoryLimitError(
                        f"{error}, as {takes}", missing_bytes=error.missing_bytes
                    )
        return error

    def _holders(self) -> list[Attempt]:
        """The tasks that will free memory if they are run on, or have their results parked."""
        with self._changed:
            return [
                each
                for each in self._attempts()
                if self._ledger.policy.threads > 1 and not each.stream.is_closed
                if any(nbytes for _, nbytes in each.ready)
                or (each.is_granted and not (each.is_done or each.lacks_memory))
            ]

    def _clear_the_way(self) -> None:
        """Put waiting results on disk, and take a step of a task that was set aside."""
        with self._changed:  # This is rare enough for the others to wait.
            holders = self._holders()
            has_parked = sum(map(self._park, holders))
            idle = (each for each in holders if each.thread is None and not each.is_done)
            if (attempt := next(idle, None)) is None:
                self._changed.wait(0 if has_parked else _RECHECK_SECONDS)
                return
            attempt.thread, attempt.is_set_aside = threading.get_ident(), False
        self._step(attempt)

    def _park(self, attempt: Attempt) -> bool:
        waiting = [p for p, (each, _) in enumerate(attempt.ready) if not isinstance(each, Parked)]
        for place in waiting:
            result, nbytes = attempt.ready[place]
            attempt.ready[place] = Parked(result, result_bytes(result), self._new_file), 0
            self._ledger.release(attempt.stream, nbytes)
        return bool(waiting)

"""Which limit to advise a job that is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spill.runtime.policy import START_UP_SLACK_BYTES, Policy, with_margin
from spill_memory import MemoryLimitError, format_size

_LEAST_USEFUL_BUDGET_BYTES = 1_000_000


@dataclass(frozen=True)
class Limit:
    """The limit that the user set."""

    nbytes: int
    outside_bytes: int = 0
    """The part of it that the interpreter and libraries take."""
    start_up_bytes: int = 0
    """What the process took before the job, if that counts."""

    @property
    def budget_bytes(self) -> int:
        if self.nbytes < self.start_up_bytes:  # The process has been over it already.
            return 0
        return max(self.nbytes - self.outside_bytes, 0)

    def with_room_for(self, missing_bytes: int) -> int:
        """A higher limit, rounded up to two digits."""
        enough_bytes = max(
            self.outside_bytes + with_margin(self.budget_bytes + missing_bytes),
            self.start_up_bytes + START_UP_SLACK_BYTES * bool(self.start_up_bytes),
        )
        unit_bytes: int = 10 ** max(len(str(enough_bytes)) - 2, 0)
        return -(-enough_bytes // unit_bytes) * unit_bytes


class _Passes(NamedTuple):
    working_bytes: int
    spared_bytes: int


class Advisor:
    """Advice must cover the steps that a job has not reached, so it learns what they will need."""

    def __init__(self, limit: Limit, policy: Policy) -> None:
        self._limit, self._policy = limit, policy
        self._foreseen: list[Callable[[], int]] = [lambda: self._handover_bytes]
        self.largest_row_bytes = self._handover_bytes = 0
        self._hardest_bytes = self._beside_bytes = 0
        self._passes = _Passes(0, 0)

    def foresee(self, nbytes: Callable[[], int]) -> None:
        """What will be needed beyond the minimums, as far as is known."""
        self._foreseen.append(nbytes)

    def foresee_passes(self, working_bytes: int, spared_bytes: int) -> None:
        """A read in several passes takes more of a higher limit, up to what one pass would."""
        self._passes = max(self._passes, _Passes(working_bytes, spared_bytes))

    def foresee_hardest(self, nbytes: int, next_hardest_bytes: int, feeding_bytes: int) -> None:
        """A task that is harder than usual. Some of its bytes may be for the one that feeds it."""
        beside_bytes = self._policy.beside_hardest_bytes(next_hardest_bytes)
        self._hardest_bytes, self._beside_bytes = nbytes, max(beside_bytes - feeding_bytes, 0)

    def foresee_handover(self, row_bytes: int, kept_bytes: int) -> None:
        """A large row passes through the driver, while its maker keeps this much of its room."""
        nbytes = kept_bytes + row_bytes + self._policy.row_room_bytes(row_bytes)
        self._handover_bytes = max(self._handover_bytes, nbytes)

    def refusal(
        self, error: MemoryLimitError, minimum_bytes: int, stores: int, tasks_bytes: int
    ) -> MemoryLimitError:
        """The job's minimums, and the `tasks_bytes` that were sized to it, grow with the limit."""
        limit, policy = self._limit, self._policy
        lacking_bytes = minimum_bytes + self._beside_bytes - policy.share_bytes
        foreseen_bytes = sum(nbytes() for nbytes in self._foreseen)
        for_passes = 0
        if 0 < self._hardest_bytes <= self._passes.working_bytes:
            for_passes = min(
                policy.limit_that_adds(lacking_bytes, stores, self._hardest_bytes),
                policy.limit_that_adds(lacking_bytes + self._passes.spared_bytes, stores),
            )
        else:
            tasks_bytes = max(tasks_bytes - policy.constant_bytes(self._hardest_bytes), 0)
        missing_bytes = max(
            policy.limit_that_adds(error.missing_bytes, stores, tasks_bytes),
            policy.limit_that_adds(lacking_bytes + foreseen_bytes, stores),
            for_passes,
        )
        return MemoryLimitError(
            f"the memory limit of {format_size(limit.nbytes)} is too small: {self._reason(error)}. "
            f"A limit of {format_size(limit.with_room_for(missing_bytes))} would do for this",
            missing_bytes=missing_bytes,
        )

    def _reason(self, error: MemoryLimitError) -> str:
        reason = str(error)
        if self._limit.budget_bytes < min(_LEAST_USEFUL_BUDGET_BYTES, self._limit.nbytes):
            reason = "the interpreter and libraries leave too little"
        if self._policy.is_huge(self.largest_row_bytes):  # It may be what holds the memory.
            reason += f". The largest row so far takes {format_size(self.largest_row_bytes)}"
        return reason

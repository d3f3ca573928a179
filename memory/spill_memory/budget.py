"""The arithmetic of a budget, and the protocol by which one consumer makes another spill.

A requester picks a victim under the lock, lets the lock go, tries the victim's guard, and runs the
victim's `reclaim` on its own thread. It waits only for a thread that is not itself waiting here,
and never past a deadline, so no cycle of requests can hang.
"""

import collections
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from spill_memory.errors import MemoryLimitError
from spill_memory.reservation import Admission, Reservation
from spill_memory.units import format_size

logger = logging.getLogger("spill.memory")

_RECHECK_SECONDS = 0.05


class Event(NamedTuple):
    """Told to listeners as it ends."""

    kind: str  # "spill", "wait", "refusal" or "limit".
    consumer: str
    started: float
    nbytes: int


class Budget:
    def __init__(self, limit_bytes: int, wait_seconds: float) -> None:
        self.limit_bytes, self._wait_seconds = limit_bytes, wait_seconds
        self.reserved_bytes = self.peak_bytes = 0
        # Re-entrant, because the garbage collector may release a window at any moment.
        self._lock = threading.Condition(threading.RLock())
        self._reservations: list[Reservation] = []
        self._waiting: dict[int, Admission] = {}
        self.listeners: list[Callable[[Event], None]] = []

    def reservations(self) -> list[Reservation]:
        with self._lock:
            return list(self._reservations)

    def snapshot(self) -> tuple[int, dict[str, int]]:
        """The limit, and the bytes of each consumer that has any, at one moment."""
        consumers: collections.Counter[str] = collections.Counter()
        with self._lock:
            for each in list(self._reservations):
                consumers[each._label] += each._charged_bytes
            return self.limit_bytes, dict(+consumers)

    def set_limit(self, limit_bytes: int) -> int:
        """Spill down to a lower limit, as far as that goes. Returns the bytes still over it."""
        with self._lock:
            self.limit_bytes = limit_bytes
            self._lock.notify_all()
        self._tell("limit", "", time.monotonic(), limit_bytes)
        requester = Reservation(self, "the limit", Admission(), None)
        spent: set[Reservation] = set()
        deadline = time.monotonic() + self._wait_seconds
        while True:
            with self._lock:
                excess_bytes = max(self.reserved_bytes - self.limit_bytes, 0)
                others = {threading.get_ident(), *self._waiting}
                spent |= {each for each in self._reservations if each._guarded_by in others}
                is_hopeful = self._candidates(requester, spent) and time.monotonic() < deadline
                if not (excess_bytes and is_hopeful):
                    return excess_bytes
                if (victim := self._pick_victim(requester, spent)) is None:
                    self._wait(requester._admission)
                    continue
            if self._reclaim(victim, excess_bytes, requester._admission) is not None:
                spent.add(victim)

    @property
    def obtainable_bytes(self) -> int:
        """What would be free if everything that can spill did."""
        with self._lock:
            spillable = sum(_surplus(each) for each in self._reservations if each._reclaim)
            return self.limit_bytes - self.reserved_bytes + spillable

    def admit(self, minimums: Mapping[Reservation, int], description: str) -> None:
        """Set all these minimums aside, or none."""

        def commit() -> None:
            for reservation, minimum_bytes in minimums.items():
                self._reservations.append(reservation)
                self._set(reservation, 0, minimum_bytes)

        total_bytes = sum(minimums.values())
        self._acquire(next(iter(minimums)), description, total_bytes, lambda: total_bytes, commit)

    def grow(self, reservation: Reservation, nbytes: int, purpose: str | None = None) -> None:
        def cost() -> int:
            return max(reservation._held_bytes + nbytes - reservation._charged_bytes, 0)

        def commit() -> None:
            self._set(reservation, reservation._held_bytes + nbytes, reservation._minimum_bytes)

        self._acquire(reservation, purpose or reservation.name, nbytes, cost, commit)

    def try_grow(self, reservation: Reservation, nbytes: int) -> bool:
        with self._lock:
            held_bytes = reservation._held_bytes + nbytes
            most_bytes = reservation._charged_bytes + self._unclaimed_bytes()
            if fits := held_bytes <= most_bytes and not reservation._closed:
                self._set(reservation, held_bytes, reservation._minimum_bytes)
            return fits

    def shrink(self, reservation: Reservation, nbytes: int) -> None:
        with self._lock:
            if reservation._closed:
                return
            if nbytes > reservation._held_bytes:
                raise ValueError(f"{reservation!r} cannot give back {nbytes} bytes")
            reservation._freed_bytes += nbytes
            self._set(reservation, reservation._held_bytes - nbytes, reservation._minimum_bytes)

    def free_up(self, requester: Reservation, nbytes: int) -> None:
        """Have those that hold more than the requester spill, until this is free. Never waits."""
        spent = {requester}
        while True:
            with self._lock:
                missing_bytes = nbytes - self._unclaimed_bytes()
                victim = self._pick_victim(requester, spent) if missing_bytes > 0 else None
                if victim is None or victim._held_bytes <= requester._held_bytes:
                    return
            self._reclaim(victim, missing_bytes, requester._admission)
            spent.add(victim)

    def set_minimum(self, reservation: Reservation, minimum_bytes: int) -> None:
        """To lower it, or to take over what another has just given up."""
        with self._lock:
            self._set(reservation, reservation._held_bytes, minimum_bytes)

    def remove(self, reservation: Reservation) -> None:
        with self._lock:
            if not reservation._closed:
                self._set(reservation, 0, 0)
                reservation._closed = True
                self._reservations.remove(reservation)

    def wake_waiters(self) -> None:
        if self._waiting:
            with self._lock:
                self._lock.notify_all()

    def _set(self, reservation: Reservation, held_bytes: int, minimum_bytes: int) -> None:
        if reservation._closed:
            raise ValueError(f"the reservation {reservation.name!r} is closed")
        self.reserved_bytes += max(held_bytes, minimum_bytes) - reservation._charged_bytes
        reservation._held_bytes, reservation._minimum_bytes = held_bytes, minimum_bytes
        self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)
        self.wake_waiters()

    def _unclaimed_bytes(self) -> int:
        """Free memory for optional uses, which must not overtake a request that is waiting."""
        return 0 if self._waiting else max(self.limit_bytes - self.reserved_bytes, 0)

    def _acquire(
        self,
        requester: Reservation,
        description: str,
        nbytes: int,
        cost: Callable[[], int],
        commit: Callable[[], None],
    ) -> None:
        spent: set[Reservation] = set()
        waiting_since = None
        while True:
            with self._lock:
                missing_bytes = self.reserved_bytes + cost() - self.limit_bytes
                if missing_bytes <= 0 or cost() == 0:
                    commit()
                    if waiting_since is not None:
                        self._tell("wait", requester._label, waiting_since, nbytes)
                    return
                is_possible = nbytes <= max(self.limit_bytes, requester._minimum_bytes)
                victim = self._pick_victim(requester, spent) if is_possible else None
                if victim is None:
                    waiting_since = waiting_since or time.monotonic()
                    is_hopeful = is_possible and self._may_come_free(
                        requester, spent, missing_bytes
                    )
                    if not is_hopeful or time.monotonic() >= waiting_since + self._wait_seconds:
                        self._tell("refusal", requester._label, waiting_since, nbytes)
                        raise self._refusal(description, nbytes, missing_bytes)
                    self._wait(requester._admission)
                    continue
            if self._reclaim(victim, missing_bytes, requester._admission) == 0:
                spent.add(victim)

    def _reclaim(self, victim: Reservation, wanted_bytes: int, requester: Admission) -> int | None:
        """Without the lock. Returns the bytes that the victim freed, or None if it was busy."""
        started = time.monotonic()
        if freed_bytes := victim._try_reclaim(wanted_bytes, requester):
            self._tell("spill", victim._label, started, freed_bytes)
        return freed_bytes

    def _tell(self, kind: str, consumer: str, started: float, nbytes: int) -> None:
        logger.debug("%s: %r, %s", kind, consumer, format_size(nbytes))
        for listener in list(self.listeners):
            listener(Event(kind, consumer, started, nbytes))

    def _candidates(self, requester: Reservation, spent: set[Reservation]) -> list[Reservation]:
        """Spilling within a minimum frees nothing, except for the consumer whose minimum it is."""
        return [
            each
            for each in self._reservations
            if each._reclaim and each not in spent
            if (each._held_bytes if each is requester else _surplus(each)) > 0
        ]

    def _pick_victim(self, requester: Reservation, spent: set[Reservation]) -> Reservation | None:
        idle = [each for each in self._candidates(requester, spent) if each._guarded_by is None]
        return max(idle, key=_surplus, default=None)

    def _may_come_free(self, requester: Reservation, spent: set[Reservation], nbytes: int) -> bool:
        stalled_threads = {threading.get_ident(), requester._admission.thread, *self._waiting}
        stalled_groups = {requester._admission, *self._waiting.values()}
        candidates = self._candidates(requester, spent)
        idle_threads = {threading.get_ident(), *self._waiting}
        # However far the others are over the limit, its own spill leaves it room in its minimum.
        if requester in candidates and requester._guarded_by not in idle_threads:
            return True
        coming_bytes = 0
        for each in self._reservations:
            admission = each._admission
            if (
                admission.will_end
                and admission not in stalled_groups
                and admission.thread not in stalled_threads
            ):
                coming_bytes += each._charged_bytes
            elif each in candidates and each._guarded_by not in idle_threads:
                coming_bytes += each._held_bytes
        return coming_bytes >= nbytes

    def _wait(self, admission: Admission) -> None:
        self._waiting[threading.get_ident()] = admission
        try:
            self._lock.wait(_RECHECK_SECONDS)
        finally:
            del self._waiting[threading.get_ident()]

    def _refusal(self, description: str, nbytes: int, missing_bytes: int) -> MemoryLimitError:
        free = format_size(max(nbytes - missing_bytes, 0))
        message = (
            f"{description} needs {format_size(nbytes)}, "
            f"but only {free} of the {format_size(self.limit_bytes)} budget is free"
        )
        largest = sorted(self._reservations, key=lambda each: -each._charged_bytes)[:3]
        if holders := [
            f"{r.name} {format_size(r._charged_bytes)}" for r in largest if r._charged_bytes
        ]:
            message += f" (largest holders: {', '.join(holders)})"
        return MemoryLimitError(message, missing_bytes=missing_bytes)


def _surplus(reservation: Reservation) -> int:
    return reservation._charged_bytes - reservation._minimum_bytes

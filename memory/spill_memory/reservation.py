"""One consumer's share of a budget."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeAlias

from spill_memory.units import Size, parse_size

if TYPE_CHECKING:
    from spill_memory.budget import Budget

Reclaim: TypeAlias = Callable[[int], object]


@dataclass(eq=False)
class Admission:
    """Reservations that were admitted together, for one piece of work."""

    # A plan gives its memory back when it ends, so another thread may wait for that.
    will_end: bool = False
    thread: int = field(default_factory=threading.get_ident)
    # A timeline tells jobs apart by the names of their threads.
    owner: str = field(default_factory=lambda: threading.current_thread().name)


class Reservation:
    """Memory that one consumer holds. Grow it before allocating, and shrink it after freeing.

    Make one with `MemoryManager.reserve`. Every method is safe to call from any thread.
    """

    def __init__(
        self, budget: "Budget", name: str, admission: Admission, reclaim: Reclaim | None
    ) -> None:
        self.name = name
        self._budget, self._admission, self._reclaim = budget, admission, reclaim
        self._held_bytes = self._minimum_bytes = self._freed_bytes = 0
        self._closed = False
        self._guard = threading.RLock()
        self._guarded_by: int | None = None
        self._failure: BaseException | None = None

    @property
    def held_bytes(self) -> int:
        return self._held_bytes

    @property
    def minimum_bytes(self) -> int:
        """Set aside for this consumer even while it holds less, so growth to here never fails."""
        return self._minimum_bytes

    def grow(self, nbytes: Size) -> None:
        """Hold more, making the largest consumers spill if need be, this one included.

        Raises MemoryLimitError, with the reservation unchanged, if that is not enough.
        """
        self._check_usable()
        self._budget.grow(self, parse_size(nbytes))

    def try_grow(self, nbytes: Size) -> bool:
        """Hold more only if that much is free now. Nothing spills, and nothing waits."""
        self._check_usable()
        return self._budget.try_grow(self, parse_size(nbytes))

    def shrink(self, nbytes: Size) -> None:
        self._budget.shrink(self, parse_size(nbytes))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Keep `reclaim` from running while the state that it spills is read or changed.

        Never hold this across a `yield`, or while asking another operator for input.
        """
        with self._guard:
            self._check_usable()
            with self._marked_as_guarded():
                yield

    def close(self) -> None:
        """Give everything back, after any `reclaim` that another thread is running."""
        with self._guard:
            self._reclaim = None
            self._budget.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Reservation {self.name!r}: {self._held_bytes} bytes>"

    @property
    def _charged_bytes(self) -> int:
        return max(self._held_bytes, self._minimum_bytes)

    @property
    def _label(self) -> str:
        owner = self._admission.owner
        return self.name if owner in ("MainThread", self.name) else f"{owner}: {self.name}"

    @contextlib.contextmanager
    def _marked_as_guarded(self) -> Iterator[None]:
        outer, self._guarded_by = self._guarded_by, threading.get_ident()
        try:
            yield
        finally:
            self._guarded_by = outer
            self._budget.wake_waiters()

    def _try_reclaim(self, wanted_bytes: int, requester: Admission) -> int | None:
        """Run `reclaim` on this thread. Returns the bytes freed, or None if the guard is taken."""
        if not self._guard.acquire(blocking=False):
            return None
        freed_before = self._freed_bytes
        try:
            if self._reclaim is not None:
                with self._marked_as_guarded():
                    self._reclaim(wanted_bytes)
        except BaseException as error:
            # The state may be half spilled. That is its owner's failure, not a stranger's.
            self._failure, self._reclaim = error, None
            if requester is self._admission or not isinstance(error, Exception):
                raise
        finally:
            self._guard.release()
        return self._freed_bytes - freed_before

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._closed:
            raise ValueError(f"the reservation {self.name!r} is closed")

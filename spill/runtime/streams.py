"""The tasks that have been drawn, and how far each has come. The scheduler's lock guards them."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spill.runtime.ledger import Tab
from spill.runtime.tasks import Task


@dataclass(eq=False)
class Stream(Tab):
    """The tasks of one step, whose results the driver takes in order."""

    attempts: collections.deque["Attempt"] = field(default_factory=collections.deque)
    delivered: object = None
    """The result that the driver is working on."""
    delivered_bytes: int = 0
    is_closed: bool = False

    def wants_another(self, threads: int) -> bool:
        if not (attempts := self.attempts):
            return True
        waiting = [each for each in attempts if not each.is_granted]
        is_ahead = bool(waiting) or len(attempts) > threads
        return not (
            threads == 1
            or attempts[-1].task.is_barrier
            or len(attempts) > 2 * threads
            or len(waiting) >= threads
            or any(each.task.input_bytes for each in waiting)
            or (is_ahead and (attempts[0].ready or attempts[0].failure))
        )

    def tidy(self) -> None:
        """Take out the tasks that have nothing more to give."""
        for each in [*self.attempts]:
            is_spent = each.is_done and not each.ready and each.failure is None
            if is_spent and (each is self.attempts[0] or not each.task.is_barrier):
                self.attempts.remove(each)
        self.is_busy = bool(self.attempts)


@dataclass(eq=False)
class Attempt:
    task: Task[Any]
    stream: Stream
    results: Iterator[Any] | None = None
    ready: collections.deque[tuple[Any, int]] = field(default_factory=collections.deque)
    """Results, each with what has been charged for it."""
    charged_bytes: int = 0
    room_bytes: int = 0
    room_purpose: str = ""
    thread: int | None = None
    is_granted: bool = False
    is_done: bool = False
    is_set_aside: bool = False
    """Until its latest result has been used, which lies in the task's own memory."""
    lacks_memory: bool = False
    failure: BaseException | None = None

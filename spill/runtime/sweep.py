"""The last reading of some runs, from front to back, which frees the disk behind it.

A job then needs little more disk than its data takes once, and the system does not spend its time
writing back spilled rows that nobody will read again.
"""

import collections
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from spill.runtime.runs import Run
from spill.runtime.tasks import Task

T = TypeVar("T")


@dataclass
class _Step:
    starts: Sequence[tuple[Run, int]]
    is_done: bool = False


class Sweep:
    def __init__(self) -> None:
        self._steps: collections.deque[_Step] = collections.deque()
        self._lock = threading.Lock()

    def by(self, task: Task[T], starts: Sequence[tuple[Run, int]]) -> Task[T]:
        """For each task in turn. Neither it nor a later one reads a run before its start."""
        self._steps.append(step := _Step(starts))

        def swept(results: Iterator[T]) -> Iterator[T]:
            yield from results
            step.is_done = True
            for passed in iter(self._next_passed, None):
                for run, slab in passed.starts:
                    run.discard_before(slab)

        return task.through(swept)

    def _next_passed(self) -> _Step | None:
        with self._lock:
            return self._steps.popleft() if self._steps and self._steps[0].is_done else None

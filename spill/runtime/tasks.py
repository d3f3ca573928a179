"""The unit of work: what any thread can do, once its memory is granted."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

import pyarrow as pa

from spill.batches.sizing import held_bytes

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Task(Generic[T]):
    results: Iterable[T]
    """Iterating does the work. It must not have begun, nor draw on other tasks."""
    working_bytes: int = 0
    """The most that it holds at once, with the latest result."""
    nbytes: int = 0
    """An estimate, of all its results."""
    rows: int = 0
    """Of its results. Exact if its operator `counts_rows`."""
    purpose: str = "a task"
    """What its memory is for, in case there is not enough."""
    room_bytes: int = 0
    """The part of its memory that is for a large row, and that later stages may use for it too."""
    input_bytes: int = 0
    """What it holds before it starts, and has been charged for already."""
    is_barrier: bool = False
    """Whether the next task may be drawn only once this and all before it have ended."""

    def through(
        self, stage: Callable[[Iterator[T]], Iterable[U]], working_bytes: int = 0
    ) -> "Task[U]":
        """With a further stage on the same thread, which takes this much more memory."""

        def results() -> Iterator[U]:
            yield from stage(iter(self.results))

        working_bytes += self.working_bytes
        return replace(cast(Task[Any], self), results=results(), working_bytes=working_bytes)

    def then(self, step: Callable[[T], Iterable[U]], working_bytes: int = 0) -> "Task[U]":
        """The same, for a step that takes one result at a time."""
        return self.through(
            lambda own: itertools.chain.from_iterable(map(step, own)), working_bytes
        )


BARRIER: Task[Any] = Task((), is_barrier=True)


def doing(work: Callable[[], object], working_bytes: int = 0) -> Task[None]:
    """A task that has no results."""

    def results() -> Iterator[None]:
        work()
        yield None

    return Task(results(), working_bytes)


def drained(items: list[T]) -> Iterator[T]:
    """Lets go of each item as it is taken."""
    items.reverse()
    while items:
        yield items.pop()


def abandon(items: Iterable[object] | None) -> None:
    """Have it clean up now, rather than whenever it is collected."""
    if isinstance(items, Generator):
        items.close()


def result_bytes(result: Any) -> int:
    """The memory held by a batch, or by anything made of one that states its `nbytes`."""
    return held_bytes(result) if isinstance(result, pa.RecordBatch) else int(result.nbytes)

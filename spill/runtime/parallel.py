"""Runs independent parts of a job on threads, and hands on their results in order."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class Part(Generic[T]):
    """Work that has not started. Iterating `results` does it, in `working_bytes` of memory."""

    results: Iterable[T]
    working_bytes: int


@dataclass
class _Lane(Generic[T]):
    part: Part[T]
    ready: collections.deque[tuple[T, int]] = field(default_factory=collections.deque)
    is_done: bool = False
    failure: BaseException | None = None


class Pipeline(Generic[T]):
    """Running parts and waiting results together stay within `memory_bytes`.

    The oldest part always runs, so the owner must make sure that any one part fits. Parts are drawn
    on the consumer's thread, and their source may set `memory_bytes` and `workers` as it goes.
    """

    def __init__(
        self, workers: int, queued_parts: int, size_of: Callable[[T], int], stop: Callable[[], None]
    ) -> None:
        """After a failure or an interrupt, `stop` is called to cut the running parts short."""
        self.memory_bytes, self._stop = 0, stop
        self.workers, self._queued_parts, self._size_of = workers, queued_parts, size_of
        self._changed = threading.Condition()
        self._lanes: collections.deque[_Lane[T]] = collections.deque()
        self._unstarted: collections.deque[_Lane[T]] = collections.deque()
        self._threads: list[threading.Thread] = []
        self.used_bytes = 0
        self._is_closed = False

    def run(self, parts: Iterator[Part[T]]) -> Iterator[T]:
        try:
            while True:
                if len(self._lanes) < self.workers + self._queued_parts and not self._can_hand_on():
                    if self._queue(next(parts, None)):
                        continue
                    if not self._lanes:
                        return
                yield from self._take()
        except GeneratorExit:
            raise
        except BaseException:
            self._stop()
            raise
        finally:
            self.close()

    def close(self) -> None:
        """Returns once every thread has left its part."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._lanes.clear()
        self._unstarted.clear()

    def _can_hand_on(self) -> bool:
        """Results come before new parts, unless that would leave a worker with nothing queued."""
        return bool(self._lanes and self._lanes[0].ready and self._unstarted)

    def _queue(self, part: Part[T] | None) -> bool:
        if part is None:
            return False
        with self._changed:
            self._lanes.append(lane := _Lane(part))
            self._unstarted.append(lane)
            self._changed.notify_all()
        if len(self._threads) < self.workers:
            # A daemon, so that a reader left open does not keep the interpreter from exiting.
            thread = threading.Thread(target=self._work, name="spill-worker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return True

    def _take(self) -> list[T]:
        """The oldest part's next result, or none if that part has just ended."""
        with self._changed:
            lane = self._lanes[0]
            self._changed.wait_for(lambda: lane.ready or lane.is_done)
            self._changed.notify_all()
            if lane.ready:
                result, size = lane.ready.popleft()
                self.used_bytes -= size
                return [result]
            self._lanes.popleft()
        if lane.failure is not None:
            raise lane.failure
        return []

    def _work(self) -> None:
        while lane := self._claim():
            try:
                self._produce(lane)
            except BaseException as failure:
                lane.failure = failure
            with self._changed:
                self.used_bytes -= lane.part.working_bytes
                lane.part.results, lane.is_done = (), True
                self._changed.notify_all()

    def _claim(self) -> _Lane[T] | None:
        def can_start() -> bool:
            if self._is_closed or not self._unstarted:
                return self._is_closed
            lane = self._unstarted[0]
            return lane is self._lanes[0] or self._fits(lane.part.working_bytes)

        with self._changed:
            self._changed.wait_for(can_start)
            if self._is_closed:
                return None
            self.used_bytes += self._unstarted[0].part.working_bytes
            return self._unstarted.popleft()

    def _produce(self, lane: _Lane[T]) -> None:
        def can_add() -> bool:
            return (
                self._is_closed or self._fits(size) or (lane is self._lanes[0] and not lane.ready)
            )

        for result in lane.part.results:
            size = self._size_of(result)
            with self._changed:
                self._changed.wait_for(can_add)
                if self._is_closed:
                    return
                lane.ready.append((result, size))
                self.used_bytes += size
                self._changed.notify_all()
            del result

    def _fits(self, nbytes: int) -> bool:
        return self.used_bytes + nbytes <= self.memory_bytes

"""A job's threads, and the streams of tasks that they work on.

The thread that runs the plan, the driver, draws tasks from operators and takes their results in
order. Drawing a task may run other streams to their end, as a sort does with its input.

The first task of each stream always runs, and stores spill for it if they must. A later one starts
only if its memory is free. A task runs a step, up to its next result, at a time; if there is no
room for that result to wait in, the task is set aside and its thread takes another. So no thread
ever waits for a task that has none.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from spill.runtime.ledger import Ledger, Tab
from spill.runtime.parking import Parked
from spill.runtime.tasks import Task, abandon, result_bytes
from spill_memory import MemoryLimitError, SpillFile

T = TypeVar("T")
_END = object()
_PROGRESS_SECONDS = 0.1


@dataclass(eq=False)
class _Stream(Tab):
    attempts: collections.deque["_Attempt"] = field(default_factory=collections.deque)
    delivered: object = None
    """The result that the driver is working on."""
    delivered_bytes: int = 0
    is_closed: bool = False


@dataclass(eq=False)
class _Attempt:
    """A task that has been drawn."""

    task: Task[Any]
    stream: _Stream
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


class Scheduler:
    def __init__(
        self,
        threads: int,
        ledger: Ledger,
        new_file: Callable[[], SpillFile],
        between_steps: Callable[[], None],
        report: Callable[[], None] | None,
    ) -> None:
        """`report` is called often, on the driver."""
        self._thread_count, self._ledger, self._new_file = threads, ledger, new_file
        self._between_steps, self._report = between_steps, report
        lock = threading.RLock()
        self._work_changed, self._changed = threading.Condition(lock), threading.Condition(lock)
        self._streams: list[_Stream] = []
        self._threads: list[threading.Thread] = []
        self._current = threading.local()
        self._drivers_own = _Attempt(Task(()), _Stream(False, False))
        self._insisting = threading.Lock()
        self._short_of_memory = 0
        self._workers_failure: BaseException | None = None
        self.is_closed = False

    @property
    def running_tasks(self) -> int:
        with self._changed:
            return sum(attempt.thread is not None for attempt in self._attempts())

    @property
    def keeps_room_while_feeding(self) -> bool:
        """Whether the calling task holds its memory while a later one works on its result."""
        return self._thread_count == 1 and self._calling.stream.feeds_tasks

    @property
    def hands_rows_over(self) -> bool:
        """Whether the caller is a task that feeds the driver, or is fed by it."""
        return self._calling.stream.feeds_tasks or self._calling.task.input_bytes > 0

    def run(
        self, tasks: Iterable[Task[T]], *, is_filling: bool = False, feeds_tasks: bool = False
    ) -> Generator[T, None, None]:
        """The results of each task in turn, but for None. Closing this cancels the tasks."""
        stream, undrawn = _Stream(is_filling, feeds_tasks), iter(tasks)
        with self._changed:
            self._streams.append(stream)
            self._ledger.tabs.append(stream)
        try:
            has_more = True
            while has_more or stream.attempts:
                if self._workers_failure:
                    raise self._workers_failure
                if has_more and self._should_draw(stream):
                    has_more = self._draw(stream, undrawn)
                else:
                    yield from self._deliver(stream, has_more)
                if self._report:
                    self._report()
        except KeyboardInterrupt:
            self.is_closed = True  # Cuts long steps short.
            raise
        finally:
            self._cancel(stream)
            abandon(undrawn)

    def make_room(self, nbytes: int, purpose: str) -> bool:
        """The calling task may hold this much more than it said. Returns whether that is new."""
        attempt = self._calling
        if (more_bytes := nbytes - attempt.room_bytes) > 0:
            if attempt is not self._drivers_own:
                self._ledger.largest_room_bytes = max(self._ledger.largest_room_bytes, nbytes)
            with self._changed:  # While it waits, another task may have a use for this.
                idle_bytes = min(self._ledger.policy.idle_bytes, attempt.charged_bytes // 2)
                idle_bytes *= attempt is not self._drivers_own
                attempt.charged_bytes -= idle_bytes
                self._ledger.release(attempt.stream, idle_bytes)
            self._insist(attempt, more_bytes + idle_bytes, purpose)
            attempt.room_bytes, attempt.room_purpose = nbytes, purpose
        return more_bytes > 0

    @contextlib.contextmanager
    def brief_room(self) -> Iterator[None]:
        """On the driver, which has no task to end: room that it makes in here is freed after."""
        own = self._drivers_own
        kept_bytes, own.room_bytes = own.room_bytes, 0
        try:
            yield
        finally:
            self.release(own.room_bytes)
            own.room_bytes = kept_bytes

    def hold(self, result: object, purpose: str) -> int:
        """On the driver: for a task that is still to be drawn. Returns its `input_bytes`."""
        nbytes = unpaid_bytes = result_bytes(result)
        with self._changed:  # One that comes straight from a task has been charged for.
            for stream in (each for each in self._streams if each.delivered is result):
                paid_bytes = min(stream.delivered_bytes, unpaid_bytes)
                stream.delivered_bytes -= paid_bytes
                stream.used_bytes -= paid_bytes
                self._drivers_own.charged_bytes += paid_bytes
                unpaid_bytes -= paid_bytes
        self._insist(self._drivers_own, unpaid_bytes, purpose)
        return nbytes

    def release(self, nbytes: int) -> None:
        """What was held for no task after all."""
        with self._changed:
            self._drivers_own.charged_bytes -= nbytes
            self._ledger.release(self._drivers_own.stream, nbytes)

    def close(self) -> None:
        """Returns once every thread has left its task."""
        with self._changed:
            self.is_closed = True
            self._work_changed.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        for stream in list(self._streams):
            self._cancel(stream)

    @property
    def _calling(self) -> _Attempt:
        return getattr(self._current, "attempt", None) or self._drivers_own

    def _attempts(self) -> Iterator[_Attempt]:
        return (attempt for stream in self._streams for attempt in stream.attempts)

    def _should_draw(self, stream: _Stream) -> bool:
        with self._changed:
            if not (attempts := stream.attempts):
                return True
            waiting = [each for each in attempts if not each.is_granted]
            is_ahead = bool(waiting) or len(attempts) > self._thread_count
            return not (
                self._thread_count == 1
                or attempts[-1].task.is_barrier
                or len(attempts) > 2 * self._thread_count
                or len(waiting) >= self._thread_count
                or any(each.task.input_bytes for each in waiting)
                or (is_ahead and (attempts[0].ready or attempts[0].failure))
            )

    def _draw(self, stream: _Stream, tasks: Iterator[Task[Any]]) -> bool:
        """Returns whether there may be more."""
        try:
            if (task := next(tasks, None)) is None:
                return False
            attempt = _Attempt(
                task, stream, charged_bytes=task.input_bytes, room_bytes=task.room_bytes
            )
        except Exception as failure:  # It waits its turn, as a limit may be reached before it.
            attempt = _Attempt(task := Task(()), stream, is_done=True, failure=failure)
        with self._changed:
            self._drivers_own.charged_bytes -= task.input_bytes
            stream.used_bytes += task.input_bytes
            stream.largest_task_bytes = max(stream.largest_task_bytes, task.working_bytes)
            waiting_bytes = 0 if stream.is_filling else (self._thread_count - 1) * task.nbytes
            wanted_bytes = self._thread_count * task.working_bytes + waiting_bytes
            stream.wanted_bytes = max(stream.wanted_bytes, wanted_bytes)
        if self._thread_count > 1 and stream.attempts:
            self._ledger.claim_fair_share()
        with self._changed:
            stream.attempts.append(attempt)
            stream.is_busy = True
            self._work_changed.notify()
            is_short_of_threads = len(self._threads) < sum(1 for _ in self._attempts())
        if is_short_of_threads and len(self._threads) < self._thread_count > 1:
            # A daemon, so that a reader left open does not keep the interpreter from exiting.
            thread = threading.Thread(target=self._work, name="spill-worker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return attempt.failure is None

    def _deliver(self, stream: _Stream, has_more: bool) -> Iterator[Any]:
        """The first task's next result, if it has one after a short wait."""
        if self._thread_count == 1 and (own := self._claim([stream])):
            self._step(own)
        with self._changed:
            if not stream.attempts:
                return
            if not (first := stream.attempts[0]).ready:
                if first.failure is not None:
                    raise first.failure
                if self._thread_count > 1 and not (has_more and self._should_draw(stream)):
                    self._changed.wait(_PROGRESS_SECONDS)
                return
            result, stream.delivered_bytes = first.ready.popleft()
            is_latest = not first.ready
        try:
            if isinstance(result, Parked):
                self._insist(fetching := _Attempt(Task(()), stream), result.nbytes, "a result")
                stream.delivered_bytes += fetching.charged_bytes
                result = result.fetch()
            stream.delivered = result
            yield result
        finally:
            result = stream.delivered = None
            with self._changed:
                self._ledger.release(stream, stream.delivered_bytes)
                first.is_set_aside &= not (is_latest and not first.ready)
                self._tidy(first)
                self._work_changed.notify()

    def _work(self) -> None:
        try:
            self._take_tasks()
        except BaseException as failure:  # Between tasks, so none can report it.
            with self._changed:
                self._workers_failure = failure
                for attempt in self._attempts():
                    if attempt.thread == threading.get_ident():
                        attempt.thread = None
                self._changed.notify_all()

    def _take_tasks(self) -> None:
        while True:
            with self._changed:
                while not self.is_closed and not (attempt := self._claim(self._streams)):
                    self._work_changed.wait()
                if self.is_closed:
                    return
                self._work_changed.notify()
            assert attempt
            while self._step(attempt, may_go_on=True):
                pass
            attempt = None

    def _claim(self, streams: list[_Stream]) -> _Attempt | None:
        """A task that can take a step, of the stream nearest to the output that has one."""
        with self._changed:
            for stream in streams:
                for place, attempt in enumerate(() if stream.is_closed else stream.attempts):
                    if attempt.failure is not None:
                        break
                    if attempt.thread or attempt.is_done or not self._may_go_on(attempt):
                        continue
                    if place and not attempt.is_granted:
                        nbytes = attempt.task.working_bytes
                        if self._short_of_memory or not stream.attempts[place - 1].is_granted:
                            break
                        if not self._ledger.try_charge(stream, nbytes):
                            break
                        self._grant(attempt, nbytes)
                    attempt.thread = threading.get_ident()
                    return attempt
        return None

    def _may_go_on(self, attempt: _Attempt) -> bool:
        """Charges for the result that it was set aside with, if there is room by now."""
        is_waiting = attempt.is_set_aside and attempt.ready and self._thread_count > 1
        if is_waiting and not self._short_of_memory:
            result = attempt.ready[-1][0]
            nbytes = 0 if isinstance(result, Parked) else result_bytes(result)
            if self._ledger.try_charge(attempt.stream, nbytes):
                attempt.ready[-1], attempt.is_set_aside = (result, nbytes), False
        return not attempt.is_set_aside

    def _grant(self, attempt: _Attempt, nbytes: int) -> None:
        attempt.charged_bytes += nbytes
        attempt.is_granted = True
        self._changed.notify_all()
        self._work_changed.notify()

    def _step(self, attempt: _Attempt, may_go_on: bool = False) -> bool:
        """Of a claimed task. Returns whether this thread keeps it for the next."""
        task, stream, result = attempt.task, attempt.stream, _END
        outer, self._current.attempt = getattr(self._current, "attempt", None), attempt
        try:
            self._between_steps()
            if not attempt.is_granted:
                self._insist(attempt, task.working_bytes, task.purpose)
                with self._changed:
                    self._grant(attempt, 0)
            attempt.results = attempt.results or iter(task.results)
            result = next(attempt.results, _END)
        except BaseException as failure:
            attempt.failure = failure
        self._current.attempt = outer
        with self._changed:
            if result is _END:
                self._end(attempt)
            elif result is not None:
                attempt.ready.append((result, 0))
                attempt.is_set_aside = True
            is_over = attempt.is_done or stream.is_closed
            goes_on = may_go_on and not is_over and self._may_go_on(attempt)
            attempt.thread = attempt.thread if goes_on else None
            if result is not None or not goes_on or self._report:
                self._changed.notify_all()
        if isinstance(attempt.failure, KeyboardInterrupt | SystemExit) and not may_go_on:
            raise attempt.failure
        return goes_on

    def _end(self, attempt: _Attempt) -> None:
        self._ledger.release(attempt.stream, attempt.charged_bytes)
        attempt.task = Task((), is_barrier=attempt.task.is_barrier)
        attempt.charged_bytes, attempt.results, attempt.is_done = 0, None, True
        self._tidy(attempt)

    def _tidy(self, attempt: _Attempt) -> None:
        """Take the tasks that have nothing more to give out of their stream."""
        attempts = attempt.stream.attempts
        for each in [*attempts]:
            is_spent = each.is_done and not each.ready and each.failure is None
            if is_spent and (each is attempts[0] or not each.task.is_barrier):
                attempts.remove(each)
        attempt.stream.is_busy = bool(attempts)

    def _cancel(self, stream: _Stream) -> None:
        with self._changed:
            stream.is_closed = True
            others = {thread.ident for thread in self._threads} - {threading.get_ident()}
            while any(attempt.thread in others for attempt in stream.attempts):
                self._changed.wait(_PROGRESS_SECONDS)
            attempts, stream.attempts = stream.attempts, collections.deque()
            if stream in self._streams:
                self._streams.remove(stream)
                self._ledger.tabs.remove(stream)
        for attempt in attempts:
            if attempt.thread is None:
                abandon(attempt.results)
            with self._changed:
                self._ledger.release(stream, sum(nbytes for _, nbytes in attempt.ready))
                attempt.ready.clear()
                self._end(attempt)
                self._work_changed.notify()

    def _insist(self, attempt: _Attempt, nbytes: int, purpose: str) -> None:
        if not self._ledger.try_take(nbytes):
            if (own := self._drivers_own).room_bytes > nbytes and own.room_purpose != purpose:
                purpose = f"{purpose}, beside {own.room_purpose},"  # That is the greater cause.
            try:
                self.persist(functools.partial(self._ledger.insist, nbytes, purpose))
            except MemoryLimitError as error:
                if not 0 < error.missing_bytes <= self._borrowable_bytes():
                    raise
                self._ledger.insist(nbytes := max(nbytes - error.missing_bytes, 0), purpose)
        with self._changed:
            attempt.charged_bytes += nbytes
            attempt.stream.used_bytes += nbytes

    def _borrowable_bytes(self) -> int:
        """Tasks that all wait for memory hold what a single thread would have had free.

        They use little of it meanwhile, so the slack can stand in for it. It also stands in for
        the longer index of the shorter runs that several threads write.
        """
        with self._changed:
            waiting_bytes = sum(a.charged_bytes for a in self._attempts() if a.lacks_memory)
        policy = self._ledger.policy
        return min(
            waiting_bytes + policy.index_bytes * (self._thread_count > 1), policy.slack_bytes
        )

    def persist(self, request: Callable[[], None]) -> None:
        """Ask for memory until it is granted, or no other task could free any by going on."""
        attempt = self._calling
        with self._changed:
            attempt.lacks_memory = True
            self._short_of_memory += 1
        try:
            while True:
                with self._insisting:
                    is_hopeful = bool(self._holders())
                    try:
                        request()
                        attempt.lacks_memory = False
                        return
                    except MemoryLimitError:
                        if not is_hopeful or attempt.stream.is_closed or self.is_closed:
                            raise
                self._clear_the_way()
        finally:
            with self._changed:
                self._short_of_memory -= 1
                attempt.lacks_memory = False
                self._work_changed.notify()

    def _holders(self) -> list[_Attempt]:
        """The tasks that will free memory if they are run on, or have their results parked."""
        with self._changed:
            return [
                each
                for each in self._attempts()
                if self._thread_count > 1 and not each.stream.is_closed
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
                self._changed.wait(0 if has_parked else _PROGRESS_SECONDS)
                return
            attempt.thread, attempt.is_set_aside = threading.get_ident(), False
        self._step(attempt)

    def _park(self, attempt: _Attempt) -> bool:
        waiting = [p for p, (each, _) in enumerate(attempt.ready) if not isinstance(each, Parked)]
        for place in waiting:
            result, nbytes = attempt.ready[place]
            attempt.ready[place] = Parked(result, result_bytes(result), self._new_file), 0
            self._ledger.release(attempt.stream, nbytes)
        return bool(waiting)

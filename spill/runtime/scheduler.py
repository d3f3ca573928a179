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
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from spill.runtime.ledger import Ledger
from spill.runtime.parking import Parked
from spill.runtime.shortage import Shortage
from spill.runtime.streams import Attempt, Stream
from spill.runtime.tasks import Task, abandon, result_bytes
from spill_memory import Reservation, SpillFile

T = TypeVar("T")
_END = object()
_PROGRESS_SECONDS = 0.1


class Scheduler:
    def __init__(
        self,
        ledger: Ledger,
        new_file: Callable[[], SpillFile],
        between_steps: Callable[[], None],
        report: Callable[[], None] | None,
    ) -> None:
        """`report` is called often, on the driver."""
        self._thread_count, self._ledger = ledger.policy.threads, ledger
        self._between_steps, self._report = between_steps, report
        lock = threading.RLock()
        self._work_changed, self._changed = threading.Condition(lock), threading.Condition(lock)
        self._streams: list[Stream] = []
        self._threads: list[threading.Thread] = []
        # By thread. Collecting a `threading.local` can deadlock a profiled Python 3.11.
        self._current: dict[int, Attempt | None] = {}
        self._drivers_own = Attempt(Task(()), Stream(False, False))
        self._shortage = Shortage(ledger, self._changed, self._attempts, self._step, new_file)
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
        """Whether the caller is the driver, or a task that feeds it or is fed by it."""
        calling = self._calling
        return not self.is_in_a_task or calling.stream.feeds_tasks or calling.task.input_bytes > 0

    @property
    def most_missing_bytes(self) -> int:
        return self._shortage.most_missing_bytes

    @property
    def is_in_a_task(self) -> bool:
        return self._calling is not self._drivers_own

    def run(
        self, tasks: Iterable[Task[T]], *, is_filling: bool = False, feeds_tasks: bool = False
    ) -> Generator[T, None, None]:
        """The results of each task in turn, but for None. Closing this cancels the tasks."""
        stream, undrawn = Stream(is_filling, feeds_tasks), iter(tasks)
        with self._changed:
            self._streams.append(stream)
            self._ledger.tabs.append(stream)
        try:
            has_more = True
            while has_more or stream.attempts:
                if self._workers_failure:
                    raise self._workers_failure
                with self._changed:
                    should_draw = has_more and stream.wants_another(self._thread_count)
                if should_draw:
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

    def return_room(self, kept_bytes: int) -> None:
        """The calling task has no more use for the room that it made, beyond this much."""
        attempt = self._calling
        if (spare_bytes := attempt.room_bytes - kept_bytes) > 0:
            with self._changed:
                attempt.room_bytes = kept_bytes
                attempt.charged_bytes -= spare_bytes
                self._ledger.release(attempt.stream, spare_bytes)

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

    def insist(self, nbytes: int, purpose: str, reservation: Reservation | None = None) -> None:
        """For memory that is not free. Tasks that only add speed make way for it."""
        try:
            self._shortage.insist(self._calling, nbytes, purpose, reservation)
        finally:
            with self._changed:
                self._work_changed.notify()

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
    def _calling(self) -> Attempt:
        return self._current.get(threading.get_ident()) or self._drivers_own

    def _attempts(self) -> Iterator[Attempt]:
        return (attempt for stream in self._streams for attempt in stream.attempts)

    def _draw(self, stream: Stream, tasks: Iterator[Task[Any]]) -> bool:
        """Returns whether there may be more."""
        try:
            if (task := next(tasks, None)) is None:
                return False
            attempt = Attempt(
                task, stream, charged_bytes=task.input_bytes, room_bytes=task.room_bytes
            )
        except Exception as failure:  # It waits its turn, as a limit may be reached before it.
            attempt = Attempt(task := Task(()), stream, is_done=True, failure=failure)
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

    def _deliver(self, stream: Stream, has_more: bool) -> Iterator[Any]:
        """The first task's next result, if it has one after a short wait."""
        if self._thread_count == 1 and (own := self._claim([stream])):
            self._step(own)
        with self._changed:
            if not stream.attempts:
                return
            if not (first := stream.attempts[0]).ready:
                if first.failure is not None:
                    raise first.failure
                threads = self._thread_count
                if threads > 1 and not (has_more and stream.wants_another(threads)):
                    self._changed.wait(_PROGRESS_SECONDS)
                return
            result, stream.delivered_bytes = first.ready.popleft()
            is_latest = not first.ready
        try:
            if isinstance(result, Parked):
                self._insist(fetching := Attempt(Task(()), stream), result.nbytes, "a result")
                stream.delivered_bytes += fetching.charged_bytes
                result = result.fetch()
            stream.delivered = result
            yield result
        finally:
            result = stream.delivered = None
            with self._changed:
                self._ledger.release(stream, stream.delivered_bytes)
                first.is_set_aside &= not (is_latest and not first.ready)
                stream.tidy()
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

    def _claim(self, streams: list[Stream]) -> Attempt | None:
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
                        if self._shortage.waiters or not stream.attempts[place - 1].is_granted:
                            break
                        if not self._ledger.try_charge(stream, nbytes):
                            break
                        self._grant(attempt, nbytes)
                    attempt.thread = threading.get_ident()
                    return attempt
        return None

    def _may_go_on(self, attempt: Attempt) -> bool:
        """Charges for the result that it was set aside with, if there is room by now."""
        is_waiting = attempt.is_set_aside and attempt.ready and self._thread_count > 1
        if is_waiting and not self._shortage.waiters:
            result = attempt.ready[-1][0]
            nbytes = 0 if isinstance(result, Parked) else result_bytes(result)
            if self._ledger.try_charge(attempt.stream, nbytes):
                attempt.ready[-1], attempt.is_set_aside = (result, nbytes), False
        return not attempt.is_set_aside

    def _grant(self, attempt: Attempt, nbytes: int) -> None:
        attempt.charged_bytes += nbytes
        attempt.is_granted = True
        self._changed.notify_all()
        self._work_changed.notify()

    def _step(self, attempt: Attempt, may_go_on: bool = False) -> bool:
        """Of a claimed task. Returns whether this thread keeps it for the next."""
        task, stream, result, thread = attempt.task, attempt.stream, _END, threading.get_ident()
        outer, self._current[thread] = self._current.get(thread), attempt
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
        self._current[thread] = outer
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

    def _end(self, attempt: Attempt) -> None:
        self._ledger.release(attempt.stream, attempt.charged_bytes)
        attempt.task = Task((), is_barrier=attempt.task.is_barrier)
        attempt.charged_bytes, attempt.results, attempt.is_done = 0, None, True
        attempt.stream.tidy()

    def _cancel(self, stream: Stream) -> None:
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

    def _insist(self, attempt: Attempt, nbytes: int, purpose: str) -> None:
        if not self._ledger.try_take(nbytes):
            if (own := self._drivers_own).room_bytes > nbytes and own.room_purpose != purpose:
                purpose = f"{purpose}, beside {own.room_purpose},"  # That is the greater cause.
            self.insist(nbytes, purpose)
        with self._changed:
            attempt.charged_bytes += nbytes
            attempt.stream.used_bytes += nbytes

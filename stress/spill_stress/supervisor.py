"""Runs tasks in worker processes, so that a crash or a hang is a finding rather than the end."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from spill_stress.trial import Verdict


class Task(NamedTuple):
    replay: str
    """The command that runs just this."""
    work: Callable[[], "Verdict"]
    seconds: float
    """After which it counts as hung."""


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=False)
        self._process.start()
        theirs.close()

    def verdict(self) -> "Verdict | None":
        """None if the process has died."""
        try:
            verdict: Verdict = self.connection.recv()
        except (EOFError, OSError):
            return None
        return verdict

    def stop(self) -> int | None:
        self.connection.close()
        self._process.join(1)
        self._process.kill()
        self._process.join()
        return self._process.exitcode


def supervise(tasks: Iterable[Task], workers: int) -> Iterator[tuple[Task, "Verdict"]]:
    from spill_stress.trial import Verdict

    pending = iter(tasks)
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, Task]] = {}
    try:
        while True:
            while len(busy) < workers and (task := next(pending, None)):
                worker = idle.pop() if idle else _Worker()
                worker.connection.send(task)
                busy[worker.connection] = worker, task
            if not busy:
                return
            for connection in multiprocessing.connection.wait(list(busy)):
                worker, task = busy.pop(connection)
                verdict = worker.verdict()
                if verdict is None:
                    code = worker.stop()
                    ending = "hung" if code == 1 else f"crashed with exit code {code}"
                    verdict = Verdict(problems=[f"it {ending}; its stacks are above"])
                elif verdict.problems:  # Whatever it leaked would be blamed on the next task.
                    worker.stop()
                else:
                    idle.append(worker)
                yield task, verdict
    finally:
        for worker in (*idle, *(each for each, _ in busy.values())):
            worker.stop()


def _serve(connection: Any) -> None:
    from spill_stress.trial import Verdict

    signal.signal(signal.SIGINT, lambda *_: None)  # To ignore it would make its children do so.
    faulthandler.enable()
    gc.freeze()  # Every attempt ends with a collection, which need not visit the libraries.
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(task.seconds, exit=True)
        try:
            verdict = task.work()
        except Exception:
            verdict = Verdict(problems=[f"checking it raised: {traceback.format_exc(limit=-8)}"])
        faulthandler.cancel_dump_traceback_later()
        connection.send(verdict)
        gc.collect()
        gc.freeze()

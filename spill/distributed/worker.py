"""One plan's presence on a Dask worker: a budget that its tasks share, and their outputs.

Blocks are not task results, which Dask would hold in memory and track one by one. They stay in
spill files, and other workers ask for a little at a time through Dask's own connections.
"""

import asyncio
import collections
import pickle
import secrets
import sys
import threading
from collections.abc import Sequence
from typing import Any

import distributed
from distributed.core import Status
from distributed.protocol import to_serialize

from spill.distributed.budget import REPLIES_AT_ONCE, WorkerBudget
from spill.distributed.tasks import Finished, Host, Work
from spill.errors import ClusterError
from spill.execution.exchange.blocks import MapOutput, Reply
from spill.execution.exchange.stages import Send
from spill.execution.operator import Assignment
from spill.runtime.options import RunOptions


class LostBlocksError(ClusterError):
    """A worker that held blocks cannot be reached. Mapping them again may help."""

    address: str | None = None


class Presence(distributed.WorkerPlugin):  # type: ignore[misc]
    """Dask gives a copy to each worker, those that join later too."""

    def __init__(self, options: RunOptions) -> None:
        self.name, self._options = f"spill-{secrets.token_hex(8)}", options

    def setup(self, worker: Any) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._budget: WorkerBudget | None = None
        self._outputs: dict[str, MapOutput] = {}
        self._outputs_of_key: dict[object, list[str]] = collections.defaultdict(list)
        self._replying = asyncio.Semaphore(REPLIES_AT_ONCE)
        self._has_ended = False
        worker.handlers[self.name] = self._serve
        _stop_unsafe_profiler(worker)

    def teardown(self, worker: Any) -> None:
        self._has_ended = True
        worker.handlers.pop(self.name, None)
        if self._budget is not None:
            # On a thread, since closing waits for any task that is spilling.
            threading.Thread(target=self._budget.manager.close, name="spill-teardown").start()

    def transition(self, key: object, start: str, finish: str, **details: object) -> None:
        """An output lives as long as its task's result, so a client that dies leaves none."""
        if finish in ("released", "forgotten", "error"):
            for name in self._outputs_of_key.pop(key, ()):
                self._outputs.pop(name).close()

    def run(self, work: bytes, stage: int, task: int, results: bytes) -> Finished:
        worker = self._worker
        with self._lock:
            if self._budget is None:
                self._work: Work = pickle.loads(work)
                limits = worker.state.nthreads, worker.memory_manager.memory_limit
                self._budget = WorkerBudget(self._options, *limits, worker.local_directory)
        budget, key = self._budget, worker.get_current_task()

        def new_output(stage: Send) -> tuple[str, MapOutput]:
            name = secrets.token_hex(8)
            self._outputs[name] = budget.new_output(stage)
            self._outputs_of_key[key].append(name)
            return name, self._outputs[name]

        own = Assignment(task, pickle.loads(results), self._fetch)
        try:
            with budget.turn() as options:
                host = Host(worker.address, options, new_output)
                value, stats = self._work.run(stage, own, host)
        except Exception:
            if self._has_ended:  # The job was stopped, or else this worker is leaving it.
                raise _lost(worker.address, "has left the job") from None
            raise
        return Finished(value, budget.as_the_workers(stats))

    def _fetch(
        self, address: str, name: str, task: int, chunk: int, streams: Sequence[int]
    ) -> Reply:
        if address == self._worker.address:
            return self._read(name, task, chunk, streams)

        async def ask() -> Any:
            handler = getattr(self._worker.rpc(address), self.name)
            return await handler(output=name, task=task, chunk=chunk, streams=streams)

        try:
            answer = asyncio.run_coroutine_threadsafe(
                ask(), self._worker.loop.asyncio_loop
            ).result()
        except (OSError, asyncio.CancelledError, ValueError) as error:
            raise _lost(address, f"does not answer: {error}") from None
        if "error" in answer:
            raise pickle.loads(answer["error"])
        return Reply(answer["data"], answer["blocks"], answer["next_chunk"])

    def _read(self, name: str, task: int, chunk: int, streams: Sequence[int]) -> Reply:
        if (output := self._outputs.get(name)) is None or self._budget is None:
            raise _lost(self._worker.address, "no longer has its blocks")
        return output.read(task, chunk, streams, self._budget.serving)

    async def _serve(
        self, comm: Any, output: str, task: int, chunk: int, streams: list[int]
    ) -> Any:
        """It sends its own reply, so as to know when that has left memory."""
        async with self._replying:
            try:
                reply = await asyncio.to_thread(self._read, output, task, chunk, streams)
                answer = {**reply._asdict(), "data": to_serialize(reply.data)}
            except Exception as error:
                is_gone = self._has_ended or output not in self._outputs
                cause = (
                    _lost(self._worker.address, "has let go of its blocks") if is_gone else error
                )
                answer = {"error": pickle.dumps(cause)}
            await comm.write(answer)
        return Status.dont_reply


def run_task(presence: str, work: bytes, stage: int, task: int, results: bytes) -> Finished:
    worker = distributed.get_worker()
    if presence not in worker.plugins:
        raise _lost(worker.address, "has left the job")
    finished: Finished = worker.plugins[presence].run(work, stage, task, results)
    return finished


def _stop_unsafe_profiler(worker: Any) -> None:
    """Sampling frames while threads come and go can deadlock older Pythons (CPython's #106883)."""
    if sys.version_info < (3, 11, 12) and "profile" in worker.periodic_callbacks:
        worker.periodic_callbacks.pop("profile").stop()


def _lost(address: str, problem: str) -> LostBlocksError:
    error = LostBlocksError(f"the worker {address} {problem}")
    error.address = address
    return error

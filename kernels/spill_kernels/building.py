"""Has kernels compiled, by child processes that together stay within the room they are given."""

import contextlib
import functools
import logging
import mmap
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from spill_kernels.cpu import Target
from spill_kernels.declare import Compiled
from spill_kernels.pieces import Signature, piece_of, with_callees

logger = logging.getLogger("spill.kernels")

# numba keeps something of every function, so a compiler that is this near its allowance is ended.
_LARGEST_STEP_BYTES = 25_000_000
LEAST_COMPILER_BYTES = 170_000_000
# With this much, one compiler seldom has to make way for the next.
_ROOMY_COMPILER_BYTES = 210_000_000
# Starting a compiler takes as long as compiling about half of these.
_PIECES_PER_COMPILER = 40
_PROGRESS_SECONDS = 3


class Room(NamedTuple):
    """What the compilers may take between them. One runs however little that is."""

    nbytes: int = LEAST_COMPILER_BYTES
    cores: int = 1


def build(
    kernels: Mapping[str, Compiled], target: Target, room: Room
) -> Iterator[tuple[str, bytes]]:
    """The machine code of each, under the symbol that it is given by."""
    _announce()
    pieces = with_callees(kernels.values())
    count = min(
        room.cores, room.nbytes // _ROOMY_COMPILER_BYTES, len(pieces) // _PIECES_PER_COMPILER
    )
    with contextlib.closing(
        _Compilers(target, max(count, 1), room.nbytes, len(pieces) + len(kernels))
    ) as compilers:
        bitcodes = dict(zip(pieces, compilers.answers(map(piece_of, pieces)), strict=True))
        links = (
            (
                Signature.of(each.function).symbol,
                symbol,
                [bitcodes[p] for p in with_callees([each])],
            )
            for symbol, each in kernels.items()
        )
        yield from zip(kernels, compilers.answers(links), strict=True)


@functools.cache
def _announce() -> None:
    logger.warning("Compiling kernels for this machine, once. `spill compile` does it in advance.")


class _Compilers:
    def __init__(self, target: Target, count: int, room_bytes: int, requests: int) -> None:
        self._target, self._requests = target, requests
        self._most_bytes = max(room_bytes // count, LEAST_COMPILER_BYTES) - _LARGEST_STEP_BYTES
        self._threads = ThreadPoolExecutor(count, "spill-compiler")
        self._of_thread: dict[int, _Compiler] = {}
        self._answered, self._reported = 0, time.monotonic()

    def answers(self, requests: Iterable[object]) -> Iterator[bytes]:
        for answer in self._threads.map(self._answer, requests):
            self._answered += 1
            if time.monotonic() > self._reported + _PROGRESS_SECONDS:
                logger.warning("Compiling kernels: %d%%", 100 * self._answered // self._requests)
                self._reported = time.monotonic()
            yield answer

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for compiler in self._of_thread.values():
            compiler.close()

    def _answer(self, request: object) -> bytes:
        if (thread := threading.get_ident()) not in self._of_thread:
            self._of_thread[thread] = _Compiler(self._target)
        answer = self._of_thread[thread].answer(request)
        if self._of_thread[thread].resident_bytes > self._most_bytes:
            self._of_thread.pop(thread).close()
        return answer


class _Compiler:
    def __init__(self, target: Target) -> None:
        # The user's numba settings (no JIT, bounds checks, debugging) are meant for their own code.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")} | {
            "NUMBA_CPU_NAME": target.cpu.name,
            "NUMBA_CPU_FEATURES": target.cpu.features,
            "SPILL_VARINT": "pdep" if target.uses_pdep else "portable",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        }
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "spill_kernels.compiler"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment,
        )

    @property
    def resident_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return (
                int(Path(f"/proc/{self._child.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
            )
        return 0

    def answer(self, request: object) -> bytes:
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
            return bytes(pickle.load(self._child.stdout))
        except (EOFError, BrokenPipeError):
            status = self._child.wait()
            self._errors.seek(0)
            cause = self._errors.read() or f"the compiler ended with status {status}"
            raise RuntimeError(f"compiling the kernels failed: {cause}") from None

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._errors, self._child:
            self._child.kill()

"""Has kernels compiled, by child processes that together stay within the room they are given."""

import collections
import contextlib
import functools
import logging
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from spill_kernels.cpu import Target
from spill_kernels.declare import Compiled
from spill_kernels.pieces import piece_of, with_callees

K = TypeVar("K")
logger = logging.getLogger("spill.kernels")

# numba keeps something of every function, so a compiler that is this near its allowance is ended.
_LARGEST_STEP_BYTES, _LEAST_GROWTH_BYTES = 25_000_000, 8_000_000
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
    pieces = {each: piece_of(each) for each in with_callees(kernels.values())}
    worthwhile = min(room.nbytes // _ROOMY_COMPILER_BYTES, len(pieces) // _PIECES_PER_COMPILER)
    count = max(min(room.cores, worthwhile), 1)
    compilers = _Compilers(target, count, room.nbytes // count, len(pieces) + len(kernels))
    with contextlib.closing(compilers):
        bitcodes = dict(compilers.answers(pieces))
        links = {
            symbol: (
                pieces[each].signature.symbol,
                symbol,
                [*map(bitcodes.get, with_callees([each]))],
            )
            for symbol, each in kernels.items()
        }
        yield from compilers.answers(links)


@functools.cache
def _announce() -> None:
    logger.warning("Compiling kernels, each only once. `spill compile` does them all in advance.")


class _Compilers:
    def __init__(self, target: Target, count: int, each_bytes: int, requests: int) -> None:
        self._target, self._count, self._requests = target, count, requests
        self._most_bytes = max(each_bytes, LEAST_COMPILER_BYTES) - _LARGEST_STEP_BYTES
        self._running: set[_Compiler] = set()
        self._answered, self._reported = 0, time.monotonic()

    def answers(self, requests: Mapping[K, object]) -> Iterator[tuple[K, bytes]]:
        """As they come."""
        waiting = collections.deque(requests)
        busy: dict[_Compiler, K] = {}
        while waiting or busy:
            while waiting and len(busy) < self._count:
                if not self._running - busy.keys():
                    self._running.add(_Compiler(self._target))
                compiler = (self._running - busy.keys()).pop()
                busy[compiler] = waiting.popleft()
                compiler.ask(requests[busy[compiler]])
            for compiler in cast(list[_Compiler], wait(busy)):  # type: ignore[arg-type]
                yield busy.pop(compiler), compiler.answer()
                if compiler.has_outgrown(self._most_bytes):
                    self._running.remove(compiler)
                    compiler.close()
                self._report()

    def close(self) -> None:
        for compiler in self._running:
            compiler.close()

    def _report(self) -> None:
        self._answered += 1
        if time.monotonic() > self._reported + _PROGRESS_SECONDS:
            logger.warning("Compiling kernels: step %d of %d", self._answered, self._requests)
            self._reported = time.monotonic()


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
        self._said = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._first_bytes = sys.maxsize
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "spill_kernels.compiler", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._said,
                stderr=self._said,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C is for this process to act on.
            )

    def has_outgrown(self, most_bytes: int) -> bool:
        """Never before it has grown a little, or its successor would be no smaller."""
        with contextlib.suppress(OSError):
            pages = Path(f"/proc/{self._child.pid}/statm").read_text().split()[1]
            self._first_bytes = min(self._first_bytes, nbytes := int(pages) * mmap.PAGESIZE)
            return nbytes > max(most_bytes, self._first_bytes + _LEAST_GROWTH_BYTES)
        return False

    def fileno(self) -> int:
        return self._connection.fileno()

    def ask(self, request: object) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` tells why.
            self._connection.send(request)

    def answer(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            status = self._child.wait()
            self._said.seek(0)
            cause = self._said.read() or f"the compiler ended with status {status}"
            raise RuntimeError(f"compiling the kernels failed: {cause}") from None

    def close(self) -> None:
        with self._said, self._connection, self._child:
            self._child.kill()

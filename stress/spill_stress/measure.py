"""Runs a command, and sees its time and peak resident size from outside."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# A process starts with its parent's peak, so a tiny launcher stands between us and the command.
# The kernel's figure also covers the children that the command waited for.
_LAUNCHER = """
import json, os, signal, sys, time
timeout, command = int(sys.argv[1]), sys.argv[2:]
started = time.perf_counter()
child = os.posix_spawnp(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm(timeout)
_, status, usage = os.wait4(child, 0)
code = os.waitstatus_to_exitcode(status)
print(json.dumps([code, time.perf_counter() - started, usage.ru_maxrss * 1024]))
"""


@dataclass(frozen=True)
class Measurement:
    exit_code: int
    seconds: float
    peak_bytes: int
    output: str


def measure(
    command: Sequence[object], environment: Mapping[str, str] | None = None, timeout: int = 600
) -> Measurement:
    launcher = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, str(timeout), *map(str, command)],
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
        check=True,
    )
    exit_code, seconds, peak_bytes = json.loads(launcher.stdout)
    return Measurement(exit_code, seconds, peak_bytes, launcher.stderr)

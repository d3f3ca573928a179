"""Results as Markdown, under the machine and the versions that gave them."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def print_setting(packages: Iterable[str]) -> None:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = model[1] if model else platform.machine()
    print(f"{os.cpu_count()} cores of {cpu}; Python {platform.python_version()}, {versions}\n")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def peak_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])

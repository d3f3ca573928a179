"""What the operating system says about memory. Outside Linux, some answers are rough."""

import collections
import contextlib
import ctypes
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
libc = ctypes.CDLL(None, use_errno=True)
# For calls so brief that letting another thread have the GIL would cost more than they do.
_brief_libc = ctypes.PyDLL(None)
# A file that was just written in large pieces, as uv installs them, is cached and mapped in those.
# llvmlite then takes 100 MB and not 40, in every process, until it is dropped from the cache.
_BLOATED_LIBRARY_BYTES = 70_000_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def resident_bytes() -> int:
    if (descriptor := _brief_libc.open(b"/proc/self/statm", os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return peak_resident_bytes()
    text = ctypes.create_string_buffer(256)
    _brief_libc.read(descriptor, text, ctypes.c_size_t(255))
    _brief_libc.close(descriptor)
    return int(text.value.split()[1]) * mmap.PAGESIZE


def resident_file_bytes() -> int:
    return _counters(PROC / "self/status").get("RssFile", 0) * 1024


def peak_resident_bytes() -> int:
    # Not getrusage where we can help it: that starts from the size of the parent process.
    if (peak := _counters(PROC / "self/status").get("VmHWM")) is not None:
        return peak * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def available_bytes() -> int:
    """The least of what the machine and every control group above this process have free."""
    machine = _counters(PROC / "meminfo").get("MemAvailable", 0) * 1024
    return min([machine or os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, *_cgroup_headroom()])


def _cgroups(controller: str) -> Iterator[tuple[bool, Path]]:
    """The folder of each group above this process, with whether it is of version 2."""
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            relative = PurePosixPath(group.lstrip("/"))
            yield from ((not controllers, root / path) for path in (relative, *relative.parents))


def _cgroup_headroom() -> Iterator[int]:
    for is_unified, folder in _cgroups("memory"):
        if is_unified:
            limits, usage, cache = ["memory.max", "memory.high"], "memory.current", "inactive_file"
        else:
            limits = ["memory.limit_in_bytes"]
            usage, cache = "memory.usage_in_bytes", "total_inactive_file"
        used = int(_text(folder / usage) or 0) - _counters(folder / "memory.stat").get(cache, 0)
        for limit in filter(str.isdigit, (_text(folder / name) for name in limits)):
            yield max(int(limit) - max(used, 0), 0)


def usable_cores() -> int:
    """Those that the process may run on, or fewer if a control group gives it less time."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return min([len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    for is_unified, folder in _cgroups("cpu"):
        names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(_text(folder / name) for name in names).split()
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield -(-int(words[0]) // int(words[1]))


def is_in_memory(folder: Path) -> bool:
    """Whether files in this folder live in RAM."""
    device = folder.stat().st_dev
    for line in _text(PROC / "self/mountinfo").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].startswith(("tmpfs", "ramfs", "devtmpfs"))
    return False


def release_free_heap() -> None:
    """Hand the C heap's free pages back to the system."""
    with contextlib.suppress(AttributeError):
        libc.malloc_trim(0)


def release_libraries(pattern: str) -> None:
    """Let go of libraries' unmodified pages. Any that are needed again come back by themselves."""
    released: collections.Counter[str] = collections.Counter()
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", _text(PROC / "self/smaps")):
        sizes = dict(re.findall(r"^(\w+): +(\d+) kB", mapping, re.MULTILINE))
        if sizes.get("Anonymous") == sizes.get("Swap") == "0":
            span, access, *_, path = mapping.partition("\n")[0].split(maxsplit=5)
            if "w" not in access and fnmatch(os.path.basename(path), pattern):
                start, stop = (int(address, 16) for address in span.split("-"))
                size = ctypes.c_size_t(stop - start)
                libc.madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
                released[path] += 1024 * int(sizes["Rss"])
    for path in (path for path, nbytes in released.items() if nbytes > _BLOATED_LIBRARY_BYTES):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def keep_free_heap() -> None:
    """Make the C heap reuse pages until `release_free_heap`, since a fresh page costs a fault.

    This affects the whole process, so only a program's entry point may call it.
    """
    set_heap_thresholds(trim_bytes=1 << 30, mmap_bytes=32 << 20)
    with contextlib.suppress(AttributeError):
        libc.mallopt(_M_ARENA_MAX, 1)


def set_heap_thresholds(*, trim_bytes: int, mmap_bytes: int) -> None:
    """How much may lie free at the top of a heap, and how large a block gets pages of its own."""
    with contextlib.suppress(AttributeError):
        libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def descriptor_share(divisor: int, most: int) -> int:
    """A part of the files that this process may have open."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if allowed == resource.RLIM_INFINITY else min(allowed // divisor, most)

"""Which kernels a job needs, and the memory that there is to compile them in."""

import functools
import logging
import sys
from collections.abc import Iterable
from types import ModuleType

from spill.runtime.heap import release_free_memory
from spill.runtime.options import Memory, ProcessLimit, RunOptions, limit_bytes_of
from spill_kernels import LOADER_LIBRARY, Room, load_kernels
from spill_kernels.building import LEAST_COMPILER_BYTES
from spill_memory import MemoryLimitError, format_size, system

logger = logging.getLogger("spill.kernels")

# It imports every format, but a job names the ones that it uses.
_REGISTRY = "spill.formats.registry"
# While it waits, this process holds what the compilers send, and pages some code back in.
_WAITING_BYTES = 8_000_000

_library_bytes = 0


def load_kernels_of(users: Iterable[type], options: RunOptions) -> None:
    """Those that objects of these classes may call. Compiling later would break the limit."""
    modules = frozenset().union(*(_imported_by(each.__module__) for each in users))
    load_kernels(modules, lambda: room_within(options.memory, options.threads))


def load_all_kernels(memory: Memory = None) -> None:
    """Of the modules that have been imported, for a process that may run any job."""
    load_kernels(None, lambda: room_within(memory))


def room_within(memory: Memory, threads: int | None = None) -> Room:
    """A limit on the whole process covers its compilers too."""
    room_bytes, cores = limit_bytes_of(memory), min(threads or sys.maxsize, system.usable_cores())
    release_loader()
    if isinstance(memory, ProcessLimit):
        room_bytes = _left_of(room_bytes)
    elif room_bytes < LEAST_COMPILER_BYTES:
        least = format_size(LEAST_COMPILER_BYTES)
        logger.warning("The compiler takes %s, in a process of its own.", least)
    return Room(room_bytes, cores)


def release_loader() -> None:
    """llvmlite takes 45 MB, and is of use only for a moment, as kernels are loaded."""
    system.release_libraries(LOADER_LIBRARY)
    release_free_memory()


def absent_library_bytes() -> int:
    """Of code that made way for the compilers. It comes back as it is used."""
    return max(_library_bytes - system.resident_file_bytes(), 0)


def _left_of(limit_bytes: int) -> int:
    global _library_bytes
    _library_bytes = max(_library_bytes, system.resident_file_bytes())
    system.release_libraries("*.so*")
    own_bytes = system.resident_bytes() + _WAITING_BYTES
    if limit_bytes < own_bytes + LEAST_COMPILER_BYTES:
        tens_of_megabytes = -(-(own_bytes + LEAST_COMPILER_BYTES + _WAITING_BYTES) // 10**7)
        raise MemoryLimitError(
            f"the memory limit of {format_size(limit_bytes)} is too small to compile this job's "
            f"kernels in. Run `spill compile` first, or give {10 * tens_of_megabytes}MB once"
        )
    return limit_bytes - own_bytes


@functools.cache
def _imported_by(name: str) -> frozenset[str]:
    """It, and the modules that it takes anything from, directly or not.

    An operator or a format that is a package of its own counts as a whole.
    """
    found = [name]
    for each in found:
        homes = set(map(_home_of, list(vars(sys.modules[each]).values())))
        homes |= {each.rpartition(".")[0]} if each.count(".") > 2 else set()
        found += [home for home in homes - {_REGISTRY, *found} if home.startswith("spill")]
    return frozenset(found)


def _home_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(getattr(getattr(value, "function", value), "__module__", ""))

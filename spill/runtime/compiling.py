"""Which kernels a job needs, and the memory that there is to compile them in."""

import functools
import logging
import sys
from collections.abc import Iterable
from types import ModuleType

from spill.runtime.heap import release_free_memory
from spill.runtime.options import ProcessLimit, RunOptions
from spill_kernels import Room, load_kernels
from spill_kernels.building import LEAST_COMPILER_BYTES
from spill_memory import MemoryLimitError, MemoryManager, format_size, parse_size, system
from spill_memory.manager import default_limit_bytes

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


def load_all_kernels(memory: object = None) -> None:
    """Of the modules that have been imported, for a process that may run any job."""
    load_kernels(None, lambda: room_within(memory))


def room_within(memory: object, threads: int | None = None) -> Room:
    """A limit on the whole process covers its compilers too."""
    cores = min(threads or sys.maxsize, system.usable_cores())
    limit = memory.limit if isinstance(memory, ProcessLimit) else memory
    limit = limit.limit_bytes if isinstance(limit, MemoryManager) else limit
    assert isinstance(limit, int | str | None)
    limit_bytes = default_limit_bytes() if limit is None else parse_size(limit)
    if isinstance(memory, ProcessLimit):
        return Room(_left_of(limit_bytes), cores)
    if limit_bytes < LEAST_COMPILER_BYTES:
        logger.warning(
            "The compiler takes %s, in a process of its own.", format_size(LEAST_COMPILER_BYTES)
        )
    return Room(limit_bytes, cores)


def absent_library_bytes() -> int:
    """Of code that made way for the compilers. It comes back as it is used."""
    return max(_library_bytes - system.resident_file_bytes(), 0)


def _left_of(limit_bytes: int) -> int:
    global _library_bytes
    release_free_memory()
    system.release_libraries("libllvmlite.so")
    _library_bytes = max(_library_bytes, system.resident_file_bytes())
    system.release_libraries("*.so*")
    own_bytes = system.resident_bytes() + _WAITING_BYTES
    if limit_bytes < own_bytes + LEAST_COMPILER_BYTES:
        enough = format_size(
            -(-(own_bytes + LEAST_COMPILER_BYTES + _WAITING_BYTES) // 10**7) * 10**7
        )
        raise MemoryLimitError(
            f"the memory limit of {format_size(limit_bytes)} is too small to compile the kernels "
            f"in, which is done once for a machine. Run `spill compile` first, or give {enough}"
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

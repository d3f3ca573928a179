"""How to run a plan. None of this changes its rows."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from spill.errors import check_choice, check_count
from spill.runtime.policy import LIBRARY_BYTES
from spill.runtime.stats import Progress
from spill_compression import CODECS
from spill_memory import MemoryManager, Size, parse_size, system
from spill_memory.manager import default_limit_bytes

SPILL_CODECS = ("auto", *CODECS)


@dataclass(frozen=True)
class ProcessLimit:
    """A limit on the whole process, as the CLI has, rather than on what one job adds to it."""

    limit: Size | None


Memory: TypeAlias = Size | MemoryManager | ProcessLimit | None


def limit_bytes_of(memory: Memory) -> int:
    if isinstance(memory, MemoryManager):
        return memory.limit_bytes
    limit = memory.limit if isinstance(memory, ProcessLimit) else memory
    return default_limit_bytes() if limit is None else parse_size(limit)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    memory: Memory = None
    spill_dir: str | os.PathLike[str] | None = None
    max_disk: Size | None = None
    spill_codec: str = "auto"
    threads: int | None = None
    progress: Callable[[Progress], object] | None = None
    timeline: str | os.PathLike[str] | None = None
    share: float | None = None
    """Of a manager's budget, the part to plan with. By default, what can be had at the start."""

    @property
    def likely_budget_bytes(self) -> int:
        """For planning, before there is a job."""
        if isinstance(self.memory, MemoryManager):
            return self.memory._budget.obtainable_bytes
        resident_bytes = system.resident_bytes() if isinstance(self.memory, ProcessLimit) else 0
        return max(limit_bytes_of(self.memory) - LIBRARY_BYTES - resident_bytes, 0)

    def __post_init__(self) -> None:
        check_choice("spill_codec", self.spill_codec, SPILL_CODECS)
        check_count("threads", self.threads)
        has_disk_options = self.spill_dir is not None or self.max_disk is not None
        if isinstance(self.memory, MemoryManager) and has_disk_options:
            raise ValueError(
                "give spill_dir and max_disk to the MemoryManager, which owns the disk"
            )

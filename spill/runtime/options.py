"""How to run a plan. None of this changes its rows."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from spill.errors import check_choice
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


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    memory: Size | MemoryManager | ProcessLimit | None = None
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
        is_whole_process = isinstance(self.memory, ProcessLimit)
        limit = self.memory.limit if isinstance(self.memory, ProcessLimit) else self.memory
        limit_bytes = default_limit_bytes() if limit is None else parse_size(limit)
        return max(limit_bytes - LIBRARY_BYTES - is_whole_process * system.resident_bytes(), 0)

    def __post_init__(self) -> None:
        check_choice("spill_codec", self.spill_codec, SPILL_CODECS)
        if self.threads is not None and self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {self.threads}")
        if isinstance(self.memory, MemoryManager) and (self.spill_dir, self.max_disk) != (
            None,
            None,
        ):
            raise ValueError(
                "give spill_dir and max_disk to the MemoryManager, which owns the disk"
            )

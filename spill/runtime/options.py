"""How to run a plan. None of this changes its rows."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from spill.errors import check_choice
from spill.runtime.stats import Progress
from spill_compression import CODECS
from spill_memory import MemoryManager, Size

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

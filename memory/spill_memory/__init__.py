"""A memory budget that consumers share, and the files that they spill to. Bytes only."""

from spill_memory.errors import DiskSpaceError, MemoryLimitError, SpillFileError
from spill_memory.manager import MemoryManager, MemoryReport
from spill_memory.reservation import Reservation
from spill_memory.space import SpillFile
from spill_memory.units import Size, format_size, parse_size

__all__ = [
    "DiskSpaceError",
    "MemoryLimitError",
    "MemoryManager",
    "MemoryReport",
    "Reservation",
    "Size",
    "SpillFile",
    "SpillFileError",
    "format_size",
    "parse_size",
]

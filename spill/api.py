"""All that `spill` exports, and so all that it promises to keep."""

from spill.errors import (
    InputError,
    InputNotFoundError,
    OutputError,
    OutputExistsError,
    PlanError,
)
from spill.plan.plan import Plan, scan
from spill.runtime.stats import Progress, Stats
from spill.storage.block import decode_block, decode_blocks, encode_block
from spill_memory import (
    DiskSpaceError,
    MemoryLimitError,
    MemoryManager,
    MemoryReport,
    Reservation,
    SpillFileError,
)
from spill_rowformat.errors import CorruptDataError, SizeLimitError, UnsupportedTypeError
from spill_rowformat.packed import pack, unpack
from spill_rowformat.rows import decode_rows, encode_rows, measure_rows

__all__ = [
    "CorruptDataError",
    "DiskSpaceError",
    "InputError",
    "InputNotFoundError",
    "MemoryLimitError",
    "MemoryManager",
    "MemoryReport",
    "OutputError",
    "OutputExistsError",
    "Plan",
    "PlanError",
    "Progress",
    "Reservation",
    "SizeLimitError",
    "SpillFileError",
    "Stats",
    "UnsupportedTypeError",
    "decode_block",
    "decode_blocks",
    "decode_rows",
    "encode_block",
    "encode_rows",
    "measure_rows",
    "pack",
    "scan",
    "unpack",
]

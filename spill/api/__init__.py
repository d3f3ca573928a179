"""What `spill` itself exports, and promises to keep."""

from spill.api.arrays import Ragged, to_numpy
from spill.api.buffer import SpillBuffer
from spill.api.inputs import concat, scan
from spill.api.plan import GroupBy, Plan
from spill.api.reader import Reader, ReadMetrics, open_reader
from spill.blocks.block import decode_block, decode_blocks, encode_block
from spill.errors import (
    AggregateError,
    ClusterError,
    ExpressionError,
    InputError,
    InputNotFoundError,
    OutputError,
    OutputExistsError,
    PlanError,
    SumOverflowError,
)
from spill.runtime.stats import Progress, Stats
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
    "AggregateError",
    "ClusterError",
    "CorruptDataError",
    "DiskSpaceError",
    "ExpressionError",
    "GroupBy",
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
    "Ragged",
    "ReadMetrics",
    "Reader",
    "Reservation",
    "SizeLimitError",
    "SpillBuffer",
    "SpillFileError",
    "Stats",
    "SumOverflowError",
    "UnsupportedTypeError",
    "concat",
    "decode_block",
    "decode_blocks",
    "decode_rows",
    "encode_block",
    "encode_rows",
    "measure_rows",
    "open_reader",
    "pack",
    "scan",
    "to_numpy",
    "unpack",
]

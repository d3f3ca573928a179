"""Kernels: annotated Python that numba compiles once, and that later runs load as machine code.

numba itself runs only in short-lived child processes. A job therefore pays neither its import time
nor its memory, calls kernels without the GIL, and is safe across threads and forks.
"""

from spill_kernels.building import Room
from spill_kernels.cpu import VarintPath, default_varint_path
from spill_kernels.declare import (
    Address,
    Float64s,
    Int64s,
    Record,
    address_of,
    helper,
    inline,
)
from spill_kernels.loader import (
    LOADER_LIBRARY,
    compiling_within,
    entry_of,
    kernel,
    load_kernels,
    varint_path,
)

__all__ = [
    "LOADER_LIBRARY",
    "Address",
    "Float64s",
    "Int64s",
    "Record",
    "Room",
    "VarintPath",
    "address_of",
    "compiling_within",
    "default_varint_path",
    "entry_of",
    "helper",
    "inline",
    "kernel",
    "load_kernels",
    "varint_path",
]

"""The ends of a Parquet file, and what is needed of one to read it."""

import struct
from typing import Protocol

import pyarrow as pa

MAGIC = b"PAR1"
TRAILER = struct.Struct("<I4s")  # The footer's length, and the magic bytes again.


class Readable(Protocol):
    size: int
    native: pa.NativeFile
    is_in_place: bool

    @property
    def descriptor(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

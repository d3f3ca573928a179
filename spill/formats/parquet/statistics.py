"""The statistics of a column chunk of integers or strings, from its values in PLAIN encoding."""

from typing import Any

import numpy as np
import pyarrow as pa

from spill.formats.parquet.thrift import BINARY, I64, Struct
from spill_kernels import Address, Int64s, inline, kernel
from spill_kernels.intrinsics import load32
from spill_rowformat.keys import compare_keys

_NULL_COUNT, _GREATEST, _LEAST = 3, 5, 6
# Longer bounds are left out, as pyarrow does, since every reader of the footer would pay for them.
_MAX_BOUND_BYTES = 4096


class Statistics:
    def __init__(self, width: int, is_unsigned: bool) -> None:
        """`width` is 0 for strings."""
        self._dtype = np.dtype(f"<{'u' if is_unsigned else 'i'}{width}") if width else None
        self._numbers: list[np.integer[Any]] = []
        self._strings: list[bytes] = []
        self.null_count = 0

    def add(self, values: pa.Buffer) -> None:
        """It must be padded."""
        if values.size and self._dtype:
            numbers = np.frombuffer(values, self._dtype)
            self._numbers += numbers.min(), numbers.max()
        elif values.size:
            _find_extreme_strings(values.address, values.size, ends := np.zeros(2, np.int64))
            self._strings += (_start_of_string(values, at) for at in ends.tolist())

    def to_thrift(self) -> Struct:
        ends = [each.tobytes() for each in sorted(self._numbers)] or sorted(self._strings)
        least, greatest = (ends[0], ends[-1]) if ends else (None, None)
        if ends and max(len(ends[0]), len(ends[-1])) > _MAX_BOUND_BYTES:
            least = greatest = None
        return Struct.of(
            (_NULL_COUNT, I64, self.null_count),
            (_GREATEST, BINARY, greatest),
            (_LEAST, BINARY, least),
        )


def _start_of_string(values: pa.Buffer, at: int) -> bytes:
    """Enough to tell that it is too long."""
    size = int.from_bytes(values[at : at + 4], "little")
    return bytes(values.slice(at + 4, min(size, _MAX_BOUND_BYTES + 1)))


@inline
def _precedes(one: Address, other: Address) -> bool:
    size, other_size = load32(one), load32(other)
    order = compare_keys(one + 4, size, other + 4, other_size, 0)
    return order < 0 or (order == 0 and size < other_size)


@kernel
def _find_extreme_strings(start: Address, size: int, out: Int64s) -> None:
    at = least = greatest = start
    while at < start + size:
        least = at if _precedes(at, least) else least
        greatest = at if _precedes(greatest, at) else greatest
        at += 4 + load32(at)
    out[0], out[1] = least - start, greatest - start

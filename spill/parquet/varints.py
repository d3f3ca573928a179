"""The varints of Thrift and of Parquet's encodings: seven bits to a byte, the lowest first."""

from spill_rowformat.jit import Address, inline
from spill_rowformat.jit.intrinsics import load8, shift_right, store8

MAX_VARINT_BYTES = 10


@inline
def read_varint(at: Address, end: Address) -> tuple[int, Address]:
    """Its value and its end, which is past `end` if it is cut short or too long."""
    value = 0
    for index in range(min(end - at, MAX_VARINT_BYTES)):
        value |= (load8(at + index) & 0x7F) << 7 * index
        if load8(at + index) < 0x80:
            return value, at + index + 1
    return 0, end + 1


@inline
def write_varint(out: Address, value: int) -> Address:
    while shift_right(value, 7) != 0:
        store8(out, value | 0x80)
        out, value = out + 1, shift_right(value, 7)
    store8(out, value)
    return out + 1

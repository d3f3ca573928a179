"""The varints of Parquet and of ORC: seven bits to a byte, the lowest first.

Kernels use `read_varint` and `write_varint`, and Python the other two.
"""

from spill_kernels import Address, inline
from spill_kernels.intrinsics import load8, shift_right, store8

MAX_VARINT_BYTES = 10


def read_number(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80 and not value >> 64:
            return value, at
    raise ValueError("its metadata has a number of more than 64 bits")


def write_number(out: bytearray, value: int) -> None:
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)


@inline
def read_varint(at: Address, end: Address) -> tuple[int, Address]:
    """Its value and its end, which is past `end` if it is cut short or exceeds 64 bits."""
    value = 0
    for index in range(min(end - at, MAX_VARINT_BYTES)):
        value |= (load8(at + index) & 0x7F) << 7 * index
        if load8(at + index) < (0x80 if index < MAX_VARINT_BYTES - 1 else 2):
            return value, at + index + 1
    return 0, end + 1


@inline
def write_varint(out: Address, value: int) -> Address:
    while shift_right(value, 7) != 0:
        store8(out, value | 0x80)
        out, value = out + 1, shift_right(value, 7)
    store8(out, value)
    return out + 1

"""A checksum for each range of a block, so that a read checks no more than it touches.

They are XXH3-64. A call into the xxhash library costs more than hashing a small range, so kernels
have their own, for the one case that blocks need: a length that is a multiple of `GRAIN_BYTES`.
"""

import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from spill_kernels import Address, Int64s, helper, kernel
from spill_kernels.intrinsics import (
    accumulate_stripe,
    copy_bytes,
    folded_product,
    load64,
    shift_right,
    store64,
    wrapping_add,
)

GRAIN_BYTES = 256

_STRIPE_BYTES, _STRIPES_PER_BLOCK = 64, 16
_PRIME32_1, _PRIME64_1, _AVALANCHE = 0x9E3779B1, 0x9E3779B185EBCA87 - 2**64, 0x165667919E3779F9
_FIRST_LANES = (
    *(0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_STATE = struct.pack("<64x8Q", *_FIRST_LANES) + _SECRET


def hash_state() -> Int64s:
    """For one thread's calls of `xxh3`: eight lanes, their first values, and the secret."""
    return np.frombuffer(bytearray(_STATE), np.int64)


def range_checksums(pieces: Sequence[memoryview], range_bytes: int) -> bytes:
    """Of the pieces end to end. The last range may be short."""
    digests, hasher, room = bytearray(), xxhash.xxh3_64(), range_bytes
    for piece in pieces:
        if len(piece) >= room:
            hasher.update(piece[:room])
            digests += struct.pack("<Q", hasher.intdigest())
            whole, state = np.empty((len(piece) - room) // range_bytes, np.int64), hash_state()
            data = np.frombuffer(piece, np.uint8).ctypes.data + room
            _hash_ranges(state.ctypes.data, data, range_bytes, len(whole), whole)
            digests += whole.data
            hasher.reset()
            piece, room = piece[room + len(whole) * range_bytes :], range_bytes
        hasher.update(piece)
        room -= len(piece)
    if room < range_bytes:
        digests += struct.pack("<Q", hasher.intdigest())
    return bytes(digests)


@helper
def xxh3(lanes: Address, data: Address, size: int) -> int:
    secret, last = lanes + 128, size // _STRIPE_BYTES - 1
    copy_bytes(lanes, lanes + 64, 64)
    for stripe in range(last):
        place = stripe & (_STRIPES_PER_BLOCK - 1)
        accumulate_stripe(lanes, data + _STRIPE_BYTES * stripe, secret + 8 * place)
        for lane in range(8 if place == _STRIPES_PER_BLOCK - 1 else 0):
            value = load64(lanes + 8 * lane)
            value ^= shift_right(value, 47) ^ load64(secret + 128 + 8 * lane)
            store64(lanes + 8 * lane, value * _PRIME32_1)
    accumulate_stripe(lanes, data + _STRIPE_BYTES * last, secret + 121)

    result = size * _PRIME64_1
    for at in range(0, 64, 16):
        left = load64(lanes + at) ^ load64(secret + 11 + at)
        right = load64(lanes + at + 8) ^ load64(secret + 19 + at)
        result = wrapping_add(result, folded_product(left, right))
    result = (result ^ shift_right(result, 37)) * _AVALANCHE
    return result ^ shift_right(result, 32)


@kernel
def _hash_ranges(state: Address, data: Address, size: int, count: int, out: Int64s) -> None:
    for index in range(count):
        out[index] = xxh3(state, data + index * size, size)

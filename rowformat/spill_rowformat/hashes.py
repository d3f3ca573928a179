"""The hash of normalised keys. Partitions and samples rest on it, so it never changes."""

import numpy as np

from spill_kernels import Address, Int64s, inline, kernel
from spill_kernels.intrinsics import load64, shift_right, wrapping_add
from spill_kernels.raw import low_bits
from spill_rowformat.keys import WORD_KEY_BYTES, Keys, key_at

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_1, _MIX_2 = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def hashes_of(keys: Keys, seed: int = 0) -> Int64s:
    _hash_keys(keys, seed, hashes := np.empty(keys.count, np.int64))
    return hashes


@inline
def mix(value: int) -> int:
    """One step of SplitMix64."""
    value = wrapping_add(value, _GOLDEN)
    value = (value ^ shift_right(value, 30)) * _MIX_1
    value = (value ^ shift_right(value, 27)) * _MIX_2
    return value ^ shift_right(value, 31)


@inline
def _hash_key(key: Address, size: int, state: int) -> int:
    depth = 0
    while depth < size:
        state = mix(state ^ load64(key + depth) & low_bits(8 * min(size - depth, 8)))
        depth += 8
    return state


@kernel
def _hash_keys(keys: Keys, seed: int, out: Int64s) -> None:
    data, count = keys.data, keys.count
    if keys.width == WORD_KEY_BYTES:  # A constant width lets several rows be mixed at once.
        for row in range(count):
            out[row] = _hash_key(data + WORD_KEY_BYTES * row, WORD_KEY_BYTES, seed)
    else:
        for row in range(count):
            key, size = key_at(keys, row)
            out[row] = _hash_key(key, size, seed)

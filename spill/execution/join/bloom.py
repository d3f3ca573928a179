"""A Bloom filter of one side's keys, to keep the other's unmatched rows out of spill files."""

import numpy as np

from spill_kernels import Int64s, inline, kernel
from spill_kernels.intrinsics import shift_right


class BloomFilter:
    """Each hash sets three bits of one word. With too many keys it lets everything through."""

    def __init__(self, nbytes: int) -> None:
        self._word_bits = max((nbytes // 8).bit_length() - 1, 1)
        self._words = np.zeros(1 << self._word_bits, np.int64)

    def add(self, hashes: Int64s) -> None:
        _add(self._words, self._word_bits, hashes, len(hashes))

    def candidates(self, hashes: Int64s) -> Int64s:
        """The rows whose hashes may have been added."""
        rows = np.empty_like(hashes)
        return rows[: _find(self._words, self._word_bits, hashes, len(hashes), rows)]


@inline
def _bits(value: int) -> int:
    return 1 << (value & 63) | 1 << (value >> 6 & 63) | 1 << (value >> 12 & 63)


@kernel
def _add(words: Int64s, word_bits: int, hashes: Int64s, count: int) -> None:
    for row in range(count):
        words[shift_right(hashes[row], 64 - word_bits)] |= _bits(hashes[row])


@kernel
def _find(words: Int64s, word_bits: int, hashes: Int64s, count: int, out: Int64s) -> int:
    found = 0
    for row in range(count):
        out[found] = row
        found += _bits(hashes[row]) & ~words[shift_right(hashes[row], 64 - word_bits)] == 0
    return found

"""Hashes of normalised keys, and a table that numbers the distinct ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spill.batches.sizing import held_bytes
from spill.batches.widening import widened
from spill_kernels import Address, Int64s, Record, address_of, inline, kernel
from spill_kernels.intrinsics import (
    load64,
    prefetch,
    shift_right,
    store64,
)
from spill_kernels.raw import allocate, copy_padded
from spill_rowformat.hashes import hashes_of
from spill_rowformat.keys import WORD_KEY_BYTES, KeyEncoder, Keys, compare_keys, key_at
from spill_rowformat.parts import batch_of

_NUMBER_MASK = (1 << 32) - 1
_PREFETCH_ROWS = 12


@inline
def bucket_of(value: int, count: int) -> int:
    """Of a hash. The partitions of an output are defined by it, so it never changes."""
    return (value & 0xFFFFFFFF) * count >> 32


def buckets_of(hashes: Int64s, count: int) -> Int64s:
    _find_buckets(hashes, len(hashes), count, buckets := np.empty_like(hashes))
    return buckets


@kernel
def _find_buckets(hashes: Int64s, rows: int, count: int, out: Int64s) -> None:
    for row in range(rows):
        out[row] = bucket_of(hashes[row], count)


@dataclass
class Hashed:
    batch: pa.RecordBatch
    keys: Keys
    hashes: Int64s

    @property
    def nbytes(self) -> int:
        return held_bytes(self.batch) + self.keys.nbytes + self.hashes.nbytes


class Hasher:
    def __init__(
        self, schema: pa.Schema, columns: Sequence[int], types: Sequence[pa.DataType] | None = None
    ) -> None:
        """Keys are cast to `types` first, so that unlike columns can be compared by value."""
        self.columns = list(columns)
        types = [schema.field(column).type for column in columns] if types is None else types
        self._schema = pa.schema([("key", each) for each in types])
        self._encoder = KeyEncoder(self._schema)

    def hash(self, batch: pa.RecordBatch, seed: int) -> Hashed:
        columns = list(map(widened, batch.select(self.columns).columns, self._schema.types))
        keys = self._encoder.encode(batch_of(self._schema, columns, batch.num_rows))
        return Hashed(batch, keys, hashes_of(keys, seed))


class _Slots(Record):
    """Each slot is empty, or has the high half of a hash above its key's number plus one."""

    start: Address
    bits: int


class KeyTable:
    """Numbers the distinct keys of some batches from 0, in the order that they first appear."""

    def __init__(self, batches: Sequence[Hashed]) -> None:
        most_keys = sum(batch.keys.count for batch in batches)
        bits = max(most_keys * 3 // 2, 1).bit_length()
        self._slot_array = np.zeros(1 << bits, np.int64)
        self._slots = _Slots(address_of(self._slot_array), bits)
        self._keys = Keys(0, batches[0].keys.width if batches else 0)
        data = allocate(sum(batch.keys.buffers[0].size for batch in batches))
        self._keys.hold(data, np.zeros(1 if self._keys.width else most_keys + 1, np.int64))
        self.numbers = list(map(self._insert, batches))
        """Of each row's key, by batch."""

    def __len__(self) -> int:
        return self._keys.count

    def _insert(self, batch: Hashed) -> Int64s:
        numbers = np.empty(batch.keys.count, np.int64)
        _insert(self._slots, self._keys, batch.keys, batch.hashes, numbers)
        return numbers


@inline
def _append(known: Keys, key: Address, size: int) -> None:
    start = known.count * size if known.width else load64(known.offsets + 8 * known.count)
    copy_padded(known.data + start, key, size, key + size + 16)
    known.count += 1
    if not known.width:
        store64(known.offsets + 8 * known.count, start + size)


@inline
def _is_known_as(known: Keys, number: int, key: Address, size: int) -> bool:
    other, other_size = key_at(known, number)
    if known.width == WORD_KEY_BYTES:
        return (load64(key) ^ load64(other)) | (load64(key + 1) ^ load64(other + 1)) == 0
    return compare_keys(key, size, other, other_size, 0) == 0


@kernel
def _insert(slots: _Slots, known: Keys, keys: Keys, hashes: Int64s, out: Int64s) -> None:
    start, shift, mask = slots.start, 64 - slots.bits, ~(-1 << slots.bits)
    for row in range(keys.count):
        prefetch(start + 8 * shift_right(hashes[min(row + _PREFETCH_ROWS, keys.count - 1)], shift))
        key, size = key_at(keys, row)
        slot, tag = shift_right(hashes[row], shift), hashes[row] & ~_NUMBER_MASK
        entry = load64(start + 8 * slot)
        while entry != 0:
            number = (entry & _NUMBER_MASK) - 1
            if entry & ~_NUMBER_MASK == tag and _is_known_as(known, number, key, size):
                break
            slot = (slot + 1) & mask
            entry = load64(start + 8 * slot)
        if entry == 0:
            _append(known, key, size)
            entry = tag | known.count
            store64(start + 8 * slot, entry)
        out[row] = (entry & _NUMBER_MASK) - 1


@kernel
def all_equal(keys: Keys, other: Keys) -> int:
    """Whether each of `keys` equals the first of `other`."""
    first, first_size = key_at(other, 0)
    for row in range(keys.count):
        key, size = key_at(keys, row)
        if compare_keys(key, size, first, first_size, 0) != 0:
            return 0
    return 1

"""Parquet's encodings of levels and of dictionary indices. All buffers here are padded."""

import pyarrow as pa

from spill.formats.parquet.shredding import PageContents
from spill.formats.varints import write_varint
from spill_kernels import Address, Record, inline, kernel
from spill_kernels.intrinsics import (
    compare_bytes,
    copy_bytes,
    equal_bytes,
    fill_bytes,
    load8,
    load32,
    load64,
    shift_right,
    store8,
    store32,
    store64,
    trailing_zeros,
    wrapping_add,
)
from spill_kernels.raw import allocate, fill, load_unsigned, low_bits, moved

_MAX_DICTIONARY_BYTES = 1 << 20
_MAX_DICTIONARY_ENTRIES = 1 << 17
# A shorter run is bit-packed with its neighbours.
_LEAST_RUN = 24
_GROUPS_PER_PACKED_RUN = 63  # Its header then takes one byte.
_MULTIPLIER = 0x2545F4914F6CDD1D


def encode_levels(levels: pa.Buffer, count: int, largest: int) -> pa.Buffer:
    """From a byte for each level to the hybrid of runs and bit-packing."""
    out = allocate(count + count // 8 + 16)
    size = _encode_levels(levels.address, count, largest.bit_length(), out.address)
    return moved(out, size, size)


@inline
def _run_length(at: Address, end: Address) -> int:
    length = 1
    while at + length < end:
        same = trailing_zeros(~equal_bytes(at + length - 1, at + length))
        length += same
        if same < 64:
            break
    return min(length, end - at)


@inline
def _pack_eight(word: int, bits: int) -> int:
    word = (word & 0x00FF00FF00FF00FF) | (shift_right(word, 8) & 0x00FF00FF00FF00FF) << bits
    word = (word & 0x0000FFFF0000FFFF) | (shift_right(word, 16) & 0x0000FFFF0000FFFF) << 2 * bits
    return (word & 0xFFFFFFFF) | shift_right(word, 32) << 4 * bits


@kernel
def _encode_levels(at: Address, count: int, bits: int, out: Address) -> int:
    start, end = out, at + count
    header, groups = out, 0
    while at < end:
        run = _run_length(at, end)
        if run >= _LEAST_RUN or at + run == end:
            out = write_varint(out, run << 1)
            store8(out, load8(at))
            at, out, groups = at + run, out + 1, 0
            continue
        if groups == 0 or groups == _GROUPS_PER_PACKED_RUN:
            header, out, groups = out, out + 1, 0
        store64(out, _pack_eight(load64(at) & low_bits(8 * min(end - at, 8)), bits))
        at, out, groups = at + 8, out + bits, groups + 1
        store8(header, groups << 1 | 1)
    return out - start


class _Table(Record):
    width: int  # Of a value, or 0 for byte arrays, which each start with their length.
    slots: Address  # u32: an entry's number plus one.
    slot_bits: int
    starts: Address  # u32: where each entry is in `entries`.
    entries: Address
    entry_count: int
    entry_bytes: int


def most_useful_entries(values: int) -> int:
    """With more, a dictionary and its indices are larger than the values. A few prove nothing."""
    return values * 9 // 10 if values > 1000 else values


class Dictionary:
    """The distinct values of a column chunk, in PLAIN encoding."""

    def __init__(self, width: int, expected_values: int, insists: bool) -> None:
        """If it `insists`, it goes on until it is full, however little the values repeat."""
        self._insists = insists
        most_entries = min(expected_values, _MAX_DICTIONARY_ENTRIES) + 1
        slot_bits = (2 * most_entries - 3).bit_length() + (most_entries < 4) * 3
        self._buffers = [
            allocate(size) for size in (4 << slot_bits, 4 * most_entries, _MAX_DICTIONARY_BYTES)
        ]
        slots, starts, entries = (buffer.address for buffer in self._buffers)
        self._table = _Table(width, fill(slots, 0, 4 << slot_bits), slot_bits, starts, entries)
        self.entry_count = self._entry_bytes = 0

    @property
    def entries(self) -> pa.Buffer:
        return self._buffers[2].slice(0, self._entry_bytes)

    def encode(self, page: PageContents) -> pa.Buffer | None:
        """The page's values as indices; or None if they repeat too little, after which stop."""
        count, table = page.value_count, self._table
        indices = self._indices = allocate(4 * count)
        new_entries = count if self._insists else most_useful_entries(count)
        most_entries = min(table.entry_count + new_entries, _MAX_DICTIONARY_ENTRIES)
        if not _find_indices(table, page.values.address, count, most_entries, indices.address):
            return None
        self.entry_count, self._entry_bytes = table.entry_count, table.entry_bytes
        return encode_indices(indices, table.entry_count)

    def latest_strings(self) -> pa.Buffer:
        """Those of the latest page, each just once."""
        indices, out = self._indices, allocate(self._entry_bytes)
        fill((is_seen := allocate(self.entry_count)).address, 0, self.entry_count)
        span = indices.address, indices.size // 4
        return out.slice(0, _copy_used(self._table, *span, is_seen.address, out.address))


def encode_indices(indices: pa.Buffer, entry_count: int) -> pa.Buffer:
    bits, count = max(entry_count - 1, 1).bit_length(), indices.size // 4
    out = allocate(bits * (count // 8 + 1) + count // 256 + 16)
    return out.slice(0, _pack_indices(indices.address, count, bits, out.address))


@inline
def _hash(at: Address, size: int) -> int:
    mixed = 0
    while size > 8:
        mixed = (mixed ^ shift_right(mixed, 32) ^ load64(at)) * _MULTIPLIER
        at, size = at + 8, size - 8
    return (mixed ^ shift_right(mixed, 32) ^ load64(at) & low_bits(8 * size)) * _MULTIPLIER


@inline
def _is_entry(start: Address, at: Address, size: int) -> bool:
    if (load64(start) ^ load64(at)) & low_bits(8 * size) != 0:
        return False
    if size <= 16:  # The first word has the length, so the rest of the entry is there.
        return size <= 8 or (load64(start + 8) ^ load64(at + 8)) & low_bits(8 * size - 64) == 0
    return compare_bytes(start, at, size) == 0


@inline
def _add_entry(table: _Table, slot: int, at: Address, size: int, most_entries: int) -> int:
    """Returns its number, or -1 if there is no room."""
    entry = table.entry_count
    if entry >= most_entries or table.entry_bytes + size > _MAX_DICTIONARY_BYTES:
        return -1
    store32(table.slots + 4 * slot, entry + 1)
    store32(table.starts + 4 * entry, table.entry_bytes)
    copy_bytes(table.entries + table.entry_bytes, at, size)
    table.entry_count, table.entry_bytes = entry + 1, table.entry_bytes + size
    return entry


@inline
def _find_strings(table: _Table, at: Address, count: int, most_entries: int, out: Address) -> int:
    slots, slot_bits, entries, starts = table.slots, table.slot_bits, table.entries, table.starts
    for index in range(count):
        size = 4 + load32(at)
        slot = shift_right(_hash(at, size), 64 - slot_bits)
        entry = load32(slots + 4 * slot) - 1
        while entry >= 0 and not _is_entry(entries + load32(starts + 4 * entry), at, size):
            slot = (slot + 1) & low_bits(slot_bits)
            entry = load32(slots + 4 * slot) - 1
        if entry < 0:
            entry = _add_entry(table, slot, at, size, most_entries)
            if entry < 0:
                return 0
        store32(out + 4 * index, entry)
        at += size
    return 1


@inline
def _find_numbers(
    table: _Table, at: Address, count: int, most_entries: int, out: Address, width: int
) -> int:
    """Ids and counts are close together, and so are their slots, which then never collide."""
    slots, bits, entries = table.slots, table.slot_bits, table.entries
    mask = low_bits(bits)
    for index in range(count):
        value = load_unsigned(at + index * width, width)
        slot = wrapping_add(value, shift_right((value >> bits) * _MULTIPLIER, 64 - bits)) & mask
        entry = load32(slots + 4 * slot) - 1
        while entry >= 0 and load_unsigned(entries + entry * width, width) != value:
            slot = (slot + (shift_right(value * _MULTIPLIER, 64 - bits) | 1)) & mask
            entry = load32(slots + 4 * slot) - 1
        if entry < 0:
            entry = _add_entry(table, slot, at + index * width, width, most_entries)
            if entry < 0:
                return 0
        store32(out + 4 * index, entry)
    return 1


@kernel
def _find_indices(table: _Table, at: Address, count: int, most_entries: int, out: Address) -> int:
    """Returns 0 if the dictionary would grow too large."""
    if table.width == 0:
        return _find_strings(table, at, count, most_entries, out)
    if table.width == 4:
        return _find_numbers(table, at, count, most_entries, out, 4)
    return _find_numbers(table, at, count, most_entries, out, 8)


@kernel
def _copy_used(table: _Table, indices: Address, count: int, is_seen: Address, out: Address) -> int:
    total = 0
    for position in range(count):
        entry = load32(indices + 4 * position)
        if load8(is_seen + entry) == 0:
            store8(is_seen + entry, 1)
            start = table.entries + load32(table.starts + 4 * entry)
            copy_bytes(out + total, start, 4 + load32(start))
            total += 4 + load32(start)
    return total


@kernel
def _pack_indices(indices: Address, count: int, bits: int, out: Address) -> int:
    start, done = out, 0
    fill_bytes(indices + 4 * count, 0, 32)  # The last group is filled up with zeros.
    store8(out, bits)
    out += 1
    while done < count:
        groups = min((count - done + 7) >> 3, _GROUPS_PER_PACKED_RUN)
        store8(out, groups << 1 | 1)
        out += 1
        for group in range(groups):
            at, pending, pending_bits = indices + 4 * (done + 8 * group), 0, 0
            for pair in range(4):
                both = load64(at + 8 * pair)
                pending |= ((both & 0xFFFFFFFF) | shift_right(both, 32) << bits) << pending_bits
                pending_bits += 2 * bits
                store64(out, pending)
                out += pending_bits >> 3
                pending, pending_bits = pending >> (pending_bits & ~7), pending_bits & 7
        done += 8 * groups
    return out - start

"""The stable order of rows, by their keys.

Each row becomes one word: a window on its key above its place. The window has only those bits in
which the keys differ, so several short columns fit in one. Rows whose windows are equal get a new
window further into their keys, and are sorted by radix.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spill.batches.copying import ROW_BITS, ROW_MASK
from spill_kernels import Address, Int64s, Record, address_of, helper, inline, kernel
from spill_kernels.intrinsics import (
    byte_swap,
    copy_bytes,
    count_ones,
    fill_bytes,
    leading_zeros,
    load64,
    shift_right,
    step,
    store64,
)
from spill_kernels.raw import low_bits
from spill_rowformat.hashes import mix
from spill_rowformat.keys import Keys, compare_keys, key_at, key_word

# What sorting takes for each row: its pick, two words, and a share of the pending ties.
SORTING_BYTES = 26

_FEW_ROWS = 24
_MAX_DIGIT_BITS = 12
_SCANNED_WORDS = 4
_MAX_FIELDS = 8
# Splitters drawn from this many rows of each stretch make stretches that vary by a fifth or so.
_SAMPLES_PER_SPLITTER = 24


class _Sorting(Record):
    picks: Address
    words: Address
    spare: Address
    counts: Address
    ties: Address  # The picks, count and depth of each that is pending.
    count: int
    depth: int  # Up to which the windows cover every difference; or -1, if to the end.


class KeySources(NamedTuple):
    """The keys of several batches, whose rows are told by picks."""

    records: Int64s
    """A row for each, with the fields of `Keys`."""
    owner: object

    @classmethod
    def of(cls, keys: Sequence[Keys]) -> "KeySources":
        return cls(np.frombuffer(bytearray().join(keys), np.int64).reshape(-1, 4), list(keys))

    @classmethod
    def split(cls, keys: Keys, counts: Int64s) -> "KeySources":
        """Consecutive stretches of some keys, each as a source."""
        starts, widths = counts.cumsum() - counts, np.full_like(counts, keys.width)
        fields = counts, widths, keys.offsets + 8 * starts, keys.data + keys.width * starts
        return cls(np.stack(fields, axis=1), keys)

    @property
    def counts(self) -> Int64s:
        return self.records[:, 0].copy()

    @property
    def first(self) -> Keys:
        return Keys.from_buffer(self.records.data)

    def sort(self, picks: Int64s) -> Int64s:
        """In place. Equal keys keep their order."""
        if (count := len(picks)) < 2:
            return picks
        words, spare = np.empty((2, count), np.int64)
        counts = np.empty(min(1 << _MAX_DIGIT_BITS, 2 * count), np.int64)
        fields = np.empty(3 * _MAX_FIELDS + _SCANNED_WORDS, np.int64)
        ties = np.empty(3 * (count // _FEW_ROWS + 1), np.int64)
        buffers = map(address_of, (picks, words, spare, counts, ties))
        sorting = _Sorting(*buffers, count)
        _start_sorting(self.first, sorting, fields)
        words.sort()  # With vector instructions, which only pay for many words at once.
        _finish_sorting(self.first, sorting, fields)
        return picks

    def rows_before(self, pick: int, starts: Int64s, stops: Int64s) -> Int64s:
        """For sorted sources: where in each stretch this row would go. Sources break ties."""
        found = np.empty_like(starts)
        _search(self.first, len(starts), pick, starts, stops, found)
        return found

    def splitters(self, starts: Int64s, stops: Int64s, weights: Int64s, parts: int) -> list[int]:
        """Picks at which sorted stretches fall into parts of much the same weight."""
        if parts < 2:
            return []
        samples = np.empty(parts * _SAMPLES_PER_SPLITTER, np.int64)
        _sample(starts, stops, weights, int(weights.sum()), len(samples), samples)
        chosen = self.sort(samples)[_SAMPLES_PER_SPLITTER::_SAMPLES_PER_SPLITTER]
        return list(dict.fromkeys(chosen.tolist()))

    def merged(self, starts: Int64s, stops: Int64s, step_rows: int) -> Iterator[Int64s]:
        """The picks of sorted stretches in order, about `step_rows` at a time."""
        counts = stops - starts
        parts = -(-int(counts.sum()) // max(step_rows, 8 * len(starts)))
        splitters = self.splitters(starts, stops, counts, parts)
        cuts = (self.rows_before(pick, starts, stops) for pick in splitters)
        for low, high in itertools.pairwise(itertools.chain([starts], cuts, [stops])):
            if count := int((high - low).sum()):
                _list_picks(low, high, len(low), picks := np.empty(count, np.int64))
                yield self.sort(picks)


def sorted_rows(keys: Keys) -> Int64s:
    return KeySources.of([keys]).sort(np.arange(keys.count))


@inline
def _key_of(sources: Keys, pick: int) -> tuple[Address, int]:
    return key_at(step(sources, pick >> ROW_BITS), pick & ROW_MASK)


@inline
def _compare(sources: Keys, pick: int, other_pick: int, depth: int) -> int:
    key, size = _key_of(sources, pick)
    other, other_size = _key_of(sources, other_pick)
    return compare_keys(key, size, other, other_size, depth)


@kernel
def _list_picks(starts: Int64s, stops: Int64s, count: int, out: Int64s) -> None:
    done = 0
    for source in range(count):
        for row in range(starts[source], stops[source]):
            out[done] = source << ROW_BITS | row
            done += 1


@kernel
def _sample(
    starts: Int64s, stops: Int64s, weights: Int64s, total: int, count: int, out: Int64s
) -> None:
    """One row from each stratum, at random: at even steps, like sources would give like keys."""
    source, before = 0, 0
    for index in range(count):
        place = min(int((index + (mix(index) & 0xFFFF) / 0x10000) * total / count), total - 1)
        while place >= before + weights[source]:
            before += weights[source]
            source += 1
        rows = stops[source] - starts[source]
        row = min(int((place - before) / weights[source] * rows), rows - 1)
        out[index] = source << ROW_BITS | starts[source] + row


@kernel
def _search(
    sources: Keys, count: int, pick: int, starts: Int64s, stops: Int64s, out: Int64s
) -> None:
    for source in range(count):
        low, high = starts[source], stops[source]
        while low < high:
            middle = (low + high) >> 1
            other = source << ROW_BITS | middle
            order = _compare(sources, other, pick, 0)
            if order < 0 or (order == 0 and other < pick):
                low = middle + 1
            else:
                high = middle
        out[source] = low


@helper
def _insert_by_key(sources: Keys, picks: Address, count: int, depth: int) -> None:
    for index in range(1, count):
        at, pick = picks + 8 * index, load64(picks + 8 * index)
        while at > picks and _compare(sources, pick, load64(at - 8), depth) < 0:
            store64(at, load64(at - 8))
            at -= 8
        store64(at, pick)


@helper
def _radix_sort(words: Address, spare: Address, counts: Address, count: int, low: int) -> None:
    """Stable, on the bits from `low` up, but leaves each stretch of a few rows unsorted."""
    first, differing = load64(words), 0
    for index in range(count):
        differing |= load64(words + 8 * index) ^ first
    if differing >> low == 0:
        return
    top = 64 - leading_zeros(differing)
    bits = min(63 - leading_zeros(count), _MAX_DIGIT_BITS, top - low)
    shift, mask = top - bits, low_bits(bits)
    fill_bytes(counts, 0, 8 << bits)
    for index in range(count):
        counter = counts + 8 * (load64(words + 8 * index) >> shift & mask)
        store64(counter, load64(counter) + 1)
    place, most = spare, 0
    for digit in range(1 << bits):
        size = load64(counts + 8 * digit)
        store64(counts + 8 * digit, place)
        place, most = place + 8 * size, max(most, size)
    for index in range(count):
        word = load64(words + 8 * index)
        counter = counts + 8 * (word >> shift & mask)
        store64(load64(counter), word)
        store64(counter, load64(counter) + 8)
    copy_bytes(words, spare, 8 * count)

    start = 0 if most > _FEW_ROWS // 2 and shift > low else count
    while start < count:
        digit, stop = load64(words + 8 * start) >> shift, start + 1
        while stop < count and load64(words + 8 * stop) >> shift == digit:
            stop += 1
        if stop - start > _FEW_ROWS // 2:
            _radix_sort(words + 8 * start, spare, counts, stop - start, low)
        start = stop


@inline
def _insert_words(words: Address, count: int) -> None:
    for index in range(1, count):
        at, word = words + 8 * index, load64(words + 8 * index)
        while at > words and word < load64(at - 8):
            store64(at, load64(at - 8))
            at -= 8
        store64(at, word)


@inline
def _word_of(sources: Keys, pick: int, at: int, width: int) -> int:
    """Eight bytes of a key, as a number. Past a fixed width, they are not its own."""
    if width:
        data = step(sources, pick >> ROW_BITS).data
        return byte_swap(load64(data + (pick & ROW_MASK) * width + at))
    key, size = _key_of(sources, pick)
    return key_word(key, size, at)


@inline
def _differing_bits(sources: Keys, picks: Address, count: int, at: int, width: int) -> int:
    expected, differing = _word_of(sources, load64(picks), at, width), 0
    for index in range(count):
        differing |= _word_of(sources, load64(picks + 8 * index), at, width) ^ expected
    return differing & ~low_bits(8 * max(at + 8 - width, 0)) if width else differing


@inline
def _find_differences(sources: Keys, picks: Address, count: int, depth: int, out: Int64s) -> int:
    """The bits in which some keys differ, of the next few words. Returns the longest's size.

    Once there are enough for a window, it says that all the rest differ.
    """
    width = longest = sources.width
    for index in range(0 if width else count):
        longest = max(longest, _key_of(sources, load64(picks + 8 * index))[1])
    found = 0
    for word in range(_SCANNED_WORDS):
        at, differing = depth + 8 * word, 0
        if found >= leading_zeros(count) - 1:
            differing = -1 if at < longest else 0
        elif at < longest and width:
            differing = _differing_bits(sources, picks, count, at, width)
        elif at < longest:
            differing = _differing_bits(sources, picks, count, at, 0)
        out[3 * _MAX_FIELDS + word], found = differing, found + count_ones(differing)
    return longest


@inline
def _choose_fields(fields: Int64s, depth: int, room: int) -> tuple[int, int]:
    """Lists the stretches of differing bits that fit, each as its word, shift and size.

    Returns their number, and the depth before which they cover every difference.
    """
    found = 0
    for word in range(_SCANNED_WORDS):
        at, differing = depth + 8 * word, fields[3 * _MAX_FIELDS + word]
        while differing:
            top = 64 - leading_zeros(differing)
            if not room or found == _MAX_FIELDS:
                return found, at + ((64 - top) >> 3)
            bottom = top - 1  # A field goes on over gaps of less than a byte.
            while bottom and shift_right(differing, max(bottom - 8, 0)) & low_bits(min(bottom, 8)):
                bottom -= 1
            size = min(top - bottom, room)
            fields[3 * found], fields[3 * found + 1], fields[3 * found + 2] = at, top - size, size
            found, room, differing = found + 1, room - size, differing & low_bits(top - size)
    return found, depth + 8 * _SCANNED_WORDS


@inline
def _add_field(
    sources: Keys, sorting: _Sorting, fields: Int64s, field: int, place: int, width: int
) -> None:
    picks, words, at, shift = sorting.picks, sorting.words, fields[3 * field], fields[3 * field + 1]
    mask = low_bits(fields[3 * field + 2])
    for index in range(sorting.count):
        bits = _word_of(sources, load64(picks + 8 * index), at, width) >> shift & mask
        store64(words + 8 * index, (load64(words + 8 * index) if field else index) | bits << place)


@helper
def _take_windows(sources: Keys, sorting: _Sorting, fields: Int64s) -> int:
    """Returns how many of each word's bits are its place."""
    count, width = sorting.count, sources.width
    longest = _find_differences(sources, sorting.picks, count, sorting.depth, fields)
    low, place = 64 - leading_zeros(count), 63
    found, depth = _choose_fields(fields, sorting.depth, place - low)
    sorting.depth = depth if depth < longest else -1
    for index in range(0 if found else count):
        store64(sorting.words + 8 * index, index)
    for field in range(found):
        place -= fields[3 * field + 2]
        if width:
            _add_field(sources, sorting, fields, field, place, width)
        else:
            _add_field(sources, sorting, fields, field, place, 0)
    return low


@helper
def _follow_words(sources: Keys, sorting: _Sorting, pending: Address) -> Address:
    """Put the picks in their words' order, sort small ties, and add large ones to the pending."""
    picks, words, spare, count = sorting.picks, sorting.words, sorting.spare, sorting.count
    low, depth = 64 - leading_zeros(count), sorting.depth
    for index in range(count):
        store64(spare + 8 * index, load64(picks + 8 * (load64(words + 8 * index) & ~(-1 << low))))
    copy_bytes(picks, spare, 8 * count)
    start = 0 if depth >= 0 else count
    while start < count:
        window, stop = load64(words + 8 * start) >> low, start + 1
        while stop < count and load64(words + 8 * stop) >> low == window:
            stop += 1
        if stop - start >= _FEW_ROWS:
            store64(pending, picks + 8 * start)
            store64(pending + 8, stop - start)
            store64(pending + 16, depth)
            pending += 24
        elif stop - start > 1:
            _insert_by_key(sources, picks + 8 * start, stop - start, depth)
        start = stop
    return pending


@kernel
def _start_sorting(sources: Keys, sorting: _Sorting, fields: Int64s) -> None:
    _take_windows(sources, sorting, fields)


@kernel
def _finish_sorting(sources: Keys, sorting: _Sorting, fields: Int64s) -> None:
    pending = _follow_words(sources, sorting, sorting.ties)
    while pending > sorting.ties:
        pending -= 24
        sorting.picks, sorting.count = load64(pending), load64(pending + 8)
        sorting.depth = load64(pending + 16)
        low = _take_windows(sources, sorting, fields)
        _radix_sort(sorting.words, sorting.spare, sorting.counts, sorting.count, low)
        _insert_words(sorting.words, sorting.count)
        pending = _follow_words(sources, sorting, pending)

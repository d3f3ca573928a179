"""The rows of one side, in memory and indexed by key. Any number of threads may probe it.

Each bucket has a region of the slots, so threads can build it together. A slot is empty, or has
some bits of a hash above a link to its key's first row; each row links to its key's next.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.copying import ROW_BITS
from spill.batches.slabs import Sources
from spill.execution.hashing import Hashed, bucket_of
from spill.execution.join.sides import Output, Side
from spill.execution.sort.order import KeySources
from spill_kernels import Address, Int64s, Record, address_of, inline, kernel
from spill_kernels.intrinsics import load8, load64, prefetch, shift_right, step, store8, store64
from spill_rowformat.keys import Keys, compare_keys, key_at
from spill_rowformat.plain.converter import running_totals
from spill_rowformat.type_tree import BoundBatch

# For each row, besides its key: its hash, its link, and a slot and a half.
ROW_BYTES = 28
# A link is 1 + (source << _LINK_ROW_BITS | row), and 0 is none.
_LINK_ROW_BITS, _LINK_BITS = 22, 46
_PREFETCH_ROWS = 12
_PAIR_BYTES = 96


class _Index(Record):
    slots: Address
    regions: Address  # The first slot of each.
    region_count: int
    links: Address  # An address for each source, as are these two.
    hashes: Address
    flags: Address  # 0 if rows need not remember their matches.


class _Cursor(Record):
    row: int
    link: int


class JoinTable:
    def __init__(self, side: Side, sources: Sequence[BoundBatch], starts: Int64s) -> None:
        """`starts` has a row for each source: where each of its buckets starts."""
        assert starts.max(initial=0) < 1 << _LINK_ROW_BITS, "a batch has far fewer rows"
        self.side, self._starts, self._bound = side, starts, sources
        self.sources = Sources.of([*sources, side.null_row])
        self.hashed: list[Hashed | None] = [None] * len(sources)
        """Set each before `index` is called."""
        self._regions = running_totals(np.diff(starts).sum(axis=0) * 3 // 2 + 1)
        firsts = running_totals(starts[:, -1])
        self._slots, self._links = np.zeros(self._regions[-1], np.int64), np.empty(firsts[-1], int)
        self._addresses = np.zeros((3, len(sources)), np.int64)
        self._addresses[0] = self._links.ctypes.data + 8 * firsts[:-1]
        self._addresses[2] = [source.nodes[-1].values for source in sources]
        self._index = _Index(
            address_of(self._slots), address_of(self._regions), starts.shape[1] - 1
        )
        self._index.links, self._index.hashes, flags = map(address_of, self._addresses)
        self._index.flags = flags * side.has_flag

    @classmethod
    def of(cls, side: Side, batches: list[Hashed]) -> "JoinTable":
        """Built on this thread. Their flags will be written to."""
        starts = np.array([(0, each.keys.count) for each in batches])
        table = cls(side, [side.tree.bind(each.batch) for each in batches], starts)
        table.hashed[:] = batches
        table.take_keys()
        table.index(range(1))
        return table

    def batch(self, source: int) -> pa.RecordBatch:
        return self._bound[source].batch

    def take_keys(self) -> None:
        hashed = list(filter(None, self.hashed))
        self._keys = KeySources.of([each.keys for each in hashed])
        self._addresses[1] = [address_of(each.hashes) for each in hashed]

    def index(self, buckets: range) -> None:
        count = len(self.hashed)
        _insert(self._index, self._keys.first, self._starts, count, buckets.start, buckets.stop)

    def join(
        self, other: Side, batch: Hashed, output: Output, batch_bytes: int, emits_lone_rows: bool
    ) -> Iterator[pa.RecordBatch]:
        """The output for one batch of the other side, in its order."""
        heads = np.empty(batch.keys.count, np.int64)
        _find(self._index, self._keys.first, batch.keys, batch.hashes, heads)
        if (nulls := other.null_keys(batch.batch)) is not None:
            heads[nulls] = 0
        lone = np.zeros(len(heads), np.int64)
        if other.has_flag and emits_lone_rows:
            lone[:] = other.alone((heads != 0) | other.flags(batch.batch))
        if self.side.has_flag:
            _mark(self._index, heads, len(heads))
        if not output.has_pairs:
            heads.fill(0)

        own, cursor = Sources.of([other.tree.bind(batch.batch)]), _Cursor(-1, 0)
        room, no_pick = batch_bytes // _PAIR_BYTES + 1, len(self.hashed) << ROW_BITS
        del batch
        while True:
            rows, picks = np.empty((2, room), np.int64)
            count = _pair_up(
                self._index, cursor, heads, lone, len(heads), no_pick, room, rows, picks
            )
            if not count:
                return
            yield from output.batches(
                other, (own, rows[:count]), (self.sources, picks[:count]), batch_bytes
            )


@inline
def _place(link: int) -> tuple[int, int]:
    return (link - 1) >> _LINK_ROW_BITS, (link - 1) & ~(-1 << _LINK_ROW_BITS)


@inline
def _next_link_at(index: _Index, link: int) -> Address:
    source, row = _place(link)
    return load64(index.links + 8 * source) + 8 * row


@inline
def _first_slot(index: _Index, value: int) -> tuple[Address, Address, Address]:
    """With the start and the end of its region."""
    region = index.regions + 8 * bucket_of(value, index.region_count)
    start, size = index.slots + 8 * load64(region), load64(region + 8) - load64(region)
    return start + 8 * (shift_right(value, 33) * size >> 31), start, start + 8 * size


@inline
def _slot_of(index: _Index, known: Keys, key: Address, size: int, value: int) -> Address:
    """The one that has this key, or else the empty one where it belongs."""
    slot, start, end = _first_slot(index, value)
    entry = load64(slot)
    while entry != 0:
        if (entry ^ value << _LINK_BITS) >> _LINK_BITS == 0:
            source, row = _place(entry & ~(-1 << _LINK_BITS))
            other, other_size = key_at(step(known, source), row)
            if compare_keys(key, size, other, other_size, 0) == 0:
                break
        slot = slot + 8 if slot + 8 < end else start
        entry = load64(slot)
    return slot


@kernel
def _insert(
    index: _Index, known: Keys, starts: Int64s, sources: int, first: int, stop: int
) -> None:
    """Backwards, so that each key's rows are linked in order."""
    for bucket in range(first, stop):
        for source in range(sources - 1, -1, -1):
            at = source * (index.region_count + 1) + bucket
            hashes = load64(index.hashes + 8 * source)
            for row in range(starts[at + 1] - 1, starts[at] - 1, -1):
                key, size = key_at(step(known, source), row)
                value, link = load64(hashes + 8 * row), 1 + (source << _LINK_ROW_BITS | row)
                slot = _slot_of(index, known, key, size, value)
                store64(_next_link_at(index, link), load64(slot) & ~(-1 << _LINK_BITS))
                store64(slot, value << _LINK_BITS | link)


@kernel
def _find(index: _Index, known: Keys, keys: Keys, hashes: Int64s, out: Int64s) -> None:
    for row in range(keys.count):
        prefetch(_first_slot(index, hashes[min(row + _PREFETCH_ROWS, keys.count - 1)])[0])
        key, size = key_at(keys, row)
        out[row] = load64(_slot_of(index, known, key, size, hashes[row])) & ~(-1 << _LINK_BITS)


@kernel
def _mark(index: _Index, heads: Int64s, count: int) -> None:
    """A key's rows are marked together, so one that is marked already ends the walk."""
    for position in range(count):
        link = heads[position]
        while link:
            source, row = _place(link)
            flag = load64(index.flags + 8 * source) + row
            link = 0 if load8(flag) else load64(_next_link_at(index, link))
            store8(flag, 1)


@kernel
def _pair_up(
    index: _Index,
    cursor: _Cursor,
    heads: Int64s,
    lone: Int64s,
    count: int,
    no_pick: int,
    room: int,
    rows: Int64s,
    picks: Int64s,
) -> int:
    row, link, done = cursor.row, cursor.link, 0
    while done < room and (link or row + 1 < count):
        if link:
            source, its_row = _place(link)
            rows[done], picks[done] = row, source << ROW_BITS | its_row
            link, done = load64(_next_link_at(index, link)), done + 1
        else:
            row += 1
            ahead = heads[min(row + _PREFETCH_ROWS, count - 1)]
            if ahead:
                prefetch(_next_link_at(index, ahead))
            rows[done], picks[done] = row, no_pick
            link, done = heads[row], done + lone[row]
    cursor.row, cursor.link = row, link
    return done

"""A stable k-way merge of sorted streams of batches, by a tree of losers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spill.batches.gather import ROW_BITS, RowsPerBatch, gather, mean_row_bytes
from spill.batches.sizing import held_bytes
from spill_kernels import Int64s, Record, address_of, helper, inline, kernel
from spill_kernels.intrinsics import load64, prefetch, record_at, step
from spill_kernels.raw import SIGN_BIT
from spill_rowformat.keys import Keys, compare_keys, key_at, key_word
from spill_rowformat.type_tree import BoundBatch

# Batches whose rows are all picked stay in memory until those rows are gathered.
MAX_SPENT_BATCHES = 4
_AFTER_EVERY_KEY = ~SIGN_BIT


@dataclass
class SortedBatch:
    bound: BoundBatch
    keys: Keys
    rows: Int64s | None = None
    """The row of each key, if the rows themselves have not been put in order."""

    @property
    def nbytes(self) -> int:
        row_bytes = 0 if self.rows is None else self.rows.nbytes
        return held_bytes(self.bound.batch) + self.keys.nbytes + row_bytes


class _Cursor(Record):
    keys: int  # The address of its batch's Keys, or 0 when the stream has ended.
    rows: int  # The address of its batch's `rows`, or 0.
    row: int
    source: int  # Its batch's place among those that picks refer to.


class Merge:
    """Equal keys come out in the order of their streams. No batch may be empty."""

    def __init__(
        self, streams: Sequence[Iterator[SortedBatch]], target_bytes: int, limit: int | None = None
    ) -> None:
        self._streams, self._target_bytes = streams, target_bytes
        self._rows_left = 2**63 if limit is None else limit
        self._cursors = _Cursor.table(len(streams))
        self._tree = np.empty((2, 2 * len(streams)), np.int64)
        self._current: dict[int, SortedBatch] = {}
        self._sources: list[BoundBatch] = []
        self._picks = np.empty(0, np.int64)
        self._exhausted = list(range(len(streams)))
        self._rows: RowsPerBatch | None = None

    def __iter__(self) -> "Merge":
        return self

    def __next__(self) -> pa.RecordBatch:
        if not len(self._picks):
            self._pick()
        if self._rows is None or not len(self._picks):
            raise StopIteration
        batch = gather(self._sources, self._picks, self._target_bytes)
        self._rows.observe(batch)
        self._picks = self._picks[batch.num_rows :]
        return batch

    def _pick(self) -> None:
        self._sources = []
        for stream, batch in self._current.items():
            self._add_source(stream, batch)
        self._advance()
        if not self._current:
            return
        self._rows = self._rows or RowsPerBatch(self._target_bytes, mean_row_bytes(self._sources))
        picks = np.empty(min(int(self._rows), self._rows_left), np.int64)
        count = 0
        while self._current:
            like = next(iter(self._current.values())).keys
            words, losers = self._tree
            count += _merge(
                like,
                self._cursors[0],
                len(self._streams),
                words,
                losers,
                picks[count:],
                len(picks) - count,
            )
            stream = int(losers[0])
            if self._cursors[stream].row == self._current[stream].keys.count:
                self._exhausted.append(stream)
            if count == len(picks) or len(self._sources) - len(self._current) >= MAX_SPENT_BATCHES:
                break
            self._advance()
        self._picks = picks[:count]
        self._rows_left -= count

    def _advance(self) -> None:
        while self._exhausted:
            stream = self._exhausted[-1]
            self._current.pop(stream, None)
            batch = next(self._streams[stream], None)
            self._cursors[stream] = _Cursor(keys=0 if batch is None else batch.keys.address)
            if batch is not None:
                self._current[stream] = batch
                self._add_source(stream, batch)
            self._exhausted.pop()

    def _add_source(self, stream: int, batch: SortedBatch) -> None:
        self._cursors[stream].source = len(self._sources)
        self._cursors[stream].rows = 0 if batch.rows is None else address_of(batch.rows)
        self._sources.append(batch.bound)


@inline
def _head_word(like: Keys, cursor: _Cursor) -> int:
    """The start of a cursor's key, in a form that signed comparison orders."""
    if cursor.keys == 0:
        return _AFTER_EVERY_KEY
    key, size = key_at(record_at(like, cursor.keys), cursor.row)
    prefetch(key + 128)  # There are more streams than the processor can follow by itself.
    return key_word(key, size, 0) ^ SIGN_BIT


@helper
def _wins_tie(like: Keys, cursors: _Cursor, stream: int, other_stream: int) -> bool:
    cursor, other = step(cursors, stream), step(cursors, other_stream)
    if cursor.keys == 0:
        return False
    key, size = key_at(record_at(like, cursor.keys), cursor.row)
    other_key, other_size = key_at(record_at(like, other.keys), other.row)
    order = compare_keys(key, size, other_key, other_size, 8)
    return order < 0 or (order == 0 and stream < other_stream)


@inline
def _build_tree(like: Keys, cursors: _Cursor, count: int, words: Int64s, losers: Int64s) -> None:
    """Node n plays the winners of 2n and 2n + 1, and stream s is leaf `count + s`."""
    for stream in range(count):
        losers[count + stream], words[count + stream] = (
            stream,
            _head_word(like, step(cursors, stream)),
        )
    for node in range(count - 1, 0, -1):  # First each node's winner,
        left, right = 2 * node, 2 * node + 1
        if words[left] == words[right]:
            winner = left if _wins_tie(like, cursors, losers[left], losers[right]) else right
        else:
            winner = left if words[left] < words[right] else right
        losers[node], words[node] = losers[winner], words[winner]
    losers[0] = losers[1]
    for node in range(1, count):  # then, from the top, the other player.
        loser = 2 * node + (losers[2 * node] == losers[node])
        losers[node], words[node] = losers[loser], words[loser]


@kernel
def _merge(
    like: Keys,
    cursors: _Cursor,
    count: int,
    words: Int64s,
    losers: Int64s,
    picks: Int64s,
    wanted: int,
) -> int:
    """Pick rows until there are enough or a batch runs out. Leaves its stream in `losers[0]`."""
    _build_tree(like, cursors, count, words, losers)
    winner = losers[0]
    for picked in range(wanted):
        cursor = step(cursors, winner)
        row = load64(cursor.rows + 8 * cursor.row) if cursor.rows else cursor.row
        picks[picked] = cursor.source << ROW_BITS | row
        cursor.row += 1
        if cursor.row == record_at(like, cursor.keys).count:
            losers[0] = winner
            return picked + 1
        word, node = _head_word(like, cursor), (count + winner) >> 1
        while node != 0:
            rival, rival_word = losers[node], words[node]
            rival_wins = rival_word < word
            if rival_word == word:
                rival_wins = _wins_tie(like, cursors, rival, winner)
            # The outcome is a coin toss, so swap with a mask rather than a branch.
            mask = -int(rival_wins)
            streams, both_words = (rival ^ winner) & mask, (rival_word ^ word) & mask
            losers[node], words[node] = rival ^ streams, rival_word ^ both_words
            winner, word = winner ^ streams, word ^ both_words
            node >>= 1
    losers[0] = winner
    return wanted

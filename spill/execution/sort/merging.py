"""Sorted stretches of several sources, and their rows in one order.

They are not merged row by row: they are cut at common keys into steps that fit in the processor's
cache, and each step is sorted by radix.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.copying import ROW_BITS
from spill.batches.gather import Picked, take
from spill.batches.sizing import held_bytes
from spill.batches.slabs import SlabFormat, Sources
from spill.execution.sort.order import SORTING_BYTES, KeySources, sorted_rows
from spill.execution.sort.runs import FencedSlabs, Range
from spill.runtime.runs import Run, RunFormat
from spill_kernels import Int64s
from spill_rowformat.keys import KeyEncoder, Keys
from spill_rowformat.type_tree import BoundBatch

# For each row of a step, besides sorting it: its size, a place for a cut, and its items' picks.
_STEP_ROW_BYTES = SORTING_BYTES + 32
# A row whose buffers are any larger than this is a slice, and a copy lets go of the rest.
_SPARE = 1.1


class SortedChunk(NamedTuple):
    rows: BoundBatch
    keys: Keys
    nbytes: int


@dataclass(frozen=True)
class SortedStretches:
    sources: Sources
    keys: KeySources
    starts: Int64s
    stops: Int64s

    @classmethod
    def of(cls, chunks: Sequence[SortedChunk]) -> "SortedStretches":
        keys = KeySources.of([chunk.keys for chunk in chunks])
        sources = Sources.of([chunk.rows for chunk in chunks])
        return cls(sources, keys, np.zeros(len(chunks), np.int64), keys.counts)

    @property
    def row_count(self) -> int:
        return int((self.stops - self.starts).sum())

    def sizes(self) -> Int64s:
        """Of each stretch."""
        firsts = np.arange(len(self.starts)) << ROW_BITS | self.starts
        return Picked(self.sources, firsts, self.stops - self.starts).sizes

    def cut_at(self, pick: int) -> tuple["SortedStretches", "SortedStretches"]:
        """The rows before this one, and the rest."""
        cuts = self.keys.rows_before(pick, self.starts, self.stops)
        return replace(self, stops=cuts), replace(self, starts=cuts)

    def batches(self, batch_bytes: int, limit: int | None = None) -> Iterator[pa.RecordBatch]:
        for picks in self._steps(batch_bytes, limit):
            yield from Picked(self.sources, picks).batches(batch_bytes)

    def slabs(self, batch_bytes: int, slab_bytes: int, limit: int | None) -> Iterator[FencedSlabs]:
        """About a batch of them at a time."""
        for picks in self._steps(batch_bytes, limit):
            picked = Picked(self.sources, picks)
            for bounds in picked.grouped(picked.bounds(slab_bytes), batch_bytes):
                yield FencedSlabs.of(picked.slabs(bounds), self.keys, picks[bounds[:-1]])

    def _steps(self, batch_bytes: int, limit: int | None) -> Iterator[Int64s]:
        left = self.row_count if limit is None else limit
        for picks in self.keys.merged(self.starts, self.stops, batch_bytes // _STEP_ROW_BYTES + 1):
            yield picks[:left]
            if (left := left - len(picks)) <= 0:
                return


class Ordering:
    """Puts batches of one schema in the order of some of its columns."""

    def __init__(self, run_format: RunFormat, keys: Sequence[tuple[int, bool]]) -> None:
        """`keys` are columns, each with whether it descends."""
        self._format, self._columns = run_format, [column for column, _ in keys]
        self._key_slabs = SlabFormat(run_format.tree, self._columns)
        self._encoder = KeyEncoder(self._key_slabs.schema, [descends for _, descends in keys])

    def sort(self, batch: pa.RecordBatch, limit: int | None) -> SortedChunk:
        """Rows are moved now, while they are in the cache, so that later steps read in order."""
        if batch.num_rows == 1 and batch.get_total_buffer_size() < _SPARE * batch.nbytes:
            return self.chunk(batch)  # It may be huge, and has room for only so many copies.
        order = sorted_rows(self._encoder.encode(batch.select(self._columns)))[:limit]
        return self.chunk(take([self._format.tree.bind(batch)], order))

    def chunk(self, batch: pa.RecordBatch) -> SortedChunk:
        """Of rows that are in order."""
        keys = self._encoder.encode(batch.select(self._columns))
        return SortedChunk(self._format.tree.bind(batch), keys, held_bytes(batch) + keys.nbytes)

    def load(self, wanted: Range) -> SortedStretches:
        stretches = self._whole(wanted.stretches)
        if wanted.last is not None:
            stretches = stretches.cut_at(wanted.last << ROW_BITS)[0]
        return stretches.cut_at(wanted.first << ROW_BITS)[1]

    def first_key(self, run: Run, slab: int) -> bytes:
        row = Picked(
            self._format.load([(run, slab, slab + 1)]), np.arange(1), None, self._key_slabs
        )
        return self._encoder.encode(row.batch()).bytes_at(0)

    def _whole(self, stretches: list[tuple[Run, int, int]]) -> SortedStretches:
        sources = self._format.load(stretches)
        counts = np.fromiter(itertools.chain(*(run.rows[a:b] for run, a, b in stretches)), np.int64)
        columns = Picked(sources, np.arange(len(counts)) << ROW_BITS, counts, self._key_slabs)
        keys = KeySources.split(self._encoder.encode(columns.batch()), counts)
        return SortedStretches(sources, keys, np.zeros_like(counts), counts)

"""Rows divided by the hash of their keys, so that a task can have all the rows of some keys."""

import array
import collections
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.buckets import picks_by_bucket
from spill.batches.copying import ROW_BITS
from spill.batches.gather import Picked, take
from spill.batches.sizing import held_bytes
from spill.batches.slabs import Sources
from spill.execution.hashing import Hashed, Hasher, all_equal, buckets_of
from spill.runtime.job import Job
from spill.runtime.runs import Run
from spill.runtime.store import Store
from spill.runtime.tasks import Task
from spill_kernels import Int64s
from spill_rowformat.keys import Keys
from spill_rowformat.type_tree import BoundBatch

# Each level uses a fresh hash, so distinct keys are apart long before this.
_MAX_DEPTH = 48
# Listing and measuring a chunk's stretches takes this many words for each.
_WORDS_PER_STRETCH = 6
_READING_BATCHES = 2


class BucketChunk(NamedTuple):
    rows: BoundBatch
    starts: Int64s
    """Of each bucket's rows."""
    nbytes: int


class BucketRun(Run):
    """No slab has rows of two buckets."""

    starts: Int64s
    """Of each bucket's slabs."""

    @property
    def index_bytes(self) -> int:
        return super().index_bytes + self.starts.nbytes


class Stretches(NamedTuple):
    """The rows of some chunks, bucket after bucket."""

    sources: Sources
    picks: Int64s
    lengths: Int64s
    buckets: Int64s

    @classmethod
    def of(cls, chunks: list[BucketChunk]) -> "Stretches":
        starts = np.stack([chunk.starts for chunk in chunks], axis=1)
        buckets, sources = np.nonzero(lengths := np.diff(starts, axis=0))
        picks = sources << ROW_BITS | starts[buckets, sources]
        bound = Sources.of([chunk.rows for chunk in chunks])
        return cls(bound, picks, lengths[buckets, sources], np.ascontiguousarray(buckets))

    def picked(self) -> Picked:
        return Picked(self.sources, self.picks, self.lengths)


class BucketStore(Store[BucketChunk, BucketRun]):
    """Each bucket keeps its rows in order."""

    def __init__(self, job: Job, name: str, schema: pa.Schema, hasher: Hasher, depth: int = 0):
        assert depth < _MAX_DEPTH
        super().__init__(job, name, schema)
        self._hasher, self.depth, self.bucket_count = hasher, depth, job.policy.buckets
        self.before_spilling: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self.key_share = 0.0
        """The most bytes of keys that there have been for a byte of rows."""
        self.key_bytes = 0
        self.has_one_key = True
        self._first_key: Keys | None = None
        self._stretches: Stretches | None = None

    def hash(self, batch: pa.RecordBatch) -> Hashed:
        return self._hasher.hash(batch, self.depth)

    def arrange(self, hashed: Hashed) -> Iterator[BucketChunk]:
        if hashed.keys.count:
            chunk = self._chunk(hashed)
            with self._lock:
                first = self._first_key or hashed.keys
                self.has_one_key = self.has_one_key and bool(all_equal(hashed.keys, first))
                self._first_key = first if self.has_one_key else None
                self.key_bytes += hashed.keys.nbytes
                self.key_share = max(
                    self.key_share, hashed.keys.nbytes / held_bytes(chunk.rows.batch)
                )
            yield chunk

    def spans(self, sizes: Int64s, target_bytes: int) -> Iterator[range]:
        """They narrow with depth, as keys can make even a small one too large for a task."""
        return spans_of(sizes.tolist(), target_bytes >> max(self.depth - 1, 0))

    def with_neighbours(self, span: range, pending: collections.deque[range]) -> range:
        """What to divide at once, for every thread to have work. It is taken off the pending."""
        # Deeper down, the same keys might be put together again for ever.
        most_bytes = 0 if self.depth else self.job.policy.fair_store_bytes
        while pending and self.sizes[span.start : pending[0].stop].sum() <= most_bytes:
            span = range(span.start, pending.popleft().stop)
        return span

    def take_from(self, parent: "BucketStore", span: range) -> None:
        """On the driver: divide some of another store's buckets again."""
        self._condensing_bytes = sys.maxsize  # They are about to be used, so only if it fills.
        tasks = parent.reading_tasks(span)
        self.job.drain(self.filled_by(t, lambda b: self.arrange(self.hash(b))) for t in tasks)
        self.finish()

    def finish(self) -> None:
        """From now on, `sizes`, `rows` and `largest` tell of each bucket."""
        super().finish()
        self._first_key = None
        self.sizes, self.rows, self.largest = np.zeros((3, self.bucket_count), np.int64)
        with self.reading():
            if chunks := self.chunks:
                self._stretches = own = Stretches.of(chunks)
                self._count(own.buckets, own.picked().sizes, own.lengths)
            for run in self.runs:
                buckets = np.repeat(np.arange(self.bucket_count), np.diff(run.starts))
                self._count(buckets, np.array(run.sizes), np.array(run.rows))

    def room_bytes(self, span: range) -> int:
        """What its largest row may take."""
        return self.job.policy.row_room_bytes(int(self.largest[span].max()))

    def starts(self, span: range) -> list[tuple[Run, int]]:
        """Its first slab in each run."""
        with self.reading():
            return [(run, int(run.starts[span.start])) for run in self.runs]

    def discard_through(self, span: range) -> None:
        """Once no task will read these buckets, nor those before them."""
        for run, slab in self.starts(range(span.stop, span.stop)):
            run.discard_before(slab)

    def reading_tasks(self, span: range) -> Iterator[Task[pa.RecordBatch]]:
        nbytes, rows = int(self.sizes[span].sum()), int(self.rows[span].sum())
        parts = -(-nbytes // self.job.part_bytes())
        room_bytes = self.room_bytes(span)
        working_bytes = _READING_BATCHES * self.job.batch_bytes + room_bytes
        for start, stop in itertools.pairwise(rows * n // max(parts, 1) for n in range(parts + 1)):
            yield Task(
                self.batches(span, range(start, stop)), working_bytes, 0, 0, self.name, room_bytes
            )

    def batches(self, span: range, rows: range | None = None) -> Iterator[pa.RecordBatch]:
        """Copies of the rows of some buckets, or of some of those rows."""
        rows = range(self.rows[span].sum()) if rows is None else rows
        while rows:
            with self.reading():
                if self._stretches is None:
                    break
                batches = [self._from_memory(self._stretches, span, rows)]
            rows = rows[len(batches[0]) :]
            yield batches.pop()
        if rows:
            yield from self._from_disk(span, rows)

    def close(self) -> None:
        super().close()
        self._stretches = self._first_key = None

    def _count(self, buckets: Int64s, sizes: Int64s, rows: Int64s) -> None:
        np.add.at(self.sizes, buckets, sizes)
        np.add.at(self.rows, buckets, rows)
        np.maximum.at(self.largest, buckets, sizes)

    def _chunk(self, hashed: Hashed) -> BucketChunk:
        """Rows are moved now, while they are in the cache, so that later steps copy stretches."""
        numbers = buckets_of(hashed.hashes, self.bucket_count)
        picks, starts = picks_by_bucket([numbers], self.bucket_count)
        batch = take([self.format.tree.bind(hashed.batch)], picks)
        nbytes = held_bytes(batch) + _WORDS_PER_STRETCH * starts.nbytes
        return BucketChunk(self.format.tree.bind(batch), starts, nbytes)

    def _before_spilling(self) -> None:
        self.before_spilling()
        self._stretches = None

    def _write(self, chunks: list[BucketChunk]) -> BucketRun:
        # Once it is finished, readers count on its rows staying as they are.
        condensed = None if self.is_finished else self._condensed(chunks)
        groups = [chunks] if condensed is None else ([chunk] for chunk in condensed)
        return self._run_of_stretches(map(Stretches.of, groups))

    def _joined(self, runs: list[BucketRun]) -> BucketRun:
        def loaded() -> Iterator[Stretches]:
            for bucket in range(self.bucket_count):
                for stretches, lengths in self._slab_groups(range(bucket, bucket + 1), runs):
                    nbytes = max(max(run.sizes[a:b]) for run, a, b in stretches)
                    self.job.make_room_for_row(nbytes, self.name)
                    picks = np.arange(len(lengths)) << ROW_BITS
                    buckets = np.full(len(lengths), bucket)
                    yield Stretches(self.format.load(stretches), picks, np.array(lengths), buckets)

        return self._run_of_stretches(loaded())

    def _run_of_stretches(self, in_order: Iterable[Stretches]) -> BucketRun:
        run, buckets, batch_bytes = BucketRun(self.format), array.array("q"), self.job.batch_bytes
        for stretches in in_order:
            picked = stretches.picked()
            groups = picked.grouped(picked.bounds(batch_bytes, stretches.buckets), batch_bytes)
            for bounds in self.job.checked(groups):
                run.append(picked.slabs(bounds))
                buckets.frombytes(stretches.buckets[bounds[:-1]].tobytes())
            del stretches, picked
        run.starts = np.searchsorted(buckets, np.arange(self.bucket_count + 1))
        return run

    def _from_memory(self, stretches: Stretches, span: range, rows: range) -> pa.RecordBatch:
        own = slice(*stretches.buckets.searchsorted([span.start, span.stop]))
        picked = _some(stretches.sources, stretches.picks[own], stretches.lengths[own], rows)
        return next(picked.batches(self.job.batch_bytes))

    def _from_disk(self, span: range, rows: range) -> Iterator[pa.RecordBatch]:
        first_row = 0
        for stretches, lengths in self._slab_groups(span, self.runs):
            own = range(max(rows.start - first_row, 0), min(rows.stop - first_row, sum(lengths)))
            if own:
                picks = np.arange(len(lengths)) << ROW_BITS
                self.job.count("merge", len(own))
                yield _some(self.format.load(stretches), picks, np.array(lengths), own).batch()
            if (first_row := first_row + sum(lengths)) >= rows.stop:
                return

    def _slab_groups(
        self, span: range, runs: list[BucketRun]
    ) -> Iterator[tuple[list[tuple[Run, int, int]], list[int]]]:
        """About a batch at a time: stretches of slabs, and the rows of each slab."""
        stretches: list[tuple[Run, int, int]] = []
        lengths, nbytes = list[int](), 0
        for run in runs:
            for slab in range(run.starts[span.start], run.starts[span.stop]):
                if lengths and nbytes + run.sizes[slab] > self.job.batch_bytes:
                    yield stretches, lengths
                    stretches, lengths, nbytes = [], [], 0
                is_same_run = stretches and stretches[-1][0] is run
                stretches.append((run, stretches.pop()[1] if is_same_run else slab, slab + 1))
                lengths.append(run.rows[slab])
                nbytes += run.sizes[slab]
        if lengths:
            yield stretches, lengths


def spans_of(sizes: Iterable[int], target_bytes: int) -> Iterator[range]:
    """Neighbouring buckets that come to the target together. A larger one stands alone."""
    start = stop = nbytes = 0
    for size in sizes:
        if nbytes and nbytes + size > target_bytes:
            yield range(start, stop)
            start, nbytes = stop, 0
        stop, nbytes = stop + 1, nbytes + size
    if nbytes:
        yield range(start, stop)


def _some(sources: Sources, picks: Int64s, lengths: Int64s, rows: range) -> Picked:
    """Some of the rows of these stretches, counted through them all."""
    stops = lengths.cumsum()
    starts = stops - lengths
    own = slice(stops.searchsorted(rows.start, "right"), starts.searchsorted(rows.stop))
    firsts = np.maximum(starts[own], rows.start)
    return Picked(
        sources, picks[own] + firsts - starts[own], np.minimum(stops[own], rows.stop) - firsts
    )

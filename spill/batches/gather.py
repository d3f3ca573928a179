"""Batches of rows picked out of several others, with no concatenation first."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.copying import ROW_BITS, Copy, fill_slabs, measure
from spill.batches.slabs import SlabFormat, Slabs, Sources, format_of
from spill_kernels import Address, Int64s, address_of, kernel
from spill_kernels.intrinsics import load64
from spill_kernels.raw import allocate, moved
from spill_rowformat.errors import SizeLimitError
from spill_rowformat.type_tree import MAX_ITEMS, BoundBatch, TypeTree

# Operators keep keys, hashes and picks beside each row, so no row counts as narrower than this.
MIN_ROW_BYTES = 32


class Picked:
    """Rows of some sources, which have been measured but not yet copied. For one thread."""

    def __init__(
        self,
        sources: Sources,
        picks: Int64s,
        lengths: Int64s | None = None,
        columns: SlabFormat | None = None,
    ) -> None:
        """With `lengths`, each pick is the first of a stretch of rows, which is never divided."""
        self._format = layout = columns or format_of(sources.tree)
        arrays = [np.ascontiguousarray(a, np.int64) for a in (picks, lengths) if a is not None]
        self._held = sources, arrays
        self._copy = Copy(address_of(sources.roots), len(sources.roots), *map(address_of, arrays))
        self._copy.header, self._copy.header_bytes = layout.header.address, layout.header.size
        self._copy.buffers_at = layout.buffers_at
        self._columns = layout.nodes[0], self._copy, layout.tops, len(layout.tops)
        self.sizes = np.empty(len(picks), np.int64)
        """At least the bytes of each pick."""
        measure(*self._columns, len(picks), self.sizes)

    def bounds(self, target_bytes: int, labels: Int64s | None = None) -> Int64s:
        """Cuts from 0 to the end, at the target or where labels change. A large pick is alone."""
        return cuts(self.sizes, target_bytes, self._copy.lengths, labels)

    def grouped(self, bounds: Int64s, target_bytes: int) -> Iterator[Int64s]:
        """The bounds of about this much at a time."""
        sizes = np.add.reduceat(self.sizes, bounds[:-1]) + self._format.overhead_bytes
        groups = itertools.pairwise(cuts(sizes, target_bytes).tolist())
        return (bounds[start : stop + 1] for start, stop in groups)

    def slabs(self, bounds: Int64s) -> Slabs:
        """One for the picks between each two bounds."""
        count, layout = len(bounds) - 1, self._format
        most_bytes = int(self.sizes[bounds[0] : bounds[-1]].sum()) + count * layout.overhead_bytes
        buffer, (ends, rows) = allocate(most_bytes), np.empty((2, count), np.int64)
        words = 2 * int(bounds[-1] - bounds[0]) * layout.depth
        scratch = np.empty(words + self._copy.source_count, np.int64)
        self._copy.scratch = address_of(scratch)
        self._copy.bases = self._copy.scratch + 8 * words
        fill_slabs(*self._columns, bounds, count, buffer.address, ends, rows)
        if self._copy.has_overflowed:
            raise SizeLimitError(f"one value would have more than {MAX_ITEMS} items or bytes")
        size = int(ends[-1])
        # Bits are measured as bytes, so most of the buffer may be spare.
        is_loose = size < 0.7 * most_bytes
        return Slabs(moved(buffer, size, size) if is_loose else buffer[:size], ends, rows)

    def batch(self, start: int = 0, stop: int | None = None) -> pa.RecordBatch:
        bounds = np.array([start, len(self.sizes) if stop is None else stop])
        return self._format.batch(self.slabs(bounds).buffer)

    def batches(self, target_bytes: int) -> Iterator[pa.RecordBatch]:
        return itertools.starmap(self.batch, itertools.pairwise(self.bounds(target_bytes).tolist()))


def cuts(
    sizes: Int64s, target_bytes: int, lengths: Address = 0, labels: Int64s | None = None
) -> Int64s:
    found, count = np.empty(len(sizes) + 1, np.int64), len(sizes)
    label_address = 0 if labels is None else address_of(labels)
    return found[: _cut(sizes, lengths, label_address, count, target_bytes, found) + 1].copy()


def take(sources: Sequence[BoundBatch], picks: Int64s) -> pa.RecordBatch:
    """The picked rows, when their size is known to be in bounds."""
    return Picked(Sources.of(sources), picks).batch()


def keep_rows(tree: TypeTree, batch: pa.RecordBatch, rows: Int64s) -> pa.RecordBatch:
    """Some rows of a batch, given in ascending order. If that is all of them, nothing is copied."""
    return batch if len(rows) == batch.num_rows else take([tree.bind(batch)], rows)


def joined(tree: TypeTree, batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return format_of(tree).batch(slab_of(tree, *batches).buffer)


def slab_of(tree: TypeTree, *batches: pa.RecordBatch) -> Slabs:
    sources, lengths = Sources.of(list(map(tree.bind, batches))), np.array(list(map(len, batches)))
    whole = Picked(sources, np.arange(len(batches)) << ROW_BITS, lengths)
    return whole.slabs(np.array([0, len(batches)]))


@kernel
def _cut(
    sizes: Int64s, lengths: Address, labels: Address, count: int, target_bytes: int, out: Int64s
) -> int:
    found, filled = 0, 0
    for position in range(count):
        rows = load64(lengths + 8 * position) if lengths else 1
        size = max(sizes[position], MIN_ROW_BYTES * rows)
        is_new = position == 0 or filled + size > target_bytes
        if labels and not is_new:
            is_new = load64(labels + 8 * position) != load64(labels + 8 * position - 8)
        if is_new:
            out[found], found, filled = position, found + 1, 0
        filled += size
    out[found] = count
    return found

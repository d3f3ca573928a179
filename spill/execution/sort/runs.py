"""Sorted runs, and ranges of keys across them.

Every slab of a run has a fence: the start of its first key. With the slabs of all runs in the order
of their fences, a range is some consecutive slabs. It goes from the first row of its first slab to
that of the next range's, so it needs its own slabs, the one before them in each run, and that next
one. Ties go by run, so a hot key is divided like any other.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill.batches.copying import ROW_BITS, ROW_MASK
from spill.batches.slabs import Slabs
from spill.execution.sort.order import KeySources, sorted_rows
from spill.runtime.runs import Run, RunFormat
from spill_kernels import Address, Int64s, kernel
from spill_kernels.intrinsics import copy_bytes, step
from spill_kernels.raw import allocate
from spill_rowformat.keys import Keys, compare_keys, key_at
from spill_rowformat.plain.converter import running_totals

_MAX_FENCE_BYTES = 96
# What finding the ranges takes for each slab, besides its fence.
_PLANNING_BYTES = 24


class FencedSlabs(NamedTuple):
    slabs: Slabs
    fences: bytes
    fence_sizes: bytes

    @classmethod
    def of(cls, slabs: Slabs, keys: KeySources, first_picks: Int64s) -> "FencedSlabs":
        count = len(first_picks)
        data, sizes = allocate(count * _MAX_FENCE_BYTES), np.empty(count, np.int64)
        total = _copy_fences(keys.first, first_picks, count, data.address, sizes)
        return cls(slabs, bytes(data[:total]), sizes.astype(np.uint8).tobytes())

    @property
    def nbytes(self) -> int:
        return int(self.slabs.buffer.size)


class SortedRun(Run):
    """One thread writes it."""

    def __init__(self, run_format: RunFormat) -> None:
        super().__init__(run_format)
        self.fences, self.fence_sizes = bytearray(), bytearray()

    @property
    def index_bytes(self) -> int:
        return super().index_bytes + len(self.fences) + _PLANNING_BYTES * len(self)

    @property
    def overlap_bytes(self) -> int:
        """The most that a range reads of it in vain. A slab of one row is never read in vain."""
        return int(np.max(self.sizes, where=np.array(self.rows) > 1, initial=0))

    def extend(self, fenced: FencedSlabs) -> None:
        self.append(fenced.slabs)
        self.fences += fenced.fences
        self.fence_sizes += fenced.fence_sizes


class Range(NamedTuple):
    stretches: list[tuple[Run, int, int]]
    first: int
    last: int | None
    """The places, among the slabs of the stretches, of those at whose first rows it is cut."""
    nbytes: int
    """Of its own slabs."""
    loaded_bytes: int
    largest_slab_bytes: int


def ranges_of(
    runs: Sequence[SortedRun], first_key: Callable[[Run, int], bytes], size: Callable[[], int]
) -> Iterator[Range]:
    """`size` tells the bytes wanted for the next. `first_key` reads a slab's whole first key."""
    firsts = running_totals(np.array(list(map(len, runs)), np.int64))
    order = _slab_order(runs, firsts, first_key)
    offsets = running_totals(np.concatenate([run.sizes for run in runs]))
    is_divisible = np.concatenate([np.array(run.rows) > 1 for run in runs])
    ends, start = np.cumsum(np.diff(offsets)[order]), 0
    passed = firsts[:-1].copy()  # In each run, the first slab that no range has had as its own.
    while start < len(order):
        before = int(ends[start - 1]) if start else 0
        stop = max(int(ends.searchsorted(before + size(), "right")), start + 1)
        run_numbers = firsts.searchsorted(order[start : stop + 1], "right") - 1
        lows = passed - ((passed > firsts[:-1]) & is_divisible[passed - 1])
        highs = passed + np.bincount(run_numbers, minlength=len(runs))
        passed = passed + np.bincount(run_numbers[: stop - start], minlength=len(runs))
        shifts = running_totals(highs - lows)[:-1] - lows
        first = int(order[start] + shifts[run_numbers[0]])
        last = int(order[stop] + shifts[run_numbers[-1]]) if stop < len(order) else None
        own = zip(runs, (lows - firsts[:-1]).tolist(), (highs - firsts[:-1]).tolist(), strict=True)
        slabs = order[start:stop]
        yield Range(
            [(run, low, high) for run, low, high in own if low < high],
            *(first, last, int(ends[stop - 1]) - before),
            int((offsets[highs] - offsets[lows]).sum()),
            int((offsets[slabs + 1] - offsets[slabs]).max()),
        )
        start = stop


def _slab_order(
    runs: Sequence[SortedRun], firsts: Int64s, first_key: Callable[[Run, int], bytes]
) -> Int64s:
    """Slabs are numbered through all the runs."""
    sizes = np.frombuffer(b"".join(run.fence_sizes for run in runs), np.uint8)
    fences = Keys(len(sizes), 0)
    data = pa.py_buffer(b"".join([*(run.fences for run in runs), bytes(8)]))
    fences.hold(data, running_totals(sizes.astype(np.int64)))
    order = sorted_rows(fences)

    def keyed(number: int, slabs: Int64s) -> Iterator[tuple[bytes, int]]:
        for slab in slabs.tolist():
            yield first_key(runs[number], slab - int(firsts[number])), slab

    ties = np.empty(len(order) + 1, np.int64)
    for start, stop in ties[: _find_ties(fences, order, ties)].reshape(-1, 2).tolist():
        tied = order[start:stop]  # Their fences were cut short, so only whole keys can tell.
        cuts = itertools.pairwise(tied.searchsorted(firsts).tolist())
        by_run = [keyed(number, tied[a:b]) for number, (a, b) in enumerate(cuts) if a < b]
        if len(by_run) > 1:
            tied[:] = np.fromiter((slab for _, slab in heapq.merge(*by_run)), np.int64, len(tied))
    return order


@kernel
def _copy_fences(sources: Keys, picks: Int64s, count: int, out: Address, sizes: Int64s) -> int:
    total = 0
    for index in range(count):
        key, size = key_at(step(sources, picks[index] >> ROW_BITS), picks[index] & ROW_MASK)
        sizes[index] = min(size, _MAX_FENCE_BYTES)
        copy_bytes(out + total, key, sizes[index])
        total += sizes[index]
    return total


@kernel
def _find_ties(fences: Keys, order: Int64s, out: Int64s) -> int:
    """The start and stop of each stretch of equal fences that may have been cut short."""
    found, start = 0, 0
    while start < fences.count:
        key, size = key_at(fences, order[start])
        stop = start + 1
        while size == _MAX_FENCE_BYTES and stop < fences.count:
            other, other_size = key_at(fences, order[stop])
            if compare_keys(key, size, other, other_size, 0) != 0:
                break
            stop += 1
        if stop - start > 1:
            out[found], out[found + 1] = start, stop
            found += 2
        start = stop
    return found

"""The rows of a sort: sorted chunks or sorted runs, which go out a range of keys to a task."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from spill.execution.sort.merging import Ordering, SortedChunk, SortedStretches
from spill.execution.sort.runs import FencedSlabs, Range, SortedRun, ranges_of
from spill.runtime.job import Job
from spill.runtime.store import Store
from spill.runtime.sweep import Sweep
from spill.runtime.tasks import Task, drained

# Sorting a step, and the slabs or the batch that it is copied into.
_MERGING_BATCHES = 2
# Splitters come from samples, so a range is cut again only if it is well over its aim.
_TRIES_TO_DIVIDE, _OVERSIZE = 3, 1.3
T = TypeVar("T")


@dataclass(eq=False)
class _Part:
    """A range that has been drawn from memory, and may be spilled before its task starts."""

    rows: SortedStretches | SortedRun | None


class SortStore(Store[SortedChunk, SortedRun]):
    def __init__(
        self,
        job: Job,
        name: str,
        schema: pa.Schema,
        keys: Sequence[tuple[int, bool]],
        limit: int | None = None,
    ) -> None:
        """With a `limit`, any rows that come after that many may be left out."""
        super().__init__(job, name, schema)
        self._ordering, self._limit = Ordering(self.format, keys), limit
        self._key_share = 0.0
        # While rows go out from memory.
        self._undrawn: SortedStretches | None = None
        self._splitters: list[int] = []
        self._parts: set[_Part] = set()

    def arrange(self, batch: pa.RecordBatch) -> Iterator[SortedChunk]:
        if batch.num_rows and self._limit != 0:
            chunk = self._ordering.sort(batch, self._limit)
            key_share = chunk.keys.nbytes / (chunk.nbytes - chunk.keys.nbytes)
            self._key_share = max(self._key_share, key_share)
            if batch.num_rows == 1:  # Spilling it takes a copy, and cannot ask for the room then.
                copy_bytes = max(chunk.nbytes - self.job.policy.spilling_bytes, 0)
                chunk = chunk._replace(nbytes=chunk.nbytes + copy_bytes)
            yield chunk

    def tasks(self) -> Iterator[Task[pa.RecordBatch]]:
        """All its rows, in order."""
        self.finish()
        with self.reading():
            self._undrawn = SortedStretches.of(self.chunks) if self.chunks else None
        yield from iter(self._task_from_memory, None)
        while len(self.runs) > 1 and self._merge_some_runs():
            pass
        sweep = Sweep()
        for wanted in self._ranges(self.runs):
            starts = [(run, start) for run, start, _ in wanted.stretches]
            yield sweep.by(self._task_for(self._batches_from_disk(wanted), wanted), starts)

    def _write(self, chunks: list[SortedChunk]) -> SortedRun:
        return self._run_from(self._undrawn or SortedStretches.of(chunks))

    def _joined(self, runs: list[SortedRun]) -> SortedRun:
        joined = SortedRun(self.format)
        range_bytes = self.job.policy.joining_bytes(sum(run.overlap_bytes for run in runs))
        for wanted in self.job.checked(self._ranges(runs, range_bytes)):
            self.job.make_room(self._bytes_for(wanted) - self.job.policy.spilling_bytes, self.name)
            for slabs in self._merged_slabs(wanted):
                joined.extend(slabs)
                del slabs
        return joined

    def _run_from(self, stretches: SortedStretches) -> SortedRun:
        run = SortedRun(self.format)
        for slabs in self.job.checked(self._slabs_of(stretches)):
            run.extend(slabs)
            del slabs
        return run

    def _slabs_of(self, stretches: SortedStretches) -> Iterator[FencedSlabs]:
        slab_bytes = self.job.policy.slab_bytes(self.run_count, self.spilled_bytes)
        slab_bytes = max(slab_bytes, self.format.least_slab_bytes)
        return stretches.slabs(self.job.batch_bytes, slab_bytes, self._limit)

    def _condensed(self, chunks: list[SortedChunk]) -> Iterable[SortedChunk] | None:
        stretches = SortedStretches.of(chunks)
        if self._limit is None or stretches.row_count < 2 * self._limit:
            return None
        return map(self._ordering.chunk, stretches.batches(self.job.batch_bytes, self._limit))

    def evict(self) -> None:
        super().evict()
        self._undrawn = None

    def _before_spilling(self) -> None:
        for part in self._parts:
            if isinstance(part.rows, SortedStretches):
                part.rows = self._run_from(part.rows)

    def close(self) -> None:
        super().close()
        for part in self._parts:
            if isinstance(part.rows, SortedRun):
                part.rows.close()
        self._undrawn, self._parts = None, set()

    def _task_from_memory(self) -> Task[pa.RecordBatch] | None:
        part_bytes = self.job.part_bytes()
        with self.reading():
            if self._undrawn is None or self.runs or not self._undrawn.row_count:
                return None
            own, self._undrawn = self._cut_part(self._undrawn, part_bytes)
            self._parts.add(part := _Part(own))
            sizes, rows = own.sizes(), own.row_count
        nbytes, largest_bytes = int(sizes.sum()), int(sizes.max())
        return self._task(self._batches_of(part), nbytes, nbytes, largest_bytes, rows)

    def _cut_part(
        self, rest: SortedStretches, part_bytes: int
    ) -> tuple[SortedStretches, SortedStretches]:
        for tries in itertools.count():
            if self._splitters:
                own, after = rest.cut_at(self._splitters[-1])
            else:
                own, after = rest, SortedStretches(rest.sources, rest.keys, rest.stops, rest.stops)
            nbytes = int((sizes := own.sizes()).sum())
            if nbytes > _OVERSIZE * part_bytes and own.row_count > 1 and tries < _TRIES_TO_DIVIDE:
                parts = -(-nbytes // part_bytes)
                self._splitters += own.keys.splitters(own.starts, own.stops, sizes, parts)[::-1]
                continue
            del self._splitters[-1:]
            if own.row_count:
                break
        return own, after

    def _batches_of(self, part: _Part) -> Iterator[pa.RecordBatch]:
        """They are all copied first, so that the store can spill whatever becomes of this task."""
        with self.reading():
            self._parts.remove(part)
            rows, part.rows = part.rows, None
            batches: list[pa.RecordBatch] = []
            if isinstance(rows, SortedStretches):
                batches += self.job.checked(rows.batches(self.job.batch_bytes))
            run, rows = rows if isinstance(rows, SortedRun) else None, None
        yield from drained(batches) if run is None else run.drained()

    def _batches_from_disk(self, wanted: Range) -> Iterator[pa.RecordBatch]:
        """They are all copied first, so that the slabs are not held while these are encoded."""
        batches = list(self.job.checked(self._load(wanted).batches(self.job.batch_bytes)))
        self.job.count("merge", sum(map(len, batches)))
        yield from drained(batches)

    def _ranges(self, runs: list[SortedRun], part_bytes: int = 0) -> Iterator[Range]:
        def size() -> int:
            return int((part_bytes or self.job.part_bytes()) / max(self._key_share, 1))

        runs = [run for run in runs if len(run)]
        return ranges_of(runs, self._ordering.first_key, size) if runs else iter(())

    def _task_for(self, results: Iterator[T], wanted: Range) -> Task[T]:
        held_bytes = self._bytes_for(wanted)
        return self._task(results, wanted.nbytes, held_bytes, wanted.largest_slab_bytes)

    def _task(
        self, results: Iterator[T], nbytes: int, held_bytes: int, largest_bytes: int, rows: int = 0
    ) -> Task[T]:
        room_bytes = min(self.job.policy.row_room_bytes(largest_bytes), held_bytes)
        working_bytes = held_bytes + _MERGING_BATCHES * self.job.batch_bytes
        purpose = f"merging the rows of {self.name}"
        return Task(results, working_bytes, nbytes, rows, purpose, room_bytes)

    def _bytes_for(self, wanted: Range) -> int:
        """Keys are made, from a copy of their columns, before any row is copied."""
        key_bytes = int(self._key_share * wanted.loaded_bytes)
        copied_bytes = max(min(key_bytes, wanted.loaded_bytes), wanted.nbytes)
        return wanted.loaded_bytes + key_bytes + copied_bytes

    def _merge_some_runs(self) -> bool:
        """If a range would read too much in vain, merge some neighbours, and say so."""
        runs, room_bytes = self.runs, self.job.policy.overlap_bytes(self.job.task_bytes())
        overlaps = [run.overlap_bytes for run in runs]
        if (excess_bytes := sum(overlaps) - room_bytes) <= 0 or len(runs) < 3:
            return False
        # Their copy exists beside them for a while, so a quarter at a time bounds the disk used.
        must_go = -(-excess_bytes * len(runs) // sum(overlaps))
        count = max(min(room_bytes // max(overlaps), must_go + 1, len(runs) // 4), 2)
        totals = [0, *itertools.accumulate(run.nbytes for run in runs)]
        start = min(range(len(runs) - count + 1), key=lambda i: totals[i + count] - totals[i])
        chosen, merged = runs[start : start + count], SortedRun(self.format)
        tasks = (self._task_for(self._merged_slabs(each), each) for each in self._ranges(chosen))
        for slabs in self.job.run(tasks):
            merged.extend(slabs)
            self.job.count("merge", int(slabs.slabs.rows.sum()))
            del slabs
        self.replace_runs(chosen, merged)
        return True

    def _merged_slabs(self, wanted: Range) -> Iterator[FencedSlabs]:
        yield from self._slabs_of(self._load(wanted))

    def _load(self, wanted: Range) -> SortedStretches:
        # The key columns, and the keys made of them, are each one allocation, and may be large.
        key_bytes = int(2 * self._key_share * wanted.loaded_bytes)
        with self.job.heap.leaping(wanted.loaded_bytes + key_bytes):
            return self._ordering.load(wanted)

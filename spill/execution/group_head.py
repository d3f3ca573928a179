"""The first rows of each group: a sort that drops the others as soon as it can tell them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from spill.batches.gather import keep_rows
from spill.execution.key_runs import RunFinder
from spill.execution.operator import Operator, Tasks
from spill.execution.sort import Sort
from spill.execution.sort.merging import SortedChunk, SortedStretches
from spill.execution.sort.store import SortStore
from spill.runtime.job import Job
from spill_rowformat.type_tree import TypeTree

_WORTHWHILE_RATIO = 0.7
_Thinning = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


def _thinned(
    finder: RunFinder, tree: TypeTree, count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The first rows of each key, in batches that are sorted together."""
    key, seen = None, 0
    for batch in filter(len, batches):
        starts, first_key, last_key = finder.runs(batch)
        ranks = np.arange(len(batch)) - starts
        if first_key == key:
            ranks[starts == 0] += seen
        key, seen = last_key, int(ranks[-1]) + 1
        if len(kept := np.flatnonzero(ranks < count)):
            yield keep_rows(tree, batch, kept)
        del batch


class _HeadStore(SortStore):
    thinned: _Thinning

    def arrange(self, batch: pa.RecordBatch) -> Iterator[SortedChunk]:
        for chunk in super().arrange(batch):
            for kept in self.thinned([chunk.rows.batch]):
                yield chunk if len(kept) == len(batch) else self._ordering.chunk(kept)

    def _condensed(self, chunks: list[SortedChunk]) -> Iterable[SortedChunk] | None:
        """The first batch tells whether it is worth going on."""
        batches = SortedStretches.of(chunks).batches(self.job.batch_bytes)
        sample = next(batches)
        if sum(map(len, self.thinned([sample]))) > _WORTHWHILE_RATIO * len(sample):
            return None
        return map(self._ordering.chunk, self.thinned(itertools.chain([sample], batches)))


class GroupHead(Sort):
    fills_parts = False

    def __init__(
        self, source: Operator, keys: Sequence[int], order: Sequence[tuple[int, bool]], count: int
    ) -> None:
        super().__init__(source, [*((key, False) for key in keys), *order], name="head")
        finder, tree = RunFinder(self.schema, keys), TypeTree(self.schema)
        self._thinned = functools.partial(_thinned, finder, tree, count)

    def _new_store(self, job: Job) -> SortStore:
        store = _HeadStore(job, self._name, self.schema, self._keys)
        store.thinned = self._thinned
        return store

    def tasks(self) -> Tasks:
        """A group may span tasks, so the driver has the last word."""
        tasks = (task.through(self._thinned, 2 * self.job.batch_bytes) for task in super().tasks())
        return self.regrouped(self._thinned(self.job.run(tasks, feeds_tasks=True)))

"""Which rows each worker of each rank gives in an epoch, batch by batch."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from spill.api.checks import listings_of
from spill.api.shards import stream_of, stretch_of
from spill.errors import InputError
from spill.logical.node import Node
from spill.logical.rows import Slice
from spill.runtime.options import RunOptions


@dataclass(frozen=True)
class Steps:
    """A rank's batches: `count` of them, which take its `rows` in turn."""

    rows: range
    count: int
    batch_rows: int

    @classmethod
    def of(
        cls, total: int, rank: int, world: int, batch_rows: int, even: bool, drop_last: bool
    ) -> "Steps":
        rows, fewest = stretch_of(total, rank, world), total // world
        if drop_last:
            count = (fewest if even else len(rows)) // batch_rows
        elif even:  # No batch may be empty.
            count = min(-(-total // (world * batch_rows)), fewest)
        else:
            count = -(-len(rows) // batch_rows)
        return cls(rows[: count * batch_rows], count, batch_rows)

    def of_worker(self, worker: int, workers: int) -> range:
        """A loader takes a batch from each in turn, so the first workers have any extra ones."""
        share, extra = divmod(self.count, workers)
        return range(*(each * share + min(each, extra) for each in (worker, worker + 1)))

    def batches(self, node: Node, steps: range, options: RunOptions) -> Iterator[pa.RecordBatch]:
        if not steps:
            return
        rows = range(self._start(steps.start), self._start(steps.stop))
        with closing(stream_of(Slice((node,), rows), options, self.batch_rows)) as batches:
            rest: pa.RecordBatch | None = None
            for step in steps:
                size = self._start(step + 1) - self._start(step)
                if (batch := rest or next(batches, None)) is None or len(batch) < size:
                    raise InputError("the plan gave fewer rows than when they were counted")
                rest = batch[size:]
                yield batch[:size]

    def _start(self, step: int) -> int:
        """A rank with just too few rows for its last step saves one from the step before."""
        latest = len(self.rows) - (self.count - step)
        return self.rows.start + min(step * self.batch_rows, latest)


def fingerprint(node: Node) -> str:
    """Tells plans apart, but stays the same when their files are copied elsewhere."""
    steps = [(each.describe(), each.schema.names) for each in node.walk()]
    files = [(file.path.name, file.size) for each in listings_of(node) for file in each.files]
    return hashlib.sha256(ascii((steps, files)).encode()).hexdigest()[:16]

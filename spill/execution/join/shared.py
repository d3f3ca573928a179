"""A table over a whole store in memory, which every task probes until the store has to spill."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from spill.execution.buckets import BucketStore, spans_of
from spill.execution.hashing import Hashed
from spill.execution.join.sides import Output, Side
from spill.execution.join.table import ROW_BYTES, JoinTable
from spill.runtime.tasks import doing


class _Probe:
    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self.batches = batches


class SharedTable:
    """It is used only while the store is being read, and retired only while it is not."""

    def __init__(self, store: BucketStore, sides: list[Side], output: Output) -> None:
        self._store, self._sides, self._output, self._job = store, sides, output, store.job
        self._format = self._job.run_format(output.schema)
        self._table: JoinTable | None = None
        self._probes: set[_Probe] = set()
        self._nbytes = 0
        store.before_spilling = self.retire

    @property
    def exists(self) -> bool:
        return self._table is not None

    def build(self) -> None:
        """On the driver. If there is no room for it, the store goes to disk instead."""
        store, job = self._store, self._job
        nbytes = store.key_bytes + ROW_BYTES * int(store.rows.sum())
        fits = store.held_bytes + nbytes <= max(job.policy.table_bytes, store.memory.minimum_bytes)
        if store.has_spilled or not (fits and job.obtain(store.memory, nbytes)):
            with store.memory.guard():
                store.evict()
            return
        with store.reading():
            self._nbytes, count = nbytes, len(chunks := store.chunks)
            if chunks:
                starts = np.stack([chunk.starts for chunk in chunks])
                self._table = JoinTable(self._sides[0], [chunk.rows for chunk in chunks], starts)
            del chunks
        job.drain(doing(functools.partial(self._hash, source)) for source in range(count))
        with store.reading():
            if self._table is not None:
                self._table.take_keys()
        spans = spans_of((ROW_BYTES * store.rows).tolist(), job.batch_bytes)
        job.drain(doing(functools.partial(self._index, span)) for span in spans)

    def probe(self, batch: Hashed) -> Iterator[pa.RecordBatch] | None:
        """All of a batch's output, or None if there is no table."""
        with self._store.reading():
            if self._table is None:
                return None
            arguments = self._sides[1], batch, self._output, self._job.batch_bytes
            self._probes.add(probe := _Probe(self._table.join(*arguments, emits_lone_rows=True)))
        return self._results(probe)

    def retire(self) -> None:
        """The rest of each batch that is being joined goes to disk."""
        for probe in list(self._probes):
            probe.batches = self._format.write(self._job.checked(probe.batches)).drained()
            self._probes.remove(probe)
        self._table = None
        self._store.memory.shrink(self._nbytes)
        self._nbytes = 0

    def drop(self) -> None:
        """Once no task probes it any more."""
        with self._store.memory.guard():
            self._probes.clear()
            self.retire()

    def forget(self) -> None:
        """Once the store is closed."""
        self._table, self._probes = None, set()

    def _hash(self, source: int) -> None:
        with self._store.reading():
            if (table := self._table) is not None:
                table.hashed[source] = self._store.hash(table.batch(source))

    def _index(self, span: range) -> None:
        with self._store.reading():
            if self._table is not None:
                self._table.index(span)

    def _results(self, probe: _Probe) -> Iterator[pa.RecordBatch]:
        while True:
            with self._store.reading():
                if (batch := next(probe.batches, None)) is None:
                    self._probes.discard(probe)
                    return
            yield batch
            del batch

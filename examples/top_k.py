"""A custom operator that spills: the k best rows for each key, inside a shared memory budget."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

import spill


class TopK:
    """Collects rows in memory. When memory is wanted, it moves the best of them to a buffer."""

    def __init__(
        self, schema: pa.Schema, key: str, score: str, k: int, memory: spill.MemoryManager
    ):
        self.order, self.k, self.memory = [(key, "ascending"), (score, "descending")], k, memory
        self.batches: list[pa.RecordBatch] = []
        self.candidates = spill.SpillBuffer(schema, memory=memory)
        self.held = memory.reserve("top-k", minimum="1MB", reclaim=self.reclaim)

    def close(self) -> None:
        self.held.close()
        self.candidates.close()

    def add(self, batch: pa.RecordBatch) -> None:
        self.held.grow(cost(batch))  # Reserve first. This may call `reclaim`.
        with self.held.guard():
            self.batches.append(batch)

    def reclaim(self, wanted_bytes: int) -> None:
        """Runs on whichever thread needs the memory, and never while another holds the guard."""
        if self.batches:
            self.candidates.append(
                self.best(pa.Table.from_batches(self.batches).sort_by(self.order))
            )
            self.held.shrink(sum(map(cost, self.batches)))
            self.batches = []

    def results(self) -> Iterator[pa.Table]:
        with self.held, self.held.guard():
            self.reclaim(0)
        with self.candidates as candidates:
            stream = pa.RecordBatchReader.from_batches(candidates.schema, candidates)
            undecided = candidates.schema.empty_table()  # The last key may go on in the next batch.
            for batch in spill.scan(stream).sort(*self.order).to_reader(memory=self.memory):
                best = self.best(pa.concat_tables([undecided, pa.table(batch)]))
                keys = best[self.order[0][0]].to_numpy()
                last_key_start = np.searchsorted(keys, keys[-1])
                undecided = best[last_key_start:]
                yield best[:last_key_start]
            yield undecided

    def best(self, ordered: pa.Table) -> pa.Table:
        keys = ordered[self.order[0][0]].to_numpy()
        return ordered.filter(np.arange(len(keys)) - np.searchsorted(keys, keys) < self.k)


def cost(batch: pa.RecordBatch) -> int:
    return 4 * batch.nbytes  # With room for the copies that `reclaim` makes.


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    schema = pa.schema({"user": pa.int64(), "score": pa.float64()})
    with spill.MemoryManager("32MB") as memory:
        top = TopK(schema, "user", "score", 3, memory)
        for _ in range(200):
            top.add(pa.record_batch([rng.integers(0, 100_000, 20_000), rng.random(20_000)], schema))
        rows = sum(len(table) for table in top.results())
        print(f"kept {rows:,} of 4,000,000 rows; spilled {memory.report().spilled_bytes:,} bytes")

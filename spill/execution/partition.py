"""Hash partitioning of a plan's output."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.batches.sizing import compact
from spill.execution.hash_partitions import HashPartitions, read_partition
from spill.execution.hashing import Hasher
from spill.execution.operator import Operator
from spill.runtime.job import Job

_SEED = 0


def hashed_types(schema: pa.Schema, columns: Sequence[int]) -> list[pa.DataType]:
    """Integers of any width hash alike, so that tables partitioned apart can still be joined."""
    types = (schema.field(column).type for column in columns)
    return [pa.int64() if pa.types.is_integer(t) and t != pa.uint64() else t for t in types]


class Partition(Operator):
    holds_rows = True

    def __init__(self, source: Operator, columns: Sequence[int], partitions: int) -> None:
        super().__init__(source.schema, source)
        self._hasher = Hasher(source.schema, columns, hashed_types(source.schema, columns))
        self._partitions = partitions

    def prepare(self, job: Job) -> None:
        super().prepare(job)
        self._memory = job.reserve(
            "partition", 4 * job.batch_bytes, lambda _: self._partitioned.spill()
        )
        self._reading = job.reserve("partition output", 6 * job.batch_bytes)
        # Each partition has a file, and an index entry for each of its blocks.
        job.reserve("partition index", 2000 * self._partitions)
        self._partitioned = HashPartitions(
            job, job.run_format(self.schema), self._memory, self._partitions
        )

    def labelled_batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        for hashed in self.inputs[0].mapped(
            lambda batch: [self._hasher.hash(compact(batch), _SEED)]
        ):
            self._partitioned.hold(hashed)
            del hashed
        with self._memory.guard():
            runs = self._partitioned.finish()
        self._memory.close()
        for number, run in runs.items():
            for batch in read_partition(self.job, run, self._reading):
                yield number, batch
            run.close()

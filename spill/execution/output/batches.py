"""No file at all: batches for the user."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from spill.batches.sizing import concat, held_bytes
from spill.formats.writing import Encoder, Piece
from spill.runtime.job import Job


class BatchEncoder(Encoder):
    is_file, working_factor = False, 1

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        for batch in batches:
            for part in self.schema.from_plain_in_parts(batch):
                yield Piece(part.num_rows, held_bytes(part), part)


class PlainBatchEncoder(Encoder):
    """For batches that will be cut and joined before they get their own types back."""

    is_file, working_factor = False, 0

    def encode(
        self, batches: list[pa.RecordBatch], trim_heap: Callable[[], None]
    ) -> Iterator[Piece]:
        return (Piece(batch.num_rows, held_bytes(batch), batch) for batch in batches)


def of_exact_size(
    batches: Iterable[pa.RecordBatch], rows: int, job: Job
) -> Iterator[pa.RecordBatch]:
    """But for the last. Each is a copy, so that keeping one keeps no other."""
    parts: list[pa.RecordBatch] = []
    missing, size = rows, 0.0
    for batch in filter(len, batches):
        row_bytes = held_bytes(batch) / batch.num_rows  # Measuring each part would double the cost.
        while batch.num_rows:
            parts.append(part := batch[:missing])
            batch, missing = batch[len(part) :], missing - len(part)
            size += row_bytes * len(part)
            if size > job.batch_bytes:
                job.make_room(int(2 * size), f"a batch of {rows:,} rows")
            if not missing:
                whole, parts, missing, size = concat(parts), [], rows, 0.0
                yield whole
                del whole, part
    if parts:
        yield concat(parts)

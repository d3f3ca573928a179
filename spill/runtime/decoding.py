"""Several columns of lazy rows, decoded side by side within one size."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from spill.runtime.job import Job
from spill_rowformat.decoder import Counted, RowDecoder


class JointDecoder:
    """Threads may share it."""

    def __init__(self, decoders: Sequence[RowDecoder], job: Job) -> None:
        self._decoders, self._job = decoders, job
        self._row_bytes = 1.0  # As last seen. A good guess saves counting any row twice.

    def decode(
        self, columns: Sequence[pa.Array], target_bytes: int
    ) -> Iterator[tuple[slice, list[pa.Array]]]:
        """Consecutive rows, each time with the fields of every column in turn."""
        start, row_count = 0, len(columns[0])
        while start < row_count:
            counts = self._count(columns, start, target_bytes)
            if (size := sum(count.nbytes for count in counts)) > 3 * self._job.batch_bytes:
                names = [name for decoder in self._decoders for name in decoder.schema.names]
                self._job.make_room_for_row(size, f"decoding a row of {names}")
            rows = slice(start, start := counts[0].stop)
            fields = [column for count in counts for column in count.fill().columns]
            self._job.count("values_decoded", (rows.stop - rows.start) * len(fields))
            yield rows, fields
            del fields

    def _count(self, columns: Sequence[pa.Array], start: int, target_bytes: int) -> list[Counted]:
        stop = len(columns[0])
        while True:
            if len(columns) > 1:  # Equal parts, rather than full ones and a small remainder.
                parts = int((stop - start) * self._row_bytes / target_bytes) + 1
                stop = start + max((stop - start) // parts, 1)
            pairs = zip(self._decoders, columns, strict=True)
            counts = [decoder.count(rows, start, stop, target_bytes) for decoder, rows in pairs]
            self._row_bytes = sum(count.nbytes / (count.stop - start) for count in counts)
            reached = min(count.stop for count in counts)
            fits = stop == start + 1 or self._row_bytes * (stop - start) <= 1.2 * target_bytes
            if len(columns) == 1 or (reached == stop and fits):
                return counts
            stop = reached

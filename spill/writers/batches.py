"""No file at all: batches for the user."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from spill.batches.sizing import held_bytes
from spill.writers.base import Format, Piece


class BatchFormat(Format):
    def encode(self, batches: list[pa.RecordBatch], tend: Callable[[], None]) -> Iterator[Piece]:
        for batch in batches:
            for part in self.schema.from_plain_in_parts(batch):
                yield Piece(part.num_rows, held_bytes(part), part)

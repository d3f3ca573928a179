"""Runs of equal keys, in rows that are sorted by those keys."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spill_kernels import Int64s, kernel
from spill_rowformat.keys import KeyEncoder, Keys, compare_keys, key_at
from spill_rowformat.parts import schema_at


class Runs(NamedTuple):
    starts: Int64s
    """For each row, the first of its run."""
    first_key: bytes
    last_key: bytes


class RunFinder:
    def __init__(self, schema: pa.Schema, columns: Sequence[int]) -> None:
        """With no columns, all rows are one run."""
        self._columns = list(columns)
        self._encoder = KeyEncoder(schema_at(schema, columns)) if columns else None

    def runs(self, batch: pa.RecordBatch) -> Runs:
        """Of at least one row."""
        starts = np.zeros(len(batch), np.int64)
        if self._encoder is None:
            return Runs(starts, b"", b"")
        _find_starts(keys := self._encoder.encode(batch.select(self._columns)), starts)
        return Runs(starts, keys.bytes_at(0), keys.bytes_at(len(batch) - 1))


@kernel
def _find_starts(keys: Keys, starts: Int64s) -> None:
    for row in range(1, keys.count):
        key, size = key_at(keys, row)
        before, before_size = key_at(keys, row - 1)
        starts[row] = row if compare_keys(key, size, before, before_size, 0) else starts[row - 1]

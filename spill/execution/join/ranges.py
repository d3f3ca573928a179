"""The least and greatest keys of the built side, outside which the other need not be read."""

import threading
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from spill.sources.request import ValueRange


class KeyRanges:
    def __init__(self, built: Sequence[int], other: Sequence[int], types: Sequence[pa.DataType]):
        """The key columns of each side, and the types in which they are compared."""
        self._ends: dict[tuple[int, int], list[pa.Array]] = {
            (own, others): []
            for own, others, kind in zip(built, other, types, strict=True)
            if pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        }
        self._lock = threading.Lock()

    def add(self, batch: pa.RecordBatch) -> None:
        """On any thread."""
        for (column, _), ends in self._ends.items():
            if (keys := batch.column(column)).null_count < len(keys):
                own = _ends_of([keys])
                with self._lock:
                    ends[:] = [_ends_of([*ends, own])]

    def of_other_side(self) -> Iterator[ValueRange]:
        return (ValueRange(column, *ends[0]) for (_, column), ends in self._ends.items() if ends)


def _ends_of(arrays: list[pa.Array]) -> pa.Array:
    found = pc.min_max(pa.chunked_array(arrays))
    return pa.array([found["min"], found["max"]], arrays[0].type)
